"""A `prognode serve` subprocess on free loopback ports."""

import contextlib
import json
import signal
import subprocess
import sys

import httpx2
import psutil
import tomli_w

from node.config.loader import load_config
from node.store.database import open_store
from node.store.results import get_current_result
from node.store.status import is_store_idle
from tests.support.environment import find_free_port, find_program, run_prognode, wait_until

SENDER_AE_TITLE = "SCANNER"


class NodeProcess:
    """A node subprocess. `sections` are config tables, merged over the test defaults.

    `orthanc` becomes the peer "pacs", with the overrides in `pacs`, and gets the modality
    "prognode".
    """

    ae_title = "PROGNODE"

    def __init__(self, directory, orthanc=None, pacs=None, peers=(), **sections):
        self.directory, self.orthanc = directory, orthanc
        self.port, self.hl7_port, self.console_port = (
            find_free_port(),
            find_free_port(),
            find_free_port(),
        )
        self.url = f"http://127.0.0.1:{self.console_port}"
        peers = [{"name": "scanner", "ae_title": SENDER_AE_TITLE, "host": "127.0.0.1"}, *peers]
        if orthanc:
            address = {"ae_title": orthanc.ae_title, "host": "127.0.0.1", "port": orthanc.port}
            peers.append({"name": "pacs", "send_results": True} | address | (pacs or {}))
            orthanc.add_modality("prognode", self.ae_title, self.port)
        defaults = {
            "node": {
                "port": self.port,
                "quiet_seconds": 1,
                # Long enough not to expire between two files on a loaded machine.
                "give_up_seconds": 600,
                "retry_seconds": 0.2,
                "longest_retry_seconds": 1,
                "worker_niceness": 0,
                "min_free_mb": 0,
            },
            "hl7": {"enabled": True, "port": self.hl7_port},
            "console": {"port": self.console_port},
        }
        merged_sections = {name: table | sections.pop(name, {}) for name, table in defaults.items()}
        directory.mkdir(parents=True, exist_ok=True)
        self.config_path, self.log_path = directory / "config.toml", directory / "node.log"
        self.config_path.write_text(tomli_w.dumps(merged_sections | sections | {"peers": peers}))
        self.config = load_config(self.config_path)
        self.data_dir = self.config.node.data_dir
        self.process = None

    def start(self):
        self.log_path.touch()
        start_count = len(self.read_log_events("started"))
        command = [sys.executable, "-m", "node", "serve", "--config", self.config_path]
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
        self.wait_until(
            lambda: len(self.read_log_events("started")) > start_count, "the node to start"
        )

    def stop(self, signal_number=signal.SIGTERM):
        if self.process:
            self.process.send_signal(signal_number)
            return self.process.wait()
        return None

    def list_workers(self):
        children = psutil.Process(self.process.pid).children()
        workers = []
        for child in children:
            with contextlib.suppress(psutil.Error):
                workers += [child] if "--multiprocessing-fork" in child.cmdline() else []
        return workers

    def read_log_events(self, name):
        """Return the log entries whose event is `name`."""
        lines = self.log_path.read_text().splitlines()
        entries = [json.loads(line) for line in lines if line[:1] + line[-1:] == "{}"]
        return [entry for entry in entries if entry["event"] == name]

    def run_command(self, *arguments, **options):
        """Run `prognode ARGUMENTS` with this node's config."""
        return run_prognode(*arguments, "--config", self.config_path, **options)

    def get(self, path):
        return httpx2.get(self.url + path, trust_env=False, timeout=180)

    def build_storescu_command(self, paths, *options):
        """Build the DCMTK storescu command that sends `paths` as the peer "scanner"."""
        ae_title_options = ["-aet", SENDER_AE_TITLE, "-aec", self.ae_title]
        return [
            find_program("storescu"),
            *ae_title_options,
            *options,
            "127.0.0.1",
            str(self.port),
            *paths,
        ]

    def send_files(self, paths):
        subprocess.run(self.build_storescu_command(paths, "--required"), check=True)

    def open_store(self):
        return open_store(self.data_dir)

    def get_result(self, study_uid):
        with self.open_store() as store:
            return get_current_result(store, study_uid)

    def wait_until(self, condition, description):
        def check_condition():
            assert self.process.poll() is None, self.log_path.read_text()
            return condition()

        return wait_until(check_condition, description, timeout_seconds=400)

    def wait_until_idle(self):
        """Wait until every received study is reported and every result delivered."""
        with self.open_store() as store:
            self.wait_until(lambda: is_store_idle(store), "the node to finish its work")


@contextlib.contextmanager
def start_node(directory, orthanc=None, **options):
    node = NodeProcess(directory, orthanc, **options)
    try:
        node.start()
        yield node
    finally:
        node.stop()
