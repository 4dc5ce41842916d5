"""Gain, orientation and coverage checks, on public and generated phases."""

from functools import cache

import numpy as np
import pytest
import SimpleITK as sitk

from pipelines.errors import NotAssessedError
from pipelines.imaging.resampling import downsample_image
from pipelines.imaging.volume import Grid, Volume
from pipelines.study import gain, positioning
from pipelines.study.gain import SignalChange, compute_block_means, equalize_gains
from pipelines.study.positioning import BodyShape, check_positioning
from pipelines.study.reader import read_study

DICOM_STUDIES = ["breast-axial", "breast-sagittal", "breast-multiparametric"]
NIFTI_STUDIES = ["nact_08", "ispy1_1002", "ispy1_1072", "ispy2_550421", "duke_001", "tcga_a03m"]
# The head-to-foot direction of these two is assumed.
UNORIENTED_STUDIES = ["ispy2_102212", "ispy2_104268"]
ALL_STUDIES = [*DICOM_STUDIES, *NIFTI_STUDIES, *UNORIENTED_STUDIES]
MASKED_AIR_STUDIES = ["ispy2_550421", "tcga_a03m"]


def load_public_phases(realdata, name):
    if name in DICOM_STUDIES:
        return [phase.volume.load() for phase in read_study([realdata(name)]).dce[0].phases]
    paths = sorted((realdata("breast-cases") / name).glob("dce_*.nii"))
    return [Volume.from_sitk(sitk.ReadImage(path)) for path in paths]


@pytest.fixture(scope="module")
def load_coarse_phases(realdata):
    return cache(lambda name: [downsample_image(x, 3) for x in load_public_phases(realdata, name)])


def scale_phase(phases, phase_index, factor):
    return [
        Volume(phase.array * (factor if index == phase_index else 1), phase.grid)
        for index, phase in enumerate(phases)
    ]


def negate_axes(phases, signs):
    return [
        Volume(phase.array, Grid(phase.grid.shape, np.diag([*signs, 1]) @ phase.grid.affine))
        for phase in phases[:2]
    ]


@pytest.mark.parametrize("name", ALL_STUDIES)
def test_unmodified_study_passes_with_margin(realdata, name):
    phases = load_public_phases(realdata, name)
    equalized, notes = equalize_gains(phases, 1)
    assert (equalized, notes) == (tuple(phases), ())
    pre_blocks, *post_blocks = map(compute_block_means, phases)
    for blocks in post_blocks:
        change = SignalChange.measure(pre_blocks, blocks)
        assert (change.noise is None) == (name in MASKED_AIR_STUDIES)
        assert abs(change.noise or 0) < 0.25 * gain.MIN_NOISE_CHANGE
        assert change.plausibility_margin > 0.09

    assert check_positioning(*phases[:2]) == []
    body = BodyShape.from_phases(*phases[:2])
    assert body.protrusion_mm > positioning.MIN_PROTRUSION_MM + 15
    assert body.apex_clearance > 4 * positioning.MIN_APEX_CLEARANCE
    assert body.heart_offset_mm is None or body.heart_offset_mm > 5
    assert body.inferior_enhancement > (-0.25 if name in UNORIENTED_STUDIES else 0.15)


@pytest.mark.parametrize("name", [name for name in ALL_STUDIES if name not in MASKED_AIR_STUDIES])
def test_gain_is_measured_and_undone(load_coarse_phases, name):
    phases = load_coarse_phases(name)
    for phase_index in range(len(phases)):
        for factor in (0.5, 0.8, 1.2, 3):
            equalized, notes = equalize_gains(scale_phase(phases, phase_index, factor), 1)
            scales = np.array(
                [
                    new.array.mean() / old.array.mean()
                    for new, old in zip(equalized, phases, strict=True)
                ]
            )
            assert scales[1:] / scales[0] == pytest.approx(1, abs=0.03)
            assert "The gain of" in notes[0]


@pytest.mark.parametrize(("phase_index", "factor"), [(0, 1.3), (0, 0.7), (1, 0.7), (2, 1.3)])
@pytest.mark.parametrize("name", MASKED_AIR_STUDIES)
def test_unmeasurable_gain_is_refused(load_coarse_phases, name, phase_index, factor):
    with pytest.raises(NotAssessedError, match="The gain differs"):
        equalize_gains(scale_phase(load_coarse_phases(name), phase_index, factor), 1)


@pytest.mark.parametrize("name", ALL_STUDIES)
def test_masked_air_or_motion_is_no_gain(load_coarse_phases, name):
    pre, *post = phases = load_coarse_phases(name)
    is_body = post[0].array > np.median(post[0].array)
    assert (
        equalize_gains([Volume(phase.array * is_body, phase.grid) for phase in phases], 1)[1] == ()
    )
    moved_pre = Volume(np.roll(pre.array, (1, 2, 1), (0, 1, 2)), pre.grid)
    assert equalize_gains([moved_pre, *post], 1)[1] == ()


def test_change_of_noise_alone_is_no_gain(load_coarse_phases):
    pre, early, _ = load_coarse_phases("breast-axial")
    is_air = pre.array < np.percentile(pre.array, 40)
    denoised = Volume(np.where(is_air, early.array / 2, early.array), early.grid)
    assert equalize_gains([pre, denoised], 1) == ((pre, denoised), ())


@pytest.mark.parametrize("name", ALL_STUDIES)
@pytest.mark.parametrize("signs", [(-1, -1, 1), (1, -1, -1)])
def test_prone_entered_as_supine_is_refused(load_coarse_phases, name, signs):
    with pytest.raises(NotAssessedError, match="patient position"):
        check_positioning(*negate_axes(load_coarse_phases(name), signs))


@pytest.mark.parametrize("name", DICOM_STUDIES + NIFTI_STUDIES)
def test_feet_first_entered_as_head_first_is_noted(load_coarse_phases, name):
    [note] = check_positioning(*negate_axes(load_coarse_phases(name), (-1, 1, -1)))
    assert "patient position" in note


@pytest.mark.parametrize("name", ALL_STUDIES)
def test_partial_slab_is_refused_unless_masks_are_given(load_coarse_phases, name):
    phases = load_coarse_phases(name)[:2]
    slice_count = phases[0].grid.shape[0]
    for slices in (np.s_[:4], np.s_[slice_count // 2 :]):
        slabs = [phase.crop(np.s_[slices, :, :]) for phase in phases]
        with pytest.raises(NotAssessedError, match="lacks coverage"):
            check_positioning(*slabs)
    assert (
        check_positioning(*(phase.crop(np.s_[:4, :, :]) for phase in phases), check_coverage=False)
        == []
    )


@pytest.mark.parametrize("name", ["breast-axial", "breast-multiparametric", "duke_001"])
def test_flat_chest_is_not_refused(load_coarse_phases, name):
    """Imitate a bilateral mastectomy by removing the rows in front of the sternum."""
    pre, early = load_coarse_phases(name)[:2]
    midline = early.array[:, :, early.grid.shape[2] // 2].mean(axis=0)
    sternum_row = np.argmax(midline > 0.4 * midline.max())
    if early.grid.affine[1, 1] < 0:
        sternum_row = len(midline) - np.argmax(midline[::-1] > 0.4 * midline.max())
    box = np.s_[:, :sternum_row, :] if early.grid.affine[1, 1] < 0 else np.s_[:, sternum_row:, :]
    assert check_positioning(pre.crop(box), early.crop(box)) == []
