import numpy as np
import pytest
from scipy import ndimage

from pipelines.registration.smoothing import smooth_array


@pytest.mark.parametrize("shape", [(1, 2, 7), (9, 8, 6), (11, 256, 256)])
@pytest.mark.parametrize("weights", [(0.5,), (1.0, 0.25)])
def test_smoothing_equals_scipy(shape, weights):
    array = expected = np.random.default_rng(0).random(shape, np.float32)
    kernel = np.array([*weights[::-1], 1, *weights])
    for axis in range(3):
        expected = ndimage.convolve1d(expected, kernel / kernel.sum(), axis, mode="nearest")
    np.testing.assert_allclose(smooth_array(array, weights), expected, atol=1e-6)
