"""Identification and ranking of tumor SEGs and RTSTRUCTs, and matching to their source volumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

import pydicom
from pydicom.uid import UID

from pipelines.dicom.attributes import PARSE_ERRORS, DicomAttributes
from pipelines.dicom.geometry import LazyVolume
from pipelines.dicom.provenance import CHECKSUM_PREFIX, MANUFACTURER_NAME, has_valid_checksum
from pipelines.dicom.segmentation import MaskObject, get_mask_objects
from pipelines.dicom.series import DicomSeries
from pipelines.errors import NotAssessedError
from pipelines.formatting import format_series_name
from pipelines.study.model import SourceRole, TumorSegment, TumorSegmentation
from pipelines.study.segment_classification import (
    is_ambiguous_segment,
    is_coded_as_neoplasm,
    is_seed_segment,
    is_tumor_segment,
    parse_lesion_number,
)
from pipelines.study.selection_log import SeriesSelectionLog

_MARKING_INSTRUCTIONS = {
    "SEG": "Code the segment as a neoplasm, mass or lesion, or leave its type as Tissue and label "
    "it Tumour.",
    "RTSTRUCT": "Name the ROI GTV or Tumour, and give it the type GTV.",
}


class SegmentationTarget(NamedTuple):
    """A volume that masks can be resampled onto, and the UIDs of its source series."""

    role: SourceRole
    volume: LazyVolume
    series_uids: frozenset[str]


@dataclass(frozen=True, eq=False)
class SegmentationCandidate:
    """A SEG or RTSTRUCT with tumor segments that is not yet matched to a volume."""

    segmentation: MaskObject
    tumor_segments: dict[int, DicomAttributes]
    is_manual: bool

    @property
    def sort_key(self) -> tuple[bool, datetime, int, str]:
        attributes = self.segmentation.instance.attributes
        prefixes = ("Content", "StructureSet", "InstanceCreation", "Series")
        timestamps = (
            attributes.get_datetime(f"{prefix}Date", f"{prefix}Time") for prefix in prefixes
        )
        created_at = next(filter(None, timestamps), datetime.min)
        return (
            self.is_manual,
            created_at,
            self.segmentation.series.number or 0,
            self.segmentation.instance.uid,
        )

    @property
    def anatomy_texts(self) -> list[str]:
        """The descriptions, labels and code meanings that may name an organ."""
        texts = [self.segmentation.series.description]
        for segment in self.tumor_segments.values():
            texts += [
                segment.get_string("SegmentLabel"),
                *segment.get_code_meanings("AnatomicRegionSequence"),
            ]
            texts += segment.get_code_meanings("SegmentedPropertyTypeCodeSequence")
        return texts


def find_segmentation_candidates(
    series: Sequence[DicomSeries], selection_log: SeriesSelectionLog
) -> list[SegmentationCandidate]:
    """Return tumor SEGs in order of preference: manual before automatic, then newest first."""
    candidates = []
    for dicom_series in series:
        selection_log.assignments[dicom_series] = "seg", "not used: no segment is a tumour"
        for segmentation in get_mask_objects(dicom_series):
            tumor_segments = {
                segment_number: segment
                for segment_number, segment in segmentation.segment_descriptions.items()
                if segment_number and is_tumor_segment(segment, dicom_series.description)
            }
            is_prognode_result = _is_created_by_prognode(segmentation)
            if is_prognode_result and _is_unmodified(segmentation):
                selection_log.assignments[dicom_series] = "seg", "not used: Prognode's own result"
            elif tumor_segments:
                algorithm_types = {
                    segment.get_string("SegmentAlgorithmType")
                    for segment in tumor_segments.values()
                }
                candidates.append(
                    SegmentationCandidate(
                        segmentation,
                        tumor_segments,
                        is_prognode_result or algorithm_types != {"AUTOMATIC"},
                    )
                )
            elif segmentation.is_truncated:
                selection_log.assignments[dicom_series] = (
                    "seg",
                    "not used: its segments cannot be read",
                )
                selection_log.record_error("seg", segmentation.truncation_message)
            elif any(map(is_ambiguous_segment, segmentation.segment_descriptions.values())):
                selection_log.notes.append(
                    f"The {segmentation.display_name} was not used, as no segment is "
                    f"marked as tumour. {_MARKING_INSTRUCTIONS[dicom_series.modality]}"
                )
    return sorted(candidates, key=lambda candidate: candidate.sort_key, reverse=True)


def match_segmentations(
    candidates: Sequence[SegmentationCandidate],
    targets: Sequence[SegmentationTarget],
    series: Sequence[DicomSeries],
    selection_log: SeriesSelectionLog,
) -> list[tuple[TumorSegmentation, list[LazyVolume]]]:
    """Match each of `candidates` to its source volumes.

    Missing images of the top-ranked SEG are recorded as an error, which defers the study.
    """
    matches: list[tuple[TumorSegmentation, list[LazyVolume]]] = []
    series_by_uid = {dicom_series.uid: dicom_series for dicom_series in series}
    for candidate in candidates:
        seg_series = series_by_uid[candidate.segmentation.series.uid]
        source_uids = get_source_series_uids(candidate.segmentation, series)
        try:
            candidate.segmentation.validate(list(candidate.tumor_segments), series)
            matched_targets = _find_targets(
                candidate.segmentation, source_uids, targets, series_by_uid
            )
        except NotAssessedError as error:
            selection_log.assignments[seg_series] = "seg", f"outlines tumour. {error}"
            if matches or _get_non_mr_source(candidate.segmentation, source_uids, series_by_uid):
                selection_log.notes.append(f"A tumour {seg_series.modality} was left out. {error}")
            else:
                selection_log.record_error("seg", str(error))
            continue
        volumes = [target.volume for target in matched_targets]
        matches.append(
            (_create_tumor_segmentation(candidate, matched_targets[0].role, volumes), volumes)
        )
        author = "by a person" if candidate.is_manual else "by a program"
        segment_count, reference = len(candidate.tumor_segments), volumes[0].reference
        target_name = format_series_name(reference.series_number, reference.series_uid)
        rank_note = "" if len(matches) == 1 else "; another SEG ranks higher"
        count_text = (
            "1 tumour segment" if segment_count == 1 else f"{segment_count} tumour segments"
        )
        selection_log.record_selection(
            seg_series, "seg", f"{count_text} {author}, placed on {target_name}{rank_note}"
        )
    return matches


def _is_created_by_prognode(segmentation: MaskObject) -> bool:
    segments = segmentation.segment_descriptions.values()
    versions = segmentation.instance.attributes.get_strings("SoftwareVersions")
    return any(version.startswith(CHECKSUM_PREFIX) for version in versions) or any(
        MANUFACTURER_NAME in segment.get_string("SegmentAlgorithmName")
        or parse_lesion_number(segment.get_string("SegmentLabel"))
        for segment in segments
    )


def _is_unmodified(segmentation: MaskObject) -> bool:
    try:
        return has_valid_checksum(pydicom.dcmread(segmentation.instance.path, force=True))
    except PARSE_ERRORS:
        return False


def get_source_series_uids(segmentation: MaskObject, series: Sequence[DicomSeries]) -> set[str]:
    """Return the series that `segmentation` references, directly or by source image."""
    if segmentation.source_series_uids:
        return segmentation.source_series_uids
    source_instance_uids = {
        item.get_string("ReferencedSOPInstanceUID") for item in segmentation.source_references
    }
    return {
        dicom_series.uid
        for dicom_series in series
        if any(image.uid in source_instance_uids for image in dicom_series.instances)
    }


def _get_non_mr_source(
    segmentation: MaskObject, source_uids: set[str], series_by_uid: dict[str, DicomSeries]
) -> str | None:
    """Return "PET" or "CT" if `segmentation` is drawn on one; no MR study waits for those."""
    modalities = {series_by_uid[uid].modality for uid in source_uids & series_by_uid.keys()}
    if "PT" in modalities:
        return "PET"
    class_names = (
        UID(item.get_string("ReferencedSOPClassUID")).name
        for item in segmentation.source_references
    )
    return "CT" if "CT" in modalities or any("CT Image" in name for name in class_names) else None


def _find_targets(
    segmentation: MaskObject,
    source_uids: set[str],
    targets: Sequence[SegmentationTarget],
    series_by_uid: dict[str, DicomSeries],
) -> list[SegmentationTarget]:
    if referenced_targets := [target for target in targets if target.series_uids & source_uids]:
        return [
            target for target in referenced_targets if target.role == referenced_targets[0].role
        ]
    frame_of_reference = segmentation.frame_of_reference_uid
    same_frame_targets = [
        candidate_target
        for candidate_target in targets
        if candidate_target.volume.reference.frame_of_reference_uid == frame_of_reference
    ]
    # A subtraction has the DCE grid; Prognode's gets a new frame of reference if the DCE has none.
    frameless_targets = [
        candidate_target
        for candidate_target in targets
        if not candidate_target.volume.reference.frame_of_reference_uid
    ]
    if matching := [
        target
        for target in same_frame_targets + frameless_targets
        if segmentation.is_aligned_with(target.volume.grid)
    ]:
        return matching[:1]
    modality = _get_non_mr_source(segmentation, source_uids, series_by_uid)
    if modality == "PET" or (modality and not same_frame_targets):
        raise NotAssessedError(
            f"The {segmentation.display_name} was drawn on a {modality} that cannot be used."
        )
    # An edited Prognode SEG references Prognode's subtraction series, which is never received.
    if (missing_uids := sorted(source_uids - series_by_uid.keys())) and not _is_created_by_prognode(
        segmentation
    ):
        raise NotAssessedError(
            f"The {segmentation.display_name} is waiting for its images, series {missing_uids[0]}."
        )
    if not same_frame_targets or not frame_of_reference:
        raise NotAssessedError(
            f"The {segmentation.display_name} is waiting for its images: no usable series shares "
            "its frame of reference."
        )
    if same_frame_targets[0].role == "dce":
        return [target for target in same_frame_targets if target.role == "dce"]
    return [
        next(
            (
                candidate_target
                for candidate_target in same_frame_targets
                if candidate_target.volume.grid.contains(segmentation.sample_points).any()
            ),
            same_frame_targets[0],
        )
    ]


def _create_tumor_segmentation(
    candidate: SegmentationCandidate, role: SourceRole, volumes: Sequence[LazyVolume]
) -> TumorSegmentation:
    grids = [volume.grid for volume in volumes]
    is_prognode_result = _is_created_by_prognode(candidate.segmentation)
    return TumorSegmentation(
        sop_instance_uid=candidate.segmentation.instance.uid,
        is_manual=candidate.is_manual,
        frame_of_reference_uid=volumes[0].reference.frame_of_reference_uid,
        source_role=role,
        segments=tuple(
            TumorSegment(
                label=segment.get_string("SegmentLabel"),
                kind="rough" if is_seed_segment(segment) else "outline",
                tracking_uid=segment.get_string("TrackingUID") or None,
                load=partial(candidate.segmentation.load_mask, segment_number, grids),
                description=segment.get_string("SegmentDescription"),
                lesion_number=parse_lesion_number(segment.get_string("SegmentLabel")),
                may_be_automatic=is_prognode_result or not is_coded_as_neoplasm(segment),
            )
            for segment_number, segment in candidate.tumor_segments.items()
        ),
        series_uid=volumes[0].reference.series_uid,
        modality=candidate.segmentation.series.modality,
    )
