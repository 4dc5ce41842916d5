"""Text formatting of a model card, for the terminal and the report."""

from models.bundle.acquisition import build_acquisition_warnings
from models.bundle.card import (
    ModelCard,
    ModelInput,
    SiteMetrics,
    SubgroupMetrics,
    ValidationMetrics,
)
from models.formatting import format_truncated_list

MAX_LISTED_INPUTS = 30


def format_metrics(validation: ValidationMetrics) -> str:
    """Format the metrics of `validation` other than the AUC or C-index."""
    rates = {
        "sensitivity": validation.sensitivity,
        "specificity": validation.specificity,
        "predicted": validation.mean_predicted,
        "observed": validation.observed,
        "withheld": validation.withheld,
    }
    parts = [f"{name} {rate:.0%}" for name, rate in rates.items() if rate is not None]
    if validation.calibration_slope is not None:
        parts.append(f"calibration slope {validation.calibration_slope:.2f}")
    return ", ".join((f"{validation.events} events", *parts))


def format_subgroup(metrics: SubgroupMetrics) -> str:
    low, high = metrics.base_rate_interval
    return (
        f"{metrics.name}: base rate {metrics.base_rate:.0%} ({low:.0%} to {high:.0%}); "
        f"{metrics.summary}{'' if metrics.has_shown_skill else '; no skill shown'}"
    )


def format_sites(metrics: SiteMetrics) -> str:
    rates, name = [site.base_rate for site in metrics.sites], metrics.sites[0].metric_name
    p_text = "p < 0.001" if metrics.p_value < 0.001 else f"p = {metrics.p_value:.3f}"
    estimates = [
        f"{value:.2f} ({low:.2f} to {high:.2f})"
        for value, (low, high) in (
            (metrics.within, metrics.within_interval),
            (metrics.pooled, metrics.pooled_interval),
        )
    ]
    finding = "is confounded with" if metrics.is_confounded else "was not shown to predict"
    text = (
        f"Site or scanner ({', '.join(metrics.columns)}) {finding} the outcome: event rates are "
        f"{min(rates):.0%} to {max(rates):.0%} in {len(rates)} groups, {p_text}. The {name} is "
        f"{estimates[0]} within sites and {estimates[1]} pooled."
    )
    return text + (" The pooled figure is no evidence of a biomarker." * metrics.is_confounded)


def build_card_fields(card: ModelCard) -> list[tuple[str, str]]:
    """Return (heading, text) pairs for `card`. A heading may repeat."""
    timing_text = card.timing + (", with no neoadjuvant treatment" if card.needs_untreated else "")
    if card.days_since_start:
        timing_text += ", from day {:g} to {:g}".format(*card.days_since_start)
    elif card.timing == "on-treatment":
        timing_text += ", on any day, as its table had no days_since_start"
    for column, levels in card.acquisition.items():
        timing_text += f"; {column} {' or '.join(levels)}"
    fields = [
        ("Model", f"{card.name}, version {card.version}, recipe {card.recipe}"),
        ("Predicts", f"{card.endpoint}. {card.definition}"),
        ("Applies to", f"{', '.join(card.pipelines) or 'tables only'}; {timing_text}"),
        ("Inputs", _format_inputs(card.inputs)),
        ("Positive from", f"a probability of {card.threshold:.2f}"),
    ]
    if card.recipe == "prognosis":
        fields[-1] = ("Positive from", "two votes of two")
    if card.scanners:
        fields.append(("Harmonised for", f"{'; '.join(card.scanners)}. Others are withheld."))
    if card.feature_set:
        fields.append(("Feature set", f"{card.feature_set.name}, {card.feature_set.fingerprint}"))
    for validation in (card.validation, *card.other_validations):
        fields.append(("Validation", f"{validation.summary}; {format_metrics(validation)}"))
        if sites := validation.by_site:
            fields.append(("Warning" if sites.is_confounded else "Sites", format_sites(sites)))
        fields += [("Subtype", format_subgroup(metrics)) for metrics in validation.subtypes]
    fields += [("Warning", warning) for warning in build_acquisition_warnings(card).values()]
    if card.synthetic:
        fields.append(("Warning", "Trained on generated studies. It never scores a real patient."))
    if card.holds_training_rows:
        fields.append(("Warning", "It holds input values of training patients. Share it as data."))
    fields += [("Source", source) for source in card.sources]
    return fields + [("Note", note) for note in card.notes]


def format_card(card: ModelCard) -> str:
    return "\n".join(f"{heading:<14} {text}" for heading, text in build_card_fields(card))


def _format_inputs(inputs: tuple[ModelInput, ...]) -> str:
    def format_input(model_input: ModelInput) -> str:
        details_by_kind = {
            "number": model_input.unit,
            "binary": "0 or 1",
            "category": " or ".join(model_input.levels),
        }
        details = ", ".join(
            filter(
                None, (details_by_kind[model_input.kind], "may be imputed" * model_input.may_impute)
            )
        )
        return f"{model_input.name} ({details})" if details else model_input.name

    return format_truncated_list(list(map(format_input, inputs)), MAX_LISTED_INPUTS) or "none"
