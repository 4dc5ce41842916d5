"""Selection of a study's clinical values, for live scoring and for cohorts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

from models.clinical.receptors import derive_hormone_status
from models.clinical.values import EQUIVOCAL
from models.clinical.variables import (
    DATE_VARIABLES,
    VARIABLES,
    get_variable_label,
    is_tumor_variable,
)
from node.clinical.values import CANCER_EPISODE_DAYS, ClinicalValue
from pipelines.findings import Side, StudyIdentity

# HOMA index = fasting glucose in mg/dl × fasting insulin in µIU/ml ÷ this.
HOMA_DIVISOR = 405
_FISH_PENDING_REASON = "HER2 is 2+ and its FISH result is not known"


@dataclass(frozen=True)
class ClinicalValueQuery:
    """The patient, laterality and date window for which values are selected."""

    identity: StudyIdentity
    side: Side | None
    # True if the other breast has no lesions, so that a value without a side applies.
    is_unilateral: bool
    # Date of the pre-treatment study.
    reference_date: date | None
    window_days: int
    treatment_start: date | None = None
    surgery_date: date | None = None
    # True to prefer surgical pathology to the biopsy.
    surgical: bool = False


@dataclass
class ClinicalValueSelection:
    values: dict[str, float | str] = field(default_factory=dict)
    # Maps a variable to the reason that its stored value is excluded.
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    # Maps a variable to the assumptions under which its value is used.
    assumptions: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # Variables whose eligible results conflict.
    conflicts: set[str] = field(default_factory=set)
    has_cancer: bool = False


def select_clinical_values(
    values: Sequence[ClinicalValue], query: ClinicalValueQuery
) -> ClinicalValueSelection:
    """Select from one patient's current `values`. Conflicting results yield none."""
    selection = ClinicalValueSelection()
    candidates_by_name = defaultdict(list)
    for value in values:
        if value.name not in VARIABLES:
            continue
        if value.name in DATE_VARIABLES:
            selection.has_cancer |= _is_current_episode_date(value, values, query)
        elif reason := _get_exclusion_reason(value, query):
            selection.exclusion_reasons[value.name] = f"{get_variable_label(value.name)} {reason}"
        else:
            candidates_by_name[value.name].append(value)
    for name, candidates in candidates_by_name.items():
        selection.has_cancer |= any(map(_indicates_cancer, candidates))
        selection.exclusion_reasons.pop(name, None)
        preferred = [
            value for value in _get_preferred_values(candidates, query) if value.value != EQUIVOCAL
        ]
        if not preferred:
            selection.exclusion_reasons[name] = (
                "the HER2 FISH result is equivocal" if name == "her2_ish" else _FISH_PENDING_REASON
            )
        elif len({value.value for value in preferred}) > 1:
            _mark_conflict(selection, name)
        else:
            selection.values[name] = preferred[-1].value
            selection.assumptions[name] = _get_assumptions(preferred[-1], query)
    _derive_values(selection, query.identity)
    return selection


def _indicates_cancer(value: ClinicalValue) -> bool:
    # An HL7 feed uses the same staging codes for cancers of every organ.
    is_organ_unspecified = (
        value.source == "hl7" and value.name in ("ct", "cn", "stage") and not value.side
    )
    return is_tumor_variable(value.name) and not is_organ_unspecified


def _is_current_episode_date(
    value: ClinicalValue, values: Sequence[ClinicalValue], query: ClinicalValueQuery
) -> bool:
    """Return whether a diagnosis or treatment date belongs to the queried cancer.

    It does not if pathology names only the other side.
    """
    sides = {other.side for other in values if other.side}
    is_same_side = query.side in sides if sides and query.side else query.is_unilateral
    event_date = date.fromisoformat(str(value.value))
    return is_same_side and (
        not query.reference_date
        or abs((event_date - query.reference_date).days) <= CANCER_EPISODE_DAYS
    )


def _get_exclusion_reason(value: ClinicalValue, query: ClinicalValueQuery) -> str:
    if value.status == "preliminary":
        return "has only a preliminary result"
    if VARIABLES[value.name].scope == "course":
        return ""
    if is_tumor_variable(value.name):
        if value.side and value.side != query.side:
            return f"is on file for the {value.side} breast only"
        if not value.side and not query.is_unilateral:
            return "is on file with no side, and both breasts have lesions"
    if _is_surgical_value(value, query):
        if not query.surgical:
            return "is on file only from surgery"
        return _check_date_window(value, query, CANCER_EPISODE_DAYS)
    first_treatment_date = min(
        filter(None, (query.treatment_start, query.surgery_date)), default=None
    )
    if value.date and first_treatment_date and value.date > first_treatment_date:
        return "was sampled after treatment began"
    return _check_date_window(value, query, query.window_days)


def _check_date_window(value: ClinicalValue, query: ClinicalValueQuery, max_days: int) -> str:
    if (
        value.date
        and query.reference_date
        and abs((value.date - query.reference_date).days) > max_days
    ):
        return f"was sampled more than {max_days} days from {query.reference_date}"
    return ""


def _is_surgical_value(value: ClinicalValue, query: ClinicalValueQuery) -> bool:
    is_postoperative = value.date and query.surgery_date and value.date >= query.surgery_date
    return value.surgical or bool(is_postoperative and is_tumor_variable(value.name))


def _get_preferred_values(
    candidates: list[ClinicalValue], query: ClinicalValueQuery
) -> list[ClinicalValue]:
    """Return the `candidates` that must agree.

    Only time-varying variables are narrowed to the nearest date.
    """
    candidates = [value for value in candidates if _is_surgical_value(value, query)] or candidates
    reference_date = query.reference_date
    sample_dates = {value.date for value in candidates if value.date}
    if VARIABLES[candidates[0].name].scope != "patient" or not reference_date or not sample_dates:
        return candidates
    nearest_date = min(
        sorted(sample_dates), key=lambda sample_date: abs(sample_date - reference_date)
    )
    return [value for value in candidates if value.date == nearest_date]


def _get_assumptions(value: ClinicalValue, query: ClinicalValueQuery) -> tuple[str, ...]:
    scope = VARIABLES[value.name].scope
    conditions = {
        "Clinical values with no date are taken as before treatment.": (
            not value.date and not value.surgical and scope != "course"
        ),
        "Clinical values are taken as from the time of the study, which has no date.": (
            value.date and not query.reference_date
        ),
        f"Clinical values with no side are taken as those of the {query.side} breast.": (
            is_tumor_variable(value.name) and query.side and not value.side
        ),
        "Clinical values are linked by patient ID alone, as they or the images name no issuer.": (
            value.issuer != query.identity.issuer
        ),
    }
    return tuple(assumption for assumption, applies in conditions.items() if applies)


def _derive_values(selection: ClinicalValueSelection, identity: StudyIdentity) -> None:
    numeric_values = {
        name: value for name, value in selection.values.items() if isinstance(value, float)
    }
    _reconcile_value(
        selection,
        "hr",
        {derive_hormone_status(numeric_values.get("er"), numeric_values.get("pr"))},
        ("er", "pr"),
    )
    if (
        "hr" not in selection.values
        and "hr" not in selection.exclusion_reasons
        and {"er", "pr"} & numeric_values.keys()
    ):
        selection.exclusion_reasons["hr"] = "HR needs both ER and PR when one of them is negative"
    ihc_score = numeric_values.get("her2_ihc")
    ihc_status = None if ihc_score in (None, 2) else float(ihc_score == 3)
    _reconcile_value(
        selection, "her2", {ihc_status, numeric_values.get("her2_ish")}, ("her2_ihc", "her2_ish")
    )
    if ihc_score == 2 and "her2" not in selection.values and "her2" not in selection.conflicts:
        selection.exclusion_reasons["her2"] = _FISH_PENDING_REASON
    if "homa" not in selection.values and {"glucose", "insulin"} <= numeric_values.keys():
        homa = numeric_values["glucose"] * numeric_values["insulin"] / HOMA_DIVISOR
        _reconcile_value(selection, "homa", {homa}, ("glucose", "insulin"))
    dicom_values = {
        "age": identity.age_years,
        "sex": {"F": "female", "M": "male"}.get(identity.sex),
    }
    for name, value in dicom_values.items():
        if value is not None and name not in selection.conflicts:
            selection.values.setdefault(name, value)


def _reconcile_value(
    selection: ClinicalValueSelection,
    name: str,
    derived_values: set[float | None],
    components: tuple[str, ...],
) -> None:
    """Set `name` from `derived_values`, or mark a conflict with its stored value."""
    distinct_values = {*derived_values, selection.values.get(name)} - {None}
    # One positive receptor determines HR, regardless of the other.
    has_component_conflict = selection.conflicts & set(components) and not (
        name == "hr" and derived_values == {1.0}
    )
    if len(distinct_values) > 1 or name in selection.conflicts or has_component_conflict:
        _mark_conflict(selection, name)
    elif name not in selection.values and (value := next(iter(distinct_values), None)) is not None:
        selection.values[name] = value
        selection.exclusion_reasons.pop(name, None)
        assumptions = (
            assumption
            for component in components
            for assumption in selection.assumptions.get(component, ())
        )
        selection.assumptions[name] = tuple(assumptions)
    elif name not in selection.values and (
        reason := next(filter(None, map(selection.exclusion_reasons.get, components)), "")
    ):
        selection.exclusion_reasons.setdefault(name, reason)


def _mark_conflict(selection: ClinicalValueSelection, name: str) -> None:
    selection.values.pop(name, None)
    selection.conflicts.add(name)
    selection.exclusion_reasons[name] = (
        f"the results on file for {get_variable_label(name)} contradict each other"
    )
