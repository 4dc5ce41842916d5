"""PET and diffusion measurements on shapes with known values."""

import numpy as np
import pytest
from scipy import ndimage

from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.measurements.diffusion import compute_darkest_adc, compute_viable_mask
from pipelines.measurements.pet import measure_uptake
from tests.support.feature_regions import compute_distance_map, create_region

SHAPE, SPACING = (40, 40, 60), (2, 2, 2)
DISTANCE_MM = compute_distance_map(SHAPE, SPACING, (20, 20, 20))
NEIGHBOR_DISTANCE_MM = compute_distance_map(SHAPE, SPACING, (20, 20, 32))
LESION_MASK = DISTANCE_MM <= 10
VOXEL_ML = 0.008


def measure_test_uptake(suv, mask=LESION_MASK, **options):
    return measure_uptake(create_region(suv, mask, SPACING), **options)


def test_conical_uptake_matches_analytic_values():
    suv = np.maximum(11.5 - 0.5 * DISTANCE_MM, 1.5)

    result = measure_test_uptake(suv).measurements

    # 90% of the way from 1.5 to 11.5 is 10.5, at 2 mm; 40% of 11.5 is 4.6, at 13.8 mm.
    assert (result["suv_max"], result["suv_min"]) == (11.5, 10.5)
    assert result["suv_mean"] == pytest.approx((11.5 + 6 * 10.5) / 7)
    assert result["mtv_ml"] == pytest.approx(4 / 3 * np.pi * 1.38**3, rel=0.03)
    # The mean radius in a ball is three quarters of its own.
    assert result["tlg_g"] / result["mtv_ml"] == pytest.approx(11.5 - 0.5 * 0.75 * 13.8, rel=0.02)
    assert result["suv_peak"] == pytest.approx(11.5 - 0.5 * 0.75 * 6.2, rel=0.01)


def test_hotter_neighbor_is_excluded():
    suv = ndimage.gaussian_filter(
        np.where(NEIGHBOR_DISTANCE_MM <= 10, 15, np.where(LESION_MASK, 4, 0.5)), 0.5
    )
    neighbor = create_region(suv, NEIGHBOR_DISTANCE_MM <= 10, SPACING).mask

    result = measure_test_uptake(suv, other_masks=[neighbor]).measurements

    assert result["suv_max"] == pytest.approx(4, rel=0.02)
    assert result["mtv_ml"] == pytest.approx(LESION_MASK.sum() * VOXEL_ML, rel=0.1)


def test_cardiac_spill_in_is_excluded():
    heart = 12 * np.exp(-((compute_distance_map(SHAPE, SPACING, (20, 20, 34)) / 12) ** 2))
    suv = np.maximum(np.where(LESION_MASK, 3, 0.5), heart)

    assert measure_test_uptake(suv).measurements["suv_max"] == 3


def test_hot_spot_adjacent_to_mask_is_included():
    suv = 0.5 + 8 * np.exp(-((compute_distance_map(SHAPE, SPACING, (20, 20, 23)) / 5) ** 2))

    assert measure_test_uptake(suv, DISTANCE_MM <= 4).measurements["suv_max"] == 8.5


def test_faint_lesion_does_not_leak_into_background():
    result = measure_test_uptake(
        np.where(LESION_MASK, 1.8, np.where(NEIGHBOR_DISTANCE_MM < 30, 1.0, 0.3))
    )

    assert result.is_faint
    assert result.measurements["mtv_ml"] == pytest.approx(LESION_MASK.sum() * VOXEL_ML)


def test_drawn_pet_mask_is_unchanged():
    result = measure_test_uptake(
        np.maximum(11.5 - 0.5 * DISTANCE_MM, 1.5), DISTANCE_MM <= 6, is_drawn=True
    )

    assert result.region.array.sum() == (DISTANCE_MM <= 6).sum()


def test_zero_uptake():
    result = measure_test_uptake(np.zeros(SHAPE)).measurements

    assert (result["suv_max"], result["suv_mean"], result["tlg_g"]) == (0, 0, 0)


def test_darkest_adc_ignores_outliers_and_boundary():
    adc = np.where(DISTANCE_MM <= 18, 1200.0, 200)
    adc[compute_distance_map(SHAPE, SPACING, (20, 20, 24)) <= 4] = 700
    adc[20, 15, 17], adc[20, 23, 16] = 100, 0

    assert compute_darkest_adc(create_region(adc, DISTANCE_MM <= 20, SPACING)) == 700


def test_darkest_adc_excludes_necrosis():
    lesion = create_region(np.where(DISTANCE_MM <= 8, 400.0, 950), DISTANCE_MM <= 20, SPACING)
    subtraction = Volume(np.where(DISTANCE_MM <= 8, 20.0, 500), lesion.mask.grid)

    assert compute_darkest_adc(lesion) == 400
    assert (
        compute_darkest_adc(
            RegionOfInterest(lesion.image, compute_viable_mask(lesion.mask, subtraction))
        )
        == 950
    )


def test_darkest_adc_requires_three_pixels():
    assert (
        compute_darkest_adc(create_region(np.full(SHAPE, 900), DISTANCE_MM == 0, SPACING)) is None
    )
