"""A control point lattice of displacements with elastic regularization."""

import itertools
from functools import reduce

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import sparse

from pipelines.imaging.volume import Grid, Volume

FloatArray = NDArray[np.floating]

NODE_SPACING_MM = 18.0
# Weight of the stretching penalty relative to the bending penalty.
STRETCHING_WEIGHT = 0.03
MAX_SOLVER_ITERATIONS = 20


class ControlPointLattice:
    """Control points spanning a grid, with displacements in mm along its axes."""

    def __init__(self, grid: Grid) -> None:
        lengths = np.multiply(grid.shape, grid.spacing)
        self.shape = tuple(int(cell_count) + 1 for cell_count in np.ceil(lengths / NODE_SPACING_MM))
        self.axes = grid.affine[:3, :3] / grid.spacing
        affine = np.eye(4)
        affine[:3, :3] = self.axes * NODE_SPACING_MM
        center = grid.to_lps(np.subtract(grid.shape, 1) / 2)
        affine[:3, 3] = center - affine[:3, :3] @ np.subtract(self.shape, 1) / 2
        self.grid = Grid(self.shape, affine)
        self.size = int(np.prod(self.shape))
        bending = sum(self._build_difference_penalty(axis, 2) for axis in range(3))
        stretching = sum(self._build_difference_penalty(axis, 1) for axis in range(3))
        self.elasticity = sparse.csr_array(bending + STRETCHING_WEIGHT * stretching)

    def _build_difference_penalty(self, axis: int, order: int) -> sparse.csr_array:
        factors = [sparse.eye_array(size) for size in self.shape]
        difference = np.diff(np.eye(self.shape[axis]), order, axis=0)
        factors[axis] = sparse.csr_array(difference.T @ difference)
        return reduce(lambda left, right: sparse.kron(left, right, format="csr"), factors)

    def build_interpolation_matrix(self, points: FloatArray) -> sparse.csr_array:
        """Build the sparse matrix that interpolates node values at LPS `points`."""
        position = self.grid.to_index(points)
        cell = np.clip(np.floor(position), 0, np.subtract(self.shape, 2)).astype(int)
        offsets = np.array(list(itertools.product((0, 1), repeat=3)))
        axis_weights = np.stack([1 - (position - cell), position - cell], axis=1)
        weights = np.prod([axis_weights[:, offsets[:, axis], axis] for axis in range(3)], axis=0)
        nodes = np.ravel_multi_index(tuple(cell.T), self.shape)[:, None] + np.ravel_multi_index(
            tuple(offsets.T), self.shape
        )
        row_pointers = np.arange(0, weights.size + 1, 8)
        return sparse.csr_array(
            (weights.ravel(), nodes.ravel(), row_pointers), shape=(len(points), self.size)
        )

    def solve_displacements(
        self, displacements: FloatArray, hessians: FloatArray, forces: FloatArray, stiffness: float
    ) -> FloatArray:
        """Solve for the displacements at which image and elastic forces balance.

        `hessians` holds the 3 × 3 Hessian of the image term for each node. Conjugate gradients are
        implemented here because SciPy's solver sums through BLAS, whose result depends on the
        thread count.
        """
        diagonal = stiffness * self.elasticity.diagonal()[:, None, None] * np.eye(3)
        preconditioner = np.linalg.inv(hessians + diagonal)
        residual = forces - stiffness * (self.elasticity @ displacements)
        direction, previous_norm = np.zeros_like(displacements), 1.0
        for _ in range(MAX_SOLVER_ITERATIONS):
            preconditioned = np.einsum("nij,nj->ni", preconditioner, residual)
            residual_norm = float((residual * preconditioned).sum())
            if residual_norm < 1e-12:
                break
            direction, previous_norm = (
                preconditioned + residual_norm / previous_norm * direction,
                residual_norm,
            )
            matrix_product = np.einsum("nij,nj->ni", hessians, direction)
            matrix_product += stiffness * (self.elasticity @ direction)
            step_size = residual_norm / float((direction * matrix_product).sum())
            displacements, residual = (
                displacements + step_size * direction,
                residual - step_size * matrix_product,
            )
        return displacements

    def compute_jacobian_determinants(self, displacements: FloatArray) -> FloatArray:
        """Return the Jacobian determinant at each cell corner; <= 0 indicates folding."""
        field = displacements.reshape(*self.shape, 3)
        determinants = []
        for corner in itertools.product((slice(None, -1), slice(1, None)), repeat=3):
            edges = [
                np.diff(field, axis=axis)[(*corner[:axis], slice(None), *corner[axis + 1 :])]
                for axis in range(3)
            ]
            determinants.append(
                np.linalg.det(np.eye(3) + np.stack(edges, axis=-1) / NODE_SPACING_MM)
            )
        return np.array(determinants)

    def create_transform(self, displacements: FloatArray) -> sitk.Transform:
        vectors = np.einsum("ij,nj->ni", self.axes, displacements).reshape(*self.shape, 3)
        field = sitk.GetImageFromArray(vectors, isVector=True)
        field.CopyInformation(Volume(vectors[..., 0], self.grid).to_sitk())
        return sitk.DisplacementFieldTransform(field)
