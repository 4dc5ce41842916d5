"""An RTSTRUCT is read wherever a SEG is, and both are checked against their references."""

import numpy as np
import pydicom
import pytest
from pydicom.uid import CTImageStorage, MRImageStorage
from scipy.spatial.transform import Rotation

from node.workflow.admission import is_same_image
from pipelines.errors import NotAssessedError
from pipelines.imaging.contours import rasterize_contours
from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import Grid, Volume
from pipelines.study.loader import load_image, read_dicom_segments
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    VOLUME_SHAPE,
    create_dataset,
    create_dce_series,
    create_seg,
    create_structure_set,
    create_tumor_mask,
    get_mask_positions,
    save_and_read_study,
    save_instances,
    trace_contours,
)

GRID = Grid(VOLUME_SHAPE, AXIAL_AFFINE)
TUMOR = Volume(create_tumor_mask(), GRID)
TUMOR_ROI = ("GTV", "GTV", trace_contours(TUMOR))


def read_with_dce(directory, *instances):
    return save_and_read_study(directory, [*create_dce_series(), *instances])


def load_positions(study):
    (segmentation,) = study.tumor_segmentations
    return [get_mask_positions(segment.load()) for segment in segmentation.segments]


def create_rectangle(index, top, left, bottom, right):
    corners = [(top, left), (top, right), (bottom, right), (bottom, left)]
    return GRID.to_lps([(index, *corner) for corner in corners])


def create_reference(image):
    return create_dataset(
        ReferencedSOPClassUID=MRImageStorage, ReferencedSOPInstanceUID=image.SOPInstanceUID
    )


def rotate_affine(affine):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xyz", (25, -15, 10), degrees=True).as_matrix()
    return rotation @ affine


@pytest.mark.parametrize("affine", [AXIAL_AFFINE, rotate_affine(AXIAL_AFFINE)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_contours_reproduce_mask_with_holes_and_islands(tmp_path, affine, axes):
    array = np.random.default_rng(0).random(VOLUME_SHAPE) > 0.6
    array[2] = False
    array[2, 1:10, 1:10] = True
    array[2, 3:8, 3:8] = False
    array[2, 5, 5] = True
    grid = Grid(VOLUME_SHAPE, affine)
    reformatted = array.transpose(axes)
    contours = trace_contours(Volume(reformatted, Grid(reformatted.shape, affine[:, [*axes, 3]])))

    study = save_and_read_study(
        tmp_path, [*create_dce_series(affine=affine), create_structure_set([("GTV", "", contours)])]
    )

    (segmentation,) = study.tumor_segmentations
    assert np.array_equal(segmentation.segments[0].load().resample(grid).array, array)
    assert segmentation.note == "The outlines are from an RTSTRUCT made by a person."


@pytest.mark.parametrize(
    ("rectangles", "is_xor", "voxel_count"),
    [
        ([(1, 1, 4, 4)], False, 16),
        ([(0.5, 0.5, 4.5, 4.5)] * 2, False, 16),
        ([(0.5, 0.5, 4.5, 4.5), (2.5, 2.5, 6.5, 6.5)], False, 28),
        ([(0.5, 0.5, 4.5, 4.5), (2.5, 2.5, 6.5, 6.5)], True, 24),
        ([(2, 2, 4, 4), (1, 1, 5, 5)], False, 24),
    ],
    ids=["through centers", "duplicate", "crossing", "xor", "hole through centers"],
)
def test_contours_in_one_plane(rectangles, is_xor, voxel_count):
    contours = [create_rectangle(2, *rectangle) for rectangle in rectangles]
    assert rasterize_contours(contours, GRID, "ROI 1", is_xor).array.sum() == voxel_count


@pytest.mark.parametrize(
    ("affine", "spacing_mm"), [(np.eye(4), 2), (np.eye(4), 0.7), (rotate_affine(np.eye(4)), 2.5)]
)
def test_contours_off_image_slices_preserve_volume(affine, spacing_mm):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.stack([0 * angles, np.cos(angles), np.sin(angles)], axis=1)
    contours = [
        (circle * np.sqrt(15**2 - depth**2) + (depth, 0, 0)) @ affine[:3, :3].T
        for depth in np.arange(-14, 15, spacing_mm)
    ]
    mask = rasterize_contours(contours, Grid((9, 9, 9), np.eye(4)), "ROI 1")
    assert compute_volume_ml(mask) == pytest.approx(14.14, rel=0.03)


def test_irregular_contours_are_refused():
    sparse = [create_rectangle(index, 1, 1, 5, 5) for index in (0, 2, 5)]
    with pytest.raises(NotAssessedError, match="unevenly spaced"):
        rasterize_contours(sparse, GRID, "ROI 1")
    with pytest.raises(NotAssessedError, match="parallel planes"):
        rasterize_contours([sparse[0], sparse[1][:, ::-1]], GRID, "ROI 1")


def test_only_tumor_rois_are_used(tmp_path):
    names_by_type = {
        "EXTERNAL": ["BODY"],
        "PTV": ["Tumour"],
        "ORGAN": ["Heart", "Breast_L", "Breast_L-GTV", "Tumor"],
        "GTV": ["GTV_Edema", "GTVn1", "GTV_LN", "Bladder", "Primary"],
        "": ["CTV tumour", "GTV+5mm", "GTV_ring", "Box", "ROI 1", "GTV_prim", "GTVp1"],
    }
    rois = [(name, kind, TUMOR_ROI[2]) for kind, names in names_by_type.items() for name in names]
    (segmentation,) = read_with_dce(tmp_path, create_structure_set(rois)).tumor_segmentations
    labels = [segment.label for segment in segmentation.segments]
    assert labels == ["Tumor", "Primary", "GTV_prim", "GTVp1"]


def test_roi_without_contours_does_not_erase_findings(tmp_path):
    study = read_with_dce(tmp_path, create_structure_set([("GTV", "GTV", [])]))
    assert (study.tumor_segmentations, route_study(study).missing) == ((), ())


def test_unnamed_roi_gives_note(tmp_path):
    study = read_with_dce(tmp_path, create_structure_set([("ROI-1", "", TUMOR_ROI[2])]))
    assert "RTSTRUCT in series 400 was not used" in study.notes[0]


def test_absent_source_blocks_study_unless_it_is_ct(tmp_path):
    structure_set = create_structure_set([TUMOR_ROI], 70, "1.9")
    assert "waiting for its images" in route_study(read_with_dce(tmp_path, structure_set)).reason

    for contour in structure_set.ROIContourSequence[0].ContourSequence:
        contour.ContourImageSequence = [create_dataset(ReferencedSOPClassUID=CTImageStorage)]
    study = read_with_dce(tmp_path, structure_set)
    assert not route_study(study).missing
    assert "drawn on a CT" in study.notes[0]


@pytest.mark.parametrize("is_undefined_length", [False, True])
def test_truncated_structure_set_blocks_study(tmp_path, is_undefined_length):
    structure_set = create_structure_set([TUMOR_ROI])
    structure_set["ROIContourSequence"].is_undefined_length = is_undefined_length
    paths = save_instances(tmp_path, [*create_dce_series(), structure_set])
    assert load_positions(read_study(paths)) == [get_mask_positions(TUMOR)]
    paths[-1].write_bytes(paths[-1].read_bytes()[:-200])
    assert "cut short" in route_study(read_study(paths)).reason


def test_other_contours_under_one_uid_are_a_conflict(tmp_path):
    structure_set = create_structure_set([TUMOR_ROI])
    (original,) = save_instances(tmp_path, [structure_set])
    structure_set.PatientName = "Corrected^Name"
    (renamed,) = save_instances(tmp_path, [structure_set])
    del structure_set.ROIContourSequence[0].ContourSequence[0]
    (edited,) = save_instances(tmp_path, [structure_set])
    assert (is_same_image(original, renamed), is_same_image(original, edited)) == (True, False)


@pytest.mark.parametrize(
    ("slice_indices", "shift_mm", "is_consistent"),
    [
        ((1, 2, 4), (0, 0, 0), True),
        ((1, 2, 4), (0.5, 0.5, 1), True),
        ((0, 0, 0), (0, 0, 0), True),
        ((4, 3, 1), (0, 0, 0), False),
        ((1, 2, 4), (0, 0, 3), False),
        ((1, 2, 4), (6, 0, 0), False),
    ],
)
def test_seg_positions_against_references(tmp_path, slice_indices, shift_mm, is_consistent):
    images, affine = create_dce_series(), AXIAL_AFFINE.copy()
    affine[:3, 3] += shift_mm
    seg = create_seg(TUMOR.array, affine, source_series_number=10)
    for frame, index in zip(seg.PerFrameFunctionalGroupsSequence, slice_indices, strict=True):
        references = [create_reference(images[index])]
        frame.DerivationImageSequence = [create_dataset(SourceImageSequence=references)]

    decision = route_study(save_and_read_study(tmp_path, [*images, seg]))

    assert (not decision.missing) == is_consistent
    assert ("contradict its references" not in decision.reason) == is_consistent


@pytest.mark.parametrize(("slice_indices", "missing_count"), [((1, 2, 4), 0), ((4, 3, 1), 1)])
def test_contour_positions_against_references(tmp_path, slice_indices, missing_count):
    images, structure_set = create_dce_series(), create_structure_set([TUMOR_ROI])
    contours = structure_set.ROIContourSequence[0].ContourSequence
    for contour, index in zip(contours, slice_indices, strict=True):
        contour.ContourImageSequence = [create_reference(images[index])]
    decision = route_study(save_and_read_study(tmp_path, [*images, structure_set]))
    assert len(decision.missing) == missing_count


def test_mask_of_other_images_is_refused(tmp_path):
    paths = save_instances(tmp_path, create_dce_series(1))
    contours = np.array([create_rectangle(1.4, 1, 1, 5, 5)])
    (path,) = save_instances(tmp_path, [create_structure_set([("GTV", "", contours)], 70, "1.9")])
    with pytest.raises(NotAssessedError, match="drawn on other images"):
        read_dicom_segments(path, GRID, paths)[0].load()


def test_real_structure_set_matches_contour_areas(realdata):
    directory = realdata("pet-sarcoma")
    grid = load_image([directory / "image"])[0].grid
    segments = read_dicom_segments(directory / "mask", grid, [directory / "image"])
    assert [(item.name, item.is_tumor) for item in segments] == [
        ("GTV_Mass", True),
        ("GTV_Edema", False),
    ]
    rois = pydicom.dcmread(directory / "mask" / "1-1.dcm").ROIContourSequence
    for segment, roi in zip(segments, rois, strict=True):
        polygons = [np.reshape(item.ContourData, (-1, 3)) for item in roi.ContourSequence]
        area_mm2 = sum(np.cross(points, np.roll(points, 1, 0))[:, 2].sum() for points in polygons)
        expected_ml = abs(area_mm2) / 2 * grid.spacing[0] / 1000
        assert compute_volume_ml(segment.load()) == pytest.approx(expected_ml, rel=0.05)
