"""An in-process node whose jobs are run explicitly, without sockets or workers."""

import io
import socket
import threading
from dataclasses import replace
from datetime import date
from functools import partial

import pydicom

from node.config.loader import Config
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.scanner import Visit
from node.network.instance import CStoreRequest, parse_instance
from node.scheduler.handlers import handle_job, handle_worker_job
from node.scheduler.runner import JobRunner
from node.store import outbox
from node.store.database import open_store
from node.store.results import get_current_result
from node.store.studies import find_study
from node.workflow.fetch_job import fetch_priors
from node.workflow.ingest import InstanceIngestor
from node.workflow.metrics import NodeMetrics

SMALL_STUDY_SPEC = BreastStudy(plane="sagittal", breasts="left", pixel_mm=3, slice_mm=5)
PACS_SETTINGS = {"name": "pacs", "ae_title": "PACS", "host": "127.0.0.1", "send_results": True}
RIS_SETTINGS = {"name": "ris", "host": "127.0.0.1", "port": 2576}


def write_small_study(directory, radius=14, base_spec=SMALL_STUDY_SPEC, **visit):
    """Write a breast study, by default dated today and with one tumor of `radius` mm."""
    masses = (Mass(radii=(radius, radius, radius)),) if radius else ()
    spec = replace(base_spec, visit=Visit(**{"study_date": date.today()} | visit), masses=masses)
    return write_breast_study(directory, spec)


def read_with_overrides(path, **attributes):
    dataset = pydicom.dcmread(path)
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def create_secondary_capture(path):
    """Create a Secondary Capture instance in the study of the file at `path`."""
    return read_with_overrides(
        path,
        SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage,
        SOPInstanceUID=pydicom.uid.generate_uid(),
        SeriesInstanceUID=pydicom.uid.generate_uid(),
        Modality="OT",
    )


class NodeHarness:
    def __init__(self, directory, node=None, **sections):
        settings = {"data_dir": directory, "quiet_seconds": 0, "give_up_seconds": 600}
        settings |= {"min_free_mb": 0} | (node or {})
        # Bound but not listening, so the default PACS refuses every connection.
        self._pacs_socket = socket.socket()
        self._pacs_socket.bind(("127.0.0.1", 0))
        peers = [PACS_SETTINGS | {"port": self._pacs_socket.getsockname()[1]}]
        self.config = Config.model_validate({"node": settings, "peers": peers} | sections)
        self.ingestor = InstanceIngestor(self.config)
        self.store = open_store(directory)
        self.metrics = NodeMetrics(self.config)
        self.handlers = {
            "analyse": partial(handle_worker_job, self.config),
            "fetch": partial(handle_job, self.config, partial(fetch_priors, None)),
            "report": partial(handle_worker_job, self.config),
        }

    def close(self):
        self._pacs_socket.close()
        self.ingestor.close()
        self.store.close()

    def receive_instances(self, *items):
        """Ingest `items` (paths or data sets), and return the outcome of each."""
        return [self.ingestor.ingest_instance(self.build_instance(item)) for item in items]

    def build_instance(self, item):
        dataset = item if isinstance(item, pydicom.Dataset) else pydicom.dcmread(item)
        buffer = io.BytesIO()
        dataset.save_as(buffer, enforce_file_format=True)
        transfer_syntax = dataset.file_meta.TransferSyntaxUID
        request = CStoreRequest(dataset.SOPClassUID, dataset.SOPInstanceUID, transfer_syntax)
        peer, limits = self.config.peers[0], self.config.limits
        return parse_instance(memoryview(buffer.getvalue()), request, peer, limits)

    def run_jobs(self, kind):
        """Run every due job of `kind`, and return whether there was any."""
        job_runner = JobRunner(
            self.config, kind, self.handlers[kind], self.metrics, threading.Event()
        )
        return len(list(iter(lambda: job_runner.run_next_job(self.store), False))) > 0

    def run_until_idle(self):
        while any([self.run_jobs(kind) for kind in self.handlers]):  # noqa: C419
            pass

    def run_deferred_jobs(self):
        """Run until idle, including a report that waits for a `fetch` job."""
        self.run_until_idle()
        self.advance_time(1)
        self.run_until_idle()

    def receive_and_process(self, *items):
        self.receive_instances(*items)
        self.run_until_idle()

    def advance_time(self, seconds):
        """Simulate elapsed time by subtracting `seconds` from the stored timestamps."""
        self.store.execute(
            "UPDATE jobs SET due = due - :s, requested_at = requested_at - :s", {"s": seconds}
        )
        self.store.execute("UPDATE studies SET stored_at = stored_at - ?", [seconds])
        self.store.execute("UPDATE outbox SET due = due - ?", [seconds])

    def mark_all_delivered(self):
        self.store.execute("UPDATE outbox SET state = 'delivered', delivered_at = unixepoch()")

    def get_study_row(self, study):
        return find_study(self.store, study.study_uid)

    def get_result(self, study):
        return get_current_result(self.store, study.study_uid)

    def list_deliveries(self, study, kind=None):
        rows = outbox.list_deliveries(self.store, study.study_uid)
        return [row for row in rows if kind in (None, row.kind)]

    def list_files(self, subdirectory="images"):
        return sorted((self.store.directory / subdirectory).rglob("*.dcm"))
