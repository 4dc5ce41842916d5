"""The study page."""

from collections.abc import Mapping
from typing import NamedTuple, get_args

from fastapi import APIRouter, Response

from models.clinical.variables import VARIABLES
from node.console import drafts, figures
from node.console.clinical_form import BREAST_FIELDS, MAX_VALUE_LENGTH, RECTAL_FIELDS
from node.console.dependencies import AuthenticatedContext, RequestContext
from node.console.snapshot import ActionScope, get_result_key, load_snapshot
from node.store import reviews
from node.store.audit import list_audit_events
from node.store.outbox import list_deliveries
from node.store.studies import find_related_studies, find_study
from node.workflow import delivery_status
from pipelines.catalog import get_organ

MAX_TIMELINE_EVENTS = 60
# Left to the audit trail, since an open page would fill the timeline with them.
_VIEW_ACTIONS = ("viewed", "found by search")
_MAX_SCANNED_EVENTS = 2000


class PageMessage(NamedTuple):
    scope: ActionScope
    text: str
    is_problem: bool = False


_RESCORING_NOTE = "The report is replaced if this changes the result."
CONFIRMATIONS = {
    "saved": PageMessage("values", f"The values are saved. {_RESCORING_NOTE}"),
    "withdrawn": PageMessage("values", f"Withdrawn what you marked unknown. {_RESCORING_NOTE}"),
    "saved-withdrawn": PageMessage(
        "values", f"Withdrawn what you marked unknown, and saved the rest. {_RESCORING_NOTE}"
    ),
    "accepted": PageMessage("result", "Your acceptance is recorded."),
    "corrected": PageMessage("result", "The correction is saved. A new analysis applies it."),
    "undone": PageMessage("result", "The corrections are undone. A new analysis follows."),
    "rerun": PageMessage("result", f"A new analysis is requested. {_RESCORING_NOTE}"),
    "resolved": PageMessage("result", "The conflict is resolved. The reports are updated next."),
    "resend": PageMessage("result", "The current result is queued to be sent again."),
}
DRAFT_MESSAGE = PageMessage(
    "values",
    "Your session had ended, so these values are not saved yet. Check and save them.",
    True,
)

router = APIRouter()


@router.get("/studies/{study_uid}")
def get_study_page(context: AuthenticatedContext, study_uid: str, done: str = "") -> Response:
    if not (draft := drafts.load_draft(context.request, study_uid)):
        return render_study_page(context, study_uid, CONFIRMATIONS.get(done), {})
    response = render_study_page(context, study_uid, DRAFT_MESSAGE, draft)
    drafts.delete_draft(context.request, response)
    return response


def render_study_page(
    context: RequestContext,
    study_uid: str,
    message: PageMessage | None,
    typed_fields: Mapping[str, str],
    status_code: int = 200,
) -> Response:
    store, snapshot = context.store, load_snapshot(context.store, study_uid)
    study, comparison = snapshot.study, snapshot.findings.comparison
    context.record_view("viewed", study_uid)
    destination_names = delivery_status.get_destination_names(context.config)
    events = list_audit_events(store, study_uid, _MAX_SCANNED_EVENTS)
    statuses = delivery_status.get_delivery_statuses(store, context.config, [study])
    return context.render_page(
        "study.html",
        status_code,
        snapshot=snapshot,
        result_key=snapshot.result and get_result_key(snapshot.result),
        figures=figures,
        acceptance=reviews.find_acceptance(store, study_uid),
        rejections=reviews.list_rejections(store, study_uid),
        rejection_reasons=get_args(reviews.RejectionReason),
        baseline=comparison and find_study(store, comparison.baseline_study_uid),
        others=find_related_studies(store, study)[::-1],
        deliveries=[
            (delivery, delivery_status.get_delivery_problem(delivery, destination_names))
            for delivery in reversed(list_deliveries(store, study_uid))
        ],
        delivery_status=statuses.get(study_uid),
        events=[item for item in events if item.action not in _VIEW_ACTIONS][:MAX_TIMELINE_EVENTS],
        variables=VARIABLES,
        fields=RECTAL_FIELDS if get_organ(study.pipeline) == "rectum" else BREAST_FIELDS,
        max_value_length=MAX_VALUE_LENGTH,
        typed=typed_fields,
        message=message,
    )
