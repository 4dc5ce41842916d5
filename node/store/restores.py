"""State for a restored node, which has no record of the SRs that it sent after the backup."""

from collections.abc import Iterable
from datetime import date
from typing import Literal

from node.results.objects import ResultObject
from node.store.database import Store

# "unaffected": the study is newer than the last restore, or there was none.
# "unchanged", "reported": whether its result has changed since that restore.
RestoreState = Literal["unaffected", "unchanged", "reported"]


def record_restore(store: Store) -> None:
    with store.atomic():
        store.execute("INSERT INTO restores VALUES (?)", (date.today().isoformat(),))
        store.execute("UPDATE studies SET is_reported_since_restore = 0")


def get_restore_state(store: Store, study_uid: str) -> RestoreState:
    row = store.execute(
        "SELECT is_reported_since_restore FROM studies WHERE study_uid = ? "
        "AND coalesce(study_date, '') <= (SELECT max(date) FROM restores)",
        (study_uid,),
    ).fetchone()
    return "unaffected" if not row else "reported" if row[0] else "unchanged"


def mark_reported_since_restore(store: Store, study_uid: str) -> None:
    sql = "UPDATE studies SET is_reported_since_restore = 1 WHERE study_uid = ?"
    store.execute(sql, (study_uid,))


def add_unknown_reports(
    store: Store, study_uid: str, reports: Iterable[tuple[int, ResultObject]]
) -> int:
    """Store the version and metadata of `reports`, and return the number that are new."""
    return store.conn.executemany(
        "INSERT OR IGNORE INTO unknown_reports VALUES (?, ?, ?, ?)",
        [
            (study_uid, report.sop_instance_uid, version, report.model_dump_json())
            for version, report in reports
        ],
    ).rowcount


def list_unknown_reports(store: Store, study_uid: str) -> list[tuple[int, ResultObject]]:
    sql = "SELECT version, report FROM unknown_reports WHERE study_uid = ? ORDER BY version"
    rows = store.execute(sql, (study_uid,))
    return [(version, ResultObject.model_validate_json(report)) for version, report in rows]
