"""Run length and size zone matrices, from bit masks of equal gray levels in windows of voxels.

The parameters are those of `matrices`. `windows` has the first position of each window; every voxel
of the mask is in exactly one, and `levels` extends at least one window past its padding.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic

from pipelines.features.kernels.compiler import (
    Float64Matrix,
    Float64Stack,
    Float64Vector,
    Int64Vector,
    UInt16Vector,
    UInt32Vector,
    compile_kernel,
)

# One voxel for each bit of an integer.
WINDOW_SIZE = 64
# At most this many of a voxel's 13 preceding neighbors are mutually non-adjacent.
MAX_LINKS = 4

_count_trailing_zeros: Any = numbers.trailing_zeros


def _define_match_levels(typing_context: Any, levels: Any, first: Any, second: Any) -> Any:
    """Return a mask with bit i set if `levels[first + i] == levels[second + i] != 0`.

    This is LLVM IR because Numba has no vector comparison that yields a bit mask.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(levels)(context, builder, arguments[0]).data
        vector_type = ir.VectorType(ir.IntType(16), WINDOW_SIZE)
        left, right = (
            builder.load(
                builder.bitcast(builder.gep(data, [position]), vector_type.as_pointer()), align=2
            )
            for position in arguments[1:]
        )
        is_inside = builder.icmp_unsigned("!=", left, vector_type(None))
        is_match = builder.and_(builder.icmp_unsigned("==", left, right), is_inside)
        return builder.bitcast(is_match, ir.IntType(WINDOW_SIZE))

    return numba.int64(levels, numba.int64, numba.int64), generate_code


_match_levels: Any = intrinsic(_define_match_levels)


@compile_kernel
def list_windows(indices: UInt32Vector) -> Int64Vector:
    windows, window_count, stop = np.empty(len(indices), np.int64), 0, 0
    for index in indices:
        if index >= stop:
            windows[window_count], stop = index, index + WINDOW_SIZE
            window_count += 1
    return windows[:window_count]


@compile_kernel
def count_runs(
    levels: UInt16Vector,
    windows: Int64Vector,
    offsets: Int64Vector,
    rows: UInt16Vector,
    histogram: Float64Vector,
    matrices: Float64Stack,
) -> int:
    """Fill `matrices[direction, rows[level], run length - 1]`, and return the maximum length."""
    max_length = 1
    for direction in range(len(offsets)):
        offset = offsets[direction]
        for start in windows:
            # The first voxels of the runs that have at least `length` voxels.
            active, length = _match_levels(levels, start, start + offset), 2
            active &= ~_match_levels(levels, start, start - offset)
            while active:
                ended = active & ~_match_levels(levels, start, start + length * offset)
                active ^= ended
                while ended:
                    level = levels[np.uint64(start + _count_trailing_zeros(ended))]
                    matrices[np.uint64(direction), rows[level], np.uint64(length - 1)] += 1
                    ended &= ended - 1
                max_length = max(max_length, length)
                length += 1
        # Every other voxel is a run of length 1.
        for row in range(len(histogram)):
            remainder = histogram[row]
            for column in range(1, max_length):
                remainder -= (column + 1) * matrices[direction, row, column]
            matrices[direction, row, 0] = remainder
    return max_length


@compile_kernel
def label_zones(
    levels: UInt16Vector,
    indices: UInt32Vector,
    windows: Int64Vector,
    offsets: Int64Vector,
    adjacency: Int64Vector,
) -> UInt32Vector:
    """Return, at each of `indices`, the first position of its zone, by union-find.

    Bit j of `adjacency[i]` is set if j < i and the neighbors at offsets i and j are adjacent.
    """
    parents = np.empty(len(levels), np.uint32)
    for index in indices:
        parents[index] = index
    # A voxel's last link sets its parent. Each other link leaves a pair of trees to merge.
    pairs, pair_count = np.empty((MAX_LINKS * len(indices), 2), np.uint32), np.uint64(0)
    matches = np.empty(len(offsets), np.int64)
    for start in windows:
        for direction in range(len(offsets)):
            links = matches[direction] = _match_levels(levels, start, start - offsets[direction])
            # A neighbor that is adjacent to another match is already in its zone.
            for other in range(direction):
                links &= ~(matches[other] & -(adjacency[direction] >> other & 1))
            while links:
                voxel = np.uint32(start + _count_trailing_zeros(links))
                previous, neighbor = parents[voxel], np.uint32(voxel - offsets[direction])
                pairs[pair_count, 0], pairs[pair_count, 1] = previous, neighbor
                pair_count += np.uint64(previous != voxel)
                parents[voxel] = neighbor
                links &= links - 1
    # A parent precedes its child, so one ascending pass points every voxel at its root.
    for index in indices:
        parents[index] = parents[parents[index]]
    for pair in range(pair_count):
        first, second = parents[pairs[pair, 0]], parents[pairs[pair, 1]]
        while parents[first] != first or parents[second] != second:
            parents[first], parents[second] = parents[parents[first]], parents[parents[second]]
            first, second = parents[first], parents[second]
        parents[max(first, second)] = min(first, second)
    for index in indices:
        parents[index] = parents[parents[index]]
    return parents


@compile_kernel
def count_zones(
    levels: UInt16Vector, indices: UInt32Vector, rows: UInt16Vector, labels: UInt32Vector
) -> tuple[Float64Matrix, Int64Vector]:
    """Return `matrix[rows[level], column]` and each column's zone size. Overwrites `labels`."""
    zone_rows, zone_sizes = np.empty(len(indices), np.uint16), np.zeros(len(indices), np.uint32)
    zone_count = np.uint64(0)
    for index in indices:
        # A zone's first voxel replaces its label with the zone's number, which the others read.
        root = labels[index]
        labels[index], zone_rows[zone_count] = zone_count, rows[levels[index]]
        zone_sizes[labels[root]] += 1
        zone_count += np.uint64(root == index)
    max_size = 0
    for zone in range(zone_count):
        max_size = max(max_size, zone_sizes[zone])
    columns = np.zeros(max_size + 1, np.uint32)
    for zone in range(zone_count):
        columns[zone_sizes[zone]] = 1
    sizes, size_count = np.empty(max_size, np.int64), 0
    for size in range(max_size + 1):
        if columns[size]:
            columns[size], sizes[size_count] = size_count, size
            size_count += 1
    matrix = np.zeros((np.int64(rows[-1]) + 1, size_count))
    for zone in range(zone_count):
        matrix[zone_rows[zone], columns[zone_sizes[zone]]] += 1
    return matrix, sizes[:size_count]
