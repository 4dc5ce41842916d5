"""An Orthanc server on loopback: in Docker if available, otherwise Debian's package."""

import contextlib
import functools
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx2
import pydicom

from tests.support.environment import find_free_port, find_program, require, wait_until

DOCKER_IMAGE = "jodogne/orthanc-plugins:1.12.4"
DEBIAN_PLUGIN_PATH = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"
DOCKER_PLUGIN_PATH = "/usr/local/share/orthanc/plugins/libOrthancDicomWeb.so"


@functools.cache
def is_docker_available():
    if not shutil.which("docker"):
        return False
    return subprocess.run(["docker", "info"], capture_output=True).returncode == 0


class OrthancServer:
    ae_title = "ORTHANC"

    def __init__(self, directory, **settings):
        self.directory = directory
        self.port, self.http_port = find_free_port(), find_free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.http = httpx2.Client(base_url=self.url, timeout=180, trust_env=False)
        self.settings = {
            "StorageDirectory": str(directory / "storage"),
            "IndexDirectory": str(directory / "storage"),
            "DicomAet": self.ae_title,
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "RemoteAccessAllowed": False,
            "DicomModalitiesInDatabase": True,
            "DicomScuTimeout": 120,
            "Plugins": [DOCKER_PLUGIN_PATH if is_docker_available() else DEBIAN_PLUGIN_PATH],
            "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
        } | settings
        self.process = None

    def start(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        config_path = self.directory / "orthanc.json"
        config_path.write_text(json.dumps(self.settings))
        if is_docker_available():
            user, mount = f"{os.getuid()}:{os.getgid()}", f"{self.directory}:{self.directory}"
            command = [
                "docker",
                "run",
                "--rm",
                "--network=host",
                "-u",
                user,
                "-v",
                mount,
                DOCKER_IMAGE,
            ]
        else:
            command = [find_program("Orthanc")]
            require(Path(DEBIAN_PLUGIN_PATH).exists(), "orthanc-dicomweb is not installed")
        with (self.directory / "orthanc.log").open("ab") as log_file:
            self.process = subprocess.Popen(
                [*command, config_path], stdout=log_file, stderr=log_file
            )
        wait_until(self._is_ready, "Orthanc to start")

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None, (self.directory / "orthanc.log").read_text()
        with contextlib.suppress(httpx2.TransportError):
            return self.http.get("/system").is_success

    def request(self, method, path, **options):
        return self.http.request(method, path, **options).raise_for_status()

    def add_modality(self, name, ae_title, port):
        modality = {"AET": ae_title, "Host": "127.0.0.1", "Port": port}
        self.request("PUT", f"/modalities/{name}", json=modality)

    def upload_files(self, paths):
        """Store the files at `paths`, and return the Orthanc IDs of their studies."""
        responses = [
            self.request("POST", "/instances", content=path.read_bytes()) for path in paths
        ]
        return sorted({response.json()["ParentStudy"] for response in responses})

    def send_resources(self, modality, resources):
        """Send `resources` (studies, series or instances) to `modality` by synchronous C-STORE."""
        self.request("POST", f"/modalities/{modality}/store", json={"Resources": resources})

    def find_datasets(self, **query):
        """Return the instances that match `query`, such as `Modality="SR"`."""
        find_response = self.request(
            "POST", "/tools/find", json={"Level": "Instance", "Query": query}
        )
        file_responses = [
            self.request("GET", f"/instances/{instance_id}/file")
            for instance_id in find_response.json()
        ]
        return [
            pydicom.dcmread(io.BytesIO(file_response.content)) for file_response in file_responses
        ]


@contextlib.contextmanager
def start_orthanc(directory, **settings):
    server = OrthancServer(directory, **settings)
    try:
        server.start()
        yield server
    finally:
        server.stop()
        server.http.close()


def find_current_reports(orthanc, study_uid):
    return filter_current_reports(orthanc.find_datasets(StudyInstanceUID=study_uid, Modality="SR"))


def filter_current_reports(reports):
    """Return the `reports` that no other references as its predecessor."""
    replaced_uids = {
        reference.ReferencedSOPInstanceUID
        for report in reports
        for study in report.get("PredecessorDocumentsSequence", ())
        for series in study.ReferencedSeriesSequence
        for reference in series.ReferencedSOPSequence
    }
    return [report for report in reports if report.SOPInstanceUID not in replaced_uids]
