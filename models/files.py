"""Atomic replacement of a file or directory. It is in the lowest layer so that all can use it."""

import secrets
import shutil
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

# Matches the name of a temporary path, which a killed process leaves behind.
TEMPORARY_NAME_PATTERN = r"\.[0-9a-f]{16}\.partial"


@contextmanager
def write_atomically(path: Path) -> Generator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    The block creates a file or a directory there. No reader of `path` sees partial content.
    """
    temporary_path = _generate_temporary_path(path)
    try:
        yield temporary_path
        if temporary_path.is_dir() and path.is_dir():
            remove_atomically(path)
        temporary_path.replace(path)
    finally:
        _delete_path(temporary_path)


def remove_atomically(path: Path) -> None:
    """Rename `path` before deleting it, so that no reader sees a partial directory."""
    _delete_path(path.rename(_generate_temporary_path(path)))


def _generate_temporary_path(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.partial")


def _delete_path(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
