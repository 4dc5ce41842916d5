"""What each RIS was last told about a study."""

from node.store.database import Store
from pipelines.findings import Findings


def get_last_alert(store: Store, study_uid: str, destination: str) -> tuple[Findings | None, bool]:
    """Return the findings last sent, and whether any message was high priority."""
    sql = "SELECT findings, was_high FROM alerts WHERE study_uid = ? AND destination = ?"
    row = store.execute(sql, (study_uid, destination)).fetchone()
    return (Findings.model_validate_json(row[0]), bool(row[1])) if row else (None, False)


def save_alert(store: Store, destination: str, findings: Findings, was_high: bool) -> None:
    store.execute(
        "REPLACE INTO alerts (study_uid, destination, was_high, findings) VALUES (?, ?, ?, ?)",
        (findings.study_uid, destination, was_high, findings.model_dump_json(exclude={"views"})),
    )


def delete_alert(store: Store, study_uid: str, destination: str) -> None:
    sql = "DELETE FROM alerts WHERE study_uid = ? AND destination = ?"
    store.execute(sql, (study_uid, destination))
