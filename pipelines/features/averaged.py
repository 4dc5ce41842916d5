"""The 27 texture features of `cad-pcr`, from matrices averaged over the 13 directions."""

import functools
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from pipelines.features import texture
from pipelines.features.base import (
    MIN_TEXTURE_VOXELS,
    TOO_SMALL_REASON,
    FeatureError,
    FeatureTask,
    ValuesOrReasons,
    to_finite_or_reason,
)
from pipelines.features.levels import GrayLevels, MaskLayout
from pipelines.features.sets import FeatureSet
from pipelines.imaging.volume import RegionOfInterest

# Maps the paper's name to the PyRadiomics name of the same formula.
GLCM_FEATURES = {
    "Contrast": "Contrast",
    "Correlation1": "Correlation",
    "Energy": "JointEnergy",
    "Entropy": "JointEntropy",
    "Homogeneity": "Idm",
    "SumVariance": "ClusterTendency",
    "SumEntropy": "SumEntropy",
    "SumAverage": "SumAverage",
    "DifferenceVariance": "DifferenceVariance",
    "DifferenceEntropy": "DifferenceEntropy",
    "Imc1": "Imc1",
    "Imc2": "Imc2",
    "ClusterProminence": "ClusterProminence",
    "ClusterShade": "ClusterShade",
    "Dissimilarity": "DifferenceAverage",
    "MaximumProbability": "MaximumProbability",
}
NON_UNIFORMITY_FEATURES = ("GrayLevelNonUniformity", "RunLengthNonUniformity")
GLRLM_FEATURES = (
    "ShortRunEmphasis",
    "LongRunEmphasis",
    *NON_UNIFORMITY_FEATURES,
    "LowGrayLevelRunEmphasis",
    "HighGrayLevelRunEmphasis",
    "ShortRunLowGrayLevelEmphasis",
    "ShortRunHighGrayLevelEmphasis",
    "LongRunLowGrayLevelEmphasis",
    "LongRunHighGrayLevelEmphasis",
)


def list_features(feature_set: FeatureSet) -> list[str]:
    return [
        *(f"subtraction_glcm_{name}" for name in sorted([*GLCM_FEATURES, "Correlation2"])),
        *(f"subtraction_glrlm_{name}" for name in GLRLM_FEATURES),
    ]


def plan_tasks(
    feature_set: FeatureSet, region: RegionOfInterest, requested: Collection[str]
) -> list[FeatureTask]:
    cropped = region.crop_to_mask()
    image, mask = cropped.image.array, cropped.mask.array
    if mask.sum() < MIN_TEXTURE_VOXELS:
        raise FeatureError(TOO_SMALL_REASON)
    if not np.isfinite(image[mask]).all():
        raise FeatureError("The lesion has voxels that are not numbers.")
    low, high = np.percentile(image[mask].astype(float), feature_set.parameters["percentiles"])
    if not low < high:
        raise FeatureError("The lesion has one grey level between its 1st and 99th percentiles.")
    level_count = feature_set.parameters["levels"]
    levels = GrayLevels.from_range(image[mask], MaskLayout(mask), low, high, level_count)
    tasks: dict[str, FeatureTask] = {
        "subtraction_glcm_": lambda: compute_glcm_features(levels, level_count),
        "subtraction_glrlm_": lambda: compute_glrlm_features(levels),
    }
    return [
        functools.partial(_prefix_names, prefix, task)
        for prefix, task in tasks.items()
        if any(name.startswith(prefix) for name in requested)
    ]


def _prefix_names(prefix: str, task: FeatureTask) -> ValuesOrReasons:
    return {prefix + name: result for name, result in task().items()}


def compute_glcm_features(levels: GrayLevels, level_count: int) -> ValuesOrReasons:
    counts = texture.count_cooccurrences(levels, levels.layout.list_directions()).sum(axis=0)
    if not counts.any():
        return {}
    values = texture.evaluate_cooccurrences(counts[None], levels)
    results = {name: values[radiomics_name] for name, radiomics_name in GLCM_FEATURES.items()}
    results["Correlation2"] = _compute_haralick_correlation(counts, levels, level_count)
    return {name: to_finite_or_reason(value) for name, value in results.items()}


def _compute_haralick_correlation(
    counts: NDArray[np.float64], levels: GrayLevels, level_count: int
) -> float:
    """Compute ITK's Haralick correlation, with mean and variance from the row sums."""
    joint, bins = counts / counts.sum(), levels.present - 1
    row_sums = np.bincount(bins, joint.sum(axis=1), level_count)
    with np.errstate(all="ignore"):
        return ((np.outer(bins, bins) * joint).sum() - row_sums.mean() ** 2) / row_sums.var()


def compute_glrlm_features(levels: GrayLevels) -> ValuesOrReasons:
    directions = levels.layout.select_run_directions(levels.layout.list_directions())
    if not len(directions):
        return {}
    counts = texture.count_runs(levels, directions).mean(axis=0, keepdims=True)
    values = texture.evaluate_runs(counts, levels)
    return {name: to_finite_or_reason(values[name]) for name in GLRLM_FEATURES}
