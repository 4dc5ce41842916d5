"""Export of generated studies as volume files, with a manifest."""

import csv

import SimpleITK as sitk

from pipelines.imaging.morphology import merge_masks
from pipelines.study.reader import read_study


def write_volume(path, volume):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(volume.to_sitk(), path)
    return path


def export_study(generated, directory, patient_id, suffix=".nii"):
    """Write the images and the mask of `generated` under `directory`; return its manifest row."""
    study = read_study(generated.paths)
    phases = study.dce[0].phases if study.dce else ()
    volumes = {f"dce_{index}": phase.volume.load() for index, phase in enumerate(phases)}
    volumes |= {role: stack.load() for role in ("t2", "adc") for stack in getattr(study, role)}
    volumes["mask"] = merge_masks(generated.masks, next(iter(volumes.values())).grid)
    for column, volume in volumes.items():
        write_volume(directory / patient_id / f"{column}{suffix}", volume)
    return {"patient_id": patient_id} | {name: f"{patient_id}/{name}{suffix}" for name in volumes}


def write_manifest(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path
