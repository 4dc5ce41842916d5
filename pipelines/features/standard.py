"""Feature sets defined by PyRadiomics parameters, computing only what is requested."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from radiomics import imageoperations
from radiomics.featureextractor import RadiomicsFeatureExtractor

from pipelines.features.base import MIN_TEXTURE_VOXELS, FeatureError, FeatureTask, ValuesOrReasons
from pipelines.features.filters import list_image_names, plan_filtered_images
from pipelines.features.intensity import FeaturesByClass, IntensityExtractor, get_deprecations
from pipelines.features.levels import MaskLayout
from pipelines.features.preprocessing import crop_mask, preprocess_region
from pipelines.features.sets import FEATURE_CLASSES, FeatureSet
from pipelines.features.shape import compute_shape_features
from pipelines.imaging.volume import BoundingBox, RegionOfInterest, Volume

SHAPE_CLASSES = ("shape", "shape2D")
TOO_THIN_REASON = "The image is too thin round the lesion for this filter."


def list_features(feature_set: FeatureSet) -> list[str]:
    """List the feature names as image_class_Feature, as in PyRadiomics."""
    settings, filters = _resolve_settings(feature_set)
    all_classes = [*FEATURE_CLASSES, "shape2D"] if settings["force2D"] else FEATURE_CLASSES
    enabled = feature_set.parameters.get("featureClass") or dict.fromkeys(all_classes)
    shape_features: list[str] = []
    intensity_features: list[str] = []
    for category in (*SHAPE_CLASSES, *FEATURE_CLASSES[1:]):
        if category in enabled:
            deprecations = get_deprecations(category)
            current = [name for name, is_deprecated in deprecations.items() if not is_deprecated]
            features = [
                f"{category}_{name}" for name in dict.fromkeys(enabled[category] or current)
            ]
            (shape_features if category in SHAPE_CLASSES else intensity_features).extend(features)
    intensity_features = [
        feature for feature in intensity_features if feature not in feature_set.excluded_features
    ]
    images = [
        name for category in filters for name in list_image_names(category, filters[category])
    ]
    return [f"original_{feature}" for feature in shape_features] + [
        f"{image}_{feature}" for image in images for feature in intensity_features
    ]


def plan_tasks(
    feature_set: FeatureSet, region: RegionOfInterest, requested: Collection[str]
) -> list[FeatureTask]:
    """Preprocess `region`, and return a task for each filtered image and each unfiltered class."""
    settings, filters = _resolve_settings(feature_set)
    by_image = dict(_group_features(tuple(requested)))
    image, morphological_mask, box = preprocess_region(region, settings, filters)
    mask = morphological_mask
    _validate_mask(mask, settings)
    if settings["resegmentRange"]:
        mask, box = crop_mask(_resegment_mask(image, mask, box, settings))
        _validate_mask(mask, settings)
    voxel_count = int(min(np.count_nonzero(region.mask.array), np.count_nonzero(mask.array)))
    max_distance = max(max(filter_settings["distances"]) for filter_settings in filters.values())
    layout = MaskLayout(np.ascontiguousarray(mask.array), max_distance)
    spacing, is_too_small = mask.grid.spacing, voxel_count < MIN_TEXTURE_VOXELS
    extractors = {
        image_type: IntensityExtractor(layout, spacing, is_too_small, filter_settings)
        for image_type, filter_settings in filters.items()
    }
    shape_mask = mask if settings.get("resegmentShape") else morphological_mask
    tasks: list[FeatureTask] = [
        functools.partial(_compute_shape_class, feature_class, shape_mask, features, settings)
        for feature_class, features in by_image.pop("shape", {}).items()
    ]
    extractor = extractors.pop("Original", None)
    enabled_classes = feature_set.parameters.get("featureClass") or FEATURE_CLASSES
    if extractor and not set(enabled_classes) <= set(SHAPE_CLASSES):
        original = extractor.discretize_image(image.array[box])
        extractor.check_not_uniform(original)
        tasks += extractor.plan_classes(original, by_image.pop("original", {}))
    for image_type, extractor in extractors.items():
        factories = plan_filtered_images(image, box, image_type, extractor.settings, by_image)
        tasks += [
            functools.partial(extractor.compute_classes, factory, by_image.pop(name))
            for name, factory in factories.items()
        ]
    if by_image:
        unfiltered = [
            name for classes in by_image.values() for names in classes.values() for name in names
        ]
        tasks.append(lambda: dict.fromkeys(unfiltered, TOO_THIN_REASON))
    return tasks


@functools.lru_cache(maxsize=64)
def _group_features(names: tuple[str, ...]) -> dict[str, FeaturesByClass]:
    """Group `names` by filtered image and class; the shape classes are under the key "shape"."""
    groups: dict[str, FeaturesByClass] = {}
    for name in names:
        image_name, feature_class, feature = name.split("_")
        classes = groups.setdefault("shape" if feature_class in SHAPE_CLASSES else image_name, {})
        classes.setdefault(feature_class, {})[name] = feature
    return groups


def _resolve_settings(feature_set: FeatureSet) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the general settings and the settings of each image type."""
    parameters = feature_set.parameters
    # Masks have a single label and already match the image geometry.
    fixed_settings = {"label": 1, "correctMask": False}
    general_settings = RadiomicsFeatureExtractor._getDefaultSettings() | parameters.get(
        "setting", {}
    )
    image_types = parameters.get("imageType") or {"Original": {}}
    order = sorted(image_types, key=lambda image_type: (image_type != "Original", image_type))
    return general_settings | fixed_settings, {
        image_type: general_settings | (image_types[image_type] or {}) | fixed_settings
        for image_type in order
    }


def _validate_mask(mask: Volume, settings: dict[str, Any]) -> None:
    """Check the cropped `mask` against `minimumROIDimensions` and `minimumROISize`."""
    voxel_count = np.count_nonzero(mask.array)
    if voxel_count <= (settings["minimumROISize"] or 1):
        raise FeatureError(f"The lesion is too small: it has {voxel_count} voxel(s).")
    dimensions = sum(size > 1 for size in mask.array.shape)
    if dimensions < settings["minimumROIDimensions"]:
        raise FeatureError(f"The lesion is too small: it extends in {dimensions} dimension(s).")


def _resegment_mask(
    image: Volume, mask: Volume, box: BoundingBox, settings: dict[str, Any]
) -> Volume:
    """Return the resegmented `mask`, which fills `box`, on the grid of `image`."""
    full_mask = Volume(np.zeros(image.grid.shape, dtype=bool), image.grid)
    full_mask.array[box] = mask.array
    try:
        resegmented = imageoperations.resegmentMask(
            image.to_sitk(), full_mask.to_sitk(), **settings
        )
    except ValueError as error:
        raise FeatureError("resegmentRange leaves too few of the lesion's voxels.") from error
    return Volume(Volume.from_sitk(resegmented).array > 0, image.grid)


def _compute_shape_class(
    feature_class: str, mask: Volume, features: dict[str, str], settings: dict[str, Any]
) -> ValuesOrReasons:
    results = compute_shape_features(feature_class, mask, features.values(), settings)
    return {name: results[feature] for name, feature in features.items()}
