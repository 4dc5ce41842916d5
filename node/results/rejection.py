"""Withdrawal of superseded series: their names for the SR, and an IOCM rejection note."""

import re
from collections.abc import Sequence
from contextlib import suppress

import highdicom as hd
from pydicom import Dataset
from pydicom.filereader import read_partial
from pydicom.sr.coding import Code

from node.results.header import build_series_kwargs, build_source_stub
from node.results.objects import ResultObject

REJECTION_SERIES_NUMBER_BASE = 9400
_DOCUMENT_TITLE = Code("113001", "DCM", "Rejected for Quality Reasons")
_KIND_LABELS = {"sr": "report", "seg": "segmentation", "pdf": "PDF"}


def list_withdrawn_series(superseded: Sequence[ResultObject]) -> tuple[str, ...]:
    """Name the series of `superseded`, after those that its SRs had already withdrawn."""
    names = [name for item in superseded for name in item.withdrawn]
    first_instances = {item.series_uid: item for item in reversed(superseded)}
    names += map(_format_series_name, reversed(first_instances.values()))
    return tuple(dict.fromkeys(names))


def _format_series_name(item: ResultObject) -> str:
    """Name the series by number and version, or by UID if the file is deleted or unreadable.

    The number alone is ambiguous, since each version's SEG and subtraction series reuse it.
    """
    label = _KIND_LABELS.get(item.kind, item.kind)
    with suppress(Exception), item.path.open("rb") as file:
        header = read_partial(file, lambda tag, *_: tag.group > 0x0020)
        version = re.search(r"\bv\d+\b", header.SeriesDescription)
        description = f"{label} {version[0]}" if version else f"earlier {label}"
        return f"{header.SeriesNumber} ({description})"
    return f"{item.series_uid} ({label})"


def build_rejection_note(
    study_uid: str, superseded: Sequence[ResultObject], version: int
) -> Dataset:
    sources = []
    for item in superseded:
        source = build_source_stub(
            study_uid, item.series_uid, item.sop_class_uid, item.sop_instance_uid
        )
        if item.kind in ("summary", "subtraction", "kinetics", "seg"):
            # highdicom references a data set with these attributes as an image.
            source.Rows = source.Columns = 1
        sources.append(source)
    description = f"Superseded by v{version} - Prognode rejection note"
    return hd.ko.KeyObjectSelectionDocument(
        evidence=sources,
        content=hd.ko.KeyObjectSelection(_DOCUMENT_TITLE, sources, description=description),
        **build_series_kwargs(REJECTION_SERIES_NUMBER_BASE + version, description),
    )
