"""Assembly of one table from a file, its other sheets, `--join` tables and `--map` columns."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from models.dataset.inputs import find_clinical_keys
from models.dataset.joins import join_tables
from models.dataset.labels import require_column
from models.dataset.mapping import ColumnMapping, apply_mappings
from models.errors import ModelError
from models.tables import RawTable, TableError, is_identifier, normalize_column_name, read_raw_table


@dataclass(frozen=True)
class TableSource:
    # A file, or WORKBOOK:SHEET.
    path: Path
    id_column: str | None = None
    # Each is a file, WORKBOOK:SHEET, or the name of another sheet of `path`.
    joins: tuple[str, ...] = ()
    # Each is THEIRS=OURS or THEIRS:UNIT=OURS.
    mappings: tuple[str, ...] = ()
    # True if `joins` and `mappings` were given for another table, and apply only where needed.
    is_secondary: bool = False
    # True if a mapping may name a column of another table.
    shares_mappings: bool = False

    @property
    def files(self) -> list[Path]:
        paths = (_split_sheet(location)[0] for location in (str(self.path), *self.joins))
        return list(dict.fromkeys(path for path in paths if path.is_file()))

    def read_table(
        self, required_names: Collection[str], is_unused: Callable[[str], bool] = lambda key: False
    ) -> RawTable:
        """Return the joined table. Other sheets are joined if they have `required_names`."""
        mappings = [ColumnMapping.parse(text) for text in self.mappings]
        source_names = [name for mapping in mappings for name in mapping.column_names]
        required_keys = {
            normalize_column_name(name) for name in (*required_names, *(m.target for m in mappings))
        }
        id_names = [self.id_column or "patient_id"]
        used_sheets: dict[Path, set[str]] = defaultdict(set)
        unapplied_mappings = dict.fromkeys(mappings)

        def read_part(path: Path, sheet: str | None, names: Collection[str]) -> RawTable:
            excluded_sheets = () if sheet else used_sheets[path.resolve()]
            expected = (*names, *source_names, *id_names)
            part = read_raw_table(path, expected, sheet, is_unused, excluded_sheets)
            if part.sheet:
                used_sheets[path.resolve()].add(part.sheet)
            for mapping in mappings:
                if mapping.find_source(part):
                    unapplied_mappings.pop(mapping, None)
            return apply_mappings(part, mappings)

        def join_listed_tables(table: RawTable) -> RawTable:
            for location in self.joins:
                path, sheet = _split_sheet(location)
                missing_keys = required_keys - _get_supplied_keys(table)
                if not path.exists() and table.sheet and not Path(location).suffix:
                    path, sheet = main_path, location
                if self.is_secondary and (path == main_path or not path.exists()):
                    continue
                other = read_part(path, sheet, missing_keys)
                if not self.is_secondary or missing_keys & _get_supplied_keys(other):
                    table = join_tables(table, other, self.id_column, required_keys)
            return table

        def join_required_sheets(table: RawTable) -> RawTable:
            while table.sheet and (missing_keys := required_keys - _get_supplied_keys(table)):
                try:
                    other = read_part(main_path, None, missing_keys)
                except TableError:
                    break
                # A data dictionary has the column names, but not in a header with the identifier.
                if set(id_names) & set(other.keys) and missing_keys & _get_supplied_keys(other):
                    table = join_tables(table, other, self.id_column, required_keys)
            return table

        main_path, main_sheet = _split_sheet(str(self.path))
        table = read_part(main_path, main_sheet, required_keys)
        id_names += filter(is_identifier, table.keys)
        if self.is_secondary:
            table = join_listed_tables(join_required_sheets(table))
        else:
            table = join_required_sheets(join_listed_tables(table))
        for mapping in () if self.shares_mappings else mappings:
            if mapping in unapplied_mappings:
                require_column(table, mapping.column_names[0])
            if mapping in unapplied_mappings or not table.find_key(mapping.target):
                raise ModelError(f"--map {mapping.source}: no joined table has this column.")
        return table


def _get_supplied_keys(table: RawTable) -> set[str]:
    """Return the keys of `table`, and the variables that it has by an alias or by derivation."""
    keys = {*table.keys, *find_clinical_keys(table)}
    if {"er", "pr"} <= keys:
        keys.add("hr")
    if keys & {"her2_ihc", "her2_ish"}:
        keys.add("her2")
    return keys


def _split_sheet(location: str) -> tuple[Path, str | None]:
    file_name, _, sheet = location.rpartition(":")
    if not Path(location).exists() and Path(file_name).is_file():
        return Path(file_name), sheet
    return Path(location), None
