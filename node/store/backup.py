"""Online backup and restore of a node's complete state as one tar file."""

import os
import shutil
import sqlite3
import tarfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from node.files import fsync_paths, secure_directory
from node.store.audit import record_audit_event
from node.store.database import (
    DATABASE_NAME,
    TEMP_DIRECTORY_NAME,
    Store,
    StoreError,
    create_private_directory,
    open_store,
)
from node.store.restores import record_restore

_BACKUP_DIRECTORIES = ("models", "segmenters", "results", "images")


def create_backup(store: Store, output_path: Path, actor: str) -> int:
    """Write a backup to `output_path`, and return the number of missing image files.

    Indexed files are immutable, and the files lock prevents their deletion during the backup.
    """
    if output_path.exists():
        raise StoreError(f"{output_path} already exists. Specify a new output path.")
    if store.directory.resolve() in output_path.resolve().parents:
        raise StoreError(f"The backup path {output_path} must be outside data_dir.")
    try:
        with (
            store.get_files_lock(),
            _use_temp_directory(store.directory) as temp_directory,
            _create_backup_file(output_path) as output_file,
        ):
            snapshot_path = temp_directory / DATABASE_NAME
            with closing(sqlite3.connect(snapshot_path)) as snapshot_connection:
                store.conn.backup(snapshot_connection)
                # A manually deleted file must not make the backup unrestorable.
                missing_uids = _find_missing_images(snapshot_connection, store.directory)
                with snapshot_connection:
                    sql = "UPDATE instances SET file = NULL WHERE sop_instance_uid = ?"
                    snapshot_connection.executemany(sql, zip(missing_uids))
            with tarfile.open(fileobj=output_file, mode="w", dereference=True) as archive:
                for name in _BACKUP_DIRECTORIES:
                    _add_files(archive, store, name)
                # The database is added last, so that a truncated archive lacks it and is rejected.
                archive.add(snapshot_path, DATABASE_NAME)
    except (OSError, sqlite3.OperationalError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StoreError(f"{output_path} cannot be written: {cause}.") from None
    record_audit_event(store, actor, "backed up")
    return len(missing_uids)


@contextmanager
def _use_temp_directory(data_dir: Path) -> Iterator[Path]:
    """Yield an empty directory. If this process is killed, the node or `erase` deletes it."""
    directory = data_dir / TEMP_DIRECTORY_NAME
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(mode=0o700)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _create_backup_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that has no name until it is complete, so that a kill leaves no patient data."""
    partial_path = path.with_name(f".{path.name}.partial")
    partial_path.unlink(missing_ok=True)
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except OSError:
        # NFS and some other file systems have no unnamed files.
        descriptor = os.open(partial_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
            if partial_path.exists():
                partial_path.rename(path)
            else:
                os.link(f"/proc/self/fd/{descriptor}", path, follow_symlinks=True)
    finally:
        partial_path.unlink(missing_ok=True)
    fsync_paths([path.parent])


def _find_missing_images(database: sqlite3.Connection, directory: Path) -> list[str]:
    rows = database.execute("SELECT sop_instance_uid, file FROM instances WHERE file IS NOT NULL")
    return [uid for uid, file in rows if not (directory / file).is_file()]


def _add_files(archive: tarfile.TarFile, store: Store, name: str) -> None:
    for directory, _, file_names in os.walk(store.directory / name):
        for path in (Path(directory, name) for name in sorted(file_names)):
            # A file deleted concurrently is a duplicate or a temporary file, and is not indexed.
            with suppress(FileNotFoundError):
                archive.add(path, store.to_relative_path(path))


def restore_backup(backup_path: Path, data_dir: Path, actor: str) -> None:
    if any(path.name not in ("lost+found", TEMP_DIRECTORY_NAME) for path in data_dir.glob("*")):
        raise StoreError(f"{data_dir} is not empty. Stop the node and move its contents.")
    create_private_directory(data_dir)
    with _use_temp_directory(data_dir) as extracted_directory:
        try:
            with tarfile.open(backup_path, "r:") as archive:
                archive.extractall(extracted_directory, filter="data")
        except (tarfile.TarError, OSError) as error:
            cause = getattr(error, "strerror", None) or "it is not a complete backup"
            raise StoreError(f"{backup_path} cannot be restored: {cause}.") from None
        _verify_restored_data(extracted_directory, backup_path, actor)
        secure_directory(extracted_directory)
        for path in sorted(
            extracted_directory.iterdir(), key=lambda path: path.name == DATABASE_NAME
        ):
            path.rename(data_dir / path.name)
    fsync_paths([data_dir])


def _verify_restored_data(directory: Path, backup_path: Path, actor: str) -> None:
    if not (directory / DATABASE_NAME).is_file():
        raise StoreError(f"{backup_path} cannot be restored: it is not a complete backup.")
    with open_store(directory) as store:
        if _find_missing_images(store.conn, directory):
            raise StoreError(f"{backup_path} cannot be restored: images are missing from it.")
        record_restore(store)
        record_audit_event(store, actor, "restored")
