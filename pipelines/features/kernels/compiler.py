"""The kernel decorator, and the array annotations from which it derives signatures."""

from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import numba
import numpy as np
from numpy.typing import NDArray

BoolVector = Annotated[NDArray[np.bool_], numba.boolean[::1]]
Float64Vector = Annotated[NDArray[np.float64], numba.float64[::1]]
Float64Matrix = Annotated[NDArray[np.float64], numba.float64[:, ::1]]
Float64Stack = Annotated[NDArray[np.float64], numba.float64[:, :, ::1]]
Float32Vector = Annotated[NDArray[np.float32], numba.float32[::1]]
FloatVector = Annotated[NDArray[np.floating[Any]], numba.float32[::1], numba.float64[::1]]
Int64Vector = Annotated[NDArray[np.int64], numba.int64[::1]]
# Indexing with unsigned integers skips Numba's test for negative indices.
UInt16Vector = Annotated[NDArray[np.uint16], numba.uint16[::1]]
UInt32Vector = Annotated[NDArray[np.uint32], numba.uint32[::1]]

_SCALAR_TYPES = {bool: numba.boolean, int: numba.int64, float: numba.float64}


def compile_kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` for its annotations, with one signature for each annotated variant."""
    hints = get_type_hints(function, include_extras=True)
    del hints["return"]
    variants = [
        getattr(hint, "__metadata__", None) or (_SCALAR_TYPES[hint],) for hint in hints.values()
    ]
    signatures = [
        tuple(types[index % len(types)] for types in variants)
        for index in range(max(map(len, variants)))
    ]
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    njit: Any = numba.njit
    try:
        return njit(signatures, cache=True, **options)(function)
    except RuntimeError, OSError:
        # No cache directory is writable, or its disk is full.
        return njit(signatures, **options)(function)


def compile_reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel whose sums may be reordered, so that they are vectorized."""
    return compile_kernel(function, fastmath={"reassoc", "contract"})


def create_record_dtype(field_names: str) -> np.dtype[np.void]:
    """Return a record of one float64 for each whitespace-separated name in `field_names`."""
    return np.dtype([(name, np.float64) for name in field_names.split()])


def get_record_array_type(dtype: np.dtype[np.void]) -> Any:
    return numba.from_dtype(dtype)[::1]
