"""Write the training archive: the `train` rows of a manifest, and the demo's phantoms."""

import csv
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from maintenance.segmenter.labels import Array, create_labels
from maintenance.segmenter.phantoms import PHANTOMS, create_phantom
from maintenance.segmenter.scene import SCENE_SPACING_MM
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points, resample_image
from pipelines.imaging.volume import Volume
from pipelines.registration.motion import MotionEstimate, MotionEstimator

ANNOTATIONS_PATH = Path(__file__).with_name("annotations.toml")


def _read_case(
    directory: Path, row: dict[str, str], annotation: dict[str, Any]
) -> dict[str, Array]:
    pre, early, late, mask = (
        Volume.from_sitk(sitk.ReadImage(directory / name, sitk.sitkFloat32))
        for name in (row["dce_0"], row["dce_1"], row["dce_2"] or row["dce_1"], row["mask"])
    )
    grid = create_aligned_grid(get_corner_points(early.grid), SCENE_SPACING_MM)
    estimator, phases = MotionEstimator(early), []
    for phase in (pre, early, late):
        motion = MotionEstimate() if phase is early else estimator.estimate_motion(phase)
        phases.append(resample_image(phase, grid, motion.transform, motion.max_mm).array)
    image = np.stack(phases).clip(0)
    image /= np.percentile(image[0][image[0] > image[0].mean()], 90)
    labels = create_labels(image, resample_image(mask, grid).array, annotation)
    return labels | {"image": image / annotation["tissue"]}


def write_archive(manifest: Path, path: Path) -> None:
    """Write each map as uint8 under `CASE.NAME`; images are stored as sqrt(signal / 10)."""
    annotations = tomllib.loads(ANNOTATIONS_PATH.read_text())
    with manifest.open(encoding="utf-8-sig") as file:
        rows = {row["patient_id"]: row for row in csv.DictReader(file) if row["use"] == "train"}
    if missing := sorted(set(rows) - set(annotations)):
        raise ValueError(f"{ANNOTATIONS_PATH.name} has no entry for {', '.join(missing)}.")
    cases = {
        name: _read_case(manifest.parent, row, annotations[name]) for name, row in rows.items()
    }
    cases |= {f"phantom_{i}": create_phantom(study) for i, study in enumerate(PHANTOMS)}
    arrays: dict[str, Any] = {}
    for case, maps in cases.items():
        for name, array in (maps | {"image": np.sqrt(maps["image"] / 10)}).items():
            arrays[f"{case}.{name}"] = np.rint(255 * array.astype(float).clip(0, 1)).astype(
                np.uint8
            )
    np.savez_compressed(path, **arrays)
