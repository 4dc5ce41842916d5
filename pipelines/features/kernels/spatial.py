"""Kernels for filters and shape."""

import numpy as np

from pipelines.features.kernels.compiler import (
    Float32Vector,
    Float64Matrix,
    Float64Vector,
    FloatVector,
    Int64Vector,
    compile_kernel,
    compile_reduction,
)

BLOCK_SIZE = 1024
# The recursive filter interleaves this many lines, so that its recursion is vectorized across them.
LANES = 32
FILTER_ORDER = 4
MARGIN = FILTER_ORDER * LANES


@compile_reduction
def _run_recursion(
    lines: Float64Vector,
    numerator: Float64Vector,
    denominator: Float64Vector,
    output: Float64Vector,
) -> None:
    """Filter the interleaved `lines`, of which the first `MARGIN` elements repeat the edge."""
    b0, b1, b2, b3 = numerator[0], numerator[1], numerator[2], numerator[3]
    a1, a2, a3, a4 = denominator[0], denominator[1], denominator[2], denominator[3]
    # The steady state for an edge value that extends to infinity.
    gain = (b0 + b1 + b2 + b3) / (1 + a1 + a2 + a3 + a4)
    for index in range(MARGIN):
        output[index] = gain * lines[index]
    for index in range(len(lines) - MARGIN):
        lag4, lag3 = np.uint64(index), np.uint64(index + LANES)
        lag2, lag1 = np.uint64(index + 2 * LANES), np.uint64(index + 3 * LANES)
        lag0 = np.uint64(index + MARGIN)
        inputs = b0 * lines[lag0] + b1 * lines[lag1] + b2 * lines[lag2] + b3 * lines[lag3]
        feedback = a1 * output[lag1] + a2 * output[lag2] + a3 * output[lag3] + a4 * output[lag4]
        output[lag0] = inputs - feedback


@compile_kernel
def filter_recursively(
    signal: FloatVector,
    size: int,
    stride: int,
    coefficients: Float64Matrix,
    start: int,
    stop: int,
    output: Float32Vector,
) -> None:
    """Apply a symmetric fourth-order filter along one axis, keeping positions `start` to `stop`.

    The axis has `size` elements, `stride` apart. The rows of `coefficients` are the denominator,
    and the numerators of the causal and the anticausal pass.
    """
    line_count, buffer_size = len(signal) // size, size * LANES + MARGIN
    lines, reversed_lines = np.zeros(buffer_size), np.zeros(buffer_size)
    causal, anticausal = np.zeros(buffer_size), np.zeros(buffer_size)
    sources, targets = np.zeros(LANES, np.uint64), np.zeros(LANES, np.uint64)
    for first_line in range(0, line_count, LANES):
        for lane in range(LANES):
            outer, inner = divmod(min(first_line + lane, line_count - 1), stride)
            sources[lane] = outer * size * stride + inner
            targets[lane] = outer * (stop - start) * stride + inner
        is_contiguous = first_line % stride + LANES <= stride
        for row in range(size + FILTER_ORDER):
            offset, base = np.uint64(max(0, row - FILTER_ORDER) * stride), np.uint64(row * LANES)
            if is_contiguous:
                offset += sources[0]
                for lane in range(LANES):
                    lines[base + np.uint64(lane)] = signal[offset + np.uint64(lane)]
            else:
                for lane in range(LANES):
                    lines[base + np.uint64(lane)] = signal[offset + sources[lane]]
        # The anticausal pass is the causal one on the reversed lines, delayed by one row.
        last_row = size + FILTER_ORDER - 1
        for row in range(size + FILTER_ORDER):
            base = np.uint64(row * LANES)
            source = np.uint64(min(last_row, last_row + FILTER_ORDER + 1 - row) * LANES)
            for lane in range(LANES):
                reversed_lines[base + np.uint64(lane)] = lines[source + np.uint64(lane)]
        _run_recursion(lines[: MARGIN + stop * LANES], coefficients[1], coefficients[0], causal)
        _run_recursion(
            reversed_lines[: buffer_size - start * LANES],
            coefficients[2],
            coefficients[0],
            anticausal,
        )
        for row in range(start, stop):
            offset = np.uint64((row - start) * stride)
            forward, backward = np.uint64(MARGIN + row * LANES), np.uint64((last_row - row) * LANES)
            for lane in range(LANES):
                total = causal[forward + np.uint64(lane)] + anticausal[backward + np.uint64(lane)]
                output[offset + targets[lane]] = total


@compile_kernel
def convolve_strided(
    signal: FloatVector, taps: FloatVector, stride: int, output: FloatVector
) -> None:
    """Add the valid convolution of `signal` with `taps`, `stride` elements apart, to `output`.

    The terms are added in PyWavelets' order, because rounding decides the bin of a coefficient
    that lies on a bin edge.
    """
    for start in range(0, len(output), BLOCK_SIZE):
        block = output[start : start + BLOCK_SIZE]
        for tap in range(len(taps)):
            shifted, weight = signal[start + (len(taps) - 1 - tap) * stride :], taps[tap]
            for index in range(len(block)):
                block[index] += weight * shifted[index]


@compile_kernel
def find_max_squared_distance(
    points: Float64Matrix, radii: Float64Vector, groups: Int64Vector
) -> float:
    """Compare the rows of `points` that have equal values in `groups`, which is sorted.

    `radii` are the distances from one center for each group, in descending order within it.
    """
    maximum = 0.0
    for first in range(len(points)):
        for second in range(first + 1, len(points)):
            bound = radii[first] + radii[second]
            if groups[second] != groups[first] or bound * bound < maximum:
                break
            z = points[first, 0] - points[second, 0]
            y = points[first, 1] - points[second, 1]
            x = points[first, 2] - points[second, 2]
            if z * z + y * y + x * x > maximum:
                maximum = z * z + y * y + x * x
    return maximum
