"""Parsing of dates in common formats. Ambiguous dates are rejected."""

import re
from collections.abc import Iterable
from datetime import date, datetime
from typing import Literal

from dateutil import parser

from models.errors import ClinicalError

DateOrder = Literal["day-first", "month-first"]

_TIME_SUFFIX_PATTERN = r"(?:[ T].*)?"
_YEAR_FIRST_PATTERN = re.compile(rf"(\d{{4}})[-/.](\d\d?)[-/.](\d\d?){_TIME_SUFFIX_PATTERN}")
_COMPACT_PATTERN = re.compile(r"(\d{4})(\d\d)(\d\d)(?:\d\d){0,3}(?:\.\d+)?(?:[+-]\d{4})?")
_YEAR_LAST_PATTERN = re.compile(rf"(\d\d?)[-/.](\d\d?)[-/.](\d{{4}}|\d\d){_TIME_SUFFIX_PATTERN}")
_INVALID_DATE_MESSAGE = "expected a date such as 2024-01-31"


def parse_date(text: str, order: DateOrder | None = None) -> date:
    try:
        if date_match := _YEAR_FIRST_PATTERN.fullmatch(text) or _COMPACT_PATTERN.fullmatch(text):
            parsed_date = date(*map(int, date_match.groups()))
        elif date_match := _YEAR_LAST_PATTERN.fullmatch(text):
            parsed_date = _parse_year_last(date_match, order)
        else:
            parsed_date = _parse_with_month_name(text)
    except ValueError, OverflowError:
        raise ClinicalError(_INVALID_DATE_MESSAGE) from None
    if not 1880 <= parsed_date.year <= 2200:
        raise ClinicalError(_INVALID_DATE_MESSAGE)
    return parsed_date


def infer_date_order(cells: Iterable[str]) -> DateOrder | None:
    """Return the day and month order that `cells` imply, or None unless exactly one is implied."""
    orders = {
        _infer_match_order(date_match)
        for cell in cells
        if (date_match := _YEAR_LAST_PATTERN.fullmatch(cell))
    }
    orders.discard(None)
    return orders.pop() if len(orders) == 1 else None


def _infer_match_order(date_match: re.Match[str]) -> DateOrder | None:
    if int(date_match[1]) > 12:
        return "day-first"
    return "month-first" if int(date_match[2]) > 12 else None


def _parse_year_last(date_match: re.Match[str], order: DateOrder | None) -> date:
    first, second = int(date_match[1]), int(date_match[2])
    order = order or _infer_match_order(date_match)
    if order is None and first != second:
        raise ClinicalError(
            "the day and the month could be either way round; "
            "write it as 2024-01-31, or import with --dates day-first or --dates month-first"
        )
    year = (
        int(date_match[3])
        if len(date_match[3]) == 4
        else datetime.strptime(date_match[3], "%y").year
    )
    return date(year, first, second) if order == "month-first" else date(year, second, first)


def _parse_with_month_name(text: str) -> date:
    if len(text) > 60 or not re.search("[A-Za-z]{3}", text):
        raise ValueError
    # dateutil fills missing components from `default`, so two defaults detect an incomplete date.
    candidates = {
        parser.parse(text, default=default, ignoretz=True).date()
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    }
    (parsed_date,) = candidates
    return parsed_date
