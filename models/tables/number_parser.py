"""Parsing of numbers with decimal commas, thousands separators or a percent sign."""

import math
import re
from collections.abc import Collection, Iterable

import numpy as np

_SYMBOL_TRANSLATION = str.maketrans(
    {"−": "-", "–": "-", "—": "-", "\xa0": " ", "\u202f": " ", "’": "'"}
)
_UNGROUPED_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
_GROUPED_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,' ])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
# 1,234 and 1.234 are ambiguous: their values differ by a factor of 1000 between locales.
_AMBIGUOUS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA_PATTERN = re.compile(
    r"[+-]?[\d.]*\d,(\d{1,2}|\d{4,})([eE][+-]?\d+)? ?%?|[+-]?0,\d{3}"
)
MAX_NUMBER_LENGTH = 64


class NumberFormatError(ValueError):
    """A cell is non-numeric or ambiguous."""

    row = 0


def parse_number(text: str, decimal_comma: bool | None = None) -> float:
    """Parse `text`. `decimal_comma` resolves 1,234 and 1.234; if None, only 1,234 is ambiguous."""
    text = text.translate(_SYMBOL_TRANSLATION).removesuffix("%").strip()
    if len(text) > MAX_NUMBER_LENGTH:
        raise NumberFormatError("this is not a number")
    if _AMBIGUOUS_PATTERN.fullmatch(text):
        if "," in text and decimal_comma is False:
            text = text.replace(",", "")
        elif bool(decimal_comma) == ("." in text):
            integer_part, fractional_part = re.split(r"[.,]", text)
            raise NumberFormatError(
                f"this could be {integer_part}{fractional_part} or a little over {integer_part}; "
                "save numbers without thousands separators and with decimal points"
            )
    elif grouped_match := _GROUPED_PATTERN.fullmatch(text):
        text = text.replace(grouped_match[1], "")
    if not _UNGROUPED_PATTERN.fullmatch(text) or not math.isfinite(
        number := float(text.replace(",", "."))
    ):
        raise NumberFormatError("this is not a number; correct it or leave the cell empty")
    return number


def uses_decimal_commas(cells: Iterable[str]) -> bool:
    """Return whether any of `cells` is valid only with a decimal comma."""
    return any(
        "," in cell and len(cell) <= MAX_NUMBER_LENGTH and _DECIMAL_COMMA_PATTERN.fullmatch(cell)
        for cell in cells
    )


def parse_number_column(
    cells: np.ndarray, missing_tokens: Collection[str], file_uses_decimal_comma: bool
) -> np.ndarray:
    """Parse `cells`, inferring the decimal separator from the column, or else from the file."""
    if not file_uses_decimal_comma and "_" not in "".join(cells):
        try:
            numbers = np.where(cells == "", "nan", cells).astype(float)
        except ValueError:
            pass
        else:
            return np.where(np.isinf(numbers), np.nan, numbers)
    # "-" denotes a missing number, although it is a valid receptor result.
    extra_missing_tokens = ("-", "–", "—", "none", "inf", "-inf")
    values = dict.fromkeys(cells, np.nan)
    present_cells = [
        c
        for c in values
        if c.lower() not in missing_tokens and c.lower() not in extra_missing_tokens
    ]
    decimal_comma: bool | None = file_uses_decimal_comma or None
    if not uses_decimal_commas(present_cells) and any(
        "." in cell and not _AMBIGUOUS_PATTERN.fullmatch(cell) for cell in present_cells
    ):
        decimal_comma = False
    for cell in present_cells:
        try:
            values[cell] = parse_number(cell, decimal_comma)
        except NumberFormatError as error:
            error.row = int(np.argmax(cells == cell))
            raise
    return np.array([values[cell] for cell in cells], dtype=float)
