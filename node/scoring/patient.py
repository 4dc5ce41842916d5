"""Matching of clinical values and priors to the patient of a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from node.clinical.values import ClinicalValue, get_current_values
from pipelines.findings import Findings, StudyIdentity


@dataclass(frozen=True)
class PatientRecord:
    """All stored data for a patient ID, regardless of issuer and date."""

    # In the order recorded.
    values: Sequence[ClinicalValue] = ()
    priors: Sequence[Findings] = ()
    # Issuers of other studies with this patient ID whose findings are not loaded.
    issuers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class MatchedPatient:
    values: Sequence[ClinicalValue] = ()
    studies: Sequence[Findings] = ()
    # Why values that may belong to this patient were excluded.
    ambiguity_reason: str = ""


def match_patient(findings: Findings, record: PatientRecord) -> MatchedPatient:
    """Filter `record` to the values and studies of the patient in `findings`.

    A missing issuer matches a present one unless there is evidence of a second patient.
    """
    identity = findings.identity
    if not identity.patient_id:
        return MatchedPatient(
            ambiguity_reason="The images have no patient ID, so no clinical value is linked."
        )
    values = [value for value in record.values if value.patient_id == identity.patient_id]
    candidate_studies = [
        study
        for study in record.priors
        if study.identity.patient_id == identity.patient_id
        and study.study_uid != findings.study_uid
    ]
    issuers = {identity.issuer, *record.issuers}
    issuers |= {value.issuer for value in values} | {
        study.identity.issuer for study in candidate_studies
    }
    has_single_issuer = len(issuers - {""}) <= 1
    studies = [
        study
        for study in candidate_studies
        if _is_same_patient(identity, study.identity, has_single_issuer)
    ]
    is_id_unique = has_single_issuer and len(studies) == len(candidate_studies)
    has_id_collision = any(
        not study.identity.issuer
        and _are_conflicting(identity.birth_date, study.identity.birth_date)
        for study in candidate_studies
    )
    matches = [
        _match_value_identity(identity, value, is_id_unique, has_id_collision) for value in values
    ]
    matched_values = [value for value, is_match in zip(values, matches, strict=True) if is_match]
    ambiguity_reason = (
        "Values under this patient ID are left out because they may be another patient's: "
        "the values and the images must name the same issuer, and no different birth date."
        if None in matches
        else ""
    )
    return MatchedPatient(get_current_values(matched_values), studies, ambiguity_reason)


def _match_value_identity(
    identity: StudyIdentity, value: ClinicalValue, is_id_unique: bool, has_id_collision: bool
) -> bool | None:
    """Return whether `value` belongs to `identity`, or None if ambiguous.

    `has_id_collision` means that another patient has this ID and no issuer.
    """
    if _are_conflicting(identity.issuer, value.issuer):
        return False
    if _are_conflicting(identity.birth_date, value.birth_date):
        return None
    if identity.issuer and value.issuer:
        return True
    is_distinguishable = not has_id_collision or (identity.birth_date and value.birth_date)
    return (
        True if is_id_unique or (identity.issuer == value.issuer and is_distinguishable) else None
    )


def _is_same_patient(
    identity: StudyIdentity, other: StudyIdentity, has_single_issuer: bool
) -> bool:
    if _are_conflicting(identity.issuer, other.issuer) or _are_conflicting(
        identity.birth_date, other.birth_date
    ):
        return False
    if identity.issuer == other.issuer:
        return True
    names = _normalize_patient_name(identity), _normalize_patient_name(other)
    is_confirmed = (identity.birth_date and other.birth_date) or all(names)
    return has_single_issuer and bool(is_confirmed) and not _are_conflicting(*names)


def _normalize_patient_name(identity: StudyIdentity) -> str:
    return "".join(filter(str.isalnum, identity.patient_name.casefold()))


def _are_conflicting(first: date | str | None, second: date | str | None) -> bool:
    return bool(first and second and first != second)
