"""Parsing of manifests: tables that list the NIfTI, NRRD or MetaImage files of each study."""

import re
import uuid
from collections.abc import Callable
from datetime import date
from functools import partial
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

from models.clinical.dates import DateOrder, infer_date_order, parse_date
from models.errors import PrognodeError
from models.tables import RawTable, TableError, normalize_column_name, read_raw_table
from pipelines.catalog import Organ
from pipelines.findings import FrozenRecord, Scanner, Side

SEQUENCE_COLUMNS = ("t2", "adc", "pet")
# The last post-contrast time must lie in this range, which excludes minutes and milliseconds.
MIN_LAST_PHASE_SECONDS, MAX_LAST_PHASE_SECONDS = 20, 3600

_STUDY_COLUMNS = ("study_date", "dce_seconds", "mask", "organ", *Scanner.model_fields)
_HEADER_KEYWORDS = ("patient_id", "dce_0", "dce_1", *SEQUENCE_COLUMNS, "mask")
_PHASE_COLUMN_PATTERN = re.compile(r"dce_?(\d{1,3})")
_SIDES: dict[str, Side] = {"left": "left", "l": "left", "right": "right", "r": "right"}
_SIDES |= {"lt": "left", "rt": "right"}
_ORGANS: dict[str, Organ] = {"breast": "breast", "rectum": "rectum", "rectal": "rectum"}


class NotManifestError(TableError):
    """A table lacks the columns of a manifest."""


class ManifestRow(FrozenRecord):
    """One study of a manifest."""

    patient_id: str
    study_date: date | None = None
    organ: Organ = "breast"
    side: Side | None = None
    # Absolute paths by column name: dce_0, dce_1, ..., t2, adc, pet and mask, in that order.
    paths: dict[str, Path]
    # One time for each DCE file.
    dce_seconds: tuple[float, ...] | None = None
    scanner: Scanner = Scanner()

    @property
    def study_uid(self) -> str:
        name = f"manifest {self.patient_id} {self.study_date}"
        return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, name).int}"

    @property
    def phase_columns(self) -> list[str]:
        return [column for column in self.paths if _PHASE_COLUMN_PATTERN.fullmatch(column)]


def is_manifest_column(key: str) -> bool:
    """Return whether the column `key` describes the images, and so is not a clinical column."""
    return key in (*SEQUENCE_COLUMNS, *_STUDY_COLUMNS) or bool(_PHASE_COLUMN_PATTERN.fullmatch(key))


def read_manifest(path: Path) -> list[ManifestRow]:
    return parse_manifest(read_manifest_table(path))


def read_manifest_table(path: Path) -> RawTable:
    return read_raw_table(path, _HEADER_KEYWORDS)


def parse_manifest(
    table: RawTable, date_order: DateOrder | None = None, default_organ: Organ | None = None
) -> list[ManifestRow]:
    """Parse the rows of `table` that name a file, without opening the files.

    A row with no `organ` is of `default_organ`, or else rectal if it has a T2 and no DCE or PET.
    """
    parser, path = _ManifestParser(table, date_order, default_organ), table.path
    rows: dict[str, tuple[int, ManifestRow]] = {}
    for index, line_number in enumerate(parser.table.line_numbers):
        if (row := parser.parse_row(index)) is None:
            continue
        if (first_line := rows.setdefault(row.study_uid, (line_number, row))[0]) != line_number:
            raise TableError(
                f"{path}, lines {first_line} and {line_number} have the same patient_id and "
                "study_date. Give each visit its date, and each tumour of a visit its own label "
                "in one mask."
            )
    if not rows:
        raise TableError(f"{path} has no rows that name a file.")
    return [row for _, row in rows.values()]


class _ManifestParser:
    def __init__(
        self, table: RawTable, date_order: DateOrder | None, default_organ: Organ | None
    ) -> None:
        self.table, self._default_organ = table, default_organ
        phases = sorted(
            (int(match[1]), key)
            for key in table.keys
            if (match := _PHASE_COLUMN_PATTERN.fullmatch(key))
        )
        self._path_keys = {f"dce_{number}": key for number, key in phases}
        if len(self._path_keys) < len(phases):
            raise TableError(f"{table.path} has two columns for one DCE phase. Remove one.")
        self._path_keys |= {key: key for key in (*SEQUENCE_COLUMNS, "mask") if key in table.keys}
        self._id_key = table.find_key("patient_id") or table.find_key("patientid") or ""
        if not self._id_key or not self._path_keys.keys() - {"mask"}:
            raise NotManifestError(
                f"{table.path} is not a manifest: it needs the column patient_id, and image paths "
                f"under dce_0, dce_1, {', '.join(SEQUENCE_COLUMNS)}."
            )
        self._cells = {key: table.get_strings(key) for key in table.keys}
        self._date_order = date_order or infer_date_order(self._cells.get("study_date", ()))

    def parse_row(self, index: int) -> ManifestRow | None:
        def parse_cell(key: str, parse: Callable[[str], Any] = str) -> Any:
            text = self._cells[key][index] if key in self._cells else ""
            try:
                return None if text in ("", "-") else parse(text)
            except PrognodeError as error:
                raise self.table.build_cell_error(key, index, str(error)) from None

        paths = {
            column: path
            for column, key in self._path_keys.items()
            if (path := parse_cell(key, self._resolve_path))
        }
        if not paths:
            return None
        if not (patient_id := self.table.get_raw_column(self._id_key)[index]):
            raise self.table.build_cell_error(self._id_key, index, "the patient ID is empty")
        phase_numbers = [int(column[4:]) for column in paths if column.startswith("dce_")]
        seconds = parse_cell("dce_seconds", partial(_parse_phase_times, numbers=phase_numbers))
        if seconds is None and phase_numbers and max(phase_numbers) and 1 not in phase_numbers:
            raise TableError(
                f"{self.table.path}, line {self.table.line_numbers[index]} has later phases but no "
                "dce_1. Give dce_1, or give dce_seconds so that the early phase can be chosen."
            )
        is_rectal = "t2" in paths and not phase_numbers and "pet" not in paths
        return ManifestRow(
            patient_id=patient_id,
            study_date=parse_cell("study_date", partial(parse_date, order=self._date_order)),
            organ=parse_cell("organ", _parse_organ)
            or self._default_organ
            or ("rectum" if is_rectal else "breast"),
            side=parse_cell("side", _parse_side),
            paths=paths,
            dce_seconds=seconds,
            scanner=Scanner(
                manufacturer=parse_cell("manufacturer") or "",
                scanner_model=parse_cell("scanner_model") or "",
                field_strength_t=parse_cell("field_strength_t", _parse_field_strength),
            ),
        )

    def _resolve_path(self, text: str) -> Path:
        # Manifests written on Windows separate directories by backslashes.
        return self.table.path.absolute().parent / PureWindowsPath(text.strip('"')).as_posix()


def _parse_organ(text: str) -> Organ:
    if (organ := _ORGANS.get(normalize_column_name(text))) is None:
        raise TableError("expected breast or rectum")
    return organ


def _parse_side(text: str) -> Side:
    if (side := _SIDES.get(normalize_column_name(text).removesuffix("_breast"))) is None:
        raise TableError("expected left or right")
    return side


def _parse_decimal(text: str) -> float:
    if not re.fullmatch(r"[+-]?\d{1,9}([.,]\d*)?([eE][+-]?\d\d?)?", text):
        raise TableError(f"{text[:20]!r} is not a number")
    return float(text.replace(",", "."))


def _parse_field_strength(text: str) -> float:
    return _parse_decimal(text.upper().removesuffix("T").strip())


def _parse_phase_times(text: str, numbers: list[int]) -> tuple[float, ...] | None:
    """Return one time for each phase in `numbers`. The pre-contrast time may be omitted."""
    if not any(numbers):
        return None
    words = re.split(r"[,;]?\s+|;", text.strip("[]() "))
    seconds = [_parse_decimal(word) for word in words]
    post_contrast_count = len(numbers) - (0 in numbers)
    if len(seconds) == post_contrast_count < len(numbers) and seconds[0] > 0:
        seconds.insert(0, 0)
    if len(seconds) != len(numbers) or seconds[-post_contrast_count] <= 0:
        raise TableError(
            f"expected one time after contrast for each of the {post_contrast_count} "
            "post-contrast phases, separated by spaces"
        )
    if any(later <= earlier for earlier, later in pairwise(seconds)):
        raise TableError("the times must increase")
    if not MIN_LAST_PHASE_SECONDS <= seconds[-1] <= MAX_LAST_PHASE_SECONDS:
        raise TableError(
            f"expected seconds, the last from {MIN_LAST_PHASE_SECONDS} to {MAX_LAST_PHASE_SECONDS}"
        )
    return tuple(seconds)
