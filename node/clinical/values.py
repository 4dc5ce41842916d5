"""Clinical values, and the resolution of their versions."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import hl7

from models.clinical.values import ValueSource, parse_clinical_value
from models.clinical.variables import VARIABLES, is_tumor_variable
from models.errors import ClinicalError
from pipelines.findings import Side, StudyIdentity

# corrected-preliminary: replaces earlier versions, but is not final itself.
# confirmed: has no value, and makes the preliminary version final.
ResultStatus = Literal[
    "preliminary", "final", "corrected", "withdrawn", "corrected-preliminary", "confirmed"
]
CORRECTION_STATUSES = ("corrected-preliminary", "corrected", "withdrawn")

# Tumor results at most this many days apart belong to the same cancer episode.
CANCER_EPISODE_DAYS = 365
# The `name` of the value that withdraws a canceled HL7 report.
REPORT_CANCELLATION = "report"
# The `value` of an HL7 observation that is undetermined or unreadable.
UNKNOWN = "unknown"
# Lymph nodes that are removed by themselves count as surgical up to this many days after surgery.
NODE_SURGERY_DAYS = 60


class ClinicalValue(NamedTuple):
    patient_id: str
    issuer: str
    name: str
    # In the variable's canonical unit. Dates are ISO 8601 strings.
    value: float | str
    unit: str = ""
    # Specimen collection date.
    date: datetime.date | None = None
    side: Side | None = None
    # From a surgical specimen.
    surgical: bool = False
    source: ValueSource = "table"
    # HL7 only: the observation's identifier, result status and issue time (HL7 DTM).
    report: str = ""
    status: ResultStatus = "final"
    issued: str = ""
    birth_date: datetime.date | None = None

    @property
    def version_key(self) -> tuple[object, ...]:
        """The key shared by all versions of one table cell or one HL7 observation."""
        source_key = self.report or (self.date, self.side, self.surgical)
        return (self.patient_id, self.issuer, self.name, self.source, source_key)


def parse_manual_entry(
    identity: StudyIdentity,
    name: str,
    text: str,
    date: datetime.date | None = None,
    side: Side | None = None,
    surgical: bool = False,
) -> list[ClinicalValue]:
    """Parse console input `text` as a correction; only "unknown" withdraws the value."""
    if name not in VARIABLES:
        raise ClinicalError("Unknown clinical variable.")
    variable = VARIABLES[name]
    if not identity.patient_id:
        raise ClinicalError("This study has no patient ID, so no value can be linked to it.")
    if not text.strip():
        raise ClinicalError(f"Enter a value for {variable.label}: {variable.hint}.")
    try:
        value = parse_clinical_value(name, text, "console")
    except ClinicalError as error:
        raise ClinicalError(f"The value for {variable.label} is invalid: {error}.") from None
    if value is None and text.strip().lower() != UNKNOWN:
        raise ClinicalError(
            f"“{text.strip()}” is not a value for {variable.label}. Leave the field empty, or type "
            f"“{UNKNOWN}” to withdraw the value on file."
        )
    is_tumor_specific = is_tumor_variable(name)
    return [
        ClinicalValue(
            identity.patient_id,
            identity.issuer,
            name,
            "" if value is None else value,
            variable.unit,
            date,
            side if is_tumor_specific else None,
            variable.scope == "surgical" or (surgical and is_tumor_specific),
            source="console",
            status="withdrawn" if value is None else "corrected",
            birth_date=identity.birth_date,
        )
    ]


def get_current_values(values: Iterable[ClinicalValue]) -> list[ClinicalValue]:
    """Return one patient's `values`, in recorded order, without superseded ones."""
    recorded = _remove_canceled_reports(list(values))
    versions: dict[object, dict[int, ClinicalValue]] = defaultdict(dict)
    for index, value in enumerate(recorded):
        # All values belong to one patient, so the issuer is excluded from the key.
        key = value._replace(issuer="", report=_split_report_id(value)[0]).version_key
        versions[key][index] = value
    effective_values = sorted(
        pair for group in versions.values() for pair in _resolve_versions(group).items()
    )
    values_by_name: dict[str, list[ClinicalValue]] = defaultdict(list)
    for _, value in effective_values:
        if value.source == "console":
            for name in ("her2", "her2_ihc", "her2_ish") if value.name == "her2" else (value.name,):
                values_by_name[name] = [
                    previous
                    for previous in values_by_name[name]
                    if not _is_superseded_by_entry(value, previous)
                ]
        if value.status != "withdrawn" and value.value != UNKNOWN:
            values_by_name[value.name].append(value)
    return _resolve_node_counts([value for group in values_by_name.values() for value in group])


def _remove_canceled_reports(values: list[ClinicalValue]) -> list[ClinicalValue]:
    def is_canceled(value: ClinicalValue, cancellation: ClinicalValue) -> bool:
        if not value.report.startswith(cancellation.report):
            return False
        value_time, cancellation_time = _get_comparable_times([value, cancellation])
        return value_time <= cancellation_time

    cancellations = [value for value in values if value.name == REPORT_CANCELLATION]
    return [value for value in values if not any(is_canceled(value, c) for c in cancellations)]


def _split_report_id(value: ClinicalValue) -> list[str]:
    """Return the report number, observation code, sub-ID and occurrence of an HL7 `value`."""
    return [*value.report.rsplit("/", 3), "", "", ""][:4]


def _get_comparable_times(values: Sequence[ClinicalValue]) -> list[str]:
    """Return sortable issue times, at the precision that all `values` have.

    They are in UTC if all have an offset; otherwise they are taken as in one time zone.
    """
    times = [value.issued.replace("-", "+").partition("+")[0] for value in values]
    precision = min(map(len, times))
    if precision > len("YYYYMMDD") and all(value.issued not in times for value in values):
        with suppress(ValueError, OverflowError):
            instants = [hl7.parse_datetime(value.issued) for value in values]
            times = [f"{instant.astimezone(datetime.UTC):%Y%m%d%H%M%S.%f}" for instant in instants]
    return [time[:precision] for time in times]


def _resolve_versions(versions: dict[int, ClinicalValue]) -> dict[int, ClinicalValue]:
    """Return the effective `versions` of a cell, or of a variable in an HL7 report, by index."""
    last_index = max(versions)
    if versions[last_index].source != "hl7":
        return {last_index: versions[last_index]}
    # Messages can arrive out of order, so the issue time decides, and then the status.
    times = dict(zip(versions, _get_comparable_times(list(versions.values())), strict=True))

    def get_sort_key(index: int) -> tuple[str, bool, bool]:
        status = versions[index].status
        return times[index], status in CORRECTION_STATUSES, status != "preliminary"

    effective: dict[int, ClinicalValue] = {}
    for index in sorted(versions, key=get_sort_key):
        value = versions[index]
        targets = _find_earlier_versions(value, effective)
        if value.status == "confirmed":
            effective |= {i: effective[i]._replace(status="final") for i in targets}
            continue
        if value.status not in CORRECTION_STATUSES:
            targets = [i for i in targets if effective[i].report == value.report]
            final_targets = [i for i in targets if effective[i].status != "preliminary"]
            if value.status == "preliminary" and final_targets:
                continue
            # Two final results both stay, so that they conflict if they differ.
            if value.value != UNKNOWN:
                targets = [i for i in targets if i not in final_targets]
        for target in targets:
            del effective[target]
        if value.status == "corrected-preliminary":
            value = value._replace(status="preliminary")
        if value.status != "withdrawn" and value.value != UNKNOWN:
            effective[index] = value
    return effective


def _find_earlier_versions(value: ClinicalValue, effective: dict[int, ClinicalValue]) -> list[int]:
    """Return the indices of the results in `effective` that describe the same tumor as `value`.

    A correction may change the side or the sub-ID, so each narrows the set only if it matches.
    """
    candidates = {
        index: other
        for index, other in effective.items()
        # The other observations of the same message are not earlier versions.
        if other.issued != value.issued or other.report == value.report
    }
    criteria: list[Callable[[ClinicalValue], bool]] = [
        lambda other: not (other.side and value.side) or other.side == value.side,
        lambda other: _split_report_id(other)[2] == _split_report_id(value)[2],
    ]
    for is_match in criteria:
        candidates = {i: other for i, other in candidates.items() if is_match(other)} or candidates
    return list(candidates)


def _resolve_node_counts(values: list[ClinicalValue]) -> list[ClinicalValue]:
    """Drop the node counts of biopsies, except those that closely follow surgery."""
    surgery_dates = {value.date for value in values if value.surgical and value.date} | {
        datetime.date.fromisoformat(str(value.value))
        for value in values
        if value.name == "surgery_date"
    }
    resolved = []
    for value in values:
        if value.surgical or value.name != "positive_nodes":
            resolved.append(value)
        elif value.date and any(
            0 <= (value.date - surgery_date).days <= NODE_SURGERY_DAYS
            for surgery_date in surgery_dates
        ):
            resolved.append(value._replace(surgical=True))
    return resolved


def _is_superseded_by_entry(entry: ClinicalValue, previous: ClinicalValue) -> bool:
    is_same_specimen = entry.surgical == previous.surgical or entry.name == "positive_nodes"
    if not is_same_specimen or (entry.side and previous.side and entry.side != previous.side):
        return False
    if entry.date is None or previous.date is None:
        return True
    max_days = 0 if VARIABLES[entry.name].scope == "patient" else CANCER_EPISODE_DAYS
    return abs((entry.date - previous.date).days) <= max_days
