"""Enumerates the files of directories, DICOMDIR media and zip files in batches."""

import lzma
import re
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple, get_args

from models.errors import PrognodeError
from models.files import TEMPORARY_NAME_PATTERN
from node.config.network import ResultKind
from pipelines.dicom.directories import walk_directory

MAX_FILES_PER_BATCH = 2000
READ_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError)
# The file names of replay's result objects, which contain random UIDs.
RESULT_FILE_PATTERN = re.compile(
    rf"({'|'.join(get_args(ResultKind))})-2\.25\.\d{{28,}}\.(dcm|partial)|{TEMPORARY_NAME_PATTERN}"
)
_WORK_DIRECTORY_PATTERN = re.compile(r"(\..*)?\.work")
_COMPRESSED_FILE_PATTERN = re.compile(
    r"\.(zip|tar|tgz|7z|rar|iso|(tar|dcm|ima)\.(gz|bz2|xz|zst))$", re.IGNORECASE
)


class FileBatch(NamedTuple):
    """Files of one directory, on disk or in a zip file."""

    kind: str
    location: str
    # The size, and the modification time or CRC, by file name.
    files: dict[str, tuple[int, int]]


def iter_file_batches(
    roots: Iterable[Path], results_directory: Path | None, problems: list[str]
) -> Iterator[FileBatch]:
    """Yield the files under `roots`, and append read errors to `problems`.

    Skips work directories, and the objects that replay wrote to `results_directory`.
    """
    visited_directories: set[str] = set()

    def record_walk_error(error: OSError) -> None:
        problems.append(f"{error.filename} cannot be read: {describe_read_error(error)}.")

    for input_path in roots:
        # A DICOMDIR index can be wrong, so scan its directory instead.
        is_dicomdir = input_path.name.upper() == "DICOMDIR" and input_path.is_file()
        root = (input_path.parent if is_dicomdir else input_path).absolute()
        if not root.is_dir():
            yield from _iter_directory_batches(root.parent, iter([root.name]), problems)
            continue
        for directory, names in walk_directory(
            root, visited_directories, record_walk_error, _WORK_DIRECTORY_PATTERN.fullmatch
        ):
            if directory.resolve().parent == results_directory:
                names[:] = [name for name in names if not RESULT_FILE_PATTERN.fullmatch(name)]
            yield from _iter_directory_batches(directory, iter(names), problems)


def _iter_directory_batches(
    directory: Path, names: Iterator[str], problems: list[str]
) -> Iterator[FileBatch]:
    for chunk in batched(names, MAX_FILES_PER_BATCH, strict=False):
        file_stats = {}
        for name in filter(_is_candidate_file, chunk):
            path = directory / name
            try:
                if name.lower().endswith(".zip"):
                    yield from _iter_zip_batches(path, problems)
                elif _COMPRESSED_FILE_PATTERN.search(name):
                    problems.append(f"{path} is not opened, as only zip files are. Unpack it.")
                elif stat.S_ISREG((stat_result := path.stat()).st_mode):
                    file_stats[name] = stat_result.st_size, stat_result.st_mtime_ns
            except READ_ERRORS as error:
                problems.append(f"{path} cannot be read: {describe_read_error(error)}.")
        if file_stats:
            yield FileBatch("folder", str(directory), file_stats)


def _iter_zip_batches(path: Path, problems: list[str]) -> Iterator[FileBatch]:
    with zipfile.ZipFile(path) as zip_file:
        members = [member for member in zip_file.infolist() if _is_candidate_file(member.filename)]
    if any(_COMPRESSED_FILE_PATTERN.search(member.filename) for member in members):
        problems.append(f"{path} contains nested archives, which are not read. Extract it.")
    if len({member.filename for member in members}) < len(members):
        problems.append(f"{path} contains duplicate file names, so it is skipped.")
        return

    def get_parent_directory(member: zipfile.ZipInfo) -> str:
        return member.filename.rpartition("/")[0]

    for _, siblings in groupby(sorted(members, key=get_parent_directory), get_parent_directory):
        for chunk in batched(siblings, MAX_FILES_PER_BATCH, strict=False):
            yield FileBatch(
                "zip",
                str(path),
                {sibling.filename: (sibling.file_size, sibling.CRC) for sibling in chunk},
            )


def _is_candidate_file(path: str) -> bool:
    """Return False for a directory, a DICOMDIR or a macOS AppleDouble file."""
    name = path.rpartition("/")[2]
    return bool(name) and not name.upper().startswith(("._", "DICOMDIR"))


def open_zip(path: Path) -> zipfile.ZipFile:
    return _open_cached_zip(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=4)
def _open_cached_zip(path: Path, mtime_ns: int) -> zipfile.ZipFile:
    """Open and cache a zip file, since reading a large central directory is slow."""
    return zipfile.ZipFile(path)


def describe_read_error(error: Exception) -> str:
    """Describe `error` without zipfile's message, whose file names may identify patients."""
    if isinstance(error, RuntimeError):
        return "it is encrypted, or uses an unsupported compression method"
    if isinstance(error, PrognodeError):
        return str(error)
    return getattr(error, "strerror", None) or "it is damaged"
