"""Baseline detection is independent of the study selection of a batch run."""

from datetime import date

import pandas as pd
import pytest
import tomli_w

from tests.support.batch import (
    read_findings_json,
    run_in_process,
    write_small_rectal_study,
    write_zip_file,
)


@pytest.fixture
def visits(tmp_path):
    baseline = write_small_rectal_study(tmp_path / "first", accession_number="A1")
    return baseline, write_small_rectal_study(
        tmp_path / "later", study_date=date(2026, 6, 1), accession_number="A2"
    )


def build_single_cohort_row(*arguments, expected_status=0):
    run_in_process(
        "cohort",
        *arguments,
        "--features",
        "rectal",
        "--out",
        "c.csv",
        expected_status=expected_status,
    )
    ((_, row),) = pd.read_csv("c.csv").query("status == 'ok'").iterrows()
    return row


def test_unselected_study_is_used_as_baseline(visits, tmp_path):
    baseline, follow_up = visits
    command = ("replay", "first", "later", "--out", "out")
    assert (
        "1 more as baselines" in run_in_process(*command, "--accession", "A2", "--dry-run").stdout
    )
    assert "1 used as a baseline" in run_in_process(*command, "--accession", "A2").stdout
    assert list(pd.read_csv("out/studies.csv").study_uid) == [follow_up.study_uid]
    assert not (tmp_path / "out" / baseline.study_uid).exists()
    expected_findings = read_findings_json(tmp_path / "out", follow_up)
    run_in_process(*command)
    assert read_findings_json(tmp_path / "out", follow_up) == expected_findings
    assert "baseline" not in run_in_process(*command, "--accession", "A1").stdout


def test_baseline_is_queried_from_pacs(visits, orthanc):
    orthanc.upload_files([path for study in visits for path in study.paths])
    row = build_single_cohort_row(f"{orthanc.url}/dicom-web", "--since", "2026-05-01")
    assert (row.timing, row.visit) == ("on-treatment", 2)
    assert row.baseline_volume_ml == row.volume_ml


def test_failed_baseline_determines_timing(visits, tmp_path):
    write_zip_file(visits[0].paths, tmp_path / "first.zip")
    (tmp_path / "config.toml").write_text("[limits]\ninstance_mb = 0.001\n")
    assert build_single_cohort_row("first.zip", "later", expected_status=1).timing == "on-treatment"


def test_cohort_uses_node_baseline_and_peer_issuer(visits, tmp_path, orthanc):
    pacs = {"name": "pacs", "ae_title": orthanc.ae_title, "host": "127.0.0.1", "port": orthanc.port}
    peers = [pacs | {"send_results": True, "issuer": "NORTH"}]
    (tmp_path / "config.toml").write_text(tomli_w.dumps({"peers": peers}))
    run_in_process("replay", "first", "--out", "out", "--send")
    assert orthanc.find_datasets(Modality="SR")
    (tmp_path / "sheet.csv").write_text("patient_id,issuer,cea\nR-1,SOUTH,9\nR-1,NORTH,2\n")
    row = build_single_cohort_row("later", "--clinical", "sheet.csv")
    assert (row.timing, row.cea) == ("on-treatment", 2)
    assert row.baseline_volume_ml == row.volume_ml
