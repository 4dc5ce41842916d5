"""Reading, decompression and rescaling of pixel data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, BinaryIO

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate, get_frame, parse_basic_offsets, parse_fragments
from pydicom.pixels import get_decoder

from pipelines.dicom import jpeg_plugin
from pipelines.dicom.attributes import PARSE_ERRORS, DicomAttributes
from pipelines.dicom.instances import DicomInstance, Frame, open_pixel_data
from pipelines.dicom.parser import MAX_DECODED_BYTES
from pipelines.errors import NotAssessedError
from pipelines.formatting import format_series_name

# Slope and intercept.
Rescale = tuple[float, float]


def get_rescale(attributes: DicomAttributes) -> Rescale:
    if "RescaleSlope" not in attributes and "RealWorldValueMappingSequence" in attributes:
        return get_real_world_rescale(attributes)
    slope, intercept = map(attributes.get_float, ("RescaleSlope", "RescaleIntercept"))
    return slope or 1.0, intercept or 0.0


def get_real_world_rescale(attributes: DicomAttributes) -> Rescale:
    mapping = attributes.get_first_item("RealWorldValueMappingSequence")
    slope, intercept = (
        mapping.get_float(f"RealWorldValue{suffix}") for suffix in ("Slope", "Intercept")
    )
    return slope or 1.0, intercept or 0.0


def compute_relative_rescales(frames: Sequence[Frame], reference_frame: Frame) -> list[Rescale]:
    """Return rescales that undo Philips per-series display scaling.

    The result is relative to `reference_frame`.
    """

    def get_display_gain(frame: Frame) -> float:
        slope, _ = get_rescale(frame.attributes)
        return (frame.attributes.get_float("PhilipsScaleSlope") or 0) * slope

    reference_gain = get_display_gain(reference_frame)
    gains = [(reference_gain and get_display_gain(frame)) or reference_gain for frame in frames]
    return [
        multiply_rescale(get_rescale(frame.attributes), reference_gain / gain if gain else 1)
        for frame, gain in zip(frames, gains, strict=True)
    ]


def multiply_rescale(rescale: Rescale, factor: float) -> Rescale:
    return rescale[0] * factor, rescale[1] * factor


def read_pixel_array(
    frames: Sequence[Frame], rescales: Sequence[Rescale] | None = None
) -> NDArray[Any]:
    """Read equally sized `frames`, applying one of `rescales` to each.

    Integer pixels with an identity rescale keep their dtype.
    """
    rescales = rescales or [get_rescale(frame.attributes) for frame in frames]
    dtypes = {_get_stored_dtype(frame.instance) for frame in frames}
    keep_stored_dtype = (
        len(dtypes) == 1 and set(rescales) == {(1, 0)} and not frames[0].instance.has_float_pixels
    )
    shape = (len(frames), *_get_frame_shape(frames[0].instance))
    dtype = dtypes.pop() if keep_stored_dtype else np.dtype(np.float32)
    if np.prod(shape, dtype=float) * dtype.itemsize > MAX_DECODED_BYTES:
        raise NotAssessedError(f"A volume is over the limit of {MAX_DECODED_BYTES >> 30} GiB.")
    volume = np.empty(shape, dtype)

    def read_chunk(chunk: slice) -> None:
        _read_frames_into(
            volume[chunk], frames[chunk], None if keep_stored_dtype else rescales[chunk]
        )

    if frames[0].instance.transfer_syntax.is_compressed:
        # Replay divides the cores among its workers through this setting.
        thread_count = min(sitk.ProcessObject.GetGlobalDefaultNumberOfThreads(), len(frames))
        with ThreadPoolExecutor(thread_count) as executor:
            list(
                executor.map(
                    read_chunk, (slice(start, None, thread_count) for start in range(thread_count))
                )
            )
    else:
        read_chunk(slice(None))
    return volume


def _read_frames_into(
    volume: NDArray[Any], frames: Sequence[Frame], rescales: Sequence[Rescale] | None
) -> None:
    for frame_index, stored_values in iter_stored_frames(frames, None if rescales else volume):
        if rescales:
            slope, intercept = rescales[frame_index]
            np.multiply(
                stored_values, slope, out=volume[frame_index], dtype=np.float32, casting="unsafe"
            )
            if intercept:
                volume[frame_index] += intercept
            if stored_values.dtype.kind == "f":
                np.nan_to_num(volume[frame_index], copy=False, posinf=0, neginf=0)


def iter_stored_frames(
    frames: Sequence[Frame], output: NDArray[Any] | None = None
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield the index in `frames` and the stored values of each frame.

    Unless `output` is given, the array is overwritten by the next iteration.
    """
    indices_by_instance: dict[DicomInstance, list[int]] = {}
    for frame_index, frame in enumerate(frames):
        indices_by_instance.setdefault(frame.instance, []).append(frame_index)
    for instance, frame_indices in indices_by_instance.items():
        read_frame = (
            _read_encapsulated_frame
            if instance.transfer_syntax.is_compressed
            else _read_native_frame
        )
        buffer = np.empty(_get_frame_shape(instance), _get_stored_dtype(instance))
        with _open_pixel_stream(instance) as file:
            for frame_index in frame_indices:
                out = buffer if output is None else output[frame_index]
                read_frame(file, instance, frames[frame_index].index, out)
                yield frame_index, out


@contextmanager
def _open_pixel_stream(instance: DicomInstance) -> Iterator[BinaryIO]:
    try:
        with open_pixel_data(instance) as file:
            yield file
    except (*PARSE_ERRORS, RuntimeError):
        attributes = instance.attributes
        instance_number = attributes.get_int("InstanceNumber")
        series_name = format_series_name(
            attributes.get_int("SeriesNumber"), attributes.get_string("SeriesInstanceUID")
        )
        raise NotAssessedError(
            "The pixels of instance "
            f"{instance.uid if instance_number is None else instance_number} of "
            f"{series_name} cannot be read as {instance.transfer_syntax.name}."
        ) from None


def _get_frame_shape(instance: DicomInstance) -> tuple[int, int]:
    return instance.attributes.get_int("Rows") or 0, instance.attributes.get_int("Columns") or 0


def _get_stored_dtype(instance: DicomInstance) -> np.dtype[Any]:
    is_signed = instance.attributes.get_int("PixelRepresentation")
    kind = "f" if instance.has_float_pixels else "i" if is_signed else "u"
    return np.dtype(f"{kind}{max((instance.attributes.get_int('BitsAllocated') or 8) // 8, 1)}")


def _read_native_frame(
    file: Any, instance: DicomInstance, frame_index: int, out: NDArray[Any]
) -> None:
    pixel_offset, bits_allocated = (
        instance.pixel_offset or 0,
        instance.attributes.get_int("BitsAllocated") or 0,
    )
    if bits_allocated == 1:
        # 1-bit frames are packed without padding, so a frame may start inside a byte.
        skipped_bytes, skipped_bits = divmod(frame_index * out.size, 8)
        file.seek(pixel_offset + skipped_bytes)
        packed = np.frombuffer(file.read(-(-(skipped_bits + out.size) // 8)), np.uint8)
        unpacked = np.unpackbits(packed, bitorder="little")
        out[:] = unpacked[skipped_bits : skipped_bits + out.size].reshape(out.shape)
        return
    file.seek(pixel_offset + frame_index * out.nbytes)
    if file.readinto(out.data.cast("B")) != out.nbytes:
        raise EOFError
    if not instance.transfer_syntax.is_little_endian:
        out.byteswap(inplace=True)
    bits_stored = instance.attributes.get_int("BitsStored") or bits_allocated
    if 0 < bits_stored < bits_allocated and out.dtype.kind == "u":
        out &= (1 << bits_stored) - 1
    elif 0 < bits_stored < bits_allocated and out.dtype.kind == "i":
        out <<= bits_allocated - bits_stored
        out >>= bits_allocated - bits_stored


def _read_encapsulated_frame(
    file: BinaryIO, instance: DicomInstance, index: int, out: NDArray[Any]
) -> None:
    out[:] = decode_frame(file, instance, index)


_JPEG_2000_SIZE_MARKER = b"\xff\x4f\xff\x51"
_JPEG_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def decode_frame(file: BinaryIO, instance: DicomInstance, frame_index: int) -> NDArray[Any]:
    attributes, codestream = instance.attributes, _read_codestream(file, instance, frame_index)
    rows, columns = shape = _get_frame_shape(instance)
    # Decoders allocate the size in the codestream; some do not validate it against the header.
    if instance.transfer_syntax != uid.RLELossless and _get_codestream_shape(codestream) != shape:
        raise ValueError(f"Codestream size is not Rows={rows}, Columns={columns}.")
    options: dict[str, Any] = {
        "rows": rows,
        "columns": columns,
        "number_of_frames": 1,
        "samples_per_pixel": 1,
        "photometric_interpretation": "MONOCHROME2",
        "bits_allocated": attributes.get_int("BitsAllocated") or 0,
        "bits_stored": attributes.get_int("BitsStored") or 0,
        "pixel_representation": attributes.get_int("PixelRepresentation") or 0,
        "pixel_keyword": "PixelData",
        "decoding_plugin": jpeg_plugin.PLUGIN_NAME
        if instance.transfer_syntax in jpeg_plugin.CODECS
        else "",
    }
    return get_decoder(instance.transfer_syntax).as_array(encapsulate([codestream]), **options)[0]


def _read_codestream(file: BinaryIO, instance: DicomInstance, frame_index: int) -> bytes:
    frame_count = instance.frame_count
    if frame_count > 1 and len(offsets := _get_fragment_offsets(instance)) == frame_count:
        file.seek(offsets[frame_index] + 4)
        return file.read(int.from_bytes(file.read(4), "little"))
    file.seek(instance.pixel_offset or 0)
    return get_frame(file, frame_index, number_of_frames=frame_count)


@lru_cache(maxsize=2)
def _get_fragment_offsets(instance: DicomInstance) -> list[int]:
    """Cache the offsets: without an offset table, pydicom scans all fragments per frame."""
    with open_pixel_data(instance) as file:
        parse_basic_offsets(file)
        return parse_fragments(file)[1]


def _get_codestream_shape(codestream: bytes) -> tuple[int, int] | None:
    def read_uint(start: int, size: int) -> int:
        return int.from_bytes(codestream[start : start + size])

    if not codestream.startswith(b"\xff\xd8"):
        position = codestream.find(_JPEG_2000_SIZE_MARKER)
        width, height, left, top = (read_uint(position + offset, 4) for offset in (8, 12, 16, 20))
        return (height - top, width - left) if position >= 0 else None
    position = 2
    while position + 9 <= len(codestream) and codestream[position] == 0xFF:
        if codestream[position + 1] in _JPEG_FRAME_MARKERS:
            return read_uint(position + 5, 2), read_uint(position + 7, 2)
        position += 1 if codestream[position + 1] == 0xFF else 2 + read_uint(position + 2, 2)
    return None
