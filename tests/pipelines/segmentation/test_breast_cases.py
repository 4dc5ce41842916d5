"""The `test` rows of `breast-cases`, on which nothing was trained."""

import numpy as np
import pytest
import SimpleITK as sitk

from pipelines.imaging.volume import Volume
from pipelines.study.manifest import read_manifest
from pipelines.study.manifest_reader import read_manifest_study
from tests.support.breast_studies import compute_dice, compute_findings, get_lesion_mask


@pytest.fixture(scope="module")
def rows(realdata):
    return {row.patient_id: row for row in read_manifest(realdata("breast-cases") / "cases.csv")}


def compute_blinded_findings(row):
    paths = {column: path for column, path in row.paths.items() if column != "mask"}
    return compute_findings(read_manifest_study(row.model_copy(update={"paths": paths})))


@pytest.fixture(scope="module")
def duke_findings(rows):
    return compute_blinded_findings(rows["duke_001"])


def test_unseen_rim_enhancing_mass_matches_expert_mask(rows, duke_findings):
    findings = duke_findings
    expert = Volume.from_sitk(sitk.ReadImage(rows["duke_001"].paths["mask"]))
    expert_mask = Volume(expert.array > 0, expert.grid)
    assert compute_dice(get_lesion_mask(findings, findings.index_lesion), expert_mask) >= 0.8


@pytest.mark.xfail(strict=True, reason="The segmenter has false lesions on the right.")
def test_unseen_unilateral_cancer_has_no_contralateral_lesion(duke_findings):
    assert {lesion.side for lesion in duke_findings.lesions if lesion.suspicious} == {"left"}


def test_unseen_mass_is_told_from_marked_background(rows):
    lesion = compute_blinded_findings(rows["tcga_a03m"]).index_lesion
    assert np.linalg.norm(np.subtract(lesion.centre_lps_mm, (72, 16, -25))) < 10
    assert lesion.volume_ml < 10
