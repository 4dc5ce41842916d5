"""The notation that biomarker results share: symbols, percentages and descriptive words.

A parser accepts a result only if it recognizes every word, so that a negation or a qualifier that
it does not know is never dropped.
"""

import re

from models.errors import ClinicalError

# The longest AJCC category definitions have about 500 characters.
MAX_RESULT_LENGTH = 600

NUMBER_PATTERN = r"\d{1,3}(?:[.,]\d{1,20})?"
PERCENT_PATTERN = re.compile(
    rf"(?P<bound><=|>=|<|>)? ?(?P<low>{NUMBER_PATTERN})"
    rf"(?: ?%? ?(?:-|to) ?(?P<high>{NUMBER_PATTERN}))? ?%"
)
POSITIVE_TOKENS = {"positive", "pos", "+", "+ve"}
NEGATIVE_TOKENS = {"negative", "neg", "-", "-ve"}

_SYMBOL_TRANSLATION = str.maketrans(
    {"−": "-", "–": "-", "—": "-", "≥": ">=", "≤": "<=", "％": "%", "＋": "+"}
    | dict.fromkeys("()[]:;#*", " ")
)
_REPLACEMENTS = {
    re.compile(pattern): replacement
    for pattern, replacement in {
        r"less than or equal to": "<=",
        r"(more|greater) than or equal to|at least": ">=",
        r"(less|fewer) than": "<",
        r"(more|greater) than": ">",
        r"percent\b": "%",
        r"o?estrogen( receptors?)?( er\b)?": "er",
        r"progesterone( receptors?)?( pg?r\b)?": "pr",
        r"her-? ?2([/ -]neu)?|(c-?)?erb-?b-?2": "her",
        r"immunohistochemi(stry|cal)": "ihc",
        r"((fluorescen(t|ce)|chromogenic|silver|dual) )?in.situ hybridi[sz]ation": "ish",
        r"\bno ((nuclear|membran(e|ous)) )?(staining|positivity|expression|immunoreactivity)"
        r"( (is )?(detected|observed|identified|seen))?|absent membrane staining": "negative",
        # The dash in "Equivocal - 2+" is not a minus sign, and in "10% - 20%" it denotes a range.
        r"(?<![\d%]) - | - (?!\d+ ?%|[\d.,]+$)": " ",
    }.items()
}
# These match only the entire text: "no tumour" and "2+, no FISH" are not negative.
_STATUS_BY_FULL_TEXT = dict.fromkeys(("yes", "y", "true"), "positive") | dict.fromkeys(
    ("no", "n", "false"), "negative"
)
_RECEPTOR_PATTERN = re.compile(r"\b(er|pg?r|her)(?![a-z])")
_DESCRIPTIVE_WORD_PATTERN = re.compile(
    r"\b(?:er|pr|pgr|her|ihc|score|status|results?|strong(?:ly)?|moderate(?:ly)?|weak(?:ly)?"
    r"|diffuse(?:ly)?|stain(?:s|ed|ing)?|intensity|average|nuclear|nuclei|cells?|population"
    r"|tumou?r|invasive|carcinoma|cancer|positivity|(?:over)?expression|protein|percentage"
    r"|intermediate|see (?:comment|note)s?"
    r"|demonstrat(?:es?|ing)|show(?:s|ing)?|about|approx\w*|in|of|the|for|with|and|by|to)\b"
    r"|[~,]|\.(?!\d)"
)


class AmbiguousValueError(ClinicalError):
    """A value has no unique interpretation."""


def normalize_text(text: str) -> str:
    if len(text) > MAX_RESULT_LENGTH:
        raise AmbiguousValueError(f"a result cannot be longer than {MAX_RESULT_LENGTH} characters")
    text = " ".join(text.lower().translate(_SYMBOL_TRANSLATION).split())
    for pattern, replacement in _REPLACEMENTS.items():
        text = pattern.sub(replacement, text)
    return text


def normalize_result(text: str, receptors: tuple[str, ...]) -> str:
    """Return the normalized `text`. Reject it if it names any receptor but one of `receptors`."""
    text = normalize_text(text)
    mentioned_receptors = set(_RECEPTOR_PATTERN.findall(text.replace("pgr", "pr")))
    if len(mentioned_receptors) > 1 or not mentioned_receptors <= set(receptors):
        raise AmbiguousValueError("this names another receptor; give each a value of its own")
    return _STATUS_BY_FULL_TEXT.get(text, text)


def tokenize_result(text: str) -> list[str]:
    """Split the normalized `text`, without the words that do not affect a result."""
    return _DESCRIPTIVE_WORD_PATTERN.sub(" ", text).split()


def parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))


def parse_percent_range(percent_match: re.Match[str]) -> tuple[float, float]:
    low = parse_decimal(percent_match["low"])
    high = parse_decimal(percent_match["high"]) if percent_match["high"] else low
    if not low <= high <= 100:
        raise AmbiguousValueError("a percentage lies between 0 and 100")
    bound = percent_match["bound"] or "="
    return {"<": (0.0, high), ">": (low, 100.0), "=": (low, high)}[bound[0]]


def require_single_value(values: set[float], expected: str) -> float:
    if len(values) == 1:
        return values.pop()
    raise AmbiguousValueError(
        "its parts contradict each other" if values else f"expected {expected}"
    )
