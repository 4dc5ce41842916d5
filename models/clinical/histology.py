"""Classification of a histologic type, in words or as an ICD-O-3 code, into six categories."""

import re

from models.errors import ClinicalError

_ICD_O_PATTERN = re.compile(r"m?-?([89]\d{3})/?([23])")
_CATEGORY_BY_ICD_O_CODE = {
    "8500/3": "ductal",
    "8520/3": "lobular",
    "8480/3": "mucinous",
    "8140/3": "adenocarcinoma",
} | dict.fromkeys(("8500/2", "8501/2", "8201/2", "8230/2", "8503/2", "8507/2", "8509/2"), "dcis")

# Negations that do not negate the diagnosis.
_REMARK_PATTERN = re.compile(
    r"(triple|er|pg?r|her-?2|node)[- ]negative|non-?mucinous|atypical (?=medullary)"
    r"|(\bno|without|negative for)( evidence of)? "
    r"((lympho-?vascular|vascular|perineural) invasion|lvi\b)"
)
_NO_INVASION_PATTERN = re.compile(
    r"(\bno|without|negative for)( evidence of)? (micro)?invasi(on|ve carcinoma)"
)
_LCIS_PATTERN = re.compile(r"lobular( carcinoma)?\W+in.situ|\blcis\b")
_DCIS_PATTERN = re.compile(
    r"\bdcis\b|((duct(al)? )?carcinoma|duct(al)?)\W+(in.situ|non-? ?invasive)"
    r"|intraductal (\w+ )?carcinoma|(non-? ?invasive|in.situ)( ductal)? carcinoma( in situ)?"
)
_INVASION_PATTERN = re.compile(
    r"(?<!non-)(?<!non)invasi|infiltrat|carcinoma|lobular(?! (hyper|neo))|\bi[dl]c\b"
)
_NO_CANCER_PATTERN = re.compile(
    r"benign|negative|\bno (?!special|specific)|\bnot (?!otherwise)|normal|atypi|suspic|\?"
)
_BENIGN_PATTERN = re.compile(
    r"papilloma|adenoma|adenosis|plasia|ectasia|itis|(?<!adenoid )cyst|borderline"
)
_MALIGNANT_PATTERN = re.compile(r"carcinoma|cancer|sarcoma|lymphoma|melanoma|malignan")
# "Ductal carcinoma with lobular features" is ductal.
_FEATURES_PATTERN = re.compile(r"with [a-z -]+ (features?|differentiation|pattern)")
_PATTERN_BY_CATEGORY = {
    "ductal": re.compile(r"(?<!intra)duct|\bidc\b|\bnst\b|no speci(al|fic) type"),
    "lobular": re.compile(r"lobular|\bilc\b"),
    "mucinous": re.compile(r"mucinous|colloid"),
    # The special types of the WHO classifications of breast and of colorectal tumors.
    "other": re.compile(
        r"mixed|tubul|medullar|metaplastic|apocrine|papillary|cribriform|adenoid|secretory|acinic"
        r"|neuroendocrine|carcinoid|(small|large|tall|clear|spindle|giant)[ -]cell|squamous"
        r"|mucoepidermoid|polymorphous|oncocytic|sebaceous|(lipid|glycogen)[ -]rich|signet|paget"
        r"|phyllo[di]|cystadenocarcinoma|myoepithelial|undifferentiated|anaplastic|microinvasi"
        r"|serrated|poorly cohesive|sarcoma|lymphoma|melanoma|\b(gist|net|nec|imc|impc)\b"
    ),
}
_UNSPECIFIED_PATTERN = re.compile(
    r"\bother\b|invasive|infiltrating|inflammatory|pleomorphic|scirrhous|\bnos\b|special type|-like"
)


def parse_histology(text: str) -> str:
    """Return ductal, lobular, mucinous, adenocarcinoma, dcis or other. Reject benign findings."""
    text = _REMARK_PATTERN.sub(" ", text.lower())
    if code := _ICD_O_PATTERN.fullmatch(text):
        category = _CATEGORY_BY_ICD_O_CODE.get(f"{code[1]}/{code[2]}")
        if category or code[2] == "3":
            return category or "other"
    text, lcis_count = _LCIS_PATTERN.subn(" ", text)
    text, dcis_count = _DCIS_PATTERN.subn(" ", text)
    text = _NO_INVASION_PATTERN.sub(" ", text) if dcis_count else text
    is_malignant = _MALIGNANT_PATTERN.search(text)
    is_invasive = _INVASION_PATTERN.search(text)
    is_benign = not (is_malignant or dcis_count) and (
        _BENIGN_PATTERN.search(text) or (lcis_count and not is_invasive)
    )
    if is_benign or _NO_CANCER_PATTERN.search(text):
        raise ClinicalError("this does not name a cancer; leave it empty")
    if dcis_count and not is_invasive:
        return "dcis"
    base_type = _FEATURES_PATTERN.sub(" ", text)
    categories = {
        name for name, pattern in _PATTERN_BY_CATEGORY.items() if pattern.search(base_type)
    }
    if len(categories) == 1 and "other" not in categories:
        return categories.pop()
    if re.search(r"\badenocarcinoma", text):
        return "adenocarcinoma"
    if categories or is_malignant or _UNSPECIFIED_PATTERN.search(text):
        return "other"
    raise ClinicalError("expected ductal, lobular, mucinous, adenocarcinoma, DCIS or other")
