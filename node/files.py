"""File operations that set owner-only permissions and flush to disk."""

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from isal import isal_zlib


def generate_unique_path(directory: Path, suffix: str = "") -> Path:
    """Return a random path in `directory`, so that no file is ever overwritten."""
    return directory / f"{secrets.token_hex(10)}{suffix}"


def create_directory(directory: Path) -> Path:
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        fsync_paths([directory.parent])
    return directory


def write_new_file(directory: Path, content: memoryview) -> Path:
    """Write `content` to a new file and fsync it.

    The directory entry is durable only after `directory` is also synced.
    """
    path = generate_unique_path(create_directory(directory), ".dcm")
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        while content:
            content = content[os.write(descriptor, content) :]
        os.fsync(descriptor)
    except OSError:
        path.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
    return path


def compute_checksum(content: bytes | memoryview) -> int:
    """Return the CRC-32 of `content`: zlib's value, eight times as fast."""
    return isal_zlib.crc32(content)


def fsync_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def secure_directory(directory: Path) -> None:
    """Set owner-only permissions on `directory` and its contents, and fsync them."""
    paths = [*directory.rglob("*"), directory]
    for path in paths:
        path.chmod(0o700 if path.is_dir() else 0o600)
    fsync_paths(paths)


def get_free_space_mb(directory: Path) -> float:
    return shutil.disk_usage(directory).free / 2**20
