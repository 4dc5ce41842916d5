"""A stream of studies, while the node and its workers are killed and the PACS fails.

Run as `python -m benchmarks.soak --kills 1000`. A sender never repeats an acknowledged instance, so
any instance that the node loses is detected.
"""

import contextlib
import math
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import pydicom
import typer

from benchmarks.soak_processes import ForkedNode, run_unreliable_pacs
from node.config.loader import Config
from node.config.network import PeerSettings
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.scanner import GeneratedStudy, Visit
from node.errors import DeliveryError
from node.network.dimse.scu import StorageScu
from node.store.database import Store
from node.store.status import is_store_idle
from node.store.studies import find_study
from tests.support.node_process import SENDER_AE_TITLE, NodeProcess
from tests.support.orthanc import OrthancServer, filter_current_reports, start_orthanc

STALL_TIMEOUT_SECONDS = 300
POLL_INTERVAL_SECONDS = 0.05
MAX_KILL_DELAY_SECONDS = 0.3
# A study has five events: its analysis, its report and three deliveries.
MIN_EVENTS_PER_KILL = 0.6
# Orthanc is down for the first `OUTAGE_KILL_COUNT` of every `OUTAGE_PERIOD` kills.
OUTAGE_KILL_COUNT, OUTAGE_PERIOD = 3, 50
NODE_SETTINGS = {
    "workers": 2,
    "quiet_seconds": 0.3,
    # A study is killed many times in a row, through no fault of its own.
    "attempts": 1000,
    "log_level": "error",
}
FAULTS = (
    "stalls",
    "instances lost",
    "studies stuck",
    "studies set aside",
    "studies without exactly one current SR",
    "result objects missing from the PACS",
)
_PROGRESS_SQL = "SELECT count(*) FROM audit WHERE action IN ('analysed', 'reported', 'delivered')"


class StudyFeed:
    """Sends new studies, so that `sender_count` are being received or processed."""

    def __init__(self, directory: Path, node: NodeProcess, sender_count: int) -> None:
        self._directory, self._node, self._sender_count = directory, node, sender_count
        self._executor, self._stop_event = ThreadPoolExecutor(sender_count), threading.Event()
        self.studies: list[GeneratedStudy] = []
        self.futures: list[Future[int]] = []

    def is_sending(self) -> bool:
        return not all(future.done() for future in self.futures)

    def refill(self, store: Store) -> None:
        unfinished_uids = {uid for (uid,) in store.execute("SELECT study_uid FROM jobs")} | {
            study.study_uid
            for study, future in zip(self.studies, self.futures, strict=True)
            if not future.done()
        }
        for _ in range(self._sender_count - len(unfinished_uids)):
            self.studies.append(study := _generate_study(self._directory, len(self.studies)))
            arguments = self._node, study.paths, self._stop_event
            self.futures.append(self._executor.submit(_send_until_acknowledged, *arguments))

    def close(self) -> None:
        self._stop_event.set()
        self._executor.shutdown()


def run_soak(directory: Path, senders: int, kills: int, seed: int) -> Counter[str]:
    rng, counts = random.Random(seed), Counter[str]()
    with contextlib.ExitStack() as exit_stack:
        orthanc = exit_stack.enter_context(start_orthanc(directory / "orthanc"))
        port = exit_stack.enter_context(run_unreliable_pacs(orthanc, seed, counts))
        pacs = {"name": "pacs", "ae_title": "PACS", "host": "127.0.0.1", "port": port}
        node = ForkedNode(
            directory / "node",
            peers=[pacs | {"send_results": True}],
            node=NODE_SETTINGS,
            console={"enabled": False},
            hl7={"enabled": False},
        )
        node.start()
        try:
            with contextlib.closing(StudyFeed(directory / "studies", node, senders)) as feed:
                for index in range(kills):
                    if index % OUTAGE_PERIOD in (0, OUTAGE_KILL_COUNT):
                        counts["Orthanc stops"] += _toggle_orthanc(orthanc)
                    if not _wait_for_progress(node, feed, index * MIN_EVENTS_PER_KILL):
                        counts["stalls"] += 1
                        break
                    time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
                    counts.update(_list_activities(node, feed))
                    counts[_kill_random_process(node, rng)] += 1
                if orthanc.process.poll() is not None:
                    orthanc.start()
                _wait_for_progress(node, feed, math.inf)
        finally:
            node.stop()
        counts["sends interrupted"] = sum(future.result() for future in feed.futures)
        for study in feed.studies:
            counts.update(_verify_study(node, orthanc, study))
    counts["processor seconds: node and workers"] = round(node.get_processor_seconds())
    counts["processor seconds: senders and PACS"] = round(sum(psutil.Process().cpu_times()[:4]))
    return counts


def _generate_study(directory: Path, index: int) -> GeneratedStudy:
    visit = Visit(patient_id=f"SOAK-{index}")
    spec = BreastStudy(visit, plane="sagittal", breasts="left", pixel_mm=3, slice_mm=7, seed=index)
    return write_breast_study(directory / str(index), spec)


def _send_until_acknowledged(
    node: NodeProcess, paths: list[Path], stop_event: threading.Event
) -> int:
    """Send `paths` until all are acknowledged, and return the number of interruptions."""
    peer = PeerSettings(name="node", ae_title=node.ae_title, host="127.0.0.1", port=node.port)
    destination = StorageScu(peer, Config.model_validate({"node": {"ae_title": SENDER_AE_TITLE}}))
    interruptions = 0
    while not stop_event.is_set():
        try:
            destination.send(paths)
            break
        except DeliveryError as error:
            paths = [path for path in paths if path not in error.delivered]
            interruptions += 1
            stop_event.wait(0.2)
    return interruptions


def _toggle_orthanc(orthanc: OrthancServer) -> bool:
    was_running = orthanc.process.poll() is None
    (orthanc.stop if was_running else orthanc.start)()
    return was_running


def _list_activities(node: NodeProcess, feed: StudyFeed) -> list[str]:
    """Return the name of the counter of each activity that a kill would now interrupt."""
    with node.open_store() as store:
        running_kinds = {kind for (kind,) in store.execute("SELECT kind FROM jobs WHERE running")}
        activities = {
            "kills while receiving": feed.is_sending(),
            "kills while analysing": "analyse" in running_kinds,
            "kills while reporting": "report" in running_kinds,
            "kills with deliveries pending": store.table("outbox").count_where("state = 'pending'"),
        }
    return [name for name, is_active in activities.items() if is_active] or ["kills while idle"]


def _kill_random_process(node: NodeProcess, rng: random.Random) -> str:
    """Kill the node, or with equal probability a worker, if one is on or awaiting a processor."""
    if rng.random() < 0.5:
        with contextlib.suppress(psutil.NoSuchProcess):
            if workers := [
                worker for worker in node.list_workers() if worker.status() == psutil.STATUS_RUNNING
            ]:
                rng.choice(workers).kill()
                return "workers killed"
    node.stop(signal.SIGKILL)
    node.start()
    return "nodes killed"


def _wait_for_progress(node: NodeProcess, feed: StudyFeed, event_count: float) -> bool:
    """Wait until there were `event_count` events in total, and return False on a stall.

    Counting events lets studies finish between kills on a slow machine. With infinity, this sends
    no new study and waits until all work is done. The connection is closed on return, so that a
    restarted node has to recover the write-ahead log.
    """
    with node.open_store() as store:
        last_count = store.execute(_PROGRESS_SQL).fetchone()[0]
        deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if event_count < math.inf:
                feed.refill(store)
            if (count := store.execute(_PROGRESS_SQL).fetchone()[0]) > last_count:
                last_count, deadline = count, time.monotonic() + STALL_TIMEOUT_SECONDS
            if count >= event_count or (not feed.is_sending() and is_store_idle(store)):
                return True
            time.sleep(POLL_INTERVAL_SECONDS)
    return False


def _verify_study(
    node: NodeProcess, orthanc: OrthancServer, study: GeneratedStudy
) -> dict[str, int]:
    with node.open_store() as store:
        row = find_study(store, study.study_uid)
        sql = "SELECT sop_instance_uid, file FROM instances WHERE study_uid = ?"
        stored_files = dict(store.execute(sql, [study.study_uid]))
    lost_count = 0
    for sent in map(pydicom.dcmread, study.paths):
        file = node.data_dir / stored_files.get(sent.SOPInstanceUID, "none")
        lost_count += not (file.exists() and pydicom.dcmread(file).PixelData == sent.PixelData)
    result = node.get_result(study.study_uid)
    objects = result.objects if result else []
    datasets = orthanc.find_datasets(StudyInstanceUID=study.study_uid)
    reports = filter_current_reports([item for item in datasets if item.Modality == "SR"])
    expected_uids = [item.sop_instance_uid for item in objects if item.kind == "sr"] or None
    return {
        "studies": 1,
        "instances acknowledged": len(study.paths),
        "instances lost": lost_count,
        "studies stuck": not row or row.state not in ("done", "failed"),
        "studies without exactly one current SR": [item.SOPInstanceUID for item in reports]
        != expected_uids,
        "result objects missing from the PACS": len(
            {
                item.sop_instance_uid
                for item in objects
                if item.kind in node.config.peers[-1].objects
            }
            - {item.SOPInstanceUID for item in datasets}
        ),
        "studies with their lesion reported": bool(row and row.priority == "high"),
        "studies set aside": bool(row and row.state == "failed"),
        "SRs replaced after a gap in sending": max(row.version - 1, 0) if row else 0,
    }


def main(kills: int = 50, senders: int = 4, seed: int = 1) -> None:
    with tempfile.TemporaryDirectory() as directory:
        counts = run_soak(Path(directory), senders, kills, seed)
        print(f"{kills} kills, {senders} senders, seed {seed}")
        for name, count in sorted(counts.items()):
            print(f"{name:42} {int(count):6}", flush=True)
    raise typer.Exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    typer.run(main)
