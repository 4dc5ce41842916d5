"""Fixed categories for free-text reasons, which can quote a date or a series description."""

import re
from functools import lru_cache

OTHER_CAUSE = "other"

# Each table maps a category to its label and pattern. The first match wins.
_NOT_ASSESSED_CAUSES = {
    "node-failure": ("Failure of the node", r"^The (analysis|report) failed"),
    "other-examination": ("Not breast or rectal MRI", r"^This is not an? "),
    "unknown-body-part": ("Body part unclear", r"^The headers |^Nothing says that"),
    "retracted": ("Images withdrawn", r"^The hospital has withdrawn"),
    "identity": ("Patient or study mixed up", r"disagree about|belong to \d+ studies"),
    "no-contrast": ("No contrast seen", r"No contrast is seen"),
    "positioning": ("Orientation or coverage", r"orientation in the|remaining slices|No breast"),
    "gain": ("Gain changed", r"The gain differs"),
    "unreadable": ("Unreadable files", r"no readable|cannot be (read|opened|decoded)|cut short"),
    "missing-images": ("Images missing", r"missing (from|or repeated)|Only \d+ of|single slice"),
    "missing-series": ("Series or phase missing", r"(DCE|phase|T2) is missing|needs a phase"),
    "segmentation": ("Tumour outline missing or unusable", r"\bSEG\b"),
    "geometry": ("Irregular geometry", r"matrix|orientations|no valid|The slices of|is repeated"),
}
_WITHHELD_CAUSES = {
    "no-cancer": ("No cancer on file", r"^No cancer is on file"),
    "missing-input": ("Input missing", r"^Missing |have not been extracted|no lesion to"),
    "not-applicable": (
        "Model does not apply",
        r"^This model (applies|was trained on gen)|plane|tracer",
    ),
    "out-of-range": ("Unlike the training data", r"far from the|implausible|seen in training"),
}
CAUSE_LABELS = {
    name: label for name, (label, _) in (_NOT_ASSESSED_CAUSES | _WITHHELD_CAUSES).items()
} | {OTHER_CAUSE: "Other"}


@lru_cache(maxsize=1024)
def classify_not_assessed_reason(reason: str) -> str:
    return _find_cause(_NOT_ASSESSED_CAUSES, reason)


@lru_cache(maxsize=1024)
def classify_withheld_reason(reason: str) -> str:
    return _find_cause(_WITHHELD_CAUSES, reason)


def _find_cause(causes: dict[str, tuple[str, str]], reason: str) -> str:
    matches = (name for name, (_, pattern) in causes.items() if re.search(pattern, reason))
    return next(matches, OTHER_CAUSE)
