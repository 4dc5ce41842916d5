"""The attributes that assign an instance to a patient and a study.

Reception, archive indexing and analysis all decode them here, so they cannot disagree.
"""

from datetime import date
from typing import NamedTuple

from pipelines.dicom.attributes import DicomAttributes

PRIORITY_KEYWORDS = ("RequestedProcedurePriority", "ReportingPriority", "StudyPriorityID")
_URGENT_PRIORITIES = {"STAT", "HIGH"}


class PatientKey(NamedTuple):
    patient_id: str
    issuer: str


def read_patient_key(attributes: DicomAttributes, default_issuer: str = "") -> PatientKey:
    return PatientKey(
        attributes.get_string("PatientID"),
        attributes.get_string("IssuerOfPatientID") or default_issuer,
    )


def read_study_date(attributes: DicomAttributes) -> date | None:
    return (
        attributes.get_date("StudyDate")
        or attributes.get_date("SeriesDate")
        or attributes.get_date("AcquisitionDate")
    )


def is_urgent(attributes: DicomAttributes) -> bool:
    return any(
        dataset.get_string(keyword).upper() in _URGENT_PRIORITIES
        for dataset in (attributes, *attributes.get_items("RequestAttributesSequence"))
        for keyword in PRIORITY_KEYWORDS
    )
