import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from models.errors import ClinicalError
from node.cli import app
from node.clinical.values import get_current_values, parse_manual_entry
from node.store.clinical import get_clinical_values
from node.store.database import open_store
from node.workflow import clinical_import
from node.workflow.commands import record_clinical_values
from pipelines.findings import StudyIdentity

PEER_CONFIG = '[[peers]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nissuer = "NORTH"\n'


@pytest.fixture
def run_import(tmp_path):
    (tmp_path / "config.toml").write_text(PEER_CONFIG)

    def invoke_import(text, *options):
        (tmp_path / "values.csv").write_text(text)
        files = [str(tmp_path / "values.csv"), "--config", str(tmp_path / "config.toml")]
        arguments = ["clinical", "import", *files, *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    return invoke_import


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "data") as database:
        yield database


def get_stored_values(store):
    values = get_current_values(get_clinical_values(store, "A"))
    return {(value.name, value.side): value.value for value in values}


def test_import_is_idempotent(run_import, store):
    table = "patient_id,date,side,hr,her2,sex,pcr\nA,2024-01-31,left,1,0,F,1\n"
    assert run_import(table) == "Read 3 values for 1 patient: 3 new.\nIgnored columns: pcr\n"
    stored = get_clinical_values(store, "A")
    assert "3 already on file." in run_import(table)
    assert get_clinical_values(store, "A") == stored
    assert {value.issuer for value in stored} == {"NORTH"}


def test_changed_cell_corrects_previous_value(run_import, store):
    run_import("patient_id,her2\nA,1\n")
    for status in (0, 1):
        assert "1 corrected" in run_import(f"patient_id,her2\nA,{status}\n")
        assert get_stored_values(store) == {("her2", None): status}


def test_replace_withdraws_absent_values(run_import, store):
    run_import("patient_id,side,her2\nA,left,1\nB,left,1\n")
    assert "1 new, 1 withdrawn" in run_import("patient_id,side,her2\nA,right,1\n", "--replace")
    assert get_stored_values(store) == {("her2", "right"): 1}
    assert len(get_current_values(get_clinical_values(store, "B"))) == 1


def test_invalid_table_stores_nothing(run_import, store):
    with pytest.raises(ClinicalError, match="line 3"):
        run_import("patient_id,hr\nA,1\nB,perhaps\n")
    with pytest.raises(ClinicalError, match="contains no clinical values"):
        run_import("patient_id,pcr\nA,1\n")
    assert get_clinical_values(store, "A") == []


def test_dry_run_prints_values_without_storing(run_import, store):
    table = "patient_id,date,ki67\nA,01/02/2024,20-30%\n"
    output = run_import(table, "--dry-run", "--dates", "day-first", "--issuer", "SOUTH")
    assert output == "A  ki67 = 25 %  (SOUTH, 2024-02-01)\n"
    assert get_clinical_values(store, "A") == []


def test_dry_run_escapes_output_for_ascii_terminal(tmp_path):
    table = tmp_path / "values.csv"
    table.write_text("patient_id,hr,\x1b[2Jnote\n\x1b[32mMüller,1,x\n", encoding="utf-8")
    command = [sys.executable, "-m", "node", "clinical", "import", table, "--dry-run"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"M\xfcller  hr = 1" in output
    assert b"\x1b" not in output


def test_manual_entry_overrides_and_withdraws(run_import, store):
    run_import("patient_id,her2_ihc,er\nA,3+,1\n")
    identity = StudyIdentity(patient_id="A", issuer="NORTH")
    record_clinical_values(
        store, parse_manual_entry(identity, "her2", "2+ FISH negative", side="left"), "me"
    )
    record_clinical_values(store, parse_manual_entry(identity, "er", "unknown"), "me")
    assert get_stored_values(store) == {("her2", "left"): 0}
    with pytest.raises(ClinicalError, match="no patient ID"):
        parse_manual_entry(StudyIdentity(), "er", "positive")


def test_batches_never_split_a_patient(run_import, store, monkeypatch):
    monkeypatch.setattr(clinical_import, "PATIENT_BATCH_SIZE", 2)
    table = "patient_id,side,er,pr\nA,left,1,1\nC,left,1,0\nB,left,0,0\nA,right,0,0\n"
    assert run_import(table) == "Read 8 values for 3 patients: 8 new.\n"
    assert run_import(table, "--replace") == "Read 8 values for 3 patients: 8 already on file.\n"
    assert len(get_stored_values(store)) == 4
