"""PyRadiomics' first-order and texture classes: from gray levels and settings to named values."""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipelines.features.kernels import connectivity, eigenvalues, formulas, matrices
from pipelines.features.levels import Directions, GrayLevels, MaskLayout

# Maps a PyRadiomics feature name to its value, which is NaN or absent if undefined.
Values = dict[str, float]
# One matrix for each direction.
Matrices = NDArray[np.float64]

# Co-occurrence matrices are built in batches of at most this many cells, or one at a time.
MAX_BATCH_CELLS = 2**20
NORM_ORDERS = {"manhattan": 1, "euclidean": 2, "infinity": np.inf}


def _list_size_names(
    small: str, large: str, unit: str, size: str, level_unit: str
) -> tuple[str, ...]:
    """Return one feature class's name for each field of `SIZE_RECORD`."""
    names = {
        "Small": f"{small}Emphasis",
        "Large": f"{large}Emphasis",
        "Low": f"LowGrayLevel{level_unit}Emphasis",
        "High": f"HighGrayLevel{level_unit}Emphasis",
        "SmallLow": f"{small}LowGrayLevelEmphasis",
        "SmallHigh": f"{small}HighGrayLevelEmphasis",
        "LargeLow": f"{large}LowGrayLevelEmphasis",
        "LargeHigh": f"{large}HighGrayLevelEmphasis",
        "LevelNonUniformity": "GrayLevelNonUniformity",
        "LevelNonUniformityNormalized": "GrayLevelNonUniformityNormalized",
        "SizeNonUniformity": f"{size}NonUniformity",
        "SizeNonUniformityNormalized": f"{size}NonUniformityNormalized",
        "LevelVariance": "GrayLevelVariance",
        "SizeVariance": f"{unit}Variance",
        "Entropy": f"{unit}Entropy",
        "Percentage": f"{unit}Percentage",
    }
    return tuple(names[field] for field in formulas.SIZE_RECORD.names or ())


RUN_NAMES = _list_size_names("ShortRun", "LongRun", "Run", "RunLength", "Run")
ZONE_NAMES = _list_size_names("SmallArea", "LargeArea", "Zone", "SizeZone", "Zone")
DEPENDENCE_NAMES = _list_size_names(
    "SmallDependence", "LargeDependence", "Dependence", "Dependence", ""
)


@dataclass(frozen=True, eq=False)
class TextureSettings:
    """PyRadiomics' texture settings, resolved for one mask."""

    # The directions at the setting `distances`, and those of them that have a pair of voxels.
    directions: Directions
    pair_directions: Directions
    # The directions at distance 1, and those of them that can hold a run.
    unit_directions: Directions
    run_directions: Directions
    spacing: NDArray[np.float64]
    weighting_norm: str | None
    is_symmetric: bool
    dependence_tolerance: int

    @classmethod
    def from_settings(
        cls, settings: dict[str, Any], layout: MaskLayout, spacing: NDArray[np.float64]
    ) -> Self:
        fixed_axis = settings["force2Ddimension"] if settings["force2D"] else None
        unit_directions = layout.list_directions((1,), fixed_axis)
        directions = layout.list_directions(settings["distances"], fixed_axis)
        return cls(
            directions,
            layout.select_pair_directions(directions),
            unit_directions,
            layout.select_run_directions(unit_directions),
            spacing,
            settings.get("weightingNorm"),
            settings.get("symmetricalGLCM", True),
            settings.get("gldm_a", 0),
        )

    def compute_lengths(self, directions: Directions) -> NDArray[np.float64] | None:
        """Return the lengths of `directions` in `weighting_norm`, or None if it is no norm."""
        if self.weighting_norm not in NORM_ORDERS:
            return None
        return np.linalg.norm(directions * self.spacing, NORM_ORDERS[self.weighting_norm], axis=1)


def _evaluate_records(
    kernel: Callable[..., None],
    dtype: np.dtype[np.void],
    count: int,
    *arguments: Any,
    names: tuple[str, ...] = (),
) -> Values:
    """Run a formula `kernel` on `count` matrices, and return the mean of each field of `dtype`.

    `names` replaces the names of the fields.
    """
    if not count:
        return {}
    names = names or dtype.names or ()
    table = np.zeros((count, len(names)))
    kernel(*arguments, np.ndarray(count, dtype, table))
    means = table[0] if count == 1 else table.sum(axis=0) / count
    return dict(zip(names, means.tolist(), strict=True))


def _merge_matrices(stack: Matrices, weights: NDArray[np.float64] | None) -> Matrices:
    return (stack if weights is None else stack * weights[:, None, None]).sum(axis=0, keepdims=True)


def compute_first_order(
    values: NDArray[Any],
    histogram: NDArray[np.float64] | None = None,
    shift: float = 0,
    voxel_volume: float = 1,
) -> Values:
    """Entropy and Uniformity are meaningful only with the `histogram` of gray levels."""
    # NumPy's vectorized sort needs at least 32 bits for each value.
    ascending = np.sort(values.astype(np.result_type(values, np.float32), copy=False))
    return _evaluate_records(
        formulas.evaluate_first_order,
        formulas.FIRST_ORDER_RECORD,
        1,
        ascending.astype(float, copy=False),
        np.zeros(0) if histogram is None else histogram,
        shift,
        voxel_volume,
    )


def count_cooccurrences(
    levels: GrayLevels, directions: Directions, is_symmetric: bool = True
) -> Matrices:
    layout, level_count = levels.layout, len(levels.present)
    stack = np.empty((len(directions), level_count, level_count))
    matrices.count_cooccurrences(
        levels.flat,
        layout.indices,
        directions @ layout.strides,
        levels.present,
        is_symmetric,
        stack,
    )
    return stack


def evaluate_cooccurrences(stack: Matrices, levels: GrayLevels, needs_mcc: bool = False) -> Values:
    """Average the features over `stack`, which must have no empty matrix."""
    row_sums, column_sums = np.zeros(stack.shape[:2]), np.zeros(stack.shape[:2])
    values = _evaluate_records(
        formulas.evaluate_cooccurrences,
        formulas.COOCCURRENCE_RECORD,
        len(stack),
        stack,
        levels.present,
        row_sums,
        column_sums,
    )
    if needs_mcc:
        total = eigenvalues.sum_maximal_correlations(stack, row_sums, column_sums)
        values["MCC"] = total / len(stack)
    return values


def _iter_cooccurrence_batches(levels: GrayLevels, settings: TextureSettings) -> Iterator[Matrices]:
    batch_size = max(MAX_BATCH_CELLS // len(levels.present) ** 2, 1)
    merged = np.zeros((1, 1, 1))
    for start in range(0, len(settings.pair_directions), batch_size):
        directions = settings.pair_directions[start : start + batch_size]
        stack = count_cooccurrences(levels, directions, settings.is_symmetric)
        if settings.weighting_norm is None:
            yield stack
        else:
            lengths = settings.compute_lengths(directions)
            weights = None if lengths is None else np.exp(-(lengths**2))
            merged = merged + _merge_matrices(stack, weights)
    if settings.weighting_norm is not None and merged.any():
        # Weights can be so small that their squares underflow.
        yield merged / merged.sum()


def compute_glcm(levels: GrayLevels, settings: TextureSettings, names: Collection[str]) -> Values:
    means: Values = {}
    matrix_count = 0
    for stack in _iter_cooccurrence_batches(levels, settings):
        values = evaluate_cooccurrences(stack, levels, "MCC" in names)
        matrix_count += len(stack)
        weight = len(stack) / matrix_count
        means = values | {
            name: mean + weight * (values[name] - mean) for name, mean in means.items()
        }
    return means


def _evaluate_sizes(
    stack: Matrices, levels: GrayLevels, names: tuple[str, ...], sizes: Any = None
) -> Values:
    """`sizes` has the size of each column, by default counted from 1."""
    sizes = np.arange(1, stack.shape[2] + 1) if sizes is None else sizes
    arguments = len(stack), stack, levels.present, sizes
    return _evaluate_records(formulas.evaluate_sizes, formulas.SIZE_RECORD, *arguments, names=names)


def count_runs(levels: GrayLevels, directions: Directions) -> Matrices:
    layout = levels.layout
    stack = np.zeros((len(directions), len(levels.present), max(layout.mask.shape)))
    offsets = directions @ layout.strides
    max_length = connectivity.count_runs(
        levels.flat, layout.windows, offsets, levels.rows, levels.histogram, stack
    )
    return stack[:, :, :max_length].copy()


def evaluate_runs(stack: Matrices, levels: GrayLevels) -> Values:
    return _evaluate_sizes(stack, levels, RUN_NAMES)


def compute_glrlm(levels: GrayLevels, settings: TextureSettings, names: Collection[str]) -> Values:
    stack = count_runs(levels, settings.run_directions)
    if settings.weighting_norm is not None and len(stack):
        stack = _merge_matrices(stack, settings.compute_lengths(settings.run_directions))
    return evaluate_runs(stack, levels)


@functools.cache
def _order_by_adjacency(direction_bytes: bytes) -> tuple[Directions, NDArray[np.int64]]:
    """Return the directions, those that touch most others first, and `label_zones`' adjacency."""
    directions = np.frombuffer(direction_bytes, dtype=np.int64).reshape(-1, 3)
    is_adjacent = np.abs(directions[:, None] - directions).max(axis=2) <= 1
    order = np.argsort(-is_adjacent.sum(axis=1), kind="stable")
    return directions[order], np.tril(is_adjacent[order][:, order], -1) @ (
        1 << np.arange(len(order))
    )


def compute_glszm(levels: GrayLevels, settings: TextureSettings, names: Collection[str]) -> Values:
    if not len(settings.unit_directions):
        return {}
    layout = levels.layout
    directions, adjacency = _order_by_adjacency(settings.unit_directions.tobytes())
    labels = connectivity.label_zones(
        levels.flat, layout.indices, layout.windows, directions @ layout.strides, adjacency
    )
    matrix, sizes = connectivity.count_zones(levels.flat, layout.indices, levels.rows, labels)
    return _evaluate_sizes(matrix[None], levels, ZONE_NAMES, sizes)


def compute_gldm(levels: GrayLevels, settings: TextureSettings, names: Collection[str]) -> Values:
    if not len(settings.directions):
        return {}
    offsets = settings.directions @ levels.layout.strides
    matrix = np.zeros((levels.present[-1] + 1, 2 * len(offsets) + 1))
    tolerance = min(settings.dependence_tolerance, len(matrix))
    matrices.count_dependences(levels.flat, levels.layout.indices, offsets, tolerance, matrix)
    return _evaluate_sizes(matrix[levels.present][None], levels, DEPENDENCE_NAMES)


def compute_ngtdm(levels: GrayLevels, settings: TextureSettings, names: Collection[str]) -> Values:
    if not len(settings.directions):
        return {}
    offsets, sums = settings.directions @ levels.layout.strides, np.zeros(levels.present[-1] + 1)
    matrices.sum_tone_differences(levels.flat, levels.layout.indices, offsets, sums)
    return _evaluate_records(
        formulas.evaluate_tone_differences,
        formulas.TONE_RECORD,
        1,
        levels.histogram,
        sums[levels.present],
        levels.present,
    )


# Each function returns at least the defined features among `names`.
TEXTURE_CLASSES = {
    "glcm": compute_glcm,
    "glrlm": compute_glrlm,
    "glszm": compute_glszm,
    "gldm": compute_gldm,
    "ngtdm": compute_ngtdm,
}
