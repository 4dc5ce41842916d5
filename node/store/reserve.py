"""Disk space held in a file and released when the disk is full.

Opening the database, pruning and erasing all write before they free any space.
"""

import os
from contextlib import suppress
from pathlib import Path

from node.files import get_free_space_mb

RESERVE_NAME = "reserve"
RESERVE_MB = 16


def allocate_reserve(data_dir: Path) -> None:
    """Allocate the reserve, unless it exists or would take much of the free space."""
    path = data_dir / RESERVE_NAME
    if not path.exists() and get_free_space_mb(data_dir) > 2 * RESERVE_MB:
        path.touch(mode=0o600)
        with suppress(OSError), path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, RESERVE_MB * 2**20)


def release_reserve_if_full(data_dir: Path) -> None:
    if get_free_space_mb(data_dir) < RESERVE_MB / 4:
        (data_dir / RESERVE_NAME).unlink(missing_ok=True)
