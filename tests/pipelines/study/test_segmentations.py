import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.provenance import compute_seg_checksum
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Grid, Volume
from pipelines.study.loader import load_image, open_segmentation, read_dicom_segments
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from pipelines.study.segment_classification import is_tumor_segment
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    NEOPLASM_CODE,
    T1_ATTRIBUTES,
    T2_ATTRIBUTES,
    TISSUE_CODE,
    VOLUME_SHAPE,
    create_code_sequence,
    create_dataset,
    create_dce_series,
    create_sagittal_affine,
    create_seg,
    create_series,
    create_tissue_array,
    create_tumor_mask,
    get_mask_positions,
    save_instances,
)

EXPECTED_POSITIONS = get_mask_positions(
    Volume(create_tumor_mask(), Grid(VOLUME_SHAPE, AXIAL_AFFINE))
)


@pytest.fixture(scope="module")
def read_study_with_dce(tmp_path_factory):
    """Return a function that reads a study of one DCE plus the given instances."""
    paths = save_instances(tmp_path_factory.mktemp("dce"), create_dce_series())
    return lambda *extra_instances: read_study(
        paths + save_instances(tmp_path_factory.mktemp("more"), extra_instances)
    )


def load_first_mask(study):
    return study.tumor_segmentations[0].segments[0].load()


@pytest.mark.parametrize(
    ("name", "images", "segment", "voxel_count", "reference_file"),
    [
        ("liver.dcm", "ct-3slice", 1, 107_098, "liver_seg.nrrd"),
        ("partial_overlaps.dcm", "ct-3slice", 1, 9602, "partial_overlaps-1.nrrd"),
        ("partial_overlaps.dcm", "ct-3slice", 2, 11_888, "partial_overlaps-2.nrrd"),
        ("partial_overlaps.dcm", "ct-3slice", 3, 10_743, "partial_overlaps-3.nrrd"),
        ("partial_overlaps.dcm", "ct-3slice", 4, 6693, "partial_overlaps-1.nrrd"),
        ("partial_overlaps.dcm", "ct-3slice", 5, 4713, "partial_overlaps-1.nrrd"),
        ("23x38x3/seg/label.seg", "23x38x3/image", 1, 322, "23x38x3/nrrd/label.nrrd"),
        ("23x38x3/seg/label.seg", "23x38x3/multiframe", 1, 322, "23x38x3/nrrd/label.nrrd"),
        ("24x38x3/seg/label.seg", "24x38x3/image", 1, 315, "24x38x3/nrrd/label.nrrd"),
        ("sparse-labelmap-noppv.dcm", "24x38x3/image", 1, 630, "sparse_labelmap_noppv_seg.nrrd"),
        ("sparse-labelmap-ppv5.dcm", "24x38x3/image", 1, 630, "sparse_labelmap_ppv5_seg.nrrd"),
    ],
)
def test_dcmqi_seg_matches_reference_mask(
    realdata, name, images, segment, voxel_count, reference_file
):
    directory = realdata("seg") / "dcmqi"
    grid = load_image([directory / images])[0].grid
    segments = read_dicom_segments(directory / name, grid, [directory / images])
    mask = next(item for item in segments if item.number == segment).load()
    labels = Volume.from_sitk(sitk.ReadImage(directory / reference_file))
    expected = Volume(labels.array == segment, labels.grid).resample(mask.grid)
    assert mask.array.sum() == voxel_count
    assert np.array_equal(mask.array, expected.array)


@pytest.mark.parametrize(
    "name",
    ["binary", "binary_overlap", "binary_fractional", "true_fractional", "binary_single_frame"],
)
def test_highdicom_seg_matches_highdicom_volume(realdata, name):
    path = realdata("seg") / "highdicom" / f"seg_image_ct_{name}.dcm"
    highdicom_seg = hd.seg.segread(path)
    for segment_number in highdicom_seg.segment_numbers:
        volume = highdicom_seg.get_volume(segment_numbers=[segment_number])
        expected = Volume(volume.array[..., 0] >= 0.5, Grid(volume.spatial_shape, volume.affine))
        assert get_mask_positions(
            open_segmentation(path).load_mask(segment_number)
        ) == get_mask_positions(expected)
    if name == "binary":
        assert open_segmentation(path).load_mask(1).array.sum() == 638


def test_real_tissue_seg_loads_as_non_tumor(realdata):
    for name, file in [("breast-sagittal", "mask"), ("breast-axial", "tissue-seg")]:
        study = read_study([realdata(name)])
        assert not study.tumor_segmentations
        tissue_seg = open_segmentation(realdata(name) / file)
        grid = study.dce[0].phases[0].volume.grid
        voxel_count = sum(
            tissue_seg.load_mask(segment_number, [grid]).array.sum()
            for segment_number in tissue_seg.segment_descriptions
        )
        assert voxel_count == np.count_nonzero(
            pydicom.dcmread(tissue_seg.instance.path).pixel_array
        )


@given(axes=st.permutations(range(3)), flips=st.tuples(*[st.booleans()] * 3))
def test_mask_invariant_to_frame_order_and_orientation(read_study_with_dce, axes, flips):
    mask, affine = create_tumor_mask().transpose(axes), AXIAL_AFFINE[:, [*axes, 3]]
    for axis in np.flatnonzero(flips):
        mask = np.flip(mask, axis)
        affine[:, 3] += affine[:, axis] * (mask.shape[axis] - 1)
        affine[:, axis] *= -1
    assert (
        get_mask_positions(load_first_mask(read_study_with_dce(create_seg(mask, affine))))
        == EXPECTED_POSITIONS
    )


def test_seg_on_finer_grid_is_resampled(read_study_with_dce):
    upsampled = create_tumor_mask().repeat(2, 0).repeat(2, 1).repeat(2, 2)
    scale_affine = np.diag([0.5, 0.5, 0.5, 1])
    scale_affine[:3, 3] = -0.25
    assert (
        get_mask_positions(
            load_first_mask(
                read_study_with_dce(
                    create_seg(upsampled, AXIAL_AFFINE @ scale_affine, source_series_number=11)
                )
            )
        )
        == EXPECTED_POSITIONS
    )


@pytest.mark.parametrize("offset", [0.5, -0.5, 1.5])
def test_offset_seg_preserves_volume(read_study_with_dce, offset):
    affine = AXIAL_AFFINE.copy()
    affine[2, 3] += offset
    mask = load_first_mask(read_study_with_dce(create_seg(create_tumor_mask(), affine)))
    assert mask.array.sum() == create_tumor_mask().sum()
    assert get_mask_positions(mask) == EXPECTED_POSITIONS or offset == 1.5


def test_incorrect_slice_spacing_is_ignored(read_study_with_dce):
    segmentation = create_seg(create_tumor_mask())
    segmentation.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 1
    assert (
        get_mask_positions(load_first_mask(read_study_with_dce(segmentation))) == EXPECTED_POSITIONS
    )


@pytest.mark.parametrize(("inside_value", "outside_value"), [(200, 100), (1, 0)])
def test_fractional_seg_threshold(read_study_with_dce, inside_value, outside_value):
    stored_values = np.where(create_tumor_mask(), inside_value, outside_value).astype(np.uint8)[
        [1, 2, 4]
    ]
    attributes = {"BitsAllocated": 8, "BitsStored": 8, "PixelData": stored_values.tobytes()}
    segmentation = create_seg(
        create_tumor_mask(), SegmentationType="FRACTIONAL", MaximumFractionalValue=255, **attributes
    )
    assert (
        get_mask_positions(load_first_mask(read_study_with_dce(segmentation))) == EXPECTED_POSITIONS
    )


def test_empty_segment_gives_empty_mask(read_study_with_dce):
    assert not load_first_mask(
        read_study_with_dce(create_seg(np.zeros(VOLUME_SHAPE, bool)))
    ).array.any()


def test_segment_outside_images_raises(read_study_with_dce):
    affine = AXIAL_AFFINE.copy()
    affine[2, 3] += 12
    with pytest.raises(NotAssessedError, match=r"segment 1 of the SEG in series 300.*outside"):
        load_first_mask(
            read_study_with_dce(create_seg(create_tumor_mask(), affine, source_series_number=11))
        )


@pytest.mark.parametrize(
    ("property_type", "label", "expected"),
    [
        (NEOPLASM_CODE, "Segment 1", True),
        (("4147007", "Masse"), "x", True),
        (("C1", "Enhancing lesion"), "x", True),
        (("76752008", "Breast"), "Tumour", False),
        (("79654002", "Edema"), "Lesion 2", False),
        (TISSUE_CODE, "Lesion 2", True),
        (TISSUE_CODE, "GTVp", True),
        (TISSUE_CODE, "Läsion", True),
        (TISSUE_CODE, "rough box", True),
        (TISSUE_CODE, "Segment 1", False),
        (TISSUE_CODE, "Background", False),
        (TISSUE_CODE, "peritumoral ring", False),
        (TISSUE_CODE, "non-tumor", False),
        (TISSUE_CODE, "tumor bed", False),
    ],
)
def test_tumor_classification_by_code_then_label(property_type, label, expected):
    segment = create_dataset(
        SegmentLabel=label, SegmentedPropertyTypeCodeSequence=create_code_sequence(*property_type)
    )
    assert is_tumor_segment(DicomAttributes.from_dataset(segment)) == expected


def test_unlabeled_segment_is_excluded_with_note(read_study_with_dce):
    study = read_study_with_dce(
        create_seg(create_tumor_mask(), label="Segment 1", property_type=TISSUE_CODE)
    )
    assert not study.tumor_segmentations
    assert "no segment is marked as tumour" in study.notes[0]


def test_seed_segment_detected_by_label(read_study_with_dce):
    study = read_study_with_dce(
        create_seg(create_tumor_mask(), label="Tumour seed"),
        create_seg(create_tumor_mask(), series_number=299),
    )
    assert [
        tumor_segmentation.segments[0].kind for tumor_segmentation in study.tumor_segmentations
    ] == ["rough", "outline"]


def test_segs_ranked_by_manual_then_newest(read_study_with_dce):
    segmentations = [
        create_seg(
            create_tumor_mask(), series_number=303, ContentDate="20240507", ContentTime="0900"
        ),
        create_seg(
            create_tumor_mask(), series_number=302, ContentDate="20240509", algorithm="AUTOMATIC"
        ),
        create_seg(
            create_tumor_mask(), series_number=301, ContentDate="20240507", ContentTime="1000"
        ),
    ]
    ranked_uids = [
        tumor_segmentation.sop_instance_uid
        for tumor_segmentation in read_study_with_dce(*segmentations).tumor_segmentations
    ]
    assert ranked_uids == [segmentations[index].SOPInstanceUID for index in (2, 0, 1)]


def test_seg_without_source_images_blocks_study(read_study_with_dce):
    segmentation = create_seg(
        create_tumor_mask(), create_sagittal_affine(5), source_series_number=3
    )
    assert "waiting for its images" in route_study(read_study_with_dce(segmentation)).missing[0]
    assert (
        "waiting"
        in route_study(
            read_study_with_dce(create_seg(create_tumor_mask(), FrameOfReferenceUID="1.9"))
        ).missing[0]
    )
    study = read_study_with_dce(
        segmentation,
        *create_series(3, create_tissue_array(), create_sagittal_affine(5), **T2_ATTRIBUTES),
    )
    assert not route_study(study).missing
    assert (study.tumor_segmentations[0].source_role, study.tumor_segmentations[0].series_uid) == (
        "t2",
        "1.2.4.3",
    )


def test_seg_referencing_absent_subtraction_uses_dce(read_study_with_dce):
    study = read_study_with_dce(create_seg(create_tumor_mask(), source_series_number=77))
    assert study.tumor_segmentations[0].source_role == "dce"
    assert get_mask_positions(load_first_mask(study)) == EXPECTED_POSITIONS


def test_segmented_t2_is_retained_with_repeat(read_study_with_dce):
    t2_images = create_series(3, create_tissue_array(), **T2_ATTRIBUTES) + create_series(
        4, create_tissue_array(1), **T2_ATTRIBUTES
    )
    assert [t2.reference.series_number for t2 in read_study_with_dce(*t2_images).t2] == [4]
    assert [
        t2.reference.series_number
        for t2 in read_study_with_dce(
            *t2_images, create_seg(create_tumor_mask(), source_series_number=3)
        ).t2
    ] == [
        4,
        3,
    ]


def create_prognode_seg():
    segmentation = create_seg(
        create_tumor_mask(),
        algorithm="AUTOMATIC",
        Manufacturer="Prognode",
        source_series_number=900,
    )
    segmentation.SegmentSequence[0].SegmentAlgorithmName = "Prognode"
    segmentation.SoftwareVersions = ["1", compute_seg_checksum(segmentation)]
    return segmentation


def test_prognode_results_do_not_affect_routing(read_study_with_dce):
    image_type = ["DERIVED", "SECONDARY", "SUBTRACTION"]
    study = read_study_with_dce(
        create_prognode_seg(),
        *create_series(900, create_tissue_array(), ImageType=image_type, **T1_ATTRIBUTES),
    )
    assert route_study(study) == route_study(read_study_with_dce())
    assert study.notes == ()


def test_edited_prognode_seg_is_manual(read_study_with_dce):
    edited = create_prognode_seg()
    edited.update(
        {
            "Manufacturer": "Viewer",
            "PixelData": create_seg(np.roll(create_tumor_mask(), 1, 2)).PixelData,
        }
    )
    del edited.SoftwareVersions
    assert read_study_with_dce(edited).tumor_segmentations[0].is_manual


def test_regridded_prognode_seg_does_not_block(read_study_with_dce):
    upsampled = create_seg(
        create_tumor_mask().repeat(2, 1),
        AXIAL_AFFINE @ np.diag([1, 0.5, 1, 1]),
        source_series_number=900,
    )
    upsampled.SegmentSequence[0].SegmentAlgorithmName = "Prognode"
    study = read_study_with_dce(upsampled)
    assert not route_study(study).missing
    assert load_first_mask(study).array.sum() == create_tumor_mask().sum()


def test_seg_on_scanner_subtraction_uses_dce(read_study_with_dce):
    subtraction = create_series(
        20, create_tissue_array(), SeriesDescription="dyn_SUB", **T1_ATTRIBUTES
    )
    assert (
        get_mask_positions(
            load_first_mask(
                read_study_with_dce(
                    *subtraction, create_seg(create_tumor_mask(), source_series_number=20)
                )
            )
        )
        == EXPECTED_POSITIONS
    )


def test_seg_without_matching_frame_of_reference_uses_dce(tmp_path):
    study = read_study(
        save_instances(
            tmp_path,
            [
                *create_dce_series(FrameOfReferenceUID=""),
                create_seg(create_tumor_mask(), source_series_number=900),
            ],
        )
    )
    assert get_mask_positions(load_first_mask(study)) == EXPECTED_POSITIONS
