"""The audit trail: which actor received, analyzed, delivered, viewed or changed a study."""

import getpass
import os
import time
from contextlib import suppress
from typing import NamedTuple

from node.store.database import Store

NODE_ACTOR = "node"


class AuditEvent(NamedTuple):
    time: float
    actor: str
    action: str
    study_uid: str | None
    detail: str


def get_shell_actor() -> str:
    """Return the audit actor of a CLI command. A container's user may have no name."""
    with suppress(KeyError, OSError):
        return f"shell:{getpass.getuser()}"
    return f"shell:{os.getuid()}"


def record_audit_event(
    store: Store, actor: str, action: str, study_uid: str | None = None, detail: str = ""
) -> None:
    """Insert an audit event.

    Only `study_uid` may identify the patient, so that erasure can find every reference.
    """
    store.execute(
        "INSERT INTO audit (time, actor, action, study_uid, detail) VALUES (?, ?, ?, ?, ?)",
        (time.time(), actor, action, study_uid, detail),
    )


def list_audit_events(
    store: Store, study_uid: str | None = None, limit: int = 200
) -> list[AuditEvent]:
    """Return up to `limit` events of `study_uid`, or of all studies, newest first."""
    where_clause = "" if study_uid is None else "WHERE study_uid = :study_uid"
    rows = store.execute(
        f"SELECT {', '.join(AuditEvent._fields)} FROM audit {where_clause} ORDER BY id DESC LIMIT "
        ":limit",
        {"study_uid": study_uid, "limit": limit},
    )
    return [AuditEvent(*row) for row in rows]
