"""Scoring of follow-up phantoms analyzed by the real pipeline."""

import pytest

from node.clinical.table import load_clinical_table
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.scanner import Visit
from pipelines.options import AnalysisRequest, AnalysisSettings
from tests.support.analysis import analyze_files
from tests.support.scoring_builders import get_prediction, run_scoring, to_date

REQUEST = AnalysisRequest(settings=AnalysisSettings(correct_motion=False))


def analyze_visit(directory, day, *masses, **options):
    spec = BreastStudy(Visit(issuer="NORTH", study_date=to_date(day)), masses, seed=day, **options)
    return analyze_files(write_breast_study(directory, spec).paths, REQUEST).findings


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return analyze_visit(tmp_path_factory.mktemp("baseline"), 0, Mass(radii=(24, 18, 16)))


@pytest.fixture
def values(tmp_path):
    (tmp_path / "values.csv").write_text(
        "patient_id,hr,her2,treatment_start\nPHANTOM-1,0,1,2024-01-09\n"
    )
    return load_clinical_table(tmp_path / "values.csv").values


def test_fragmented_tumor_matches_after_repositioning(tmp_path, baseline, values):
    assert get_prediction(run_scoring(baseline, values), "breast-pcr").probability > 0
    fragments = Mass((70, -50, 8), (7, 6, 6)), Mass((98, -56, 12), (6, 6, 6))
    result = run_scoring(
        analyze_visit(tmp_path, 150, *fragments, off_centre_mm=14), values, [baseline]
    )
    findings = result.findings
    assert [change.status for change in findings.comparison.lesions] == ["matched", "matched"]
    assert findings.lesions[0].tracking_uid == baseline.lesions[0].tracking_uid
    assert (findings.priority, findings.comparison.category) == ("routine", "partial-response")
    assert get_prediction(result, "breast-pcr-followup").probability > 0


def test_sagittal_followup_of_axial_baseline(tmp_path, baseline, values):
    followup = analyze_visit(
        tmp_path, 40, Mass(radii=(22, 17, 15)), plane="sagittal", breasts="left"
    )
    assert run_scoring(followup, values, [baseline]).findings.comparison.category == "stable"
    contralateral = analyze_visit(tmp_path / "other", 40, plane="sagittal", breasts="right")
    assert run_scoring(contralateral, values, [baseline]).findings.comparison.category is None
