"""Report text shared by the SR, summary image, HL7, console and CLI."""

import math
from typing import NamedTuple

from models.clinical import variables
from pipelines.catalog import get_organ
from pipelines.findings import (
    BaselineComparison,
    Findings,
    Lesion,
    LesionChange,
    LesionPrediction,
    MeasurementChange,
    PredictionContribution,
    Priority,
    Side,
)
from pipelines.formatting import format_image_range
from pipelines.measurements.quantities import QUANTITIES

PRIORITY_LABELS: dict[Priority | None, str] = {
    "high": "High priority",
    "routine": "Routine",
    "not-assessed": "Not assessed",
    None: "Not triaged",
}
NO_LESION_MESSAGE = "No lesion detected; this does not exclude cancer."
LESION_TYPE_LABELS = {"mass": "mass", "non-mass": "non-mass enhancement", "focus": "focus"}
MAX_REPORTED_CONTRIBUTIONS = 3
BINARY_VALUE_LABELS = {
    **dict.fromkeys(("er", "pr", "hr", "her2", "her2_ish"), ("negative", "positive")),
    **dict.fromkeys(("diabetes", "occult_blood", "neoadjuvant"), ("no", "yes")),
    "menopause": ("pre", "post"),
}


class ReportRow(NamedTuple):
    label: str
    text: str


def capitalize_first_word(text: str) -> str:
    """Capitalize `text`, unless its first word is a name such as pCR or breast-pcr."""
    first_word = text.partition(" ")[0].rstrip(",.:;")
    is_plain_word = first_word.removeprefix("non-").isalpha() and first_word.islower()
    return text[0].upper() + text[1:] if is_plain_word else text


def format_sentence(text: str) -> str:
    text = text.strip()
    return capitalize_first_word(text) + ("" if text.endswith((".", "!", "?")) else ".")


def format_site(findings: Findings, side: Side | None) -> str:
    if get_organ(findings.pipeline) == "rectum":
        return "rectum"
    return f"{side} breast" if side else "breast, side unknown"


def format_lesion_sites(findings: Findings) -> str:
    """Return the anatomic sites of the confident lesions, or "" if there are none."""
    site_names = {format_site(findings, lesion.side) for lesion in findings.confident_lesions}
    if site_names >= {"left breast", "right breast"}:
        return "both breasts"
    return " and ".join(sorted(site_names, reverse=True))


def _format_low_confidence_count(findings: Findings) -> str:
    count = len(findings.low_confidence_lesions)
    return f"{count} low-confidence finding{'' if count == 1 else 's'}"


def format_low_confidence_warning(findings: Findings) -> str:
    """Return a sentence on the low-confidence findings, of which there must be one."""
    max_diameter_mm = max(lesion.diameter_mm for lesion in findings.low_confidence_lesions)
    return f"Review {_format_low_confidence_count(findings)} of up to {max_diameter_mm:.0f} mm."


def format_headline(findings: Findings) -> str:
    """Summarize `findings` in one line for lists."""
    if findings.priority == "not-assessed":
        return PRIORITY_LABELS["not-assessed"]
    count = findings.rejected_count
    suffix = f"; a reader rejected {count} finding{'' if count == 1 else 's'}" if count else ""
    if not findings.lesions:
        return f"No lesion {'remains' if count else 'detected'}{suffix}"
    if not (lesions := findings.confident_lesions):
        return f"{_format_low_confidence_count(findings)} to review{suffix}"
    sites, index_lesion = format_lesion_sites(findings), findings.index_lesion or lesions[0]
    count_text = "1 lesion," if len(lesions) == 1 else f"{len(lesions)} lesions, index lesion"
    side_text = f" ({index_lesion.side})" if sites == "both breasts" else ""
    return (
        f"{sites.capitalize()}: {count_text} {index_lesion.diameter_mm:.0f} mm{side_text}{suffix}"
    )


def format_conclusion(findings: Findings) -> str:
    """Return the priority reason; a negative result always includes its disclaimer."""
    reason = format_sentence(findings.reason) if findings.reason else ""
    is_negative = not findings.lesions and findings.priority != "not-assessed"
    if is_negative and "does not exclude" not in reason:
        return f"{reason} {NO_LESION_MESSAGE}".strip()
    return reason or format_sentence(format_headline(findings))


def format_lesion_name(findings: Findings, lesion: Lesion) -> str:
    noun = "Low-confidence finding" if lesion.low_confidence else "Lesion"
    return f"{noun} {lesion.number}, {format_site(findings, lesion.side)}"


def format_lesion_size(lesion: Lesion) -> str:
    return f"{lesion.diameter_mm:.0f} mm, {QUANTITIES['volume_ml'].format_value(lesion.volume_ml)}"


def format_lesion_location(lesion: Lesion) -> str:
    """Return the clock position, quadrants and depth that are known, or ""."""
    quadrants = lesion.quadrants or ((lesion.quadrant,) if lesion.quadrant else ())
    if lesion.quadrant == "central":
        quadrant_text = "central"
    elif len(quadrants) > 2:
        quadrant_text = f"{', '.join(quadrants[:-1])} and {quadrants[-1]} quadrants"
    else:
        quadrant_text = " and ".join(quadrants) + ("", " quadrant", " quadrants")[len(quadrants)]
    if lesion.quadrant == "central" and len(lesion.quadrants) > 1:
        quadrant_text += f", in {len(lesion.quadrants)} quadrants"
    parts = (
        f"{lesion.clock_position} o'clock" if lesion.clock_position else "",
        quadrant_text,
        f"{lesion.depth} third" if lesion.depth else "",
    )
    return ", ".join(filter(None, parts))


def format_lesion_description(findings: Findings, lesion: Lesion) -> str:
    parts = (
        "index lesion" if lesion.is_index else "",
        LESION_TYPE_LABELS[lesion.lesion_type] if lesion.lesion_type else "",
        format_lesion_location(lesion),
        "outlined by a reader" if lesion.source == "seg" else "outlined automatically",
        "" if lesion.confidence is None else f"confidence {lesion.confidence:.2f}",
        "" if lesion.suspicious else "not rated suspicious",
    )
    first_slice, slice_count = lesion.outline.offset[0], lesion.outline.shape[0]
    image_range = format_image_range(
        findings.references[lesion.outline.reference], range(first_slice, first_slice + slice_count)
    )
    return f"{capitalize_first_word(', '.join(filter(None, parts)))}; {image_range}"


def get_lesion_measurements(lesion: Lesion) -> dict[str, float]:
    """Return all measurements of `lesion` in `QUANTITIES` order."""
    sizes = {"volume_ml": lesion.volume_ml, "diameter_mm": lesion.diameter_mm}
    values = lesion.measurements | sizes
    return {name: values[name] for name in QUANTITIES if name in values}


def format_measurement_rows(values: dict[str, float]) -> list[ReportRow]:
    return [
        ReportRow(QUANTITIES[name].label, QUANTITIES[name].format_value(values[name]))
        for name in values
    ]


def format_withheld_lines(lesion: Lesion) -> list[str]:
    """List the withheld measurements of `lesion`, one line per reason."""
    labels: dict[str, list[str]] = {}
    for name, reason in lesion.withheld.items():
        labels.setdefault(reason, []).append(format_input_label(name))
    return [
        f"{capitalize_first_word(', '.join(names))}: withheld. {format_sentence(reason)}"
        for reason, names in labels.items()
    ]


def format_comparison_title(comparison: BaselineComparison) -> str:
    date_suffix = f" of {comparison.baseline_date}" if comparison.baseline_date else ""
    return f"Change since the baseline{date_suffix}"


def format_change_title(findings: Findings, change: LesionChange) -> str:
    site = format_site(findings, change.side)
    if change.status == "vanished":
        return f"Baseline lesion, {site}: no residual enhancement detected"
    if change.status == "new":
        return f"Lesion {change.number}, {site}: new"
    fragment_suffix = "" if change.changes else ": a fragment, counted with its main part"
    return f"Lesion {change.number}, {site}{fragment_suffix}"


def format_change_rows(change: LesionChange) -> list[ReportRow]:
    return [
        ReportRow(QUANTITIES[name].label, _format_change(name, size_change))
        for name, size_change in change.changes.items()
    ]


def _format_change(name: str, change: MeasurementChange) -> str:
    quantity = QUANTITIES[name]
    percent = "" if change.percent is None else f" ({round(change.percent):+d}%)"
    return (
        f"{change.baseline:.{quantity.decimals}f} to "
        f"{quantity.format_value(change.current)}{percent}"
    )


def format_prediction_title(prediction: LesionPrediction) -> str:
    return capitalize_first_word(prediction.endpoint) or prediction.model


def format_prediction_heading(findings: Findings, prediction: LesionPrediction) -> str:
    """Return the title, with the model or lesion added if the endpoint is not unique."""
    same_endpoint = [
        other for other in findings.predictions if other.endpoint == prediction.endpoint
    ]
    qualifiers = []
    if prediction.endpoint and len({candidate.model for candidate in same_endpoint}) > 1:
        qualifiers.append(prediction.model)
    if (
        prediction.lesion
        and sum(candidate.model == prediction.model for candidate in same_endpoint) > 1
    ):
        qualifiers.append(f"lesion {prediction.lesion}")
    return format_prediction_title(prediction) + (
        f" ({', '.join(qualifiers)})" if qualifiers else ""
    )


def format_prediction_line(findings: Findings, prediction: LesionPrediction) -> str:
    return (
        f"{format_prediction_heading(findings, prediction)}: "
        f"{format_prediction_outcome(prediction)}"
    )


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage, never as exactly 0% or 100%."""
    percentage = round(100 * probability)
    return "under 1%" if percentage < 1 else "over 99%" if percentage > 99 else f"{percentage}%"


def format_prediction_outcome(prediction: LesionPrediction) -> str:
    """Return the leading figure: the base rate where the model has shown no skill."""
    if prediction.probability is None:
        return "withheld"
    if (subtype := prediction.subtype) and not subtype.has_shown_skill:
        return f"base rate {format_probability(subtype.base_rate)}"
    return format_probability(prediction.probability)


def format_prediction_caveats(prediction: LesionPrediction) -> list[str]:
    """Return the sentences without which the outcome would mislead."""
    if prediction.probability is None:
        return []
    subtype, sentences = prediction.subtype, []
    interval = "95% interval " + " to ".join(map(format_probability, prediction.interval or ()))
    if subtype and not subtype.has_shown_skill:
        estimate = format_probability(prediction.probability)
        sentences.append(
            f"The model has shown no skill in {subtype.name} disease, so this is that subtype's "
            f"rate ({subtype.event_count} of {subtype.patient_count} patients). Its own estimate "
            f"is {estimate}{f' ({interval})' if prediction.interval else ''}."
        )
    else:
        sentences += [f"{interval}."] if prediction.interval else []
        if subtype:
            sentences.append(
                f"Base rate in {subtype.name} disease: {format_probability(subtype.base_rate)} "
                f"({subtype.event_count} of {subtype.patient_count} patients)."
            )
        elif prediction.base_rate is not None:
            base_rate = format_probability(prediction.base_rate)
            sentences.append(f"Base rate in all validation patients: {base_rate}.")
    if prediction.sole_inputs:
        *labels, last_label = map(format_input_label, prediction.sole_inputs)
        inputs = f"{', '.join(labels)} and {last_label}" if labels else last_label
        sentences.append(f"The model rests on {inputs} alone.")
    return sentences


def format_prediction_details(prediction: LesionPrediction) -> list[str]:
    """Give the withheld reason and the model, or the caveats, performance and main inputs."""
    model = f"Model {prediction.model}"
    model += f", version {prediction.version}" if prediction.version else ""
    model += f", on lesion {prediction.lesion}" if prediction.lesion else ""
    if prediction.probability is None:
        return [
            format_sentence(prediction.withheld or "no reason was given"),
            format_sentence(model),
        ]
    # The overall figure owes much to the differences between subtypes, so it is not the patient's.
    if subtype := prediction.subtype:
        model += f", in {subtype.name} disease: {subtype.performance}"
    elif prediction.performance:
        model += f": {prediction.performance}"
    details = [*format_prediction_caveats(prediction), format_sentence(model)]
    nonzero_contributions = (item for item in prediction.contributions if item.effect)
    top_contributions = sorted(nonzero_contributions, key=lambda item: -abs(item.effect))[
        :MAX_REPORTED_CONTRIBUTIONS
    ]
    if top_contributions:
        details.append(f"Main inputs: {'; '.join(map(_format_contribution, top_contributions))}.")
    if prediction.imputed:
        details.append(
            f"Missing and imputed: {', '.join(map(format_input_label, prediction.imputed))}."
        )
    return details


def format_input_label(name: str) -> str:
    """Return the display label of input `name`; radiomic feature names are unchanged."""
    base_name = name.removeprefix("baseline_").removesuffix("_change_pct")
    if base_name not in QUANTITIES:
        return variables.get_variable_label(name)
    label = QUANTITIES[base_name].label
    label = label[0].lower() + label[1:]
    if name.endswith("_change_pct"):
        return f"change in {label}"
    return label if name == base_name else f"baseline {label}"


def format_input_value(name: str, value: float | str) -> str:
    """Format `value` of the model input or clinical variable `name` with its unit."""
    if isinstance(value, str):
        return value
    if name in BINARY_VALUE_LABELS and value in (0, 1):
        return BINARY_VALUE_LABELS[name][int(value)]
    if name.endswith("_change_pct"):
        return f"{round(value):+d}%"
    if quantity := QUANTITIES.get(name.removeprefix("baseline_")):
        return quantity.format_value(value)
    if name in variables.VARIABLES:
        number = math.floor(value) if name == "age" else round(value, 2)
        return f"{number:g} {variables.VARIABLES[name].unit}".strip()
    return f"{value:.3g}"


def _format_contribution(contribution: PredictionContribution) -> str:
    name, value = contribution.input, contribution.value
    formatted_value = "imputed" if value is None else format_input_value(name, value)
    return (
        f"{format_input_label(name)} {formatted_value} "
        f"({'raises' if contribution.effect > 0 else 'lowers'})"
    )


def format_response_scope(findings: Findings) -> str:
    """Format what the size category of `findings` covers."""
    is_breast = get_organ(findings.pipeline) == "breast"
    return "breast lesions only" if is_breast else "the outlined tumour only"
