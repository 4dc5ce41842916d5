"""A study's identity: read from a file, and overridden by the hospital's corrections."""

from datetime import date
from pathlib import Path
from typing import Any

import structlog
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.filereader import read_partial

from node.store.patients import PatientCorrection
from pipelines.dicom.identity import compute_age_years, read_identity
from pipelines.dicom.series import normalize_text
from pipelines.findings import StudyIdentity

# For each correctable field: its attribute, then the attributes that a new value invalidates.
_KEYWORDS = {
    "patient_id": ("PatientID", "OtherPatientIDsSequence"),
    "issuer": ("IssuerOfPatientID", "IssuerOfPatientIDQualifiersSequence"),
    "patient_name": ("PatientName", "OtherPatientNames"),
    "birth_date": ("PatientBirthDate", "PatientBirthTime", "PatientAge"),
    "sex": ("PatientSex",),
    "accession_number": ("AccessionNumber",),
}


def read_file_identity(path: Path, default_issuer: str) -> StudyIdentity:
    """Read the patient and study identity from groups up to 0020 of the file at `path`."""
    try:
        with path.open("rb") as file:
            header = read_partial(file, lambda tag, *_: tag.group > 0x0020)
        return read_identity(header, default_issuer)
    except Exception as error:
        # A header that pydicom cannot decode must not cause the image to be rejected.
        structlog.get_logger().warning("header not understood", exc_info=error)
        return StudyIdentity()


def has_new_demographics(current: StudyIdentity, received: StudyIdentity) -> bool:
    """Return whether `received` changes an attribute, other than in format or by omitting it."""
    current_values = PatientCorrection.from_identity(current).model_dump()
    received_values = PatientCorrection.from_identity(received).model_dump()
    return any(
        value and normalize_text(value) != normalize_text(current_values[name])
        for name, value in received_values.items()
        if name not in ("patient_id", "issuer")
    )


def apply_correction(
    identity: StudyIdentity, correction: PatientCorrection | None
) -> StudyIdentity:
    """Return `identity` with `correction` in its fields and in its DICOM header."""
    if not correction:
        return identity
    current_values, header = (
        PatientCorrection.from_identity(identity).model_dump(),
        {**identity.header},
    )
    updates: dict[str, Any] = {
        name: value
        for name, value in correction.model_dump(exclude_none=True).items()
        if value != current_values[name]
    }
    for name, value in updates.items():
        for keyword in _KEYWORDS[name]:
            header.pop(_get_json_key(keyword), None)
        if value:
            header[_get_json_key(_KEYWORDS[name][0])] = _build_json_element(
                _KEYWORDS[name][0], value
            )
    if "birth_date" in updates:
        birth_date = date.fromisoformat(updates["birth_date"]) if updates["birth_date"] else None
        age_years = compute_age_years(birth_date, identity.study_date)
        updates |= {"birth_date": birth_date, "age_years": age_years}
    return identity.model_copy(update=updates | {"header": header})


def _get_json_key(keyword: str) -> str:
    return f"{tag_for_keyword(keyword):08X}"


def _build_json_element(keyword: str, value: str) -> dict[str, Any]:
    vr = dictionary_VR(keyword)
    if vr == "PN":
        groups = zip(("Alphabetic", "Ideographic", "Phonetic"), value.split("="), strict=False)
        return {"vr": vr, "Value": [dict(groups)]}
    return {"vr": vr, "Value": [value.replace("-", "") if vr == "DA" else value]}
