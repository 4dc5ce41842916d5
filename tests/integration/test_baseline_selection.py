"""One patient's history gives the same baseline live, in replay and in a cohort."""

from dataclasses import replace
from datetime import date, timedelta

import pandas as pd
import pydicom
import pytest
from pydicom import uid

from tests.support.batch import read_findings_json, run_in_process
from tests.support.harness import (
    SMALL_STUDY_SPEC,
    NodeHarness,
    read_with_overrides,
    write_small_study,
)

STAGING_DATE = date(2026, 3, 2)
SOP_CLASSES_BY_MODALITY = {
    "MG": uid.DigitalMammographyXRayImageStorageForPresentation,
    "US": uid.UltrasoundImageStorage,
    "PT": uid.PositronEmissionTomographyImageStorage,
    "CT": uid.CTImageStorage,
}
EXPECTED_RESULTS = [("high", None), ("high", None), ("high", "stable")]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Three breast studies without MR, a staging MRI stored twice, and an untreated follow-up."""
    directory = tmp_path_factory.mktemp("archive")
    mri_studies = [
        write_small_study(
            directory / str(index),
            radius,
            replace(SMALL_STUDY_SPEC, seed=index),
            study_date=STAGING_DATE + timedelta(day),
            accession_number=f"A{day}",
        )
        for index, (day, radius) in enumerate([(0, 14), (0, 14), (60, 15)])
    ]
    assert len({study.study_uid for study in mri_studies}) == 3
    for study_uid, modalities in {"1.1": ["MG"], "1.2": ["US"], "1.3": ["PT", "CT"]}.items():
        for modality in modalities:
            read_with_overrides(
                mri_studies[0].paths[0],
                Modality=modality,
                SOPClassUID=SOP_CLASSES_BY_MODALITY[modality],
                SOPInstanceUID=uid.generate_uid(),
                SeriesInstanceUID=uid.generate_uid(),
                StudyInstanceUID=study_uid,
                StudyDate="20260131",
                AccessionNumber=study_uid,
            ).save_as(directory / f"{modality}.dcm", enforce_file_format=True)
    return directory, mri_studies


def test_live_node(archive, tmp_path):
    directory, mri_studies = archive
    harness = NodeHarness(tmp_path)
    try:
        harness.receive_and_process(*sorted(directory.rglob("*.dcm")))
        results = [harness.get_result(study).findings for study in mri_studies]
        sr_paths = tmp_path.rglob("sr-*.dcm")
        reported_uids = {pydicom.dcmread(path).StudyInstanceUID for path in sr_paths}
    finally:
        harness.close()
    assert [
        (findings.priority, findings.comparison and findings.comparison.category)
        for findings in results
    ] == EXPECTED_RESULTS
    assert reported_uids == {study.study_uid for study in mri_studies}


def test_replay(archive, tmp_path, monkeypatch):
    directory, mri_studies = archive
    monkeypatch.chdir(tmp_path)
    run_in_process("replay", directory, "--out", "out")
    results = [read_findings_json(tmp_path / "out", study) for study in mri_studies]
    assert [
        (findings["priority"], findings["comparison"] and findings["comparison"]["category"])
        for findings in results
    ] == EXPECTED_RESULTS
    reported_uids = {path.parent.name for path in tmp_path.rglob("sr-*.dcm")}
    assert reported_uids == {study.study_uid for study in mri_studies}


def test_cohort(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_in_process("cohort", archive[0], "--features", "shrinkage", "--out", "cohort.csv")
    rows = pd.read_csv("cohort.csv").query("status == 'ok'")
    assert sorted(rows.timing) == ["on-treatment", "pre-treatment", "pre-treatment"]
    assert sorted(rows.visit) == [1, 1, 2]
