import subprocess

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames

from pipelines.errors import NotAssessedError
from pipelines.study.loader import load_image
from tests.support.dicom_datasets import T2_ATTRIBUTES, create_series, save_instances
from tests.support.environment import find_program


def create_noise_array(dtype, bits_stored):
    min_value = -(2 ** (bits_stored - 1)) if dtype.startswith("i") else 0
    return (
        np.random.default_rng(0)
        .integers(min_value, min_value + 2**bits_stored, (5, 64, 64))
        .astype(dtype)
    )


def compress_file(path, encoder):
    if isinstance(encoder, list):
        subprocess.run([find_program(encoder[0]), *encoder[1:], path, path], check=True)
    else:
        image = pydicom.dcmread(path)
        image.compress(encoder)
        image.save_as(path)


def set_codestreams(images, transfer_syntax, codestreams):
    for image, codestream in zip(images, codestreams, strict=True):
        image.PixelData = encapsulate([codestream])
        image["PixelData"].is_undefined_length = True
        image.file_meta.TransferSyntaxUID = transfer_syntax
    return images


@pytest.mark.parametrize(("dtype", "bits_stored"), [("u1", 8), ("u2", 12), ("u2", 16), ("i2", 12)])
@pytest.mark.parametrize(
    "encoder",
    [
        ["dcmcjpeg"],
        ["dcmcjpeg", "+el", "+sv", "6", "+fs", "1"],
        ["dcmcjpls"],
        uid.JPEG2000Lossless,
    ],
)
def test_compressed_frames_use_per_slice_rescale(tmp_path, dtype, bits_stored, encoder):
    stored_values = create_noise_array(dtype, bits_stored)
    images = create_series(
        3,
        stored_values,
        BitsStored=bits_stored,
        HighBit=bits_stored - 1,
        RescaleIntercept=-3,
        **T2_ATTRIBUTES,
    )
    for slope, image in enumerate(images, 1):
        image.RescaleSlope = slope
    for path in save_instances(tmp_path, images):
        compress_file(path, encoder)
    expected = stored_values * np.arange(1, 6)[:, None, None] - 3
    np.testing.assert_array_equal(load_image([tmp_path])[0].array, expected)


@pytest.mark.parametrize(
    ("transfer_syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda pixels: imagecodecs.ljpeg_encode(pixels, bitspersample=12)),
        (uid.HTJ2KLossless, lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True)),
    ],
)
def test_12_bit_jpeg_and_htj2k_decode(tmp_path, transfer_syntax, encode):
    stored_values = create_noise_array("u2", 12)
    images = create_series(3, stored_values, BitsStored=12, HighBit=11, **T2_ATTRIBUTES)
    save_instances(tmp_path, set_codestreams(images, transfer_syntax, map(encode, stored_values)))
    np.testing.assert_array_equal(load_image([tmp_path])[0].array, stored_values)


def test_jpeg_2000_pixel_representation_mismatch(tmp_path):
    source_dataset = pydicom.dcmread(get_testdata_file("J2K_pixelrep_mismatch.dcm", download=False))
    expected = np.stack(
        [pydicom.pixels.pixel_array(source_dataset, decoding_plugin="pylibjpeg")] * 2
    )
    assert expected.min() < 0
    images = create_series(
        3,
        expected,
        BitsStored=source_dataset.BitsStored,
        HighBit=source_dataset.HighBit,
        **T2_ATTRIBUTES,
    )
    codestreams = [*generate_frames(source_dataset.PixelData, number_of_frames=1)] * 2
    save_instances(tmp_path, set_codestreams(images, uid.JPEG2000Lossless, codestreams))
    np.testing.assert_array_equal(load_image([tmp_path])[0].array, expected)


@pytest.mark.parametrize("encoder", [["dcmcjpeg"], uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_truncated_codestream_raises(tmp_path, encoder):
    paths = save_instances(
        tmp_path, create_series(3, create_noise_array("u2", 12), **T2_ATTRIBUTES)
    )
    for path in paths:
        compress_file(path, encoder)
    image = pydicom.dcmread(paths[3])
    [codestream] = generate_frames(image.PixelData, number_of_frames=1)
    image.PixelData = encapsulate([codestream[:3000]])
    image.save_as(paths[3])
    with pytest.raises(NotAssessedError, match="instance 4 of series 3 cannot be read"):
        load_image([tmp_path])
