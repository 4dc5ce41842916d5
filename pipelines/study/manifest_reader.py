"""Reading of a manifest row's files into the same `Study` that DICOM files give."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipelines.dicom.geometry import LazyVolume
from pipelines.errors import NotAssessedError
from pipelines.findings import ReferenceVolume, SourceFrame, StudyIdentity
from pipelines.imaging.resampling import resample_image
from pipelines.imaging.size import THICK_SLICE_RATIO
from pipelines.imaging.volume import (
    Grid,
    Volume,
    are_grids_disjoint,
    get_outer_corners,
    is_same_grid,
)
from pipelines.options import AnalysisSettings
from pipelines.study.dce import select_phase_indices
from pipelines.study.manifest import SEQUENCE_COLUMNS, ManifestRow
from pipelines.study.mask_files import read_mask_segments, select_tumor_segments
from pipelines.study.model import DceAcquisition, DcePhase, Study, TumorSegment, TumorSegmentation
from pipelines.study.volume_files import (
    IDENTITY_AFFINE_NOTE,
    VolumeFile,
    has_identity_affine,
    open_volume_file,
)

# A mask with more labels is an image or a quantized probability map.
MAX_TUMOR_COUNT = 32
MAX_UNILATERAL_WIDTH_MM = 200
# A magnitude image has no negative values, except for interpolation overshoot.
MAX_NEGATIVE_FRACTION = 0.25
# The plausible range of the 99th percentile of positive values, and the expected unit.
_VALUE_RANGES = {"adc": (300, 20_000, "10⁻⁶ mm²/s"), "pet": (0.05, 100, "SUVbw")}


def read_manifest_study(
    row: ManifestRow, settings: AnalysisSettings = AnalysisSettings(), issuer: str = ""
) -> Study:
    """Read the files of `row`. As with `read_study`, `route_study` reports an invalid study."""
    identity = StudyIdentity(patient_id=row.patient_id, issuer=issuer, study_date=row.study_date)
    study = Study(
        row.study_uid,
        identity,
        (),
        row.organ,
        anatomy_reason="it is listed in a manifest",
        scanner=row.scanner,
    )
    try:
        return _add_volumes(study, row, settings)
    except NotAssessedError as error:
        return replace(study, rejection_reason=str(error))


def _add_volumes(study: Study, row: ManifestRow, settings: AnalysisSettings) -> Study:
    volumes = {
        column: _create_lazy_volume(row, column, _read_image(row, column))
        for column in SEQUENCE_COLUMNS
        if column in row.paths
    }
    study = replace(
        study,
        t2=(volumes["t2"],) if "t2" in volumes else (),
        adc=(volumes["adc"],) if "adc" in volumes else (),
        pet=volumes.get("pet"),
    )
    if post_contrast_columns := [column for column in row.phase_columns if column != "dce_0"]:
        seconds = row.dce_seconds and (0, *row.dce_seconds[-len(post_contrast_columns) :])
        indices = select_phase_indices(1 + len(post_contrast_columns), seconds, settings)
        column = post_contrast_columns[indices[0] - 1]
        volumes = {"dce": _create_lazy_volume(row, column, _read_image(row, column))} | volumes
        if "dce_0" in row.paths:
            study = replace(study, dce=(_build_acquisition(row, volumes["dce"], *indices),))
    if any(has_identity_affine(volume.grid) for volume in volumes.values()):
        study = replace(study, notes=(IDENTITY_AFFINE_NOTE,))
    if "mask" not in row.paths or not volumes:
        return study
    is_rectal = row.organ == "rectum"
    role: Any = "t2" if is_rectal and study.t2 else next(iter(volumes))
    segmentation = TumorSegmentation(
        f"{study.uid}.0",
        is_manual=True,
        is_reference=True,
        frame_of_reference_uid=study.uid,
        source_role=role,
        segments=_read_segments(row, volumes[role].grid),
        series_uid=volumes[role].reference.series_uid,
    )
    study = replace(study, tumor_segmentations=(segmentation,))
    if study.t2 if is_rectal else study.dce:
        return study
    return replace(study, masked_images=volumes, masked_side=row.side)


def _build_acquisition(
    row: ManifestRow, early: LazyVolume, early_index: int, late_index: int | None
) -> DceAcquisition:
    phases = []
    for index, column in enumerate(row.phase_columns):
        image = early.load() if index == early_index else _read_image(row, column)
        if (image.array[::2, ::4, ::4] < 0).mean() > MAX_NEGATIVE_FRACTION:
            raise NotAssessedError(
                f"The {column} file has many negative values. Enhancement needs the phases as "
                "acquired, neither normalised nor subtracted."
            )
        if are_grids_disjoint(image.grid, early.grid):
            raise NotAssessedError(f"The {column} file lies elsewhere than the early phase.")
        if is_same_grid(image.grid, early.grid):
            image = Volume(image.array, early.grid)
        else:
            image = resample_image(image, early.grid)
        seconds = row.dce_seconds[index] if row.dce_seconds else None
        phases.append(DcePhase(_create_lazy_volume(row, column, image), seconds))
    is_unilateral = np.ptp(get_outer_corners(early.grid)[:, 0]) <= MAX_UNILATERAL_WIDTH_MM
    late_text = "no late phase" if late_index is None else f"late {row.phase_columns[late_index]}"
    return DceAcquisition(
        tuple(phases),
        early_index,
        late_index,
        row.side if is_unilateral else None,
        (f"DCE phases used: early {row.phase_columns[early_index]}, {late_text}.",),
        field_strength_tesla=row.scanner.field_strength_t,
    )


@contextmanager
def _open_file(row: ManifestRow, column: str) -> Iterator[VolumeFile]:
    """Open the file in `column`. Errors name the column, since a path may identify the patient."""
    path, name = row.paths[column], f"The {column} file"
    if not path.is_file():
        raise NotAssessedError(f"{name} does not exist.")
    try:
        yield open_volume_file(path)
    except NotAssessedError as error:
        message, separator, cause = str(error).partition(" cannot be read: ")
        for text in (str(path), str(path.parent), path.name.partition(".")[0]):
            cause = cause.replace(text, column) if text else cause
        message = message.replace(path.name, name, 1) + separator + cause
        raise NotAssessedError(message) from None


def _read_image(row: ManifestRow, column: str) -> Volume:
    with _open_file(row, column) as file:
        image = _move_slice_axis_first(file.to_volume())
    array = image.array
    if array.dtype.kind == "f":
        # Like scanners, use zero where there is no value.
        array = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    if column in _VALUE_RANGES and (positive := array[array > 0]).size:
        low, high, unit = _VALUE_RANGES[column]
        if not low <= (level := np.percentile(positive, 99)) <= high:
            raise NotAssessedError(f"The {column} file has values up to {level:.3g}, not {unit}.")
    return Volume(array, image.grid)


def _move_slice_axis_first(volume: Volume) -> Volume:
    """Restore the acquired plane of thick slices, which reorientation moves to another axis."""
    spacing = volume.grid.spacing
    axis = int(spacing.argmax())
    if axis == 0 or spacing[axis] <= THICK_SLICE_RATIO * np.median(spacing):
        return volume
    order = [axis, *sorted({0, 1, 2} - {axis})]
    array = np.ascontiguousarray(volume.array.transpose(order))
    return Volume(array, Grid(array.shape, volume.grid.affine[:, [*order, 3]]))


def _create_lazy_volume(row: ManifestRow, column: str, volume: Volume) -> LazyVolume:
    series_uid = f"{row.study_uid}.{list(row.paths).index(column) + 1}"
    shape: Any = volume.grid.shape
    reference = ReferenceVolume(
        series_uid=series_uid,
        series_number=None,
        # A rectal T2 is axial to the rectum, which its orientation alone does not show.
        description="axial t2" if (row.organ, column) == ("rectum", "t2") else column,
        frame_of_reference_uid=row.study_uid,
        shape=shape,
        affine=volume.grid.affine.tolist(),
        slice_thickness_mm=float(volume.grid.spacing[0]),
        frames=tuple(
            SourceFrame(sop_class_uid="", sop_instance_uid="", instance_number=index + 1)
            for index in range(shape[0])
        ),
    )
    return LazyVolume(volume.grid, reference, lambda: volume, frozenset([series_uid]))


def _read_segments(row: ManifestRow, grid: Grid) -> tuple[TumorSegment, ...]:
    """Return one segment for each tumor label of the mask, or an empty one if it has no label."""
    with _open_file(row, "mask") as file:
        segments = read_mask_segments(file, grid)
        if len(tumors := select_tumor_segments(segments)) > MAX_TUMOR_COUNT:
            raise NotAssessedError(
                f"The mask file has over {MAX_TUMOR_COUNT} labels. Threshold a probability map "
                "first."
            )
        masks = [segment.load() for segment in tumors]
    if segments and not masks:
        raise NotAssessedError("No segment of the mask file is named as a tumour.")
    return tuple(
        TumorSegment(f"Tumor {number}", "outline", None, partial(_get_mask, mask))
        for number, mask in enumerate(masks or [Volume(np.zeros(grid.shape, bool), grid)], 1)
    )


def _get_mask(mask: Volume) -> Volume:
    return mask
