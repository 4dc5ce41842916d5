"""Assignment of a study's priority and its reasons."""

from collections.abc import Iterator, Sequence

from node.config.settings import TriageRule, TriageSettings
from node.scoring.context import StudyContext
from node.scoring.growth import LesionGrowth
from node.scoring.matching import get_imaged_sides
from node.scoring.response import ResponseAssessment
from node.scoring.tracking import compute_sizes, is_new_disease, is_target_lesion
from node.text import (
    NO_LESION_MESSAGE,
    format_lesion_name,
    format_lesion_sites,
    format_low_confidence_warning,
    format_prediction_title,
    format_probability,
    format_sentence,
    format_site,
    get_lesion_measurements,
)
from pipelines.findings import MARKED_BPE_NOTE, Findings, Lesion, LesionPrediction, Priority
from pipelines.measurements.quantities import QUANTITIES


def assign_priority(
    context: StudyContext, predictions: Sequence[LesionPrediction], settings: TriageSettings
) -> tuple[Priority, str]:
    findings = context.findings
    reasons = list(_iter_builtin_reasons(context, settings))
    reasons = reasons or list(_iter_fallback_reasons(context, settings))
    for rule in settings.rules:
        reasons += _evaluate_rule(rule, findings, predictions)[:1]
    if reasons:
        return "high", " ".join(dict.fromkeys(reasons))
    return "routine", " ".join(
        [_format_routine_reason(findings, context.response), *_iter_coverage_warnings(findings)]
    )


def _iter_builtin_reasons(context: StudyContext, settings: TriageSettings) -> Iterator[str]:
    findings, response = context.findings, context.response
    compared_numbers = {
        lesion.number for track in context.tracks for lesion in track.current_lesions
    }
    uncompared_lesions = [
        item for item in findings.lesions if item.suspicious and item.number not in compared_numbers
    ]
    new_lesions = [track.current_lesions[0] for track in context.tracks if is_new_disease(track)]
    if settings.no_baseline and uncompared_lesions:
        yield (
            f"Suspicious {_describe_lesions(findings, uncompared_lesions)}, with no baseline to "
            "compare."
        )
    if settings.new_lesion and new_lesions:
        yield f"New suspicious {_describe_lesions(findings, new_lesions)}."
    displaced_lesions = [
        lesion
        for track in filter(is_target_lesion, context.tracks)
        for lesion in track.possibly_new_lesions
        if not lesion.low_confidence
    ]
    if settings.new_lesion and displaced_lesions:
        yield (
            f"Possibly new {_describe_lesions(findings, displaced_lesions)}, apart from the "
            "baseline's tumour."
        )
    if settings.progression and response.category == "progression":
        yield response.conclusion
    elif settings.progression:
        for growth in response.growing_lesions:
            yield _format_growth(findings, growth)


def _iter_fallback_reasons(context: StudyContext, settings: TriageSettings) -> Iterator[str]:
    """Yield the reasons that are reported only if `_iter_builtin_reasons` yields none."""
    findings = context.findings
    for growth in context.slow_growths if settings.progression else ():
        yield _format_growth(findings, growth)
    for track in context.unresolved_tumors if settings.no_baseline else ():
        baseline_mm = compute_sizes(track.baseline_lesions)["diameter_mm"]
        site = format_site(findings, track.baseline_lesions[0].side)
        if track.current_lesions:
            outcome = f"now measures {compute_sizes(track.current_lesions)['diameter_mm']:.0f} mm"
        else:
            outcome = "was not found again and may have been missed"
        yield (
            f"A suspicious lesion of {baseline_mm:.0f} mm in the {site} {outcome}, with no "
            "treatment start on file and no certain response."
        )


def _format_growth(findings: Findings, growth: LesionGrowth) -> str:
    name = format_lesion_name(findings, growth.lesion)
    if growth.measurement == "volume_ml":
        return f"{name}, has grown from {growth.nadir:.1f} to {growth.current:.1f} ml."
    return f"{name}, has grown from {growth.nadir:.0f} to {growth.current:.0f} mm."


def _evaluate_rule(
    rule: TriageRule, findings: Findings, predictions: Sequence[LesionPrediction]
) -> list[str]:
    matches = [
        f"{format_prediction_title(prediction)} {format_probability(prediction.probability)} "
        f"by {prediction.model}"
        for prediction in predictions
        if prediction.model == rule.model
        and prediction.probability is not None
        and rule.is_satisfied_by(prediction.probability)
    ]
    for lesion in findings.lesions:
        value = get_lesion_measurements(lesion).get(rule.measurement)
        if lesion.suspicious and value is not None and rule.is_satisfied_by(value):
            matches.append(
                f"{_format_measurement(rule, value)} in the {format_site(findings, lesion.side)}"
            )
    if (value := findings.measurements.get(rule.measurement)) is not None and rule.is_satisfied_by(
        value
    ):
        matches.append(_format_measurement(rule, value))
    prefix = rule.reason.strip().rstrip(".")
    return [
        format_sentence(f"{prefix} ({match_text})" if prefix else match_text)
        for match_text in matches
    ]


def _format_measurement(rule: TriageRule, value: float) -> str:
    quantity = QUANTITIES[rule.measurement]
    return f"{quantity.label} {quantity.format_value(value)}"


def _format_routine_reason(findings: Findings, response: ResponseAssessment) -> str:
    if response.category == "complete-response":
        return "No residual enhancement detected; this does not exclude cancer."
    if response.category:
        return response.conclusion
    if response.status == "unevaluable":
        return response.conclusion + (
            "" if findings.confident_lesions else " This does not exclude cancer."
        )
    if not findings.lesions:
        return NO_LESION_MESSAGE
    if suspicious_lesions := [lesion for lesion in findings.lesions if lesion.suspicious]:
        return (
            f"Suspicious {_describe_lesions(findings, suspicious_lesions)}; no rule for high "
            "priority holds."
        )
    return "No suspicious lesion detected; this does not exclude cancer."


def _iter_coverage_warnings(findings: Findings) -> Iterator[str]:
    if findings.low_confidence_lesions:
        yield format_low_confidence_warning(findings)
    if any(search.is_masked for search in findings.searches):
        yield MARKED_BPE_NOTE
    if len(imaged_sides := get_imaged_sides(findings)) == 1:
        yield f"Only the {imaged_sides.pop()} breast was analysed."


def _describe_lesions(findings: Findings, lesions: Sequence[Lesion]) -> str:
    location = format_lesion_sites(findings.model_copy(update={"lesions": tuple(lesions)}))
    location = location if location.startswith("both") else f"the {location}"
    max_diameter_mm = max(lesion.diameter_mm for lesion in lesions)
    if len(lesions) == 1:
        return f"lesion of {max_diameter_mm:.0f} mm in {location}"
    return f"lesions in {location} ({len(lesions)}, up to {max_diameter_mm:.0f} mm)"
