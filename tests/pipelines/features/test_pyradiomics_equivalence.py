"""Cropping and shared computation give the same values as PyRadiomics."""

import numpy as np
import pytest
import SimpleITK as sitk
from radiomics.featureextractor import RadiomicsFeatureExtractor

from pipelines.features.extraction import extract_role_features
from pipelines.features.sets import load_feature_set
from tests.support.feature_regions import create_site_set, create_textured_region

NODES = load_feature_set("nodes")
SHRINKAGE = load_feature_set("shrinkage")
FILTERS = {"Original": {}, "LoG": {"sigma": [1.5]}, "Wavelet": {"binWidth": 10}}
POINTWISE_FILTERS = ("Square", "SquareRoot", "Logarithm", "Exponential", "Gradient")
FEATURE_SUBSET = {"firstorder": None, "glcm": None, "gldm": ["DependenceEntropy"]}
RESAMPLED_SET = create_site_set(
    setting={"resampledPixelSpacing": [1, 1, 1]},
    imageType=FILTERS,
    featureClass=FEATURE_SUBSET | {"shape": None},
)

CASES = {
    "shrinkage": (SHRINKAGE, {}),
    "nodes": (NODES, {"dtype": np.float32}),
    "thick slices": (RESAMPLED_SET, {"spacing": (6, 1.3, 1.3), "radius": 9}),
    "one slice": (RESAMPLED_SET, {"spacing": (8, 0.7, 0.7)}),
    "in a corner": (RESAMPLED_SET, {"center": (0, 2, 94)}),
    "new voxels on old ones": (RESAMPLED_SET, {"spacing": (3, 1, 1)}),
    "new voxels between old ones": (RESAMPLED_SET, {"spacing": (3, 0.5, 0.5)}),
    "already at 1 mm": (RESAMPLED_SET, {"spacing": (1, 1, 1)}),
    "not resampled": (create_site_set(imageType=FILTERS, featureClass=FEATURE_SUBSET), {}),
    "not resampled, at an edge": (
        create_site_set(imageType=FILTERS, featureClass=FEATURE_SUBSET),
        {"center": (14, 3, 50), "shape": (29, 91, 96)},
    ),
    "cropped first": (
        create_site_set(setting={"preCrop": True}, imageType=FILTERS, featureClass=FEATURE_SUBSET),
        {},
    ),
    "pointwise filters": (
        create_site_set(
            setting={"binCount": 16},
            imageType={kind: {} for kind in POINTWISE_FILTERS},
            featureClass=FEATURE_SUBSET,
        ),
        {},
    ),
    "2D": (
        create_site_set(
            setting={"force2D": True, "resampledPixelSpacing": [1, 1, 0], "binWidth": 2},
            imageType={"Wavelet": {"level": 2, "wavelet": "haar", "binWidth": 30}, "LBP2D": {}},
            featureClass=FEATURE_SUBSET,
        ),
        {},
    ),
    "outliers and one-way pairs": (
        create_site_set(
            setting={"normalize": True, "removeOutliers": 5, "binWidth": 0.3, "distances": [1, 2]}
            | {"symmetricalGLCM": False, "resegmentRange": [-2, 2], "resegmentMode": "sigma"}
        ),
        {},
    ),
}


@pytest.mark.parametrize(("feature_set", "region_spec"), CASES.values(), ids=CASES)
def test_values_match_uncropped_pyradiomics(feature_set, region_spec):
    region = create_textured_region(**region_spec)
    uncropped = region.crop_to_mask(1000)
    extractor = RadiomicsFeatureExtractor(feature_set.parameters, additionalInfo=False)
    expected = extractor.execute(uncropped.image.to_sitk(), uncropped.mask.to_sitk())

    results = extract_role_features(feature_set, None, region)

    values = {name: value for name, value in results.items() if isinstance(value, float)}
    assert results.keys() == {
        name for name in expected if not name.endswith(feature_set.excluded_features)
    }
    assert len(values) > 0.8 * len(results)
    assert values == pytest.approx(
        {feature_name: float(np.real(expected[feature_name])) for feature_name in values},
        rel=1e-6,
        abs=1e-8,
    )


def test_values_are_independent_of_thread_count():
    default_thread_count, results = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads(), []
    try:
        for thread_count in (1, 7):
            sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(thread_count)
            results.append(
                extract_role_features(NODES, "t2", create_textured_region(spacing=(3, 0.5, 0.5)))
            )
    finally:
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(default_thread_count)

    assert results[0] == results[1]
