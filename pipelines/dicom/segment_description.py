"""The Segment Description of an automatic segment, which survives export by other tools."""

import re
from typing import NamedTuple

from pipelines.findings import Lesion
from pipelines.imaging.packing import compute_mask_checksum

_DESCRIPTION_PATTERN = re.compile(
    r"Automatic outline(?P<low> of low confidence)?(?: \((?P<confidence>[01](?:\.\d+)?)\))?, "
    r"checksum (?P<checksum>\w+)"
)


class AutomaticSegment(NamedTuple):
    checksum: str
    confidence: float | None
    is_low_confidence: bool


def describe_automatic_segment(lesion: Lesion) -> str:
    """Return a Segment Description that identifies the voxels even if the segmenter changes."""
    qualifier = " of low confidence" * lesion.low_confidence
    confidence = "" if lesion.confidence is None else f" ({lesion.confidence:.3f})"
    checksum = compute_mask_checksum(lesion.outline)
    return f"Automatic outline{qualifier}{confidence}, checksum {checksum}"


def parse_segment_description(description: str) -> AutomaticSegment | None:
    if not (match := _DESCRIPTION_PATTERN.search(description)):
        return None
    confidence = float(match["confidence"]) if match["confidence"] else None
    return AutomaticSegment(match["checksum"], confidence, bool(match["low"]))
