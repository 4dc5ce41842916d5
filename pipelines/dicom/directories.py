"""Directory traversal. Imports no DICOM library, so that a batch coordinator starts quickly."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def walk_directory(
    root: Path,
    visited: set[str],
    on_error: Callable[[OSError], None] | None = None,
    is_excluded: Callable[[str], object] = lambda name: False,
) -> Iterator[tuple[Path, list[str]]]:
    """Yield each directory under `root` with its file names, in sorted order.

    Follows links. Skips the real paths in `visited`, which it updates, and the subdirectories
    whose name `is_excluded`.
    """
    for directory, subdirectories, names in os.walk(root, onerror=on_error, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_excluded(name))
        yield Path(directory), sorted(names)
