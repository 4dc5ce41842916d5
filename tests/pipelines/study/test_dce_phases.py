from functools import cache

import numpy as np
import pytest

from pipelines.options import RoleRule
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    T1_ATTRIBUTES,
    VOLUME_SHAPE,
    create_dce_series,
    create_phase_array,
    create_sagittal_affine,
    create_series,
    create_tissue_array,
    format_dicom_time,
    get_phase_indices,
    get_series_roles,
    save_and_read_study,
)


@pytest.fixture(scope="module")
def load_real_phases(realdata):
    """Return a loader for ten slices of each phase of a public study."""

    @cache
    def load_phases(name):
        volumes = (
            dce_phase.volume.load().array
            for dce_phase in read_study([realdata(name)]).dce[0].phases
        )
        return [volume[:: len(volume) // 10].copy() for volume in volumes]

    return load_phases


def create_single_series_dce(order, attributes):
    return [
        image
        for position, phase_index in enumerate(order)
        for image in create_series(
            10,
            create_phase_array(phase_index),
            first_instance_number=1 + 6 * position,
            **T1_ATTRIBUTES | attributes(phase_index),
        )
    ]


def create_multi_series_dce(order, attributes):
    return [
        image
        for position, phase_index in enumerate(order)
        for image in create_series(
            10 + position,
            create_phase_array(phase_index),
            **T1_ATTRIBUTES | attributes(phase_index),
        )
    ]


@pytest.mark.parametrize("create_images", [create_single_series_dce, create_multi_series_dce])
@pytest.mark.parametrize(
    ("attributes", "has_timing"),
    [
        (lambda phase_index: {"AcquisitionTime": format_dicom_time(90 * phase_index)}, True),
        (
            lambda phase_index: {
                "AcquisitionTime": format_dicom_time(14 * 3600 - 100 + 90 * phase_index)
            },
            True,
        ),
        (
            lambda phase_index: {
                "AcquisitionTime": format_dicom_time(0),
                "TriggerTime": 90_000 * phase_index,
            },
            True,
        ),
        (
            lambda phase_index: {
                "ContentTime": format_dicom_time(90 * phase_index),
                "AcquisitionNumber": min(phase_index + 1, 2),
            },
            True,
        ),
        (lambda phase_index: {"TemporalPositionIdentifier": phase_index + 1}, False),
        (
            lambda phase_index: {
                "AcquisitionNumber": phase_index + 1,
                "ContentTime": format_dicom_time(0),
            },
            False,
        ),
    ],
)
def test_phase_order_from_headers(tmp_path, create_images, attributes, has_timing):
    [acquisition] = save_and_read_study(tmp_path, create_images([2, 0, 3, 1], attributes)).dce
    assert get_phase_indices(acquisition) == [0, 1, 2, 3]
    assert [dce_phase.seconds for dce_phase in acquisition.phases] == (
        [-45, 45, 135, 225] if has_timing else [None] * 4
    )
    assert (acquisition.early_index, acquisition.late_index) == (2 if has_timing else 1, 3)
    assert acquisition.phases[1].volume.reference.shares_series == (
        create_images is create_single_series_dce
    )


@pytest.mark.parametrize("create_images", [create_single_series_dce, create_multi_series_dce])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 2, 0], [1, 0, 2], [1, 0]])
def test_phase_order_from_pixels(tmp_path, create_images, order):
    [acquisition] = save_and_read_study(tmp_path, create_images(order, lambda phase_index: {})).dce
    assert get_phase_indices(acquisition) == sorted(order)


@pytest.mark.parametrize("name", ["breast-axial", "breast-sagittal"])
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0)])
def test_real_phase_order_from_pixels(load_real_phases, tmp_path, name, order):
    arrays = load_real_phases(name)
    images = [
        image
        for position, phase_index in enumerate(order)
        for image in create_series(position, arrays[phase_index], **T1_ATTRIBUTES)
    ]
    [acquisition] = save_and_read_study(tmp_path, images).dce
    assert [
        order[dce_phase.volume.reference.series_number] for dce_phase in acquisition.phases
    ] == [0, 1, 2]


def test_early_and_late_selected_by_injection_time(tmp_path):
    images = create_dce_series(7, ContrastBolusStartTime=format_dicom_time(60))
    [acquisition] = save_and_read_study(tmp_path, images, early_seconds=80, late_seconds=350).dce
    assert [dce_phase.seconds for dce_phase in acquisition.phases[1:4]] == [75, 165, 255]
    assert (acquisition.early_index, acquisition.late_index) == (1, 4)
    assert "early phase 1 (series 11, about 75 s after contrast)" in acquisition.notes[0]


def test_last_unenhanced_phase_is_pre_contrast(tmp_path):
    test_scan = create_series(
        9, create_tissue_array(99), AcquisitionTime=format_dicom_time(-600), **T1_ATTRIBUTES
    )
    study = save_and_read_study(tmp_path, test_scan + create_dce_series())
    assert get_phase_indices(study.dce[0]) == [0, 1, 2]
    assert get_series_roles(study)[9] == "other"


def test_aborted_phase_is_replaced_by_repeat(tmp_path):
    descriptions = ["dyn pre", "dyn 1st pass", "dyn 2nd pass"]
    images = create_multi_series_dce(
        range(3), lambda phase_index: {"SeriesDescription": descriptions[phase_index]}
    )
    study = save_and_read_study(
        tmp_path,
        create_series(
            9, create_tissue_array(9)[:3], SeriesDescription=descriptions[0], **T1_ATTRIBUTES
        )
        + images,
    )
    assert get_phase_indices(study.dce[0]) == [0, 1, 2]


def test_duplicate_series_is_excluded(tmp_path):
    duplicate = create_series(
        40, create_phase_array(1), AcquisitionTime=format_dicom_time(90), **T1_ATTRIBUTES
    )
    assert get_phase_indices(
        save_and_read_study(tmp_path, create_dce_series() + duplicate).dce[0]
    ) == [0, 1, 2]


@pytest.mark.parametrize(
    "attributes",
    [
        {"SeriesDescription": "t1_fl3d_dyn_SUB"},
        {"SeriesDescription": "Wash-In"},
        {"SeriesDescription": "FAT: Ax VIBRANT-Flex"},
        {"SeriesDescription": "Registered Ax dyn"},
        {"SeriesDescription": "Ax T1 non fat sat", "ScanOptions": None},
        {"ImageType": ["ORIGINAL", "PRIMARY", "F", "F", "DERIVED"]},
        {"ImageType": ["DERIVED", "PRIMARY", "DIXON", "OPP_PHASE"]},
        {"ScanOptions": "PFP"},
        {"ScanOptions": None},
        {"SeriesDescription": "(6273/501/8)-(6273/500/8)"},
        {"SeriesDescription": "ISPY2: VOLSER: bi-lateral: original DCE"},
        {"ImageType": ["DERIVED", "SECONDARY", "OTHER"], "ImageOrientationPatient": None},
        {"FlipAngle": 3},
    ],
)
def test_non_phase_t1_series_is_excluded(tmp_path, attributes):
    attributes = (
        T1_ATTRIBUTES | {"AcquisitionTime": format_dicom_time(45), "ScanOptions": "FS"} | attributes
    )
    study = save_and_read_study(
        tmp_path,
        create_dce_series(ScanOptions="FS")
        + create_series(20, create_phase_array(5), **attributes),
    )
    assert get_phase_indices(study.dce[0]) == [0, 1, 2]
    assert get_series_roles(study)[20] == "other"


@pytest.mark.parametrize("name", ["breast-axial", "breast-sagittal", "breast-multiparametric"])
@pytest.mark.parametrize("to_unsigned", [np.abs, lambda difference: difference.clip(0)])
def test_unlabeled_subtraction_detected_from_pixels(load_real_phases, tmp_path, name, to_unsigned):
    pre_contrast, post_contrast = load_real_phases(name)[:2]
    arrays = (
        pre_contrast,
        to_unsigned(post_contrast.astype(int) - pre_contrast).astype(np.uint16),
        post_contrast,
    )
    study = save_and_read_study(
        tmp_path,
        [
            image
            for phase_index in range(3)
            for image in create_series(phase_index, arrays[phase_index], **T1_ATTRIBUTES)
        ],
    )
    assert get_series_roles(study) == {0: "dce", 1: "other", 2: "dce"}


def test_dixon_multi_echo_series(tmp_path):
    images = []
    for phase_index in range(2):
        defaults = T1_ATTRIBUTES | {"TemporalPositionIdentifier": phase_index + 1}
        water = {"ImageType": ["DERIVED", "PRIMARY", "W", "W", "DERIVED"]}
        images += create_series(
            10, create_tissue_array(), **defaults, ImageType=["DERIVED", "PRIMARY", "F", "F"]
        )
        images += create_series(10, create_tissue_array(), **defaults | water | {"EchoTime": 4.4})
        images += create_series(10, create_phase_array(phase_index), **defaults | water)
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1]


def test_unilateral_series_per_breast(tmp_path):
    left = create_dce_series(affine=create_sagittal_affine(90), SeriesDescription="LT SAG SPGR")
    right = create_dce_series(series_number=20, affine=create_sagittal_affine(-75), Laterality="R")
    study = save_and_read_study(tmp_path, left + right)
    assert [acquisition.side for acquisition in study.dce] == ["left", "right"]
    assert [get_phase_indices(acquisition) for acquisition in study.dce] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("description", "is_incomplete"), [("RT SAG POST", False), ("RT SAG PRE", True)]
)
def test_single_contralateral_phase(tmp_path, description, is_incomplete):
    single_phase = create_series(
        20,
        create_phase_array(0),
        create_sagittal_affine(-75),
        SeriesDescription=description,
        **T1_ATTRIBUTES,
    )
    study = save_and_read_study(
        tmp_path, create_dce_series(affine=create_sagittal_affine(90)) + single_phase
    )
    assert bool(route_study(study).missing) == is_incomplete
    assert is_incomplete or "breast in series 20 is not assessed" in study.notes[0]


def test_bilateral_slabs_in_single_series(tmp_path):
    images = []
    for phase_index in range(3):
        for edge in (90, -75):
            images += create_series(
                10,
                create_phase_array(phase_index),
                create_sagittal_affine(edge),
                len(images),
                **T1_ATTRIBUTES,
                AcquisitionNumber=phase_index,
            )
    assert [
        get_phase_indices(acquisition) for acquisition in save_and_read_study(tmp_path, images).dce
    ] == [[0, 1, 2]] * 2


def test_shifted_phase_is_resampled(tmp_path):
    shifted_affine = AXIAL_AFFINE.copy()
    shifted_affine[2, 3] += 3
    ramp = create_tissue_array() + np.arange(6, dtype=np.uint16).reshape(6, 1, 1)
    pre_contrast = create_series(
        10, ramp, shifted_affine, AcquisitionTime=format_dicom_time(0), **T1_ATTRIBUTES
    )
    [acquisition] = save_and_read_study(tmp_path, pre_contrast + create_dce_series()[6:]).dce
    resampled = acquisition.phases[0].volume.load()
    assert resampled.grid.matches(acquisition.phases[1].volume.grid)
    assert resampled.array == pytest.approx(ramp[[0, 0, 1, 2, 3, 4]])


def test_philips_display_scaling_is_normalized(tmp_path):
    images = (
        create_series(
            10, create_phase_array(0) * 2, AcquisitionTime=format_dicom_time(0), **T1_ATTRIBUTES
        )
        + create_dce_series()[6:]
    )
    for image in images:
        image.add_new(0x2005100E, "FL", 0.5 if image.SeriesNumber == 10 else 0.25)
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1, 2]


def test_diagnostic_dce_preferred_unless_overridden(tmp_path):
    coarse_affine = AXIAL_AFFINE @ np.diag([1, 2, 2, 1])
    ultrafast = [
        image
        for phase_index in range(5)
        for image in create_series(
            5,
            create_phase_array(phase_index)[:, ::2, ::2],
            coarse_affine,
            6 * phase_index,
            SeriesDescription="TWIST",
            **T1_ATTRIBUTES,
        )
    ]
    assert get_series_roles(save_and_read_study(tmp_path, ultrafast + create_dce_series())) == {
        5: "other",
        10: "dce",
        11: "dce",
        12: "dce",
    }
    overridden_study = save_and_read_study(
        tmp_path, ultrafast + create_dce_series(), roles=[RoleRule(description="tw*", role="dce")]
    )
    assert len(overridden_study.dce[0].phases) == 5


def create_temporal_attribute_factory(phase_count):
    return lambda phase_index: {
        "TemporalPositionIdentifier": phase_index + 1,
        "NumberOfTemporalPositions": phase_count,
    }


@pytest.mark.parametrize(
    ("images", "expected_message"),
    [
        (
            lambda: create_multi_series_dce([0], lambda phase_index: {"SeriesDescription": "dyn"}),
            "only series 10",
        ),
        (lambda: create_series(3, np.ones(VOLUME_SHAPE, np.uint16)), "A DCE is missing"),
        (
            lambda: create_single_series_dce([0, 1, 2], create_temporal_attribute_factory(5)),
            "Only 3 of the 5 DCE phases",
        ),
        (
            lambda: create_multi_series_dce([0, 1], create_temporal_attribute_factory(3)),
            "Only 2 of the 3 DCE phases",
        ),
        (
            lambda: create_single_series_dce([0, 1, 2], create_temporal_attribute_factory(3))[:-1],
            "Slices are missing or repeated",
        ),
        (lambda: create_dce_series(ImagesInAcquisition=8), "Only 6 of the 8 images of series 10"),
        (
            lambda: create_multi_series_dce(
                [1, 2], lambda phase_index: {"SeriesDescription": f"Ph{phase_index}/ax dyn"}
            ),
            "pre-contrast phase is missing",
        ),
        (
            lambda: create_single_series_dce(
                [2, 3], lambda phase_index: {"TemporalPositionIdentifier": phase_index + 1}
            ),
            "pre-contrast phase is missing",
        ),
        (
            lambda: create_multi_series_dce(
                [0, 1, 2],
                lambda phase_index: {"AcquisitionTime": format_dicom_time(-90 * phase_index)},
            ),
            "pre-contrast phase last",
        ),
    ],
)
def test_incomplete_dce_reports_missing_input(tmp_path, images, expected_message):
    assert expected_message in route_study(save_and_read_study(tmp_path, images())).missing[0]


@pytest.mark.parametrize(
    "attributes",
    [
        {"ImagesInAcquisition": 24},
        {"NumberOfTemporalPositions": 6},
        {"NumberOfTemporalPositions": 6, "TemporalPositionIdentifier": 1},
        {"SeriesDescription": "AX T1 POST", "SeriesInstanceUID": "1.2.4.10"},
    ],
)
def test_unreliable_declared_counts_are_ignored(tmp_path, attributes):
    assert not route_study(save_and_read_study(tmp_path, create_dce_series(**attributes))).missing


@pytest.mark.parametrize("name", ["breast-axial", "breast-sagittal"])
@pytest.mark.parametrize("first_phase_index", [0, 1])
def test_pre_contrast_detection_in_post_labeled_series(
    load_real_phases, tmp_path, name, first_phase_index
):
    images = []
    for array in load_real_phases(name)[first_phase_index:]:
        images += create_series(
            4,
            array,
            first_instance_number=len(images),
            SeriesDescription="T1 POST",
            **T1_ATTRIBUTES,
        )
    assert (
        "pre-contrast phase is missing" in route_study(save_and_read_study(tmp_path, images)).reason
    ) == bool(first_phase_index)


@pytest.mark.parametrize("name", ["breast-axial", "breast-sagittal"])
@pytest.mark.parametrize("first_phase_index", [0, 1])
@pytest.mark.parametrize("description", ["", "dyn post", "Ph{}/Ax dyn"])
def test_pre_contrast_detection_in_first_series(
    load_real_phases, tmp_path, name, first_phase_index, description
):
    images = []
    for number, array in enumerate(load_real_phases(name)[first_phase_index:], start=1):
        images += create_series(
            number, array, SeriesDescription=description.format(number), **T1_ATTRIBUTES
        )
    assert (
        "pre-contrast phase is missing" in route_study(save_and_read_study(tmp_path, images)).reason
    ) == bool(first_phase_index)


@pytest.mark.parametrize(
    "attributes",
    [{"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"]}, {"SeriesDescription": "ORIG Ax dyn"}],
)
def test_duplicate_reconstructions_are_excluded(tmp_path, attributes):
    images = []
    for phase_index in range(3):
        defaults = T1_ATTRIBUTES | {"AcquisitionTime": format_dicom_time(90 * phase_index)}
        images += create_series(
            10 + 2 * phase_index, create_phase_array(phase_index) + 9, **defaults | attributes
        )
        images += create_series(11 + 2 * phase_index, create_phase_array(phase_index), **defaults)
    [acquisition] = save_and_read_study(tmp_path, images).dce
    assert get_phase_indices(acquisition) == [0, 1, 2]
    assert [dce_phase.seconds for dce_phase in acquisition.phases] == [-45, 45, 135]


def test_phases_with_equal_times_are_retained(tmp_path):
    images = create_multi_series_dce(
        range(4), lambda phase_index: {"AcquisitionTime": format_dicom_time(90 * bool(phase_index))}
    )
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1, 2, 3]


def test_subtraction_series_with_leading_mask_is_excluded(tmp_path):
    images = create_single_series_dce(range(3), lambda phase_index: {})
    for phase_index in range(3):
        pixels = (
            np.abs(create_phase_array(phase_index).astype(int) - create_phase_array(0)).astype(
                np.uint16
            )
            if phase_index
            else create_phase_array(0) + 1
        )
        images += create_series(
            11, pixels, first_instance_number=1 + 6 * phase_index, **T1_ATTRIBUTES
        )
    assert get_phase_indices(save_and_read_study(tmp_path, images).dce[0]) == [0, 1, 2]


def test_phase_times_without_pre_contrast_trigger_time(tmp_path):
    post_contrast_images = create_single_series_dce(
        [1, 2],
        lambda phase_index: {
            "AcquisitionTime": format_dicom_time(0),
            "TriggerTime": 90_000 * phase_index,
        },
    )
    [acquisition] = save_and_read_study(
        tmp_path,
        create_series(
            9, create_phase_array(0), AcquisitionTime=format_dicom_time(-200), **T1_ATTRIBUTES
        )
        + post_contrast_images,
    ).dce
    assert [dce_phase.seconds for dce_phase in acquisition.phases[1:]] == [45, 135]


def test_post_contrast_only_contralateral_dce_does_not_block(tmp_path):
    post_contrast_images = create_dce_series(
        4, 20, create_sagittal_affine(-75), SeriesDescription="RT SAG POST"
    )[6:]
    study = save_and_read_study(
        tmp_path, create_dce_series(2, affine=create_sagittal_affine(90)) + post_contrast_images
    )
    assert (len(study.dce), route_study(study).missing) == (1, ())
    assert "breast in series 21, 22 and 23 is not assessed" in study.notes[0]


def test_abbreviated_dce_preferred_over_ultrafast(tmp_path):
    coarse_affine, images = (
        AXIAL_AFFINE @ np.diag([1, 2, 2, 1]),
        create_dce_series(2, SeriesDescription="T1 pre and post dyn"),
    )
    for phase_index in range(8):
        ultrafast = T1_ATTRIBUTES | {
            "SeriesDescription": "dyn UFAST",
            "TriggerTime": 4000 * phase_index,
        }
        images += create_series(
            5,
            create_phase_array(phase_index)[:, ::2, ::2],
            coarse_affine,
            6 * phase_index,
            **ultrafast,
        )
    assert get_series_roles(save_and_read_study(tmp_path, images)) == {
        5: "other",
        10: "dce",
        11: "dce",
    }


def test_secondary_key_image_is_ignored(tmp_path):
    key_image = create_series(
        30, create_phase_array(1), ImageType=["DERIVED", "SECONDARY", "OTHER"], **T1_ATTRIBUTES
    )[2]
    assert get_phase_indices(
        save_and_read_study(tmp_path, [*create_dce_series(), key_image]).dce[0]
    ) == [0, 1, 2]
