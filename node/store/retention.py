"""Deletion of expired images, and of the files that a crash leaves."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

import structlog
from filelock import Timeout

from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import (
    STUDY_SUBDIRECTORIES,
    TEMP_DIRECTORY_NAME,
    Store,
    hash_study_uid,
)

log = structlog.get_logger()

# A newer file may belong to an instance whose index row is not yet committed.
_IN_FLIGHT_SECONDS = 3600

_EXPIRED_STUDY_SQL = """
    SELECT study_uid FROM studies WHERE has_images AND stored_at < ?
      AND NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.study_uid = studies.study_uid)
      AND NOT EXISTS (SELECT 1 FROM outbox INDEXED BY outbox_by_study
                      WHERE outbox.study_uid = studies.study_uid AND state = 'pending')
    LIMIT 1
"""


def prune_expired_images(store: Store, retention_days: float) -> bool:
    """Delete the images of one expired study, and return whether there was one.

    A study expires `retention_days` after storage, if it has no job or pending delivery.
    """
    cutoff = (time.time() - retention_days * 86400,)
    if not store.execute(_EXPIRED_STUDY_SQL, cutoff).fetchone():
        return False
    # If a backup holds the lock, the next poll retries.
    with suppress(Timeout), store.get_files_lock().acquire(blocking=False):
        with store.atomic():
            if not (row := store.execute(_EXPIRED_STUDY_SQL, cutoff).fetchone()):
                return False
            paths_to_delete = _unindex_images(store, row[0])
        for path in paths_to_delete:
            delete_path(path)
        with suppress(OSError):
            store.get_study_directory("images", row[0]).rmdir()
        log.info("images deleted", study=row[0])
        return True
    return False


def _unindex_images(store: Store, study_uid: str) -> list[Path]:
    """Unindex a study's images and derived series, and return the paths to delete.

    The findings, SEG, summary, PDF and SR are retained.
    """
    sql = "SELECT file FROM instances WHERE study_uid = ? AND file IS NOT NULL"
    paths_to_delete = [store.directory / file for (file,) in store.execute(sql, (study_uid,))]
    for kind in ("subtraction", "kinetics"):
        paths_to_delete += store.get_study_directory("results", study_uid).glob(f"*/{kind}-*")
    paths_to_delete += [
        path
        for path in store.get_study_directory("images", study_uid).glob("*")
        if path.is_dir() or _is_orphaned_file(path)
    ]
    store.execute("UPDATE instances SET file = NULL WHERE study_uid = ?", (study_uid,))
    store.execute("UPDATE analyses SET subtractions = NULL WHERE study_uid = ?", (study_uid,))
    store.execute("UPDATE studies SET has_images = 0 WHERE study_uid = ?", (study_uid,))
    record_audit_event(store, NODE_ACTOR, "images deleted", study_uid)
    return paths_to_delete


def remove_orphaned_files(store: Store) -> None:
    """Delete the files left by deletions, retrievals and backups that a crash interrupted."""
    delete_path(store.directory / "fetching")
    with suppress(Timeout), store.get_files_lock().acquire(blocking=False):
        delete_path(store.directory / TEMP_DIRECTORY_NAME)
        for (study_uid,) in store.execute("SELECT study_uid FROM studies WHERE NOT has_images"):
            delete_path(store.get_study_directory("images", study_uid))


def find_unindexed_directories(store: Store) -> list[Path]:
    """Return the study directories that the database lacks, as after it was replaced."""
    directories = [
        path for name in STUDY_SUBDIRECTORIES for path in (store.directory / name).glob("*/")
    ]
    indexed_names = {
        hash_study_uid(uid) for (uid,) in store.execute("SELECT study_uid FROM studies")
    }
    return [path for path in directories if path.name not in indexed_names and any(path.glob("*"))]


def _is_orphaned_file(path: Path) -> bool:
    try:
        return path.stat().st_mtime < time.time() - _IN_FLIGHT_SECONDS
    except FileNotFoundError:
        return False


def delete_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
