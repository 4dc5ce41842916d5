"""A study's position in the treatment timeline, and selection of its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from models.clinical.variables import get_variable_label, is_tumor_variable
from node.clinical.values import CANCER_EPISODE_DAYS, ClinicalValue
from node.config.settings import ClinicalSettings
from node.scoring.patient import MatchedPatient
from node.scoring.priors import (
    get_study_date,
    get_study_sort_key,
    has_suspicious_lesion,
    is_assessed,
    list_related_studies,
    select_priors,
)
from pipelines.findings import Findings

Timing = Literal["pre-treatment", "on-treatment", "pre-surgery", "post-surgery"]

# The pre-surgery study may precede the last dose by days, or surgery by weeks.
MAX_DAYS_BEFORE_LAST_DOSE = 14
MAX_DAYS_BEFORE_SURGERY = 42
# A failed study repeated within this interval counts as the same visit.
MAX_REPEAT_STUDY_DAYS = 21


@dataclass(frozen=True)
class TreatmentTimeline:
    # None if the timing cannot be determined.
    timing: Timing | None = None
    # One sentence on how `timing` was determined, or why it is unknown.
    explanation: str = ""
    is_assumed: bool = False
    # True if a recorded date distinguishes the end of treatment from mid-treatment.
    is_end_known: bool = False
    # True if a treatment start on file precedes this study, in the same episode.
    is_treated: bool = False
    treatment_start: date | None = None
    surgery_date: date | None = None
    # The center of the date window for pre-treatment clinical values.
    anchor_date: date | None = None
    baseline: Findings | None = None
    # Assessed studies after the baseline and before this one, oldest first.
    interim_studies: tuple[Findings, ...] = ()
    # The earlier studies through which lesions are tracked, oldest first.
    tracked_studies: tuple[Findings, ...] = ()


class _UnknownTimingError(Exception):
    """The timing cannot be determined; the message is the report's explanation."""


def build_timeline(
    findings: Findings, patient: MatchedPatient, settings: ClinicalSettings
) -> TreatmentTimeline:
    studies = list_related_studies(findings, patient.studies)
    if (study_date := findings.identity.study_date) is None:
        return _build_undated_timeline(patient.values, studies)
    sort_key = get_study_sort_key(findings)
    earlier_studies = [study for study in studies if get_study_sort_key(study) < sort_key]
    priors = select_priors(findings, earlier_studies)
    assessed_studies = tuple(filter(is_assessed, earlier_studies))
    treatment_start, surgery_date = None, _find_surgery_date(patient.values, study_date)
    try:
        treatment_start = _find_event_date("treatment_start", patient.values, study_date)
        if surgery_date and surgery_date < study_date:
            explanation = f"This study follows surgery on {surgery_date}."
            first_treatment_date = min(treatment_start or surgery_date, surgery_date)
            return TreatmentTimeline(
                "post-surgery",
                explanation,
                treatment_start=treatment_start,
                surgery_date=surgery_date,
                anchor_date=first_treatment_date,
                tracked_studies=tuple(
                    study for study in assessed_studies if get_study_date(study) > surgery_date
                ),
            )
        diagnosis_date = _find_diagnosis_date(patient.values, study_date, surgery_date)
        if treatment_start and not (surgery_date and surgery_date <= treatment_start):
            timeline = _build_timeline_from_start_date(
                study_date, treatment_start, diagnosis_date, priors, patient.values, settings
            )
        else:
            timeline = _build_timeline_from_study_order(
                study_date, diagnosis_date, priors, patient.values, settings
            )
    except _UnknownTimingError as error:
        timeline = TreatmentTimeline(
            explanation=str(error), anchor_date=study_date, baseline=_find_negative_prior(priors)
        )
    interim_studies = tuple(
        study
        for study in filter(is_assessed, priors)
        if timeline.baseline and get_study_sort_key(study) > get_study_sort_key(timeline.baseline)
    )
    return replace(
        timeline,
        treatment_start=treatment_start,
        surgery_date=surgery_date,
        interim_studies=interim_studies,
        tracked_studies=assessed_studies,
    )


def _build_undated_timeline(
    values: Sequence[ClinicalValue], studies: Sequence[Findings]
) -> TreatmentTimeline:
    has_treatment_date = any(
        value.name in ("treatment_start", "treatment_end", "surgery_date")
        or (value.surgical and value.date)
        for value in values
    )
    if has_treatment_date or any(map(is_assessed, studies)):
        return TreatmentTimeline(
            explanation="The study has no date, so its place in treatment is not known."
        )
    explanation = (
        "The study has no date and no treatment start is on file; "
        "as the only known study, it is taken as before treatment."
    )
    return TreatmentTimeline("pre-treatment", explanation, is_assumed=True)


def _build_timeline_from_start_date(
    study_date: date,
    treatment_start: date,
    diagnosis_date: date | None,
    priors: Sequence[Findings],
    values: Sequence[ClinicalValue],
    settings: ClinicalSettings,
) -> TreatmentTimeline:
    days_since_start = (study_date - treatment_start).days
    if -days_since_start > settings.baseline_days:
        raise _UnknownTimingError(f"Treatment started on {treatment_start}, long after this study.")
    if days_since_start <= 0:
        _check_diagnosis_date(study_date, diagnosis_date, settings)
        explanation = f"This study precedes the start of treatment on {treatment_start}."
        return TreatmentTimeline(
            "pre-treatment",
            explanation,
            anchor_date=study_date,
            baseline=_find_negative_prior(priors),
        )
    if days_since_start > CANCER_EPISODE_DAYS:
        raise _UnknownTimingError(
            f"Treatment started on {treatment_start}, over a year before this study."
        )
    baseline_candidates = [
        study
        for study in filter(is_assessed, priors)
        if 0 <= (treatment_start - get_study_date(study)).days <= settings.baseline_days
    ]
    baseline = baseline_candidates[-1] if baseline_candidates else None
    explanation = f"This study is from day {days_since_start} of treatment"
    is_end_known = True
    if treatment_end := _find_event_date("treatment_end", values, study_date):
        is_finished = (treatment_end - study_date).days <= MAX_DAYS_BEFORE_LAST_DOSE
    elif surgery_date := _find_surgery_date(values, study_date):
        is_finished = (surgery_date - study_date).days <= min(
            MAX_DAYS_BEFORE_SURGERY, days_since_start
        )
    else:
        is_finished, is_end_known = days_since_start >= settings.pre_surgery_days, False
    if is_assumed := is_finished and not is_end_known:
        explanation += " and, with no end of treatment on file, is taken as the one before surgery"
    timing: Timing = "pre-surgery" if is_finished else "on-treatment"
    anchor_date = get_study_date(baseline) if baseline else treatment_start
    return TreatmentTimeline(
        timing,
        f"{explanation}.",
        is_assumed,
        is_end_known,
        is_treated=True,
        anchor_date=anchor_date,
        baseline=baseline,
    )


def _build_timeline_from_study_order(
    study_date: date,
    diagnosis_date: date | None,
    priors: Sequence[Findings],
    values: Sequence[ClinicalValue],
    settings: ClinicalSettings,
) -> TreatmentTimeline:
    """Without a treatment start, take only the first positive study as pre-treatment."""
    _check_diagnosis_date(study_date, diagnosis_date, settings)
    if diagnosis_date and (study_date - diagnosis_date).days > CANCER_EPISODE_DAYS:
        raise _UnknownTimingError(
            f"The diagnosis on file dates from {diagnosis_date}, over a year before this study."
        )
    priors_since_diagnosis = [
        study
        for study in priors
        if diagnosis_date is None
        or (diagnosis_date - get_study_date(study)).days <= settings.window_days
        if has_suspicious_lesion(study)
        or _is_unmeasured_prior_visit(study, study_date, diagnosis_date)
    ]
    priors_since_diagnosis = _omit_old_failed_studies(priors_since_diagnosis, study_date)
    if not priors_since_diagnosis or (diagnosis_date and study_date <= diagnosis_date):
        _check_no_prior_treatment(study_date, diagnosis_date, values, settings)
        explanation = (
            "No treatment start is on file; as the earliest known study since diagnosis, "
            "this one is taken as before treatment."
        )
        return TreatmentTimeline(
            "pre-treatment",
            explanation,
            True,
            anchor_date=study_date,
            baseline=_find_negative_prior(priors),
        )
    untreated_priors = [
        study
        for study in priors_since_diagnosis
        if diagnosis_date and get_study_date(study) <= diagnosis_date
    ] or priors_since_diagnosis[:1]
    anchor_date = get_study_date(untreated_priors[-1])
    baseline = next(filter(is_assessed, reversed(untreated_priors)), None)
    if (
        baseline is None
        and len(priors_since_diagnosis) > 1
        and (get_study_date(priors_since_diagnosis[1]) - anchor_date).days <= MAX_REPEAT_STUDY_DAYS
    ):
        baseline = next(filter(is_assessed, priors_since_diagnosis[1:2]), None)
    if (study_date - anchor_date).days > CANCER_EPISODE_DAYS:
        # That tumor may have been resected since, and a recurrence would be classified as a
        # response.
        raise _UnknownTimingError(
            f"No treatment start is on file, and the study of {anchor_date} is over a year older."
        )
    explanation = (
        f"No treatment start is on file; the study of {anchor_date} is taken as "
        "the last one before treatment."
    )
    return TreatmentTimeline(
        "on-treatment", explanation, True, anchor_date=anchor_date, baseline=baseline
    )


def _omit_old_failed_studies(priors: Sequence[Findings], study_date: date) -> list[Findings]:
    """Omit unassessed `priors` from over a year before the first evidence of disease.

    An implant examination years ago, for example, says nothing about treatment.
    """
    first_date = next(map(get_study_date, filter(is_assessed, priors)), study_date)
    return [
        study
        for study in priors
        if (first_date - get_study_date(study)).days <= CANCER_EPISODE_DAYS
    ]


def _is_unmeasured_prior_visit(
    study: Findings, study_date: date, diagnosis_date: date | None
) -> bool:
    """Return whether `study` is a separate visit with disease present but unmeasured."""
    is_after_diagnosis = diagnosis_date is not None and get_study_date(study) >= diagnosis_date
    return (is_after_diagnosis or not is_assessed(study)) and (
        study_date - get_study_date(study)
    ).days > MAX_REPEAT_STUDY_DAYS


def _check_diagnosis_date(
    study_date: date, diagnosis_date: date | None, settings: ClinicalSettings
) -> None:
    if diagnosis_date and (diagnosis_date - study_date).days > settings.window_days:
        raise _UnknownTimingError(
            f"The diagnosis dates from {diagnosis_date}, long after this study."
        )


def _check_no_prior_treatment(
    study_date: date,
    diagnosis_date: date | None,
    values: Sequence[ClinicalValue],
    settings: ClinicalSettings,
) -> None:
    """Raise if treatment may precede `study_date`, with the baseline acquired elsewhere."""
    treatment_end = _find_event_date("treatment_end", values, study_date)
    if (
        treatment_end
        and -MAX_DAYS_BEFORE_LAST_DOSE <= (study_date - treatment_end).days <= CANCER_EPISODE_DAYS
    ):
        raise _UnknownTimingError(
            f"Treatment ends on {treatment_end}, and its start is not on file."
        )
    if diagnosis_date and (study_date - diagnosis_date).days > settings.window_days:
        raise _UnknownTimingError(
            f"No treatment start is on file, and the diagnosis of {diagnosis_date} "
            f"is over {settings.window_days} days older than this study."
        )


def _find_event_date(name: str, values: Sequence[ClinicalValue], study_date: date) -> date | None:
    """Return the date variable `name` for the treatment episode nearest `study_date`."""
    dates = {date.fromisoformat(str(value.value)) for value in values if value.name == name}
    episode_dates = _find_nearest_episode_dates(dates, study_date)
    if len(episode_dates) > 1 and name != "surgery_date":
        date_list = " and ".join(map(str, episode_dates))
        raise _UnknownTimingError(f"The {get_variable_label(name)} is on file as both {date_list}.")
    return episode_dates[0] if episode_dates else None


def _find_surgery_date(values: Sequence[ClinicalValue], study_date: date) -> date | None:
    sample_dates = {value.date for value in values if value.surgical and value.date}
    surgery_date = _find_event_date("surgery_date", values, study_date) or next(
        iter(_find_nearest_episode_dates(sample_dates, study_date)), None
    )
    # Ignore surgery for a previous cancer if another was diagnosed later.
    biopsy_dates = [
        value.date
        for value in values
        if value.date and is_tumor_variable(value.name) and not value.surgical
    ]
    if surgery_date and any(
        (biopsy_date - surgery_date).days > CANCER_EPISODE_DAYS for biopsy_date in biopsy_dates
    ):
        return surgery_date if (study_date - surgery_date).days <= CANCER_EPISODE_DAYS else None
    return surgery_date


def _find_diagnosis_date(
    values: Sequence[ClinicalValue], study_date: date, surgery_date: date | None
) -> date | None:
    """Return the diagnosis date, ignoring samples dated `surgery_date` or later.

    Otherwise every study before surgery would be classified as untreated.
    """
    sample_dates = {
        value.date
        for value in values
        if value.date and is_tumor_variable(value.name) and not value.surgical
        if not (surgery_date and value.date >= surgery_date)
    }
    recorded_dates = {
        date.fromisoformat(str(value.value)) for value in values if value.name == "diagnosis_date"
    }
    return next(iter(_find_nearest_episode_dates(sample_dates | recorded_dates, study_date)), None)


def _find_nearest_episode_dates(dates: set[date], study_date: date) -> list[date]:
    """Return the `dates` within a year of the one nearest `study_date`, oldest first."""
    if not dates:
        return []
    sorted_dates = sorted(dates)
    recent_dates = [
        past_date
        for past_date in sorted_dates
        if 0 <= (study_date - past_date).days <= CANCER_EPISODE_DAYS
    ]
    nearest_date = (
        recent_dates[-1]
        if recent_dates
        else min(sorted_dates, key=lambda other: abs(other - study_date))
    )
    return [
        other for other in sorted_dates if abs((other - nearest_date).days) <= CANCER_EPISODE_DAYS
    ]


def _find_negative_prior(priors: Sequence[Findings]) -> Findings | None:
    """Return the latest assessed prior if it is negative, so that lesions count as new."""
    assessed_priors = list(filter(is_assessed, priors))
    return (
        assessed_priors[-1]
        if assessed_priors and not has_suspicious_lesion(assessed_priors[-1])
        else None
    )
