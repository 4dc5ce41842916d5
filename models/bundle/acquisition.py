"""The acquisition details that are never inputs, but restrict the images that a model scores."""

import re
from collections.abc import Iterable, Mapping

from models.bundle.card import ModelCard

# By column: the names of the inputs that depend on it.
_DEPENDENT_NAME_PATTERNS = {
    "plane": re.compile(r"wavelet|lbp.?2d|shape2d|maximum2ddiameter|in_plane_", re.IGNORECASE),
    "tracer": re.compile(r"^(baseline_)?(pet|suv|mtv|tlg)_", re.IGNORECASE),
}


def find_dependent_inputs(card: ModelCard) -> dict[str, list[str]]:
    """Map each acquisition column that inputs of `card` depend on to the names of those inputs."""
    definition = (card.feature_set and card.feature_set.definition) or {}
    sections = (definition.get("setting"), *(definition.get("imageType") or {}).values())
    is_slice_wise = any(section and section.get("force2D") for section in sections)
    names_by_column = {
        column: [
            model_input.name
            for model_input in card.inputs
            if pattern.search(model_input.name)
            or (column == "plane" and is_slice_wise and model_input.source == "feature")
        ]
        for column, pattern in _DEPENDENT_NAME_PATTERNS.items()
    }
    return {column: names for column, names in names_by_column.items() if names}


def format_acquisition_level(values: Iterable[object]) -> str:
    """Join `values` as a label in which case, spacing and 3 against 3.0 make no difference."""
    text = " ".join(str(value) for value in values if value is not None).lower()
    return " ".join(
        re.sub(r"^(\d+)(?:[.,]0+|[.,](\d*[1-9])0*)$", _format_decimal, word)
        for word in text.split()
    )


def _format_decimal(match: re.Match[str]) -> str:
    return ".".join(filter(None, match.groups()))


def get_scanner_name(card: ModelCard, acquisition: Mapping[str, object]) -> str:
    return format_acquisition_level(map(acquisition.get, card.scanner_columns))


def get_acquisition_exclusion_reason(
    card: ModelCard, acquisition: Mapping[str, object]
) -> str | None:
    """Return why `card` does not apply to images with the `acquisition` columns, or None."""
    for column, levels in card.acquisition.items():
        if (level := format_acquisition_level([acquisition.get(column)])) not in levels:
            return (
                f"the model's inputs depend on the {column}, which was {' or '.join(levels)} in "
                f"training and is {level or 'not given'} here"
            )
    if card.scanners and (scanner := get_scanner_name(card, acquisition)) not in card.scanners:
        if not scanner:
            columns = ", ".join(card.scanner_columns)
            return f"the model is harmonised by scanner, and none is given ({columns})"
        return f"the model is harmonised by scanner, and has not seen the scanner {scanner}"
    return None


def build_acquisition_warnings(card: ModelCard) -> dict[str, str]:
    """Return a warning for each column that `card` depends on and does not record."""
    return {
        column: (
            f"{names[0]} depends on the {column}, and that of the training images is not recorded. "
            f"The model is valid for no other; train it on a table with a {column} column."
        )
        for column, names in find_dependent_inputs(card).items()
        if column not in card.acquisition
    }
