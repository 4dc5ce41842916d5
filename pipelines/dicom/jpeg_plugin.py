"""A pydicom decoding plugin based on imagecodecs, whose decoders run in parallel threads."""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN_NAME = "imagecodecs"
_TRANSFER_SYNTAXES_BY_CODEC = {
    "jpeg8": uid.JPEGTransferSyntaxes,
    "jpegls": uid.JPEGLSTransferSyntaxes,
    "jpeg2k": uid.JPEG2000TransferSyntaxes,
}
CODECS = {
    transfer_syntax: codec
    for codec, family in _TRANSFER_SYNTAXES_BY_CODEC.items()
    for transfer_syntax in family
}
_END_OF_IMAGE = b"\xff\xd9"


def is_available(transfer_syntax: str) -> bool:
    return transfer_syntax in CODECS


def decode_codestream(codestream: bytes, runner: DecodeRunner) -> bytes:
    codec = CODECS[runner.transfer_syntax]
    # libjpeg would silently pad a truncated codestream.
    if codec == "jpeg8" and _END_OF_IMAGE not in codestream:
        raise ValueError("Truncated JPEG codestream: the EOI marker is missing.")
    pixels: Any = getattr(imagecodecs, f"{codec}_decode")(codestream)
    return pixels.astype(runner.pixel_dtype, copy=False).tobytes()


# JPEG 2000's multi-component syntaxes have no decoder in pydicom.
for _syntax in CODECS.keys() - {uid.JPEG2000MCLossless, uid.JPEG2000MC}:
    get_decoder(_syntax).add_plugin(PLUGIN_NAME, (__name__, decode_codestream.__name__))
