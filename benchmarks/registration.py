"""Recovery of a known warp of a real breast study, compared with itk-elastix.

Each method registers the pre-contrast phase to the first pass twice: unmodified, and after a known
smooth warp. The patient's motion is unknown, so the error is the distance between the positions to
which the two results map the same tissue.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.measure import print_row, print_speedup, unpack_dataset
from pipelines.imaging.resampling import downsample_image
from pipelines.imaging.volume import Volume
from pipelines.registration.motion import MotionEstimator

MEAN_WARP_MM = 2.84
WARP_CELLS = (5, 5, 3)
# In this study the breasts are anterior to this plane.
STERNUM_Y = 15
Points = NDArray[np.float64]
RegistrationMethod = Callable[[Volume, Volume], tuple[sitk.Transform, float]]


class RegistrationScore(NamedTuple):
    body_mm: float
    breasts_mm: float
    seconds_per_phase: float


def read_series(directory: Path) -> Volume:
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory))
    return Volume.from_sitk(sitk.ReadImage(files))


def transform_points(transform: sitk.Transform, points: Points) -> Points:
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


def sample_tissue_points(image: Volume) -> Points:
    """Return points in the body, at least 10 mm inside the field of view."""
    coarse = downsample_image(image, 5)
    body = ndimage.binary_erosion(coarse.array > 0.2 * np.percentile(coarse.array, 99), None, 2)
    return coarse.grid.to_lps(np.argwhere(body))


def create_known_warp(image: Volume, points: Points, seed: int = 0) -> sitk.Transform:
    warp = sitk.BSplineTransformInitializer(image.to_sitk(), WARP_CELLS)
    coefficients = np.random.default_rng(seed).normal(size=len(warp.GetParameters()))
    warp.SetParameters(coefficients.tolist())
    size = np.linalg.norm(transform_points(warp, points) - points, axis=1).mean()
    warp.SetParameters((coefficients * MEAN_WARP_MM / size).tolist())
    return warp


def register_with_prognode(fixed: Volume, moving: Volume) -> tuple[sitk.Transform, float]:
    start = time.perf_counter()
    motion = MotionEstimator(fixed).estimate_motion(moving)
    return motion.transform or sitk.Transform(), time.perf_counter() - start


def register_with_elastix(fixed: Volume, moving: Volume) -> tuple[sitk.Transform, float]:
    """Register with the default B-spline map, three levels, a 30 mm grid and no output."""
    import itk

    def to_itk(volume: Volume) -> object:
        origin, spacing, direction = volume.grid.get_itk_geometry()
        image = itk.image_from_array(volume.array.astype(np.float32))
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(itk.matrix_from_array(np.reshape(direction, (3, 3))))
        return image

    parameters = itk.ParameterObject.New()
    parameters.AddParameterMap(parameters.GetDefaultParameterMap("bspline", 3, 30.0))
    parameters.SetParameter("WriteResultImage", "false")
    method = itk.ElastixRegistrationMethod.New(to_itk(fixed), to_itk(moving))
    method.SetParameterObject(parameters)
    start = time.perf_counter()
    method.Update()
    seconds = time.perf_counter() - start
    result = method.GetTransformParameterObject().GetParameterMap(0)
    direction = np.reshape(np.array(result["GridDirection"], dtype=float), (3, 3)).T
    layout = (*result["GridSize"], *result["GridOrigin"], *result["GridSpacing"], *direction.flat)
    spline = sitk.BSplineTransform(3)
    spline.SetFixedParameters([float(value) for value in layout])
    spline.SetParameters([float(value) for value in result["TransformParameters"]])
    return spline, seconds


def compare_methods(
    methods: list[RegistrationMethod], fixed: Volume, moving: Volume
) -> list[RegistrationScore]:
    points = sample_tissue_points(fixed)
    warp = create_known_warp(moving, points)
    coarse = downsample_image(moving, 4).to_sitk()
    # Resampling with a displacement field is much faster than with the spline.
    geometry = (coarse.GetSize(), coarse.GetOrigin(), coarse.GetSpacing(), coarse.GetDirection())
    warp = sitk.DisplacementFieldTransform(
        sitk.TransformToDisplacementField(warp, sitk.sitkVectorFloat64, *geometry)
    )
    warped = moving.resample(moving.grid, warp)
    scores = []
    for method in methods:
        (original_transform, original_seconds), (warped_transform, warped_seconds) = (
            method(fixed, moving),
            method(fixed, warped),
        )
        errors = np.linalg.norm(
            transform_points(warp, transform_points(warped_transform, points))
            - transform_points(original_transform, points),
            axis=1,
        )
        breast_error = errors[points[:, 1] < STERNUM_Y].mean()
        scores.append(
            RegistrationScore(errors.mean(), breast_error, (original_seconds + warped_seconds) / 2)
        )
    return scores


def main() -> None:
    directory = unpack_dataset("breast-axial")
    fixed, moving = read_series(directory / "first-pass"), read_series(directory / "pre")
    prognode_score, elastix_score = compare_methods(
        [register_with_prognode, register_with_elastix], fixed, moving
    )
    title = "Registering one phase of `breast-axial`"
    print_speedup(
        title, prognode_score.seconds_per_phase, "itk-elastix", elastix_score.seconds_per_phase
    )
    for region_name, prognode_mm, elastix_mm in (
        ("breasts", prognode_score.breasts_mm, elastix_score.breasts_mm),
        ("whole body", prognode_score.body_mm, elastix_score.body_mm),
    ):
        title = f"Mean error on a {MEAN_WARP_MM} mm warp, {region_name}"
        print_row(
            title,
            f"{prognode_mm:.2f} mm",
            f"itk-elastix: {elastix_mm:.2f} mm",
            f"{prognode_mm - elastix_mm:+.2f} mm",
        )


if __name__ == "__main__":
    main()
