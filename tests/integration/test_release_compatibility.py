"""The interfaces and stored data of release 0.1.0 still work. See release_0_1_0/README.md."""

import csv
import json
import re
import tarfile

import pydicom
import pytest
from typer.testing import CliRunner

from node.cli import app
from node.store import jobs
from tests.support.environment import PROJECT_ROOT, find_free_port, run_prognode
from tests.support.node_process import NodeProcess

RELEASE_DIRECTORY = PROJECT_ROOT / "tests/integration/release_0_1_0"
HELP_TEXTS = dict(
    re.findall(
        r"(?ms)^\$ prognode ([\w ]*?) ?--help\n(.*?)(?=^\$ |\Z)",
        (RELEASE_DIRECTORY / "help.txt").read_text(encoding="utf-8"),
    )
)
# The stored timestamps are fixed, so age must neither hide a study nor delete its images.
MAX_AGE_DAYS = 20_000
WORKLIST_ARGUMENTS = ("worklist", "--days", MAX_AGE_DAYS)


def load_golden_json(name):
    return json.loads((RELEASE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def invoke_cli(*arguments):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), terminal_width=400, catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def invoke_json_command(node, *arguments):
    return json.loads(invoke_cli(*arguments, "--json", "--config", node.config_path))


def parse_help_parameters(help_text):
    """Map each option's name, and each argument's index, to its calling convention."""
    parameters = {}
    for heading, body in re.findall(r"(?m)^(Arguments|Options):\n((?: .*\n)+)", help_text):
        for index, entry in enumerate(re.split(r"\n(?=  \S)", body)):
            signature = re.split(r"\s{2,}", entry.strip())[0]
            option = re.search(r"--[\w-]+", signature)
            choices = re.search(r"<(.*\|.*)>", signature)
            parameters[option[0] if heading == "Options" else index] = {
                "takes_value": heading == "Arguments" or " " in signature[option.end() :],
                "choices": set(choices[1].split("|")) if choices else set(),
                "defaults": set(re.findall(r"(?:default|env var): [^;\]]+", entry)),
                "is_required": "required]" in entry,
            }
    return parameters


def collect_typed_paths(value, path=""):
    """Return the path of each JSON value, alone and with its type unless it is null."""
    paths = {path} if value is None else {path, f"{path}: {type(value).__name__}"}
    if isinstance(value, dict):
        paths.update(*(collect_typed_paths(item, f"{path}.{key}") for key, item in value.items()))
    elif isinstance(value, list):
        paths.update(*(collect_typed_paths(item, f"{path}[]") for item in value))
    return paths


def assert_keys_and_types_retained(actual, expected):
    assert collect_typed_paths(expected) - collect_typed_paths(actual) == set()


def assert_values_retained(actual, expected):
    """Compare recursively, ignoring the keys that only `actual` has."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_values_retained(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_values_retained(actual_item, expected_item)
    else:
        assert actual == (pytest.approx(expected) if isinstance(expected, float) else expected)


def restore_node(site_directory, node_directory):
    pacs = {"name": "pacs", "ae_title": "PACS", "host": "127.0.0.1", "port": find_free_port()}
    node = NodeProcess(
        node_directory,
        peers=[pacs | {"send_results": True}],
        ris=[{"name": "ris", "host": "127.0.0.1", "port": find_free_port()}],
        retention={"image_days": MAX_AGE_DAYS},
    )
    invoke_cli("restore", site_directory / "backup.tar", "--config", node.config_path)
    return node


def get_versions_by_study(node):
    studies = invoke_json_command(node, *WORKLIST_ARGUMENTS)["studies"]
    return {study["study_uid"]: study["version"] for study in studies if study["assessed"]}


def get_study_uid(patient_id):
    """Return the UID of the patient's latest study."""
    studies = load_golden_json("worklist")["studies"]
    matches = (study for study in studies if study["patient_id"] == patient_id)
    return max(matches, key=lambda study: study["study_date"])["study_uid"]


def rescore_studies(node, variable, values_by_patient):
    """Import one clinical value for each patient, and wait until their studies are scored."""
    table_path = node.config_path.with_name("late.csv")
    previous_count = len(node.read_log_events("scored"))
    rows = (f"{patient_id},{value}\n" for patient_id, value in values_by_patient.items())
    table_path.write_text(f"patient_id,{variable}\n{''.join(rows)}")
    invoke_cli("clinical", "import", table_path, "--config", node.config_path)
    expected_uids = set(map(get_study_uid, values_by_patient))

    def are_studies_scored():
        # A log event alone may be that of a job that preceded the import.
        scored_uids = {event["study"] for event in node.read_log_events("scored")[previous_count:]}
        with node.open_store() as store:
            has_job = any(jobs.has_job(store, uid, "report") for uid in expected_uids)
        return expected_uids <= scored_uids and not has_job

    node.wait_until(are_studies_scored, "the studies to be scored")


def list_file_names(directory, pattern):
    return {path.name for path in directory.rglob(pattern)}


def get_predecessor_uids(sr_path):
    return {
        instance.ReferencedSOPInstanceUID
        for study in pydicom.dcmread(sr_path).get("PredecessorDocumentsSequence", ())
        for series in study.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    }


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    with tarfile.open(RELEASE_DIRECTORY / "site.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def restored_node(site_directory, tmp_path_factory):
    return restore_node(site_directory, tmp_path_factory.mktemp("node"))


@pytest.fixture(scope="module")
def original_sr_uids(site_directory):
    """The UID of each replayed study's SR, by its output directory."""
    paths = site_directory.glob("results/*/sr-*.dcm")
    return {path.parent: pydicom.dcmread(path).SOPInstanceUID for path in paths}


@pytest.fixture(scope="module")
def replay_directory(site_directory, restored_node, original_sr_uids):
    """The output of 0.1.0 after a further replay, for which P1's SRs were deleted."""
    directory = site_directory / "results"
    for row in read_csv_rows(directory / "studies.csv"):
        if row["patient_id"] == "P1":
            next((directory / row["study_uid"]).glob("sr-*.dcm")).unlink()
    restored_node.run_command(
        "replay", site_directory / "archive", "--out", directory, "--workers", 1
    )
    return directory


@pytest.mark.parametrize("command", HELP_TEXTS)
def test_command_accepts_the_same_parameters(command):
    expected = parse_help_parameters(HELP_TEXTS[command])
    actual = parse_help_parameters(invoke_cli(*command.split(), "--help"))
    assert "--help" in expected
    for name, parameter in expected.items():
        assert actual[name]["takes_value"] == parameter["takes_value"], name
        assert actual[name]["choices"] >= parameter["choices"], name
        assert actual[name]["defaults"] >= parameter["defaults"], name
    for name, parameter in actual.items():
        assert not parameter["is_required"] or expected[name]["is_required"], name


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("status", ["status"]),
        ("worklist", WORKLIST_ARGUMENTS),
        ("audit", ["audit"]),
        ("inspect", ["inspect", "archive/baseline"]),
        ("models-list", ["models", "list"]),
        ("models-show", ["models", "show", "site-response"]),
        ("models-validate", ["models", "validate", "site-response", "training.csv"]),
    ],
)
def test_json_output_retains_keys_and_types(
    name, arguments, site_directory, restored_node, monkeypatch
):
    monkeypatch.chdir(site_directory)
    actual = invoke_json_command(restored_node, *arguments)
    assert_keys_and_types_retained(actual, load_golden_json(name))


def test_backup_restores_studies_audit_trail_outbox_and_users(restored_node):
    studies = invoke_json_command(restored_node, *WORKLIST_ARGUMENTS)["studies"]
    studies_by_uid = {study["study_uid"]: study for study in studies}
    for expected in load_golden_json("worklist")["studies"]:
        assert_values_retained(studies_by_uid[expected["study_uid"]], expected)
    expected_events = load_golden_json("audit")
    events = invoke_json_command(restored_node, "audit", "--limit", 1000)
    assert_values_retained(events[: len(expected_events)], expected_events)
    outbox = invoke_json_command(restored_node, "status")["outbox"]
    assert_values_retained(outbox, load_golden_json("status")["outbox"])
    assert "reader" in invoke_cli("users", "list", "--config", restored_node.config_path)


def test_backup_restores_every_file(site_directory, restored_node):
    restored_contents = {path.read_bytes() for path in restored_node.data_dir.rglob("*.dcm")}
    with tarfile.open(site_directory / "backup.tar") as backup:
        names = [name for name in backup.getnames() if name.endswith(".dcm")]
        assert len(names) > 300
        assert all(backup.extractfile(name).read() in restored_contents for name in names)


def test_rescoring_queues_a_version_only_when_the_result_changes(site_directory, tmp_path):
    node = restore_node(site_directory, tmp_path)
    versions = get_versions_by_study(node)
    seg_names = list_file_names(node.data_dir, "seg-*.dcm")
    subtraction_names = list_file_names(node.data_dir, "subtraction-*.dcm")
    assert set(versions.values()) == {1} and seg_names and subtraction_names
    try:
        node.start()
        # No model takes CEA.
        rescore_studies(node, "cea", {"P1": 2.5, "P2": 2.5, "P3": 2.5})
        assert get_versions_by_study(node) == versions
        # The site model takes glucose and a stored texture feature.
        rescore_studies(node, "glucose", {"P2": 95})
    finally:
        node.stop()
    assert get_versions_by_study(node) == versions | {get_study_uid("P2"): 2}
    assert list_file_names(node.data_dir, "seg-*.dcm") == seg_names
    assert list_file_names(node.data_dir, "subtraction-*.dcm") == subtraction_names
    predictions = node.get_result(get_study_uid("P2")).findings.predictions
    assert next(item.probability for item in predictions if item.model == "site-response")


def test_site_model_gives_the_same_card_predictions_and_validation(
    site_directory, restored_node, tmp_path
):
    card = invoke_json_command(restored_node, "models", "show", "site-response")
    assert_values_retained(card, load_golden_json("models-show"))
    arguments = site_directory / "site-response", site_directory / "training.csv"
    validation = invoke_json_command(restored_node, "models", "validate", *arguments)
    for key in ("patients", "events", "auc", "sensitivity", "specificity", "brier"):
        assert validation[key] == load_golden_json("models-validate")[key]
    output_path = tmp_path / "predictions.csv"
    invoke_cli("predict", *arguments, "--out", output_path, "--config", restored_node.config_path)
    expected_rows = read_csv_rows(site_directory / "predictions.csv")
    for actual, expected in zip(read_csv_rows(output_path), expected_rows, strict=True):
        assert actual.keys() >= expected.keys()
        assert float(actual["probability"]) == pytest.approx(float(expected["probability"]))


def test_replay_continues_the_sr_chains_of_the_ledger(replay_directory, original_sr_uids):
    assert len(original_sr_uids) == 4
    for directory, original_uid in original_sr_uids.items():
        (sr_path,) = directory.glob("sr-*.dcm")
        current_uid = pydicom.dcmread(sr_path).SOPInstanceUID
        assert original_uid in {current_uid, *get_predecessor_uids(sr_path)}


def test_replay_table_retains_its_columns(replay_directory):
    with tarfile.open(RELEASE_DIRECTORY / "site.tar.xz") as archive:
        header = archive.extractfile("results/studies.csv").readline().decode("utf-8-sig")
    rows = read_csv_rows(replay_directory / "studies.csv")
    assert [row["status"] for row in rows if row["patient_id"] != "P2"] == ["ok"] * 3
    assert rows[0].keys() >= set(header.strip().split(","))


@pytest.mark.parametrize("name", ["baseline", "follow-up", "rectal"])
def test_findings_json_retains_keys_types_and_units(name, replay_directory):
    expected = load_golden_json(f"findings-{name}")
    path = replay_directory / expected["study_uid"] / "findings.json"
    actual = json.loads(path.read_text(encoding="utf-8"))
    assert_keys_and_types_retained(actual, expected)
    assert (actual["pipeline"], actual["priority"]) == (expected["pipeline"], expected["priority"])
    # The mask is a reader's, so no segmenter changes these.
    (expected_lesion,) = expected["lesions"]
    lesion = next(lesion for lesion in actual["lesions"] if lesion["is_index"])
    for key in ("source", "side", "tracking_uid"):
        assert lesion[key] == expected_lesion[key], key
    for key in ("volume_ml", "diameter_mm", "centre_lps_mm"):
        assert lesion[key] == pytest.approx(expected_lesion[key], rel=0.05, abs=0.5), key


def test_cohort_retains_its_columns_and_feature_fingerprint(site_directory, tmp_path):
    sources = site_directory / "archive", "--clinical", site_directory / "clinical.csv"
    options = "--features", "cad-pcr", "--patient", "P1", "--key", "pseudonym.key", "--workers", 1
    run_prognode("cohort", *sources, *options, "--out", "cohort.csv", cwd=tmp_path)
    header = (RELEASE_DIRECTORY / "cohort-header.csv").read_text(encoding="utf-8-sig")
    row = read_csv_rows(tmp_path / "cohort.csv")[0]
    assert set(header.strip().split(",")) - row.keys() == set()
    assert (
        row["feature_fingerprint"] == load_golden_json("models-show")["feature_set"]["fingerprint"]
    )
