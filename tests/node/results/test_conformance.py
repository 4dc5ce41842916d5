"""DICOM conformance of each pipeline's results, starting from source files."""

import pydicom
import pytest

from node.demo.breast import BreastStudy, write_breast_study
from node.demo.rectal import RectalStudy, write_rectal_study
from node.demo.seg_writer import write_seg
from node.results.writer import write_results
from pipelines.options import AnalysisRequest
from tests.support.analysis import analyze_files
from tests.support.dicom_validators import (
    get_dciodvfy_errors,
    get_pixelmed_errors,
    run_dsrdump,
    run_tid1500reader,
)
from tests.support.scoring_builders import analyze_and_score

JAPANESE_NAME = "Yamada^Hanako=山田^花子=やまだ^はなこ"
ACCENTED_NAME = "Müller-Gonçalves^Zoë"
TYPE_2_KEYWORDS = (
    *("PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyDate", "StudyTime", "StudyID", "ReferringPhysicianName"),
)


def write_breast_mri(directory):
    study = BreastStudy(plane="sagittal", breasts="left", phases_share_series=True)
    return write_breast_study(directory, study).paths


def write_breast_pet_mri(directory):
    return write_breast_study(directory, BreastStudy(t2=True, adc=True, pet=True)).paths


def write_rectal_mri(directory):
    study = write_rectal_study(directory, RectalStudy(pixel_mm=2))
    return [*study.paths, write_seg(directory / "seg.dcm", study.reference, study.masks)]


@pytest.mark.parametrize(
    ("pipeline", "write_study", "character_set", "patient_name"),
    [
        ("breast-mri", write_breast_mri, ["", "ISO 2022 IR 87"], JAPANESE_NAME),
        ("breast-pet-mri", write_breast_pet_mri, "ISO_IR 100", ACCENTED_NAME),
        ("rectal-mri", write_rectal_mri, None, ""),
    ],
    ids=["breast, Japanese name", "PET/MRI, accents", "rectal, type 2 attributes missing"],
)
def test_results_pass_validators(tmp_path, pipeline, write_study, character_set, patient_name):
    paths = write_study(tmp_path / "source")
    for path in paths:
        source = pydicom.dcmread(path)
        if patient_name:
            source.SpecificCharacterSet, source.PatientName = character_set, patient_name
        for keyword in () if patient_name else TYPE_2_KEYWORDS:
            source.pop(keyword, None)
        source.save_as(path)
    findings, subtractions = analyze_and_score(paths, er="90%", pr="negative", her2="3+")
    results = write_results(findings, tmp_path / "results", subtractions=subtractions)
    report_path = results[-1].path

    assert (findings.pipeline, len(findings.lesions)) == (pipeline, 1), findings.reason
    assert {"seg", "summary", "sr"} <= {result.kind for result in results}
    assert get_dciodvfy_errors(results) == []
    assert get_pixelmed_errors(report_path) == []
    assert {str(pydicom.dcmread(result.path).PatientName) for result in results} == {patient_name}
    assert ("Probability by model breast-pcr" in run_dsrdump(report_path)) == (
        pipeline != "rectal-mri"
    )
    (group,) = run_tid1500reader(report_path)["Measurements"]
    volume_ml = float(group["measurementItems"][0]["value"])
    assert volume_ml == pytest.approx(findings.lesions[0].volume_ml, abs=0.005)

    # Result instances among the inputs must not affect the analysis.
    reanalyzed = analyze_files(
        [*paths, *(result.path for result in results)], AnalysisRequest()
    ).findings
    assert [(lesion.source, lesion.outline) for lesion in reanalyzed.lesions] == [
        (lesion.source, lesion.outline) for lesion in findings.lesions
    ]
