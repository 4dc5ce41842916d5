"""The index of received files."""

import time
from pathlib import Path
from typing import NamedTuple

from node.store.database import Store
from node.store.studies import StudyOrigin
from pipelines.findings import StudyIdentity


class StudyFiles(NamedTuple):
    # Without rejected instances.
    paths: list[Path]
    # The number of MR, PET and SEG instances ever received and not rejected.
    input_count: int
    # Whether any of those has a file.
    has_input_files: bool
    # Whether retention has deleted any of those, or the node never stored the images.
    is_incomplete: bool
    # Increases with each such instance that is received or rejected.
    revision: int
    # The revision at the last completed analysis job, or None if there was none.
    processed_revision: int | None


class StudyAdmission(NamedTuple):
    """The columns of a study that admission of an instance reads."""

    patient_id: str = ""
    issuer: str = ""
    origin: StudyOrigin = "live"
    urgent: bool = False
    instances: int = 0
    bytes: int = 0
    has_images: bool = False


class IndexedInstance(NamedTuple):
    study_uid: str
    # None once retention has deleted the file.
    path: Path | None
    checksum: int | None


def find_study_admission(store: Store, study_uid: str) -> StudyAdmission | None:
    sql = f"SELECT {', '.join(StudyAdmission._fields)} FROM studies WHERE study_uid = ?"
    row = store.execute(sql, (study_uid,)).fetchone()
    return row and StudyAdmission(*row)


def find_instance(store: Store, sop_instance_uid: str) -> IndexedInstance | None:
    sql = "SELECT study_uid, file, checksum FROM instances WHERE sop_instance_uid = ?"
    row = store.execute(sql, (sop_instance_uid,)).fetchone()
    return row and IndexedInstance(row[0], row[1] and store.directory / row[1], row[2])


def set_origin(store: Store, study_uid: str, origin: StudyOrigin) -> None:
    sql = "UPDATE studies SET origin = ?, has_unstored_inputs = 0 WHERE study_uid = ?"
    store.execute(sql, (origin, study_uid))


def mark_study_urgent(store: Store, study_uid: str) -> None:
    store.execute("UPDATE studies SET urgent = 1 WHERE study_uid = ?", (study_uid,))


def add_study(store: Store, study_uid: str, origin: StudyOrigin) -> None:
    now = time.time()
    store.execute(
        "INSERT INTO studies (study_uid, origin, received_at, changed_at, has_images) "
        "VALUES (?, ?, ?, ?, 0)",
        (study_uid, origin, now, now),
    )


def set_study_identity(store: Store, study_uid: str, identity: StudyIdentity) -> None:
    store.execute(
        "UPDATE studies SET patient_name = ?, study_date = ?, study_time = ?, "
        "accession_number = ?, description = ?, urgent = urgent OR ? WHERE study_uid = ?",
        (
            identity.patient_name,
            identity.study_date and identity.study_date.isoformat(),
            identity.study_time,
            identity.accession_number,
            identity.description,
            identity.urgent,
            study_uid,
        ),
    )


def set_patient(store: Store, study_uid: str, patient_id: str, issuer: str) -> None:
    sql = "UPDATE studies SET patient_id = ?, issuer = ? WHERE study_uid = ?"
    store.execute(sql, (patient_id, issuer, study_uid))


def set_pipeline(store: Store, study_uid: str, pipeline: str | None, reportable: bool) -> None:
    """Set the study's `pipeline`. A study with an SR stays reportable, to allow replacement."""
    sql = "UPDATE studies SET pipeline = ?, reportable = version > 0 OR ? WHERE study_uid = ?"
    store.execute(sql, (pipeline, reportable, study_uid))


def add_instance(
    store: Store,
    study_uid: str,
    sop_instance_uid: str,
    path: Path,
    size_bytes: int,
    analyzable: bool,
    checksum: int,
) -> None:
    store.execute(
        "REPLACE INTO instances VALUES (?, ?, ?, ?, ?)",
        (sop_instance_uid, study_uid, analyzable, store.to_relative_path(path), checksum),
    )
    store.execute(
        "UPDATE studies SET instances = instances + 1, bytes = bytes + :size, has_images = 1, "
        "stored_at = :now, changed_at = :now WHERE study_uid = :uid",
        {"size": size_bytes, "now": time.time(), "uid": study_uid},
    )


def restore_instance(
    store: Store, study_uid: str, sop_instance_uid: str, path: Path, checksum: int
) -> None:
    """Set `path` as the file of an indexed instance whose file was deleted or damaged."""
    sql = "UPDATE instances SET file = ?, checksum = ? WHERE sop_instance_uid = ?"
    store.execute(sql, (store.to_relative_path(path), checksum, sop_instance_uid))
    sql = "UPDATE studies SET has_images = 1, stored_at = ? WHERE study_uid = ?"
    store.execute(sql, (time.time(), study_uid))


def is_issued_instance(store: Store, sop_instance_uid: str) -> bool:
    sql = "SELECT 1 FROM issued WHERE sop_instance_uid = ?"
    return store.execute(sql, (sop_instance_uid,)).fetchone() is not None


def is_known_instance(store: Store, sop_instance_uid: str) -> bool:
    return bool(find_instance(store, sop_instance_uid)) or is_issued_instance(
        store, sop_instance_uid
    )


def add_rejected_instances(store: Store, study_uid: str, series_by_uid: dict[str, str]) -> int:
    """Record the rejected instances that the node did not issue; return how many are new."""
    return store.conn.executemany(
        "INSERT OR IGNORE INTO rejected_instances SELECT :study, :uid, :series "
        "WHERE NOT EXISTS (SELECT 1 FROM issued WHERE sop_instance_uid = :uid)",
        [
            {"study": study_uid, "uid": uid, "series": series}
            for uid, series in series_by_uid.items()
        ],
    ).rowcount


def get_rejected_instances(store: Store, study_uid: str) -> dict[str, str]:
    """Map the UID of each rejected instance of the study to its series UID."""
    sql = "SELECT sop_instance_uid, series_uid FROM rejected_instances WHERE study_uid = ?"
    return dict(store.execute(sql, (study_uid,)).fetchall())


def is_rejected_instance(store: Store, study_uid: str, sop_instance_uid: str) -> bool:
    sql = "SELECT 1 FROM rejected_instances WHERE study_uid = ? AND sop_instance_uid = ?"
    return store.execute(sql, (study_uid, sop_instance_uid)).fetchone() is not None


def set_retracted(store: Store, study_uid: str, is_retracted: bool) -> None:
    sql = "UPDATE studies SET is_retracted = ? WHERE study_uid = ?"
    store.execute(sql, (is_retracted, study_uid))


def is_study_retracted(store: Store, study_uid: str) -> bool:
    sql = "SELECT 1 FROM studies WHERE study_uid = ? AND is_retracted"
    return store.execute(sql, (study_uid,)).fetchone() is not None


def get_study_files(store: Store, study_uid: str) -> StudyFiles:
    rows = store.execute(
        "SELECT sop_instance_uid, file, analysable, inputs_seen "
        "FROM instances JOIN studies USING (study_uid) WHERE study_uid = ? ORDER BY 1",
        (study_uid,),
    ).fetchall()
    rejected = get_rejected_instances(store, study_uid)
    files = [(file, analyzable) for uid, file, analyzable, _ in rows if uid not in rejected]
    input_files = [file for file, analyzable in files if analyzable]
    return StudyFiles(
        paths=[store.directory / file for file, _ in files if file],
        input_count=len(input_files),
        has_input_files=any(input_files),
        is_incomplete=not rows or None in input_files,
        # Counts no row of a rejected instance, since another study may take that row over.
        revision=len(input_files) + 2 * len(rejected),
        processed_revision=rows[0][3] if rows else None,
    )


def list_non_analyzable_files(store: Store, study_uid: str) -> list[Path]:
    sql = "SELECT file FROM instances WHERE study_uid = ? AND NOT analysable AND file IS NOT NULL"
    return [store.directory / file for (file,) in store.execute(sql, (study_uid,))]


def has_study_inputs(store: Store, study_uid: str) -> bool:
    """Return whether the node has had MR, PET or SEG instances of the study, or replayed it."""
    sql = (
        "SELECT 1 FROM studies WHERE study_uid = :uid AND (origin != 'live' "
        "OR EXISTS (SELECT 1 FROM instances WHERE study_uid = :uid AND analysable))"
    )
    return store.execute(sql, {"uid": study_uid}).fetchone() is not None


def mark_inputs_processed(store: Store, study_uid: str, study_files: StudyFiles) -> None:
    # `inputs_seen` stays NULL, which marks a replayed study, until its first image arrives.
    if study_files.processed_revision is None and not study_files.input_count:
        return
    store.execute(
        "UPDATE studies SET inputs_seen = ? WHERE study_uid = ?",
        (study_files.revision, study_uid),
    )
