"""Rendering of the settings models as a commented `config.toml` and as Markdown."""

import textwrap
from collections.abc import Iterator
from typing import Any, get_origin

import tomli_w
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from node.config.loader import Config, get_section_type

CONFIG_HEADER = """\
# Prognode's settings, each at its default. `prognode check` tests this file.
# Relative paths start from this file's directory.
"""


def render_default_config() -> str:
    return CONFIG_HEADER + "\n".join(_render_section(Config, "")) + "\n"


def render_reference_tables() -> str:
    """Render one Markdown table for each config section."""
    return "\n".join(_render_reference_section(Config, ""))


def _is_list_field(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (tuple, list)


def _get_default(field: FieldInfo) -> Any:
    if field.is_required():
        return None
    return to_jsonable_python(field.get_default(call_default_factory=True), exclude_none=True)


def _format_comment(text: str | None) -> list[str]:
    return textwrap.wrap(text or "", 98, initial_indent="# ", subsequent_indent="# ")


def _format_inline_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_format_inline_value(item) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(_format_assignment(key, item) for key, item in value.items())}}}"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").strip()


def _format_assignment(key: str, value: Any) -> str:
    quoted_key = tomli_w.dumps({key: 0}).removesuffix(" = 0\n")
    return f"{quoted_key} = {_format_inline_value(value)}"


def _render_section(section: type[BaseModel], prefix: str) -> Iterator[str]:
    # TOML requires a table's keys to precede its sub-tables.
    tables: list[str] = []
    for name, field in section.model_fields.items():
        default, path = _get_default(field), prefix + name
        subsection = get_section_type(field.annotation)
        heading = ["", *_format_comment(field.description)]
        if subsection and _is_list_field(field):
            tables += [*heading, *_render_table_array(subsection, path, field)]
        elif subsection:
            tables += [*heading, f"[{path}]", *_render_section(subsection, f"{path}.")]
        elif isinstance(default, dict):
            tables += [
                *heading,
                f"[{path}]",
                *(_format_assignment(*item) for item in default.items()),
            ]
        else:
            yield from _format_comment(field.description)
            example = field.examples[0] if field.examples else "…"
            yield (
                f"# {_format_assignment(name, example)}"
                if default is None
                else _format_assignment(name, default)
            )
    yield from tables


def _render_table_array(item_type: type[BaseModel], path: str, field: FieldInfo) -> Iterator[str]:
    for values in _get_default(field):
        yield f"[[{path}]]"
        yield from (_format_assignment(*item) for item in values.items())
    for index, example in enumerate(field.examples[0] if field.examples else ()):
        yield from ("#", f"# [[{path}]]")
        for name, item_field in item_type.model_fields.items():
            # The first example lists every setting; later ones list only their overrides.
            value = example.get(name, None if index else _get_default(item_field))
            if not index:
                yield from (f"# {line}" for line in _format_comment(item_field.description))
            if value is not None:
                yield f"# {_format_assignment(name, value)}"
            elif not index:
                placeholder = item_field.examples[0] if item_field.examples else "…"
                yield f"# # {_format_assignment(name, placeholder)}"


def _render_reference_section(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if not (subsection := get_section_type(field.annotation)):
            continue
        title = f"[[{prefix}{name}]]" if _is_list_field(field) else f"[{prefix}{name}]"
        yield from (f"## `{title}`", "", field.description or "", "")
        rows = [
            _format_reference_row(key, setting)
            for key, setting in subsection.model_fields.items()
            if not get_section_type(setting.annotation)
        ]
        if rows:
            yield from ("| Setting | Default | Meaning |", "|---|---|---|", *rows, "")
        yield from _render_reference_section(subsection, f"{prefix}{name}.")


def _format_reference_row(name: str, field: FieldInfo) -> str:
    default = _get_default(field)
    if default is None:
        default_text = "required" if field.is_required() else "not set"
    elif isinstance(default, dict) and default:
        default_text = "see `config.toml`"
    else:
        default_text = f"`{_format_inline_value(default)}`"
    return f"| `{name}` | {default_text} | {(field.description or '').replace('|', '&#124;')} |"
