"""Prognode's feature formulas, on inputs with analytic solutions."""

import numpy as np
import pytest
from scipy.signal import lfilter

from pipelines.features import averaged, mazda
from pipelines.features.base import FeatureError
from pipelines.features.extraction import extract_role_features
from pipelines.features.levels import GrayLevels, MaskLayout
from pipelines.features.sets import load_feature_set
from pipelines.imaging.size import compute_largest_area_mm2, compute_length_mm
from pipelines.imaging.volume import Grid, RegionOfInterest, Volume
from tests.support.feature_regions import create_region, create_textured_region

RECTAL = load_feature_set("rectal")
ROWS, COLUMNS = np.indices((40, 40))


def extract_slice_features(plane):
    return extract_role_features(
        RECTAL, None, create_region(plane[None], np.ones((1, *plane.shape), bool), (3, 1, 1))
    )


def test_autoregressive_weights_are_recovered():
    left, upper_left, above, upper_right = weights = (0.4, -0.15, 0.3, 0.1)
    field = np.random.default_rng(0).standard_normal((320, 320))
    for row in range(1, len(field)):
        previous_row = field[row - 1]
        excitation = (
            upper_left * np.roll(previous_row, 1)
            + above * previous_row
            + upper_right * np.roll(previous_row, -1)
        )
        field[row] = lfilter([1], [1, -left], field[row] + excitation)
    field = field[20:, 20:-20]

    features = extract_slice_features(500 + 40 * field)

    assert [features[f"autoregressive_Teta{index}"] for index in (1, 2, 3, 4)] == pytest.approx(
        weights, abs=0.01
    )
    assert features["autoregressive_Sigma"] == pytest.approx(1 / field.std(), rel=0.01)


def test_ramp_has_constant_gradient():
    mask = np.pad(np.ones((38, 38), bool), 1)

    features = mazda.compute_gradient_features(3 * ROWS + 4 * COLUMNS, mask)

    assert (features["Mean"], features["Variance"], features["NonZeros"]) == (10, 0, 1)
    assert isinstance(features["Skewness"], str)


def test_step_edge_gradient_moments():
    features = mazda.compute_gradient_features(
        5 * (COLUMNS >= 20), np.pad(np.ones((38, 38), bool), 1)
    )

    fraction = 2 / 36
    variance = fraction * (1 - fraction)
    assert features == pytest.approx(
        {
            "Mean": 5 * fraction,
            "Variance": 25 * variance,
            "Skewness": (1 - 2 * fraction) / variance**0.5,
            "Kurtosis": (1 - 6 * variance) / variance,
            "NonZeros": fraction,
        }
    )


@pytest.mark.parametrize(
    ("pattern", "band"),
    [((-1) ** COLUMNS, "HL"), ((-1) ** ROWS, "LH"), ((-1) ** (ROWS + COLUMNS), "HH")],
)
def test_periodic_pattern_energy_in_one_haar_band(pattern, band):
    plane, mask = 10 + 3 * pattern, np.ones(pattern.shape, bool)
    flat = {"WavEnLL": 100, "WavEnLH": 0, "WavEnHL": 0, "WavEnHH": 0}

    assert mazda.compute_haar_features(plane, mask, 1) == flat | {f"WavEn{band}": 9}
    assert mazda.compute_haar_features(plane, mask, 2) == flat


@pytest.mark.parametrize("scale", mazda.SCALES)
def test_ramp_haar_detail_doubles_per_scale(scale):
    features = mazda.compute_haar_features(COLUMNS, np.ones(COLUMNS.shape, bool), scale)

    assert (features["WavEnHL"], features["WavEnLH"]) == ((2**scale / 4) ** 2, 0)


def test_direction_and_distance_names():
    # Two values lie one deviation either side of their mean: in bins 22 and 43 of 64.
    diagonal = extract_slice_features(100 + 50 * ((ROWS + COLUMNS) % 4 < 2))
    vertical = extract_slice_features(100 + 50 * (COLUMNS % 2))

    assert [diagonal[f"glcm-045-d{index}_Contrast"] for index in mazda.DISTANCES] == [0] * 5
    assert [diagonal[f"glcm-135-d{index}_Contrast"] for index in (1, 2, 3)] == [21**2, 0, 21**2]
    assert [vertical[f"glcm-000-d{index}_Correlat"] for index in (1, 2)] == pytest.approx([-1, 1])
    assert (vertical["glrlm-000_Fraction"], vertical["glrlm-090_LngREmph"]) == (1, 40**2)


def test_percentiles_are_not_interpolated():
    features = mazda.compute_histogram_features(np.arange(1.0, 201))

    assert [features[f"Perc{rank:02}"] for rank in mazda.PERCENTILES] == [2, 20, 100, 180, 198]


def test_haralick_correlation_uses_row_sums():
    row = np.array([1, 2, 3, 3, 3])
    features = averaged.compute_glcm_features(
        GrayLevels.from_levels(row, MaskLayout(np.ones((1, 1, 5), bool))), 4
    )

    # Pairs of bins (0,1), (1,2), (2,2), (2,2), so the row sums are 1/8, 2/8, 5/8 and 0.
    assert features["Correlation2"] == pytest.approx((10 / 4 - 1 / 16) / (30 / 256 - 1 / 16))


def test_cad_pcr_is_invariant_to_scale_and_outliers():
    region = create_textured_region(dtype=float).crop_to_mask()
    voxels = 10 * region.image.array + 7
    voxels[voxels == voxels[region.mask.array].max()] = 1e6
    changed = RegionOfInterest(Volume(voxels, region.image.grid), region.mask)

    before, after = (
        extract_role_features(load_feature_set("cad-pcr"), None, case) for case in (region, changed)
    )

    assert after == pytest.approx(before)
    assert 200 < before["subtraction_glcm_SumAverage"] < 312


def test_rectal_features_use_largest_slice_only():
    region = create_textured_region(radius=9).crop_to_mask()
    largest_index = region.mask.array.sum(axis=(1, 2)).argmax()
    voxels = np.zeros_like(region.image.array)
    voxels[largest_index] = np.where(region.mask.array, region.image.array, 9999)[largest_index]
    single_slice = RegionOfInterest(Volume(voxels, region.image.grid), region.mask)

    assert extract_role_features(RECTAL, None, single_slice) == extract_role_features(
        RECTAL, None, region
    )


def permute_axes(volume, order, flips):
    """Permute and flip the array axes, preserving patient coordinates."""
    volume = volume.crop(tuple(slice(None, None, -1 if flip else 1) for flip in flips))
    array = volume.array.transpose(order)
    return Volume(array, Grid(array.shape, volume.grid.affine[:, [*order, 3]]))


@pytest.mark.parametrize(
    ("order", "flips"), [((0, 2, 1), (0, 1, 0)), ((2, 1, 0), (1, 1, 1)), ((1, 2, 0), (0, 0, 1))]
)
def test_rectal_features_are_invariant_to_axis_order(order, flips):
    region = create_textured_region(radius=9).crop_to_mask(3)
    permuted = RegionOfInterest(
        permute_axes(region.image, order, flips), permute_axes(region.mask, order, flips)
    )

    assert extract_role_features(RECTAL, None, permuted) == extract_role_features(
        RECTAL, None, region
    )
    assert compute_length_mm(permuted.mask) == pytest.approx(9 * 2.2)
    assert compute_largest_area_mm2(permuted.mask) == pytest.approx(np.pi * 9**2, rel=0.02)


def test_rectal_features_reject_sagittal_image():
    region = create_textured_region().crop_to_mask()
    grid = Grid(region.image.grid.shape, region.image.grid.affine[[2, 1, 0, 3]])

    with pytest.raises(FeatureError, match="sagittal"):
        extract_role_features(
            RECTAL,
            None,
            RegionOfInterest(Volume(region.image.array, grid), Volume(region.mask.array, grid)),
        )
