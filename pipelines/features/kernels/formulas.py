"""First-order and texture formulas, by PyRadiomics' definitions.

Each kernel fills zeroed records, one for each matrix. `present` has the gray level of each row.
"""

import math
from typing import Annotated, Any

import numpy as np

from pipelines.features.kernels.compiler import (
    Float64Matrix,
    Float64Stack,
    Float64Vector,
    Int64Vector,
    compile_kernel,
    compile_reduction,
    create_record_dtype,
    get_record_array_type,
)

EPSILON = float(np.spacing(1))
# PyRadiomics' Coarseness of a region in which no voxel differs from its neighbors.
MAX_COARSENESS = 1e6
# Most matrix cells are small integers. The entry for 0 is arbitrary, as it is multiplied by 0.
LOGARITHMS = np.array([math.log2(max(count, 1)) for count in range(2048)])

FIRST_ORDER_RECORD = create_record_dtype("""
    10Percentile 90Percentile Energy Entropy InterquartileRange Kurtosis Maximum Mean
    MeanAbsoluteDeviation Median Minimum Range RobustMeanAbsoluteDeviation RootMeanSquared Skewness
    StandardDeviation TotalEnergy Uniformity Variance
""")
COOCCURRENCE_RECORD = create_record_dtype("""
    Autocorrelation ClusterProminence ClusterShade ClusterTendency Contrast Correlation
    DifferenceAverage DifferenceEntropy DifferenceVariance Id Idm Idmn Idn Imc1 Imc2 InverseVariance
    JointAverage JointEnergy JointEntropy MaximumProbability SumAverage SumEntropy SumSquares
""")
# Run lengths, zone sizes and dependence counts share these formulas.
SIZE_RECORD = create_record_dtype("""
    Small Large Low High SmallLow SmallHigh LargeLow LargeHigh LevelNonUniformity
    LevelNonUniformityNormalized SizeNonUniformity SizeNonUniformityNormalized LevelVariance
    SizeVariance Entropy Percentage
""")
TONE_RECORD = create_record_dtype("Busyness Coarseness Complexity Contrast Strength")

FirstOrderRecords = Annotated[Any, get_record_array_type(FIRST_ORDER_RECORD)]
CooccurrenceRecords = Annotated[Any, get_record_array_type(COOCCURRENCE_RECORD)]
SizeRecords = Annotated[Any, get_record_array_type(SIZE_RECORD)]
ToneRecords = Annotated[Any, get_record_array_type(TONE_RECORD)]


@compile_reduction
def _sum_values(values: Float64Vector) -> float:
    total = 0.0
    for value in values:
        total += value
    return total


@compile_kernel
def _compute_entropy(counts: Float64Vector, total: float) -> float:
    entropy, log_total = 0.0, math.log2(total)
    for count in counts:
        index = int(count) & (len(LOGARITHMS) - 1)
        entropy += count * (log_total - (LOGARITHMS[index] if index == count else math.log2(count)))
    return entropy / total


@compile_reduction
def _compute_uniformity(counts: Float64Vector, total: float) -> float:
    squares = 0.0
    for count in counts:
        squares += count * count
    return squares / total / total


@compile_kernel
def _compute_mean_and_variance(values: Int64Vector, counts: Float64Vector) -> tuple[float, float]:
    total, mean, variance = _sum_values(counts), 0.0, 0.0
    for index in range(len(values)):
        mean += counts[index] / total * values[index]
    for index in range(len(values)):
        variance += counts[index] / total * (values[index] - mean) * (values[index] - mean)
    return mean, variance


@compile_kernel
def _interpolate_quantile(ascending: Float64Vector, quantile: float) -> float:
    """Round as NumPy does, since the robust deviation compares voxels with the result."""
    position = (len(ascending) - 1) * quantile
    index = int(position)
    low, high = ascending[index], ascending[min(index + 1, len(ascending) - 1)]
    fraction = position - index
    return low + (high - low) * fraction if fraction < 0.5 else high - (high - low) * (1 - fraction)


@compile_reduction
def _compute_absolute_deviation(values: Float64Vector) -> float:
    mean, deviations = _sum_values(values) / len(values), 0.0
    for value in values:
        deviations += abs(value - mean)
    return deviations / len(values)


@compile_reduction
def evaluate_first_order(
    ascending: Float64Vector,
    histogram: Float64Vector,
    shift: float,
    voxel_volume: float,
    records: FirstOrderRecords,
) -> None:
    result, count = records[0], len(ascending)
    mean = _sum_values(ascending) / count
    energy = second = third = fourth = 0.0
    for value in ascending:
        deviation = value - mean
        square = deviation * deviation
        energy += (value + shift) * (value + shift)
        second += square
        third += square * deviation
        fourth += square * square
    variance = second / count
    result.Mean, result.Variance, result.StandardDeviation = mean, variance, math.sqrt(variance)
    result.Energy, result.TotalEnergy = energy, energy * voxel_volume
    result.RootMeanSquared = math.sqrt(energy / count)
    result.Minimum, result.Maximum = ascending[0], ascending[-1]
    result.Range = ascending[-1] - ascending[0]
    # PyRadiomics returns zero for the skewness and kurtosis of a constant, which are undefined.
    scale = variance if result.Range > 0 else math.nan
    result.Skewness = third / count / (scale * math.sqrt(scale))
    result.Kurtosis = fourth / count / (scale * scale)
    result.Median = _interpolate_quantile(ascending, 0.5)
    lower_quartile = _interpolate_quantile(ascending, 0.25)
    result.InterquartileRange = _interpolate_quantile(ascending, 0.75) - lower_quartile
    low, high = _interpolate_quantile(ascending, 0.1), _interpolate_quantile(ascending, 0.9)
    result["10Percentile"], result["90Percentile"] = low, high
    start, stop = 0, count
    while start < stop and ascending[start] < low:
        start += 1
    while start < stop and ascending[stop - 1] > high:
        stop -= 1
    result.MeanAbsoluteDeviation = _compute_absolute_deviation(ascending)
    result.RobustMeanAbsoluteDeviation = _compute_absolute_deviation(ascending[start:stop])
    result.Entropy = _compute_entropy(histogram, count)
    result.Uniformity = _compute_uniformity(histogram, count)


@compile_reduction
def _sum_marginals(
    matrix: Float64Matrix, row_sums: Float64Vector, column_sums: Float64Vector
) -> None:
    for row in range(matrix.shape[0]):
        total = 0.0
        for column in range(matrix.shape[1]):
            total += matrix[row, column]
            column_sums[column] += matrix[row, column]
        row_sums[row] = total


@compile_reduction
def _sum_deviations(counts: Float64Vector, values: Int64Vector, mean: float) -> float:
    total = 0.0
    for index in range(len(counts)):
        total += counts[index] * (np.int32(values[index]) - mean)
    return total


@compile_kernel
def evaluate_cooccurrences(
    matrices: Float64Stack,
    present: Int64Vector,
    all_row_sums: Float64Matrix,
    all_column_sums: Float64Matrix,
    records: CooccurrenceRecords,
) -> None:
    max_level = present[-1]
    for direction in range(len(matrices)):
        matrix, result = matrices[direction], records[direction]
        row_sums, column_sums = all_row_sums[direction], all_column_sums[direction]
        _sum_marginals(matrix, row_sums, column_sums)
        total = _sum_values(row_sums)
        row_mean, row_variance = _compute_mean_and_variance(present, row_sums)
        column_mean, column_variance = _compute_mean_and_variance(present, column_sums)
        sums, differences = np.zeros(2 * max_level + 1), np.zeros(max_level)
        covariance = max_count = 0.0
        for row in range(len(present)):
            level, row_max = present[row], 0.0
            # A cell and its mirror image have the same sum and difference of levels.
            for column in range(row + 1):
                forward, backward = matrix[row, column], matrix[column, row]
                count = forward + backward if column < row else forward
                sums[np.uint64(level + present[column])] += count
                differences[np.uint64(level - present[column])] += count
                row_max = max(row_max, max(forward, backward))
            covariance += (
                _sum_deviations(matrix[row], present, column_mean) * (level - row_mean) / total
            )
            max_count = max(max_count, row_max)
        entropy = _compute_entropy(matrix.ravel(), total)
        energy = _compute_uniformity(matrix.ravel(), total)
        result.JointAverage, result.SumSquares = row_mean, row_variance
        result.JointEntropy, result.JointEnergy = entropy, energy
        result.MaximumProbability = max_count / total
        result.Autocorrelation = covariance + row_mean * column_mean
        deviations = math.sqrt(row_variance * column_variance)
        result.Correlation = covariance / (deviations + EPSILON) if deviations else 1.0

        row_entropy = _compute_entropy(row_sums, total)
        column_entropy = _compute_entropy(column_sums, total)
        information = max(row_entropy + column_entropy - entropy, 0.0)
        result.Imc1 = -information / max(row_entropy, column_entropy) if information else 0.0
        result.Imc2 = math.sqrt(-math.expm1(-2 * information))

        result.SumAverage = row_mean + column_mean
        result.SumEntropy = _compute_entropy(sums, total)
        for level_sum in range(len(sums)):
            deviation = level_sum - result.SumAverage
            term = sums[level_sum] / total * deviation * deviation
            result.ClusterTendency += term
            result.ClusterShade += term * deviation
            result.ClusterProminence += term * deviation * deviation

        result.DifferenceEntropy = _compute_entropy(differences, total)
        for difference in range(max_level):
            probability, relative = differences[difference] / total, difference / max_level
            result.DifferenceAverage += probability * difference
            result.Contrast += probability * difference * difference
            result.Id += probability / (1 + difference)
            result.Idn += probability / (1 + relative)
            result.Idm += probability / (1 + difference * difference)
            result.Idmn += probability / (1 + relative * relative)
            if difference:
                result.InverseVariance += probability / (difference * difference)
        for difference in range(max_level):
            deviation = difference - result.DifferenceAverage
            result.DifferenceVariance += differences[difference] / total * deviation * deviation


@compile_kernel
def evaluate_sizes(
    matrices: Float64Stack, present: Int64Vector, sizes: Int64Vector, records: SizeRecords
) -> None:
    """`sizes` has the run length, zone size or dependence count of each column."""
    for direction in range(len(matrices)):
        matrix, result = matrices[direction], records[direction]
        level_counts, size_counts = np.zeros(len(present)), np.zeros(len(sizes))
        _sum_marginals(matrix, level_counts, size_counts)
        total = _sum_values(level_counts)
        for row in range(len(present)):
            small = large = 0.0
            for column in range(len(sizes)):
                small += matrix[row, column] / (sizes[column] * sizes[column])
                large += matrix[row, column] * (sizes[column] * sizes[column])
            high, low = (
                present[row] * present[row] / total,
                1 / (present[row] * present[row] * total),
            )
            result.Small += small / total
            result.Large += large / total
            result.Low += level_counts[row] * low
            result.High += level_counts[row] * high
            result.SmallLow += small * low
            result.SmallHigh += small * high
            result.LargeLow += large * low
            result.LargeHigh += large * high
        result.Entropy = _compute_entropy(matrix.ravel(), total)
        result.LevelNonUniformityNormalized = _compute_uniformity(level_counts, total)
        result.LevelNonUniformity = result.LevelNonUniformityNormalized * total
        result.SizeNonUniformityNormalized = _compute_uniformity(size_counts, total)
        result.SizeNonUniformity = result.SizeNonUniformityNormalized * total
        result.LevelVariance = _compute_mean_and_variance(present, level_counts)[1]
        mean_size, result.SizeVariance = _compute_mean_and_variance(sizes, size_counts)
        result.Percentage = 1 / mean_size


@compile_kernel
def evaluate_tone_differences(
    histogram: Float64Vector, differences: Float64Vector, present: Int64Vector, records: ToneRecords
) -> None:
    result, voxel_count = records[0], _sum_values(histogram)
    weighted_sum = contrast = busyness = complexity = strength = 0.0
    for first in range(len(present)):
        first_probability = histogram[first] / voxel_count
        first_term = first_probability * differences[first]
        weighted_sum += first_term
        for second in range(len(present)):
            second_probability = histogram[second] / voxel_count
            probability_sum = first_probability + second_probability
            distance = abs(present[first] - present[second])
            contrast += first_probability * second_probability * distance * distance
            busyness += abs(present[first] * histogram[first] - present[second] * histogram[second])
            second_term = second_probability * differences[second]
            complexity += distance * (first_term + second_term) / probability_sum
            strength += probability_sum * distance * distance
    difference_sum, pair_count = _sum_values(differences), len(present) * (len(present) - 1)
    result.Coarseness = 1 / weighted_sum if weighted_sum else MAX_COARSENESS
    result.Contrast = contrast * difference_sum / voxel_count / pair_count if pair_count else 0.0
    result.Busyness = weighted_sum * voxel_count / busyness if busyness else 0.0
    result.Complexity = complexity / voxel_count
    result.Strength = strength / difference_sum if difference_sum else 0.0
