"""Discretization, and the co-occurrence, dependence and tone difference matrices.

`levels` is a flattened image of gray levels from 1, with 0 outside the mask and enough zero padding
for every offset. `indices` are the mask's ascending positions in it, and `offsets` are positive
differences of position. `present` lists the gray levels that occur, one for each matrix row.
A kernel that returns nothing writes to its last parameter, and adds to it where it counts or sums.
"""

import numpy as np

from pipelines.features.kernels.compiler import (
    BoolVector,
    Float64Matrix,
    Float64Stack,
    Float64Vector,
    Int64Vector,
    UInt16Vector,
    UInt32Vector,
    compile_kernel,
)

# Dense passes process this many voxels at a time, which keeps their accumulators in the L1 cache.
BLOCK_SIZE = 2048


@compile_kernel
def digitize_values(values: Float64Vector, edges: Float64Vector, bins: UInt16Vector) -> None:
    """Equivalent to `np.digitize` for nearly equidistant `edges` that start at the minimum."""
    last = len(edges) - 1
    scale = last / (edges[last] - edges[0])
    for position in range(len(values)):
        value = values[position]
        index = max(0, min(int((value - edges[0]) * scale), last))
        while index > 0 and value < edges[index]:
            index -= 1
        while index < last and value >= edges[index + 1]:
            index += 1
        bins[position] = index + 1


@compile_kernel
def scatter_levels(
    voxel_levels: UInt16Vector, indices: UInt32Vector, size: int
) -> tuple[UInt16Vector, Int64Vector, UInt16Vector, Float64Vector]:
    """Return `levels`, `present`, the row of each level, and the voxel count of each row."""
    levels, max_level = np.zeros(size, np.uint16), np.uint16(0)
    for position in range(len(indices)):
        max_level = max(max_level, voxel_levels[position])
    counts = np.zeros(np.int64(max_level) + 1, np.int64)
    for position in range(len(indices)):
        levels[indices[position]] = voxel_levels[position]
        counts[voxel_levels[position]] += 1
    present, histogram = np.zeros(len(counts), np.int64), np.zeros(len(counts))
    rows, row_count = np.zeros(len(counts), np.uint16), 0
    for level in range(len(counts)):
        if counts[level]:
            present[row_count], histogram[row_count], rows[level] = level, counts[level], row_count
            row_count += 1
    return levels, present[:row_count], rows, histogram[:row_count]


@compile_kernel
def mark_pair_offsets(mask: BoolVector, indices: UInt32Vector, offsets: Int64Vector) -> BoolVector:
    """Mark the `offsets` that separate two voxels of the flat `mask`."""
    has_pair = np.zeros(len(offsets), np.bool_)
    for direction in range(len(offsets)):
        for index in indices:
            if mask[index + offsets[direction]]:
                has_pair[direction] = True
                break
    return has_pair


@compile_kernel
def count_cooccurrences(
    levels: UInt16Vector,
    indices: UInt32Vector,
    offsets: Int64Vector,
    present: Int64Vector,
    is_symmetric: bool,
    matrices: Float64Stack,
) -> None:
    """Fill `matrices[direction, level, neighbor's level]`."""
    width = np.uint64(present[-1] + 1)
    # Consecutive increments go to different tables, so that none waits for the previous one.
    tables = np.empty((width * width, 4), np.uint32)
    for first in range(0, len(offsets), 4):
        group_size = min(4, len(offsets) - first)
        tables[:] = 0
        if group_size == 4:
            offset0, offset1 = np.uint64(offsets[first]), np.uint64(offsets[first + 1])
            offset2, offset3 = np.uint64(offsets[first + 2]), np.uint64(offsets[first + 3])
            for index in indices:
                base = levels[index] * width
                tables[base + levels[index + offset0], 0] += 1
                tables[base + levels[index + offset1], 1] += 1
                tables[base + levels[index + offset2], 2] += 1
                tables[base + levels[index + offset3], 3] += 1
        else:
            for member in range(group_size):
                offset = np.uint64(offsets[first + member])
                for index in indices:
                    tables[levels[index] * width + levels[index + offset], member] += 1
        for member in range(group_size):
            matrix = matrices[first + member]
            for row in range(len(present)):
                level = np.uint64(present[row])
                for column in range(row + 1):
                    other = np.uint64(present[column])
                    forward = np.int64(tables[level * width + other, member])
                    backward = np.int64(tables[other * width + level, member])
                    if is_symmetric:
                        forward = backward = forward + backward
                    matrix[row, column], matrix[column, row] = forward, backward


@compile_kernel
def count_dependences(
    levels: UInt16Vector,
    indices: UInt32Vector,
    offsets: Int64Vector,
    tolerance: int,
    matrix: Float64Matrix,
) -> None:
    """Fill `matrix[level, number of neighbors within tolerance]`, with a row for every level."""
    position, limit = 0, np.uint16(tolerance)
    while position < len(indices):
        start = np.int64(indices[position])
        centers = levels[start : min(start + BLOCK_SIZE, indices[-1] + 1)]
        counts = np.zeros(len(centers), np.uint16)
        for side in range(2 * len(offsets)):
            neighbors = levels[start + offsets[side // 2] * (1 - side % 2 * 2) :]
            for index in range(len(centers)):
                center, neighbor = centers[index], neighbors[index]
                difference = np.uint16(max(center, neighbor) - min(center, neighbor))
                counts[index] += (difference <= limit) & (neighbor != 0)
        while position < len(indices) and indices[position] < start + BLOCK_SIZE:
            voxel = np.uint64(indices[position] - start)
            matrix[centers[voxel], counts[voxel]] += 1
            position += 1


@compile_kernel
def sum_tone_differences(
    levels: UInt16Vector, indices: UInt32Vector, offsets: Int64Vector, sums: Float64Vector
) -> None:
    """Add each voxel's absolute difference from its neighbors' mean to `sums[level]`."""
    position = 0
    while position < len(indices):
        start = np.int64(indices[position])
        centers = levels[start : min(start + BLOCK_SIZE, indices[-1] + 1)]
        totals, counts = np.zeros(len(centers), np.uint32), np.zeros(len(centers), np.uint16)
        for offset in offsets:
            preceding, following = levels[start - offset :], levels[start + offset :]
            for index in range(len(centers)):
                totals[index] += preceding[index] + following[index]
                counts[index] += (preceding[index] != 0) + (following[index] != 0)
        while position < len(indices) and indices[position] < start + BLOCK_SIZE:
            voxel = np.uint64(indices[position] - start)
            if counts[voxel]:
                sums[centers[voxel]] += abs(centers[voxel] - totals[voxel] / counts[voxel])
            position += 1
