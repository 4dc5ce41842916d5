"""Parsing of the ADT^A40 message, which merges patient IDs."""

from contextlib import suppress
from datetime import date
from itertools import batched
from typing import NamedTuple

from node.config.settings import ClinicalSettings
from node.hl7.identifiers import parse_patient_identifiers
from node.hl7.parser import Hl7Error, Hl7Message, Hl7Segment
from pipelines.dicom.study_keys import PatientKey

MAX_MERGES_PER_MESSAGE = 100


class PatientMerge(NamedTuple):
    retired: PatientKey
    surviving: PatientKey
    # The surviving patient's demographics; empty if not given. The name is a DICOM person name.
    patient_name: str
    birth_date: date | None
    sex: str


def parse_adt_merges(
    message: Hl7Message, settings: ClinicalSettings, default_issuer: str = ""
) -> list[PatientMerge]:
    """Return one merge for each retired ID in MRG-1 that has a surviving ID in PID-3."""
    segments = list(message.get_segments("PID", "MRG"))
    names = [segment.name for segment in segments]
    if not names or names != ["PID", "MRG"] * (len(names) // 2):
        raise Hl7Error("ADT^A40 needs a PID segment followed by an MRG segment for each merge.")
    if len(names) // 2 > MAX_MERGES_PER_MESSAGE:
        raise Hl7Error(f"MRG: a message may have at most {MAX_MERGES_PER_MESSAGE} merges.")
    merges = []
    for pid, mrg in batched(segments, 2, strict=True):
        surviving_ids = parse_patient_identifiers(pid, 3, settings, default_issuer)
        retired_ids = parse_patient_identifiers(mrg, 1, settings, default_issuer)
        surviving_by_issuer = {item.issuer: item for item in reversed(surviving_ids)}
        # Each retired ID merges into that of its issuer; without any such, the preferred IDs merge.
        pairs = [
            (retired, surviving_by_issuer[retired.issuer])
            for retired in retired_ids
            if retired.issuer in surviving_by_issuer
        ] or [(retired_ids[0], surviving_ids[0])]
        merges += [
            PatientMerge(retired, surviving, *_parse_demographics(pid))
            for retired, surviving in pairs
            if retired not in surviving_ids
        ]
    return merges


def _parse_demographics(pid: Hl7Segment) -> tuple[str, date | None, str]:
    # HL7 orders the suffix before the prefix; DICOM does the reverse.
    name = "^".join(pid.get_string(5, component) for component in (1, 2, 3, 5, 4)).rstrip("^")
    birth_date, sex = None, pid.get_string(8).upper()
    with suppress(ValueError):
        birth_date = date.fromisoformat(pid.get_string(7)[:8])
    return name, birth_date, sex if sex in ("F", "M", "O") else ""
