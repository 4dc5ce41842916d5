"""A reader's decisions on a result. Each runs in the caller's transaction, and is audited."""

import time

from node.store import reviews
from node.store.audit import record_audit_event
from node.store.database import Store, StoreError
from node.store.results import StoredResult, get_corrections
from node.text import format_lesion_name, format_lesion_size
from node.workflow.commands import set_corrections
from pipelines.findings import Lesion
from pipelines.options import Corrections


def accept_result(store: Store, result: StoredResult, actor: str) -> None:
    """Record that `actor` agrees with `result`. Nothing is sent, and the SR stays unverified."""
    study_uid = result.findings.study_uid
    acceptance = reviews.Acceptance(actor, time.time(), result.version, result.digest)
    reviews.save_acceptance(store, study_uid, acceptance)
    record_audit_event(store, actor, "accepted", study_uid, f"version {result.version}")


def reject_lesion(
    store: Store, result: StoredResult, lesion: Lesion, reason: reviews.RejectionReason, actor: str
) -> None:
    study_uid, center = result.findings.study_uid, lesion.centre_lps_mm
    previous = get_corrections(store, study_uid)
    if center in previous.rejected:
        raise StoreError("This lesion is already rejected.")
    corrections = Corrections(
        rejected=(*previous.rejected, center),
        index=None if previous.index == center else previous.index,
    )
    name = format_lesion_name(result.findings, lesion)
    detail = f"{name}, rejected in version {result.version}, reason: {reason}"
    _replace_corrections(store, study_uid, corrections, actor, detail)
    rejection = reviews.LesionRejection(
        actor, time.time(), f"{name}, {format_lesion_size(lesion)}", reason
    )
    reviews.add_rejection(store, study_uid, rejection)


def set_index_lesion(store: Store, result: StoredResult, lesion: Lesion, actor: str) -> None:
    study_uid, center = result.findings.study_uid, lesion.centre_lps_mm
    rejected = get_corrections(store, study_uid).rejected
    if center in rejected:
        raise StoreError("This lesion is rejected. Undo the corrections to bring it back.")
    name = format_lesion_name(result.findings, lesion)
    detail = f"{name}, made the index lesion in version {result.version}"
    _replace_corrections(
        store, study_uid, Corrections(rejected=rejected, index=center), actor, detail
    )


def undo_corrections(store: Store, study_uid: str, actor: str) -> None:
    _replace_corrections(store, study_uid, Corrections(), actor, "all undone")
    reviews.delete_rejections(store, study_uid)


def _replace_corrections(
    store: Store, study_uid: str, corrections: Corrections, actor: str, detail: str
) -> None:
    set_corrections(store, study_uid, corrections, actor, detail)
    reviews.delete_acceptance(store, study_uid)
