"""List pages: the worklist, search results, model cards and audit trail."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import RedirectResponse

from models.registry import ModelRegistry
from node.config.loader import SEGMENTERS_DIRECTORY_NAME
from node.console.dependencies import AuthenticatedContext, get_cipher
from node.store.search import AuditFilter, list_audit_values, search_audit_events, search_studies
from node.store.studies import (
    WORKLIST_DAYS,
    count_worklist_studies,
    find_study,
    list_worklist_studies,
)
from node.workflow.delivery_status import get_delivery_statuses
from pipelines.findings import Priority

if TYPE_CHECKING:
    from pipelines.segmentation.segmenter import SegmenterCard

PAGE_SIZE = 50
MAX_SEARCH_RESULTS = 200
MAX_QUERY_LENGTH = 100

router = APIRouter()


@router.get("/")
def get_worklist_page(
    context: AuthenticatedContext,
    priority: Priority | None = None,
    page: Annotated[int, Query(ge=1, le=100_000)] = 1,
) -> Response:
    studies = list_worklist_studies(context.store, PAGE_SIZE + 1, (page - 1) * PAGE_SIZE, priority)
    context.record_view("viewed the worklist")
    return context.render_page(
        "worklist.html",
        studies=studies[:PAGE_SIZE],
        delivery_statuses=get_delivery_statuses(context.store, context.config, studies),
        has_more=len(studies) > PAGE_SIZE,
        counts=count_worklist_studies(context.store),
        days=WORKLIST_DAYS,
        priority=priority,
        page=page,
    )


@router.post("/search")
def submit_search(context: AuthenticatedContext) -> Response:
    """Redirect to a URL that Back can reload. It is encrypted, for the history and proxy logs."""
    query = context.form.get("query", "").strip()[:MAX_QUERY_LENGTH]
    token = get_cipher(context.request).encrypt_fields(
        {"query": query, "csrf": context.session.csrf}
    )
    return RedirectResponse(f"/search?{urlencode({'token': token})}", 303)


@router.get("/search")
def get_search_page(context: AuthenticatedContext, token: str = "") -> Response:
    session_seconds = round(3600 * context.config.console.session_hours)
    fields = get_cipher(context.request).decrypt_fields(token, session_seconds)
    if fields.get("csrf") != context.session.csrf:
        raise HTTPException(410, "This search has expired. Search again.")
    studies = search_studies(context.store, fields["query"], MAX_SEARCH_RESULTS + 1)
    listed_studies = studies[:MAX_SEARCH_RESULTS]
    with context.store.atomic():
        for study in listed_studies:
            context.record_view("found by search", study.study_uid)
    return context.render_page(
        "search.html",
        studies=listed_studies,
        delivery_statuses=get_delivery_statuses(context.store, context.config, listed_studies),
        has_more=len(studies) > MAX_SEARCH_RESULTS,
        query=fields["query"],
    )


@router.get("/models")
def get_models_page(context: AuthenticatedContext) -> Response:
    entries = ModelRegistry(context.store.models_directory).list_entries()
    segmenters = list(_iter_segmenter_cards(context.store.directory / SEGMENTERS_DIRECTORY_NAME))
    return context.render_page("models.html", entries=entries, segmenters=segmenters)


def _iter_segmenter_cards(directory: Path) -> Iterator[tuple[SegmenterCard, bool]]:
    """Yield the card of each readable segmenter, and whether it is the shipped one."""
    # Deferred import: the node's main process does not otherwise load the imaging libraries.
    from pipelines.segmentation.registry import SegmenterRegistry
    from pipelines.segmentation.segmenter import SHIPPED_DIRECTORY, SegmenterError, load_segmenter

    for path in SegmenterRegistry(directory).list_directories():
        with suppress(SegmenterError):
            yield load_segmenter(path).card, path == SHIPPED_DIRECTORY


@router.get("/audit")
def get_audit_page(
    context: AuthenticatedContext, criteria: Annotated[AuditFilter, Query()]
) -> Response:
    store = context.store
    context.record_view("viewed the audit trail")
    events = search_audit_events(store, criteria, PAGE_SIZE)

    def get_page_url(cursor_name: str, event_id: int) -> str | None:
        cursor = {"before": None, "after": None} | {cursor_name: event_id}
        page_criteria = criteria.model_copy(update=cursor)
        query = urlencode(page_criteria.model_dump(exclude_none=True))
        return f"/audit?{query}" if search_audit_events(store, page_criteria, 1) else None

    study_uids = {event.study_uid for event in events.values()} | {criteria.study}
    return context.render_page(
        "audit.html",
        events=events.values(),
        studies={uid: find_study(store, uid) for uid in study_uids if uid},
        criteria=criteria,
        actors=list_audit_values(store, "actor"),
        actions=list_audit_values(store, "action"),
        newer_url=events and get_page_url("after", max(events)),
        older_url=events and get_page_url("before", min(events)),
    )
