import numpy as np
import pytest
import SimpleITK as sitk

from node.demo.breast_phantom import Mass
from pipelines.analysis import analyze_study
from pipelines.imaging.morphology import get_mask_points
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points, resample_image
from pipelines.imaging.volume import Grid, Volume
from pipelines.options import AnalysisRequest
from pipelines.registration.dce import load_registered_dce
from pipelines.registration.lattice import NODE_SPACING_MM, ControlPointLattice
from pipelines.registration.motion import MotionEstimator
from tests.support.breast_studies import compute_findings, generate_breast_study

LARGE_MASS = Mass(centre=(72, -52, 0), radii=(22, 22, 18), early_pct=250)


def transform_points(motion, points):
    transform = motion.transform or sitk.Transform()
    return np.array([transform.TransformPoint(point) for point in points.tolist()])


@pytest.fixture(scope="module", params=["axial", "sagittal"])
def study_with_motion(request, tmp_path_factory):
    spec = {"pixel_mm": 1.5, "slice_mm": 2, "breasts": "left", "post_seconds": (120,)}
    directory = tmp_path_factory.mktemp("motion")
    return generate_breast_study(
        directory, plane=request.param, masses=(LARGE_MASS,), motion_mm=6, **spec
    )


def test_known_motion_recovered_without_volume_change(study_with_motion):
    generated, study = study_with_motion
    motion = load_registered_dce(study.dce[0], correct_motion=True).motions[0]
    points = get_mask_points(generated.masks[0])[::7]
    displacement = 6 * (10 - points[:, 1:2]) / 110
    transformed = transform_points(motion, points)
    assert (
        np.linalg.norm(transformed - (points - displacement * (0.8, 0, 0.6)), axis=1).mean() < 0.5
    )
    volume_ratio = np.sqrt(np.linalg.det(np.cov(transformed.T)) / np.linalg.det(np.cov(points.T)))
    assert volume_ratio == pytest.approx(1, abs=0.05)


def test_subtraction_is_corrected_and_motion_reported(study_with_motion):
    generated, study = study_with_motion
    results = [
        analyze_study(
            study, AnalysisRequest(settings={"always_subtract": True, "correct_motion": is_enabled})
        )
        for is_enabled in (True, False)
    ]
    corrected, uncorrected = (result.subtractions[0] for result in results)
    assert corrected.grid.matches(generated.masks[0].grid)
    assert (corrected.array < -100).sum() < 0.2 * (uncorrected.array < -100).sum()
    assert 1 < results[0].findings.measurements["motion_mm"] < 6
    assert "motion_mm" not in results[1].findings.measurements


@pytest.mark.parametrize("fat_suppressed", [True, False])
def test_enhancement_without_motion_preserves_volume(tmp_path, fat_suppressed):
    generated, study = generate_breast_study(
        tmp_path, masses=(LARGE_MASS,), fat_suppressed=fat_suppressed
    )
    corrected, uncorrected = (
        compute_findings(study, settings={"correct_motion": is_enabled}).index_lesion
        for is_enabled in (True, False)
    )
    assert corrected.volume_ml == pytest.approx(uncorrected.volume_ml, rel=0.01)
    assert corrected.measurements["ftv_ml"] == pytest.approx(
        uncorrected.measurements["ftv_ml"], rel=0.01
    )
    ground_truth = generated.masks[0]
    for motion in load_registered_dce(study.dce[0], correct_motion=True).motions:
        warped = ground_truth.resample(ground_truth.grid, motion.transform)
        assert warped.array.sum() == pytest.approx(ground_truth.array.sum(), rel=0.02)


def test_no_transform_without_improvement(study_with_motion):
    fixed = study_with_motion[1].dce[0].phases[1].volume.load()
    estimator = MotionEstimator(fixed)
    noise = np.random.default_rng(0).normal(300, 50, fixed.grid.shape).astype(np.float32)
    assert estimator.estimate_motion(fixed).transform is None
    assert estimator.estimate_motion(Volume(noise, fixed.grid)).transform is None


def test_folding_gives_negative_jacobian():
    lattice = ControlPointLattice(Grid((60, 60, 60), np.eye(4)))
    displacements = np.zeros((*lattice.shape, 3))
    assert lattice.compute_jacobian_determinants(displacements) == pytest.approx(1)
    displacements[2, 2, 2, 1] = 1.5 * NODE_SPACING_MM
    assert lattice.compute_jacobian_determinants(displacements).min() == pytest.approx(-0.5)


def test_downsampling_preserves_linear_ramp():
    affine = np.array([[-2, 0, 0, 50], [0, 0, 0.7, -40], [0, -0.6, 0, 30], [0, 0, 0, 1]])
    grid = Grid((31, 83, 77), affine)

    def create_ramp(target_grid):
        points = target_grid.to_lps(np.moveaxis(np.indices(target_grid.shape), 0, -1))
        return (points @ (1, 2, 3)).astype(np.float32)

    coarse = create_aligned_grid(get_corner_points(grid), 3).crop(np.s_[1:-1, 1:-1, 1:-1])
    assert resample_image(Volume(create_ramp(grid), grid), coarse).array == pytest.approx(
        create_ramp(coarse), abs=1e-3
    )
