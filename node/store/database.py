"""The node's SQLite database, its data directory, and the lock on that directory."""

import hashlib
import sqlite3
import sys
from collections.abc import Generator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from models.errors import PrognodeError
from node.files import get_free_space_mb
from node.store.reserve import release_reserve_if_full


@contextmanager
def _block_imports(*modules: str) -> Generator[None]:
    unloaded_modules = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unloaded_modules))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in unloaded_modules:
            del sys.modules[name]


# sqlite-utils imports these if available, which would triple the startup time of `status`.
with _block_imports("pandas", "numpy"):
    from sqlite_utils import Database, Migrations

DATABASE_NAME = "prognode.db"
# The subdirectories that hold one directory of patient files per study.
STUDY_SUBDIRECTORIES = ("images", "results")
# Holds the temporary files of a backup or a restore. Using it requires the files lock.
TEMP_DIRECTORY_NAME = "incomplete"

migrations = Migrations("prognode")


@migrations()
def first_schema(db: Database) -> None:
    db.executescript(files("node.store").joinpath("schema.sql").read_text(encoding="utf-8"))


@migrations()
def second_schema(db: Database) -> None:
    db.executescript(files("node.store").joinpath("schema_2.sql").read_text(encoding="utf-8"))


# The number of migrations, stored as the database's user_version.
SCHEMA_VERSION = 2

_DATABASE_LOST_MESSAGE = (
    "the database was deleted or replaced while in use: stop the node and restore it"
)


class StoreError(PrognodeError):
    """The data directory is unusable, or does not contain the requested record."""


class Store(Database):
    """A database connection for one thread at a time. Closed on context exit."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.models_directory = directory / "models"
        connection = sqlite3.connect(
            directory / DATABASE_NAME, timeout=60, isolation_level=None, check_same_thread=False
        )
        super().__init__(connection, execute_plugins=False, recursive_triggers=False)
        self._database_paths = directory / DATABASE_NAME, directory / f"{DATABASE_NAME}-wal"
        self._file_ids: list[int] | None = None

    def __enter__(self) -> Self:
        return self

    @contextmanager
    def atomic(self) -> Generator[Database]:
        """Run a transaction that acquires the write lock first, so that its reads stay valid."""
        if self.conn.in_transaction:
            yield self
            return
        self.conn.execute("BEGIN IMMEDIATE")
        try:
            yield self
            self.verify_files()
            self.commit()
        finally:
            self.rollback()

    def verify_files(self) -> None:
        """Raise `StoreError` if the database was deleted, replaced or emptied since the first call.

        SQLite continues to commit to a deleted file, so the data would be lost without an error.
        """
        try:
            database_stat, log_stat = (path.stat() for path in self._database_paths)
        except FileNotFoundError:
            raise StoreError(_DATABASE_LOST_MESSAGE) from None
        file_ids = [database_stat.st_ino, log_stat.st_ino]
        self._file_ids = self._file_ids or file_ids
        if file_ids != self._file_ids or not database_stat.st_size:
            raise StoreError(_DATABASE_LOST_MESSAGE)

    def get_study_directory(self, subdirectory: str, study_uid: str) -> Path:
        """Return the directory of `study_uid` under `subdirectory` ("images" or "results").

        The name is a hash of the UID, which prevents path traversal.
        """
        return self.directory / subdirectory / hash_study_uid(study_uid)

    def to_relative_path(self, path: Path) -> str:
        """Return `path` relative to the data directory, so that the directory is relocatable."""
        return path.relative_to(self.directory).as_posix()

    def get_files_lock(self) -> FileLock:
        """Return the lock that file deletion requires. A backup holds it to block deletion."""
        return FileLock(self.directory / "files.lock", mode=0o600)


def hash_study_uid(study_uid: str) -> str:
    return hashlib.sha256(study_uid.encode()).hexdigest()[:24]


def open_store(data_dir: Path, *, create: bool = True) -> Store:
    """Open the database in `data_dir`, and migrate it to `SCHEMA_VERSION`."""
    path = data_dir / DATABASE_NAME
    try:
        if not path.exists() or not path.stat().st_size:
            _require_no_patient_files(data_dir)
            if not create:
                raise StoreError(f"{data_dir} holds no database. `prognode serve` makes one.")
            create_private_directory(data_dir)
            path.touch(mode=0o600)
        release_reserve_if_full(data_dir)
        store = Store(data_dir)
        _migrate_database(store)
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            store.execute(f"PRAGMA {pragma}")
        store.verify_files()
    except (OSError, sqlite3.DatabaseError) as error:
        is_full = data_dir.is_dir() and get_free_space_mb(data_dir) < 1
        cause = "the disk is full. Free a few megabytes on it." if is_full else error
        raise StoreError(f"{path} cannot be opened: {cause}") from None
    return store


def _require_no_patient_files(data_dir: Path) -> None:
    """Refuse to create a database beside files that it would not index."""
    if any(any((data_dir / name).glob("*")) for name in STUDY_SUBDIRECTORIES):
        raise StoreError(
            f"{data_dir / DATABASE_NAME} is missing or empty, but {data_dir} holds patient files. "
            "Restore a backup into an empty directory, or delete images/ and results/ and send the "
            "studies again."
        )


def create_private_directory(data_dir: Path) -> None:
    """Create `data_dir` with mode 0700.

    A directory with other contents or another owner keeps its mode; new files are still private.
    """
    data_dir.mkdir(parents=True, exist_ok=True)
    if all(path.name in ("models", "segmenters") for path in data_dir.iterdir()):
        with suppress(PermissionError):
            data_dir.chmod(0o700)


def _migrate_database(store: Store) -> None:
    (version,) = store.execute("PRAGMA user_version").fetchone()
    if version > SCHEMA_VERSION:
        store.close()
        raise StoreError(
            f"The database in {store.directory} is from a newer release of Prognode "
            f"(schema {version}; this release supports {SCHEMA_VERSION}). Upgrade to open it."
        )
    # A database restored from an SQL dump has its schema version, but not its journal mode.
    if version < SCHEMA_VERSION or store.journal_mode != "wal":
        with store.get_files_lock():
            store.enable_wal()
            with store.atomic():
                migrations.apply(store)
                store.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


@contextmanager
def acquire_node_lock(data_dir: Path, timeout_seconds: float = 1) -> Generator[None]:
    """Hold the lock that allows one node per `data_dir`.

    The OS releases it when the process exits. The default `timeout_seconds` exceeds the time for
    which `is_node_running` holds it.
    """
    lock = FileLock(data_dir / "node.lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=timeout_seconds)
    except Timeout:
        raise StoreError(f"Another node is running on {data_dir}.") from None
    try:
        yield
    finally:
        lock.release()


def is_node_running(data_dir: Path) -> bool:
    try:
        with acquire_node_lock(data_dir, timeout_seconds=0):
            return False
    except StoreError:
        return True
