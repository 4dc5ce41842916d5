"""A patient's history: which studies are priors, and the record that scoring reads."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date

from node.network.query import StudyRecord
from node.scoring.patient import PatientRecord
from node.store import studies
from node.store.clinical import get_clinical_values
from node.store.database import Store
from node.store.results import list_unscored_findings
from pipelines.catalog import BREAST_MRI, RECTAL_MRI, PipelineName
from pipelines.findings import Findings, StudyIdentity


def load_patient_record(store: Store, patient_id: str) -> PatientRecord:
    """Load the node's values and unscored findings of `patient_id`, from every issuer.

    A study whose patient is in doubt counts as a visit, but supplies no measurements.
    """
    if not studies.is_linkable_patient_id(store, patient_id):
        return PatientRecord()
    conflicting_uids = studies.find_conflicting_study_uids(store)
    priors = [
        build_failed_findings(study.study_uid, study.identity, study.pipeline, "")
        if study.study_uid in conflicting_uids
        else study
        for study in list_unscored_findings(store, patient_id)
    ]
    return PatientRecord(
        values=tuple(get_clinical_values(store, patient_id)),
        priors=tuple(priors),
        issuers=studies.get_patient_issuers(store, patient_id),
    )


def add_studies(record: PatientRecord, findings: Iterable[Findings]) -> PatientRecord:
    """Add the unscored `findings` to `record`, replacing those of the same studies."""
    added = [study.model_copy(update={"views": study.views[:1]}) for study in findings]
    added_uids = {study.study_uid for study in added}
    retained = [study for study in record.priors if study.study_uid not in added_uids]
    return replace(record, priors=(*retained, *added))


def build_failed_findings(
    study_uid: str, identity: StudyIdentity, pipeline: PipelineName | None, reason: str
) -> Findings:
    """Stand in for a study whose analysis failed, so that the next is not taken as the first."""
    return Findings(
        study_uid=study_uid,
        pipeline=pipeline,
        priority="not-assessed",
        reason=reason,
        identity=identity,
    )


def is_prior_candidate(
    prior: StudyRecord, study: StudyRecord, pipelines: set[PipelineName], max_interval_days: int
) -> bool:
    """Return whether `prior` could be a baseline of `study`, which has one of `pipelines`."""
    interval = (study.study_date or date.max) - (prior.study_date or date.max)
    return (
        prior.study_uid != study.study_uid
        and 0 <= interval.days <= max_interval_days
        and len({prior.issuer, study.issuer} - {""}) <= 1
        and bool(get_candidate_pipelines(prior) & pipelines)
    )


def get_candidate_pipelines(record: StudyRecord) -> set[PipelineName]:
    """Return the pipelines that the modalities and description of `record` do not exclude."""
    from pipelines.study.anatomy import find_organs

    if not is_mri_candidate(record):
        return set()
    described_organs = find_organs(record.description)
    return {
        pipeline.name
        for pipeline in (BREAST_MRI, RECTAL_MRI)
        if not described_organs or described_organs & pipeline.anatomy_keywords
    }


def is_mri_candidate(record: StudyRecord) -> bool:
    return "MR" in record.modalities or not record.modalities
