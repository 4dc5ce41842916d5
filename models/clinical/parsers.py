"""Parsers for each type of clinical value."""

import re
from collections.abc import Callable, Mapping

from models.clinical.receptors import parse_hormone_receptor
from models.errors import ClinicalError

ValueParser = Callable[[str], float | str]

_QUANTITY_PATTERN = re.compile(r"(\d{1,9}(?:[.,]\d{1,20})?|\.\d{1,20})(?![\d.,]) ?(.*)")


def normalize_unit(unit: str) -> str:
    """Return the canonical form of `unit`, so that 10^9/L, 10*9/l and ×10⁹/L compare equal."""
    unit = unit.lower().translate(str.maketrans("µμ²³⁶⁹¹", "uu23691", " ^*×[]{}"))
    return unit.removeprefix("x").replace("10e", "10")


def create_quantity_parser(
    unit: str,
    min_value: float,
    max_value: float,
    factors: Mapping[str, float],
    is_measurement: bool,
) -> ValueParser:
    """Return a parser for a number in `unit` or in a unit that `factors` converts from.

    If `is_measurement` is true and `min_value` is 0, a result such as "<0.5" gives half the limit.
    """
    factor_by_unit = {"": 1.0, normalize_unit(unit): 1.0} | {
        normalize_unit(name): factor for name, factor in factors.items()
    }

    def parse_text(text: str) -> float:
        if is_measurement and min_value == 0 and re.match(r"< ?\d", text):
            return parse_text(text[1:].strip()) / 2
        if not (match := _QUANTITY_PATTERN.fullmatch(text)):
            raise ClinicalError("expected a number")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", match[1]):
            raise ClinicalError("the comma could mark thousands or decimals")
        input_unit = normalize_unit(match[2])
        if input_unit not in factor_by_unit:
            units = " or ".join(name for name in (unit, *factors) if name)
            raise ClinicalError(f"expected a number in {units}" if units else "expected a number")
        value = round(float(match[1].replace(",", ".")) * factor_by_unit[input_unit], 6)
        if not min_value <= value <= max_value:
            raise ClinicalError(f"expected {min_value:g} to {max_value:g} {unit}".strip())
        return value

    return parse_text


def create_choice_parser(expected: str, pattern_by_value: Mapping[float | str, str]) -> ValueParser:
    """Return a parser that gives the first key of `pattern_by_value` whose pattern matches."""
    patterns = {value: re.compile(pattern) for value, pattern in pattern_by_value.items()}

    def parse_text(text: str) -> float | str:
        for value, pattern in patterns.items():
            if pattern.fullmatch(text.lower()):
                return value
        raise ClinicalError(f"expected {expected}")

    return parse_text


def parse_hormone_status(text: str) -> float:
    # HR also abbreviates heart rate and hazard ratio.
    if re.fullmatch(r"[\d.,]+", text) and not re.fullmatch(r"[01]([.,]0+)?", text):
        raise ClinicalError("expected positive, negative, 1 or 0")
    status = parse_hormone_receptor(text)
    if not status and re.search(r"\b(er|pg?r)\b", text.lower()):
        raise ClinicalError("one negative receptor does not settle HR; give ER and PR")
    return status


YES_PATTERN = r"1|1\.0|y|yes|true|pos|positive|present|\+"
NO_PATTERN = r"0|0\.0|n|no|false|neg|negative|absent"
parse_yes_no = create_choice_parser("yes or no", {1.0: YES_PATTERN, 0.0: NO_PATTERN})
parse_sex = create_choice_parser(
    "female or male", {"female": "f|female|w|woman", "male": "m|male|man"}
)
parse_menopause = create_choice_parser(
    "pre or post",
    {
        1.0: rf"post[- ]?(menopaus(al|e))?|{YES_PATTERN}",
        0.0: rf"(pre|peri)[- ]?(menopaus(al|e))?|{NO_PATTERN}",
    },
)
