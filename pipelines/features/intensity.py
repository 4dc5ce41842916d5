"""The first-order and texture features of one filtered image, or the reason that each has none."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import radiomics
from numpy.typing import NDArray

from pipelines.features.base import (
    TOO_SMALL_REASON,
    FeatureError,
    FeatureTask,
    ValuesOrReasons,
    to_finite_or_reason,
)
from pipelines.features.filters import ImageFactory
from pipelines.features.levels import GrayLevels, MaskLayout, discretize_values
from pipelines.features.texture import TEXTURE_CLASSES, TextureSettings, compute_first_order

# The cost of the co-occurrence features is quadratic in the gray level count.
MAX_GRAY_LEVELS = 1024
BINNED_FIRST_ORDER = ("Entropy", "Uniformity")
UNIFORM_REASON = "The lesion has one grey level in this filtered image."
REMOVED_REASON = "PyRadiomics has removed this feature, which is constant or equals another."

# Maps a feature class to its features, each as {image_class_Feature: Feature}.
FeaturesByClass = dict[str, dict[str, str]]


@functools.cache
def get_deprecations(feature_class: str) -> dict[str, bool]:
    """Map each feature of `feature_class` to whether PyRadiomics deprecates it."""
    return radiomics.getFeatureClasses()[feature_class].getFeatureNames()


@functools.cache
def _get_removal_reasons(feature_class: str) -> dict[str, str]:
    deprecations = get_deprecations(feature_class)
    return {name: REMOVED_REASON for name, is_deprecated in deprecations.items() if is_deprecated}


def _get_binning_error(extremes: NDArray[Any], settings: dict[str, Any]) -> str | None:
    span = float(extremes[1]) - float(extremes[0])
    if not math.isfinite(span):
        return "The filter gives values that are not numbers."
    if (settings.get("binCount") or span / settings.get("binWidth", 25)) > MAX_GRAY_LEVELS:
        return f"The bins give over {MAX_GRAY_LEVELS} grey levels for a range of {span:.4g}."
    return None


@dataclass(frozen=True, eq=False)
class DiscretizedImage:
    """The voxels of one filtered image inside the mask."""

    values: NDArray[Any]
    # The gray levels of `values`, or the reason that they have none.
    levels: GrayLevels | str


@dataclass(frozen=True, eq=False)
class IntensityExtractor:
    """A mask cropped to its bounding box, with the settings of one image type."""

    layout: MaskLayout
    spacing: NDArray[np.float64]
    is_too_small: bool
    settings: dict[str, Any]

    @functools.cached_property
    def texture_settings(self) -> TextureSettings:
        return TextureSettings.from_settings(self.settings, self.layout, self.spacing)

    def discretize_image(self, image: NDArray[Any]) -> DiscretizedImage:
        values = image[self.layout.mask]
        extremes = np.array([values.min(), values.max()])
        if error := _get_binning_error(extremes, self.settings):
            return DiscretizedImage(values, error)
        levels = discretize_values(values, extremes, self.settings)
        return DiscretizedImage(values, GrayLevels.from_levels(levels, self.layout))

    def check_not_uniform(self, image: DiscretizedImage) -> None:
        if self.is_too_small or isinstance(image.levels, str) or len(image.levels.present) > 1:
            return
        bin_width = f"a bin width of {self.settings.get('binWidth', 25):g}"
        bins = "binCount" if self.settings.get("binCount") else bin_width
        raise FeatureError(
            f"The lesion has one grey level: its values run from {image.values.min():.4g} to "
            f"{image.values.max():.4g}, with {bins}."
        )

    def plan_classes(
        self, image: DiscretizedImage, requested: FeaturesByClass
    ) -> list[FeatureTask]:
        """Return a task for each class in `requested`; glcm takes longest, and is first."""
        return [
            functools.partial(self._compute_class, image, name, requested[name])
            for name in sorted(requested, key=lambda name: name != "glcm")
        ]

    def compute_classes(
        self, create_image: ImageFactory, requested: FeaturesByClass
    ) -> ValuesOrReasons:
        results: ValuesOrReasons = {}
        for task in self.plan_classes(self.discretize_image(create_image()), requested):
            results |= task()
        return results

    def _compute_class(
        self, image: DiscretizedImage, feature_class: str, features: dict[str, str]
    ) -> ValuesOrReasons:
        """Return the value or reason of each of `features`; an undefined one can be absent."""
        levels = image.levels
        if feature_class == "firstorder":
            histogram = None if isinstance(levels, str) else levels.histogram
            shift = self.settings.get("voxelArrayShift", 0)
            values = compute_first_order(image.values, histogram, shift, math.prod(self.spacing))
            reasons = dict.fromkeys(BINNED_FIRST_ORDER, levels) if isinstance(levels, str) else {}
        elif isinstance(levels, str):
            return dict.fromkeys(features, levels)
        elif self.is_too_small or len(levels.present) == 1:
            return dict.fromkeys(
                features, TOO_SMALL_REASON if self.is_too_small else UNIFORM_REASON
            )
        else:
            compute_values = TEXTURE_CLASSES[feature_class]
            values = compute_values(levels, self.texture_settings, features.values())
            reasons = _get_removal_reasons(feature_class)
        results: ValuesOrReasons = {**values, **reasons}
        if not math.isfinite(sum(values.values())):
            results = {name: to_finite_or_reason(value) for name, value in values.items()} | reasons
        return {name: results[feature] for name, feature in features.items() if feature in results}
