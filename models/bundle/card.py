"""The model card: endpoint, inputs, applicability and validation metrics."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from models.errors import ModelError

# Applies to the entire bundle. A release reads every format version up to its own.
BUNDLE_FORMAT_VERSION = 2
NAME_PATTERN = r"^[a-z0-9][a-z0-9._-]{0,63}$"
Z_95 = 1.959963984540054
# With fewer events or non-events, the confidence interval of a subgroup's AUC is unreliable.
MIN_SKILL_CLASS_SIZE = 10

Timing = Literal["pre-treatment", "on-treatment", "pre-surgery", "post-surgery"]
Interval = tuple[float, float]


class BundleSchema(BaseModel):
    """Base class of the immutable data that a bundle serializes."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class ModelInput(BundleSchema):
    name: str
    source: Literal["clinical", "measurement", "feature"] = "clinical"
    kind: Literal["number", "binary", "category"] = "number"
    unit: str = ""
    may_impute: bool = False
    # The allowed values if `kind` is "category".
    levels: tuple[str, ...] = ()
    # A value outside this range is implausible.
    plausible: Interval | None = None
    # The table column name, if it differs from `name`.
    column: str | None = None


class FeatureSetRef(BundleSchema):
    name: str
    fingerprint: str
    # The PyRadiomics parameters of a custom feature set.
    definition: dict[str, Any] | None = None


class TargetSpec(BundleSchema):
    """The table columns that define the outcome."""

    # A column name, or an endpoint derived from pathology columns.
    column: str
    # The values that denote the event, if other than 1 or yes.
    positive: tuple[str, ...] = ()
    trg_scale: str | None = None
    # Survival only: the follow-up time column, its unit, and the prediction horizon.
    time: str | None = None
    time_unit: Literal["days", "months", "years"] | None = None
    horizon_years: float | None = None


class SubgroupMetrics(BundleSchema):
    """The event rate and the discrimination among the held-out patients of one subgroup."""

    name: str
    patients: int
    events: int
    base_rate: float
    base_rate_interval: Interval
    metric_name: Literal["AUC", "C-index"] = "AUC"
    # None if the subgroup has too few patients with either outcome.
    concordance: float | None = None
    concordance_interval: Interval | None = None
    # The method of the enclosing validation. Set by `ModelCard.get_subtype_metrics`.
    method: str | None = None

    @property
    def has_shown_skill(self) -> bool:
        """Whether the model ranked this subgroup's patients better than chance."""
        return (
            self.concordance_interval is not None
            and self.concordance_interval[0] > 0.5
            and min(self.events, self.patients - self.events) >= MIN_SKILL_CLASS_SIZE
        )

    @property
    def summary(self) -> str:
        counts = f"{self.events} events in {self.patients} patients"
        if self.concordance is None or self.concordance_interval is None:
            return f"{self.metric_name} not estimable, {counts}"
        low, high = self.concordance_interval
        return (
            f"{self.metric_name} {self.concordance:.2f} (95% CI {low:.2f} to {high:.2f}), {counts}"
        )


class SiteMetrics(BundleSchema):
    """The association of site or scanner with the outcome, and the discrimination without it."""

    # Rows with equal values in these columns form one site.
    columns: tuple[str, ...]
    # Of the hypothesis that all sites have the same event rate.
    p_value: float
    pooled: float
    pooled_interval: Interval
    within: float
    within_interval: Interval
    is_confounded: bool
    # True if the validation's `auc` or `c_index` is `within`.
    is_headline: bool
    sites: tuple[SubgroupMetrics, ...]


class ScoreUncertainty(BundleSchema):
    """The sampling variance of a score: `variance + slope_variance * (score - center) ** 2`."""

    variance: Annotated[float, Field(ge=0)]
    slope_variance: Annotated[float, Field(ge=0)]
    center: float


class ValidationMetrics(BundleSchema):
    """Metrics on held-out patients. Intervals are 95% confidence intervals."""

    method: str
    patients: int
    events: int
    auc: float | None = None
    auc_interval: Interval | None = None
    c_index: float | None = None
    c_index_interval: Interval | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    brier: float | None = None
    calibration_slope: float | None = None
    mean_predicted: float | None = None
    observed: float | None = None
    # The fraction of patients whose prediction would have been withheld.
    withheld: float | None = None
    subtypes: tuple[SubgroupMetrics, ...] = ()
    # None unless the patients are from several known sites or scanners.
    by_site: SiteMetrics | None = None

    @property
    def summary(self) -> str:
        is_survival = self.c_index is not None
        label, value = ("C-index", self.c_index) if is_survival else ("AUC", self.auc)
        interval = self.c_index_interval if is_survival else self.auc_interval
        interval_text = f" (95% CI {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
        interval_text += " within sites" if self.by_site and self.by_site.is_headline else ""
        return f"{label} {value:.2f}{interval_text}, {self.method}, {self.patients} patients"


class ModelCard(BundleSchema):
    format: int = BUNDLE_FORMAT_VERSION
    name: Annotated[str, Field(pattern=NAME_PATTERN)]
    version: str
    recipe: str
    # A short label for reports, and the exact definition.
    endpoint: str
    definition: str = ""
    target: TargetSpec | None = None
    pipelines: tuple[str, ...]
    timing: Timing = "pre-treatment"
    # The applicable interval, in days since the start of treatment.
    days_since_start: Interval | None = None
    # Outside that interval, reports omit the model instead of listing it as withheld.
    omitted_outside_days: bool = False
    # Only for patients who had no neoadjuvant treatment.
    needs_untreated: bool = False
    # Trained on every lesion of a patient, not only the index lesion.
    per_lesion: bool = False
    # Trained on synthetic studies, so it never scores a real patient.
    synthetic: bool = False
    feature_set: FeatureSetRef | None = None
    inputs: tuple[ModelInput, ...]
    # The training images' values of each known acquisition column that an input depends on.
    acquisition: dict[str, tuple[str, ...]] = {}
    # Of a harmonized model: the columns that identify a scanner, and the scanners of its training.
    scanner_columns: tuple[str, ...] = ()
    scanners: tuple[str, ...] = ()
    # A probability at or above this counts as a positive prediction.
    threshold: float = 0.5
    # The primary validation metrics, and any secondary ones.
    validation: ValidationMetrics
    other_validations: tuple[ValidationMetrics, ...] = ()
    # None in format 1.
    uncertainty: ScoreUncertainty | None = None
    # True if the fitted model stores training rows: support vectors or nearest neighbors.
    holds_training_rows: bool = False
    sources: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def performance(self) -> str:
        return self.validation.summary

    @property
    def column_names(self) -> list[str]:
        return [model_input.column or model_input.name for model_input in self.inputs]

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The radiomic features required for scoring, at this visit or at baseline."""
        names = (model_input.name for model_input in self.inputs if model_input.source == "feature")
        return tuple(dict.fromkeys(map(get_base_quantity_name, names)))

    def get_subtype_metrics(self, subtype: object) -> SubgroupMetrics | None:
        """Return the metrics in `subtype` from the first validation that included it, or None."""
        for validation in (self.validation, *self.other_validations):
            for metrics in validation.subtypes:
                if metrics.name.lower() == str(subtype).lower():
                    return metrics.model_copy(update={"method": validation.method})
        return None


def get_base_quantity_name(name: str) -> str:
    """Strip the baseline prefix or change suffix: extent_mm_change_pct gives extent_mm."""
    return name.removeprefix("baseline_").removesuffix("_change_pct").removesuffix("_change")


def validate_model_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ModelError(
            f"Invalid model name {name!r}: --name takes up to 64 lowercase letters, digits or "
            "hyphens."
        )
