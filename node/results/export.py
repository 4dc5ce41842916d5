"""Copies of a result that open without DICOM software."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from pydicom import dcmread

from models.files import write_atomically
from node.results.objects import ResultObject
from node.results.pdf import build_pdf
from pipelines.findings import Findings


def export_pdf(
    findings: Findings, version: int, objects: Sequence[ResultObject], path: Path
) -> None:
    """Write the Encapsulated PDF in `objects` to `path`, or build one if there is none."""
    if instance := next((dcmread(item.path) for item in objects if item.kind == "pdf"), None):
        document = instance.EncapsulatedDocument[: instance.EncapsulatedDocumentLength]
    else:
        document = build_pdf(findings, version)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(document)


def export_summary_png(objects: Sequence[ResultObject], path: Path) -> None:
    """Write the overview page of the summary in `objects` to `path`."""
    page = dcmread(next(item.path for item in objects if item.kind == "summary"))
    image = Image.frombytes("RGB", (page.Columns, page.Rows), page.PixelData)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, "PNG", compress_level=1)
