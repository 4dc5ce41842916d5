"""Small synthetic regions of interest for feature tests."""

import numpy as np
from scipy import ndimage

from pipelines.features.extraction import extract_role_features
from pipelines.features.parameters import validate_parameters
from pipelines.features.sets import resolve_feature_set
from pipelines.imaging.volume import Grid, RegionOfInterest, Volume
from pipelines.options import FeatureRequest


def create_axial_grid(shape, spacing=(1, 1, 1)):
    affine = np.eye(4)
    affine[:3, :3] = np.diag(spacing)[::-1]
    return Grid(tuple(shape), affine)


def create_region(image, mask, spacing=(1, 1, 1)):
    grid = create_axial_grid(image.shape, spacing)
    return RegionOfInterest(Volume(image, grid), Volume(mask, grid))


def compute_distance_map(shape, spacing, center):
    axes = np.ix_(
        *(
            (np.arange(size) - center_index) * spacing_mm
            for size, spacing_mm, center_index in zip(shape, spacing, center, strict=True)
        )
    )
    return np.sqrt(sum(axis**2 for axis in axes))


def create_textured_region(
    shape=(30, 90, 96), spacing=(2.2, 0.8, 0.8), center=None, radius=6, dtype=np.int16
):
    center = np.divide(shape, 2).round() if center is None else center
    mask = compute_distance_map(shape, spacing, center) <= radius
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 0.7)
    region = create_region((400 + 300 * mask + 300 * noise).astype(dtype), mask, spacing)
    return RegionOfInterest(region.image, region.mask.crop(region.mask.get_bounding_box()))


def create_site_set(**definition):
    return resolve_feature_set(
        FeatureRequest(feature_set="site", definition=validate_parameters(definition))
    )


def extract_site_features(region, **definition):
    return extract_role_features(create_site_set(**definition), None, region)
