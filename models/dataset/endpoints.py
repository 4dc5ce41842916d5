"""Endpoint definitions from the papers, and their derivation from pathology columns."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

# One patient's cell values by column key; "" if missing.
PathologyRow = Mapping[str, str]

# Per scale: all grades, the good-response grades, and the complete-response grade.
TRG_SCALES = {
    "dworak": (range(5), (3, 4), 4),
    "mandard": (range(1, 6), (1, 2), 1),
    "ajcc": (range(4), (0, 1), 0),
}
TRG_SCALE_ALIASES = {
    "dworak": "dworak",
    "rodel": "dworak",
    "rödel": "dworak",
    "mandard": "mandard",
} | (dict.fromkeys(("ajcc", "cap"), "ajcc"))
_SHRINKAGE_PATTERNS = {
    "complete": r"pcr|(pathologic(al)? )?complete( response)?|ypt0(/is)?|(residual )?dcis( only)?",
    "concentric": r"concentric( shrinkage)?",
    "poor": r"(diffuse|multifocal|multicentric)( shrinkage)?|sd|pd|(stable|progressive)( disease)?"
    r"|progression",
}


class PathologyError(ValueError):
    """A pathology cell is unparsable."""

    def __init__(self, key: str, expected: str) -> None:
        super().__init__(f"expected {expected}")
        self.key = key


def _parse_grade(row: PathologyRow, key: str, grades: range) -> int:
    match = re.fullmatch(r"(?:grade|trg|g)? ?(\d)(?:[.,]0)?", row[key].lower())
    if not match or int(match[1]) not in grades:
        raise PathologyError(key, f"a grade from {grades[0]} to {grades[-1]}")
    return int(match[1])


def _parse_tnm_category(row: PathologyRow, key: str) -> int:
    """Parse a T or N category as an integer. In situ disease and isolated tumor cells are 0."""
    match = re.fullmatch(
        r"y?[cp]?[tn]? ?([0-4]|is)(?:[.,]0|[a-d]|mi|/is| ?\(.*\))?", row[key].lower()
    )
    if not match:
        raise PathologyError(key, "a TNM category such as T2 or N1a")
    return 0 if match[1] == "is" else int(match[1])


def _parse_shrinkage_pattern(row: PathologyRow) -> str:
    for category, pattern in _SHRINKAGE_PATTERNS.items():
        if re.fullmatch(pattern, row["shrinkage_pattern"].lower()):
            return category
    raise PathologyError(
        "shrinkage_pattern", "pCR, concentric, diffuse, multifocal, stable or progressive"
    )


def _has_positive_nodes(row: PathologyRow) -> bool:
    if not (match := re.fullmatch(r"(\d{1,2})(?:[.,]0| ?/ ?\d+)?", row["positive_nodes"])):
        raise PathologyError("positive_nodes", "a number of nodes")
    return int(match[1]) > 0


def _has_axillary_response(row: PathologyRow) -> bool:
    """Return whether ypN is 0 or micrometastatic, the paper's definition of complete response."""
    return _parse_tnm_category(row, "ypn") == 0 or bool(re.search(r"1 ?\(?mi", row["ypn"].lower()))


def _derive_rectal_stage(row: PathologyRow, t_key: str, n_key: str) -> int:
    """Return the AJCC stage of non-metastatic rectal cancer."""
    return (
        3 if _parse_tnm_category(row, n_key) else (0, 1, 1, 2, 2)[_parse_tnm_category(row, t_key)]
    )


def _is_smith_complete(row: PathologyRow) -> bool:
    return _parse_grade(row, "smith_grade", range(1, 6)) == 5


def _classify_regression(row: PathologyRow) -> tuple[bool, bool]:
    """Return (is good response, is complete response) for the tumor regression grade."""
    grades, good_grades, complete_grade = TRG_SCALES[row["scale"]]
    grade = _parse_grade(row, "trg", grades)
    return grade in good_grades, grade == complete_grade


class EndpointDerivation(NamedTuple):
    columns: tuple[str, ...]
    rule: Callable[[PathologyRow], bool]
    description: str


class EndpointDefinition(NamedTuple):
    label: str
    definition: str
    organ: str | None
    derivations: tuple[EndpointDerivation, ...] = ()


ENDPOINTS = {
    "pcr": EndpointDefinition(
        "pathological complete response",
        "No invasive tumour left at surgery.",
        None,
        (
            EndpointDerivation(("smith_grade",), _is_smith_complete, "Smith grade 5"),
            EndpointDerivation(
                ("shrinkage_pattern",),
                lambda r: _parse_shrinkage_pattern(r) == "complete",
                "ypT0/is",
            ),
            EndpointDerivation(
                ("trg",), lambda r: _classify_regression(r)[1], "complete regression"
            ),
            EndpointDerivation(
                ("ypt", "ypn"),
                lambda r: _derive_rectal_stage(r, "ypt", "ypn") == 0,
                "ypT0/is with ypN0",
            ),
        ),
    ),
    "pcrn": EndpointDefinition(
        "complete response in breast and axilla",
        "No invasive tumour left in the breast, and at most micrometastases in the nodes.",
        "breast",
        (
            EndpointDerivation(
                ("smith_grade", "ypn"),
                lambda r: _is_smith_complete(r) & _has_axillary_response(r),
                "Smith grade 5 with ypN0 or ypN1mi",
            ),
            EndpointDerivation(
                ("smith_grade", "positive_nodes"),
                lambda r: _is_smith_complete(r) & (not _has_positive_nodes(r)),
                "Smith grade 5 with no positive node",
            ),
        ),
    ),
    "shrinkage_type": EndpointDefinition(
        "favourable (type 1) shrinkage",
        "Complete response or concentric shrinkage at surgery.",
        "breast",
        (
            EndpointDerivation(
                ("shrinkage_pattern",),
                lambda r: _parse_shrinkage_pattern(r) != "poor",
                "pCR or concentric",
            ),
        ),
    ),
    "node_positive": EndpointDefinition(
        "lymph node metastasis",
        "At least one regional node holds tumour.",
        None,
        (
            EndpointDerivation(
                ("positive_nodes",), _has_positive_nodes, "one or more positive nodes"
            ),
            EndpointDerivation(
                ("pn",), lambda r: _parse_tnm_category(r, "pn") > 0, "pN1 or higher"
            ),
        ),
    ),
    "good_response": EndpointDefinition(
        "good response to chemoradiotherapy",
        "Dworak grade 3 or 4, Mandard grade 1 or 2, or AJCC grade 0 or 1.",
        "rectum",
        (
            EndpointDerivation(
                ("trg",), lambda r: _classify_regression(r)[0], "the regression grade"
            ),
        ),
    ),
    "down_staging": EndpointDefinition(
        "down-staging",
        "A lower stage at surgery than before treatment.",
        "rectum",
        (
            EndpointDerivation(
                ("ct", "cn", "ypt", "ypn"),
                lambda r: (
                    _derive_rectal_stage(r, "ypt", "ypn") < _derive_rectal_stage(r, "ct", "cn")
                ),
                "ypT and ypN against cT and cN",
            ),
        ),
    ),
    "progression": EndpointDefinition("progression", "The disease progressed or came back.", None),
}
# Alternative endpoint names. A grade column maps to the endpoint that its paper derives from it.
ENDPOINT_ALIASES = (
    dict.fromkeys(("smith_grade", "smith", "miller_payne", "miller_payne_grade"), "pcr")
    | dict.fromkeys(("shrinkage", "shrinkage_pattern"), "shrinkage_type")
    | dict.fromkeys(("node_status", "nodes", "positive_nodes", "pn"), "node_positive")
    | {"trg": "good_response", "downstaging": "down_staging"}
)


def normalize_pathology_key(key: str) -> str:
    """Return the canonical name of column `key`: trg for dworak_trg, smith_grade for smith."""
    tokens = set(key.split("_"))
    if tokens & {"trg", *TRG_SCALE_ALIASES} - {"ajcc", "cap"} or "regression_grade" in key:
        return "trg"
    if key in ("smith", "miller_payne", "miller_payne_grade"):
        return "smith_grade"
    return key.removesuffix("_stage") if re.fullmatch(r"y?[cp][tn]_stage", key) else key
