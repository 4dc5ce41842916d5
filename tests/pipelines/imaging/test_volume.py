import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from pipelines.imaging.volume import Grid, Volume

ANGLES = st.tuples(*[st.floats(-3, 3)] * 3)


def create_oblique_volume(angles, mirror=1):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec(angles).as_matrix() * [3 * mirror, 0.7, 1.1]
    affine[:3, 3] = -40, 12, 7
    return Volume(np.arange(120, dtype=np.float32).reshape(4, 5, 6), Grid((4, 5, 6), affine))


@given(ANGLES, st.sampled_from([1, -1]))
def test_to_sitk_preserves_voxel_positions(angles, mirror):
    volume = create_oblique_volume(angles, mirror)
    image = volume.to_sitk()
    position = image.TransformIndexToPhysicalPoint((3, 2, 1))
    assert position == pytest.approx(volume.grid.to_lps([1, 2, 3]))
    assert image[3, 2, 1] == volume.array[1, 2, 3]
    assert Volume.from_sitk(image).grid.matches(volume.grid)


@given(ANGLES)
def test_cropping_and_resampling_agree(angles):
    volume = create_oblique_volume(angles)
    cropped = volume.crop((slice(1, 3), slice(1, 5, 2), slice(2, 5)))
    assert volume.resample(cropped.grid).array == pytest.approx(cropped.array, abs=1e-3)
