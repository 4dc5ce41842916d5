"""Stored corrections of a study's patient, patient ID conflicts, and merged patient IDs."""

import json
from collections.abc import Collection
from datetime import date
from typing import NamedTuple, Self

from node.store.database import Store
from pipelines.findings import FrozenRecord, StudyIdentity

# Further conflicts of a study are refused without being stored.
MAX_CONFLICTS_PER_STUDY = 10
_IS_PATIENT_SQL = "patient_id = :id AND issuer IN ('', coalesce(:issuer, issuer))"

# A patient ID and its issuer.
type IssuedId = tuple[str, str]


class PatientCorrection(FrozenRecord):
    """Attributes that override those in a study's files. None leaves an attribute unchanged."""

    patient_id: str
    issuer: str
    patient_name: str | None = None
    # In ISO format, or empty if unknown.
    birth_date: str | None = None
    sex: str | None = None
    accession_number: str | None = None

    @classmethod
    def from_identity(cls, identity: StudyIdentity) -> Self:
        attributes = identity.model_dump(include=set(cls.model_fields))
        return cls.model_validate(attributes | {"birth_date": str(identity.birth_date or "")})

    @property
    def issued_id(self) -> IssuedId:
        return self.patient_id, self.issuer

    def drop_empty_attributes(self) -> Self:
        optional_attributes = self.model_dump(exclude={"patient_id", "issuer"})
        return self.model_copy(
            update={name: value or None for name, value in optional_attributes.items()}
        )


class MergeRule(NamedTuple):
    """What becomes of the data under a retired patient ID, whenever it arrives."""

    survivor: PatientCorrection
    # Whether data with another birth date than `survivor` is merged too.
    is_forced: bool

    def accepts_birth_date(self, birth_date: date | None) -> bool:
        return (
            self.is_forced
            or birth_date is None
            or self.survivor.birth_date in (None, birth_date.isoformat())
        )


def get_patient_correction(store: Store, study_uid: str) -> PatientCorrection | None:
    sql = "SELECT patient_correction FROM studies WHERE study_uid = ?"
    row = store.execute(sql, (study_uid,)).fetchone()
    return PatientCorrection.model_validate_json(row[0]) if row and row[0] else None


def list_patient_corrections(store: Store) -> dict[str, PatientCorrection]:
    sql = "SELECT study_uid, patient_correction FROM studies WHERE patient_correction IS NOT NULL"
    return {uid: PatientCorrection.model_validate_json(text) for uid, text in store.execute(sql)}


def add_patient_correction(store: Store, study_uid: str, correction: PatientCorrection) -> None:
    """Apply `correction` to the study's row, on top of any previous one."""
    store.execute(
        "UPDATE studies SET patient_id = :patient_id, issuer = :issuer, "
        "patient_name = coalesce(:patient_name, patient_name), "
        "accession_number = coalesce(:accession_number, accession_number), "
        "patient_correction = json_patch(coalesce(patient_correction, '{}'), :patch) "
        "WHERE study_uid = :study_uid",
        correction.model_dump()
        | {"patch": correction.model_dump_json(exclude_none=True), "study_uid": study_uid},
    )


def list_conflicting_patients(store: Store, study_uid: str) -> list[PatientCorrection]:
    """Return the other patients that the study's instances have named, resolved or not."""
    sql = "SELECT patient FROM patient_conflicts WHERE study_uid = ? ORDER BY rowid"
    rows = store.execute(sql, (study_uid,))
    return [PatientCorrection.model_validate_json(patient) for (patient,) in rows]


def add_conflict(store: Store, study_uid: str, patient: PatientCorrection) -> None:
    store.execute(
        "INSERT OR IGNORE INTO patient_conflicts VALUES (?, ?, ?, ?, 1)",
        (study_uid, patient.patient_id, patient.issuer, patient.model_dump_json()),
    )


def close_conflicts(store: Store, study_uid: str, selected: PatientCorrection) -> None:
    store.execute(
        "DELETE FROM patient_conflicts WHERE study_uid = ? AND patient_id = ? AND issuer = ?",
        (study_uid, selected.patient_id, selected.issuer),
    )
    store.execute("UPDATE patient_conflicts SET is_open = 0 WHERE study_uid = ?", (study_uid,))


def list_merges(
    store: Store, patient_ids: Collection[str] | None = None
) -> dict[IssuedId, MergeRule]:
    """Return the rule of each retired ID, or only of those in `patient_ids`."""
    sql = "SELECT old_patient_id, old_issuer, patient, is_forced FROM patient_merges"
    if patient_ids is None:
        rows = store.execute(sql)
    else:
        sql += " WHERE old_patient_id IN (SELECT value FROM json_each(?))"
        rows = store.execute(sql, (json.dumps(list(patient_ids)),))
    return {
        (old_id, old_issuer): MergeRule(
            PatientCorrection.model_validate_json(patient), bool(forced)
        )
        for old_id, old_issuer, patient, forced in rows
    }


def find_merge(store: Store, patient_id: str, issuer: str) -> MergeRule | None:
    return list_merges(store, [patient_id]).get((patient_id, issuer))


def get_surviving_id(store: Store, patient_id: str, issuer: str) -> IssuedId:
    merge = find_merge(store, patient_id, issuer)
    return merge.survivor.issued_id if merge else (patient_id, issuer)


def add_merge(store: Store, old: IssuedId, merge: MergeRule) -> int:
    """Record `merge`, move the clinical values of `old`, and return their count."""
    new, patient_json = merge.survivor.issued_id, merge.survivor.model_dump_json(exclude_none=True)
    # A merge in the opposite direction is replaced, and chains are shortened to one step.
    store.execute("DELETE FROM patient_merges WHERE old_patient_id = ? AND old_issuer = ?", new)
    for table in ("patient_merges", "patient_conflicts"):
        store.execute(
            f"UPDATE OR REPLACE {table} SET patient_id = ?, issuer = ?, "
            "patient = json_patch(patient, ?) WHERE patient_id = ? AND issuer = ?",
            (*new, patient_json, *old),
        )
    sql = "REPLACE INTO patient_merges VALUES (?, ?, ?, ?, ?, ?)"
    store.execute(sql, (*old, *new, patient_json, merge.is_forced))
    return store.execute(
        "UPDATE clinical_values SET patient_id = ?, issuer = ?, "
        "birth_date = iif(birth_date IS NULL, NULL, coalesce(?, birth_date)) "
        "WHERE patient_id = ? AND issuer = ?",
        (*new, merge.survivor.birth_date, *old),
    ).rowcount


def delete_merged_conflicts(store: Store, patient_id: str) -> None:
    """Delete the conflicts whose two IDs a merge into `patient_id` has made one."""
    store.execute(
        "DELETE FROM patient_conflicts AS conflict WHERE patient_id = ? AND EXISTS ("
        "SELECT 1 FROM studies WHERE study_uid = conflict.study_uid "
        "AND patient_id = conflict.patient_id "
        "AND (issuer = conflict.issuer OR '' IN (issuer, conflict.issuer)))",
        (patient_id,),
    )


def get_known_issuers(store: Store, patient_id: str) -> set[str]:
    """Return the issuers of `patient_id` in studies and clinical values."""
    sql = (
        "SELECT issuer FROM studies WHERE patient_id = :id "
        "UNION SELECT issuer FROM clinical_values WHERE patient_id = :id"
    )
    return {issuer for (issuer,) in store.execute(sql, {"id": patient_id})}


def list_retired_ids(store: Store, patient_id: str, issuer: str | None) -> list[str]:
    """Return the IDs that were merged into the patient. `issuer=None` matches any."""
    sql = f"SELECT DISTINCT old_patient_id FROM patient_merges WHERE {_IS_PATIENT_SQL}"
    return [old_id for (old_id,) in store.execute(sql, {"id": patient_id, "issuer": issuer})]


def list_patient_conflicts(store: Store, patient_id: str, issuer: str | None) -> dict[str, bool]:
    """Map each study with a conflict that names the patient to whether that conflict is open."""
    sql = (
        f"SELECT study_uid, max(is_open) FROM patient_conflicts WHERE {_IS_PATIENT_SQL} GROUP BY 1"
    )
    return dict(store.execute(sql, {"id": patient_id, "issuer": issuer}).fetchall())


def list_conflict_issuers(store: Store, patient_id: str) -> set[str]:
    """Return the issuers under which conflicts, resolved or not, name `patient_id`."""
    sql = "SELECT issuer FROM patient_conflicts WHERE patient_id = ?"
    return {issuer for (issuer,) in store.execute(sql, (patient_id,))}


def delete_patient_references(store: Store, patient_id: str, issuer: str | None) -> None:
    """Delete the merges and conflicts that name the patient."""
    parameters = {"id": patient_id, "issuer": issuer}
    is_old_patient = "old_patient_id = :id AND old_issuer IN ('', coalesce(:issuer, old_issuer))"
    sql = f"DELETE FROM patient_merges WHERE {_IS_PATIENT_SQL} OR {is_old_patient}"
    store.execute(sql, parameters)
    store.execute(f"DELETE FROM patient_conflicts WHERE {_IS_PATIENT_SQL}", parameters)
