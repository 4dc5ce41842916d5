import subprocess

import highdicom as hd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Volume
from pipelines.study.loader import load_image
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    T2_ATTRIBUTES,
    create_dce_series,
    create_sagittal_affine,
    create_series,
    create_tissue_array,
    get_phase_indices,
    save_and_read_study,
    save_instances,
)
from tests.support.environment import find_program

INDEX_ARRAY = np.arange(4 * 34 * 36, dtype=np.uint16).reshape(4, 34, 36)
euler_angles = st.tuples(*[st.integers(-180, 180)] * 3)


def create_rotated_affine(degrees):
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return rotation @ AXIAL_AFFINE


def assert_voxel_positions(volume, affine):
    """Assert each voxel's LPS position; its value is its flat index in `INDEX_ARRAY`."""
    assert volume.array.size == INDEX_ARRAY.size
    positions = volume.grid.to_lps(np.indices(volume.array.shape).reshape(3, -1).T)
    indices = np.column_stack(np.unravel_index(volume.array.ravel(), INDEX_ARRAY.shape))
    np.testing.assert_allclose(positions, indices @ affine[:3, :3].T + affine[:3, 3], atol=1e-3)


@given(
    degrees=euler_angles,
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.booleans()] * 3),
    random=st.randoms(),
)
def test_voxel_positions_invariant_to_order_and_orientation(
    tmp_path_factory, degrees, axes, flips, random
):
    expected_affine = create_rotated_affine(degrees)
    array, affine = INDEX_ARRAY.transpose(axes), expected_affine[:, [*axes, 3]]
    for axis in np.flatnonzero(flips):
        array = np.flip(array, axis)
        affine[:, 3] += affine[:, axis] * (array.shape[axis] - 1)
        affine[:, axis] *= -1
    images = create_series(1, array, affine, **T2_ATTRIBUTES)
    for number, image in enumerate(random.sample(images, len(images))):
        image.InstanceNumber = number
    random.shuffle(images)
    assert_voxel_positions(
        save_and_read_study(tmp_path_factory.mktemp("s"), images).t2[0].load(), expected_affine
    )


@given(
    degrees=euler_angles,
    enhanced=st.booleans(),
    syntax=st.sampled_from(
        [
            uid.ImplicitVRLittleEndian,
            uid.ExplicitVRLittleEndian,
            uid.DeflatedExplicitVRLittleEndian,
            uid.RLELossless,
            uid.JPEGLSLossless,
            uid.JPEG2000Lossless,
        ]
    ),
)
def test_voxel_positions_invariant_to_encoding(tmp_path_factory, degrees, enhanced, syntax):
    images = create_series(1, INDEX_ARRAY, create_rotated_affine(degrees), **T2_ATTRIBUTES)
    if enhanced:
        images = [convert_to_enhanced(images)]
    for image in images:
        if syntax.is_compressed:
            image.compress(syntax)
        else:
            image.file_meta.TransferSyntaxUID = syntax
    assert_voxel_positions(
        save_and_read_study(tmp_path_factory.mktemp("s"), images).t2[0].load(),
        create_rotated_affine(degrees),
    )


def convert_to_enhanced(images):
    for image in images:
        image.update({"AccessionNumber": "", "PatientBirthDate": "", "PatientSex": ""})
        image.update({"StudyID": "", "StudyTime": "", "Manufacturer": "Any"})
    return hd.legacy.LegacyConvertedEnhancedMRImage(images, hd.UID(), 1, hd.UID(), 1)


def test_enhanced_instance_splits_into_phases(tmp_path):
    images = create_dce_series(
        SeriesInstanceUID="1.2.4.10", SeriesNumber=10, AcquisitionDate="20240506"
    )
    [acquisition] = save_and_read_study(tmp_path, [convert_to_enhanced(images[::-1])]).dce
    assert get_phase_indices(acquisition) == [0, 1, 2]
    assert [phase.seconds for phase in acquisition.phases] == [-45, 45, 135]
    assert all(frame.frame_number for frame in acquisition.phases[1].volume.reference.frames)


@pytest.mark.parametrize("command", [["dcmcjpeg"], ["dcmconv", "+tb"], ["dcmconv", "-F", "+ti"]])
def test_read_dcmtk_encodings(tmp_path, command):
    for path in save_instances(tmp_path, create_series(1, INDEX_ARRAY, **T2_ATTRIBUTES)):
        subprocess.run([find_program(command[0]), *command[1:], path, path], check=True)
    assert_voxel_positions(load_image([tmp_path])[0], AXIAL_AFFINE)


@pytest.mark.parametrize("directory", ["breast-axial/pre", "pelvis/t2", "pelvis/adc"])
def test_real_volumes_match_itk(realdata, directory):
    name, series_name = directory.split("/")
    directory = realdata(name) / series_name
    expected = Volume.from_sitk(
        sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory))
    )
    actual, _ = load_image([directory])
    assert actual.grid.matches(expected.grid)
    assert np.array_equal(actual.array, expected.array)


@pytest.mark.parametrize(
    ("case", "expected_message"),
    [
        ("gantrytilting", r"slices of series 4 are tilted.*LPS \(-106.8, -256.6, -47.0\)"),
        ("notavolume", r"LPS \(-139.2, -384.2, 61.5\) is repeated 4 times in series 4"),
        ("sliceincrement", r"A slice is missing from series 2 between .*28.1\) and .*38.1\)"),
        ("sliceorientation", r"mixed orientations in series 202: the slice at LPS"),
    ],
)
def test_real_irregular_stacks_are_rejected(realdata, case, expected_message):
    with pytest.raises(NotAssessedError, match=expected_message):
        load_image([realdata("geometry") / case])


def create_image_remover(*indices):
    return lambda images: [image for i, image in enumerate(images) if i not in indices]


def create_image_modifier(index, **attributes):
    return lambda images: (images[index].update(attributes), images)[1]


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (
            create_image_remover(8),
            "A slice is missing from series 11 between LPS (-12.0, -10.0, 8.0) and",
        ),
        (create_image_remover(8, 9), "2 slices are missing from series 11"),
        (create_image_remover(11), "Slices are missing from series 11: it has 5"),
        (create_image_remover(7, 8, 9, 10, 11), "single slice in series 11"),
        (create_image_remover(7, 9, 11), "A slice is missing from series 11"),
        (
            create_image_modifier(8, ImagePositionPatient=[-12, -10, 8]),
            "8.0) is repeated 2 times in series 11",
        ),
        (
            create_image_modifier(8, ImagePositionPatient=[-12, -10, 11.6]),
            "series 11 are unevenly spaced",
        ),
        (
            create_image_modifier(8, ImagePositionPatient=[-11, -10, 11]),
            "series 11 are tilted or shifted",
        ),
        (
            create_image_modifier(8, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]),
            "orientations in series 11",
        ),
        (
            create_image_modifier(9, ImageOrientationPatient=[0, 1, 0, 0, 0, -1]),
            "orientations in series 11",
        ),
        (create_image_modifier(8, PixelSpacing=[1, 1]), "mixed image sizes in series 11"),
        (
            create_image_modifier(8, ImagePositionPatient=None),
            "series 11 has no valid Image Position",
        ),
        (create_image_modifier(9, PixelSpacing=[0, 0]), "series 11 has no valid Pixel Spacing"),
    ],
)
def test_invalid_phase_geometry_blocks_study(tmp_path, corrupt, expected_message):
    decision = route_study(save_and_read_study(tmp_path, corrupt(create_dce_series())))
    assert decision.pipeline == "breast-mri"
    assert expected_message in decision.missing[0]


def test_invalid_optional_series_adds_note(tmp_path):
    study = save_and_read_study(
        tmp_path,
        create_dce_series()
        + create_image_remover(2)(create_series(3, create_tissue_array(), **T2_ATTRIBUTES)),
    )
    assert not route_study(study).missing
    assert study.notes[0].startswith("The T2 was left out. A slice is missing from series 3")


def test_non_image_and_duplicate_files_are_ignored(tmp_path):
    images = create_series(1, INDEX_ARRAY, **T2_ATTRIBUTES)
    presentation_state, secondary_capture, localizer = create_series(
        1, INDEX_ARRAY[:3], create_sagittal_affine(0), first_instance_number=0, **T2_ATTRIBUTES
    )
    presentation_state.update(
        {"SOPClassUID": uid.GrayscaleSoftcopyPresentationStateStorage, "Modality": "PR"}
    )
    del presentation_state.PixelData
    secondary_capture.SOPClassUID = uid.SecondaryCaptureImageStorage
    localizer.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    save_instances(tmp_path, [presentation_state, secondary_capture, localizer, *images, images[1]])
    (tmp_path / "notes.txt").write_text("not an image")
    assert_voxel_positions(load_image([tmp_path])[0], AXIAL_AFFINE)


def test_per_slice_rescale(tmp_path):
    images = create_series(1, INDEX_ARRAY, **T2_ATTRIBUTES)
    for index, image in enumerate(images):
        image.update({"RescaleSlope": index + 1, "RescaleIntercept": -index})
    slice_indices = np.arange(4).reshape(4, 1, 1)
    loaded = save_and_read_study(tmp_path, images).t2[0].load().array
    assert loaded.dtype == np.float32
    assert np.array_equal(loaded, INDEX_ARRAY * (slice_indices + 1) - slice_indices)


@pytest.mark.parametrize(("pixel_representation", "expected"), [(0, 0xFFE), (1, -2)])
def test_bits_above_bits_stored_are_masked(tmp_path, pixel_representation, expected):
    stored_values = np.full((2, 4, 4), 0x4FFE, np.uint16)
    images = create_series(
        1,
        stored_values,
        BitsStored=12,
        HighBit=11,
        PixelRepresentation=pixel_representation,
        **T2_ATTRIBUTES,
    )
    assert (save_and_read_study(tmp_path, images).t2[0].load().array == expected).all()
