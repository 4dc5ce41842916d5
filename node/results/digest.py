"""Stored digests, which decide whether a result or an object is sent again.

The serialised text is a storage format. Its labels and keys are literals, so renaming a class or
adding a field changes no digest. Changing a literal resends the SEG of every study that gets a new
version.
"""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import date

from node import __version__
from node.results.sections import format_report_lines
from pipelines.findings import Findings, Lesion, PackedMask, SourceFrame
from pipelines.measurements.quantities import QUANTITIES


class DigestRecord:
    """A composite value, serialised as `label(key=value, ...)` in the order of `fields`."""

    def __init__(self, label: str, /, **fields: object) -> None:
        self.label, self.fields = label, fields


def serialize_value(value: object) -> str:
    """Serialise built-in values and `DigestRecord`. Any other type raises `TypeError`."""
    match value:
        case None | int() | float() | str() | bytes() | date():
            return repr(value)
        case DigestRecord():
            fields = (f"{key}={serialize_value(item)}" for key, item in value.fields.items())
            return f"{value.label}({', '.join(fields)})"
        case dict():
            pairs = (f"{serialize_value(key)}: {serialize_value(value[key])}" for key in value)
            return f"{{{', '.join(pairs)}}}"
        case list():
            return f"[{', '.join(map(serialize_value, value))}]"
        case tuple():
            return f"({', '.join(map(serialize_value, value))}{',' if len(value) == 1 else ''})"
    raise TypeError(f"Cannot serialise a value of type {type(value).__name__}; use DigestRecord.")


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of the serialised `parts`, in hexadecimal."""
    return hashlib.sha256(serialize_value(parts).encode()).hexdigest()


def encode_mask(mask: PackedMask) -> DigestRecord:
    return DigestRecord(
        "Outline", reference=mask.reference, offset=mask.offset, shape=mask.shape, bits=mask.bits
    )


def encode_frames(frames: Iterable[SourceFrame]) -> tuple[DigestRecord, ...]:
    return tuple(
        DigestRecord(
            "SourceFrame",
            sop_class_uid=frame.sop_class_uid,
            sop_instance_uid=frame.sop_instance_uid,
            instance_number=frame.instance_number,
            frame_number=frame.frame_number,
        )
        for frame in frames
    )


def encode_series(series_uid: str, frames: Iterable[SourceFrame]) -> DigestRecord:
    return DigestRecord("Images", series_uid=series_uid, frames=encode_frames(frames))


def is_same_result(findings: Findings, digest: str, previous: Findings | None) -> bool:
    """Return whether `findings` show nothing new since the result with `digest` and `previous`.

    Each release has its own wording and sections, so another release's result is compared by its
    codes, numbers and pixels alone. An empty `digest` matches nothing.
    """
    if previous is None or not digest or digest.startswith(f"{__version__}:"):
        return compute_result_digest(findings) == digest
    return _encode_values(findings) == _encode_values(previous)


def compute_result_digest(findings: Findings) -> str:
    """Digest all that a reader sees of `findings`, prefixed with the release that worded it."""
    views = [view.png for view in findings.views if view.kind == "baseline"]
    digest = compute_digest(_encode_values(findings), format_report_lines(findings), views)
    return f"{__version__}:{digest}"


def _encode_values(findings: Findings) -> tuple[object, ...]:
    """Encode the study's images and scores at the precision shown, without scoring's sentences."""
    comparison = findings.comparison and (
        findings.comparison.baseline_study_uid,
        findings.comparison.category,
        [
            (change.number, change.side, change.status, _round_measurements(values))
            for change in findings.comparison.lesions
            for values in (
                {name: item.baseline for name, item in change.changes.items()},
                {name: item.current for name, item in change.changes.items()},
            )
        ],
    )
    return (
        compute_patient_digest(findings),
        findings.priority,
        findings.reason if findings.priority == "not-assessed" else "",
        [_encode_lesion(findings, lesion) for lesion in findings.lesions],
        _round_measurements(findings.measurements),
        [view.png for view in findings.views if view.kind != "baseline"],
        comparison,
        [
            (prediction.model, prediction.lesion, round(100 * prediction.probability))
            for prediction in findings.predictions
            if prediction.probability is not None
        ],
    )


def _encode_lesion(findings: Findings, lesion: Lesion) -> tuple[object, ...]:
    return (
        (lesion.number, lesion.side, lesion.source, lesion.is_index, lesion.suspicious),
        serialize_value(encode_mask(lesion.outline)),
        serialize_value(encode_frames(findings.references[lesion.outline.reference].frames)),
        _round_measurements(lesion.measurements),
        [(point.seconds, round(point.enhancement_pct)) for point in lesion.curve],
    )


def _round_measurements(values: Mapping[str, float]) -> dict[str, str]:
    return {name: QUANTITIES[name].format_value(values[name]) for name in sorted(values)}


def compute_patient_digest(findings: Findings) -> str:
    """Digest the study UID, the patient's demographics and the accession number."""
    identity = findings.identity
    demographics = (
        identity.patient_id,
        identity.issuer,
        identity.patient_name,
        identity.birth_date,
        identity.sex,
    )
    return compute_digest(findings.study_uid, demographics, identity.accession_number)
