"""The maximal correlation coefficient (MCC), by Lanczos iteration.

It needs one eigenvalue for each direction, and a full decomposition would take longer than all
other features together.
"""

import math

import numpy as np

from pipelines.features.kernels.compiler import (
    Float64Matrix,
    Float64Stack,
    Float64Vector,
    compile_kernel,
    compile_reduction,
)

EPSILON = float(np.spacing(1))
# The iteration stops when the eigenvalue grows by less than this fraction between two checks.
TOLERANCE = 1e-12
CHECK_INTERVAL = 2
MAX_LAGUERRE_STEPS = 100
# Vectors are padded with zeros to a multiple of this length, so that loops have no remainder.
VECTOR_LENGTH = 16


@compile_reduction
def _add_projections(
    rows: Float64Matrix, row_count: int, factor: float, vector: Float64Vector, output: Float64Vector
) -> None:
    """Add `factor` × Aᵀ × A × `vector` to `output`, where A is the first `row_count` of `rows`.

    Rows are processed in fours, so `rows` must continue with zeros to a multiple of four.
    """
    for row in range(0, row_count, 4):
        first = second = third = fourth = 0.0
        row0, row1, row2, row3 = (
            np.uint64(row),
            np.uint64(row + 1),
            np.uint64(row + 2),
            np.uint64(row + 3),
        )
        for index in range(len(vector)):
            first += rows[row0, index] * vector[index]
            second += rows[row1, index] * vector[index]
            third += rows[row2, index] * vector[index]
            fourth += rows[row3, index] * vector[index]
        for index in range(len(vector)):
            output[index] += factor * (
                first * rows[row0, index]
                + second * rows[row1, index]
                + third * rows[row2, index]
                + fourth * rows[row3, index]
            )


@compile_reduction
def _extend_basis(basis: Float64Matrix, row: int, vector: Float64Vector) -> float:
    """Orthonormalize `vector` into the first unused `row` of `basis`; return its residual norm."""
    # The second pass removes the rounding error of the first.
    for _ in range(2):
        _add_projections(basis, row, -1.0, vector, vector)
    squares = 0.0
    for index in range(len(vector)):
        squares += vector[index] * vector[index]
    scale = 1 / math.sqrt(squares)
    for index in range(len(vector)):
        basis[row, index] = vector[index] * scale
    return math.sqrt(squares)


@compile_kernel
def _find_max_eigenvalue(diagonal: Float64Vector, subdiagonal: Float64Vector, size: int) -> float:
    """Apply Laguerre's method to a tridiagonal matrix's characteristic polynomial.

    From above the largest root, which is at most 1, it descends to that root monotonically.
    """
    value = 1 + 1e-9
    for _ in range(MAX_LAGUERRE_STEPS):
        # The polynomial is the product of the pivots. `slope` and `curvature` are a pivot's first
        # and second derivative, divided by the pivot.
        reciprocal = slope = curvature = first_sum = second_sum = 0.0
        for index in range(size):
            coupling = subdiagonal[index] * subdiagonal[index] * reciprocal
            pivot = value - diagonal[index] - coupling
            if pivot <= 0:
                return value
            reciprocal = 1 / pivot
            curvature = coupling * (curvature - 2 * slope * slope) * reciprocal
            slope = (1 + coupling * slope) * reciprocal
            first_sum += slope
            second_sum += slope * slope - curvature
        spread = max((size - 1) * (size * second_sum - first_sum * first_sum), 0.0)
        step = size / (first_sum + math.sqrt(spread))
        value -= step
        if step <= EPSILON * abs(value):
            break
    return value


@compile_kernel
def sum_maximal_correlations(
    matrices: Float64Stack, row_sums: Float64Matrix, column_sums: Float64Matrix
) -> float:
    """Sum the MCC of the co-occurrence `matrices`, which need at least two rows.

    The MCC is the second singular value of p(i, j) / √(p(i) p(j)). The first is 1, for the vector
    √p(j), so the iteration runs in the complement of that vector.
    """
    size, result = matrices.shape[1], 0.0
    width = (size // VECTOR_LENGTH + 1) * VECTOR_LENGTH
    scaled, basis, vector = np.zeros((width, width)), np.zeros((width, width)), np.zeros(width)
    diagonal, subdiagonal, start = np.zeros(size), np.zeros(size), np.zeros(size)
    for index in range(size):
        # An arbitrary vector that is orthogonal to no eigenvector in practice.
        start[index] = math.sin(1.0 + index * index)
    for direction in range(len(matrices)):
        basis[:], vector[:], total = 0, 0, 0.0
        for index in range(size):
            total += row_sums[direction, index]
            vector[index] = math.sqrt(column_sums[direction, index])
        _extend_basis(basis, 0, vector)
        for index in range(size):
            vector[index] = start[index]
        _extend_basis(basis, 1, vector)
        for row in range(size):
            row_sum = row_sums[direction, row]
            for column in range(size):
                marginals = row_sum * column_sums[direction, column]
                divisor = math.sqrt(marginals + EPSILON * total * total)
                scaled[row, column] = matrices[direction, row, column] / divisor
        eigenvalue = 0.0
        for step in range(1, size):
            vector[:], product = 0, 0.0
            _add_projections(scaled, size, 1.0, basis[step], vector)
            for index in range(size):
                product += basis[step, index] * vector[index]
            diagonal[step - 1] = product
            subdiagonal[step] = _extend_basis(basis, step + 1, vector)
            is_last = step == size - 1 or subdiagonal[step] <= TOLERANCE * diagonal[0] + EPSILON
            if is_last or step % CHECK_INTERVAL == 0:
                previous = eigenvalue
                eigenvalue = _find_max_eigenvalue(diagonal, subdiagonal, step)
                if is_last or eigenvalue - previous <= TOLERANCE * eigenvalue:
                    break
        result += math.sqrt(max(eigenvalue, 0.0))
    return result
