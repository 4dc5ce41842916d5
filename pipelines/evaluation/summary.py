"""Statistics over the evaluated cases."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from models.validation.concordance import compute_wilson_interval
from pipelines.evaluation.case import SIZE_NAMES, CaseEvaluation, get_error_column
from pipelines.findings import FrozenRecord

PROPORTION_NAMES = ("index_detected", "tumor_detected")
OVERLAP_NAMES = ("dice", "index_dice", "surface_distance_mm", "hausdorff_95_mm")
ERROR_NAMES = tuple(map(get_error_column, SIZE_NAMES))


class Proportion(FrozenRecord):
    count: int
    total: int
    # The 95% Wilson interval.
    interval: tuple[float, float]


class Distribution(FrozenRecord):
    case_count: int
    mean: float
    median: float
    quartiles: tuple[float, float]
    mean_absolute: float


class OperatingPoint(FrozenRecord):
    """The result of counting every lesion of at least `confidence`."""

    confidence: float
    # The fraction of reference lesions that are detected; None if there are none.
    sensitivity: float | None
    false_positives_per_study: float


class EvaluationSummary(FrozenRecord):
    status_counts: dict[str, int]
    # By column of cases.csv, and "lesion_detected" over all reference lesions.
    proportions: dict[str, Proportion]
    distributions: dict[str, Distribution]
    # By descending confidence.
    operating_points: tuple[OperatingPoint, ...]


class _ScoredLesion(NamedTuple):
    confidence: float
    # Pairs of a case index and a reference lesion's index.
    detected: set[tuple[int, int]]


def summarize_cases(cases: Sequence[CaseEvaluation]) -> EvaluationSummary:
    def get_values(name: str) -> list[float]:
        return [case.metrics[name] for case in cases if name in case.metrics]

    counts = {name: (sum(get_values(name)), len(get_values(name))) for name in PROPORTION_NAMES}
    reference_count = int(sum(get_values("reference_lesion_count")))
    counts["lesion_detected"] = sum(get_values("detected_lesion_count")), reference_count
    return EvaluationSummary(
        status_counts=Counter(case.status for case in cases),
        proportions={
            name: Proportion(
                count=int(count),
                total=total,
                interval=compute_wilson_interval(count / total, total),
            )
            for name, (count, total) in counts.items()
            if total
        },
        distributions={
            name: _describe_values(values)
            for name in (*OVERLAP_NAMES, "false_positive_count", *ERROR_NAMES)
            if (values := get_values(name))
        },
        operating_points=_compute_operating_points(cases, reference_count),
    )


def format_headline(summary: EvaluationSummary) -> str:
    sentences = []
    if index := summary.proportions.get("index_detected"):
        sentences.append(f"The index lesion is right in {index.count} of {index.total}.")
    if dice := summary.distributions.get("dice"):
        sentences.append(f"Mean Dice {dice.mean:.2f}, median {dice.median:.2f}.")
    if false_positives := summary.distributions.get("false_positive_count"):
        sentences.append(f"False positives a study: {false_positives.mean:.2f}.")
    sentences = sentences or ["No study could be compared with a reference."]
    for status, label in (
        ("no-reference", "Without a reference"),
        ("not-assessed", "Not assessed"),
        ("failed", "Failed"),
    ):
        if count := summary.status_counts.get(status):
            sentences.append(f"{label}: {count}.")
    return " ".join(sentences)


def _describe_values(values: Sequence[float]) -> Distribution:
    lower, median, upper = np.percentile(values, (25, 50, 75)).tolist()
    return Distribution(
        case_count=len(values),
        mean=float(np.mean(values)),
        median=median,
        quartiles=(lower, upper),
        mean_absolute=float(np.abs(values).mean()),
    )


def _compute_operating_points(
    cases: Sequence[CaseEvaluation], reference_count: int
) -> tuple[OperatingPoint, ...]:
    """Return the free-response ROC curve of the cases that have a complete reference."""
    match_lists = [case.matches for case in cases if case.matches is not None]
    lesions = [
        _ScoredLesion(match.confidence, {(case_index, index) for index in match.detected})
        for case_index, matches in enumerate(match_lists)
        for match in matches
    ]
    lesions.sort(key=lambda lesion: -lesion.confidence)
    points, detected, false_positive_count = [], set[tuple[int, int]](), 0
    for confidence, group in groupby(lesions, lambda lesion: lesion.confidence):
        for lesion in group:
            detected |= lesion.detected
            false_positive_count += not lesion.detected
        points.append(
            OperatingPoint(
                confidence=confidence,
                sensitivity=len(detected) / reference_count if reference_count else None,
                false_positives_per_study=false_positive_count / len(match_lists),
            )
        )
    return tuple(points)
