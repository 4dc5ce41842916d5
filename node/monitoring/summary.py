"""Aggregation of the stored results. The output names no patient and no study."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import date

from models.registry import ModelRegistry
from node.monitoring.causes import classify_not_assessed_reason, classify_withheld_reason
from node.monitoring.drift import DriftCalculator, InputDrift
from node.store.database import Store
from node.store.statistics import StudyStatistics, iter_study_statistics
from pipelines.findings import RESEARCH_NOTICE, Scanner
from pipelines.formatting import replace_control_characters

UNKNOWN_SCANNER = "Unknown scanner"
OTHER_SCANNERS = "Other scanners"
UNSTATED_REASON = "not-stated"
# Scanner names come from the senders' headers, and become Prometheus labels.
MAX_SCANNER_COUNT = 30
MAX_SCANNER_NAME_LENGTH = 80


@dataclass(frozen=True)
class GroupSummary:
    """The counts of a group of studies. The field names are the keys of `monitor --json`."""

    study_count: int
    priorities: dict[str, int]
    not_assessed_reasons: dict[str, int]
    median_turnaround_seconds: float | None
    p90_turnaround_seconds: float | None
    lesion_count: int
    # Of the assessed studies.
    lesions_per_study: float | None
    accepted_count: int
    overruled_count: int
    rejection_reasons: dict[str, int]
    # By model. Includes the withheld predictions.
    predictions: dict[str, int]
    # By model and then by reason.
    withheld_predictions: dict[str, dict[str, int]]
    drift: list[InputDrift]

    @property
    def withheld_reasons(self) -> dict[str, int]:
        """The withheld predictions of all models, by reason."""
        counts = sum(map(Counter, self.withheld_predictions.values()), Counter[str]())
        return dict(counts.most_common())


@dataclass(frozen=True)
class MonitoringReport:
    since: date | None
    total: GroupSummary
    # Latest month first.
    months: dict[str, GroupSummary]
    scanners: dict[str, GroupSummary]
    months_by_scanner: dict[str, dict[str, GroupSummary]]

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"notice": RESEARCH_NOTICE}, indent=2, default=str)


def build_monitoring_report(store: Store, since: date | None = None) -> MonitoringReport:
    studies = list(iter_study_statistics(store, since))
    calculator = DriftCalculator(ModelRegistry(store.models_directory))
    studies_by_scanner = group_by_scanner(studies)

    def summarize_months(group: Sequence[StudyStatistics]) -> dict[str, GroupSummary]:
        months = _group_studies(group, lambda study: study.month)
        return {key: summarize_group(months[key], calculator) for key in sorted(months)[::-1]}

    return MonitoringReport(
        since,
        summarize_group(studies, calculator),
        summarize_months(studies),
        {name: summarize_group(group, calculator) for name, group in studies_by_scanner.items()},
        {name: summarize_months(group) for name, group in studies_by_scanner.items()},
    )


def group_by_scanner(studies: Sequence[StudyStatistics]) -> dict[str, list[StudyStatistics]]:
    """Group `studies` by scanner name; merge all but the `MAX_SCANNER_COUNT` commonest."""
    names = {
        scanner_json: _format_scanner_name(Scanner.model_validate_json(scanner_json))
        for scanner_json in dict.fromkeys(study.scanner_json for study in studies)
    }
    listed_names = {
        name
        for name, _ in Counter(names[item.scanner_json] for item in studies).most_common(
            MAX_SCANNER_COUNT
        )
    }
    names = {key: name if name in listed_names else OTHER_SCANNERS for key, name in names.items()}
    return dict(sorted(_group_studies(studies, lambda study: names[study.scanner_json]).items()))


def summarize_group(
    studies: Sequence[StudyStatistics], calculator: DriftCalculator, drift_window: int = 0
) -> GroupSummary:
    """Summarize `studies`. A `drift_window` above 0 limits drift to that many latest inputs."""
    priorities = Counter(study.priority for study in studies)
    assessed_count = len(studies) - priorities["not-assessed"]
    lesion_count = sum(study.lesion_count for study in studies)
    turnarounds = sorted(
        study.turnaround_seconds for study in studies if study.turnaround_seconds is not None
    )
    predictions = [prediction for study in studies for prediction in study.predictions]
    withheld_counts: dict[str, Counter[str]] = defaultdict(Counter)
    inputs_by_model = defaultdict(list)
    for model, version, withheld, inputs in predictions:
        if withheld is not None:
            withheld_counts[model][classify_withheld_reason(withheld)] += 1
        if inputs:
            inputs_by_model[model, version].append(inputs)
    not_assessed_counts = Counter(
        classify_not_assessed_reason(study.reason)
        for study in studies
        if study.priority == "not-assessed"
    )
    rejection_counts = Counter(
        reason or UNSTATED_REASON for study in studies for reason in study.rejection_reasons
    )
    return GroupSummary(
        study_count=len(studies),
        priorities={name: priorities[name] for name in ("high", "routine", "not-assessed")},
        not_assessed_reasons=dict(not_assessed_counts.most_common()),
        median_turnaround_seconds=_get_quantile(turnarounds, 0.5),
        p90_turnaround_seconds=_get_quantile(turnarounds, 0.9),
        lesion_count=lesion_count,
        lesions_per_study=lesion_count / assessed_count if assessed_count else None,
        # Accepting the corrected result does not make the node's own result right.
        accepted_count=sum(study.is_accepted and not study.is_overruled for study in studies),
        overruled_count=sum(study.is_overruled for study in studies),
        rejection_reasons=dict(rejection_counts.most_common()),
        predictions=dict(sorted(Counter(item.model for item in predictions).items())),
        withheld_predictions={
            model: dict(counts.most_common()) for model, counts in sorted(withheld_counts.items())
        },
        drift=[
            drift
            for (model, version), rows in sorted(inputs_by_model.items())
            for drift in calculator.iter_input_drift(model, version, rows[-drift_window:])
        ],
    )


def _group_studies(
    studies: Sequence[StudyStatistics], get_key: Callable[[StudyStatistics], str]
) -> dict[str, list[StudyStatistics]]:
    groups = defaultdict(list)
    for study in studies:
        groups[get_key(study)].append(study)
    return groups


def _format_scanner_name(scanner: Scanner) -> str:
    field_strength = f"{round(scanner.field_strength_t, 1):g} T" if scanner.field_strength_t else ""
    name = replace_control_characters(
        f"{scanner.manufacturer} {scanner.scanner_model} {field_strength}"
    )
    return " ".join(name.split())[:MAX_SCANNER_NAME_LENGTH] or UNKNOWN_SCANNER


def _get_quantile(sorted_values: Sequence[float], quantile: float) -> float | None:
    """Return the nearest-rank `quantile`, or None if `sorted_values` is empty."""
    rank = math.ceil(quantile * len(sorted_values))
    return round(sorted_values[rank - 1], 1) if sorted_values else None
