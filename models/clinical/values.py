"""Parsing of a string or table cell as the value of a clinical variable."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

from models.clinical.her2 import EquivocalError
from models.clinical.notation import MAX_RESULT_LENGTH
from models.clinical.receptors import RECEPTORS, find_ambiguous_cells, find_ambiguous_percentages
from models.clinical.variables import VARIABLES
from models.errors import ClinicalError

ValueSource = Literal["table", "hl7", "console"]

# The value of a HER2 2+ result whose FISH result is pending, or of an equivocal FISH result.
EQUIVOCAL = "equivocal"
UNKNOWN_TOKENS = frozenset(
    {"", "?", ".", "--", "na", "n/a", "n.a.", "#n/a", "nan", "null", "none", "nd", "unk"}
    | {"unknown", "not known", "missing", "pending", "not done", "not available", "not performed"}
)
# CAP's answers for a result that does not exist. An explanation may follow.
_UNDETERMINED_PATTERN = re.compile(
    r"((status|score|grade|size|results?|number( of nodes)?|test|c?[tn]( category)?):? )?"
    r"((can ?not|could not) be (determined|assessed|evaluated)|unable to (determine|assess)"
    r"|(in|un)determin(ate|ed)|un(interpretable|satisfactory)|insufficient|inadequate|pending"
    r"|not (applicable|assigned|assessed|assessable|evaluable|graded|tested|performed|done)"
    r"|no residual|only microinvasion present)\b"
)
# In staging and grading, X means "cannot be assessed".
_UNASSESSED_PATTERN = re.compile(r"(c?[tn]|g|grade|stage)? ?x($|[:,]| [(-])")
_ANNOTATION_PATTERN = re.compile(r"\{[^{}]*\}")
_ALTERNATIVE_MEANINGS_OF_ONE = {"her2": "a score of 1+", "her2_ish": "a ratio"}


def parse_clinical_value(
    name: str, text: str, source: ValueSource, unit: str = ""
) -> float | str | None:
    """Parse `text` as variable `name`. Return None if it denotes an unknown value."""
    if len(text) > MAX_RESULT_LENGTH:
        raise ClinicalError(f"a value cannot be longer than {MAX_RESULT_LENGTH} characters")
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if _is_unknown_token(name, text.lower()):
        return None
    # Only the other cells of a column can establish that 1 means positive.
    if name in _ALTERNATIVE_MEANINGS_OF_ONE and text in ("1", "1.0") and source != "table":
        raise ClinicalError(
            f"this could be {_ALTERNATIVE_MEANINGS_OF_ONE[name]} or mean positive; write it out"
        )
    try:
        return VARIABLES[name].parser(append_unit(text, unit))
    except EquivocalError:
        # The FISH result may be in another column or message.
        if source != "console":
            return EQUIVOCAL
        raise


def strip_annotations(unit: str) -> str:
    """Return the UCUM `unit` without annotations such as {cells}, and "" if dimensionless."""
    return re.sub("^1(?=/|$)", "", _ANNOTATION_PATTERN.sub("", unit).strip())


def append_unit(text: str, unit: str) -> str:
    """Append `unit`, from the column header or HL7 message, if `text` ends in a digit."""
    unit = strip_annotations(unit)
    return f"{text} {unit}" if unit and text[-1:].isdigit() else text


def _is_unknown_token(name: str, text: str) -> bool:
    if text == "-":
        return name not in (*RECEPTORS, "occult_blood")
    is_unassessed = name in ("ct", "cn", "grade", "stage") and _UNASSESSED_PATTERN.match(text)
    return bool(is_unassessed or text in UNKNOWN_TOKENS or _UNDETERMINED_PATTERN.match(text))


_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}\.\d{3}(?![\d,])")


def create_cell_parser(
    name: str, column: Iterable[str], unit: str, file_uses_decimal_comma: bool
) -> Callable[[str], float | str | None]:
    """Return a parser for the cells of `column` that rejects cells ambiguous within the column."""
    # `models.tables` imports pandas, which the node and its analysis workers do not need.
    from models.tables.number_parser import NumberFormatError, parse_number, uses_decimal_commas

    distinct_texts = set(column)
    ambiguity_reasons = {}
    if unit == "%" and name in ("er", "pr", "hr", "ki67"):
        ambiguity_reasons = find_ambiguous_percentages(distinct_texts)
    if name in RECEPTORS:
        ambiguity_reasons |= find_ambiguous_cells(
            name, (append_unit(text, unit) for text in distinct_texts)
        )
    decimal_comma = uses_decimal_commas(distinct_texts) or None

    def parse_cell(text: str) -> float | str | None:
        if text in ambiguity_reasons:
            raise ClinicalError(ambiguity_reasons[text])
        if file_uses_decimal_comma and _THOUSANDS_PATTERN.match(text):
            raise ClinicalError("among decimal commas, the point could mark thousands")
        if VARIABLES[name].unit and not text.endswith("%"):
            with suppress(NumberFormatError):
                text = f"{parse_number(text, decimal_comma):.10f}".rstrip("0").rstrip(".")
        return parse_clinical_value(name, text, "table", unit)

    return parse_cell
