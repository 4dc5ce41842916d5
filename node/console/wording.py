"""Display text for radiologists, from text that also serves the command line and tables."""

import re
from typing import TYPE_CHECKING

from models.bundle.card import ModelCard, ModelInput
from models.bundle.description import MAX_LISTED_INPUTS, build_card_fields
from models.formatting import format_truncated_list
from node.text import capitalize_first_word, format_input_label

if TYPE_CHECKING:
    from pipelines.segmentation.segmenter import SegmenterCard

PIPELINE_LABELS = {
    "breast-mri": "breast MRI",
    "breast-pet-mri": "breast PET/MRI",
    "rectal-mri": "rectal MRI",
}
DELIVERY_KIND_LABELS = {
    "sr": "Report",
    "seg": "Outlines",
    "summary": "Summary image",
    "hl7": "HL7 message",
    "pdf": "PDF",
    "rejection": "Rejection note",
}
SEGMENTER_CHANNEL_LABELS = {
    "pre": "pre-contrast",
    "early": "early phase",
    "late": "late phase",
    "subtraction": "early subtraction",
    "t2": "T2",
}

_COMMAND_LINE_PATTERN = re.compile(r"`prognode\b|(?<![\w-])--[a-z]{2}")
_IDENTIFIER_PATTERN = re.compile(r"\b[a-z][a-z0-9]*(?:[_-][a-z0-9]+)*\b")


def format_for_reader(text: str) -> str:
    """Drop each clause that names a command or an option, and replace column names by labels."""
    sentences = map(_drop_command_line_clauses, re.split(r"(?<=[.?!]) +", text))
    plain_text = " ".join(filter(None, sentences)).replace("`", "")
    return _IDENTIFIER_PATTERN.sub(lambda match: _format_identifier(match[0]), plain_text)


def _format_identifier(name: str) -> str:
    label = PIPELINE_LABELS.get(name) or format_input_label(name)
    # A variable such as "neoadjuvant" is also an ordinary word, so only its spelling may change.
    return name if name.isalpha() and label.lower() != name else label


def _drop_command_line_clauses(sentence: str) -> str:
    if not _COMMAND_LINE_PATTERN.search(sentence):
        return sentence
    clauses = re.split(r"(?<=[,;:]) ", sentence)
    text = " ".join(clause for clause in clauses if not _COMMAND_LINE_PATTERN.search(clause))
    return f"{capitalize_first_word(text.rstrip(',;:.'))}." if text else ""


def format_input_name(name: str) -> str:
    """Return the label of a model input, also of a radiomic feature or a site's own column."""
    return format_input_label(name).replace("_", " ")


def build_reader_card_fields(card: ModelCard) -> list[tuple[str, str]]:
    """Return the (heading, text) pairs of `card` that concern a radiologist."""
    input_labels = list(map(_format_input, card.inputs))
    input_text = format_truncated_list(input_labels, MAX_LISTED_INPUTS) or "none"
    fields = (
        (heading, input_text if heading == "Inputs" else format_for_reader(text))
        for heading, text in build_card_fields(card)
        if heading not in ("Model", "Feature set")
    )
    return [
        (heading, capitalize_first_word(re.sub(r"(?<=[a-z])_(?=[a-z])", " ", text)))
        for heading, text in fields
        if text
    ]


def build_segmenter_fields(card: SegmenterCard) -> list[tuple[str, str]]:
    """Return the (heading, text) pairs of a segmenter's `card` that concern a radiologist."""
    channels = ", ".join(SEGMENTER_CHANNEL_LABELS[name] for name in card.channels)
    texts_by_heading = {
        "Outlines": (card.description or f"Tumours of the {card.organ}.",),
        "Inputs": (f"{channels[0].upper()}{channels[1:]}, at {card.spacing_mm:g} mm",),
        "Validation": card.figures or ("Its card reports none.",),
        "Limitations": card.limitations,
        "Trained on": card.training_data,
        "Source": card.licenses,
    }
    return [(heading, text) for heading, texts in texts_by_heading.items() for text in texts]


def _format_input(model_input: ModelInput) -> str:
    details = filter(
        None,
        (model_input.unit, " or ".join(model_input.levels), "optional" * model_input.may_impute),
    )
    detail_text = ", ".join(details)
    return format_input_name(model_input.name) + (f" ({detail_text})" if detail_text else "")


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"
