"""A lost database, a clock that is set, a full disk, and interrupted or blocked commands."""

import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import datetime, timedelta

import pytest

from node.scheduler.polling import Scheduler
from node.service import Node
from node.store import outbox
from node.store.backup import create_backup, restore_backup
from node.store.database import DATABASE_NAME, StoreError, open_store
from node.store.erasure import erase_patient, erase_study
from tests.support.environment import PROJECT_ROOT, require, wait_until
from tests.support.network import associate_with_node, make_config, make_dataset, send_store_request


@pytest.fixture(autouse=True)
def disable_workers(monkeypatch):
    monkeypatch.setattr(Scheduler, "_add_worker", lambda *_: None)


def make_node_config(data_dir):
    settings = {"port": 0, "data_dir": data_dir, "min_free_mb": 0}
    return make_config(node=settings, console={"enabled": False})


def send_image(node):
    with associate_with_node(node.port) as association:
        return send_store_request(association, make_dataset()).Status


def list_files_containing(directory, text):
    # Another process reads the files: closing one here would release SQLite's locks on it.
    command = ["grep", "--recursive", "--files-with-matches", text, directory]
    return subprocess.run(command, capture_output=True, text=True).stdout.splitlines()


def replace_with_copy(path):
    shutil.copy(path, path.with_name("copy")).rename(path)


DATABASE_FAULTS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "replaced": replace_with_copy,
    "log deleted": lambda path: path.with_name(f"{path.name}-wal").unlink(),
    "directory deleted": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("fault", DATABASE_FAULTS)
def test_running_node_refuses_images_after_database_loss(tmp_path, fault):
    with Node(make_node_config(tmp_path / "data")) as node:
        assert (send_image(node), node.get_health_problems()) == (0, [])
        DATABASE_FAULTS[fault](tmp_path / "data" / DATABASE_NAME)
        if fault == "directory deleted":
            # Any command creates a new database in an empty directory.
            open_store(tmp_path / "data").close()
        image_paths = set(tmp_path.rglob("*.dcm"))
        assert send_image(node) == 0xA700
        assert set(tmp_path.rglob("*.dcm")) == image_paths
        assert "database was deleted or replaced" in node.get_health_problems()[0]


def test_transaction_fails_if_database_is_deleted_before_commit(harness):
    with pytest.raises(StoreError, match="deleted or replaced"), harness.store.atomic():
        (harness.store.directory / DATABASE_NAME).unlink()


@pytest.mark.parametrize("fault", ["deleted", "emptied"])
def test_node_does_not_start_beside_unindexed_patient_files(tmp_path, fault):
    with Node(make_node_config(tmp_path)) as node:
        send_image(node)
    DATABASE_FAULTS[fault](tmp_path / DATABASE_NAME)
    for _ in range(2):
        with (
            pytest.raises(StoreError, match="holds patient files"),
            Node(make_node_config(tmp_path)),
        ):
            pass


def test_erase_deletes_unindexed_files(harness):
    patient_ids = {"1.1": "P1", "1.2": "P1", "1.3": "P2", "1.4": "P3"}
    harness.receive_instances(
        *(make_dataset(StudyInstanceUID=uid, PatientID=name) for uid, name in patient_ids.items())
    )
    harness.store.execute("DELETE FROM studies")
    assert erase_patient(harness.store, "P1", None, "tester") == (2, 0)
    assert erase_study(harness.store, "1.3", "tester") == 1
    assert [path.parent for path in harness.list_files()] == [
        harness.store.get_study_directory("images", "1.4")
    ]


def test_erase_reports_blocked_checkpoint_and_completes_when_repeated(harness, monkeypatch):
    monkeypatch.setattr("node.store.erasure.CHECKPOINT_TIMEOUT_SECONDS", 0)
    harness.receive_instances(make_dataset(PatientName="Zebedee^Quill"))
    directory = harness.store.directory
    with closing(sqlite3.connect(directory / DATABASE_NAME, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM studies").fetchall()
        with pytest.raises(StoreError, match="run this command again"):
            erase_patient(harness.store, "P1", None, "tester")
    assert list_files_containing(directory, "Zebedee")
    with pytest.raises(StoreError, match="holds nothing"):
        erase_patient(harness.store, "P1", None, "tester")
    assert not list_files_containing(directory, "Zebedee")


def test_killed_backup_leaves_no_patient_data(harness, tmp_path):
    harness.receive_instances(make_dataset(PatientName="Zebedee^Quill", size=256))
    (output_directory := tmp_path / "backups").mkdir()
    script = f"""
import os, tarfile
from pathlib import Path
from node.store.backup import create_backup
from node.store.database import open_store
tarfile.TarFile.close = lambda _: os.kill(os.getpid(), 9)
create_backup(open_store(Path("{harness.store.directory}")), Path("{output_directory}/b.tar"), "t")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=PROJECT_ROOT).returncode == -9
    assert not list(output_directory.iterdir())
    erase_patient(harness.store, "P1", None, "tester")
    assert not list_files_containing(tmp_path, "Zebedee")


def test_leftovers_of_backup_and_restore_are_replaced(harness, tmp_path, monkeypatch):
    harness.receive_instances(make_dataset())
    # Opening a directory for writing fails, as O_TMPFILE does on NFS.
    monkeypatch.setattr("os.O_TMPFILE", 0)
    (tmp_path / ".backup.tar.partial").write_text("left by a killed backup")
    create_backup(harness.store, tmp_path / "backup.tar", "tester")
    assert (tmp_path / "backup.tar").stat().st_mode & 0o077 == 0
    assert not list(tmp_path.glob(".*"))
    # As left by a restore that was killed.
    (tmp_path / "restored/incomplete/images").mkdir(parents=True)
    restore_backup(tmp_path / "backup.tar", tmp_path / "restored", "tester")
    assert len(list(tmp_path.glob("restored/images/*/*.dcm"))) == 1


@pytest.mark.parametrize("step_days", [-1, 3650])
def test_scheduler_continues_after_clock_step(harness, monkeypatch, step_days):
    class SteppedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=step_days)

    polls = threading.Semaphore(0)
    with Scheduler(harness.config, harness.metrics, None) as scheduler:
        scheduler._add_polling_task(lambda store: polls.release(), 0.05)
        scheduler.start()
        assert polls.acquire(timeout=30)
        for module in ("apscheduler.schedulers.base", "node.scheduler.polling"):
            monkeypatch.setattr(f"{module}.datetime", SteppedDatetime)
        time.sleep(0.3)
        while polls.acquire(blocking=False):
            pass
        assert all(polls.acquire(timeout=30) for _ in range(3))


def test_work_received_under_fast_clock_becomes_due(harness, study, monkeypatch):
    get_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: get_time() + 86400)
        harness.receive_instances(*study.paths)
        outbox.enqueue_delivery(harness.store, study.study_uid, "ris", 1, "hl7", "MSH")
    assert not harness.run_jobs("analyse")
    assert not outbox.get_next_delivery(harness.store, "ris")
    with Scheduler(harness.config, harness.metrics, None) as scheduler:
        scheduler.start()
        wait_until(lambda: outbox.get_next_delivery(harness.store, "ris"), "the delivery", 30)
    harness.run_until_idle()
    assert harness.get_study_row(study).version == 1


def run_node_on_full_disk(directory):
    """Run in a mount namespace in which `directory` is a small file system."""
    Scheduler._add_worker = lambda *_: None
    config = make_node_config(directory / "data")
    with Node(config) as node:
        assert send_image(node) == 0
        wait_until((directory / "data/reserve").exists, "the reserve", 30)
    with open_store(config.node.data_dir) as store:
        store.execute("DELETE FROM jobs")
        store.execute("UPDATE studies SET stored_at = 0")
    with pytest.raises(OSError, match="No space"):
        (directory / "filler").write_bytes(bytes(64 * 2**20))
    with Node(config):
        wait_until(lambda: not list(directory.rglob("*.dcm")), "the image to be pruned", 30)


def test_node_starts_and_prunes_on_full_disk(tmp_path):
    mount_command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=48m none "$0" && "$@"',
        tmp_path,
    ]
    can_mount = shutil.which("unshare") and not subprocess.run([*mount_command, "true"]).returncode
    require(can_mount, "an unprivileged user cannot mount a tmpfs")
    script = f"import pathlib, {__name__} as m; m.run_node_on_full_disk(pathlib.Path('{tmp_path}'))"
    subprocess.run([*mount_command, sys.executable, "-c", script], cwd=PROJECT_ROOT, check=True)
