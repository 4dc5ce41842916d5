"""Parsing of HER2 immunohistochemistry (IHC) and in situ hybridization (ISH) results."""

import re

from models.clinical.notation import (
    NEGATIVE_TOKENS,
    NUMBER_PATTERN,
    PERCENT_PATTERN,
    POSITIVE_TOKENS,
    AmbiguousValueError,
    normalize_result,
    normalize_text,
    parse_percent_range,
    require_single_value,
    tokenize_result,
)
from models.clinical.receptors import FISH_REQUIRED_MESSAGE

# ASCO/CAP 2018: a score of 3+, and amplification, must be present in more than 10% of cells.
MAX_SUBTHRESHOLD_PERCENT = 10
# ASCO/CAP 2018: the IHC score from which each dual-probe ISH group is positive.
_MIN_POSITIVE_SCORE_BY_GROUP = {1: 0, 2: 3, 3: 2, 4: 3, 5: 4}

_EXPECTED_STATUS = "positive, negative, or a score from 0 to 3+"
_EXPECTED_ISH_STATUS = "a FISH result of amplified or not amplified"
_EQUIVOCAL_TOKENS = ("equivocal", "borderline")
_ISH_PATTERN = re.compile(r"(?<![a-z])(?:f|c|s|d|dd)?ish(?![a-z])")
_PENDING_ISH_PATTERN = re.compile(
    rf"(reflex(ed)? (to )?)?{_ISH_PATTERN.pattern}( testing| results?)?( is)? "
    r"(pending|ordered|requested|awaited|to follow|in progress|not (done|performed|indicated))"
    rf"|(reflex(ed)? to|sent for|pending|awaiting) {_ISH_PATTERN.pattern}[ .]*$"
)
_IHC_SCORE_PATTERN = re.compile(r"([0-3]) ?\+|\+([0-3])|([0-3])(?:\.0)?")
_STAINING_PATTERN = re.compile(
    r"\b(membran(e|ous)|(in)?complete|circumferential|faint|barely perceptible|intense|uniform"
    r"|basolateral|observed|that|is|within)\b"
)
_GROUP_PATTERN = re.compile(r"group ([1-5])\b")
_CONCURRENT_IHC_PATTERN = re.compile(r"ihc(?: score)? ([0-3])\+?(?: ?(?:-|/|or|to) ?([0-3])\+?)?")
# Signal counts and their ratio support the reported status, but do not determine it.
_SIGNAL_COUNT_PATTERN = re.compile(
    r"(her ?/? ?(cep|chr) ?17( ratio)?|ratio|(gene )?cop(y|ies)( number)?|signals ?(/|per) ?cell)"
    rf"( of| is)? ?[=<>]* ?{NUMBER_PATTERN}(?![\d+])( (signals|copies) ?(/|per) ?cell)?"
    rf"|([<>]=? ?)?{NUMBER_PATTERN}( and < ?{NUMBER_PATTERN})?"
    r"( her)? (signals|copies) ?(/|per) ?cell"
)
_AMPLIFICATION = r"(?:her )?(?:gene )?amplifi(?:ed|cation)"
_STATUS_REPLACEMENTS = {
    re.compile(pattern): replacement
    for pattern, replacement in {
        rf"\b(not|non|no|un|negative for|no evidence of)[ -]?{_AMPLIFICATION}"
        r"( detected| identified)?"
        rf"|{_AMPLIFICATION} (is )?(not (detected|identified|present)|absent|negative)": "amp-",
        r"\bnot overexpressed": "negative",
        r"\boverexpressed": "positive",
        rf"(equivocal|borderline) (for )?amplification|{_AMPLIFICATION} equivocal": "equivocal",
        rf"{_AMPLIFICATION}( (is )?(detected|identified|present))?": "amp+",
    }.items()
}
_AMPLIFICATION_STATUSES = {"amp+": 1.0, "amp-": 0.0}


class EquivocalError(AmbiguousValueError):
    """A HER2 result is 2+, or an ISH result is equivocal, and no other result resolves it."""


def parse_her2(text: str) -> float:
    """Parse a HER2 status, or an IHC score with the ISH result that resolves a 2+, as 1 or 0."""
    text, pending_count = _PENDING_ISH_PATTERN.subn(" ", normalize_result(text, ("her",)))
    ihc, *ish_results = _ISH_PATTERN.split(text, maxsplit=1)
    if _GROUP_PATTERN.search(ihc):
        return _parse_ish_status(text)
    definitive_statuses = {_parse_ish_status(part) for part in ish_results if tokenize_result(part)}
    # Older reports call a 2+ "weakly positive".
    is_equivocal = bool(re.search(r"(weak|moderate)(ly)? pos", ihc))
    statuses: set[float] = set()
    for token in _tokenize_her2(ihc):
        if token in POSITIVE_TOKENS or ihc in ("1", "1.0"):
            statuses.add(1.0)
        elif token in NEGATIVE_TOKENS:
            statuses.add(0.0)
        elif token in _AMPLIFICATION_STATUSES:
            definitive_statuses.add(_AMPLIFICATION_STATUSES[token])
        elif re.fullmatch("-?((ultra-?)?low|null|zero)", token):
            # "HER2-low" implies a negative ISH result, unless that is still pending.
            (statuses if pending_count else definitive_statuses).add(0.0)
        elif token in _EQUIVOCAL_TOKENS:
            is_equivocal = True
        else:
            score = _parse_ihc_score(token, _EXPECTED_STATUS)
            is_equivocal |= score == 2
            statuses |= set() if score == 2 else {float(score == 3)}
    # A status token resolves a 2+ only if it is the ISH result, as in "2+, negative by FISH".
    is_ish_status = re.search(rf"(pos|neg)\w*,? (by |on )?{_ISH_PATTERN.pattern}", text)
    if is_equivocal and not definitive_statuses and not is_ish_status:
        raise EquivocalError(FISH_REQUIRED_MESSAGE)
    return require_single_value(statuses | definitive_statuses, _EXPECTED_STATUS)


def parse_her2_score(text: str) -> float:
    """Parse `text`, which is known to be an immunohistochemistry score, as 0 to 3."""
    tokens = _tokenize_her2(_PENDING_ISH_PATTERN.sub(" ", normalize_text(text)))
    if tokens == ["+"]:
        raise AmbiguousValueError("this could be a score of 1+ or mean positive; write the score")
    scores_by_token = {
        "negative": (0, 1),
        "neg": (0, 1),
        "equivocal": (2,),
        "positive": (3,),
        "pos": (3,),
    }
    candidate_scores = {0, 1, 2, 3} if tokens else set()
    for token in tokens:
        candidate_scores &= set(
            scores_by_token.get(token) or (_parse_ihc_score(token, "a score from 0 to 3+"),)
        )
    if not candidate_scores:
        raise AmbiguousValueError("expected one score from 0 to 3+")
    return float(min(candidate_scores))


def parse_ish(text: str) -> float:
    """Return 1 if the in situ hybridization result is HER2-amplified, otherwise 0."""
    if text in ("0", "0.0", "1", "1.0"):
        return float(text)
    return _parse_ish_status(normalize_text(text))


def _parse_ish_status(text: str) -> float:
    # "No" may mean that the test was not performed, and a number may be the ratio.
    groups = {int(group) for group in _GROUP_PATTERN.findall(text)}
    scores = {int(n) for pair in _CONCURRENT_IHC_PATTERN.findall(text) for n in pair if n}
    remainder = _SIGNAL_COUNT_PATTERN.sub(" ", text).replace("based on", " ")
    for pattern in (_GROUP_PATTERN, _CONCURRENT_IHC_PATTERN, _ISH_PATTERN):
        remainder = pattern.sub(" ", remainder)
    statuses = {
        float(score >= _MIN_POSITIVE_SCORE_BY_GROUP[group])
        for group in groups
        for score in scores or ({2} if group in (1, 5) else ())
    }
    tokens = _tokenize_her2(remainder)
    for token in tokens:
        if token in POSITIVE_TOKENS | NEGATIVE_TOKENS:
            statuses.add(float(token in POSITIVE_TOKENS))
        elif token in _AMPLIFICATION_STATUSES:
            statuses.add(_AMPLIFICATION_STATUSES[token])
        elif token not in _EQUIVOCAL_TOKENS:
            raise AmbiguousValueError(f"expected {_EXPECTED_ISH_STATUS}")
    if any(token in _EQUIVOCAL_TOKENS for token in tokens) or (groups and not statuses):
        raise EquivocalError("this FISH result is equivocal; give the final HER2 status")
    # Without a group, the IHC score must not contradict the status.
    statuses |= {float(score == 3) for score in scores if score != 2 and statuses and not groups}
    return require_single_value(statuses, _EXPECTED_ISH_STATUS)


def _tokenize_her2(text: str) -> list[str]:
    """Tokenize `text`, without the description of the staining pattern and its extent."""
    for pattern, replacement in _STATUS_REPLACEMENTS.items():
        text = pattern.sub(f" {replacement} ", text)
    upper_bounds = [parse_percent_range(match)[1] for match in PERCENT_PATTERN.finditer(text)]
    text = _STAINING_PATTERN.sub(" ", PERCENT_PATTERN.sub(" ", text))
    text = re.sub(r"(?<=\d) \+", "+", text).replace("0-1+", "1+").replace("/", " ")
    tokens = tokenize_result(text)
    is_positive = any(
        token in (*POSITIVE_TOKENS, "3", "3+", "+3", "+++", "amp+") for token in tokens
    )
    if is_positive and min(upper_bounds, default=100) <= MAX_SUBTHRESHOLD_PERCENT:
        raise AmbiguousValueError("a positive HER2 result needs more than 10% of the cells")
    return tokens


def _parse_ihc_score(token: str, expected: str) -> int:
    if token in ("-", "+", "++", "+++"):
        return token.count("+")
    if score := _IHC_SCORE_PATTERN.fullmatch(token):
        return int(score[1] or score[2] or score[3])
    raise AmbiguousValueError(f"expected {expected}")
