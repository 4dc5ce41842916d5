"""Numba kernels. They release the GIL, and are compiled or loaded from the cache on import.

Numba invalidates a cached kernel only when its own file changes, so a kernel must use no function
or constant of another module.
"""
