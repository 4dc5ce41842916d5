import json
import os
import re
import subprocess
import sys
import tomllib

from pydicom import uid

from node.config.loader import load_config
from tests.support.environment import PROJECT_ROOT, find_free_port, find_program, wait_until
from tests.support.network import (
    make_config,
    make_dataset,
    make_peer,
    run_dcmtk,
    run_storage_scp,
    save_datasets,
)
from tests.support.orthanc import start_orthanc

DEPLOY_DIRECTORY = PROJECT_ROOT / "deploy"


def run_compose(*arguments, **variables):
    command = [
        find_program("docker-compose"),
        "--file",
        DEPLOY_DIRECTORY / "compose.yaml",
        *arguments,
    ]
    environment = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_compose_requires_password_and_binds_loopback():
    assert "ORTHANC_PASSWORD" in run_compose("config").stderr
    process = run_compose("config", "--services", ORTHANC_PASSWORD="x")
    assert sorted(process.stdout.split()) == ["orthanc", "prognode", "viewer"], process.stderr
    published = re.findall(r"- (\S*\d+:\d+)\n", (DEPLOY_DIRECTORY / "compose.yaml").read_text())
    assert published and all(port.startswith("127.0.0.1:") for port in published)


def test_node_and_orthanc_configs_match():
    config = load_config(DEPLOY_DIRECTORY / "compose.toml")
    orthanc = json.loads((DEPLOY_DIRECTORY / "orthanc" / "orthanc.json").read_text())
    node, (pacs,) = orthanc["DicomModalities"]["prognode"], config.peers
    assert (node["AET"], node["Port"]) == (config.node.ae_title, config.node.port)
    assert (pacs.ae_title, pacs.port) == (orthanc["DicomAet"], orthanc["DicomPort"])


def test_dockerfile_copies_packages_and_drops_root():
    dockerfile = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    copied = set(" ".join(re.findall(r"^COPY (?!--)(.*) \S+$", dockerfile, re.M)).split())
    allowed = re.findall(
        r"^!(.*)", (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text(), re.M
    )
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())
    assert copied == set(allowed) and all((PROJECT_ROOT / name).exists() for name in copied)
    assert copied > set(project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"])
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == ["10001"]


def test_systemd_unit_is_valid_and_hardened(tmp_path):
    unit, analyze = tmp_path / "prognode.service", find_program("systemd-analyze")
    text = (DEPLOY_DIRECTORY / unit.name).read_text()
    unit.write_text(text.replace("/opt/prognode/bin/prognode", sys.executable))
    verified = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    # The threshold is ten times the exposure score.
    security_command = [analyze, "security", "--offline=true", "--threshold=20", unit]
    process = subprocess.run(security_command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout


def test_orthanc_forwards_images_and_edited_segs_but_not_results(tmp_path):
    def create_series(number, modality, sop_class=uid.MRImageStorage):
        return make_dataset(
            sop_class, SeriesInstanceUID=f"1.{number}", Modality=modality, Manufacturer="Prognode"
        )

    def get_job_states():
        return sorted(job["State"] for job in orthanc.request("GET", "/jobs?expand").json())

    def is_stable():
        return all(item["IsStable"] for item in orthanc.request("GET", "/series?expand").json())

    early, ct = create_series(1, "MR"), create_series(2, "CT", uid.CTImageStorage)
    results = [create_series(3, "SEG", uid.SegmentationStorage), create_series(4, "MR")]
    edited = create_series(5, "SEG", uid.SegmentationStorage)
    port, rule = find_free_port(), tmp_path / "forward.lua"
    rule.write_text((DEPLOY_DIRECTORY / "orthanc" / rule.name).read_text())
    with start_orthanc(tmp_path, LuaScripts=[str(rule)], StableAge=1) as orthanc:
        orthanc.add_modality("prognode", "PROGNODE", port)
        run_dcmtk(
            "storescu", orthanc.port, files=save_datasets(tmp_path, early, ct), called_ae="ORTHANC"
        )
        wait_until(
            lambda: get_job_states() == ["Failure"], "sending to fail while the node is down"
        )

        with run_storage_scp(
            make_config(node={"port": port}, peers=[make_peer("ORTHANC")])
        ) as node:
            as_node = {"calling_ae": "PROGNODE", "called_ae": "ORTHANC"}
            sent = run_dcmtk(
                "storescu", orthanc.port, "-R", files=save_datasets(tmp_path, *results), **as_node
            )
            assert sent.returncode == 0
            wait_until(is_stable, "the results to become stable")
            orthanc.upload_files(save_datasets(tmp_path, edited))
            wait_until(lambda: get_job_states() == ["Success"] * 2, "the retry and the edited SEG")

    arrived = sorted(instance.sop_instance_uid for instance in node.received)
    assert arrived == sorted([early.SOPInstanceUID, edited.SOPInstanceUID])
