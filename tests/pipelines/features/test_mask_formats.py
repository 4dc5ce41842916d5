"""Image and mask files as research tools write them give the right region or a refusal."""

import json

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from models.errors import PrognodeError
from node.demo.seg_writer import write_seg
from pipelines.features.loader import find_region_warnings, read_region
from pipelines.features.sets import load_feature_set
from pipelines.imaging.volume import Volume
from pipelines.study.mask_files import read_mask_segments, select_tumor_segments
from pipelines.study.volume_files import open_volume_file
from tests.support.breast_studies import generate_breast_study
from tests.support.dicom_datasets import create_structure_set, save_instances, trace_contours

# Arrays are indexed [x, y, z], as in NIfTI.
IMAGE = np.random.default_rng(0).integers(1, 1000, (40, 30, 10)).astype(np.int16)
MASK = np.zeros(IMAGE.shape, np.uint8)
MASK[5:12, 8:14, 2:5] = 1
EXPECTED = pytest.approx((IMAGE[MASK > 0].mean(), MASK.sum() * 16), rel=1e-4)
AFFINE = np.array([[2, 0, 0, -21], [0, 2, 0, -19], [0, 0, 4, -14], [0, 0, 0, 1]], float)
SHIFTED_AFFINE = AFFINE + np.outer([12, 0, 0, 0], [0, 0, 0, 1])


@pytest.fixture
def write_nifti(tmp_path):
    def write(name, array, sform=AFFINE, qform=None, unit="mm"):
        image = nibabel.Nifti1Image(array, None)
        image.header.set_zooms((2, 2, 4, 1)[: array.ndim])
        image.header.set_xyzt_units(unit)
        for set_form, affine in ((image.set_sform, sform), (image.set_qform, qform)):
            set_form(affine, code=0 if affine is None else 2)
        nibabel.save(image, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def measure(tmp_path):
    """Return a function that gives the mean and the volume in mm³ of a region."""

    def measure_region(image_path, mask_path, *labels, **setting):
        (tmp_path / "set.json").write_text(json.dumps({"setting": {"binWidth": 25} | setting}))
        feature_set = load_feature_set(tmp_path / "set.json")
        region = read_region(image_path, mask_path, feature_set, "dce", labels)[0].crop_to_mask()
        values = region.image.array[region.mask.array]
        return values.mean(), values.size * region.mask.grid.voxel_volume_ml * 1000

    return measure_region


def write_slicer_segmentation(image_path, layers, segments):
    """Write `layers` with a (name, layer, label) tuple for each segment."""
    image = sitk.GetImageFromArray(np.stack([layer.T for layer in layers], -1), isVector=True)
    image.CopyInformation(sitk.ReadImage(image_path))
    for index, values in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), values, strict=False):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, path := image_path.with_name("mask.seg.nrrd"))
    return path


def test_nifti_qform_sform_differ(write_nifti, measure):
    image = write_nifti("image.nii.gz", IMAGE, SHIFTED_AFFINE, AFFINE)
    for forms in ((SHIFTED_AFFINE, None), (None, AFFINE), (SHIFTED_AFFINE, AFFINE)):
        assert measure(image, write_nifti("mask.nii", MASK, *forms)) == EXPECTED
    with pytest.raises(PrognodeError, match=r"image.nii.gz .* qform and sform .* 12.0 mm apart"):
        measure(image, write_nifti("mask.nii", MASK[:20]))
    with pytest.raises(PrognodeError, match=r"mask.nii .* qform and sform"):
        measure(
            write_nifti("image.nii", IMAGE),
            write_nifti("mask.nii", MASK[:20], SHIFTED_AFFINE, AFFINE),
        )


@pytest.mark.parametrize(
    ("array", "sform"),
    [
        (MASK, np.eye(4)),
        (MASK, np.diag([-1, -1, 1, 1])),
        (MASK, np.diag([2, 2, 4, 1])),
        (MASK, None),
        (MASK.T, np.eye(4)),
        (MASK[:20], np.eye(4)),
    ],
)
def test_nifti_mask_without_geometry(write_nifti, measure, array, sform):
    with pytest.raises(PrognodeError, match=r"mask\.nii has no geometry"):
        measure(write_nifti("image.nii", IMAGE), write_nifti("mask.nii", array, sform))


def test_image_without_geometry(write_nifti, measure):
    for sform in (np.diag([2, 2, 4, 1]), np.eye(4)):
        image = write_nifti("image.nii", IMAGE, sform)
        with pytest.raises(PrognodeError, match="the image has no geometry"):
            measure(image, write_nifti("mask.nii", MASK))
    mask = write_nifti("mask.nii", MASK, np.eye(4))
    (warning,) = find_region_warnings(read_region(image, mask, load_feature_set("rectal"))[0])
    assert "voxels of 1 mm" in warning


def test_rounded_direction_cosines(write_nifti, measure):
    rotation = Rotation.from_euler("xyz", (17, -29, 41), degrees=True).as_matrix()
    exact, rounded = AFFINE.copy(), AFFINE.copy()
    exact[:3, :3], rounded[:3, :3] = rotation * (2, 2, 4), rotation.round(3) * (2, 2, 4)
    mask = write_nifti("mask.nii", MASK, exact)
    for qform in (None, exact):
        assert measure(write_nifti("image.nii", IMAGE, rounded, qform), mask) == EXPECTED
    rounded[0, 2] += 1
    with pytest.raises(PrognodeError, match="sheared"):
        measure(write_nifti("image.nii", IMAGE, rounded), mask)


@pytest.mark.parametrize("suffix", [".mha", ".mhd", ".nrrd", ".nhdr", ".nii"])
def test_formats_agree(write_nifti, measure, tmp_path, suffix):
    image = sitk.ReadImage(write_nifti("image.nii", IMAGE))
    mask = write_nifti("mask.nii", MASK)
    for copy in (image, sitk.JoinSeries(image)):
        sitk.WriteImage(copy, tmp_path / f"copy{suffix}")
        assert measure(tmp_path / f"copy{suffix}", mask) == EXPECTED
    sitk.WriteImage(sitk.JoinSeries(image, image), tmp_path / f"copy{suffix}")
    with pytest.raises(PrognodeError, match="several volumes"):
        measure(tmp_path / f"copy{suffix}", mask)


def test_length_units(write_nifti, measure, tmp_path):
    image = write_nifti("image.nii", IMAGE, np.diag([1e-3] * 3 + [1]) @ AFFINE, unit="meter")
    mask = write_nifti("mask.nii", MASK)
    assert measure(image, mask) == EXPECTED
    sitk.WriteImage(sitk.ReadImage(mask), path := tmp_path / "mask.nrrd")
    path.write_bytes(path.read_bytes().replace(b"kinds:", b'space units: "cm" "cm" "cm"\nkinds:'))
    with pytest.raises(PrognodeError, match="length unit cm"):
        measure(image, path)


def test_floating_point_labels(write_nifti, measure):
    image = write_nifti("image.nii", IMAGE)
    assert measure(image, write_nifti("mask.nii", np.where(MASK, 0.9999, np.nan))) == EXPECTED
    with pytest.raises(PrognodeError, match="probability map"):
        measure(image, write_nifti("mask.nii", np.where(MASK, 1, 0.3)), label=1)


def test_slicer_layered_seg_nrrd(write_nifti, measure):
    image, body = write_nifti("image.nii", IMAGE), np.ones_like(MASK)
    mask = write_slicer_segmentation(image, [MASK, body], [("Tumour", 0, 1), ("Body", 1, 1)])
    assert measure(image, mask, "1", label_channel=0) == EXPECTED
    assert measure(image, mask) == measure(image, mask, "1") == EXPECTED
    assert measure(image, mask, "body") == measure(image, mask, label_channel=1) != EXPECTED
    with pytest.raises(PrognodeError, match="None is in layer 2"):
        measure(image, mask, label_channel=2)

    file = open_volume_file(write_slicer_segmentation(image, [body, MASK], [("Body",), ("Mass",)]))
    (tumor,) = select_tumor_segments(read_mask_segments(file, file.select_grid()))
    assert tumor.load().array.sum() == MASK.sum()

    mask = write_slicer_segmentation(image, [MASK, body], [("Segment_1",), ("Segment_2",)])
    with pytest.raises(PrognodeError, match=r"1 in layer 1 \(Segment_2\). Choose one"):
        measure(image, mask, "1")


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_extract_joins_tumour_segments(tmp_path, measure, modality):
    generated = generate_breast_study(tmp_path / "images", breasts="left")[0]
    grid, image = generated.masks[0].grid, generated.reference[0].parent
    masks = [Volume(np.zeros(grid.shape, bool), grid) for _ in range(2)]
    masks[0].array[2:5, 5:9, 5:9] = masks[1].array[2:5, -9:-5, -9:-6] = True
    if modality == "SEG":
        path = write_seg(tmp_path / "seg.dcm", generated.reference, masks)
    else:
        rois = [(f"Tumour {index + 1}", "", trace_contours(masks[index])) for index in (0, 1)]
        (path,) = save_instances(tmp_path, [create_structure_set(rois)])

    with pytest.raises(PrognodeError, match=r"2 \(Tumour 2\). Choose one with --label"):
        measure(image, path)
    assert measure(image, path, "2")[1] == pytest.approx(36_000 * grid.voxel_volume_ml)
    joined = read_region(image, path, load_feature_set("shrinkage"), "dce", ["1", "tumour 2"])[0]
    assert joined.mask.array.sum() == 84
    assert "2 parts" in find_region_warnings(joined)[0]
