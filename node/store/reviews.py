"""Readers' acceptance of results, and their reasons for rejecting lesions."""

from typing import Literal, NamedTuple

from node.store.database import Store

RejectionReason = Literal["vessel", "node", "background", "benign", "other"]


class Acceptance(NamedTuple):
    actor: str
    time: float
    # Of the accepted result.
    version: int
    digest: str


class LesionRejection(NamedTuple):
    actor: str
    time: float
    # The lesion's name and size when it was rejected.
    lesion: str
    reason: RejectionReason


def save_acceptance(store: Store, study_uid: str, acceptance: Acceptance) -> None:
    store.execute("REPLACE INTO acceptances VALUES (?, ?, ?, ?, ?)", (study_uid, *acceptance))


def find_acceptance(store: Store, study_uid: str) -> Acceptance | None:
    sql = "SELECT actor, time, version, digest FROM acceptances WHERE study_uid = ?"
    row = store.execute(sql, (study_uid,)).fetchone()
    return row and Acceptance(*row)


def delete_acceptance(store: Store, study_uid: str) -> None:
    store.execute("DELETE FROM acceptances WHERE study_uid = ?", (study_uid,))


def add_rejection(store: Store, study_uid: str, rejection: LesionRejection) -> None:
    store.execute("INSERT INTO lesion_rejections VALUES (?, ?, ?, ?, ?)", (study_uid, *rejection))


def list_rejections(store: Store, study_uid: str) -> list[LesionRejection]:
    sql = "SELECT actor, time, lesion, reason FROM lesion_rejections WHERE study_uid = ?"
    return [LesionRejection(*row) for row in store.execute(f"{sql} ORDER BY rowid", (study_uid,))]


def delete_rejections(store: Store, study_uid: str) -> None:
    store.execute("DELETE FROM lesion_rejections WHERE study_uid = ?", (study_uid,))
