"""Parsing of model inputs from a table, with the same parsers as `clinical import`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from models.bundle.card import ModelInput, get_base_quantity_name
from models.bundle.scoring import normalize_category
from models.clinical import receptors
from models.clinical.receptors import FISH_REQUIRED_MESSAGE, RECEPTORS
from models.clinical.values import EQUIVOCAL, create_cell_parser
from models.clinical.variables import VARIABLES, parse_variable_header
from models.errors import ModelError, PrognodeError
from models.formatting import format_truncated_list
from models.tables import RawTable, TableError
from models.tables.number_parser import NumberFormatError, parse_number

CATEGORICAL_VARIABLES = ("sex", "histology")


class ParsedColumn(NamedTuple):
    # Floats (NaN if missing) or category levels ("" if missing).
    values: np.ndarray
    # The parse error of each invalid row, by row index.
    errors: dict[int, TableError]


def find_clinical_keys(table: RawTable) -> dict[str, list[str]]:
    """Map each clinical variable to its column keys. An exact name match excludes aliases."""
    keys_by_variable: dict[str, list[str]] = {}
    for key, header in zip(table.keys, table.header, strict=True):
        if name := parse_variable_header(header)[0]:
            keys_by_variable.setdefault(name, []).append(key)
    return {name: [name] if name in keys else keys for name, keys in keys_by_variable.items()}


class InputReader:
    def __init__(self, table: RawTable) -> None:
        self.table = table
        self.clinical_keys = find_clinical_keys(table)

    def read_inputs(self, inputs: Sequence[ModelInput]) -> dict[str, ParsedColumn]:
        """Read all `inputs`. A column may be absent only if its input has `may_impute` set."""
        columns = {model_input.name: self.read_input(model_input) for model_input in inputs}
        missing_names = [
            i.column or i.name for i in inputs if columns[i.name] is None and not i.may_impute
        ]
        if missing_names:
            raise ModelError(
                f"{self.table.path} lacks columns that the model needs: "
                f"{format_truncated_list(missing_names, 8)}. "
                "--map THEIRS=OURS renames a column, and --join adds another table."
            )
        return {
            model_input.name: columns[model_input.name] or self._create_missing_column(model_input)
            for model_input in inputs
        }

    def read_input(self, model_input: ModelInput) -> ParsedColumn | None:
        if model_input.name in VARIABLES:
            return self.read_variable(model_input.name)
        key = self.table.find_key(model_input.column or model_input.name)
        if key is None:
            return (
                self.read_subtype()
                if model_input.name == "subtype"
                else self._derive_change(model_input.name)
            )
        if model_input.kind == "category":
            levels = [normalize_category(text) for text in self.table.get_strings(key)]
            return ParsedColumn(np.array(levels, dtype=object), {})
        return self.read_numbers(key, model_input.unit)

    def read_variable(self, name: str) -> ParsedColumn | None:
        """Read variable `name`, filling missing values from the variables it is derived from."""
        if name == "hr":
            return self._merge_columns(
                {"hr": self._read_variable_column("hr"), "er": self._derive_hormone_status()}
            )
        if name != "her2":
            return self._read_variable_column(name)
        ish = self._read_variable_column("her2_ish")
        her2 = self._merge_columns(
            {
                "her2": self._read_variable_column("her2"),
                "her2_ihc": self._derive_her2_from_ihc(),
                "her2_ish": ish,
            }
        )
        # An unparsable FISH result may contradict the other results, so it remains an error.
        return ParsedColumn(her2.values, her2.errors | ish.errors) if her2 and ish else her2

    def read_subtype(self) -> ParsedColumn | None:
        hr, her2 = self.read_variable("hr"), self.read_variable("her2")
        if hr is None or her2 is None:
            return None
        subtypes = map(receptors.derive_subtype, hr.values, her2.values, strict=True)
        return ParsedColumn(
            np.array([normalize_category(subtype or "") for subtype in subtypes], dtype=object), {}
        )

    def _get_variable_key(self, name: str) -> str | None:
        keys = self.clinical_keys.get(name, [])
        if len(keys) > 1:
            names = " and ".join(map(self.table.get_header, keys))
            raise ModelError(f"{names} could each be {name}. Call the right one {name}.")
        return keys[0] if keys else None

    def _read_variable_column(self, name: str) -> ParsedColumn | None:
        if (key := self._get_variable_key(name)) is None:
            return None
        strings, unit = (
            self.table.get_strings(key),
            parse_variable_header(self.table.get_header(key))[1],
        )
        cell_parser = create_cell_parser(
            name, strings, unit, self.table.get_origin(key).decimal_comma
        )
        is_assay = name in RECEPTORS and (self.read_numbers(key).values > 100).any()

        def parse_cell(text: str) -> float | str | None:
            if is_assay:
                raise ModelError(
                    "with values above 100, this column is no percentage; "
                    f"write positive or negative, or give --map COLUMN:fmol={name}"
                )
            if (value := cell_parser(text)) == EQUIVOCAL:
                raise ModelError(FISH_REQUIRED_MESSAGE)
            return value

        return self._parse_cells(key, parse_cell, name in CATEGORICAL_VARIABLES)

    def _merge_columns(self, sources: dict[str, ParsedColumn | None]) -> ParsedColumn | None:
        """Take each row's value from any of `sources`. Conflicting values are an error."""
        available_columns = {name: column for name, column in sources.items() if column}
        if not available_columns:
            return None
        name, primary_column = next(iter(available_columns.items()))
        values = np.array([column.values for column in available_columns.values()])
        min_values, max_values = np.fmin.reduce(values), np.fmax.reduce(values)
        errors = {
            row: error for row, error in primary_column.errors.items() if np.isnan(min_values[row])
        }
        for row in np.flatnonzero(min_values < max_values).tolist():
            cause = "this contradicts another result in its row"
            errors[row] = self.table.build_cell_error(self.clinical_keys[name][0], row, cause)
        return ParsedColumn(np.where(min_values < max_values, np.nan, min_values), errors)

    def _derive_hormone_status(self) -> ParsedColumn | None:
        er, pr = self._read_variable_column("er"), self._read_variable_column("pr")
        if er is None or pr is None:
            return None
        values = np.array(
            list(map(receptors.derive_hormone_status, er.values, pr.values, strict=True)),
            dtype=float,
        )
        errors = er.errors | pr.errors
        return ParsedColumn(values, {row: e for row, e in errors.items() if np.isnan(values[row])})

    def _derive_her2_from_ihc(self) -> ParsedColumn | None:
        """Derive the HER2 status from the IHC score."""
        if (scores := self._read_variable_column("her2_ihc")) is None:
            return None
        key, errors = self.clinical_keys["her2_ihc"][0], dict(scores.errors)
        for row in np.flatnonzero(scores.values == 2).tolist():
            errors[row] = self.table.build_cell_error(key, row, FISH_REQUIRED_MESSAGE)
        return ParsedColumn(
            np.select([scores.values == 3, scores.values < 2], [1, 0], np.nan), errors
        )

    def _derive_change(self, name: str) -> ParsedColumn | None:
        """Derive the change input `name` from the current and baseline columns."""
        quantity = get_base_quantity_name(name)
        current_key, baseline_key = (
            self.table.find_key(quantity),
            self.table.find_key(f"baseline_{quantity}"),
        )
        if (
            not name.endswith(("_change", "_change_pct"))
            or current_key is None
            or baseline_key is None
        ):
            return None
        current, baseline = self.read_numbers(current_key), self.read_numbers(baseline_key)
        change = current.values - baseline.values
        if name.endswith("_pct"):
            change = 100 * change / np.where(baseline.values == 0, np.nan, baseline.values)
        return ParsedColumn(change, current.errors | baseline.errors)

    def read_numbers(self, key: str, unit: str = "") -> ParsedColumn:
        try:
            return ParsedColumn(self.table.get_floats(key), {})
        except TableError:
            decimal_comma = self.table.get_origin(key).decimal_comma or None
            return self._parse_cells(
                key,
                lambda text: (
                    None if text == "-" else parse_number(text.removesuffix(unit), decimal_comma)
                ),
            )

    def _parse_cells(
        self, key: str, parse_cell: Callable[[str], float | str | None], is_category: bool = False
    ) -> ParsedColumn:
        """Apply `parse_cell` once to each distinct cell of column `key`."""
        strings = self.table.get_strings(key)
        value_by_text: dict[str, float | str] = dict.fromkeys(
            strings, "" if is_category else np.nan
        )
        error_by_text = {}
        for text in filter(None, value_by_text):
            try:
                if (value := parse_cell(text)) is not None:
                    value_by_text[text] = value
            except (PrognodeError, NumberFormatError) as error:
                error_by_text[text] = str(error)
        values = np.array(
            [value_by_text[text] for text in strings], dtype=object if is_category else float
        )
        errors = {
            row: self.table.build_cell_error(key, row, error_by_text[text])
            for row, text in enumerate(strings)
            if text in error_by_text
        }
        return ParsedColumn(values, errors)

    def _create_missing_column(self, model_input: ModelInput) -> ParsedColumn:
        row_count = len(self.table.line_numbers)
        missing_values = (
            np.full(row_count, "", dtype=object)
            if model_input.kind == "category"
            else np.full(row_count, np.nan)
        )
        return ParsedColumn(missing_values, {})


def require_valid_values(columns: dict[str, ParsedColumn]) -> dict[str, np.ndarray]:
    """Return the values of `columns`, or raise the first parse error."""
    for column in columns.values():
        for error in column.errors.values():
            raise error
    return {name: column.values for name, column in columns.items()}
