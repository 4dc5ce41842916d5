"""PyRadiomics' image types, evaluated in the lesion's bounding box."""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pywt
import SimpleITK as sitk
from numpy.typing import NDArray
from radiomics import imageoperations

from pipelines.features.kernels.spatial import convolve_strided, filter_recursively
from pipelines.imaging.volume import BoundingBox, Volume

# Returns a filtered image, cropped to the box.
ImageFactory = Callable[[], NDArray[Any]]

# Deriche's approximation of the Gaussian and of its second derivative (INRIA report 1893, 1993),
# with the constants of ITK: the real part of the sum of amplitude × exp(exponent × |x| / sigma).
DERICHE_EXPONENTS = np.array([-1.3932 + 0.6681j, -1.3732 + 2.0787j])
DERICHE_AMPLITUDES = np.array(
    [[1.3530 - 1.8151j, -0.3531 - 0.0902j], [-1.3563 - 5.2318j, 0.3446 + 2.2355j]]
)
MIN_LOG_AXIS_VOXELS = 4


def list_image_names(image_type: str, settings: dict[str, Any]) -> list[str]:
    if image_type == "LoG":
        return [_format_log_name(sigma) for sigma in dict.fromkeys(settings["sigma"])]
    if image_type == "Wavelet":
        subbands = itertools.product("LH", repeat=2 if settings["force2D"] else 3)
        low, *high = map("".join, subbands)
        levels = range(1, settings.get("level", 1) + 1)
        names = [_format_wavelet_name(level, band) for level in levels for band in high]
        return [*names, _format_wavelet_name(levels[-1], low)]
    return ["lbp-2D" if image_type == "LBP2D" else image_type.lower()]


def _format_log_name(sigma: float) -> str:
    return f"log-sigma-{str(sigma).replace('.', '-')}-mm-3D"


def _format_wavelet_name(level: int, band: str) -> str:
    return f"wavelet{level if level > 1 else ''}-{band}"


def plan_filtered_images(
    image: Volume,
    box: BoundingBox,
    image_type: str,
    settings: dict[str, Any],
    requested: Collection[str],
) -> dict[str, ImageFactory]:
    """Return the `requested` images of `image_type`, except those that `image` is too thin for."""
    names = [name for name in list_image_names(image_type, settings) if name in requested]
    if not names:
        return {}
    if image_type == "LoG":
        shape, spacing = np.array(image.grid.shape), image.grid.spacing
        return {
            _format_log_name(sigma): functools.partial(compute_log, image, box, sigma)
            for sigma in settings["sigma"]
            if _format_log_name(sigma) in names
            and (
                shape >= np.maximum(np.ceil(sigma / spacing - 1e-9) + 1, MIN_LOG_AXIS_VOXELS)
            ).all()
        }
    if image_type == "Wavelet" and (subbands := _plan_wavelet_subbands(image.array, box, settings)):
        return {name: subbands[name] for name in names}
    apply_filter = getattr(imageoperations, f"get{image_type}Image")
    with np.errstate(all="ignore"):
        return {
            name: functools.partial(np.asarray, sitk.GetArrayViewFromImage(filtered)[box].copy())
            for filtered, name, _ in apply_filter(image.to_sitk(), None, **settings)
            if name in names
        }


def compute_log(image: Volume, box: BoundingBox, sigma_mm: float) -> NDArray[np.float32]:
    """Compute ITK's scale-normalized recursive Laplacian of Gaussian.

    The order of the passes and the rounding to single precision after each are ITK's, so that a
    voxel near a bin edge gets the same gray level.
    """
    spacing = image.grid.spacing
    dtype = np.float32 if np.can_cast(image.array.dtype, np.float32) else np.float64
    voxels = np.ascontiguousarray(image.array, dtype)
    laplacian = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in box], np.float32)
    for derivative_axis in (2, 1, 0):
        term: NDArray[Any] = voxels
        for axis in dict.fromkeys((derivative_axis, 2, 1, 0)):
            coefficients = _design_gaussian(sigma_mm, spacing[axis], axis == derivative_axis)
            term = _filter_axis(term, coefficients, axis, box[axis])
        laplacian += term / spacing[derivative_axis] ** 2
    return laplacian


def _filter_axis(
    array: NDArray[Any], coefficients: NDArray[np.float64], axis: int, rows: slice
) -> NDArray[np.float32]:
    before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    output = np.empty((*before, rows.stop - rows.start, *after), np.float32)
    filter_recursively(
        array.ravel(), size, math.prod(after), coefficients, rows.start, rows.stop, output.ravel()
    )
    return output


@functools.lru_cache(maxsize=256)
def _design_gaussian(
    sigma_mm: float, spacing_mm: float, is_derivative: bool
) -> NDArray[np.float64]:
    """Return the coefficients of the smoothing or the second derivative filter."""
    poles = np.exp(DERICHE_EXPONENTS * spacing_mm / sigma_mm)
    # Sums of geometric series: of the response over all x, and of x² times it over x > 0.
    sums = (DERICHE_AMPLITUDES @ ((1 + poles) / (1 - poles))).real
    amplitudes = DERICHE_AMPLITUDES[0] / sums[0]
    if is_derivative:
        amplitudes = DERICHE_AMPLITUDES[1] - sums[1] * amplitudes
        amplitudes *= sigma_mm**2 / (amplitudes @ (poles * (1 + poles) / (1 - poles) ** 3)).real
    response = (poles ** np.arange(5)[:, None] @ amplitudes).real
    denominator = np.poly([*poles, *poles.conj()]).real
    causal, anticausal = (np.convolve(response[lag:], denominator)[:4] for lag in (0, 1))
    return np.array([denominator[1:], causal, anticausal])


@functools.cache
def _get_wavelet_taps(name: str, dtype: type) -> dict[str, NDArray[Any]]:
    """Measure the impulse responses, as PyWavelets rounds its own single-precision filters."""
    length = pywt.Wavelet(name).dec_len
    impulse = np.eye(1, 2 * length, length // 2, dtype=dtype)[0]
    low, high = pywt.swt(impulse, name, level=1)[0]
    return {"L": low[:length].copy(), "H": high[:length].copy()}


def _plan_wavelet_subbands(
    image: NDArray[Any], box: BoundingBox, settings: dict[str, Any]
) -> dict[str, ImageFactory] | None:
    """Plan PyRadiomics' stationary transform, or return None if it wraps around the image."""
    dtype: Any = np.float32 if image.dtype == np.float32 else np.float64
    taps = _get_wavelet_taps(settings.get("wavelet", "coif1"), dtype)
    fixed_axis = settings["force2Ddimension"] if settings["force2D"] else None
    axes = [axis for axis in (2, 1, 0) if axis != fixed_axis]
    # PyRadiomics applies the same filters at each level, and returns no level below 1.
    levels = range(1 - settings.get("start_level", 0), settings.get("level", 1) + 1)
    after = len(taps["L"]) // 2
    before = len(taps["L"]) - 1 - after
    support = list(box)
    for axis in axes:
        start, stop = box[axis].start - len(levels) * before, box[axis].stop + len(levels) * after
        if start < 0 or stop > image.shape[axis]:
            return None
        support[axis] = slice(start, stop)
    array = np.ascontiguousarray(image[tuple(support)], dtype)
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(3)]

    def convolve_axes(signal: NDArray[Any], letters: str, pass_axes: list[int]) -> NDArray[Any]:
        # On the flat array. The elements that mix two lines fall outside the box.
        for letter, axis in zip(letters, pass_axes, strict=True):
            output = np.zeros(len(signal) - (before + after) * strides[axis], dtype)
            convolve_strided(signal, taps[letter], strides[axis], output)
            signal = output
        return signal

    def compute_subband(first_pass: NDArray[Any], band: str, level: int) -> NDArray[Any]:
        start = (levels[-1] - level) * before * sum(strides[axis] for axis in axes)
        return np.lib.stride_tricks.as_strided(
            convolve_axes(first_pass, band[1:], axes[1:])[start:],
            [axis_slice.stop - axis_slice.start for axis_slice in box],
            [stride * array.itemsize for stride in strides],
        )

    subbands: dict[str, ImageFactory] = {}
    approximation = array.ravel()
    for level in levels:
        first_passes = {letter: convolve_axes(approximation, letter, axes[:1]) for letter in "LH"}
        if level >= 1:
            for band in map("".join, itertools.product("LH", repeat=len(axes))):
                subbands[_format_wavelet_name(level, band)] = functools.partial(
                    compute_subband, first_passes[band[0]], band, level
                )
        if level < levels[-1]:
            approximation = convolve_axes(first_passes["L"], "L" * len(axes[1:]), axes[1:])
    return subbands
