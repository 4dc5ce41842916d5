"""Parsing of clinical values from HL7 v2 ORU messages."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import NamedTuple

from hl7.ack import AckError, ErrorCode, Severity

from models.clinical.dates import parse_date
from models.clinical.variables import VARIABLES, is_tumor_variable
from models.errors import ClinicalError
from node.clinical.specimens import is_surgical_specimen, parse_lateralities
from node.clinical.values import CORRECTION_STATUSES, REPORT_CANCELLATION, UNKNOWN, ClinicalValue
from node.config.settings import ClinicalSettings, ObservationCode
from node.hl7.codes import LATERALITY_CODE, LOINC_VARIABLES, TUMOR_SIZE_CODE
from node.hl7.identifiers import parse_patient_identifiers
from node.hl7.observations import is_corrected_report, parse_observation_value, parse_result_status
from node.hl7.parser import Hl7Error, Hl7Message, Hl7Segment
from pipelines.findings import Side

# Resolving the versions of one variable takes time quadratic in their number.
MAX_RESULTS_PER_VARIABLE = 100
_BUILTIN_CODES = {
    code: ObservationCode(code=code, variable=name) for code, name in LOINC_VARIABLES.items()
}
_TIMESTAMP_PATTERN = re.compile(r"(\d{4}(?:\d\d){0,5}(?:\.\d{1,4})?)([+-]\d{4})?")


class ParsedOru(NamedTuple):
    values: list[ClinicalValue]
    # One for each observation that has a known code and could not be read.
    warnings: list[AckError]


@dataclass
class _ObservationGroup:
    """An OBR with its patient, observations and specimens."""

    patient: Hl7Segment
    order: Hl7Segment
    # Keyed by the position among the message's OBX segments.
    observations: dict[int, Hl7Segment] = field(default_factory=dict)
    specimens: list[Hl7Segment] = field(default_factory=list)

    @cached_property
    def number(self) -> str:
        return self.order.get_string(3) or self.order.get_string(2)

    @cached_property
    def descriptions(self) -> list[str]:
        fields = [(self.order, 4), (self.order, 15)]
        fields += [(spm, number) for spm in self.specimens for number in (4, 7, 8, 9)]
        return [text for segment, number in fields for text in segment.get_components(number)]

    @cached_property
    def is_resection(self) -> bool | None:
        return is_surgical_specimen(" ".join(self.descriptions))

    @cached_property
    def collection_time(self) -> str:
        return next((spm.get_string(17) for spm in self.specimens), "") or self.order.get_string(7)

    @cached_property
    def sides(self) -> dict[str | None, set[Side]]:
        """The sides by observation sub-ID, and their union under None."""
        sides: dict[str | None, set[Side]] = {None: _parse_sides(self.descriptions)}
        for obx in self.observations.values():
            if obx.get_string(3) == LATERALITY_CODE:
                for key in (None, obx.get_string(4)):
                    sides.setdefault(key, set()).update(_parse_sides(obx.get_components(5)))
        return sides


def parse_oru(
    message: Hl7Message, settings: ClinicalSettings, default_issuer: str = ""
) -> ParsedOru:
    """Parse the observations with known codes. An unreadable one gives `UNKNOWN` and a warning."""
    parser = _ReportParser(message.header, settings)
    values = []
    for report in _group_segments(message.get_segments("PID", "OBR", "OBX", "SPM")):
        if results := list(parser.iter_results(report)):
            identifiers = parse_patient_identifiers(report.patient, 3, settings, default_issuer)
            birth_date = _parse_birth_date(report.patient)
            values += [
                result._replace(patient_id=patient_id, issuer=issuer, birth_date=birth_date)
                for patient_id, issuer in identifiers
                for result in results
            ]
    result_counts = Counter((value.patient_id, value.issuer, value.name) for value in values)
    if max(result_counts.values(), default=0) > MAX_RESULTS_PER_VARIABLE:
        raise Hl7Error(
            f"A patient has more than {MAX_RESULTS_PER_VARIABLE} results of one variable."
        )
    return ParsedOru(values, parser.warnings)


class _ReportParser:
    """Parse the reports of one message into values that name no patient yet."""

    def __init__(self, header: Hl7Segment, settings: ClinicalSettings) -> None:
        self.warnings: list[AckError] = []
        self._message_time = header.get_string(7)
        self._codes = _BUILTIN_CODES | {code.code: code for code in settings.codes}
        # Two tumors can share an order number and code; the occurrence count distinguishes them.
        self._occurrence_counts: Counter[tuple[str, ...]] = Counter()

    def iter_results(self, report: _ObservationGroup) -> Iterator[ClinicalValue]:
        issued = _get_issue_time(report.order.get_string(22), self._message_time)
        template = ClinicalValue("", "", REPORT_CANCELLATION, "", source="hl7", issued=issued)
        if report.order.get_string(25).upper() == "X" and report.number and not report.observations:
            yield template._replace(report=f"{report.number}/", status="withdrawn")
        for position, obx in report.observations.items():
            code = self._codes.get(obx.get_string(3)) or self._codes.get(obx.get_string(3, 4))
            if code is None or code.variable == "ignore":
                continue
            key = (report.patient.get_string(3), report.number, code.code, obx.get_string(4))
            self._occurrence_counts[key] += 1
            if result := self._parse_observation(report, position, code, template):
                sample_date = result.date if report.collection_time or obx.get_string(14) else None
                number = report.number or f"{sample_date} {result.side}"
                yield result._replace(
                    report="/".join((number, *key[2:], str(self._occurrence_counts[key])))
                )

    def _parse_observation(
        self,
        report: _ObservationGroup,
        position: int,
        code: ObservationCode,
        template: ClinicalValue,
    ) -> ClinicalValue | None:
        obx, name, variable = report.observations[position], code.variable, VARIABLES[code.variable]
        is_surgical = code.specimen == "surgical" or report.is_resection
        is_applicable = is_surgical or code.code != TUMOR_SIZE_CODE
        if is_surgical is None:
            is_surgical = variable.scope == "surgical"
        result = template._replace(
            name=name,
            value=UNKNOWN,
            unit=variable.unit,
            surgical=is_surgical and is_tumor_variable(name),
            status="corrected" if is_corrected_report(report.order) else "final",
        )
        # Each step keeps its result, so that an unreadable correction still finds its target.
        try:
            if (status := parse_result_status(obx, report.order)) is None:
                return None
            result = result._replace(status=status)
            if not is_applicable and status not in CORRECTION_STATUSES:
                return None
            result = result._replace(date=_parse_sample_date(obx, report, template.issued))
            if is_tumor_variable(name):
                result = result._replace(side=_get_observation_side(obx, report.sides))
            if is_applicable and status not in ("withdrawn", "confirmed"):
                value = parse_observation_value(name, obx)
                result = result._replace(value=UNKNOWN if value is None else value)
        except ClinicalError as error:
            text = f"OBX {position}, {variable.label}: {error}."
            self.warnings.append(
                AckError(ErrorCode.DATA_TYPE_ERROR, Severity.WARNING, f"OBX{position}.5", text)
            )
        return result


def _group_segments(segments: list[Hl7Segment]) -> list[_ObservationGroup]:
    patient, obx_count = Hl7Segment("PID"), 0
    reports: list[_ObservationGroup] = []
    for segment in segments:
        if segment.name == "PID":
            patient = segment
        elif segment.name == "OBR":
            reports.append(_ObservationGroup(patient, segment))
        else:
            if not reports or reports[-1].patient is not patient:
                reports.append(_ObservationGroup(patient, Hl7Segment("OBR")))
            if segment.name == "OBX":
                obx_count += 1
                reports[-1].observations[obx_count] = segment
            else:
                reports[-1].specimens.append(segment)
    return reports


def _get_issue_time(report_time: str, message_time: str) -> str:
    """Return `report_time`, else `message_time`, whose UTC offset is the message's default."""
    message_match = _TIMESTAMP_PATTERN.fullmatch(message_time)
    if not (match := _TIMESTAMP_PATTERN.fullmatch(report_time) or message_match):
        return ""
    return match[1] + (match[2] or (message_match and message_match[2]) or "")


def _parse_birth_date(pid: Hl7Segment) -> date | None:
    try:
        return parse_date(pid.get_string(7))
    except ClinicalError:
        return None


def _parse_sample_date(obx: Hl7Segment, report: _ObservationGroup, issued: str) -> date:
    # Without a date, a post-treatment result would be treated as pre-treatment.
    text = report.collection_time or obx.get_string(14) or report.order.get_string(14) or issued
    try:
        return parse_date(text)
    except ClinicalError:
        raise ClinicalError("the time of the sample is not a date of the form YYYYMMDD") from None


def _get_observation_side(obx: Hl7Segment, sides: dict[str | None, set[Side]]) -> Side | None:
    named_sides = (
        _parse_sides(obx.get_components(20)) or sides.get(obx.get_string(4)) or sides[None]
    )
    if len(named_sides) > 1:
        raise ClinicalError("the report names both breasts; give each result's side in OBX-20")
    return next(iter(named_sides), None)


def _parse_sides(components: list[str]) -> set[Side]:
    return {side for component in components for side in parse_lateralities(component)}
