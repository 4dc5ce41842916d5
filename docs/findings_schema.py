"""Render the reference page of `findings.json` from the record classes and their comments."""

import inspect
import re
from datetime import date
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from docs.tables import format_table
from pipelines.findings import SUMMARY_EXCLUDED_FIELDS, Findings, FrozenRecord
from pipelines.measurements.quantities import QUANTITIES

INTRODUCTION = """\
# findings.json

`prognode replay` writes this file for each study. It is one [Findings](#findings) object, with the
further field `notice`, the research-use statement. A prediction omits its null fields. Releases may
add fields. Lesion numbers may have gaps, so do not use them as indexes. [Methods](methods.md)
defines the values.
"""
FIELD_COMMENT = re.compile(r"^((?:    # .*\n)+)    (\w+):", re.MULTILINE)
JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    date: "ISO date",
    NoneType: "null",
}


def format_type(annotation: Any, records: list[type[FrozenRecord]]) -> str:
    """Return the JSON type of `annotation`, and append each new record class to `records`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in JSON_TYPES:
        return JSON_TYPES[annotation]
    if origin is Literal:
        return ", ".join(f'`"{value}"`' for value in arguments)
    if origin is tuple:
        length = "" if arguments[-1] is ... else f"{len(arguments)} × "
        return f"array of {length}{format_type(arguments[0], records)}"
    if origin is dict:
        return f"object of {format_type(arguments[1], records)}"
    if arguments:
        return " or ".join(format_type(argument, records) for argument in arguments)
    if annotation not in records:
        records.append(annotation)
    return f"[{annotation.__name__}](#{annotation.__name__.lower()})"


def read_field_comments(record: type[FrozenRecord]) -> dict[str, str]:
    return {
        name: " ".join(comment.replace("# ", "").replace("None", "null").split())
        for comment, name in FIELD_COMMENT.findall(inspect.getsource(record))
    }


def render_findings_schema() -> str:
    sections = [INTRODUCTION]
    records: list[type[FrozenRecord]] = [Findings]
    # format_type appends the nested records during the iteration.
    for record in records:
        comments = read_field_comments(record)
        items = "".join(
            f"- `{name}` ({format_type(field.annotation, records)})"
            + (f": {comments[name]}\n" if name in comments else "\n")
            for name, field in record.model_fields.items()
            if name not in SUMMARY_EXCLUDED_FIELDS.get(record, ())
        )
        summary = f"{record.__doc__}\n\n" if record.__doc__ else ""
        sections.append(f"## {record.__name__}\n\n{summary}{items}")
    quantities = [(f"`{name}`", item.label, item.unit) for name, item in QUANTITIES.items()]
    sections.append(f"## Measurements\n\n{format_table('Name, Quantity, Unit', quantities)}")
    return "\n".join(sections)
