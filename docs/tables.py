"""Fill in the tables of the conformance statement from the code."""

import re
from collections.abc import Iterable
from pathlib import Path

from pydicom.uid import UID

from models.bundle.storage import MAX_BUNDLE_FILE_BYTES
from models.clinical.notation import MAX_RESULT_LENGTH
from models.tables.formats import MAX_CELLS, MAX_TABLE_BYTES
from node import errors
from node.config.network import MEGABYTE
from node.console.request_policy import MAX_FORM_BYTES
from node.hl7.oru_parser import MAX_RESULTS_PER_VARIABLE
from node.hl7.parser import HL7_ENCODINGS, MAX_SEPARATORS
from node.network import instance
from node.network.dicomweb import MAX_PAGE_BYTES
from node.network.dimse import upper_layer
from node.network.dimse.query_retrieve import STUDY_ROOT_FIND, STUDY_ROOT_GET, STUDY_ROOT_MOVE
from node.network.dimse.receiver import MAX_COMMAND_BYTES
from node.network.query import STUDY_KEYS
from node.network.retrieval import MAX_MATCHES
from node.network.scanner import MAX_ELEMENTS
from node.network.sop_classes import (
    ANALYZED_SOP_CLASSES,
    AUXILIARY_SOP_CLASSES,
    LOSSLESS_SYNTAXES,
    RESULT_SOP_CLASSES,
    VERIFICATION,
    get_sop_class_name,
)
from node.network.tcp import MAX_PENDING_CONNECTIONS
from pipelines.dicom import instances
from pipelines.dicom.parser import MAX_DECODED_BYTES, MAX_SEQUENCE_DEPTH
from pipelines.features import parameters

PAGES = [Path(__file__).parent / "conformance.md"]
TABLE_PLACEHOLDER = re.compile(r"(<!-- table: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def format_table(header: str, rows: Iterable[Iterable[object]]) -> str:
    names = header.split(", ")
    lines = [names, ["---"] * len(names), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def format_list(values: Iterable[str]) -> str:
    return ", ".join(f"`{value}`" for value in values) + "\n"


def describe_uid(uid: UID) -> tuple[str, str]:
    return get_sop_class_name(uid), uid


def build_tables() -> dict[str, str]:
    sent = RESULT_SOP_CLASSES
    refusals = (errors.StorageFailureError, *errors.StorageFailureError.__subclasses__())
    return {
        "services": format_table(
            "SOP class, UID, SCU, SCP",
            [
                (*describe_uid(VERIFICATION), "Yes", "Yes"),
                *(
                    (*describe_uid(uid), "Yes" if uid in sent.values() else "No", "Yes")
                    for uid in dict.fromkeys((*ANALYZED_SOP_CLASSES, *sent.values()))
                ),
                ("Any other storage class, private ones too", "", "No", "Yes"),
                *(
                    (*describe_uid(uid), "Yes", "No")
                    for uid in (STUDY_ROOT_FIND, STUDY_ROOT_MOVE, STUDY_ROOT_GET)
                ),
            ],
        ),
        "implementation": format_table(
            "Item, Value",
            [
                ("Implementation Class UID", instance.IMPLEMENTATION_CLASS_UID),
                ("Implementation Version Name", instance.IMPLEMENTATION_VERSION_NAME),
                ("Longest PDU received", f"{upper_layer.MAX_PDU_LENGTH:,} bytes"),
            ],
        ),
        "syntaxes": format_table("Transfer syntax, UID", map(describe_uid, LOSSLESS_SYNTAXES)),
        "statuses": format_table(
            "Status, Kind in logs and metrics, Meaning",
            sorted(
                (f"{kind.status:04X}", f"`{kind.kind}`", (kind.__doc__ or "").splitlines()[0])
                for kind in refusals
                if "status" in vars(kind)
            ),
        ),
        "results": format_table(
            "Name in `objects`, SOP class",
            [(f"`{kind}`", get_sop_class_name(uid)) for kind, uid in sent.items()],
        ),
        "keys": format_list(STUDY_KEYS),
        "companions": format_list(AUXILIARY_SOP_CLASSES),
        "hl7 encodings": format_list(HL7_ENCODINGS),
        "limits": format_table(
            "Input, Limit",
            [
                ("Decoded pixels of one file", f"{MAX_DECODED_BYTES // MEGABYTE:,} MB"),
                ("Frames in one file", f"{instances.MAX_FRAMES:,}"),
                ("Sequence nesting in a file", MAX_SEQUENCE_DEPTH),
                ("A table, also once unpacked", f"{MAX_TABLE_BYTES // MEGABYTE:,} MB"),
                ("Cells in a table", f"{MAX_CELLS:,}"),
                ("Separators in an HL7 message", f"{MAX_SEPARATORS:,}"),
                ("Results of one variable in an HL7 message", MAX_RESULTS_PER_VARIABLE),
                ("A clinical value", f"{MAX_RESULT_LENGTH} characters"),
                ("A file of a model bundle", f"{MAX_BUNDLE_FILE_BYTES // MEGABYTE} MB"),
                ("A PyRadiomics parameter file", f"{parameters.MAX_FILE_BYTES:,} bytes"),
                ("A form sent to the console", f"{MAX_FORM_BYTES // 1024} kB"),
                ("Elements and items in one object", f"{MAX_ELEMENTS:,}"),
                ("One PDU", f"{upper_layer.MAX_TOLERATED_PDU_LENGTH // MEGABYTE} MB"),
                ("One DIMSE command", f"{MAX_COMMAND_BYTES // 1024} kB"),
                (
                    "A DIMSE message other than C-STORE",
                    f"{upper_layer.MAX_MESSAGE_BYTES // MEGABYTE} MB",
                ),
                ("Connections with no request yet", MAX_PENDING_CONNECTIONS),
                ("Matches to one C-FIND or QIDO-RS search", f"{MAX_MATCHES:,}"),
                ("One page of QIDO-RS matches", f"{MAX_PAGE_BYTES // MEGABYTE} MB"),
            ],
        ),
    }


def render_pages() -> dict[Path, str]:
    tables = build_tables()
    return {
        page: TABLE_PLACEHOLDER.sub(
            lambda match: match[1] + tables[match[2]] + match[3], page.read_text("utf-8")
        )
        for page in PAGES
    }
