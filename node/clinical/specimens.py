"""Laterality and type of a specimen, from its description."""

import re

from pipelines.findings import Side

# The numbers are the SNOMED CT codes of the laterality and of the breast.
_LATERALITY_PATTERNS: dict[Side, re.Pattern[str]] = {
    "left": re.compile(r"\b(left|lt|7771000|80248007)\b|^l$", re.IGNORECASE),
    "right": re.compile(r"\b(right|rt(?![- ]?q?pcr)|24028007|73056007)\b|^r$", re.IGNORECASE),
}
# Laboratories title every tissue report "surgical pathology", including biopsies.
_SURGERY_PATTERN = re.compile(
    r"ectomy|resect|excision|\bwle\b|\bsurg(ery|ical)\b(?! path)|post-?op|wide local"
)
_BIOPSY_PATTERN = re.compile(r"biops|needle|\bbx\b|blood|serum")
_NEEDLE_PATTERN = re.compile(
    r"\b(core|cnb|fnac?|vab|punch)\b|needle (biops|aspir)|fine.needle|vacuum|cytolog"
)
_NODE_PATTERN = re.compile(r"\bnod(es?|al)\b|sentinel|axilla(?!ry tail)|lymphaden|\b(slnb?|alnd)\b")
# An operation on the primary tumor, unless it is named as history or as the site of a biopsy.
_TUMOR_RESECTION_PATTERN = re.compile(
    r"\b(?P<history>(post|pre|prior|previous|s/p|after|before)[- ]*)?"
    r"((?!lymphaden)[a-z]+ectomy|wle|wide local|tme|(anterior|perineal|rectal) resection"
    r"|breast\W+((left|right)\W+)?(re-?)?(excision|resection)"
    r"|(excision|resection)( of)?( the)?( left| right)? breast)"
    r"(?P<site> (scar|bed|site|cavity))?"
)


def parse_lateralities(text: str) -> set[Side]:
    return {side for side, pattern in _LATERALITY_PATTERNS.items() if pattern.search(text)}


def is_surgical_specimen(text: str) -> bool | None:
    """Return whether `text` describes surgery on the primary tumor, or None if unspecified.

    Needle samples and lymph nodes alone are not: both are also taken before treatment.
    """
    text = text.lower()
    if _NEEDLE_PATTERN.search(text) or _NODE_PATTERN.search(text):
        matches = _TUMOR_RESECTION_PATTERN.finditer(text)
        return any(not (match["history"] or match["site"]) for match in matches)
    if _SURGERY_PATTERN.search(text):
        return True
    return False if _BIOPSY_PATTERN.search(text) else None
