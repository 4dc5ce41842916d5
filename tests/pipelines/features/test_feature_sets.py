import subprocess
import sys

import numpy as np
import pytest

from pipelines.features.base import FeatureError
from pipelines.features.extraction import (
    extract_features,
    extract_role_features,
    list_feature_names,
)
from pipelines.features.sets import (
    BUILT_IN_SETS,
    ROLE_PREFIXES,
    get_required_roles,
    load_feature_set,
    select_subtraction_phase,
)
from pipelines.features.texture import TEXTURE_CLASSES
from pipelines.options import AnalysisSettings, FeatureRequest
from tests.support.feature_regions import (
    create_region,
    create_textured_region,
    extract_site_features,
)

NODES_PAPER_FEATURES = """
    T2_wavelet-LHH_ngtdm_Complexity T2_wavelet-LLL_firstorder_Minimum
    T2_wavelet-HLH_firstorder_Kurtosis T2_log-sigma-1-0-mm-3D_ngtdm_Complexity
    ADC_wavelet-LHL_gldm_LargeDependenceLowGrayLevelEmphasis DCE_wavelet-LHH_glcm_ClusterProminence
    DCE_wavelet-LHL_firstorder_RootMeanSquared DCE_wavelet-HHL_firstorder_Median
    DCE_wavelet-HHL_firstorder_Maximum PET_log-sigma-3-0-mm-3D_glrlm_GrayLevelVariance
    PET_wavelet-LHH_glcm_Autocorrelation PET_wavelet-LHH_glszm_SmallAreaHighGrayLevelEmphasis
    PET_wavelet-LHL_glszm_SmallAreaHighGrayLevelEmphasis
"""
FEATURE_COUNTS = {"shrinkage": 4199, "cad-pcr": 27, "nodes": 4472, "rectal": 279}
REGIONS = dict.fromkeys(ROLE_PREFIXES, create_textured_region(shape=(16, 40, 40), radius=7))


def extract_set(name, names=None, regions=REGIONS, **request):
    return extract_features([FeatureRequest(feature_set=name, names=names, **request)], regions)[
        name
    ]


@pytest.mark.parametrize("name", BUILT_IN_SETS)
def test_subset_matches_full_set(name):
    names = list_feature_names(load_feature_set(name))
    selected = np.random.default_rng(0).choice(names, 20, replace=False).tolist()

    full, subset = extract_set(name), extract_set(name, selected)

    assert len(set(names)) == len(names) == FEATURE_COUNTS[name]
    assert sorted([*full.values, *full.missing]) == sorted(names)
    assert len(full.values) > 0.95 * len(names)
    assert subset.values == {
        feature_name: full.values[feature_name]
        for feature_name in selected
        if feature_name in full.values
    }
    assert subset.missing == {
        feature_name: full.missing[feature_name]
        for feature_name in selected
        if feature_name in full.missing
    }
    assert subset.fingerprint == full.fingerprint == load_feature_set(name).fingerprint


def test_only_requested_matrices_are_built(monkeypatch):
    built = []
    for feature_class, original in TEXTURE_CLASSES.items():

        def spy(*arguments, feature_class=feature_class, original=original):
            built.append(feature_class)
            return original(*arguments)

        monkeypatch.setitem(TEXTURE_CLASSES, feature_class, spy)
    requests = [
        FeatureRequest(feature_set="shrinkage", names=(name,))
        for name in (
            "T2_original_glcm_Idm",
            "T2_original_glcm_Id",
            "ADC_wavelet-LHL_ngtdm_Busyness",
        )
    ]

    assert len(extract_features(requests, REGIONS)["shrinkage"].values) == 3
    assert sorted(built) == ["glcm", "ngtdm"]
    assert get_required_roles(requests) == {"t2", "adc"}


def test_nodes_paper_features_are_extracted():
    assert sorted(extract_set("nodes", NODES_PAPER_FEATURES.split()).values) == sorted(
        NODES_PAPER_FEATURES.split()
    )
    assert len(NODES_PAPER_FEATURES.split()) == 13


def test_fingerprints_are_stable():
    assert {name: load_feature_set(name).fingerprint for name in BUILT_IN_SETS} == {
        "shrinkage": "10e3fe5cf08c4bab",
        "cad-pcr": "3d1381ba48090465",
        "nodes": "1aca789cee4e80b6",
        "rectal": "3376a0d27e99049f",
    }


def test_early_seconds_changes_dce_fingerprints():
    early_settings = AnalysisSettings(early_seconds=60)
    changed = {
        name
        for name in BUILT_IN_SETS
        if load_feature_set(name, early_settings).fingerprint != load_feature_set(name).fingerprint
    }

    assert changed == {"shrinkage", "nodes"}


@pytest.mark.parametrize(
    ("seconds", "phase"),
    [([-60, 90, 180], 1), ([None] * 3, 1), ([-9, 2, 17, 32, 47], 3), ([-9, 5, 20], 2)],
)
def test_select_subtraction_phase(seconds, phase):
    assert select_subtraction_phase(seconds) == phase


def test_fingerprint_imports_no_heavy_library():
    code = (
        "import sys; from pipelines.features.sets import load_feature_set as load;"
        "load('nodes').fingerprint; assert not {'radiomics', 'numba', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_features_have_reasons():
    names = ("PET_original_glcm_Idm", "T2_original_glcm_SumAverage", "T2_original_glcm_Idm")

    features = extract_set("nodes", names, {"t2": REGIONS["t2"]})
    invalid = extract_set("site", names, definition={"setting": {"binWidth": -1}})

    assert list(features.values) == [names[2]]
    assert "no PET image" in features.missing[names[0]]
    assert "no such feature" in features.missing[names[1]]
    assert "binWidth" in invalid.missing[names[0]]


def create_box_region(*box):
    image = create_textured_region(shape=(10, 20, 20)).image.array
    mask = np.zeros(image.shape, dtype=bool)
    mask[box] = True
    return create_region(image, mask, (3, 2, 2))


@pytest.mark.parametrize("name", BUILT_IN_SETS)
@pytest.mark.parametrize("box", [np.s_[0:0], np.s_[5, 5, 5], np.s_[5, 5, 5:8], np.s_[5, 5:7, 5:8]])
def test_tiny_lesion_has_no_texture(name, box):
    role = load_feature_set(name).roles[0]

    features = extract_set(name, regions={role: create_box_region(*np.index_exp[box])})

    assert all(
        "_firstorder_" in feature_name or "_shape_" in feature_name
        for feature_name in features.values
    )
    reasons = {
        reason
        for feature_name, reason in features.missing.items()
        if feature_name.startswith(ROLE_PREFIXES[role])
    }
    assert all("too small" in reason or "too thin" in reason for reason in reasons)
    assert reasons


def test_single_slice_lesion_has_no_least_axis():
    features = extract_site_features(
        create_box_region(*np.s_[5, 4:12, 4:14]), setting={"binWidth": 20}
    )

    missing = {name for name, value in features.items() if isinstance(value, str)}
    assert missing == {"original_shape_LeastAxisLength", "original_shape_Flatness"}


def test_single_gray_level_handling():
    region = REGIONS["t2"]
    z_score_settings = {"normalize": True, "voxelArrayShift": 3}
    filters = {"Original": {}, "Gradient": {"binWidth": 1e6}}

    with pytest.raises(FeatureError, match=r"one grey level.*bin width of 25"):
        extract_site_features(region, setting=z_score_settings)
    rejected = extract_set("site", definition={"setting": z_score_settings})
    features = extract_site_features(region, imageType=filters)

    assert not rejected.values
    assert "one grey level" in rejected.missing["T2_original_firstorder_Mean"]
    for name, value in features.items():
        is_texture = name.startswith("gradient_") and "_firstorder_" not in name
        assert isinstance(value, str) == is_texture, name


def test_binning_does_not_overflow_dtype():
    voxels = np.random.default_rng(0).integers(100, 256, (6, 6, 6))
    narrow, wide = (
        create_region(voxels.astype(dtype), voxels > 0) for dtype in (np.uint8, np.int32)
    )
    shrinkage, requested = load_feature_set("shrinkage"), ["original_glcm_Contrast"]

    assert extract_role_features(shrinkage, None, narrow, requested) == extract_role_features(
        shrinkage, None, wide, requested
    )


def test_distance_exceeding_lesion_is_missing():
    features = extract_site_features(
        create_box_region(*np.s_[4:7, 4:7, 4:7]), setting={"distances": [4], "binWidth": 5}
    )

    assert "too small" in features["original_glcm_Contrast"]


def test_excess_gray_levels_are_missing():
    features = extract_site_features(REGIONS["t2"], setting={"binWidth": 1e-6})

    assert "over 1024 grey levels" in features["original_glcm_Contrast"]
    assert "over 1024 grey levels" in features["original_firstorder_Entropy"]
    assert features["original_firstorder_Mean"] == pytest.approx(700, abs=30)


@pytest.mark.parametrize("name", BUILT_IN_SETS)
def test_nan_voxels_are_rejected(name):
    region = create_textured_region(shape=(16, 40, 40), dtype=np.float32)
    region.image.array[8, 20, 20] = np.nan

    with pytest.raises(FeatureError, match="not numbers"):
        extract_role_features(load_feature_set(name), None, region)
