"""`prognode demo`: a round trip of synthetic studies between a PACS and a node."""

import shutil
import sys
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path

import pydicom
from PIL import Image

from models.errors import PrognodeError
from node.config.loader import Config, load_config
from node.demo.breast import write_breast_study
from node.demo.cohort import ensure_empty_directory
from node.demo.pacs import DemoPacs
from node.demo.scanner import GeneratedStudy
from node.demo.scenarios import build_clinical_csv, build_scenarios
from node.listings import format_worklist
from node.logs import configure_logging
from node.results.sections import format_report_lines
from node.service import Node
from node.store import users
from node.store.database import is_node_running, open_store
from node.store.results import get_current_result
from node.store.studies import list_worklist_studies
from node.workflow.clinical_import import import_clinical_table, load_import_table

IDLE_TIMEOUT_SECONDS = 600
CONFIG_MARKER = "# Written by `prognode demo`, which replaces this folder when it runs again.\n"
DEMO_CONFIG = f'{CONFIG_MARKER}[node]\ndata_dir = "data"\n'


def run_demo(output_directory: Path, echo: Callable[[str], None]) -> None:
    configure_logging("error")
    _reset_directory(output_directory)
    config, today = load_config(output_directory / "config.toml"), date.today()
    (output_directory / "clinical.csv").write_text(build_clinical_csv(today), encoding="utf-8")
    table = load_import_table(output_directory / "clinical.csv", config, None, None)
    echo(f"Clinical values: {import_clinical_table(table, config, 'demo')}")
    studies = []
    with (
        DemoPacs(output_directory / "pacs") as pacs,
        Node(_build_demo_config(config, pacs)) as node,
    ):
        for number, scenario in enumerate(build_scenarios(today), 1):
            studies.append(
                write_breast_study(output_directory / "studies" / str(number), scenario.study)
            )
            echo(f"Sending {scenario.title} by C-STORE: {len(studies[-1].paths)} generated images.")
            pacs.send_instances(studies[-1].paths, node.port)
        _wait_until_idle(node)
    echo(
        f"The PACS got {sum(map(len, pacs.received_paths.values()))} objects back, in "
        f"{output_directory / 'pacs'}."
    )
    _print_report(config, studies[0], echo)
    for name, study in (("outline.png", studies[0]), ("follow-up.png", studies[1])):
        _save_summary(pacs.received_paths[study.study_uid], output_directory / name)
    echo(
        f"\nPictures of the outline: {output_directory / 'outline.png'} and "
        f"{output_directory / 'follow-up.png'}"
    )
    _print_worklist(config, output_directory, echo)


def _reset_directory(output_directory: Path) -> None:
    config_path = output_directory / "config.toml"
    if config_path.is_file() and config_path.read_bytes().startswith(CONFIG_MARKER.encode()):
        if is_node_running(output_directory / "data"):
            raise PrognodeError(f"A node is running in {output_directory}. Stop it first.")
        shutil.rmtree(output_directory)
    ensure_empty_directory(output_directory)
    config_path.write_bytes(DEMO_CONFIG.encode())


def _build_demo_config(config: Config, pacs: DemoPacs) -> Config:
    node_overrides = {"port": 0, "quiet_seconds": 1, "give_up_seconds": 120, "min_free_mb": 50}
    return config.model_copy(
        update={
            "node": config.node.model_copy(update=node_overrides | {"log_level": "error"}),
            "peers": (pacs.to_peer(),),
            "console": config.console.model_copy(update={"enabled": False}),
        }
    )


def _wait_until_idle(node: Node) -> None:
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while not node.is_idle():
        if time.monotonic() > deadline:
            raise PrognodeError(
                f"Node not idle after {IDLE_TIMEOUT_SECONDS} s; see `prognode status`."
            )
        time.sleep(0.1)


def _print_report(config: Config, study: GeneratedStudy, echo: Callable[[str], None]) -> None:
    with open_store(config.node.data_dir) as store:
        result = get_current_result(store, study.study_uid)
    if not (result and result.findings.index_lesion):
        raise PrognodeError("The result has no index lesion for the synthetic tumor.")
    echo("\nThe report on the first study\n")
    echo("\n".join(f"  {line}" for line in format_report_lines(result.findings)))
    true_mask, measured_ml = study.masks[0], result.findings.index_lesion.volume_ml
    true_ml = true_mask.array.sum() * true_mask.grid.voxel_volume_ml
    echo(f"\nThe generated tumour is {true_ml:.1f} ml; the node measured {measured_ml:.1f} ml.")


def _save_summary(received_paths: list[Path], output_path: Path) -> None:
    datasets = [pydicom.dcmread(path) for path in received_paths]
    summaries = [
        dataset for dataset in datasets if dataset.get("PhotometricInterpretation") == "RGB"
    ]
    Image.fromarray(summaries[-1].pixel_array).save(output_path)


def _print_worklist(config: Config, output_directory: Path, echo: Callable[[str], None]) -> None:
    password = users.generate_password()
    with open_store(config.node.data_dir) as store:
        users.set_user(store, "demo", password)
        echo(f"\n{format_worklist(list_worklist_studies(store, 50), delivery_statuses={})}")
    command = Path(sys.argv[0]) if Path(sys.argv[0]).name == "prognode" else Path("prognode")
    if command.is_relative_to(Path.cwd()):
        command = command.relative_to(Path.cwd())
    echo("\nTo see this in the console, run\n")
    echo(f"  {command} serve --config {output_directory / 'config.toml'}\n")
    echo(f"then open http://127.0.0.1:{config.console.port} and log in as demo with {password}")
