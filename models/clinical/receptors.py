"""Parsing of hormone receptor and Ki-67 results. Ambiguous results are rejected."""

import re
from collections.abc import Iterable

from models.clinical.notation import (
    MAX_RESULT_LENGTH,
    NEGATIVE_TOKENS,
    NUMBER_PATTERN,
    PERCENT_PATTERN,
    POSITIVE_TOKENS,
    AmbiguousValueError,
    normalize_result,
    normalize_text,
    parse_decimal,
    parse_percent_range,
    require_single_value,
    tokenize_result,
)

# ASCO/CAP: a hormone receptor is positive from 1% of stained cells, or an Allred score of 3.
MIN_POSITIVE_PERCENT = 1
MIN_POSITIVE_ALLRED_SCORE = 3
RECEPTORS = ("er", "pr", "hr", "her2", "her2_ihc", "her2_ish")
FISH_REQUIRED_MESSAGE = "HER2 2+ is equivocal; give its FISH result"

_ALLRED_PATTERN = re.compile(
    r"allred(?: total)?(?: score)?(?: of)? ?=? ?(?:[0-5] ?\+ ?[0-3] ?= ?)?([0-8])"
    r"(?: ?(?:/|of|out of) ?8)?(?! ?[\d+])|(?<!\d)([0-8]) ?/ ?8(?!\d)"
)
# A control that is absent leaves the result valid; one that failed to stain does not.
_CONTROL_PATTERN = re.compile(
    r"\b(?<!no )(internal|external) controls?( cells| tissue)?( are| is)?"
    r"(,?( and)? (present|absent|positive|adequate|appropriate|stain(s|ed)? as expected))+"
)
_H_SCORE_PATTERN = re.compile(r"\bh[- ]?score(?: of)? ?=? ?(\d{1,3})(?: ?/ ?300)?")
# In "<1% positive cells", "positive" describes the cells and not the result.
_POSITIVE_CELLS_PATTERN = re.compile(
    r"positive (?=(tumou?r )?(cells|nuclei))|(?<=cells )(are )?positive|(?<=nuclei )positive"
)
_KI67_LABEL_PATTERN = re.compile(
    r"\b(ki-? ?67|mib-?1|proliferati(on|ve)|label?ling|index|positive|low|intermediate|high"
    r"|borderline|(un)?favou?rable)\b"
)


def parse_hormone_receptor(text: str, receptors: tuple[str, ...] = ("er", "pr")) -> float:
    """Parse "positive", "+", "90%", "<1%", "Allred 7/8" or a consistent combination as 1 or 0."""
    remainder = _CONTROL_PATTERN.sub(" ", normalize_result(text, receptors))
    if re.fullmatch(NUMBER_PATTERN, remainder):
        return _classify_unitless_number(parse_decimal(remainder))
    statuses = set()
    if PERCENT_PATTERN.search(remainder):
        statuses |= set(map(_classify_percentage, PERCENT_PATTERN.finditer(remainder)))
        remainder = PERCENT_PATTERN.sub(" ", _POSITIVE_CELLS_PATTERN.sub(" ", remainder))
    if allred_match := _ALLRED_PATTERN.search(remainder):
        statuses.add(float(int(allred_match[1] or allred_match[2]) >= MIN_POSITIVE_ALLRED_SCORE))
        remainder = remainder.replace(allred_match[0], " ", 1)
    if h_score_match := _H_SCORE_PATTERN.search(remainder):
        # Under 1% of cells at an intensity of 3 give an H-score below 3.
        h_score = int(h_score_match[1])
        statuses |= set() if 0 < h_score < 3 else {float(h_score > 0)}
        remainder = remainder.replace(h_score_match[0], " ", 1)
    for token in tokenize_result(re.sub("low[ -]positive", "positive", remainder)):
        if token in POSITIVE_TOKENS or token in ("++", "+++", "1+", "2+", "3+"):
            statuses.add(1.0)
        elif token in NEGATIVE_TOKENS:
            statuses.add(0.0)
        else:
            statuses.clear()
            break
    return require_single_value(statuses, "positive, negative or a percentage")


def parse_ki67(text: str) -> float:
    """Parse a percentage. A range of up to 10 points gives its midpoint, and "<5%" gives 2.5."""
    text = _KI67_LABEL_PATTERN.sub(" ", re.sub(r"(?<=\d),(?=\d)", ".", normalize_text(text)))
    remainder = " ".join(tokenize_result(text.replace(" to ", "-")))
    percent_match = PERCENT_PATTERN.fullmatch(
        remainder if remainder.endswith("%") else f"{remainder}%"
    )
    if not percent_match:
        raise AmbiguousValueError("expected a percentage")
    low, high = parse_percent_range(percent_match)
    if not remainder.endswith("%") and 0 < high < 1:
        raise AmbiguousValueError("this could be a fraction or a percentage; add the % sign")
    if high - low > 10:
        raise AmbiguousValueError("this is a class of values; give the percentage itself")
    return (low + high) / 2


def derive_hormone_status(er: float | None, pr: float | None) -> float | None:
    """Return 1 if `er` or `pr` is positive, 0 if both are negative, otherwise None."""
    if 1 in (er, pr):
        return 1.0
    return 0.0 if er == pr == 0 else None


def derive_subtype(hr: float | None, her2: float | None) -> str | None:
    if her2 == 1:
        return "HER2+"
    if her2 == 0 and hr in (0, 1):
        return "HR+/HER2-" if hr else "triple-negative"
    return None


def find_ambiguous_cells(receptor: str, column: Iterable[str]) -> dict[str, str]:
    """Map each cell that is valid alone but ambiguous within `column` to the reason."""
    cells = {cell: normalize_text(cell) for cell in set(column) if len(cell) <= MAX_RESULT_LENGTH}
    texts = set(cells.values())
    ambiguity_reasons = {}
    if receptor == "her2" and any(re.fullmatch(r"[23](\.0)?|[123] ?\+", text) for text in texts):
        ambiguity_reasons["1"] = ambiguity_reasons["1.0"] = (
            "among HER2 scores this may be 1+; write 1+ or positive"
        )
    if receptor == "her2" and any(text.startswith("++") for text in texts):
        ambiguity_reasons["+"] = "among HER2 scores this may be 1+; write 1+ or positive"
    if {"0", "1"} <= texts <= {"0", "1", "9", "88", "99", "", "na", "n/a"}:
        ambiguity_reasons |= dict.fromkeys(
            ("9", "88", "99"), "this may be a code for not known; leave it empty"
        )
    # A dash means negative only if the column has no other notation for negative.
    has_explicit_negative = receptor == "her2_ish" or texts & {"negative", "neg", "0", "no"}
    if (has_explicit_negative or any(text.endswith("%") for text in texts)) and "+" not in texts:
        ambiguity_reasons["-"] = (
            "this may be negative or not known; write negative or leave it empty"
        )
    return {
        cell: ambiguity_reasons[text] for cell, text in cells.items() if text in ambiguity_reasons
    }


def find_ambiguous_percentages(column: Iterable[str]) -> dict[str, str]:
    """Map each fractional cell to a reason if no value in the percentage `column` exceeds 1."""
    numbers = {
        cell: parse_decimal(cell) for cell in set(column) if re.fullmatch(NUMBER_PATTERN, cell)
    }
    if max(numbers.values(), default=0) > 1:
        return {}
    reason = "this may be a fraction; write the percentage with its % sign"
    return {cell: reason for cell, number in numbers.items() if 0 < number < 1}


def _classify_percentage(percent_match: re.Match[str]) -> float:
    low, high = parse_percent_range(percent_match)
    if low >= MIN_POSITIVE_PERCENT:
        return 1.0
    if high < MIN_POSITIVE_PERCENT or (
        high == MIN_POSITIVE_PERCENT and percent_match["bound"] == "<"
    ):
        return 0.0
    raise AmbiguousValueError("this range lies on both sides of 1%, where positive begins")


def _classify_unitless_number(number: float) -> float:
    # From 3 upward, a percentage and an Allred score both mean positive.
    if number in (0, 1) or MIN_POSITIVE_ALLRED_SCORE <= number <= 100:
        return float(number > 0)
    raise AmbiguousValueError(
        "this number could be a code, a score, a fraction or a percentage; "
        "write positive or negative, or add the % sign"
    )
