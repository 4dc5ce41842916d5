"""The 279 MaZda-style features of `rectal`, on the axial slice with the largest tumor area."""

import functools
from collections.abc import Callable, Collection
from typing import Any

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
from pipelines.imaging.size import get_largest_axial_slice, is_sagittal
from pipelines.imaging.volume import RegionOfInterest

Plane = NDArray[Any]

MOMENTS = ("Mean", "Variance", "Skewness", "Kurtosis")
PERCENTILES = (1, 10, 50, 90, 99)
# (row, column) offsets. Rows increase downward, so 45° points up and to the right.
DIRECTIONS = {"000": (0, 1), "045": (1, -1), "090": (1, 0), "135": (1, 1)}
DISTANCES = range(1, 6)
SCALES = range(1, 6)
BANDS = ("LL", "LH", "HL", "HH")
AUTOREGRESSIVE_FEATURES = ("Teta1", "Teta2", "Teta3", "Teta4", "Sigma")
# Left, upper left, above and upper right.
CAUSAL_NEIGHBORS = ((0, -1), (-1, -1), (-1, 0), (-1, 1))
# Maps a MaZda name to the PyRadiomics name of the same formula.
GLRLM_FEATURES = {
    "RLNonUni": "RunLengthNonUniformity",
    "GLevNonU": "GrayLevelNonUniformity",
    "LngREmph": "LongRunEmphasis",
    "ShrtREmp": "ShortRunEmphasis",
    "Fraction": "RunPercentage",
}
GLCM_FEATURES = {
    "AngScMom": "JointEnergy",
    "Contrast": "Contrast",
    "Correlat": "Correlation",
    "SumOfSqs": "SumSquares",
    "InvDfMom": "Idm",
    "SumAverg": "SumAverage",
    "SumVarnc": "ClusterTendency",
    "SumEntrp": "SumEntropy",
    "Entropy": "JointEntropy",
    "DifVarnc": "DifferenceVariance",
    "DifEntrp": "DifferenceEntropy",
}
FEATURE_GROUPS: dict[str, Collection[str]] = {
    "histogram": (*MOMENTS, *(f"Perc{rank:02}" for rank in PERCENTILES)),
    "gradient": (*MOMENTS, "NonZeros"),
    **{f"glrlm-{angle}": GLRLM_FEATURES for angle in DIRECTIONS},
    **{f"glcm-{angle}-d{step}": GLCM_FEATURES for step in DISTANCES for angle in DIRECTIONS},
    "autoregressive": AUTOREGRESSIVE_FEATURES,
    **{f"haar-s{scale}": tuple(f"WavEn{band}" for band in BANDS) for scale in SCALES},
}


def list_features(feature_set: FeatureSet) -> list[str]:
    return [
        f"{group}_{feature}" for group, features in FEATURE_GROUPS.items() for feature in features
    ]


def plan_tasks(
    feature_set: FeatureSet, region: RegionOfInterest, requested: Collection[str]
) -> list[FeatureTask]:
    if is_sagittal(region.image.grid):
        raise FeatureError("These features need an axial T2, and this one is sagittal.")
    cropped = region.crop_to_mask()
    # Pad so that every offset stays within the array, even at the image's edge.
    image, mask = (
        np.pad(plane, max(DISTANCES))
        for plane in get_largest_axial_slice(cropped.image, cropped.mask)
    )
    values = image[mask].astype(float)
    if values.size < MIN_TEXTURE_VOXELS:
        raise FeatureError(TOO_SMALL_REASON)
    if not np.isfinite(values).all():
        raise FeatureError("The lesion has voxels that are not numbers.")
    if not values.min() < values.max():
        raise FeatureError("The lesion has one grey level on its largest slice.")
    parameters = feature_set.parameters
    half_range = parameters["deviations"] * values.std()
    layout = MaskLayout(mask[None], max(DISTANCES))

    @functools.cache
    def discretize_plane(family: str) -> GrayLevels:
        low, high = values.mean() - half_range, values.mean() + half_range
        return GrayLevels.from_range(values, layout, low, high, parameters[f"{family}_levels"])

    families: dict[str, Callable[..., ValuesOrReasons]] = {
        "histogram": lambda: compute_histogram_features(values),
        "gradient": lambda: compute_gradient_features(
            discretize_plane("gradient").to_array()[0], mask
        ),
        "glrlm": lambda angle: compute_glrlm_features(discretize_plane("matrix"), angle),
        "glcm": lambda angle, step: compute_glcm_features(
            discretize_plane("matrix"), angle, int(step[1:])
        ),
        "autoregressive": lambda: compute_autoregressive_features(image, mask),
        "haar": lambda scale: compute_haar_features(
            discretize_plane("wavelet").to_array()[0], mask, int(scale[1:])
        ),
    }

    def compute_groups() -> ValuesOrReasons:
        results: ValuesOrReasons = {}
        for group in {name.partition("_")[0] for name in requested}:
            family, *arguments = group.split("-")
            values_by_name = families[family](*arguments)
            results |= {f"{group}_{feature}": result for feature, result in values_by_name.items()}
        return results

    return [compute_groups]


def _compute_moments(values: NDArray[np.float64]) -> ValuesOrReasons:
    moments = texture.compute_first_order(values)
    moments["Kurtosis"] -= 3
    return {name: to_finite_or_reason(moments[name]) for name in MOMENTS}


def compute_histogram_features(values: NDArray[np.float64]) -> ValuesOrReasons:
    percentile_values = np.percentile(values, PERCENTILES, method="inverted_cdf")
    ranks = zip(PERCENTILES, percentile_values, strict=True)
    return _compute_moments(values) | {f"Perc{rank:02}": float(value) for rank, value in ranks}


def _shift_plane(plane: Plane, step: tuple[int, int]) -> Plane:
    """Return each pixel's neighbor at `step`; `plane` needs a zero border, as it wraps."""
    return np.roll(plane, (-step[0], -step[1]), axis=(0, 1))


def _erode_by_offsets(mask: Plane, offsets: Collection[tuple[int, int]]) -> Plane:
    return np.logical_and.reduce([mask, *(_shift_plane(mask, step) for step in offsets)])


def compute_gradient_features(plane: Plane, mask: Plane) -> ValuesOrReasons:
    cross = ((-1, 0), (1, 0), (0, -1), (0, 1))
    eroded = _erode_by_offsets(mask, cross)
    if eroded.sum() < MIN_TEXTURE_VOXELS:
        return {}
    up, down, left, right = (_shift_plane(plane, step)[eroded].astype(float) for step in cross)
    magnitudes = np.hypot(down - up, right - left)
    return _compute_moments(magnitudes) | {"NonZeros": float(np.mean(magnitudes > 0))}


def _rename_values(values: dict[str, float], names: dict[str, str]) -> ValuesOrReasons:
    return {name: to_finite_or_reason(values.get(source)) for name, source in names.items()}


def compute_glrlm_features(levels: GrayLevels, angle: str) -> ValuesOrReasons:
    directions = levels.layout.select_run_directions(np.array([(0, *DIRECTIONS[angle])]))
    values = texture.evaluate_runs(texture.count_runs(levels, directions), levels)
    return _rename_values(values, GLRLM_FEATURES)


def compute_glcm_features(levels: GrayLevels, angle: str, distance: int) -> ValuesOrReasons:
    pairs = texture.count_cooccurrences(levels, distance * np.array([(0, *DIRECTIONS[angle])]))
    # The symmetric matrix counts each pair twice.
    if pairs.sum() < 2 * MIN_TEXTURE_VOXELS:
        return {}
    values = texture.evaluate_cooccurrences(pairs, levels)
    if np.count_nonzero(pairs) == 1:
        # PyRadiomics returns 1 for the correlation of a constant, which is undefined.
        del values["Correlation"]
    return _rename_values(values, GLCM_FEATURES)


def compute_autoregressive_features(plane: Plane, mask: Plane) -> ValuesOrReasons:
    """Fit least-squares weights of the four causal neighbors on standardized pixels."""
    eroded = _erode_by_offsets(mask, CAUSAL_NEIGHBORS)
    if eroded.sum() < 4 * len(AUTOREGRESSIVE_FEATURES):
        return {}
    values = plane[mask].astype(float)
    z_scores = (plane - values.mean()) / values.std()
    neighbors = np.stack(
        [_shift_plane(z_scores, step)[eroded] for step in CAUSAL_NEIGHBORS], axis=1
    )
    weights, _, rank, _ = np.linalg.lstsq(neighbors, z_scores[eroded])
    if rank < len(CAUSAL_NEIGHBORS):
        return {}
    sigma = np.sqrt(np.mean((z_scores[eroded] - neighbors @ weights) ** 2))
    return dict(
        zip(AUTOREGRESSIVE_FEATURES, map(to_finite_or_reason, [*weights, sigma]), strict=True)
    )


def compute_haar_features(plane: Plane, mask: Plane, scale: int) -> ValuesOrReasons:
    """Return the mean squared coefficients of all 2^`scale` windows inside `mask`."""
    if 2**scale > min(mask.shape):
        return {}
    means, is_inside = plane.astype(float), mask
    for level in range(scale):
        top_left, top_right, bottom_left, bottom_right = _split_quadrants(means, 2**level)
        is_inside = np.logical_and.reduce(_split_quadrants(is_inside, 2**level))
        means = (top_left + top_right + bottom_left + bottom_right) / 4
    if not is_inside.any():
        return {}
    # The first letter is the filter along a row, the second down a column.
    bands = (
        means,
        (top_left + top_right - bottom_left - bottom_right) / 4,
        (top_left - top_right + bottom_left - bottom_right) / 4,
        (top_left - top_right - bottom_left + bottom_right) / 4,
    )
    pairs = zip(BANDS, bands, strict=True)
    return {f"WavEn{name}": float(np.mean(band[is_inside] ** 2)) for name, band in pairs}


def _split_quadrants(plane: Plane, step: int) -> tuple[Plane, ...]:
    return plane[:-step, :-step], plane[:-step, step:], plane[step:, :-step], plane[step:, step:]
