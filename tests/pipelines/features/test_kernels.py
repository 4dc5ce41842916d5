"""The kernels' cache, and their paths for inputs larger than the property tests generate."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from pipelines.features import texture
from pipelines.features.extraction import list_feature_names
from pipelines.features.levels import GrayLevels, MaskLayout
from pipelines.features.preprocessing import preprocess_region
from tests.support.feature_regions import (
    create_region,
    create_site_set,
    create_textured_region,
    extract_site_features,
)

KERNEL_SOURCE = """
from pipelines.features.kernels.compiler import compile_kernel

@compile_kernel
def add_one(value: int) -> int:
    return value + 1

print(add_one(1), len(add_one.stats.cache_hits))
"""


def run_kernel_script(directory, **environment):
    script_path = directory / "script.py"
    if not script_path.exists():
        script_path.write_text(KERNEL_SOURCE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.check_output(
        [sys.executable, script_path], env=environment, text=True
    ).split()


def test_kernels_work_on_read_only_installation(tmp_path):
    # A file in place of a directory is unwritable for root too.
    unwritable_path = tmp_path / "__pycache__"
    unwritable_path.touch()
    no_cache = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(unwritable_path))
    with_cache = no_cache | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    assert run_kernel_script(tmp_path, **no_cache) == ["2", "0"]
    assert run_kernel_script(tmp_path, **with_cache) == ["2", "0"]
    assert run_kernel_script(tmp_path, **with_cache) == ["2", "1"]


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("sigma", "level_count"), [(0, 8), (0, 150), (1, 60), (3, 200)])
def test_mcc_equals_second_singular_value(sigma, level_count, is_symmetric):
    image = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((24,) * 3), sigma)
    layout = MaskLayout(np.ones(image.shape, bool))
    levels = GrayLevels.from_range(image.ravel(), layout, image.min(), image.max(), level_count)
    stack = texture.count_cooccurrences(levels, layout.list_directions(), is_symmetric)
    marginals = stack.sum(axis=1, keepdims=True) * stack.sum(axis=2, keepdims=True)
    singular_values = np.linalg.svd(stack / np.sqrt(marginals.clip(1)), compute_uv=False)

    values = texture.evaluate_cooccurrences(stack, levels, needs_mcc=True)

    assert values["MCC"] == pytest.approx(singular_values[:, 1].mean(), rel=1e-7)


@pytest.mark.parametrize("weighting_norm", [None, "euclidean"])
def test_values_are_independent_of_batches(monkeypatch, weighting_norm):
    region, setting = create_textured_region(), {"weightingNorm": weighting_norm}
    expected = extract_site_features(
        region, setting=setting, featureClass={"glcm": None, "gldm": None}
    )
    monkeypatch.setattr(texture, "MAX_BATCH_CELLS", 2000)

    values = extract_site_features(
        region, setting=setting, featureClass={"glcm": None, "gldm": None}
    )

    assert values == pytest.approx(expected, rel=1e-12)


def test_two_slice_image_is_resampled_with_mirrored_edges():
    image = np.random.default_rng(0).integers(100, 900, (2, 12, 12)).astype(np.int16)
    region = create_region(image, np.ones(image.shape, bool), (3, 1, 1))
    settings = {"resampledPixelSpacing": [1, 1, 1], "interpolator": "sitkBSpline"}
    positions = np.meshgrid(np.arange(-1, 5) / 3, range(12), range(12), indexing="ij")
    expected = ndimage.map_coordinates(image, positions, output=float, mode="mirror")

    resampled, *_ = preprocess_region(region, settings | {"padDistance": 5, "normalize": False}, {})

    # Truncation to the pixel type changes a value by at most 1.
    assert resampled.array == pytest.approx(expected, abs=1.001)


def test_integer_and_float_sigmas_keep_their_own_names():
    names = [
        list_feature_names(create_site_set(imageType={"LoG": {"sigma": [sigma]}}))[-1]
        for sigma in (2, 2.0)
    ]

    assert "log-sigma-2-mm" in names[0]
    assert "log-sigma-2-0-mm" in names[1]


def test_analysis_worker_needs_no_numba_for_shipped_models(tmp_path):
    code = (
        "import pathlib, sys; from node.scheduler.handlers import prepare_worker;"
        "prepare_worker('analyse', pathlib.Path(sys.argv[1])); assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
