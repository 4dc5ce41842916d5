"""The public breast studies, compared with their reference annotations."""

from dataclasses import replace

import numpy as np
import pytest

from pipelines.imaging.packing import get_packed_mask_slices
from pipelines.measurements.kinetics import compute_ftv_mask
from pipelines.registration.dce import load_registered_dce
from pipelines.study.loader import read_dicom_segments
from tests.support.breast_studies import (
    add_noise,
    compute_dice,
    compute_findings,
    get_lesion_mask,
    mirror_study,
    read_study_directory,
    scale_intensities,
)


@pytest.fixture(scope="module")
def sagittal(realdata):
    study = read_study_directory(realdata("breast-sagittal"))
    return study, compute_findings(study)


@pytest.fixture(scope="module")
def axial(realdata):
    study = read_study_directory(realdata("breast-axial"))
    return study, compute_findings(study)


@pytest.fixture(scope="module")
def core_lab_ftv_mask(realdata, sagittal):
    registered_dce = load_registered_dce(sagittal[0].dce[0], correct_motion=False)
    (seg,) = (realdata("breast-sagittal") / "mask").iterdir()
    (segment,) = read_dicom_segments(seg, registered_dce.grid)
    return compute_ftv_mask(registered_dce, segment.load().resample(registered_dce.grid))


def test_ftv_matches_core_lab(core_lab_ftv_mask):
    assert core_lab_ftv_mask.array.sum() == pytest.approx(41_105, rel=0.005)


def test_sagittal_tumor_is_detected(sagittal, core_lab_ftv_mask):
    _, findings = sagittal
    lesion = findings.index_lesion
    assert (lesion.number, lesion.side, lesion.source) == (1, "left", "automatic")
    assert np.linalg.norm(np.subtract(lesion.centre_lps_mm, (107.8, -41.6, -17.8))) < 5
    assert compute_dice(get_lesion_mask(findings, lesion), core_lab_ftv_mask) >= 0.85
    assert findings.measurements["total_ftv_ml"] == pytest.approx(40.64, rel=0.15)


def test_axial_mass_matches_reference_box(axial):
    _, findings = axial
    lesion = findings.index_lesion
    assert (lesion.number, lesion.side) == (1, "right")
    assert np.linalg.norm(np.subtract(lesion.centre_lps_mm, (-92.7, -105.6, -41.7))) < 5
    slices, rows, columns = get_packed_mask_slices(lesion.outline)
    instance_numbers = [frame.instance_number for frame in findings.references[0].frames[slices]]
    predicted_box = np.array(
        [
            (min(instance_numbers), max(instance_numbers) + 1),
            (rows.start, rows.stop),
            (columns.start, columns.stop),
        ]
    )
    reference_box = np.array([(83, 101), (47, 83), (90, 125)])
    intersection = np.prod(
        np.minimum(predicted_box, reference_box)[:, 1]
        - np.maximum(predicted_box, reference_box)[:, 0]
    )
    assert (
        intersection
        / (np.diff(predicted_box).prod() + np.diff(reference_box).prod() - intersection)
        >= 0.75
    )


def test_axial_study_has_no_chest_or_vein_false_positives(axial):
    _, findings = axial
    centers = np.array([lesion.centre_lps_mm for lesion in findings.confident_lesions])
    # The skin over the sternum is at y = 15, and the left breast holds only vessels.
    assert (centers[:, 1] < 0).all()
    assert (centers[:, 0] < -60).all()
    vein_junction, second_focus = (-114, -99, -39), (-113, -80, -30)
    assert np.linalg.norm(centers - vein_junction, axis=1).min() > 10
    assert np.linalg.norm(centers - second_focus, axis=1).min() < 5
    assert findings.index_lesion.measurements["extent_mm"] < 80


def test_enhancing_chest_wall_is_not_reported(realdata):
    findings = compute_findings(read_study_directory(realdata("breast-multiparametric")))
    assert findings.priority is None
    assert findings.confident_lesions == ()


def test_missing_pre_contrast_phase_is_not_assessed(realdata):
    study = read_study_directory(realdata("breast-axial"))
    dce = replace(study.dce[0], phases=study.dce[0].phases[1:], early_index=1, late_index=None)
    findings = compute_findings(replace(study, dce=(dce,)), settings={"correct_motion": False})
    assert findings.priority == "not-assessed"


@pytest.mark.parametrize("perturb_study", [scale_intensities, add_noise, mirror_study])
@pytest.mark.parametrize("name", ["sagittal", "axial"])
def test_index_lesion_is_robust_to_perturbation(name, perturb_study, request):
    study, findings = request.getfixturevalue(name)
    original, perturbed = findings.index_lesion, compute_findings(perturb_study(study)).index_lesion
    flip = (-1, 1, 1) if perturb_study is mirror_study else 1
    assert np.multiply(perturbed.centre_lps_mm, flip) == pytest.approx(
        original.centre_lps_mm, abs=1
    )
    assert perturbed.volume_ml == pytest.approx(
        original.volume_ml, rel=1e-3 if perturb_study is scale_intensities else 0.05
    )
    assert (perturbed.side != original.side) == (perturb_study is mirror_study)
    assert perturbed.quadrant == original.quadrant


def test_index_lesion_needs_no_late_phase(sagittal):
    study, findings = sagittal
    dce = replace(study.dce[0], phases=study.dce[0].phases[:2], late_index=None)
    lesion = compute_findings(replace(study, dce=(dce,))).index_lesion
    assert lesion.centre_lps_mm == pytest.approx(findings.index_lesion.centre_lps_mm, abs=1)
    assert lesion.volume_ml == pytest.approx(findings.index_lesion.volume_ml, rel=0.05)
