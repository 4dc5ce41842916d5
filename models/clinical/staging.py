"""Parsing of grade, clinical TNM, stage, node count and tumor size in AJCC and CAP wording."""

import re

from models.clinical.notation import normalize_text, require_single_value
from models.clinical.parsers import ValueParser
from models.errors import ClinicalError

_ROMAN_NUMERALS = {"i": 1, "ii": 2, "iii": 3, "iv": 4}
_ORDINAL = r"(\d|iv|i{1,3})(?:\.0)?"
_SUBGROUP = r"(?:mic?|[a-d]\d?)?"

# The suffixes record multiplicity or the method of confirmation, and do not change the category.
_SUFFIXES = r"(?: ?\((?:[msf\d]|sn|i[+-]|mol[+-]|dcis|paget(?:'?s)?)\)|f|sn| dcis| paget)*"
_T_CATEGORY = rf"(?P<t>is|x|\d)(?:\.0)?{_SUBGROUP}{_SUFFIXES}"
_N_CATEGORY = rf"(?P<n>x|\d)(?:\.0)?{_SUBGROUP}{_SUFFIXES}"
# The prefixes p, y and r are not accepted: they denote pathological or later classifications.
_TNM_PATTERN = re.compile(
    rf"(?:(?:\(m\) ?)?c? ?t ?{_T_CATEGORY})?[ ,]*(?:c? ?n ?{_N_CATEGORY})?"
    r"(?:[ ,]*[cp]?m[01x][a-c]?(?:\(i\+\))?)?"
)
# The first words of the AJCC definitions that synoptic reports append to a category.
_DEFINITION_PATTERN = re.compile(
    r"(?: ?[:(-] ?| )(?:tumou?r|no (?:evidence|regional)|(?:micro)?metastas[ie]s|ductal carcinoma"
    r"|paget disease|carcinoma in situ|inflammatory|extension|ulceration|both t4a"
    r"|(?:one|two|four|seven)\b[a-z ]* (?:regional|lymph))\b.*"
)
_STAGE_PATTERN = re.compile(
    rf"(?:(?:ajcc|clinical|anatomic|prognostic|stage|group):? ?)*c?{_ORDINAL}{_SUBGROUP}"
    r"(?: \((?P<tnm>.+)\))?"
)

# "2/3" is not accepted: it may mean "2 of 3" or "2 to 3".
_GRADE_PATTERN = re.compile(
    rf"(?:^|\bgrade ?|\bg){_ORDINAL}[a-d]?\b(?: of (?:3|iii)\b|(?<!2)(?<!\bii)/(?:3|iii)\b)?"
)
_GRADE_BY_DIFFERENTIATION = {"well": 1, "moderately": 2, "poorly": 3}
_GRADE_BY_LEVEL = {"low": 1, "intermediate": 2, "high": 3}
_DIFFERENTIATION_PATTERN = re.compile(r"(well|moderately|poorly)[ -]differentiated")
_LEVEL_PATTERN = re.compile(r"\b(low|intermediate|high)\b")
# The Nottingham score is the sum of three components, each from 1 to 3.
_COMPONENT_SCORES_PATTERN = re.compile(r"(?:scores? )?([1-3]) ?\+ ?([1-3]) ?\+ ?([1-3])")
_NOTTINGHAM_SCORE_PATTERN = re.compile(
    r"(?:scores?(?: of)? |= ?)([3-9](?:(?:,? or |, ?| ?- ?)[3-9])*)"
    r"(?: ?(?:/|of|out of) ?9)?(?: points)?"
)
_GRADE_WORD_PATTERN = re.compile(
    r"\b(nottingham|elston.ellis|modified|bloom.richardson|m?sbr|combined|histologic(al)?|overall"
    r"|total|grade|(moderately |un)?favou?rable)\b|[,.]"
)
_NODE_COUNT_PATTERN = re.compile(
    r"(?:exact number(?: specify)? )?(\d+)(?: ?(?:/|of|out of) ?(\d+))?"
    r"(?: (?:lymph )?nodes?)?(?: positive)?"
)
_DIMENSION = r"\d{1,3}(?:\.\d{1,3})?"
_DIMENSIONS_PATTERN = re.compile(rf"{_DIMENSION}(?: ?[x×] ?{_DIMENSION}){{1,2}}(?= ?(?:[mc]m)?$)")


def parse_t_category(text: str) -> float:
    return _parse_category(text, "t", 4)


def parse_n_category(text: str) -> float:
    return _parse_category(text, "n", 3)


def parse_stage(text: str) -> float:
    match = _STAGE_PATTERN.fullmatch(text.lower())
    is_clinical = match and _TNM_PATTERN.fullmatch(match["tnm"] or "")
    if not match or not is_clinical or (stage := _parse_ordinal(match[1])) > 4:
        raise ClinicalError("expected 0 to IV")
    return stage


def parse_grade(text: str) -> float:
    """Parse a grade, and check it against the score or the differentiation that follows it."""
    text = _COMPONENT_SCORES_PATTERN.sub(
        lambda match: f"score {sum(map(int, match.groups()))}", normalize_text(text)
    )
    grades = {_parse_ordinal(number) for number in _GRADE_PATTERN.findall(text)}
    grades |= {_GRADE_BY_DIFFERENTIATION[word] for word in _DIFFERENTIATION_PATTERN.findall(text)}
    scores = [int(n) for n in re.findall(r"\d", " ".join(_NOTTINGHAM_SCORE_PATTERN.findall(text)))]
    # Alone, "high" may be of a two-tier system, and "score 3" a component of the sum.
    if grades or min(scores, default=0) > 3:
        grades |= {1 + (score >= 6) + (score >= 8) for score in scores}
        grades |= {_GRADE_BY_LEVEL[word] for word in _LEVEL_PATTERN.findall(text)}
    for pattern in (
        _NOTTINGHAM_SCORE_PATTERN,
        _GRADE_PATTERN,
        _DIFFERENTIATION_PATTERN,
        _LEVEL_PATTERN,
        _GRADE_WORD_PATTERN,
    ):
        text = pattern.sub(" ", text)
    if text.strip() or not grades <= {1, 2, 3}:
        raise ClinicalError("expected 1 to 3")
    return float(require_single_value(grades, "1 to 3"))


def create_node_count_parser(parse_quantity: ValueParser) -> ValueParser:
    """Extend `parse_quantity` to a count among the examined nodes, such as "2/15"."""

    def parse_text(text: str) -> float | str:
        normalized_text = normalize_text(text)
        if re.fullmatch("all regional lymph nodes negative( for tumou?r)?", normalized_text):
            return 0.0
        match = _NODE_COUNT_PATTERN.fullmatch(normalized_text)
        if match and match[2] and not max(int(match[1]), 1) <= int(match[2]):
            raise ClinicalError("expected positive nodes out of at least as many examined ones")
        return parse_quantity(match[1] if match else text)

    return parse_text


def create_size_parser(parse_quantity: ValueParser) -> ValueParser:
    """Extend `parse_quantity` to "2.3 x 1.5 cm", which gives the greatest dimension."""

    def parse_text(text: str) -> float | str:
        text = re.sub(r"^greatest dimension[a-z ()]*: ?", "", text.lower())
        if match := _DIMENSIONS_PATTERN.match(text):
            text = max(re.findall(_DIMENSION, match[0]), key=float) + text[match.end() :]
        return parse_quantity(text)

    return parse_text


def _parse_category(text: str, axis: str, max_value: int) -> float:
    """Parse the category of `axis`, "t" or "n", without its subgroup. Tis gives 0."""
    text = text.lower()
    if re.fullmatch(r"c?(is|\d.*)", text):
        text = axis + text.removeprefix("c")
    definition = _DEFINITION_PATTERN.search(text)
    match = _TNM_PATTERN.fullmatch(text[: definition.start()] if definition else text)
    category = ((match and match[axis]) or "x").replace("is", "0")
    other_categories = set(re.findall(rf"\b[cp]?{axis}(\d)", text)) - {category}
    if category == "x" or int(category) > max_value or other_categories:
        raise ClinicalError(f"expected c{axis.upper()}0 to c{axis.upper()}{max_value}")
    return float(category)


def _parse_ordinal(text: str) -> float:
    return float(_ROMAN_NUMERALS.get(text, text))
