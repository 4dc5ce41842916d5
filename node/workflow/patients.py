"""The hospital's corrections of who a stored study belongs to."""

from node.store import instances, jobs, patients, results, studies
from node.store.audit import record_audit_event
from node.store.database import Store, StoreError
from node.store.patients import PatientCorrection
from node.store.results import StudyAnalysis
from node.workflow.identity import apply_correction, read_file_identity
from pipelines.findings import StudyIdentity


def save_study_analysis(store: Store, analysis: StudyAnalysis) -> None:
    """Save `analysis` under the study's current patient, and enqueue what depends on it."""
    findings, study_uid = analysis.findings, analysis.findings.study_uid
    identity = apply_correction(
        findings.identity, patients.get_patient_correction(store, study_uid)
    )
    findings = findings.model_copy(update={"identity": identity})
    results.save_analysis(store, analysis._replace(findings=findings))
    instances.set_study_identity(store, study_uid, identity)
    jobs.enqueue_dependent_reports(store, study_uid)
    jobs.enqueue_job(store, study_uid, "report")


def load_study_identity(store: Store, study_uid: str, issuer: str) -> StudyIdentity:
    """Return the current identity of a study, whether or not it has been analyzed."""
    identity = results.get_analyzed_identity(store, study_uid)
    if identity is None:
        paths = instances.get_study_files(store, study_uid).paths
        identity = read_file_identity(paths[0], issuer) if paths else StudyIdentity()
    return apply_correction(identity, patients.get_patient_correction(store, study_uid))


def correct_patient(
    store: Store, study_uid: str, correction: PatientCorrection, actor: str, action: str
) -> None:
    """Apply `correction` within the caller's transaction, and enqueue every affected report."""
    # For the patient that the study leaves.
    jobs.enqueue_dependent_reports(store, study_uid)
    patients.add_patient_correction(store, study_uid, correction)
    record_audit_event(store, actor, action, study_uid)
    result = results.get_current_result(store, study_uid)
    if analysis := results.load_analysis(store, study_uid):
        save_study_analysis(store, analysis)
    elif result:
        jobs.enqueue_job(store, study_uid, "report")
    # Files that disagreed about the patient may now be assessable, and a subtraction series with
    # the new attributes needs pixel data.
    needs_images = (analysis and analysis.findings.priority == "not-assessed") or (
        result and any(item.kind in ("subtraction", "kinetics") for item in result.objects)
    )
    study_files = instances.get_study_files(store, study_uid)
    if needs_images and study_files.processed_revision and not study_files.is_incomplete:
        jobs.enqueue_job(store, study_uid, "analyse", forced=True)


def record_conflict(store: Store, study_uid: str, patient: PatientCorrection, actor: str) -> None:
    """Record that an instance of the study named `patient`, and suspend its comparisons."""
    with store.atomic():
        known = patients.list_conflicting_patients(store, study_uid)
        is_known = any(other.issued_id == patient.issued_id for other in known)
        if is_known or len(known) >= patients.MAX_CONFLICTS_PER_STUDY:
            return
        if study := studies.find_study(store, study_uid):
            patients.add_conflict(store, study_uid, patient)
            record_audit_event(store, actor, "patient ID conflict", study_uid)
            _enqueue_study_reports(store, study)


def list_patient_candidates(store: Store, study: studies.StudyRow) -> list[PatientCorrection]:
    """Return the current patient of `study`, then the others that its instances have named."""
    identity = load_study_identity(store, study.study_uid, study.issuer)
    current = PatientCorrection.from_identity(identity).model_copy(
        update={"patient_id": study.patient_id, "issuer": study.issuer}
    )
    return [current, *patients.list_conflicting_patients(store, study.study_uid)]


def resolve_conflict(
    store: Store, study_uid: str, patient_id: str, issuer: str | None, actor: str
) -> bool:
    """File the study under `patient_id`, and return whether that moves it.

    `patient_id` is the study's own, or one that its refused instances named.
    """
    with store.atomic():
        study = studies.find_study(store, study_uid)
        if not (study and (candidates := list_patient_candidates(store, study))[1:]):
            raise StoreError("The node holds no patient ID conflict for this Study Instance UID.")
        current = candidates[0]
        matches = [
            patient
            for patient in candidates
            if patient.patient_id == patient_id and issuer in (None, patient.issuer)
        ]
        if not matches:
            raise StoreError("No instance of this study named this patient ID and issuer.")
        if len(matches) > 1:
            raise StoreError("This study came under several issuers of this ID. Add --issuer.")
        (selected,) = matches
        if is_moved := selected is not current:
            patients.add_conflict(store, study_uid, current)
            correct_patient(store, study_uid, selected, actor, "moved to another patient")
            enqueue_prior_fetches(store, selected.patient_id)
        patients.close_conflicts(store, study_uid, selected)
        record_audit_event(store, actor, "patient ID conflict resolved", study_uid)
        _enqueue_study_reports(store, study)
    return is_moved


def enqueue_prior_fetches(store: Store, patient_id: str) -> None:
    """Query the PACS again for `patient_id`, whose studies were last queried under another ID."""
    if studies.is_linkable_patient_id(store, patient_id):
        for study in studies.find_studies_by_patient_id(store, patient_id):
            if study.origin == "live" and study.assessed:
                jobs.enqueue_job(store, study.study_uid, "fetch")


def _enqueue_study_reports(store: Store, study: studies.StudyRow) -> None:
    jobs.enqueue_dependent_reports(store, study.study_uid)
    if study.assessed:
        jobs.enqueue_job(store, study.study_uid, "report")
