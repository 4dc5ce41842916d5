import contextlib
import struct

import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import Dataset

from node.config.network import LimitSettings, PeerSettings
from node.errors import LimitExceededError, MalformedDataError, StorageFailureError
from node.network import scanner
from node.network.instance import CStoreRequest, parse_instance
from tests.support.network import EXPLICIT_VR, encode_dataset, make_dataset, make_peer

UNDEFINED_LENGTH = 0xFFFFFFFF
ITEM_DELIMITER = struct.pack("<HHL", 0xFFFE, 0xE00D, 0)
SEQUENCE_DELIMITER = struct.pack("<HHL", 0xFFFE, 0xE0DD, 0)
OTHER_SERIES_ELEMENT = b"\x20\0\x0e\0UI\x04\x009.9\0"


def parse_encoded(dataset, data, syntax=EXPLICIT_VR):
    store_request = CStoreRequest(dataset.SOPClassUID, dataset.SOPInstanceUID, syntax)
    content = memoryview(store_request.encode_file_meta() + data)
    return parse_instance(content, store_request, PeerSettings(**make_peer()), LimitSettings())


def encode_sequence(body, length=UNDEFINED_LENGTH):
    return struct.pack("<HH2s2xL", 0x0008, 0x1140, b"SQ", length) + body


def encode_item(body, length=UNDEFINED_LENGTH):
    return struct.pack("<HHL", 0xFFFE, 0xE000, length) + body


def insert_element(dataset, element):
    data = encode_dataset(dataset)
    offset = data.index(b"\x10\0\x10\0PN")
    return data[:offset] + element + data[offset:]


def make_nested_dataset(depth, undefined_length=False):
    inner = Dataset()
    inner.SeriesInstanceUID = "9.9"
    for _ in range(depth):
        inner.is_undefined_length_sequence_item = undefined_length
        outer = Dataset()
        outer.ReferencedSeriesSequence = [inner]
        outer["ReferencedSeriesSequence"].is_undefined_length = undefined_length
        inner = outer
    dataset = make_dataset()
    dataset.update(inner)
    return dataset


@pytest.mark.parametrize(
    "malformed_sequence",
    [
        encode_sequence(b"not an item!", 12),
        encode_sequence(encode_item(OTHER_SERIES_ELEMENT, 9999), 20),
        encode_sequence(b"not an item!" + SEQUENCE_DELIMITER),
        encode_sequence(encode_item(OTHER_SERIES_ELEMENT, 9999) + SEQUENCE_DELIMITER),
        encode_sequence(encode_item(OTHER_SERIES_ELEMENT) + SEQUENCE_DELIMITER),
        encode_sequence(
            encode_item(
                encode_sequence(b"junk" * 3 + SEQUENCE_DELIMITER)
                + OTHER_SERIES_ELEMENT
                + ITEM_DELIMITER
            )
            + SEQUENCE_DELIMITER
        ),
        encode_sequence(
            encode_item(b"\x08\0\x55\x11\x04\0\0\x001.2\0" + ITEM_DELIMITER) + SEQUENCE_DELIMITER
        ),
    ],
)
def test_malformed_sequence_is_skipped(malformed_sequence):
    dataset = make_dataset()
    instance = parse_encoded(dataset, insert_element(dataset, malformed_sequence))
    assert (instance.series_uid, instance.patient_id) == ("1.2.3.4", "P1")


@pytest.mark.parametrize("name", [b"ISO IR 100", b"not known ", b"ISO_IR\0\xff\xff\0"])
def test_invalid_character_set_is_tolerated(name):
    dataset = make_dataset(SpecificCharacterSet="ISO_IR 100")
    assert (
        parse_encoded(dataset, encode_dataset(dataset).replace(b"ISO_IR 100", name)).patient_id
        == "P1"
    )


@pytest.mark.parametrize("implicit", [False, True])
@pytest.mark.parametrize("undefined_length", [False, True])
def test_sequence_depth_is_limited(implicit, undefined_length):
    syntax = pydicom.uid.ImplicitVRLittleEndian if implicit else EXPLICIT_VR
    at_limit, over_limit = (
        make_nested_dataset(32, undefined_length),
        make_nested_dataset(33, undefined_length),
    )
    assert (
        parse_encoded(at_limit, encode_dataset(at_limit, implicit), syntax).series_uid == "1.2.3.4"
    )
    with pytest.raises(LimitExceededError, match="nested more than 32"):
        parse_encoded(over_limit, encode_dataset(over_limit, implicit), syntax)


def test_element_count_is_limited(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_ELEMENTS", 1000)
    dataset = make_dataset()
    with pytest.raises(LimitExceededError, match="1,000 elements"):
        parse_encoded(
            dataset,
            insert_element(
                dataset, encode_sequence(encode_item(b"", 0) * 1000 + SEQUENCE_DELIMITER)
            ),
        )


@pytest.mark.parametrize("undefined_length", [False, True])
def test_truncation_at_any_offset_is_rejected(undefined_length):
    dataset = make_nested_dataset(3, undefined_length)
    data = encode_dataset(dataset)
    for length in range(len(data)):
        with pytest.raises(MalformedDataError):
            parse_encoded(dataset, data[:length])


VALID_DATASET = make_nested_dataset(3, undefined_length=True)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 600), st.binary(min_size=1, max_size=8)), max_size=4))
def test_mutated_dataset_is_parsed_or_rejected(changes):
    data = bytearray(encode_dataset(VALID_DATASET))
    for offset, replacement in changes:
        data[offset : offset + len(replacement)] = replacement
    with contextlib.suppress(StorageFailureError):
        assert (
            parse_encoded(VALID_DATASET, bytes(data)).sop_instance_uid
            == VALID_DATASET.SOPInstanceUID
        )


@pytest.mark.parametrize("name", ["breast-sagittal", "diffusion", "pet-sarcoma", "seg"])
def test_real_files_match_pydicom(realdata, name):
    files = [path for path in sorted(realdata(name).rglob("*")) if path.is_file()]
    files = [path for path in files if pydicom.misc.is_dicom(path)]
    assert files
    for path in files[:: len(files) // 20 + 1]:
        dataset, data = pydicom.dcmread(path, stop_before_pixels=True), path.read_bytes()
        data = data[144 + dataset.file_meta.FileMetaInformationGroupLength :]
        instance = parse_encoded(dataset, data, dataset.file_meta.TransferSyntaxUID)
        assert instance.series_uid == dataset.SeriesInstanceUID
        assert instance.patient_id == dataset.PatientID
