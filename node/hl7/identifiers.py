"""Parsing of patient identifier lists, such as PID-3 and MRG-1."""

from typing import NamedTuple

from node.config.settings import ClinicalSettings
from node.hl7.parser import Hl7Error, Hl7Segment
from pipelines.dicom.study_keys import PatientKey

MAX_PATIENT_IDS = 10
# HL7 table 0203, and the non-standard MRN, mapped to their rank in the order of preference.
_RECORD_NUMBER_RANKS = {"MR": 0, "MRN": 0, "PI": 0, "PT": 1, "MRT": 2}
# Numbers of an account, a visit, an order, an insurance or a document. They can equal another
# patient's record number.
_NON_PATIENT_TYPES = {
    *("SS", "SSN", "DL", "PPN", "BCT", "TAX", "TN", "EI", "EN", "MA", "MB", "MC", "SN", "HC"),
    *("AN", "ANC", "AND", "ANON", "ANT", "FIN", "VN", "CSN", "ACSN", "FILL", "PLAC", "SID"),
}
_SOCIAL_SECURITY_AUTHORITIES = {"SS", "SSA", "SSN", "USSSA", "2.16.840.1.113883.4.1"}


class _ListEntry(NamedTuple):
    patient_id: str
    authority: str
    type_code: str


def parse_patient_identifiers(
    segment: Hl7Segment, field: int, settings: ClinicalSettings, default_issuer: str = ""
) -> list[PatientKey]:
    """Return the medical record numbers in `field`, the preferred one first.

    `default_issuer` applies to an identifier without an assigning authority.
    """
    entries = [
        _ListEntry(
            patient_id,
            # An authority may be given by its OID alone.
            segment.get_string(field, 4, repetition)
            or segment.get_string(field, 4, repetition, subcomponent=2),
            segment.get_string(field, 5, repetition).upper(),
        )
        for repetition in range(1, segment.count_repetitions(field) + 1)
        if (patient_id := segment.get_string(field, 1, repetition))
    ]
    if not entries:
        raise Hl7Error(f"{segment.name}-{field}: the message names no patient ID.")
    if not (record_numbers := _select_record_numbers(entries, settings.identifier_types)):
        raise Hl7Error(
            f"{segment.name}-{field}: no identifier is a medical record number. If the images "
            "carry another type, list it in clinical.identifier_types."
        )
    first, *remaining = record_numbers
    issuers = {"": default_issuer} | {
        authority.name: authority.issuer for authority in settings.authorities
    }
    identifiers = dict.fromkeys(
        PatientKey(entry.patient_id, issuers.get(entry.authority, entry.authority))
        for entry in (first, *(entry for entry in remaining if entry.authority))
    )
    return list(identifiers)[:MAX_PATIENT_IDS]


def _select_record_numbers(
    entries: list[_ListEntry], configured_types: tuple[str, ...]
) -> list[_ListEntry]:
    """Return the record numbers in `entries`, else the untyped IDs, else other person IDs."""
    ranks = _RECORD_NUMBER_RANKS | dict.fromkeys(map(str.upper, configured_types), -1)
    if typed_entries := [entry for entry in entries if entry.type_code in ranks]:
        return sorted(typed_entries, key=lambda entry: ranks[entry.type_code])
    candidates = [
        entry
        for entry in entries
        if entry.type_code not in _NON_PATIENT_TYPES
        and entry.authority.upper() not in _SOCIAL_SECURITY_AUTHORITIES
    ]
    return [entry for entry in candidates if not entry.type_code] or candidates
