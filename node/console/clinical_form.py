"""Parsing and checking of the study page's clinical value form."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date

from models.clinical.variables import get_variable_label
from models.errors import ClinicalError
from node.clinical.values import ClinicalValue, parse_manual_entry
from node.scoring.patient import PatientRecord, match_patient
from pipelines.findings import Findings, Side, StudyIdentity

# Variables with dedicated form fields; all others are selected from a list.
BREAST_FIELDS = ("er", "pr", "her2", "ki67", "grade", "treatment_start")
RECTAL_FIELDS = ("ct", "cn", "anal_verge_cm", "cea", "histology", "treatment_start")
_VARIABLE_FIELDS = tuple(dict.fromkeys(BREAST_FIELDS + RECTAL_FIELDS))
FORM_FIELDS = (*_VARIABLE_FIELDS, "other_name", "other_value", "date", "side", "surgical")
MAX_VALUE_LENGTH = 100
SIDE_OPTIONS: dict[str, Side | None] = {"": None, "left": "left", "right": "right"}


def parse_clinical_form(form: Mapping[str, str], identity: StudyIdentity) -> list[ClinicalValue]:
    """Parse all values in `form`, or raise an error that lists every invalid one."""
    entries = [(name, form.get(name, "")) for name in _VARIABLE_FIELDS]
    entries.append((form.get("other_name", ""), form.get("other_value", "")))
    entries = [(name, raw_value) for name, raw_value in entries if raw_value.strip()]
    if not entries:
        raise ClinicalError("Enter at least one value.")
    if not entries[-1][0]:
        raise ClinicalError("Choose the variable that the other value is for.")
    if len(dict(entries)) < len(entries):
        raise ClinicalError("One variable was given twice.")
    if form.get("side", "") not in SIDE_OPTIONS:
        raise ClinicalError("The side is left, right or not stated.")
    side, sample_date = SIDE_OPTIONS[form.get("side", "")], _parse_sample_date(form.get("date", ""))
    values, errors = [], []
    for name, raw_value in entries:
        try:
            values += parse_manual_entry(
                identity, name, raw_value, sample_date, side, "surgical" in form
            )
        except ClinicalError as error:
            errors.append(str(error))
    if errors:
        raise ClinicalError(" ".join(errors))
    return values


def _parse_sample_date(raw_value: str) -> date | None:
    try:
        sample_date = date.fromisoformat(raw_value) if raw_value else None
    except ValueError:
        raise ClinicalError("Write the sample date as 2024-01-31.") from None
    if sample_date and not date(1900, 1, 1) <= sample_date <= date.today():
        raise ClinicalError("The sample date must lie between 1900 and today.")
    return sample_date


def check_entry_effects(
    entries: Sequence[ClinicalValue], findings: Findings, record: PatientRecord
) -> None:
    """Refuse an entry that would replace the values of both breasts, or withdraw nothing."""
    current_values = match_patient(findings, record).values
    for entry in entries:
        updated_record = replace(record, values=(*record.values, entry))
        remaining_values = match_patient(findings, updated_record).values
        sides = {value.side for value in current_values if value not in remaining_values}
        label = get_variable_label(entry.name)
        if sides >= {"left", "right"}:
            raise ClinicalError(f"{label} is on file for both breasts. Choose the side.")
        if entry.status == "withdrawn" and not sides:
            raise ClinicalError(
                f"No {label} of this side, date and specimen is on file, so none can be withdrawn."
            )
