"""Conversion between masks and their bit-packed, compressed form."""

import hashlib
import zlib
from typing import Any

import numpy as np

from pipelines.findings import PackedMask, ReferenceVolume
from pipelines.imaging.volume import Grid, Volume


def create_reference_grid(reference: ReferenceVolume) -> Grid:
    return Grid(reference.shape, np.array(reference.affine))


def pack_mask(mask: Volume, grid: Grid, reference_index: int) -> PackedMask:
    """Pack a nonempty `mask` defined on `grid` or on a crop of it."""
    cropped = mask.crop(mask.get_bounding_box())
    offset: Any = np.rint(grid.to_index(cropped.grid.affine[:3, 3])).astype(int).tolist()
    bits = zlib.compress(np.packbits(cropped.array).tobytes())
    return PackedMask(
        reference=reference_index, offset=offset, shape=cropped.array.shape, bits=bits
    )


def compute_mask_checksum(packed_mask: PackedMask) -> str:
    """Hash the voxel indices of `packed_mask` in its reference volume."""
    extent = np.array([packed_mask.offset, packed_mask.shape], "<i4").tobytes()
    return hashlib.sha256(extent + zlib.decompress(packed_mask.bits)).hexdigest()[:16]


def get_packed_mask_slices(packed_mask: PackedMask) -> tuple[slice, ...]:
    """Return the slices of the mask's bounding box in its reference volume."""
    extents = zip(packed_mask.offset, packed_mask.shape, strict=True)
    return tuple(slice(start, start + size) for start, size in extents)


def unpack_mask(packed_mask: PackedMask, references: tuple[ReferenceVolume, ...]) -> Volume:
    """Return the mask, cropped to its bounding box."""
    packed_bits = np.frombuffer(zlib.decompress(packed_mask.bits), dtype=np.uint8)
    voxels = np.unpackbits(packed_bits, count=int(np.prod(packed_mask.shape))).view(bool)
    grid = create_reference_grid(references[packed_mask.reference]).crop(
        get_packed_mask_slices(packed_mask)
    )
    return Volume(voxels.reshape(packed_mask.shape), grid)
