"""Loading of an image and its mask from DICOM, NIfTI, NRRD or MetaImage files, without routing."""

from collections.abc import Sequence
from pathlib import Path

from pipelines.dicom.series import iter_files
from pipelines.errors import NotAssessedError
from pipelines.features.base import FeatureError
from pipelines.features.sets import ROLE_PREFIXES, FeatureSet, select_subtraction_phase
from pipelines.imaging.morphology import cluster_components, crop_to_mask, merge_masks
from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.options import AnalysisSettings
from pipelines.registration.dce import load_registered_dce
from pipelines.study.loader import load_image, read_dicom_segments
from pipelines.study.mask_files import (
    MaskSegment,
    format_segments,
    read_mask_segments,
    select_tumor_segments,
)
from pipelines.study.reader import read_study
from pipelines.study.volume_files import (
    IDENTITY_AFFINE_NOTE,
    has_identity_affine,
    is_volume_file,
    open_volume_file,
)

# Parts of one label that are this far apart and of comparable size are probably separate tumors.
SEPARATE_PART_GAP_MM = 30
MIN_PART_FRACTION = 0.05


def read_region(
    image_path: Path,
    mask_path: Path,
    feature_set: FeatureSet,
    role: str | None = None,
    labels: Sequence[str] = (),
    settings: AnalysisSettings = AnalysisSettings(),
) -> tuple[RegionOfInterest, str | None]:
    """Return the region and its role: `role`, the DICOM role, or the set's only role."""
    requested_role = _parse_role(feature_set, role) if role else None
    default_role = feature_set.roles[0] if len(feature_set.roles) == 1 else None
    mask_file = open_volume_file(mask_path) if is_volume_file(mask_path) else None
    if is_volume_file(image_path):
        image = open_volume_file(image_path).to_volume(mask_file.grids if mask_file else ())
        detected_role = None
    else:
        image, detected_role = _load_dicom_image(
            image_path, requested_role or default_role, settings
        )
        if (
            not requested_role
            and detected_role in ROLE_PREFIXES
            and detected_role not in feature_set.roles
        ):
            raise FeatureError(
                f"The image is of the role {detected_role}, but {feature_set.name} is computed on "
                f"{', '.join(feature_set.roles)}. If it is one of those, say so with --role."
            )
    if mask_file:
        parameters = feature_set.parameters.get("setting", {})
        segments = _select_segments(
            read_mask_segments(mask_file, image.grid),
            labels or [str(parameters.get("label", ""))],
            parameters.get("label_channel"),
        )
    else:
        dicom_paths = [] if is_volume_file(image_path) else [image_path]
        segments = _select_segments(
            read_dicom_segments(mask_path, image.grid, dicom_paths), labels, None
        )
    mask = merge_masks((segment.load() for segment in segments), image.grid)
    if not mask.array.any():
        raise FeatureError("The mask is empty.")
    return RegionOfInterest(image, crop_to_mask(mask)), requested_role or (
        detected_role if detected_role in ROLE_PREFIXES else default_role
    )


def _parse_role(feature_set: FeatureSet, role: str) -> str:
    for candidate in feature_set.roles:
        if role.lower() in (candidate, ROLE_PREFIXES[candidate].lower()):
            return candidate
    roles = ", ".join(feature_set.roles)
    raise FeatureError(f"{feature_set.name} has no role {role!r}. Its roles are {roles}.")


def _load_dicom_image(
    path: Path, role: str | None, settings: AnalysisSettings
) -> tuple[Volume, str]:
    """Load the single volume in `path`, or the volume for `role` from a full study."""
    try:
        return load_image([path])
    except NotAssessedError as error:
        study = read_study(list(iter_files([path])), settings)
        stacks = {"t2": study.t2, "adc": study.adc, "pet": (study.pet,) if study.pet else ()}
        if study.rejection_reason or not (study.dce or any(stacks.values())):
            raise
        if role is None:
            raise FeatureError(f"{error} Choose with --role.") from error
        matches = stacks.get(role, study.dce)
        if len(matches) != 1:
            raise FeatureError(
                f"The study has {len(matches)} usable {ROLE_PREFIXES[role]} sequences, not one. "
                "prognode inspect shows each series' role."
            ) from error
    if role in stacks:
        return stacks[role][0].load(), role
    dce = study.dce[0]
    if role == "dce":
        return dce.early_volume.load(), role
    registered_dce = load_registered_dce(dce, settings.correct_motion)
    phase_index = select_subtraction_phase([dce_phase.seconds for dce_phase in dce.phases])
    return registered_dce.compute_subtraction(phase_index, registered_dce.grid), role


def _select_segments(
    segments: Sequence[MaskSegment], labels: Sequence[str], layer: int | None
) -> list[MaskSegment]:
    """Return the segment with each number or name in `labels`, or else the only tumor segment."""
    if not segments:
        raise FeatureError("The mask is empty.")
    choices = f"The mask has the labels {format_segments(segments)}."
    candidates = [segment for segment in segments if layer in (None, segment.layer)]
    if not candidates:
        raise FeatureError(f"{choices} None is in layer {layer}, which label_channel selects.")
    selected = []
    for label in labels or [""]:
        matches = [segment for segment in candidates if _has_label(segment, label)]
        if not matches:
            raise FeatureError(f"{choices} It has no label {label}. Choose with --label.")
        if len(tumors := select_tumor_segments(matches)) != 1:
            raise FeatureError(
                f"{choices} Choose one with --label, by number or name; repeat it to join several."
            )
        selected += tumors
    return selected


def _has_label(segment: MaskSegment, label: str) -> bool:
    if label.isdecimal():
        return segment.number == int(label)
    return label.casefold() in ("", segment.name.casefold())


def find_region_warnings(region: RegionOfInterest) -> list[str]:
    warnings = [IDENTITY_AFFINE_NOTE] if has_identity_affine(region.image.grid) else []
    sizes = [part.array.sum() for part in cluster_components(region.mask, SEPARATE_PART_GAP_MM)]
    if (part_count := sum(size >= MIN_PART_FRACTION * sizes[0] for size in sizes)) > 1:
        warnings.append(
            f"The mask has {part_count} parts over {SEPARATE_PART_GAP_MM} mm apart, which are "
            "measured as one region."
        )
    return warnings
