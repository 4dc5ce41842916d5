"""Status, worklist and audit trail as text for a terminal, or as JSON."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from tabulate import tabulate

from node.store.audit import AuditEvent
from node.store.status import NodeStatus
from node.store.studies import StudyRow
from node.workflow.delivery_status import DeliveryStatus
from pipelines.findings import RESEARCH_NOTICE
from pipelines.formatting import replace_control_characters

_MAX_LISTED_PROBLEMS = 20


def format_status(status: NodeStatus, is_running: bool, as_json: bool = False) -> str:
    """Format `status`, identifying studies by UID only so that it can be shared for support."""
    if as_json:
        problem_studies = [
            {"study_uid": row.study_uid, "state": row.state, "note": row.note}
            for row in status.troubled
        ]
        queues = [queue._asdict() for queue in status.outbox]
        return _format_json(
            {"running": is_running}
            | status._asdict()
            | {"troubled": problem_studies, "outbox": queues}
        )
    lines = [
        f"Node      {'running' if is_running else 'not running'}",
        f"Disk      {status.free_mb / 1024:.1f} GB free",
        f"Queue     {_format_counts(status.unfinished)}",
        f"Worklist  {_format_counts(status.priorities)}",
        f"Outbox    {sum(queue.pending for queue in status.outbox)} pending",
    ]
    for queue in status.outbox:
        lines += [
            "",
            f"{queue.destination}: {queue.pending} pending since {_format_timestamp(queue.oldest)}",
        ]
        lines += _wrap_paragraph(queue.error)
    for cause, count in status.fetch_failures.items():
        lines += ["", f"Earlier studies are not yet fetched for {count}", *_wrap_paragraph(cause)]
    for row in status.troubled[:_MAX_LISTED_PROBLEMS]:
        lines += ["", f"{row.state}: {row.study_uid}", *_wrap_paragraph(row.note)]
    if (unlisted_count := len(status.troubled) - _MAX_LISTED_PROBLEMS) > 0:
        lines += ["", f"{unlisted_count} more are listed with --json."]
    return "\n".join(lines)


def format_worklist(
    rows: Sequence[StudyRow],
    delivery_statuses: Mapping[str, DeliveryStatus],
    as_json: bool = False,
    has_more: bool = False,
) -> str:
    problems = {uid: status.problems for uid, status in delivery_statuses.items()}
    if as_json:
        items = [
            row._asdict() | {"delivery_problems": problems.get(row.study_uid, [])} for row in rows
        ]
        return _format_json({"studies": items, "notice": RESEARCH_NOTICE})
    if not rows:
        return "No studies."
    headers = ("Priority", "Patient", "ID", "Date", "Accession", "State")
    cells = (_get_worklist_cells(row, delivery_statuses.get(row.study_uid)) for row in rows)
    header, *studies = _format_table(cells, headers).splitlines()
    lines = [header]
    for line, row in zip(studies, rows, strict=True):
        lines += ["", line, *_wrap_paragraph(row.reason)]
        lines += _wrap_paragraph(row.note) if row.note != row.reason else []
        if row.conflicting_patient_id:
            lines += _wrap_paragraph(f"The other patient ID is {row.conflicting_patient_id}.")
        for problem in problems.get(row.study_uid, []):
            lines += _wrap_paragraph(problem)
        lines += _wrap_paragraph(row.study_uid)
    footer = ["More are listed with a higher --limit."] if has_more else []
    return "\n".join([*lines, "", *footer, RESEARCH_NOTICE])


def format_audit_trail(events: Sequence[AuditEvent], as_json: bool = False) -> str:
    if as_json:
        return _format_json([event._asdict() for event in events])
    rows = (
        (
            _format_timestamp(event.time),
            event.actor,
            event.action,
            event.study_uid or "",
            event.detail,
        )
        for event in events
    )
    return _format_table(rows, ("Time", "Who", "What", "Study", "Detail"))


def _get_worklist_cells(row: StudyRow, delivery: DeliveryStatus | None) -> tuple[str, ...]:
    state = delivery.state if delivery and row.state == "done" else row.state
    return (
        row.priority or "-",
        row.patient_name.replace("^", " "),
        f"{row.patient_id} ({row.issuer})" if row.issuer else row.patient_id,
        row.study_date or "",
        row.accession_number,
        f"{state}, urgent" if row.urgent else state,
    )


def _format_table(rows: Iterable[Sequence[str]], headers: Sequence[str]) -> str:
    cells = [[replace_control_characters(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="plain", disable_numparse=True)


def _wrap_paragraph(text: str) -> list[str]:
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    indent = " " * 4
    return textwrap.wrap(
        replace_control_characters(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
    )


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=2)
