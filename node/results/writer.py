"""Writing of findings as DICOM files."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset

from models.files import write_atomically
from node.config.network import ResultKind
from node.results.derived_images import (
    iter_kinetic_images,
    iter_subtraction_images,
    iter_summary_images,
)
from node.results.digest import (
    compute_digest,
    compute_patient_digest,
    encode_frames,
    encode_mask,
    encode_series,
)
from node.results.header import ReferencedSeries, build_patient_study_header, set_lossy_attributes
from node.results.objects import PredecessorDocument, ResultObject
from node.results.rejection import build_rejection_note, list_withdrawn_series
from node.results.seg import build_seg
from node.results.sr import SegEvidence, build_sr
from node.text import format_lesion_name
from pipelines.findings import Findings
from pipelines.imaging.volume import Volume


def write_results(
    findings: Findings,
    output_directory: Path,
    *,
    version: int = 1,
    previous: Sequence[ResultObject] = (),
    subtractions: Mapping[int, Volume] | None = None,
    kinetic_overlays: Mapping[int, Volume] | None = None,
    requested_kinds: Collection[ResultKind] = (),
) -> list[ResultObject]:
    """Write the instances of a result, and return them in dependency order.

    The SR supersedes the SRs in `previous`. A SEG or derived series in `previous` whose inputs
    are unchanged is reused, so re-scoring needs no pixel data. The SR names the rest as withdrawn.
    A PDF and a rejection note are written only if they are in `requested_kinds`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    writer = _ResultWriter(findings, output_directory, version, previous)
    results: list[ResultObject] = []
    segs = []
    for reference_index, reference in enumerate(findings.references):
        source_series = ReferencedSeries(reference.series_uid, reference.frames)
        if series := writer.write_derived_series(
            "subtraction", reference_index, (subtractions or {}).get(reference_index)
        ):
            source_series = ReferencedSeries(
                series[0].series_uid, tuple(image.frame for image in series)
            )
            results += series
        if any(lesion.outline.reference == reference_index for lesion in findings.lesions):
            segs.append(writer.write_seg(reference_index, source_series))
            results.append(segs[-1].seg)
        results += writer.write_derived_series(
            "kinetics", reference_index, (kinetic_overlays or {}).get(reference_index)
        )
    predecessors = _collect_predecessors(previous)
    for page in iter_summary_images(findings, version):
        results.append(writer.save_instance("summary", page))
    if "pdf" in requested_kinds:
        # Deferred import: ReportLab is slow to load.
        from node.results.encapsulated_pdf import build_encapsulated_pdf

        results.append(writer.save_instance("pdf", build_encapsulated_pdf(findings, version)))
    current_series_uids = {item.series_uid for item in results}
    superseded = [
        item
        for item in previous
        if item.series_uid not in current_series_uids and item.kind != "rejection"
    ]
    if superseded and "rejection" in requested_kinds:
        note = build_rejection_note(findings.study_uid, superseded, version)
        results.append(writer.save_instance("rejection", note))
    withdrawn = list_withdrawn_series(superseded)
    report = build_sr(findings, segs, version, predecessors, withdrawn)
    results.append(writer.save_instance("sr", report, replaces=predecessors, withdrawn=withdrawn))
    return results


def _collect_predecessors(previous: Sequence[ResultObject]) -> tuple[PredecessorDocument, ...]:
    """Return all previous SRs, since the latest may never have reached the PACS."""
    predecessors: list[PredecessorDocument] = []
    for previous_object in reversed(previous):
        if previous_object.kind == "sr":
            predecessors += [
                PredecessorDocument(previous_object.series_uid, previous_object.sop_instance_uid),
                *previous_object.replaces,
            ]
    return tuple(dict.fromkeys(predecessors))


class _ResultWriter:
    def __init__(
        self,
        findings: Findings,
        output_directory: Path,
        version: int,
        previous: Sequence[ResultObject],
    ) -> None:
        self.findings, self.output_directory, self.version = findings, output_directory, version
        self.previous_objects = previous
        self.header = build_patient_study_header(findings)
        # Digested, so that an object without the lossy attributes is not reused.
        self.lossy_roles = [compression.role for compression in findings.lossy_compressions]

    def write_derived_series(
        self, kind: ResultKind, reference_index: int, volume: Volume | None
    ) -> list[ResultObject]:
        reference = self.findings.references[reference_index]
        frames = encode_frames(reference.frames)
        input_digest = compute_digest(
            compute_patient_digest(self.findings), frames, reference.affine, *self.lossy_roles
        )
        reusable = self._find_reusable_objects(kind, input_digest)
        if volume is None:
            return reusable if len(reusable) == len(reference.frames) else []
        checksum = 0
        for plane in volume.array:
            checksum = zlib.crc32(np.ascontiguousarray(plane).data, checksum)
        pixel_checksum = f"{checksum:08x}"
        if len(reusable) == len(reference.frames) and reusable[0].pixels == pixel_checksum:
            return reusable
        iter_images = iter_kinetic_images if kind == "kinetics" else iter_subtraction_images
        datasets = iter_images(self.findings, reference_index, volume, self.header)
        return [
            self._write_file(kind, image, made_from=input_digest, pixels=pixel_checksum)
            for image in datasets
        ]

    def write_seg(self, reference_index: int, source_series: ReferencedSeries) -> SegEvidence:
        findings = self.findings
        lesions = [
            lesion for lesion in findings.lesions if lesion.outline.reference == reference_index
        ]
        segments = [
            (
                format_lesion_name(findings, lesion),
                lesion.tracking_uid,
                lesion.source,
                encode_mask(lesion.outline),
            )
            for lesion in lesions
        ]
        series = encode_series(source_series.series_uid, source_series.frames)
        segmenters = [str(findings.segmenter)] if findings.segmenter else []
        input_digest = compute_digest(
            compute_patient_digest(findings), series, segments, *self.lossy_roles, *segmenters
        )
        if reusable := self._find_reusable_objects("seg", input_digest):
            return SegEvidence(reusable[0], lesions, source_series)
        seg = build_seg(findings, lesions, source_series, self.version)
        return SegEvidence(
            self.save_instance("seg", seg, made_from=input_digest), lesions, source_series
        )

    def save_instance(
        self, kind: ResultKind, dataset: Dataset, **extra_fields: Any
    ) -> ResultObject:
        dataset.update(self.header)
        return self._write_file(kind, dataset, **extra_fields)

    def _find_reusable_objects(self, kind: ResultKind, input_digest: str) -> list[ResultObject]:
        """Return the newest previous series of `kind` that has the same `input_digest`."""
        matching = [
            previous_object
            for previous_object in self.previous_objects
            if (previous_object.kind, previous_object.made_from) == (kind, input_digest)
        ]
        return list(
            dict.fromkeys(
                previous_object
                for previous_object in matching
                if previous_object.series_uid == matching[-1].series_uid
            )
        )

    def _write_file(self, kind: ResultKind, dataset: Dataset, **extra_fields: Any) -> ResultObject:
        if "PixelData" in dataset:
            set_lossy_attributes(dataset, self.findings)
        path = self.output_directory / f"{kind}-{dataset.SOPInstanceUID}.dcm"
        with write_atomically(path) as temporary_path:
            dataset.save_as(temporary_path)
        return ResultObject.from_dataset(kind, path, dataset, **extra_fields)
