"""The context of a study: its treatment timing, baseline and clinical values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from node.clinical.selection import (
    ClinicalValueQuery,
    ClinicalValueSelection,
    select_clinical_values,
)
from node.config.settings import ClinicalSettings
from node.scoring.growth import LesionGrowth, iter_slowly_growing_lesions
from node.scoring.matching import LesionTrack, get_imaged_sides
from node.scoring.patient import MatchedPatient, PatientRecord, match_patient
from node.scoring.response import (
    ResponseAssessment,
    assess_response,
    find_unresolved_tumors,
    get_min_growth_mm,
    has_other_segmenter,
)
from node.scoring.timeline import Timing, TreatmentTimeline, build_timeline
from node.scoring.tracking import (
    build_followup_tracks,
    build_lesion_changes,
    is_target_lesion,
    link_studies,
)
from node.scoring.visits import build_baseline_views, build_size_trend
from pipelines.findings import BaselineComparison, Findings, Lesion, Side

_SCORING_FIELD_DEFAULTS = {"comparison": None, "predictions": (), "assumptions": ()}


@dataclass(frozen=True)
class StudyContext:
    # Findings with inherited tracking UIDs and the comparison, before prediction and triage.
    findings: Findings
    patient: MatchedPatient
    settings: ClinicalSettings
    timeline: TreatmentTimeline = field(default_factory=TreatmentTimeline)
    tracks: Sequence[LesionTrack] = ()
    response: ResponseAssessment = field(default_factory=ResponseAssessment)
    # The baseline's tumors that have neither a treatment on file nor a real response.
    unresolved_tumors: Sequence[LesionTrack] = ()
    # Other lesions than the baseline's tumors that have grown since any earlier study.
    slow_growths: Sequence[LesionGrowth] = ()

    @property
    def timing(self) -> Timing | None:
        return self.timeline.timing

    @property
    def assumptions(self) -> tuple[str, ...]:
        """The assumptions that the comparison depends on."""
        if not self.findings.comparison:
            return ()
        has_mixed_sources = any(
            track.baseline_lesions
            and track.current_lesions
            and track.baseline_lesions[0].source != track.current_lesions[0].source
            for track in self.tracks
        )
        sentences = {
            self.timeline.explanation: self.timeline.is_assumed and self.timing != "pre-treatment",
            (
                "A reader's outline is compared with an automatic one, so sizes may differ."
            ): has_mixed_sources,
        }
        for prior in filter(None, (self.timeline.baseline, *self.timeline.interim_studies)):
            if has_other_segmenter(prior, self.findings):
                sentences[_format_segmenter_caution(prior, self.findings)] = True
        return tuple(sentence for sentence, applies in sentences.items() if applies)

    @property
    def baseline_tumors(self) -> list[Lesion]:
        """The target lesions of the baseline, largest first."""
        tumors = [track.baseline_lesions[0] for track in self.tracks if is_target_lesion(track)]
        return sorted(tumors, key=lambda lesion: -lesion.volume_ml)

    @cached_property
    def sides_with_lesions(self) -> set[Side | None]:
        """The sides with lesions before treatment, including separately imaged breasts.

        Clinical values describe the pre-treatment state.
        """
        baseline, anchor_date = self.timeline.baseline, self.timeline.anchor_date
        study = baseline if baseline and self.baseline_tumors else self.findings
        sides = {lesion.side for lesion in study.lesions if lesion.suspicious}
        other_study_sides = {
            lesion.side
            for other in self.patient.studies
            if anchor_date and (study_date := other.identity.study_date)
            if abs((study_date - anchor_date).days) <= self.settings.window_days
            for lesion in other.lesions
            if lesion.suspicious and lesion.side
        }
        return sides | (other_study_sides - get_imaged_sides(study)) or {
            lesion.side for lesion in study.confident_lesions
        }

    def select_clinical_values(
        self, side: Side | None, is_surgical: bool = False
    ) -> ClinicalValueSelection:
        """Select the clinical values that apply to the tumor on `side`."""
        query = ClinicalValueQuery(
            self.findings.identity,
            side,
            is_unilateral=self.sides_with_lesions <= {side},
            reference_date=self.timeline.anchor_date,
            window_days=self.settings.window_days,
            treatment_start=self.timeline.treatment_start,
            surgery_date=self.timeline.surgery_date,
            surgical=is_surgical,
        )
        return select_clinical_values(self.patient.values, query)


def _format_segmenter_caution(prior: Findings, findings: Findings) -> str:
    prior_name, name = (
        study.segmenter or "Prognode 0.1.0 or another program" for study in (prior, findings)
    )
    return (
        f"The study of {prior.identity.study_date} was outlined by {prior_name}, and this one by "
        f"{name}, so sizes may differ. Analyse both with one segmenter to compare them."
    )


def build_study_context(
    findings: Findings, record: PatientRecord, settings: ClinicalSettings
) -> StudyContext:
    own_views = tuple(view for view in findings.views if view.kind != "baseline")
    findings = findings.model_copy(update={**_SCORING_FIELD_DEFAULTS, "views": own_views})
    patient = match_patient(findings, record)
    if findings.priority == "not-assessed":
        return StudyContext(findings, patient, settings)
    timeline = build_timeline(findings, patient, settings)
    *linked_priors, findings = link_studies(
        (*timeline.tracked_studies, findings), timeline.baseline
    )
    baseline = next(
        (
            linked
            for study, linked in zip(timeline.tracked_studies, linked_priors, strict=True)
            if study is timeline.baseline
        ),
        None,
    )
    tracks = build_followup_tracks(baseline, findings) if baseline else []
    target_numbers = {
        lesion.number
        for track in filter(is_target_lesion, tracks)
        for lesion in track.current_lesions
    }
    other_lesions = [
        lesion for lesion in findings.confident_lesions if lesion.number not in target_numbers
    ]
    slow_growths = tuple(
        iter_slowly_growing_lesions(other_lesions, linked_priors, get_min_growth_mm(timeline))
    )
    if not baseline:
        return StudyContext(findings, patient, settings, timeline, slow_growths=slow_growths)
    response = assess_response(findings, baseline, timeline, tracks)
    comparison = BaselineComparison(
        baseline_study_uid=baseline.study_uid,
        baseline_date=baseline.identity.study_date,
        category=response.category,
        summary=response.summary,
        lesions=build_lesion_changes(tracks),
        trend=build_size_trend(baseline, timeline.interim_studies, findings, tracks),
    )
    views = own_views + build_baseline_views(baseline, tracks)
    findings = findings.model_copy(update={"comparison": comparison, "views": views})
    unresolved_tumors = find_unresolved_tumors(findings, baseline, timeline, tracks)
    return StudyContext(
        findings, patient, settings, timeline, tracks, response, unresolved_tumors, slow_growths
    )
