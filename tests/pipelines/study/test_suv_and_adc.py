import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.series import read_series
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Volume
from pipelines.study.classification import classify_series
from pipelines.study.diffusion import build_dwi_volumes
from pipelines.study.loader import load_image
from pipelines.study.model import PetTracer
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from pipelines.study.suv import compute_suv_factor
from tests.support.dicom_datasets import (
    EPI_ATTRIBUTES,
    F18_HALF_LIFE_SECONDS,
    VOLUME_SHAPE,
    create_code_sequence,
    create_dataset,
    create_dce_series,
    create_pet_series,
    create_series,
    get_series_roles,
    save_and_read_study,
)
from tests.support.scanner_datasets import add_private_elements

REFERENCE_OBJECTS = "0_0 1_0 2_0 2_1 2_2 2_3 2_4 2_5 3_0 3_1 3_2 3_3 3_4 4_0 4_1 4_2 5_0"


@pytest.mark.parametrize("name", REFERENCE_OBJECTS.split())
def test_suv_matches_reference_objects(realdata, name):
    directory = realdata("suv-reference") / "DRO" / f"DRO_{name}"
    suv = read_study([directory / "PT"]).pet.load()
    mask = Volume.from_sitk(sitk.ReadImage(directory / "mask" / "DRO_mask.nii.gz"))
    values = suv.array[Volume(mask.array > 0, mask.grid).resample(suv.grid).array]
    statistics = values.min(), np.median(values), values.max()
    assert statistics == pytest.approx((0.2, 1, 4), abs=0.03 if name == "2_3" else 0.005)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("SIEMENS", 4.27483e-4),
        ("GE_MEDICAL_AND_BQML", 5.36739e-4),
        ("PHILIPS_BQML", 7.46375e-4),
        ("PHILIPS_CNTS_AND_BQML_SUV", 5.51e-4),
        ("PHILIPS_CNTS_AND_SUV", 7.28e-4),
        ("RADIOPHARM_DATETIME_UNDEFINED", 3.72109e-4),
        ("BQML_AC_DT_lessThan_S_DT_SIEMENS", 4.06916e-4),
        ("CPS_AND_BQML_AC_DT_-_S_DT", 2.65033e-4),
    ],
)
def test_suv_factor_for_vendor_headers(realdata, name, factor):
    path = realdata("suv-reference") / "vendor-headers" / f"{name}-instances.json"
    frames = []
    for header in json.loads(path.read_text()):
        private_group = header.pop("PhilipsPETPrivateGroup")
        radiopharmaceutical = {
            key: header.pop(key) for key in list(header) if key.startswith("Radio")
        }
        frame = create_dataset(
            **header, RadiopharmaceuticalInformationSequence=[create_dataset(**radiopharmaceutical)]
        )
        frame.add_new(0x70531000, "DS", private_group.get("SUVScaleFactor"))
        frame.add_new(0x70531009, "DS", private_group.get("ActivityConcentrationScaleFactor"))
        frames.append(DicomAttributes.from_dataset(frame))
    assert list(map(compute_suv_factor, frames)) == pytest.approx([factor] * 3, rel=1e-5)


@pytest.mark.parametrize(
    ("attributes", "decay_seconds"),
    [
        ({}, 3600),
        ({"DecayCorrection": "ADMIN"}, 0),
        ({"injected": "233000", "SeriesTime": "003000", "AcquisitionTime": "003500"}, 3600),
        ({"injected": "225800", "SeriesTime": "235800", "AcquisitionTime": "000300"}, 3600),
        ({"dose": 200, "PatientWeight": 50_000}, 3600),
    ],
)
def test_suv_decay_correction_and_dose_units(tmp_path, attributes, decay_seconds):
    study = save_and_read_study(tmp_path, create_dce_series() + create_pet_series(**attributes))
    assert route_study(study).pipeline == "breast-pet-mri"
    assert study.pet.load().array == pytest.approx(
        2 ** (decay_seconds / F18_HALF_LIFE_SECONDS), rel=1e-5
    )


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"Units": "CNTS"}, "counts"),
        ({"Units": "PROPCNTS"}, "PROPCNTS"),
        ({"PatientWeight": None}, "weight is missing"),
        ({"dose": 0}, "dose is missing"),
        ({"injected": ""}, "injection time is missing"),
        ({"injected": "101500"}, "injection time is after the scan"),
        ({"half_life": 282_276}, "injection date is missing"),
        ({"DecayCorrection": ""}, "corrected for decay"),
        ({"Units": "GML", "SUVType": "LBM"}, "height is missing"),
    ],
)
def test_invalid_pet_falls_back_to_mri_pipeline(tmp_path, attributes, expected_message):
    study = save_and_read_study(tmp_path, create_dce_series() + create_pet_series(**attributes))
    assert (route_study(study).pipeline, route_study(study).missing) == ("breast-mri", ())
    assert "no SUV for series 50" in study.notes[0]
    assert expected_message in study.notes[0]


@pytest.mark.parametrize(
    "attributes",
    [{"CorrectedImage": ["DECY"]}, {"SeriesDescription": "PET MIP"}, {"Units": "1CM"}],
)
def test_pet_role_requires_attenuation_correction(tmp_path, attributes):
    assert get_series_roles(save_and_read_study(tmp_path, create_pet_series(**attributes))) == {
        50: "other"
    }


def read_b_values(directory):
    subseries_list = [
        subseries
        for dicom_series in read_series([directory])[0]
        for subseries in classify_series(dicom_series, ())
    ]
    return [
        volume.b_value
        for subseries in subseries_list
        if subseries.classification.role == "dwi"
        for volume in build_dwi_volumes(subseries)
    ]


@pytest.mark.parametrize("vendor", ["ge/dti", "philips/dti", "siemens/dti_classic"])
@pytest.mark.parametrize("encoding", ["001", "001_implicit"])
def test_vendor_b_values_in_explicit_and_implicit_vr(realdata, vendor, encoding):
    directory = realdata("diffusion") / "small" / vendor
    assert read_b_values(directory / encoding) == [
        *np.loadtxt(directory / f"{encoding}_ground_truth.bval")
    ]


@pytest.mark.parametrize("name", ["ge", "siemens-enhanced"])
def test_dwi_matches_dcm2niix(realdata, name):
    directory = realdata("diffusion") / name
    assert read_b_values(directory / "In") == [*np.loadtxt(next(directory.glob("Ref/*.bval")))]
    [subseries] = classify_series(read_series([directory / "In"])[0][0], ())
    actual = build_dwi_volumes(subseries)[0].frame_stack.to_lazy_volume().load()
    expected = Volume.from_sitk(sitk.ReadImage(next(directory.glob("Ref/*.nii")))[:, :, :, 0])
    assert (
        np.abs(expected.resample(actual.grid).array - actual.array).mean()
        < 0.01 * actual.array.mean()
    )


def load_fitted_and_scanner_adc(directory):
    series_list = read_series([directory])[0]
    is_adc_by_series = {
        dicom_series: dicom_series.description.count("ADC") > 0 for dicom_series in series_list
    }
    files = {
        is_adc: [
            instance.path
            for dicom_series in series_list
            if is_adc_by_series[dicom_series] == is_adc
            for instance in dicom_series.instances
        ]
        for is_adc in (True, False)
    }
    study = read_study(files[False])
    return study, study.adc[0].load(), load_image(files[True])[0]


def test_fitted_adc_matches_scanner_in_phantom(realdata):
    directory = realdata("diffusion") / "phantom"
    assert read_b_values(directory) == [0, 500, 1000, 1500, 2000]
    _, fitted_adc_map, scanner_adc_map = load_fitted_and_scanner_adc(directory)
    # Vials are the homogeneous regions of the central slices, separated from the surrounding water.
    central_slices = scanner_adc_map.array[11:14].astype(float)
    local_range = ndimage.maximum_filter(central_slices, (1, 3, 3)) - ndimage.minimum_filter(
        central_slices, (1, 3, 3)
    )
    vials, label_count = ndimage.label((central_slices > 50) & (local_range < 120))
    large_labels = [label for label in range(1, label_count + 1) if (vials == label).sum() > 60]
    actual, expected = (
        ndimage.mean(image, vials, large_labels)
        for image in (fitted_adc_map.array[11:14], central_slices)
    )
    assert len(large_labels) >= 13
    assert actual == pytest.approx(expected, rel=0.01)


def test_fitted_adc_matches_scanner_in_fgt(realdata):
    study, fitted_adc_map, scanner_adc_map = load_fitted_and_scanner_adc(
        realdata("breast-multiparametric")
    )
    assert "ADC is fitted to series 6 at b = 50, 400, 800" in study.notes[0]
    # With fat suppression, FGT is bright anterior to the chest and has a higher ADC than residual
    # fat.
    [dwi] = [
        dicom_series
        for dicom_series in read_series([realdata("breast-multiparametric")])[0]
        if dicom_series.number == 6
    ]
    signal = (
        build_dwi_volumes(classify_series(dwi, ())[0])[0].frame_stack.to_lazy_volume().load().array
    )
    signal[:, signal.shape[1] // 2 :] = 0
    fgt_mask = (signal > 0.3 * np.percentile(signal, 99.9)) & (scanner_adc_map.array > 800)
    actual, expected = (
        np.median(fitted_adc_map.array[fgt_mask]),
        np.median(scanner_adc_map.array[fgt_mask]),
    )
    assert actual == pytest.approx(expected, rel=0.05)


def test_adc_combines_directions_by_geometric_mean(tmp_path):
    images = []
    for b_value, adc in [(0.001, 0), (1000, 500e-6), (1000, 1000e-6), (1000, 2100e-6)]:
        signal = np.full(VOLUME_SHAPE, round(30_000 * np.exp(-b_value * adc)), np.uint16)
        images += create_series(
            5, signal, first_instance_number=len(images), DiffusionBValue=b_value, **EPI_ATTRIBUTES
        )
    assert save_and_read_study(tmp_path, images).adc[0].load().array == pytest.approx(1200, abs=1)


def test_adc_requires_two_b_values(tmp_path):
    study = save_and_read_study(
        tmp_path,
        create_series(5, np.ones(VOLUME_SHAPE, np.uint16), DiffusionBValue=800, **EPI_ATTRIBUTES),
    )
    assert not study.adc
    assert "needs two b-values" in study.notes[0]


VALUE_MAPPING = create_dataset(
    RealWorldValueSlope=1e-6,
    RealWorldValueIntercept=0,
    MeasurementUnitsCodeSequence=create_code_sequence("mm2/s", "mm2/s"),
)


@pytest.mark.parametrize(
    ("stored_value", "attributes"),
    [
        (1200, {}),
        (1200, {"RescaleSlope": 0.001, "RescaleType": "10^-3 mm^2/s"}),
        (2400, {"RescaleSlope": 0.0005}),
        (1200, {"RescaleSlope": 1e-6}),
        (1200, {"SeriesDescription": "Apparent Diffusion Coefficient (mm2/s)"}),
        (120, {"SeriesDescription": "ADC (10^-5 mm²/s)"}),
        (1200, {"RealWorldValueMappingSequence": [VALUE_MAPPING]}),
    ],
)
def test_scanner_adc_unit_conversion(tmp_path, stored_value, attributes):
    image_type = ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]
    images = create_series(
        7, np.full(VOLUME_SHAPE, stored_value, np.uint16), ImageType=image_type, **attributes
    )
    assert save_and_read_study(tmp_path, images).adc[0].load().array == pytest.approx(1200)


def test_unknown_adc_unit_raises(tmp_path):
    save_and_read_study(
        tmp_path, create_series(7, np.full(VOLUME_SHAPE, 120, np.uint16), SeriesDescription="ADC")
    )
    with pytest.raises(NotAssessedError, match="series 7 fit no known unit"):
        load_image([tmp_path])


def create_injected_pet(start_datetime, start_time, **attributes):
    """Create a PET series that starts at 10:00 on 2024-05-06 and is acquired from 10:05."""
    images = create_pet_series(start_time, **{"AcquisitionDate": "20240506"} | attributes)
    for image in images:
        [radiopharmaceutical] = image.RadiopharmaceuticalInformationSequence
        radiopharmaceutical.RadiopharmaceuticalStartDateTime = start_datetime
    return images


@pytest.mark.parametrize(
    ("start_datetime", "start_time", "attributes", "uptake_seconds"),
    [
        ("19000101000000", "090000", {}, 3600),
        ("00010101000000", "090000", {}, 3600),
        ("20240506", "090000", {}, 3600),
        ("20190311090000", "090000", {}, 3600),
        ("20240506070000+0000", "090000", {}, 3600),
        ("20240506090000-0500", "", {}, 3600),
        ("20240506140000+0000", "", {"TimezoneOffsetFromUTC": "-0500"}, 3600),
        ("20240505230000+0000", "090000", {"TimezoneOffsetFromUTC": "+1000"}, 3600),
        ("20240506033000+0000", "", {"AcquisitionDateTime": "20240506100500+0530"}, 3600),
        ("20240505225800", "", {"SeriesTime": "235800", "AcquisitionTime": "000300"}, 3600),
        ("20240506233000", "", {"SeriesTime": "003000", "AcquisitionTime": "003500"}, 3600),
        ("20240503090000", "090000", {"half_life": 282_276}, 73 * 3600),
        ("20240506100030", "100030", {"AcquisitionTime": "100000"}, -30),
        ("", "100400", {}, -240),
    ],
)
def test_uptake_time(tmp_path, start_datetime, start_time, attributes, uptake_seconds):
    images = create_injected_pet(start_datetime, start_time, **attributes)
    half_life = attributes.get("half_life", F18_HALF_LIFE_SECONDS)
    assert save_and_read_study(tmp_path, images).pet.load().array == pytest.approx(
        2 ** (uptake_seconds / half_life), rel=1e-5
    )


@pytest.mark.parametrize(
    ("start_datetime", "start_time", "expected_message"),
    [
        ("20240506080000", "090000", "disagree by 60 minutes"),
        ("20240506000000", "090000", "disagree by 540 minutes"),
        ("19000101000000", "", "injection time is missing"),
        ("20240505090000", "090000", "over 4 half-lives before"),
        ("20240507090000", "090000", "after the scan"),
        ("", "000000", "over 4 half-lives before"),
        ("20240506070000+0000", "", "UTC offset is missing"),
    ],
)
def test_ambiguous_injection_time_gives_no_suv(
    tmp_path, start_datetime, start_time, expected_message
):
    study = save_and_read_study(tmp_path, create_injected_pet(start_datetime, start_time))
    assert study.pet is None
    assert expected_message in study.notes[0]


@pytest.mark.parametrize(
    ("attributes", "expected_tracer"),
    [
        ({"Radiopharmaceutical": "FDG -- fluorodeoxyglucose"}, PetTracer("FDG", True)),
        ({"Radiopharmaceutical": "[18F]Fludeoxyglucose"}, PetTracer("FDG", True)),
        ({"Radiopharmaceutical": "18F-FDG"}, PetTracer("FDG", True)),
        (
            {"RadiopharmaceuticalCodeSequence": create_code_sequence("C-B1031", "?")},
            PetTracer("FDG", True),
        ),
        ({"Radiopharmaceutical": "Ga68-FAPI"}, PetTracer("Ga68-FAPI")),
        (
            {
                "Radiopharmaceutical": "FES",
                "RadiopharmaceuticalCodeSequence": create_code_sequence("C-B1031", "FDG"),
            },
            PetTracer("FES"),
        ),
        ({}, PetTracer()),
    ],
)
def test_tracer_is_named(tmp_path, attributes, expected_tracer):
    images = create_pet_series()
    for image in images:
        image.RadiopharmaceuticalInformationSequence[0].update(attributes)
    assert save_and_read_study(tmp_path, images).pet_tracer == expected_tracer


@pytest.mark.parametrize(
    ("block", "creator", "elements", "attributes"),
    [
        (0x14, "DD 005", {0x0A: ("DS", 0.0006), 0x0B: ("LO", "mm^2/s")}, {"RescaleSlope": 1}),
        (0x11, "DD 005", {0x0A: ("DS", 0.5), 0x09: ("DS", 200)}, {}),
        (0x10, "DD 001", {0x0E: ("FL", 1 / 0.0006)}, {}),
        (0x14, "DD 005", {0x0A: ("DS", 0.0006)}, {"RescaleSlope": 0.6}),
    ],
)
def test_philips_private_adc_slope(tmp_path, block, creator, elements, attributes):
    pixels = np.full(VOLUME_SHAPE, 2000, np.uint16)
    images = create_series(7, pixels, SeriesDescription="dADC", **attributes)
    for image in images:
        add_private_elements(image, 0x2005, block, f"Philips MR Imaging {creator}", elements)
    assert save_and_read_study(tmp_path, images).adc[0].load().array == pytest.approx(1200)


def test_ge_b_values_are_scaled_by_gradient_length(tmp_path):
    images = []
    # The last volume is ambiguous: it has the maximum b-value and no gradient.
    for stated_b_value, gradient, b_value in [
        (0, 0, 0),
        (800, 0.5, 200),
        (800, 1, 800),
        (800, 0, 0),
    ]:
        signal = np.full(VOLUME_SHAPE, round(30_000 * np.exp(-b_value * 1200e-6)), np.uint16)
        for image in create_series(5, signal, first_instance_number=len(images), **EPI_ATTRIBUTES):
            add_private_elements(
                image, 0x0043, 0x10, "GEMS_PARM_01", {0x39: ("IS", [stated_b_value, 8, 0, 0])}
            )
            components = {
                0xBB: ("DS", 0.6 * gradient),
                0xBC: ("DS", 0),
                0xBD: ("DS", -0.8 * gradient),
            }
            add_private_elements(image, 0x0019, 0x10, "GEMS_ACQU_01", components)
            images.append(image)
    study = save_and_read_study(tmp_path, images)
    assert "b = 0, 200, 800" in study.notes[0]
    assert study.adc[0].load().array == pytest.approx(1200, abs=1)
