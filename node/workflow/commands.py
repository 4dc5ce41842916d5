"""User commands. Each can run in any process, and is audited under its `actor`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from node.config.loader import Config
from node.store import jobs, outbox
from node.store.audit import record_audit_event
from node.store.database import Store, StoreError
from node.store.results import get_current_result, save_corrections
from node.store.studies import StudyRow, find_study
from node.workflow.delivery_status import get_destination_names
from pipelines.options import Corrections

if TYPE_CHECKING:
    from node.clinical.values import ClinicalValue
    from node.store.clinical import ClinicalInsertSummary


def record_clinical_values(
    store: Store, values: Sequence[ClinicalValue], actor: str
) -> ClinicalInsertSummary:
    """Store `values`, and enqueue re-scoring of the patients whose values changed."""
    from node.store.clinical import add_clinical_values

    with store.atomic():
        summary = add_clinical_values(store, values)
        for study_uid in jobs.enqueue_patient_reports(store, summary.patient_ids):
            record_audit_event(store, actor, "clinical values changed", study_uid)
        record_audit_event(
            store, actor, "clinical values recorded", detail=f"{summary.new_count} new"
        )
    return summary


def set_corrections(
    store: Store, study_uid: str, corrections: Corrections, actor: str, detail: str = ""
) -> None:
    """Store a radiologist's `corrections`, and enqueue a re-analysis that applies them."""
    with store.atomic():
        _require_images(store, study_uid)
        save_corrections(store, study_uid, corrections)
        jobs.enqueue_job(store, study_uid, "analyse", forced=True)
        record_audit_event(store, actor, "corrected", study_uid, detail)


def rerun_study(store: Store, study_uid: str, actor: str) -> None:
    """Enqueue a re-analysis of `study_uid`. A new SR is sent only if the result changes."""
    with store.atomic():
        _require_images(store, study_uid)
        jobs.enqueue_job(store, study_uid, "analyse", forced=True)
        record_audit_event(store, actor, "re-run asked for", study_uid)


def resend_results(
    store: Store, config: Config, study_uid: str, actor: str, destination: str | None = None
) -> int:
    """Re-enqueue the current result objects unchanged, and return the delivery count.

    Pending deliveries become due immediately. `destination=None` selects all configured
    destinations.
    """
    with store.atomic():
        _require_study(store, study_uid)
        rows = [
            row
            for row in outbox.list_deliveries(store, study_uid)
            if destination in (None, row.destination)
        ]
        destination_names = get_destination_names(config)
        if rows and destination_names.isdisjoint(row.destination for row in rows):
            names = " and ".join(sorted({row.destination for row in rows}))
            raise StoreError(f"The node's configuration no longer sends results to {names}.")
        rows = [row for row in rows if row.destination in destination_names]
        delivery_ids = {row.id for row in _select_current_deliveries(store, study_uid, rows)}
        delivery_ids |= {row.id for row in rows if row.state == "pending"}
        if not delivery_ids:
            raise StoreError("Nothing was sent there for this study, so nothing can be resent.")
        outbox.reset_deliveries(store, delivery_ids)
        record_audit_event(store, actor, "resend asked for", study_uid, destination or "")
    return len(delivery_ids)


def abandon_deliveries(store: Store, destination: str, actor: str) -> int:
    """Drop the pending deliveries to `destination`, so that their images can expire."""
    with store.atomic():
        if not (study_uids := outbox.drop_pending_deliveries(store, destination)):
            raise StoreError(f"Nothing is pending for a destination called {destination}.")
        for uid in set(study_uids):
            record_audit_event(store, actor, "delivery abandoned", uid, destination)
    return len(study_uids)


def _select_current_deliveries(
    store: Store, study_uid: str, rows: list[outbox.Delivery]
) -> list[outbox.Delivery]:
    """Select the last message to each RIS, and the current result objects that are on disk."""
    result = get_current_result(store, study_uid)
    paths = [result_object.path for result_object in result.objects] if result else []
    relative_paths = {store.to_relative_path(path) for path in paths if path.exists()}
    messages = {row.destination: row for row in rows if row.kind == "hl7"}
    objects = {
        (row.destination, row.payload): row
        for row in rows
        if row.kind != "hl7" and relative_paths.issuperset(json.loads(row.payload))
    }
    return [*messages.values(), *objects.values()]


def _require_study(store: Store, study_uid: str) -> StudyRow:
    if not (study := find_study(store, study_uid)):
        raise StoreError("The node holds no study with this Study Instance UID.")
    return study


def _require_images(store: Store, study_uid: str) -> None:
    if not _require_study(store, study_uid).has_images:
        raise StoreError("The node no longer has this study's images. Send it again first.")
