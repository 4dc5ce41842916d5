"""Reading of a study's files into volumes, series roles and tumor segmentations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.geometry import LazyVolume, build_frame_stack
from pipelines.dicom.identity import find_identity_conflict, read_identity
from pipelines.dicom.series import DicomSeries, read_series
from pipelines.dicom.study_keys import is_urgent
from pipelines.errors import NotAssessedError
from pipelines.findings import Scanner, SeriesRole, StudyIdentity
from pipelines.options import AnalysisSettings
from pipelines.study.anatomy import classify_anatomy
from pipelines.study.classification import Subseries, classify_series
from pipelines.study.dce import read_field_strength_tesla, select_dce
from pipelines.study.lossy import find_lossy_compressions, format_lossy_note
from pipelines.study.model import DceAcquisition, PetTracer, SourceRole, Study
from pipelines.study.selection_log import SeriesSelectionLog
from pipelines.study.series_selection import (
    VolumeCandidate,
    rank_adc_candidates,
    rank_pet_candidates,
    rank_t2_candidates,
    select_volumes,
)
from pipelines.study.suv import read_tracer
from pipelines.study.tumor_segmentations import (
    SegmentationTarget,
    find_segmentation_candidates,
    match_segmentations,
)


def read_study(
    paths: Iterable[Path],
    settings: AnalysisSettings = AnalysisSettings(),
    default_issuer: str = "",
    check_identity: bool = True,
) -> Study:
    """Read the headers in `paths`, and sample slices where the headers are insufficient.

    An invalid study does not raise; `route_study` reports the cause. `check_identity` is False if
    the caller knows the patient, so that instances may disagree about it.
    """
    series, read_errors = read_series(paths)
    selection_log = SeriesSelectionLog()
    for cause, file_count in Counter(read_errors).items():
        subject = "A file was" if file_count == 1 else f"Each of {file_count} files was"
        selection_log.record_error("other", f"{subject} left out because {cause}.")
    if not series:
        rejection_reason = " ".join(
            ["There are no readable DICOM files.", *selection_log.errors_by_role.get("other", [])]
        )
        return Study(
            "",
            StudyIdentity(issuer=default_issuer),
            (),
            "unknown",
            rejection_reason=rejection_reason,
        )

    subseries_by_role: dict[str, list[Subseries]] = {
        role: [] for role in ("dce", "t2", "dwi", "adc", "pet", "seg")
    }
    for dicom_series in series:
        for subseries in sorted(
            classify_series(dicom_series, settings.roles),
            key=lambda item: item.classification.role != "other",
        ):
            selection_log.assignments[dicom_series] = (
                subseries.classification.role,
                subseries.classification.reason,
            )
            subseries_by_role.setdefault(subseries.classification.role, []).append(subseries)

    dce = select_dce(subseries_by_role["dce"], settings, selection_log)
    # A rectal study is based on its T2, regardless of any DCE in the same study.
    rectal_t2 = [
        subseries
        for subseries in subseries_by_role["t2"]
        if classify_anatomy([subseries.attributes], rules=settings.body_parts).anatomy == "rectum"
    ]
    dce_volumes = [] if rectal_t2 else [acquisition.early_volume for acquisition in dce]
    candidates: dict[SourceRole, list[VolumeCandidate]] = {
        "t2": rank_t2_candidates(subseries_by_role["t2"], dce_volumes, selection_log),
        "adc": rank_adc_candidates(
            subseries_by_role["adc"], subseries_by_role["dwi"], dce_volumes, selection_log
        ),
        "pet": rank_pet_candidates(subseries_by_role["pet"], dce_volumes, selection_log),
    }
    if rectal_t2:
        candidates["t2"].sort(key=lambda candidate: candidate.subseries_list[0] not in rectal_t2)
    segmentation_candidates = find_segmentation_candidates(
        [subseries.series for subseries in subseries_by_role["seg"]], selection_log
    )
    matches = match_segmentations(
        segmentation_candidates, _build_segmentation_targets(dce, candidates), series, selection_log
    )
    segmented_volumes = [volume for _, volumes in matches for volume in volumes]
    t2 = select_volumes(candidates["t2"], dce_volumes, segmented_volumes, selection_log)
    adc = select_volumes(candidates["adc"], dce_volumes, segmented_volumes, selection_log)
    pet = select_volumes(candidates["pet"], dce_volumes, (), selection_log, max_count=1)

    headers = _select_primary_headers(subseries_by_role, selection_log, t2, bool(rectal_t2))
    mr_headers = [
        dicom_series.attributes for dicom_series in series if dicom_series.modality == "MR"
    ]
    segment_texts = [
        text
        for segmentation_candidate in segmentation_candidates
        for text in segmentation_candidate.anatomy_texts
    ]
    anatomy = classify_anatomy(
        headers, mr_headers, segment_texts, has_dce=bool(dce), rules=settings.body_parts
    )
    primary_header = headers[0] if headers else series[0].attributes
    volumes_by_role: dict[str, Sequence[LazyVolume]] = {"t2": t2}
    if anatomy.anatomy != "rectum":
        dce_phases = [phase.volume for acquisition in dce for phase in acquisition.phases]
        volumes_by_role |= {"dce": dce_phases, "adc": adc, "pet": pet}
    lossy_compressions = find_lossy_compressions(series, volumes_by_role)
    pet_headers = [
        subseries.attributes
        for subseries in subseries_by_role["pet"]
        if pet and subseries.series.uid == pet[0].reference.series_uid
    ]
    return Study(
        uid=primary_header.get_string("StudyInstanceUID"),
        identity=_read_study_identity(primary_header, series, default_issuer),
        series=tuple(_create_series_role(dicom_series, selection_log) for dicom_series in series),
        anatomy=anatomy.anatomy,
        scanner=_read_scanner(primary_header),
        dce=tuple(dce),
        t2=t2,
        adc=adc,
        pet=pet[0] if pet else None,
        pet_tracer=read_tracer(pet_headers[0]) if pet_headers else PetTracer(),
        lossy_compressions=lossy_compressions,
        tumor_segmentations=tuple(segmentation for segmentation, _ in matches),
        notes=(
            *selection_log.notes,
            *map(format_lossy_note, lossy_compressions),
            *_format_exclusion_notes(selection_log, {"t2": t2, "adc": adc, "dwi": adc, "pet": pet}),
            *selection_log.errors_by_role.get("other", ()),
        ),
        anatomy_reason=anatomy.reason,
        modalities=frozenset(
            () if read_errors else (dicom_series.modality for dicom_series in series)
        ),
        rejection_reason=_find_study_uid_conflict(series)
        or (find_identity_conflict(series) if check_identity else None),
        errors_by_role={
            role: tuple(messages) for role, messages in selection_log.errors_by_role.items()
        },
    )


def _build_segmentation_targets(
    acquisitions: Sequence[DceAcquisition], candidates: dict[SourceRole, list[VolumeCandidate]]
) -> list[SegmentationTarget]:
    targets = []
    for acquisition in acquisitions:
        series_uids = frozenset(phase.volume.reference.series_uid for phase in acquisition.phases)
        targets.append(SegmentationTarget("dce", acquisition.early_volume, series_uids))
    for role, role_candidates in candidates.items():
        for candidate in role_candidates:
            series_uids = frozenset(subseries.series.uid for subseries in candidate.subseries_list)
            targets.append(SegmentationTarget(role, candidate.volume, series_uids))
    return targets


def _select_primary_headers(
    subseries_by_role: dict[str, list[Subseries]],
    selection_log: SeriesSelectionLog,
    t2_volumes: Sequence[LazyVolume],
    is_rectal: bool,
) -> list[DicomAttributes]:
    """Return the headers of the series that the analysis would use."""
    t2_uids = {volume.reference.series_uid for volume in t2_volumes}
    all_subseries = [
        subseries for role_subseries in subseries_by_role.values() for subseries in role_subseries
    ]
    fallback_tiers = (
        [
            subseries
            for subseries in subseries_by_role["dce"]
            if selection_log.assignments[subseries.series][0] == "dce" and not is_rectal
        ],
        [subseries for subseries in subseries_by_role["t2"] if subseries.series.uid in t2_uids],
        [subseries for subseries in all_subseries if subseries.series.modality == "MR"],
        all_subseries,
    )
    return [subseries.attributes for subseries in next(filter(None, fallback_tiers))]


def _read_study_identity(
    primary_header: DicomAttributes, series: Sequence[DicomSeries], default_issuer: str
) -> StudyIdentity:
    image_headers = [
        dicom_series.attributes for dicom_series in series if dicom_series.modality in ("MR", "PT")
    ]
    identity = read_identity(primary_header, default_issuer)
    return identity.model_copy(
        update={"urgent": identity.urgent or any(map(is_urgent, image_headers))}
    )


def _read_scanner(header: DicomAttributes) -> Scanner:
    return Scanner(
        manufacturer=header.get_string("Manufacturer"),
        scanner_model=header.get_string("ManufacturerModelName"),
        field_strength_t=read_field_strength_tesla(header),
    )


def _find_study_uid_conflict(series: Sequence[DicomSeries]) -> str | None:
    study_uids = {dicom_series.attributes.get_string("StudyInstanceUID") for dicom_series in series}
    return f"The files belong to {len(study_uids)} studies." if len(study_uids) > 1 else None


def _format_exclusion_notes(
    selection_log: SeriesSelectionLog, volumes_by_role: dict[str, Sequence[LazyVolume]]
) -> list[str]:
    """Return a report note for each invalid series whose role has no selected volume."""
    return [
        f"The {role.upper()} was left out. {message}"
        for role, volumes in volumes_by_role.items()
        if not volumes
        for message in selection_log.errors_by_role.get(role, [])
    ]


def _create_series_role(series: DicomSeries, selection_log: SeriesSelectionLog) -> SeriesRole:
    role, reason = selection_log.assignments[series]
    if series.modality == "CT" and series.frames:
        try:
            build_frame_stack(series, series.frames)
        except NotAssessedError as error:
            reason += f", and this is no regular volume. {error}"
    return SeriesRole(
        series_uid=series.uid,
        number=series.number,
        description=series.description,
        role=role,
        reason=reason,
    )
