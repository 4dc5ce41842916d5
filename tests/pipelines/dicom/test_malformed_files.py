import logging
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from pipelines.dicom import parser
from pipelines.dicom.series import find_studies
from pipelines.errors import NotAssessedError
from pipelines.study.loader import load_image
from pipelines.study.reader import read_study
from pipelines.study.routing import route_study
from tests.support.dicom_datasets import (
    T2_ATTRIBUTES,
    create_dce_series,
    create_seg,
    create_series,
    create_tissue_array,
    create_tumor_mask,
    save_and_read_study,
    save_instances,
)

PIXEL_DATA_TAG_BYTES = b"\xe0\x7f\x10\x00"


def get_reason_after_corruption(tmp_path, corrupt, images=None):
    paths = save_instances(tmp_path, images or create_dce_series(2))
    paths[8].write_bytes(corrupt(paths[8].read_bytes()))
    return route_study(read_study(paths)).reason


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda data: data[:-10], "Instance 3 of series 11 is cut short: it holds 374 of 384"),
        (lambda data: data[: data.index(PIXEL_DATA_TAG_BYTES)], "series 11 has no pixel data"),
        (lambda data: data[:400], "A file was left out because its header is cut short"),
        (
            lambda data: data.replace(b"1.2.840.10008.1.2.1\0", b"1.2.840.10008.1.2.5\0"),
            "is labelled RLE Lossless, but",
        ),
    ],
)
def test_truncated_or_mislabeled_file_is_reported(tmp_path, corrupt, expected_message):
    assert expected_message in get_reason_after_corruption(tmp_path, corrupt)


def test_truncated_seg_is_reported(tmp_path):
    segmentation = create_seg(create_tumor_mask())
    segmentation["PerFrameFunctionalGroupsSequence"].is_undefined_length = True
    paths = save_instances(tmp_path, [*create_dce_series(2), segmentation])
    paths[-1].write_bytes(paths[-1].read_bytes()[:-150])
    assert "series 300 has no pixel data" in route_study(read_study(paths)).missing[0]


def test_truncated_compressed_file_is_reported(tmp_path):
    images = create_dce_series(2)
    images[8].compress(uid.RLELossless)
    assert "series 11 is cut short" in get_reason_after_corruption(
        tmp_path, lambda data: data[:-20], images
    )


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
@pytest.mark.parametrize("corruption", ["garbled", "larger", "smaller"])
def test_invalid_codestream_raises(tmp_path, syntax, corruption):
    noise = np.random.default_rng(0).integers(0, 999, (2, 64, 64)).astype(np.uint16)
    images = create_series(3, noise, **T2_ATTRIBUTES)
    for image in images:
        image.compress(syntax)
        [frame] = generate_frames(image.PixelData, number_of_frames=1)
        if corruption == "garbled":
            image.PixelData = encapsulate([frame[:10] + bytes(200)])
        else:
            image.Rows = 32 if corruption == "larger" else 128
    with pytest.raises(NotAssessedError, match="instance 1 of series 3 cannot be read"):
        save_and_read_study(tmp_path, images).t2[0].load()


def test_pixel_data_size_limit(tmp_path):
    decision = route_study(
        save_and_read_study(tmp_path, create_dce_series(2, Rows=60_000, Columns=60_000))
    )
    assert "over the limit of 2 GiB" in decision.reason


@pytest.mark.parametrize("depth", [33, 5000])
def test_sequence_depth_limit(tmp_path, depth):
    sequence_start = (
        struct.pack("<HH4sI", 0x40, 0xA730, b"SQ", 2**32 - 1) + b"\xfe\xff\0\xe0" + b"\xff" * 4
    )
    sequence_end = b"\xfe\xff\x0d\xe0\0\0\0\0\xfe\xff\xdd\xe0\0\0\0\0"
    nested_sequences = sequence_start * depth + sequence_end * depth
    reason = get_reason_after_corruption(
        tmp_path,
        lambda data: data.replace(PIXEL_DATA_TAG_BYTES, nested_sequences + PIXEL_DATA_TAG_BYTES),
    )
    assert "nested more than 32 deep" in reason


def test_inflated_size_limit(tmp_path, monkeypatch):
    [image] = create_series(3, create_tissue_array()[:1], **T2_ATTRIBUTES)
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    [path] = save_instances(tmp_path, [image])
    data = path.read_bytes()
    start = 144 + int.from_bytes(data[140:144], "little")
    path.write_bytes(data[:start] + zlib.compress(bytes(3_000_000), wbits=-15))
    monkeypatch.setattr(parser, "MAX_DECODED_BYTES", 1_000_000)
    with pytest.raises(NotAssessedError, match="inflates to more than"):
        load_image([path])


@pytest.fixture(scope="module")
def valid_study_paths(tmp_path_factory):
    images = [
        *create_dce_series(2),
        *create_series(3, create_tissue_array()[:2], **T2_ATTRIBUTES),
        create_seg(create_tumor_mask(), source_series_number=11),
    ]
    return save_instances(tmp_path_factory.mktemp("valid"), images)


@settings(max_examples=150)
@given(
    file_index=st.sampled_from([0, 3, 12, 14]),
    edits=st.lists(st.tuples(st.integers(128, 1300), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_fuzzed_header_raises_only_not_assessed_error(valid_study_paths, file_index, edits):
    data = bytearray(valid_study_paths[file_index].read_bytes())
    for offset, value in edits:
        data[offset % len(data)] = value
    corrupt_path = valid_study_paths[0].with_name("corrupt")
    corrupt_path.write_bytes(data)
    study = read_study(
        [*valid_study_paths[:file_index], corrupt_path, *valid_study_paths[file_index + 1 :]]
    )
    assert route_study(study).reason
    volumes = [phase.volume for source in study.dce for phase in source.phases] + [*study.t2]
    for loadable in volumes + [
        segment for source in study.tumor_segmentations for segment in source.segments
    ]:
        try:
            assert loadable.load().array.ndim == 3
        except NotAssessedError as error:
            assert "series" in str(error)


def test_invalid_header_values_are_not_logged(tmp_path, caplog):
    paths = save_instances(
        tmp_path,
        create_dce_series(2, PatientName="Secret^Sallÿ", SpecificCharacterSet="ISO_IR 100"),
    )
    for path in paths:
        path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"Secret^Sal"))
    with caplog.at_level(logging.DEBUG):
        assert route_study(read_study(paths)).pipeline == "breast-mri"
    assert "Secret" not in caplog.text


def test_find_studies_in_nested_directories(tmp_path):
    first_study, second_study = (
        create_dce_series(2),
        create_dce_series(2, series_number=20, StudyInstanceUID="1.2.33"),
    )
    save_instances(tmp_path / "a" / "b", first_study[:5] + second_study[:7])
    save_instances(tmp_path, first_study[5:] + second_study[7:])
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "empty").touch()
    paths_by_study = find_studies([tmp_path])
    assert {study_uid: len(paths) for study_uid, paths in paths_by_study.items()} == {
        "1.2.3": 12,
        "1.2.33": 12,
    }
    assert route_study(read_study([tmp_path])).reason == "The files belong to 2 studies."
    assert (
        route_study(read_study([tmp_path / "empty"])).reason == "There are no readable DICOM files."
    )
