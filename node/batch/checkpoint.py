"""On-disk index and checkpoints of a batch run, for resumption and bounded memory use."""

import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from models.files import write_atomically
from node.batch.errors import BatchError
from node.network.query import StudyRecord
from node.store.results import StudyAnalysis
from node.store.studies import MAX_STUDIES_PER_PATIENT
from node.workflow.history import is_mri_candidate
from pipelines.findings import FrozenRecord

DATABASE_NAME = "ledger.db"
FORMAT_VERSION = 1

_SCHEMA_SQL = f"""
CREATE TABLE IF NOT EXISTS listed (container TEXT PRIMARY KEY, run INTEGER);
CREATE TABLE IF NOT EXISTS parts (container TEXT, study_uid TEXT, part TEXT);
CREATE INDEX IF NOT EXISTS parts_by_container ON parts (container);
CREATE INDEX IF NOT EXISTS parts_by_study ON parts (study_uid);
CREATE TABLE IF NOT EXISTS studies (
    study_uid TEXT PRIMARY KEY, patient TEXT, moment TEXT, is_mri INTEGER, record TEXT,
    chosen INTEGER, failure TEXT
);
CREATE INDEX IF NOT EXISTS studies_in_order ON studies (patient, moment, study_uid);
CREATE TABLE IF NOT EXISTS done (study_uid TEXT PRIMARY KEY, key TEXT, analysed TEXT, product TEXT);
PRAGMA user_version = {FORMAT_VERSION};
"""


class StudyPart(NamedTuple):
    """The files of one study in one directory, zip file, manifest or remote archive."""

    record: StudyRecord
    kind: str
    location: str
    file_names: tuple[str, ...]
    # The sum over a study's parts changes when its files do, regardless of their partitioning.
    fingerprint: int
    # The `ManifestRow` of a part whose kind is "manifest".
    manifest_row_json: str = ""


class BatchEntry(NamedTuple):
    record: StudyRecord
    # False for a study that is processed only as the baseline of a later one.
    is_selected: bool
    # False if the patient ID is empty or a placeholder, and so links no other data.
    is_linked: bool
    failure: str | None


_PART_ADAPTER, _RECORD_ADAPTER = TypeAdapter(StudyPart), TypeAdapter(StudyRecord)
_ANALYSIS_ADAPTER = TypeAdapter(StudyAnalysis)


class CheckpointStore:
    """The SQLite checkpoint database of a batch run. Thread-safe."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._run_number = 1 + (self._fetch_one("SELECT max(run) FROM listed")[0] or 0)

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def reuse_container(self, container: str) -> bool:
        """Mark `container` as current, and return whether a previous run indexed it."""
        with self._begin_transaction() as db:
            sql = "UPDATE listed SET run = ? WHERE container = ?"
            return db.execute(sql, (self._run_number, container)).rowcount > 0

    def save_parts(self, container: str, parts: Iterable[StudyPart]) -> None:
        rows = ((container, part.record.study_uid, _PART_ADAPTER.dump_json(part)) for part in parts)
        with self._begin_transaction() as db:
            db.execute("DELETE FROM parts WHERE container = ?", (container,))
            db.executemany("INSERT INTO parts VALUES (?, ?, ?)", rows)
            db.execute("REPLACE INTO listed VALUES (?, ?)", (container, self._run_number))

    def get_parts(self, study_uid: str) -> list[StudyPart]:
        rows = self._fetch_all("SELECT part FROM parts WHERE study_uid = ?", study_uid)
        parts = (_PART_ADAPTER.validate_json(part) for (part,) in rows)
        return sorted(parts, key=lambda part: (part.location, part.file_names))

    def select_studies(
        self, selector: Callable[[list[StudyPart]], tuple[StudyRecord, bool]]
    ) -> None:
        """Rebuild the study table from the parts indexed by this run.

        `selector` returns a study's merged record, and whether the study is selected.
        """
        with self._begin_transaction() as db:
            stale_containers_sql = "SELECT container FROM listed WHERE run < ?"
            db.execute(
                f"DELETE FROM parts WHERE container IN ({stale_containers_sql})",
                (self._run_number,),
            )
            db.execute("DELETE FROM listed WHERE run < ?", (self._run_number,))
            db.execute("DELETE FROM studies")
            for (study_uid,) in db.execute("SELECT DISTINCT study_uid FROM parts"):
                record, is_selected = selector(self.get_parts(study_uid))
                sort_key = f"{record.study_date or date.max} {record.study_time}"
                row = (
                    study_uid,
                    record.patient_id or study_uid,
                    sort_key,
                    is_mri_candidate(record),
                )
                sql = "INSERT INTO studies VALUES (?, ?, ?, ?, ?, ?, NULL)"
                db.execute(sql, (*row, _RECORD_ADAPTER.dump_json(record), is_selected))
            db.execute(
                "UPDATE studies SET patient = study_uid WHERE patient IN "
                "(SELECT patient FROM studies GROUP BY patient HAVING sum(is_mri) > ?)",
                (MAX_STUDIES_PER_PATIENT,),
            )
            selected_patients_sql = "SELECT patient FROM studies WHERE chosen"
            db.execute(f"DELETE FROM studies WHERE patient NOT IN ({selected_patients_sql})")

    def exclude_studies(self, study_uids: Iterable[str]) -> None:
        with self._begin_transaction() as db:
            db.executemany("DELETE FROM studies WHERE study_uid = ?", zip(study_uids))

    def count_studies_and_patients(self) -> tuple[int, int]:
        """Return the number of studies to process, and the number of their patients."""
        return self._fetch_one("SELECT count(*), count(DISTINCT patient) FROM studies")

    def iter_patients(self, sort_key: Callable[[str], str] = str) -> Iterator[list[BatchEntry]]:
        """Yield the entries of each patient ID, oldest study first."""
        sql = (
            "SELECT record, chosen, patient != study_uid, failure FROM studies WHERE patient = ? "
            "ORDER BY moment, study_uid"
        )
        patient_keys = [
            patient_key
            for (patient_key,) in self._fetch_all("SELECT DISTINCT patient FROM studies")
        ]
        for patient_key in sorted(patient_keys, key=sort_key):
            yield [
                BatchEntry(
                    _RECORD_ADAPTER.validate_json(record),
                    bool(is_selected),
                    bool(is_linked),
                    failure,
                )
                for record, is_selected, is_linked, failure in self._fetch_all(sql, patient_key)
            ]

    def get_analysis(self, checkpoint_key: str, input_key: str) -> StudyAnalysis | None:
        """Return the saved analysis, if `input_key` is the digest of its files and settings."""
        sql = "SELECT analysed FROM done WHERE study_uid = ? AND key = ?"
        row = self._fetch_one(sql, checkpoint_key, input_key)
        return _ANALYSIS_ADAPTER.validate_json(row[0]) if row else None

    def get_output[Output: FrozenRecord](
        self, checkpoint_key: str, output_type: type[Output]
    ) -> Output | None:
        row = self._fetch_one("SELECT product FROM done WHERE study_uid = ?", checkpoint_key)
        return output_type.model_validate_json(row[0]) if row and row[0] else None

    def save_checkpoint(
        self,
        checkpoint_key: str,
        input_key: str,
        analysis: StudyAnalysis,
        output: FrozenRecord | None,
    ) -> None:
        analysis_json = _ANALYSIS_ADAPTER.dump_json(analysis._replace(subtractions_directory=None))
        row = (checkpoint_key, input_key, analysis_json, output.model_dump_json() if output else "")
        with self._begin_transaction() as db:
            db.execute("REPLACE INTO done VALUES (?, ?, ?, ?)", row)

    def mark_failed(self, study_uid: str, reason: str) -> None:
        with self._begin_transaction() as db:
            db.execute("UPDATE studies SET failure = ? WHERE study_uid = ?", (reason, study_uid))

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connection:
            yield self._connection

    def _fetch_one(self, sql: str, *parameters: object) -> Any:
        return next(iter(self._fetch_all(sql, *parameters)), None)

    def _fetch_all(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(sql, parameters).fetchall()


@contextmanager
def open_checkpoint_store(directory: Path) -> Iterator[CheckpointStore]:
    """Open the checkpoint store in `directory`, locked against concurrent runs.

    The directory is created with mode 0700, because it contains patient identifiers.
    """
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(directory / "lock", blocking=False).acquire()
    except Timeout:
        raise BatchError(f"Another run is using {directory}.") from None
    except OSError as error:
        raise BatchError(f"{directory} cannot be created: {error.strerror}.") from None
    path = directory / DATABASE_NAME
    try:
        with lock, closing(_connect_database(path)) as checkpoints:
            yield checkpoints
    except sqlite3.DatabaseError as error:
        raise BatchError(f"The checkpoint database {path} cannot be used: {error}.") from None


def move_checkpoint_store(source: Path, target: Path) -> None:
    """Move the checkpoint store in `source`, if there is one, replacing any in `target`."""
    if not (source / DATABASE_NAME).is_file():
        return
    try:
        with open_checkpoint_store(source) as checkpoints:
            # Closing merges the write-ahead log into the database.
            checkpoints.close()
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with write_atomically(target) as temporary_path:
                temporary_path.mkdir(mode=0o700)
                shutil.copy(source / DATABASE_NAME, temporary_path)
        shutil.rmtree(source)
    except OSError as error:
        raise BatchError(f"{source} cannot be moved to {target}: {error.strerror}.") from None


def _connect_database(path: Path) -> CheckpointStore:
    db = sqlite3.connect(path, check_same_thread=False)
    try:
        # With exclusive locking, write-ahead logging also works on a network file system.
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise BatchError(f"{path.parent} was created by a newer release. Upgrade Prognode.")
        db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_SCHEMA_SQL}")
        return CheckpointStore(db)
    except BaseException:
        db.close()
        raise
