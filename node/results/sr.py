"""SR creation: a TID 1500 report with triage first, then one group per lesion."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import highdicom as hd
from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.sr.coding import Code
from pydicom.uid import Comprehensive3DSRStorage

from node import __version__
from node.results import codes, sections
from node.results.header import (
    DEVICE_UID,
    ReferencedSeries,
    build_contributing_equipment,
    build_series_kwargs,
    build_source_stub,
)
from node.results.objects import PredecessorDocument, ResultObject
from node.results.sr_content import (
    HAS_CONCEPT_MOD,
    add_laterality,
    build_code_item,
    build_container_item,
    build_dataset,
    build_sop_reference,
    build_text_item,
    declare_encoding,
)
from node.results.sr_lesion import (
    iter_descriptor_items,
    iter_identity_items,
    iter_measurement_items,
)
from node.text import (
    PRIORITY_LABELS,
    format_change_rows,
    format_change_title,
    format_conclusion,
    format_headline,
    format_lesion_description,
    format_prediction_details,
    format_prediction_line,
    format_response_scope,
    format_withheld_lines,
)
from pipelines.dicom.provenance import MANUFACTURER_NAME
from pipelines.findings import RESEARCH_NOTICE, BaselineComparison, Findings, Lesion, SourceFrame
from pipelines.measurements.quantities import QUANTITIES

SR_SERIES_NUMBER_BASE = 9300


@dataclass(frozen=True)
class SegEvidence:
    """A SEG, its lesions in segment order, and its source series."""

    seg: ResultObject
    lesions: Sequence[Lesion]
    source_series: ReferencedSeries


def format_series_description(kind: str, findings: Findings, version: int) -> str:
    """Format a Series Description, priority first because series lists truncate it."""
    label = PRIORITY_LABELS[findings.priority]
    label = label.upper() if findings.priority == "high" else label
    return f"{label} v{version} - Prognode {kind} (research)"


def build_sr(
    findings: Findings,
    segs: Sequence[SegEvidence],
    version: int,
    predecessors: Sequence[PredecessorDocument],
    withdrawn_series: Sequence[str] = (),
) -> Dataset:
    root = hd.sr.ContainerContentItem(
        codes.DOCUMENT_TITLES.get(findings.pipeline, codes.ONCOLOGY_REPORT),
        False,
        template_id="1500",
    )
    root.ContentSequence = hd.sr.ContentSequence()
    report = hd.sr.Comprehensive3DSR(
        evidence=[build_source_stub(findings.study_uid, "1", Comprehensive3DSRStorage, "1")],
        content=root,
        is_complete=True,
        contributing_equipment=[build_contributing_equipment()],
        coding_schemes=[
            hd.coding_schemes.CodingSchemeIdentificationItem(
                codes.PRIVATE_CODING_SCHEME, MANUFACTURER_NAME
            )
        ],
        **build_series_kwargs(
            SR_SERIES_NUMBER_BASE + version, format_series_description("report", findings, version)
        ),
    )
    report.ContentSequence = [
        *_build_observation_context(),
        *_build_sections(findings, segs, withdrawn_series),
    ]
    del report.CurrentRequestedProcedureEvidenceSequence
    if segs:
        evidence = []
        for seg_evidence in segs:
            evidence += [
                ReferencedSeries(seg_evidence.seg.series_uid, (seg_evidence.seg.frame,)),
                seg_evidence.source_series,
            ]
        _set_reference_sequence(report, "CurrentRequestedProcedureEvidenceSequence", evidence)
    if predecessors:
        _set_reference_sequence(
            report,
            "PredecessorDocumentsSequence",
            [_get_predecessor_series(predecessor) for predecessor in predecessors],
        )
    return declare_encoding(report)


def _build_observation_context() -> list[Dataset]:
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        DEVICE_UID, f"{MANUFACTURER_NAME} {__version__}"
    )
    return [
        *hd.sr.LanguageOfContentItemAndDescendants(hd.sr.CodedConcept("en", "RFC5646", "English")),
        *hd.sr.ObserverContext(hd.sr.CodedConcept("121007", "DCM", "Device"), device),
        build_code_item(
            Code("121058", "DCM", "Procedure reported"), codes.MRI_PROCEDURE, HAS_CONCEPT_MOD
        ),
    ]


def _build_sections(
    findings: Findings, segs: Sequence[SegEvidence], withdrawn_series: Sequence[str]
) -> Iterator[Dataset]:
    yield build_container_item(
        Code("C0034375", "UMLS", "Qualitative Evaluations"),
        _build_study_evaluations(findings, withdrawn_series),
    )
    groups = {
        lesion.number: _build_measurement_group(findings, lesion, segment_number, seg_evidence)
        for seg_evidence in segs
        for segment_number, lesion in enumerate(seg_evidence.lesions, 1)
    }
    if groups:
        name = Code("126010", "DCM", "Imaging Measurements")
        yield build_container_item(name, [group for _, group in sorted(groups.items())])


def _build_study_evaluations(
    findings: Findings, withdrawn_series: Sequence[str]
) -> Iterator[Dataset]:
    """Yield the study-level items; some readers fail on a group with no segment."""
    yield _build_priority(findings)
    yield build_text_item("reason", "Reason", format_conclusion(findings))
    if findings.lesions or findings.rejected_count:
        yield build_text_item("overview", "Findings", format_headline(findings))
    for caption in sections.get_key_image_captions(findings):
        yield build_text_item("key-image", "Key image", caption)
    yield from _build_breast_evaluations(findings)
    if lines := sections.format_lymph_node_lines(findings):
        yield build_text_item("lymph-nodes", "Lymph nodes", " ".join(lines))
    if lines := sections.format_scope_lines(findings):
        yield build_text_item("not-covered", "Not assessed", " ".join(lines))
    if findings.comparison:
        yield from _build_comparison(findings, findings.comparison)
    for prediction in findings.predictions:
        details = " ".join(format_prediction_details(prediction))
        line = format_prediction_line(findings, prediction)
        yield build_text_item("prediction", "Prediction", f"{line}. {details}")
    for name, value in findings.measurements.items():
        yield build_text_item(name, QUANTITIES[name].label, QUANTITIES[name].format_value(value))
    for note in findings.notes:
        yield build_text_item("note", "Note", note)
    for assumption in findings.assumptions:
        yield build_text_item("assumption", "Assumption", assumption)
    if withdrawn_series:
        text = f"These series of earlier versions no longer apply: {', '.join(withdrawn_series)}."
        yield build_text_item("withdrawn-series", "Withdrawn series", text)
    yield build_text_item("notice", "Notice", RESEARCH_NOTICE)


def _build_breast_evaluations(findings: Findings) -> Iterator[Dataset]:
    for breast in findings.breasts:
        side = breast.side
        # Tree views hide laterality, so each name includes it.
        text = sections.format_fgt(breast)
        yield build_text_item(f"fgt-{side}", f"Fibroglandular tissue, {side} breast", text)
        composition = build_code_item(
            codes.BREAST_COMPOSITION._replace(meaning=f"Breast composition, {side}"),
            codes.FGT_CODES[breast.fgt_category],
        )
        yield add_laterality(composition, side)
        text = sections.format_bpe(breast)
        yield build_text_item(f"bpe-{side}", f"Background enhancement, {side} breast", text)
        if breast.focality:
            yield build_code_item(
                codes.create_private_code(f"focality-{side}", f"Suspicious lesions, {side} breast"),
                codes.create_private_code(breast.focality, breast.focality.capitalize()),
            )
    if findings.breasts:
        yield build_text_item("estimate", "Caution", sections.ESTIMATE_NOTICE)


def _build_comparison(findings: Findings, comparison: BaselineComparison) -> Iterator[Dataset]:
    sentences = [f"Baseline of {comparison.baseline_date}."] if comparison.baseline_date else []
    sentences += sections.format_comparison_lines(comparison)
    yield build_text_item("comparison", "Change since baseline", " ".join(sentences))
    if category := comparison.category:
        scope = format_response_scope(findings)
        yield build_code_item(
            codes.create_private_code("size-category", f"Size category ({scope})"),
            codes.create_private_code(category, category.replace("-", " ")),
        )
        # The standard categories describe target lesions, which a new lesion is not.
        if category != "progression" or all(item.status != "new" for item in comparison.lesions):
            yield build_code_item(codes.RESPONSE_METHOD, codes.RECIST_1_1)
            yield build_code_item(codes.CURRENT_RESPONSE, codes.RESPONSE_CODES[category])
    for change in comparison.lesions:
        parts = [format_change_title(findings, change), *map(" ".join, format_change_rows(change))]
        yield build_text_item("lesion-change", "Change of lesion", ". ".join(parts) + ".")


def _build_measurement_group(
    findings: Findings, lesion: Lesion, segment_number: int, seg_evidence: SegEvidence
) -> Dataset:
    items = [
        *iter_identity_items(
            findings,
            lesion,
            seg_evidence.seg.sop_instance_uid,
            segment_number,
            seg_evidence.source_series.series_uid,
        ),
        *iter_measurement_items(findings, lesion),
        *iter_descriptor_items(lesion),
        build_text_item("description", "Description", format_lesion_description(findings, lesion)),
        *(build_text_item("withheld", "Not given", line) for line in format_withheld_lines(lesion)),
        # dcmqi keeps only the evaluations inside a group.
        _build_priority(findings),
    ]
    return build_container_item(Code("125007", "DCM", "Measurement Group"), items, template="1411")


def _build_priority(findings: Findings) -> Dataset:
    label = PRIORITY_LABELS[findings.priority]
    value = codes.create_private_code(findings.priority or "not-triaged", label)
    return build_code_item(codes.create_private_code("priority", "Study priority"), value)


def _get_predecessor_series(predecessor: PredecessorDocument) -> ReferencedSeries:
    uid = predecessor.sop_instance_uid
    frame = SourceFrame(sop_class_uid=Comprehensive3DSRStorage, sop_instance_uid=uid)
    return ReferencedSeries(predecessor.series_uid, (frame,))


def _set_reference_sequence(
    report: Dataset, keyword: str, series: Sequence[ReferencedSeries]
) -> None:
    """Set sequence `keyword` to references to `series`, within the report's study."""
    frames_by_series: dict[str, dict[str, SourceFrame]] = {}
    for item in series:
        frames = frames_by_series.setdefault(item.series_uid, {})
        frames |= {frame.sop_instance_uid: frame for frame in item.frames}
    study = build_dataset(
        ReferencedSeriesSequence=[
            build_dataset(
                SeriesInstanceUID=series_uid,
                ReferencedSOPSequence=[
                    build_sop_reference(frame.sop_class_uid, uid) for uid, frame in frames.items()
                ],
            )
            for series_uid, frames in frames_by_series.items()
        ]
    )
    study["StudyInstanceUID"] = report["StudyInstanceUID"]
    setattr(report, keyword, [study])


# A Series Number outside this range of versions was assigned by a PACS.
_VALID_VERSIONS = range(1000)


def iter_received_reports(paths: Iterable[Path]) -> Iterator[tuple[int, ResultObject]]:
    """Yield the version (0 if unknown) and metadata of each Prognode SR in `paths`.

    The node does not store received SRs that it has a record of, so these were created after its
    backup or by another Prognode node.
    """
    for path in paths:
        # A file that pydicom cannot decode is not a Prognode SR, and must not fail the report.
        with suppress(Exception), path.open("rb") as file:
            header = read_partial(file, lambda tag, *_: tag.group > 0x0020)
            if (header.Modality, header.get("DeviceSerialNumber")) == ("SR", DEVICE_UID):
                version = int(header.get("SeriesNumber") or 0) - SR_SERIES_NUMBER_BASE
                yield (
                    version if version in _VALID_VERSIONS else 0,
                    ResultObject.from_dataset("sr", path, header),
                )
