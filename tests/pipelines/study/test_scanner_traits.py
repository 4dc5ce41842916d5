"""Traits of scanners and exports that would change a breast study's result."""

import copy

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom.uid import JPEG2000, ImplicitVRLittleEndian, generate_uid

from node.results.writer import write_results
from pipelines.analysis import analyze_study
from pipelines.options import AnalysisRequest, AnalysisSettings
from pipelines.registration.dce import load_registered_dce
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    T1_ATTRIBUTES,
    create_dataset,
    create_dce_series,
    create_phase_array,
    create_series,
    format_dicom_time,
    get_phase_indices,
    save_and_read_study,
)
from tests.support.scanner_datasets import (
    COARSE_GRID,
    SAGITTAL_GRID,
    add_private_elements,
    convert_to_enhanced,
    flatten_series,
    generate_series,
    scale_pixels,
)

TUMOR_CENTER = (84, -52, 10)
REQUEST = AnalysisRequest(settings=AnalysisSettings(correct_motion=False, always_subtract=True))


def read_generated_study(directory, series):
    return save_and_read_study(directory, flatten_series(series))


def measure_tumor_curve(study):
    """Return the enhancement in percent of each post-contrast phase, at the tumor's center."""
    registered_dce = load_registered_dce(study.dce[0], correct_motion=False)
    center = np.rint(registered_dce.grid.to_index(TUMOR_CENTER)).astype(int)
    box = tuple(slice(index - 1, index + 1) for index in center)
    pre, *post = (phase.array[box].mean() for phase in registered_dce.phases)
    return [100 * (signal / pre - 1) for signal in post]


def shift_slices(images, slice_count):
    """Plan `images` `slice_count` slices higher, keeping the anatomy's patient coordinates."""
    pixel_data = [image.PixelData for image in images]
    for index, image in enumerate(images):
        image.PixelData = pixel_data[min(index + slice_count, len(images) - 1)]
        image.ImagePositionPatient[2] += 4 * slice_count


@pytest.mark.parametrize(("outer_block", "inner_block"), [(0x14, 0x10), (0x10, 0x31)])
@pytest.mark.parametrize("is_implicit_vr", [False, True])
def test_philips_scale_slope_in_enhanced_frames(tmp_path, outer_block, inner_block, is_implicit_vr):
    instances = []
    for phase_index, gain in enumerate((2, 4, 1)):
        attributes = T1_ATTRIBUTES | {"AcquisitionTime": format_dicom_time(90 * phase_index)}
        pixels = create_phase_array(phase_index) * gain
        instances.append(convert_to_enhanced(create_series(phase_index, pixels, **attributes)))
        if is_implicit_vr:
            instances[-1].file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
        for frame in instances[-1].PerFrameFunctionalGroupsSequence:
            item = create_dataset(AcquisitionTime="000000")
            add_private_elements(
                item, 0x2005, inner_block, "Philips MR Imaging DD 001", {0x0E: ("FL", gain / 4)}
            )
            add_private_elements(
                frame, 0x2005, outer_block, "Philips MR Imaging DD 005", {0x0F: ("SQ", [item])}
            )
    [acquisition] = save_and_read_study(tmp_path, instances).dce
    assert get_phase_indices(acquisition) == [0, 1, 2]
    assert acquisition.phases[1].seconds == 45


def test_private_element_is_found_by_its_creator(tmp_path):
    images = create_dce_series()
    scale_pixels(images[:6], 2)
    for index, image in enumerate(images):
        add_private_elements(image, 0x2005, 0x10, "ANOTHER VENDOR", {0x0E: ("FL", index + 1)})
        slope = 0.5 if index < 6 else 0.25
        add_private_elements(
            image, 0x2005, 0xE1, "Philips MR Imaging DD 001", {0x0E: ("FL", slope)}
        )
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("grid", "name", "factor"),
    [
        (COARSE_GRID, "dce-0", 1.3),
        (COARSE_GRID, "dce-0", 4),
        (COARSE_GRID, "dce-1", 2),
        (COARSE_GRID, "dce-2", 0.3),
        (SAGITTAL_GRID, "dce-0", 0.7),
        (SAGITTAL_GRID, "dce-2", 0.6),
    ],
)
def test_unrecorded_gain_is_undone(tmp_path, grid, name, factor):
    series = generate_series(**grid, noise=40)
    expected_curve = measure_tumor_curve(read_generated_study(tmp_path, series))
    scale_pixels(series[name], factor)
    study = read_generated_study(tmp_path, series)
    assert measure_tumor_curve(study) == pytest.approx(expected_curve, abs=10)
    assert "The gain of" in load_registered_dce(study.dce[0], correct_motion=False).notes[0]


def set_philips_component(image, component):
    image.ImageType = ["ORIGINAL", "PRIMARY", f"{component[0]}_FFE", component[0], "FFE"]


def set_standard_component(image, component):
    image.ComplexImageComponent = component


def set_ge_component(image, component):
    value = ["MAGNITUDE", "PHASE", "REAL", "IMAGINARY"].index(component)
    add_private_elements(image, 0x0043, 0x11, "GEMS_PARM_01", {0x2F: ("SS", value)})


@pytest.mark.parametrize(
    "set_component", [set_philips_component, set_standard_component, set_ge_component]
)
def test_only_magnitude_images_are_phases(tmp_path, set_component):
    images = []
    for component, factor in {"REAL": 0.9, "IMAGINARY": 0.6, "PHASE": 2, "MAGNITUDE": 1}.items():
        for image in create_dce_series(SeriesInstanceUID="1.2.4.10"):
            scale_pixels([image], factor)
            set_component(image, component)
            images.append(image)
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("interval", "attributes", "is_trusted"),
    [
        (2, {"AcquisitionDuration": 60}, False),
        (2, {}, False),
        (25, {"AcquisitionDuration": 60}, False),
        (15, {"AcquisitionDuration": 450, "SeriesInstanceUID": "1.2.4.10"}, False),
        (60, {"AcquisitionDuration": 60}, True),
        (60, {"AcquisitionDuration": 300}, True),
        (60, {"AcquisitionDuration": 6e7}, True),
    ],
)
def test_implausible_times_are_ignored(tmp_path, interval, attributes, is_trusted):
    images = create_dce_series(5, **attributes)
    for index, image in enumerate(images):
        image.AcquisitionTime = image.SeriesTime = format_dicom_time(index // 6 * interval)
        image.AcquisitionNumber = index // 6
    [acquisition] = save_and_read_study(tmp_path, images).dce
    assert get_phase_indices(acquisition) == [0, 1, 2, 3, 4]
    assert (acquisition.phases[1].seconds is not None) == is_trusted
    assert ("times are implausible" in acquisition.notes[1]) != is_trusted
    assert (acquisition.early_index, acquisition.late_index) == (2 if is_trusted else 1, 4)


def test_replanned_pre_contrast_phase_is_resampled(tmp_path):
    series = generate_series(**COARSE_GRID)
    expected_curve = measure_tumor_curve(read_generated_study(tmp_path, series))
    shift_slices(series["dce-0"], 2)
    study = read_generated_study(tmp_path, series)
    assert measure_tumor_curve(study) == pytest.approx(expected_curve)
    assert "phase 0 (series 5) was planned 8 mm from" in study.dce[0].notes[-1]


@pytest.mark.parametrize(
    ("name", "phase_count", "expected_message"),
    [
        ("dce-0", 3, "The pre-contrast series 5 was planned 20 mm from series 6 and 7"),
        ("dce-0", 2, "The pre-contrast series 5 was planned 20 mm from series 6"),
        ("dce-1", 3, "The post-contrast series 6 was planned 20 mm from series 5 and 7"),
    ],
)
def test_distant_phase_is_named(tmp_path, name, phase_count, expected_message):
    series = dict(list(generate_series(**COARSE_GRID).items())[:phase_count])
    shift_slices(series[name], 5)
    assert expected_message in route_study(read_generated_study(tmp_path, series)).reason


def test_pre_contrast_phase_with_other_pixel_spacing_is_named(tmp_path):
    series = generate_series(**COARSE_GRID)
    for image in series["dce-0"]:
        image.PixelSpacing = [4.2, 4.2]
    reason = route_study(read_generated_study(tmp_path, series)).reason
    assert "The pre-contrast series 5 has another matrix or orientation" in reason


def test_replanned_test_scan_and_delayed_phase_do_not_block(tmp_path):
    series = generate_series(**COARSE_GRID)
    for source_name, series_number in (("dce-0", 1), ("dce-2", 20)):
        images = series[series_number] = copy.deepcopy(series[source_name])
        shift_slices(images, 3 if series_number == 1 else 8)
        for image in images:
            image.update({"SeriesNumber": series_number, "SeriesInstanceUID": f"1.{series_number}"})
            image.SOPInstanceUID = generate_uid()
    study = read_generated_study(tmp_path, series)
    assert (len(study.dce[0].phases), route_study(study).missing) == (3, ())
    assert "series 20 was left out: it was planned 32 mm from" in study.dce[0].notes[-1]


@pytest.mark.parametrize("grid", [COARSE_GRID, SAGITTAL_GRID])
def test_missing_pre_contrast_series_is_named(tmp_path, grid):
    series = generate_series(**grid)
    del series["dce-0"]
    reason = route_study(read_generated_study(tmp_path, series)).reason
    assert "The pre-contrast phase is missing" in reason


def negate_axes(series, signs):
    for image in flatten_series(series):
        image.ImagePositionPatient = np.multiply(image.ImagePositionPatient, signs).tolist()
        image.ImageOrientationPatient = np.multiply(
            image.ImageOrientationPatient, signs * 2
        ).tolist()


@pytest.mark.parametrize("grid", [COARSE_GRID, SAGITTAL_GRID])
def test_prone_entered_as_supine_is_not_assessed(tmp_path, grid):
    series = generate_series(**grid)
    negate_axes(series, (-1, -1, 1))
    findings = analyze_study(read_generated_study(tmp_path, series), REQUEST).findings
    assert findings.priority == "not-assessed"
    assert "patient position" in findings.reason


def test_laterality_that_contradicts_the_position_is_noted(tmp_path):
    series = generate_series(**SAGITTAL_GRID)
    negate_axes(series, (-1, 1, -1))
    [acquisition] = read_generated_study(tmp_path, series).dce
    assert "name the left breast, but place it on the other side" in acquisition.notes[-1]


@pytest.mark.parametrize("slice_count", [4, 9])
def test_partial_volume_is_not_assessed(tmp_path, slice_count):
    series = {
        name: images[:slice_count] for name, images in generate_series(**SAGITTAL_GRID).items()
    }
    findings = analyze_study(read_generated_study(tmp_path, series), REQUEST).findings
    assert findings.priority == "not-assessed"
    assert f"lacks coverage of the breast: its {slice_count} slices" in findings.reason


def test_lossy_compression_reaches_the_results(tmp_path):
    series = generate_series(**SAGITTAL_GRID)
    for image in series["dce-0"]:
        image.LossyImageCompression, image.LossyImageCompressionRatio = "01", 12
        image.LossyImageCompressionMethod = "ISO_15444_1"
    result = analyze_study(read_generated_study(tmp_path, series), REQUEST)
    assert "lossy compression, at a ratio of up to 12:1" in " ".join(result.findings.notes)
    write_results(result.findings, tmp_path / "results", subtractions=result.subtractions)
    for kind in ("seg", "subtraction", "summary"):
        image = pydicom.dcmread(next(tmp_path.glob(f"results/{kind}-*")))
        assert (image.LossyImageCompression, image.LossyImageCompressionRatio) == ("01", 12)
        assert image.LossyImageCompressionMethod == "ISO_15444_1"


@pytest.mark.parametrize(("flag", "expected_roles"), [(None, ["dce"]), ("00", [])])
def test_lossy_transfer_syntax_is_detected(tmp_path, flag, expected_roles):
    images = create_dce_series(LossyImageCompression=flag)
    for image in images:
        codestream = imagecodecs.jpeg2k_encode(image.pixel_array, codecformat="j2k")
        image.PixelData = pydicom.encaps.encapsulate([codestream])
        image.file_meta.TransferSyntaxUID = JPEG2000
    unused_images = create_series(
        1, create_phase_array(0), SeriesDescription="scout", LossyImageCompression="01"
    )
    study = save_and_read_study(tmp_path, images + unused_images)
    assert [compression.role for compression in study.lossy_compressions] == expected_roles
