"""Patient and study identity, and its consistency across instances."""

import re
from collections.abc import Sequence
from datetime import date
from typing import Any

from pydicom import Dataset
from pydicom.dataelem import RawDataElement, convert_raw_data_element

from pipelines.dicom.attributes import PARSE_ERRORS, DicomAttributes, get_dictionary_entry
from pipelines.dicom.parser import MAX_SEQUENCE_DEPTH
from pipelines.dicom.series import (
    INPUT_MODALITIES,
    DicomSeries,
    format_series_names,
    normalize_text,
)
from pipelines.dicom.study_keys import is_urgent, read_patient_key, read_study_date
from pipelines.findings import StudyIdentity

# Attributes of the Patient, General Study, Patient Study and clinical trial modules that are copied
# into results.
_COPIED_KEYWORDS = """
    PatientName PatientID IssuerOfPatientID IssuerOfPatientIDQualifiersSequence TypeOfPatientID
    PatientBirthDate PatientBirthTime PatientSex OtherPatientIDsSequence OtherPatientNames
    QualityControlSubject PatientIdentityRemoved DeidentificationMethod
    DeidentificationMethodCodeSequence StudyInstanceUID StudyDate StudyTime StudyID
    ReferringPhysicianName AccessionNumber IssuerOfAccessionNumberSequence StudyDescription
    ProcedureCodeSequence PatientAge PatientSize PatientWeight ClinicalTrialSponsorName
    ClinicalTrialProtocolID ClinicalTrialProtocolName ClinicalTrialSiteID ClinicalTrialSiteName
    ClinicalTrialSubjectID ClinicalTrialSubjectReadingID ClinicalTrialTimePointID
    ClinicalTrialTimePointDescription
"""
_AGE_UNITS_PER_YEAR = {"Y": 1, "": 1, "M": 12, "W": 52.18, "D": 365.25}
_IDENTITY_ATTRIBUTE_LABELS = {
    "PatientID": "patient ID",
    "IssuerOfPatientID": "issuer of the patient ID",
    "PatientName": "patient's name",
    "PatientBirthDate": "patient's birth date",
    "PatientSex": "patient's sex",
}


def read_identity(dataset: Dataset | DicomAttributes, default_issuer: str = "") -> StudyIdentity:
    attributes = (
        dataset if isinstance(dataset, DicomAttributes) else DicomAttributes.from_dataset(dataset)
    )
    copied_tags = (get_dictionary_entry(keyword)[0] for keyword in _COPIED_KEYWORDS.split())
    patient_id, issuer = read_patient_key(attributes, default_issuer)
    return StudyIdentity(
        patient_id=patient_id,
        issuer=issuer,
        patient_name=attributes.get_string("PatientName"),
        birth_date=attributes.get_date("PatientBirthDate"),
        sex=attributes.get_string("PatientSex").upper(),
        age_years=_read_age_years(attributes),
        study_date=read_study_date(attributes),
        study_time=attributes.get_string("StudyTime"),
        accession_number=attributes.get_string("AccessionNumber"),
        description=attributes.get_string("StudyDescription"),
        urgent=is_urgent(attributes),
        synthetic=attributes.get_string("SyntheticData").upper() == "YES",
        header=_to_dicom_json(
            attributes, [tag for tag in copied_tags if tag in attributes.elements]
        ),
    )


def find_identity_conflict(series: Sequence[DicomSeries]) -> str | None:
    """Return a message naming series with conflicting patient attributes, without the values."""
    for keyword, label in _IDENTITY_ATTRIBUTE_LABELS.items():
        series_by_value: dict[str, DicomSeries] = {}
        for dicom_series in series:
            # Reports and documents may format the name differently; Patient ID must still match.
            if keyword == "PatientID" or dicom_series.modality in INPUT_MODALITIES:
                for value in {
                    instance.attributes.get_string(keyword) for instance in dicom_series.instances
                }:
                    series_by_value.setdefault(
                        _normalize_identity_value(keyword, value), dicom_series
                    )
        series_by_value.pop("", None)
        if len(series_by_value) > 1:
            return (
                f"Instances of {format_series_names([*series_by_value.values()])} disagree about "
                f"the {label}."
            )
    return None


def _normalize_identity_value(keyword: str, value: str) -> str:
    if keyword == "PatientName":
        return normalize_text(" ".join(value.split("=")[0].split("^")[:2]))
    if keyword == "PatientSex":
        return value.upper() if value.upper() in ("F", "M") else ""
    return re.sub(r"\D", "", value) if keyword == "PatientBirthDate" else value


def compute_age_years(birth_date: date | None, study_date: date | None) -> float | None:
    """Return the completed years at `study_date`, or None if a date is missing or implausible."""
    if not (birth_date and study_date):
        return None
    is_before_birthday = (study_date.month, study_date.day) < (birth_date.month, birth_date.day)
    years = study_date.year - birth_date.year - is_before_birthday
    # De-identification may set the birth date to 1900-01-01 or to the study date.
    is_plausible = birth_date < study_date and years < 115 and birth_date.year > 1900
    return float(years) if is_plausible else None


def _read_age_years(attributes: DicomAttributes) -> float | None:
    birth_date, study_date = map(attributes.get_date, ("PatientBirthDate", "StudyDate"))
    if (years := compute_age_years(birth_date, study_date)) is not None:
        return years
    match = re.fullmatch(r"(\d{1,3}) ?([YMWD]?)", attributes.get_string("PatientAge").upper())
    age = int(match[1]) / _AGE_UNITS_PER_YEAR[match[2]] if match else 0
    return age if 0 < age < 125 else None


def _to_dicom_json(
    attributes: DicomAttributes, included_tags: Sequence[int], depth: int = 0
) -> dict[str, Any]:
    """Convert `included_tags` to DICOM JSON, omitting malformed elements."""
    document: dict[str, Any] = {}
    for tag in included_tags:
        try:
            element = attributes.elements[tag]
            if isinstance(element, RawDataElement):
                element = convert_raw_data_element(element, encoding=[*attributes.encodings])
            if element.VR != "SQ":
                document[f"{tag:08X}"] = element.to_json_dict(None, 0)
            elif depth < MAX_SEQUENCE_DEPTH:
                items = [
                    DicomAttributes.from_dataset(item, attributes.encodings)
                    for item in element.value
                ]
                values = [_to_dicom_json(item, _get_public_tags(item), depth + 1) for item in items]
                document[f"{tag:08X}"] = {"vr": "SQ", "Value": values}
        except (*PARSE_ERRORS, RecursionError):
            continue
    return document


def _get_public_tags(item: DicomAttributes) -> list[int]:
    character_set_tag = get_dictionary_entry("SpecificCharacterSet")[0]
    return [tag for tag in item.elements if not tag & 0x10000 and tag != character_set_tag]
