"""Feature extraction against pictologics and PyRadiomics, on generated and real images.

Both peers get their best case: warm, on images cropped for them beforehand, with no diagnostics,
and with shape computed once. pictologics is called through its array functions, on the lesion's
box, with equal filters, classes and bin width; its histogram class has Entropy and Uniformity.
It has no MCC, which the rows for one image therefore omit on both sides. It merges the 13
directions into one matrix and has the IBSI's filters, so its values are not compared.
"""

import copy
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from radiomics.featureextractor import RadiomicsFeatureExtractor
from scipy import ndimage

from benchmarks.measure import print_speedup, time_call, unpack_dataset
from node.logs import suppress_library_logs
from pipelines.features.extraction import (
    extract_features,
    extract_role_features,
    list_feature_names,
)
from pipelines.features.loader import read_region
from pipelines.features.preprocessing import preprocess_region
from pipelines.features.sets import FEATURE_CLASSES, ROLE_PREFIXES, FeatureSet, load_feature_set
from pipelines.imaging.volume import Grid, RegionOfInterest, Volume
from pipelines.options import FeatureRequest

# Otherwise pictologics compiles all of its kernels on import, of which these rows use few.
os.environ["PICTOLOGICS_DISABLE_WARMUP"] = "1"
import pictologics
from pictologics.features import intensity, morphology, texture
from pictologics.filters import laplacian_of_gaussian, wavelet_transform

LESION_VOLUMES_ML = (4, 17, 114)
# Early DCE phases of `breast-cases`: a 5 ml mass, a 31 ml mass and 42 ml of diffuse disease.
REAL_PATIENTS = ("ispy1_1002", "ispy2_102212", "nact_08")
MODEL_LESION_ML = 17
# Shape, spacing, and the lesion's mean and deviation.
IMAGE_SPECS = {
    "dce": ((160, 448, 448), (1.1, 0.8, 0.8), 700, 130),
    "t2": ((44, 448, 448), (4.0, 0.8, 0.8), 450, 90),
    "adc": ((36, 192, 192), (5.0, 1.8, 1.8), 1000, 200),
}
# The paper's model has 11, 16 and 21 features from the three, and two clinical ones.
MODEL_FEATURE_COUNTS = {"DCE": 12, "T2": 16, "ADC": 22}
PEER_MARGIN_MM = 15
SHRINKAGE = load_feature_set("shrinkage")
SHRINKAGE_SETTINGS = RadiomicsFeatureExtractor(SHRINKAGE.parameters).settings
BIN_WIDTH = SHRINKAGE_SETTINGS["binWidth"]
ONE_IMAGE_SET = FeatureSet(
    "one-image",
    "pyradiomics",
    ("dce",),
    {"setting": {"binWidth": BIN_WIDTH}, "featureClass": dict.fromkeys(FEATURE_CLASSES[1:])},
    excluded_features=("glcm_MCC",),
)
# Numba's OpenMP threads spin for a while after a call, which would slow the next function.
PAUSE_SECONDS = 0.02

Regions = dict[str, RegionOfInterest]


def generate_region(role: str, lesion_ml: float) -> RegionOfInterest:
    shape, spacing, mean, deviation = IMAGE_SPECS[role]
    affine = np.eye(4)
    affine[:3, :3] = np.diag(spacing)[::-1]
    grid = Grid(shape, affine)
    noise = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    pattern = ndimage.uniform_filter(noise, np.ceil(4 / grid.spacing).astype(int))
    z, y, x = np.ix_(
        *(
            (np.arange(size) - size / 2) * spacing_mm
            for size, spacing_mm in zip(shape, spacing, strict=True)
        )
    )
    radius = (3000 * lesion_ml / (4 * np.pi)) ** (1 / 3)
    inside = z**2 + (y * 1.2) ** 2 + (x / 1.2) ** 2 <= radius**2
    signal = (mean + deviation * pattern / pattern.std()) * np.where(inside, 1, np.float32(0.4))
    image = Volume(np.abs(signal + 15 * noise).astype(np.int16), grid)
    mask = Volume(inside, grid)
    return RegionOfInterest(image, mask.crop(mask.get_bounding_box()))


def read_real_region(patient_id: str) -> RegionOfInterest:
    directory = unpack_dataset("breast-cases") / patient_id
    return read_region(directory / "dce_1.nii", directory / "mask.nii", SHRINKAGE, "dce")[0]


def time_alternately(
    functions: Sequence[Callable[[], object]], round_count: int, call_count: int = 1
) -> list[float]:
    """Return each function's median time over `round_count` rounds, after one call to warm it up.

    The functions take turns, so that a change in the machine's speed affects all of them.
    """
    timings: list[list[float]] = [[] for _ in functions]
    for function in functions:
        function()
    for _ in range(round_count):
        for function, seconds in zip(functions, timings, strict=True):
            time.sleep(PAUSE_SECONDS)
            seconds += [time_call(function)[0] for _ in range(call_count)]
    return [statistics.median(seconds) for seconds in timings]


def run_prognode(regions: Regions, names: tuple[str, ...] | None = None) -> dict[str, float]:
    request = FeatureRequest(feature_set="shrinkage", names=names)
    return extract_features([request], regions)["shrinkage"].values


def run_pyradiomics(pairs: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for role, (image, mask) in pairs.items():
        parameters = copy.deepcopy(SHRINKAGE.parameters)
        if role != SHRINKAGE.shape_role:
            del parameters["featureClass"]["shape"]
        extracted = RadiomicsFeatureExtractor(parameters, additionalInfo=False).execute(image, mask)
        values |= {f"{ROLE_PREFIXES[role]}_{name}": extracted[name] for name in extracted}
    return values


def run_pictologics_image(image: Any, mask: Any) -> dict[str, float]:
    is_inside = mask > 0
    values = image[is_inside]
    levels = pictologics.preprocessing.discretise_image(
        image, "FBS", mask, bin_width=BIN_WIDTH, min_val=float(values.min())
    )
    voxel_levels = levels[is_inside]
    return (
        intensity.calculate_intensity_features(values)
        | intensity.calculate_intensity_histogram_features(voxel_levels)
        | texture.calculate_all_texture_features(
            levels,
            mask,
            int(voxel_levels.max()),
            families=("glcm", "glrlm", "glszm", "ngtdm", "ngldm"),
        )
    )


def convert_for_pictologics(volume: Volume) -> Any:
    array = volume.array.astype(np.uint8 if volume.array.dtype == bool else float, order="C")
    return pictologics.Image(array, tuple(volume.grid.spacing.tolist()), (0.0, 0.0, 0.0))


def run_pictologics_set(pairs: dict[str, Any]) -> None:
    resample_image = pictologics.preprocessing.resample_image
    padding = SHRINKAGE_SETTINGS["padDistance"]
    for role, (image, mask) in pairs.items():
        mask = resample_image(mask, (1, 1, 1), "nearest")
        box = ndimage.find_objects(mask.array.astype(np.uint8, copy=False))[0]
        padded_box = tuple(
            slice(max(axis.start - padding, 0), min(axis.stop + padding, size))
            for axis, size in zip(box, mask.array.shape, strict=True)
        )
        voxels = resample_image(image, (1, 1, 1), "cubic", region=padded_box).array
        if role == SHRINKAGE.shape_role:
            morphology.calculate_morphology_features(mask, roi_bbox=box)
        inner_box = ndimage.find_objects(mask.array[padded_box].astype(np.uint8))[0]
        filtered_images = itertools.chain(
            [voxels],
            (
                laplacian_of_gaussian(voxels, sigma, boundary="nearest")
                for sigma in SHRINKAGE.parameters["imageType"]["LoG"]["sigma"]
            ),
            (
                wavelet_transform(voxels, "coif1", 1, "".join(band), "periodic")
                for band in itertools.product("LH", repeat=3)
            ),
        )
        cropped_mask = np.ascontiguousarray(mask.array[box])
        for filtered in filtered_images:
            run_pictologics_image(np.ascontiguousarray(filtered[inner_box]), cropped_mask)


def sample_model_features() -> tuple[str, ...]:
    rng, names = np.random.default_rng(0), list_feature_names(SHRINKAGE)
    return tuple(
        str(name)
        for prefix, count in MODEL_FEATURE_COUNTS.items()
        for name in rng.choice(
            [candidate for candidate in names if candidate.startswith(prefix)], count, replace=False
        )
    )


def compare_one_image(label: str, region: RegionOfInterest) -> None:
    """Time both on the same image, already resampled to 1 mm and cropped."""
    image, mask, _ = preprocess_region(region, SHRINKAGE_SETTINGS, {})
    resampled = RegionOfInterest(image, mask).crop_to_mask()
    arrays = [convert_for_pictologics(volume).array for volume in (resampled.image, resampled.mask)]
    functions = (
        partial(extract_role_features, ONE_IMAGE_SET, None, resampled),
        partial(run_pictologics_image, *arrays),
    )
    seconds, peer_seconds = time_alternately(functions, round_count=5, call_count=20)
    title = f"Intensity and texture of 1,000 images, {label}"
    print_speedup(title, 1000 * seconds, "pictologics", 1000 * peer_seconds)


def compare_full_set(label: str, regions: Regions, include_model: bool = False) -> None:
    title = f"The full `shrinkage` set, {label}"
    crops = {role: region.crop_to_mask(PEER_MARGIN_MM) for role, region in regions.items()}

    def convert_crops(convert: Callable[[Volume], Any]) -> dict[str, Any]:
        return {role: (convert(crop.image), convert(crop.mask)) for role, crop in crops.items()}

    functions = (
        partial(run_prognode, regions),
        partial(run_pictologics_set, convert_crops(convert_for_pictologics)),
    )
    seconds, peer_seconds = time_alternately(functions, round_count=5)
    print_speedup(title, seconds, "pictologics", peer_seconds)
    peer_seconds, _ = time_call(partial(run_pyradiomics, convert_crops(Volume.to_sitk)))
    print_speedup(title, seconds, "PyRadiomics, tuned", peer_seconds)
    if include_model:
        (seconds,) = time_alternately([partial(run_prognode, regions, sample_model_features())], 5)
        title = f"Features for a 50-feature model, {label}"
        print_speedup(title, seconds, "PyRadiomics, tuned", peer_seconds)
        # Cropping moves PyRadiomics' resampling grid, so values are compared on whole images.
        crops = {role: region.crop_to_mask(1000) for role, region in regions.items()}
        values, expected = run_prognode(regions), run_pyradiomics(convert_crops(Volume.to_sitk))
        np.testing.assert_allclose(
            [*values.values()], [np.real(expected[name]) for name in values], 1e-6, 1e-9
        )


def main() -> None:
    suppress_library_logs()
    for lesion_ml in LESION_VOLUMES_ML:
        regions = {role: generate_region(role, lesion_ml) for role in IMAGE_SPECS}
        compare_one_image(f"{lesion_ml} ml", regions["dce"])
        compare_full_set(f"{lesion_ml} ml", regions, include_model=lesion_ml == MODEL_LESION_ML)
    for patient_id in REAL_PATIENTS:
        region = read_real_region(patient_id)
        label = f"real DCE of {region.mask.array.sum() * region.mask.grid.voxel_volume_ml:.0f} ml"
        compare_one_image(label, region)
        compare_full_set(label, {"dce": region})


if __name__ == "__main__":
    main()
