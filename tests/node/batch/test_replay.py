from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pydicom
import pypdfium2
import pytest
from PIL import Image

from node.batch.errors import BatchError
from node.batch.replay import get_study_directory_name
from tests.support.batch import (
    read_findings_json,
    run_in_process,
    write_small_breast_study,
    write_small_rectal_study,
)
from tests.support.node_process import NodeProcess


def read_output_sr(output_directory, study):
    (path,) = (output_directory / study.study_uid).glob("sr-*.dcm")
    return pydicom.dcmread(path)


def get_predecessor_uid(report):
    series = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0]
    return series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID


def test_replay_compares_studies_in_date_order(tmp_path):
    follow_up = write_small_breast_study(
        tmp_path / "archive/a", study_date=date(2026, 7, 1), radius=7
    )
    baseline = write_small_breast_study(
        tmp_path / "archive/z", study_date=date(2026, 3, 2), radius=14
    )
    run_in_process("replay", "archive", "--out", "archive/results")
    output_directory = tmp_path / "archive/results"
    baseline_findings, follow_up_findings = (
        read_findings_json(output_directory, baseline),
        read_findings_json(output_directory, follow_up),
    )
    assert baseline_findings["comparison"] is None
    assert follow_up_findings["comparison"]["baseline_study_uid"] == baseline.study_uid
    assert follow_up_findings["comparison"]["category"] == "partial-response"
    assert (
        follow_up_findings["lesions"][0]["tracking_uid"]
        == baseline_findings["lesions"][0]["tracking_uid"]
    )

    pdf = pypdfium2.PdfDocument(output_directory / follow_up.study_uid / "report.pdf")
    assert "Baseline of 2026-03-02: series" in pdf[1].get_textpage().get_text_range()
    with Image.open(output_directory / follow_up.study_uid / "summary.png") as summary:
        assert summary.width > 1000

    # Only changed results are rewritten, and results inside the archive are not read as input.
    previous_report, seg_paths = (
        read_output_sr(output_directory, baseline),
        sorted((output_directory / follow_up.study_uid).glob("seg-*")),
    )
    (tmp_path / "values.csv").write_text("patient_id,hr,her2\nP-1,positive,negative\n")
    second_run = run_in_process(
        "replay", "archive", "--out", output_directory, "--clinical", "values.csv"
    )
    assert "Studies: 2 unchanged" in second_run.stdout
    assert (
        get_predecessor_uid(read_output_sr(output_directory, baseline))
        == previous_report.SOPInstanceUID
    )
    assert sorted((output_directory / follow_up.study_uid).glob("seg-*")) == seg_paths
    predictions = {
        prediction["model"]: prediction
        for prediction in read_findings_json(output_directory, baseline)["predictions"]
    }
    assert 0 < predictions["breast-pcr"]["probability"] < 0.5


def test_new_input_or_missing_output_triggers_reanalysis(tmp_path):
    study = write_small_rectal_study(tmp_path / "archive")
    seg_path = study.series["seg"][0].rename(tmp_path / "seg.dcm")
    run_in_process("replay", "archive", "--out", "out")
    assert read_findings_json(tmp_path / "out", study)["priority"] == "not-assessed"
    seg_path.rename(study.series["seg"][0])
    run_in_process("replay", "archive", "--out", "out")
    assert len(read_findings_json(tmp_path / "out", study)["lesions"]) == 1
    next((tmp_path / "out" / study.study_uid).glob("seg-*")).unlink()
    assert "1 analysed" in run_in_process("replay", "archive", "--out", "out").stdout
    assert len(list((tmp_path / "out" / study.study_uid).glob("*.dcm"))) == 3


def test_moved_output_directory_is_reused_and_private(tmp_path):
    study = write_small_rectal_study(tmp_path / "archive")
    run_in_process("replay", "archive", "--out", "out")
    report = read_output_sr(tmp_path / "out", study)
    moved_directory = (tmp_path / "out").rename(tmp_path / "moved")
    assert "1 unchanged" in run_in_process("replay", "archive", "--out", moved_directory).stdout
    assert read_output_sr(moved_directory, study).SOPInstanceUID == report.SOPInstanceUID
    assert not [
        path
        for path in (moved_directory, *moved_directory.rglob("*"))
        if path.stat().st_mode & 0o077
    ]


def test_output_directory_may_equal_input_directory(tmp_path):
    study = write_small_rectal_study(tmp_path / "new")
    directory = (tmp_path / "new").rename(tmp_path / study.study_uid)
    input_seg_path = (directory / "seg.dcm").rename(directory / "seg-1.dcm")
    run_in_process("replay", ".", "--out", ".")
    assert "1 unchanged" in run_in_process("replay", ".", "--out", ".").stdout
    assert input_seg_path.exists()
    assert len(read_findings_json(tmp_path, study)["lesions"]) == 1


def test_failed_study_removes_stale_findings(tmp_path, monkeypatch):
    study = write_small_rectal_study(tmp_path / "archive")
    run_in_process("replay", "archive", "--out", "out")
    columns = Path("out/studies.csv").read_text().splitlines()[0]
    study.paths[0].touch()
    monkeypatch.setattr("node.batch.indexing.os", SimpleNamespace(access=lambda *_: False, R_OK=4))
    run_in_process("replay", "archive", "--out", "out", expected_status=1)
    header, row = Path("out/studies.csv").read_text().splitlines()
    assert header == columns
    assert "files cannot be opened" in row
    assert not list(tmp_path.glob("out/*/findings.json"))


def test_results_are_published_only_with_send(tmp_path, orthanc):
    study = write_small_rectal_study(tmp_path / "archive")
    node = NodeProcess(tmp_path / "node", orthanc)
    command = ("replay", "archive", "--config", node.config_path, "--out")
    run_in_process(*command, "out")
    assert not orthanc.find_datasets()
    assert not node.data_dir.exists()

    run_in_process(*command, "out", "--send")
    run_in_process(*command, "elsewhere", "--send")
    (sent_report,) = orthanc.find_datasets(Modality="SR")
    assert sent_report.SOPInstanceUID == read_output_sr(tmp_path / "out", study).SOPInstanceUID
    assert (
        sent_report.SOPInstanceUID == read_output_sr(tmp_path / "elsewhere", study).SOPInstanceUID
    )
    assert study.study_uid in run_in_process("worklist", "--config", node.config_path).stdout


def test_send_requires_destination(tmp_path):
    with pytest.raises(BatchError, match="send_results"):
        run_in_process("replay", ".", "--out", "o", "--send")


@pytest.mark.parametrize("uid", ["..", "../1.2", "/1.2", ".work", "1.2\n", "1" * 300])
def test_unsafe_uid_is_hashed_in_directory_name(uid):
    assert get_study_directory_name(uid).isalnum()
    assert len(get_study_directory_name(uid)) == 32
