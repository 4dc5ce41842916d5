"""The actions of the study page. All run through `_run_action`, which refuses an outdated page."""

from collections.abc import Callable
from typing import cast, get_args

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import RedirectResponse

from models.errors import ClinicalError, PrognodeError
from node.console.clinical_form import check_entry_effects, parse_clinical_form
from node.console.dependencies import AuthenticatedContext, RequestContext
from node.console.rendering import get_study_url
from node.console.snapshot import ActionScope, StudySnapshot, load_snapshot
from node.console.study_page import PageMessage, render_study_page
from node.store.audit import record_audit_event
from node.store.results import StoredResult
from node.store.reviews import RejectionReason
from node.text import format_input_label, format_input_value
from node.workflow import commands, review
from node.workflow.patients import resolve_conflict
from pipelines.findings import Lesion

_OUTDATED_MESSAGES: dict[ActionScope, str] = {
    "result": "The study has changed since you opened it. Look at it again.",
    "values": "The values on file have changed since you opened the page. Check them, and save "
    "again.",
}

router = APIRouter(prefix="/studies/{study_uid}")


def _run_action(
    context: RequestContext,
    study_uid: str,
    action: Callable[[StudySnapshot], object],
    confirmation_key: str | None,
    scope: ActionScope = "result",
) -> Response:
    """Run `action` in one transaction with the check of the submitted revision.

    If `confirmation_key` is None, `action` returns it. A failure shows the current page, with the
    typed values.
    """
    try:
        with context.store.atomic():
            snapshot = load_snapshot(context.store, study_uid)
            if context.form.get("revision") != snapshot.compute_revision(scope):
                raise PrognodeError(_OUTDATED_MESSAGES[scope])
            returned_key = action(snapshot)
    except PrognodeError as error:
        text = f"Nothing was {'saved' if scope == 'values' else 'changed'}. {error}"
        status_code = 422 if isinstance(error, ClinicalError) else 409
        message = PageMessage(scope, text, is_problem=True)
        return render_study_page(context, study_uid, message, context.form, status_code)
    url = f"{get_study_url(study_uid)}?done={confirmation_key or returned_key}"
    return RedirectResponse(url, 303)


@router.post("/values")
def submit_clinical_values(context: AuthenticatedContext, study_uid: str) -> Response:
    def save_values(snapshot: StudySnapshot) -> str:
        values = parse_clinical_form(context.form, snapshot.findings.identity)
        check_entry_effects(values, snapshot.findings, snapshot.record)
        descriptions = (
            f"{format_input_label(value.name)} "
            f"{format_input_value(value.name, value.value) or 'withdrawn'}"
            + (f" ({value.side})" if value.side else "")
            for value in values
        )
        record_audit_event(
            context.store, context.user, "entered", study_uid, ", ".join(descriptions)
        )
        commands.record_clinical_values(context.store, values, context.user)
        effects = {"withdrawn" if value.status == "withdrawn" else "saved" for value in values}
        return "-".join(sorted(effects))

    return _run_action(context, study_uid, save_values, None, "values")


@router.post("/accept")
def submit_acceptance(context: AuthenticatedContext, study_uid: str) -> Response:
    def accept_result(snapshot: StudySnapshot) -> None:
        if not (snapshot.result and snapshot.is_acceptable):
            raise PrognodeError("Only a finished analysis can be accepted.")
        review.accept_result(context.store, snapshot.result, context.user)

    return _run_action(context, study_uid, accept_result, "accepted")


@router.post("/lesions/{number}/reject")
def submit_rejection(context: AuthenticatedContext, study_uid: str, number: int) -> Response:
    def reject_lesion(snapshot: StudySnapshot) -> None:
        if context.form.get("reason") not in get_args(RejectionReason):
            raise PrognodeError("Choose why the lesion is rejected.")
        reason = cast(RejectionReason, context.form["reason"])
        review.reject_lesion(context.store, *_get_lesion(snapshot, number), reason, context.user)

    return _run_action(context, study_uid, reject_lesion, "corrected")


@router.post("/lesions/{number}/index")
def submit_index_lesion(context: AuthenticatedContext, study_uid: str, number: int) -> Response:
    def set_index_lesion(snapshot: StudySnapshot) -> None:
        review.set_index_lesion(context.store, *_get_lesion(snapshot, number), context.user)

    return _run_action(context, study_uid, set_index_lesion, "corrected")


@router.post("/undo")
def submit_undo(context: AuthenticatedContext, study_uid: str) -> Response:
    def undo_corrections(_: StudySnapshot) -> None:
        review.undo_corrections(context.store, study_uid, context.user)

    return _run_action(context, study_uid, undo_corrections, "undone")


@router.post("/rerun")
def submit_rerun(context: AuthenticatedContext, study_uid: str) -> Response:
    def rerun_study(_: StudySnapshot) -> None:
        commands.rerun_study(context.store, study_uid, context.user)

    return _run_action(context, study_uid, rerun_study, "rerun")


@router.post("/resend")
def submit_resend(context: AuthenticatedContext, study_uid: str) -> Response:
    def resend_results(_: StudySnapshot) -> None:
        commands.resend_results(context.store, context.config, study_uid, context.user)

    return _run_action(context, study_uid, resend_results, "resend")


@router.post("/patients/{number}")
def submit_conflict_resolution(
    context: AuthenticatedContext, study_uid: str, number: int
) -> Response:
    def select_patient(snapshot: StudySnapshot) -> None:
        if not 0 <= number < len(snapshot.patient_candidates):
            raise HTTPException(404, "This study came under no such patient.")
        patient = snapshot.patient_candidates[number]
        resolve_conflict(context.store, study_uid, patient.patient_id, patient.issuer, context.user)

    return _run_action(context, study_uid, select_patient, "resolved")


def _get_lesion(snapshot: StudySnapshot, number: int) -> tuple[StoredResult, Lesion]:
    for lesion in snapshot.findings.lesions:
        if snapshot.result and lesion.number == number:
            return snapshot.result, lesion
    raise HTTPException(404, "This result has no such lesion.")
