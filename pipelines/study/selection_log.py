"""The record of why each series was used or excluded."""

from dataclasses import dataclass, field

from pipelines.dicom.series import DicomSeries
from pipelines.findings import Role
from pipelines.study.classification import Subseries


@dataclass
class SeriesSelectionLog:
    """The role and reason of each series, and notes and errors for the report and routing."""

    assignments: dict[DicomSeries, tuple[Role, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors_by_role: dict[str, list[str]] = field(default_factory=dict)
    _selected_series: set[DicomSeries] = field(default_factory=set)

    def record_selection(self, series: DicomSeries, role: Role, reason: str) -> None:
        if series not in self._selected_series:
            self._selected_series.add(series)
            self.assignments[series] = role, reason

    def record_exclusion(
        self, subseries: Subseries, exclusion_reason: str, role: Role | None = None
    ) -> None:
        if subseries.series not in self._selected_series:
            exclusion_reason = exclusion_reason[0].lower() + exclusion_reason[1:].removesuffix(".")
            reason = f"{subseries.classification.reason}; not used: {exclusion_reason}"
            self.assignments[subseries.series] = role or subseries.classification.role, reason

    def record_error(self, role: Role, message: str) -> None:
        if message not in self.errors_by_role.setdefault(role, []):
            self.errors_by_role[role].append(message)
