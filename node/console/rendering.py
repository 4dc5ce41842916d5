"""Jinja template rendering with autoescaping."""

from datetime import datetime
from urllib.parse import quote

from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from node import __version__, text
from node.console import wording
from node.results import sections
from pipelines.findings import RESEARCH_NOTICE


def get_study_url(study_uid: str) -> str:
    return f"/studies/{quote(study_uid, safe='')}"


def _format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M")


def _format_display_name(name: str) -> str:
    """Format the PN value `name` family name first, with all its component groups."""
    name_groups = []
    for group in name.split("="):
        family_name, _, given_names = group.partition("^")
        name_groups.append(
            ", ".join(filter(None, (family_name, given_names.replace("^", " ").strip())))
        )
    return " · ".join(filter(None, name_groups)) or "No name"


_templates = Environment(
    loader=PackageLoader("node.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "timestamp": _format_timestamp,
    "person_name": _format_display_name,
    "study_url": get_study_url,
    "for_reader": wording.format_for_reader,
    "duration": wording.format_duration,
    "upper_first": text.capitalize_first_word,
}
_templates.globals |= {
    "report_text": text,
    "report_sections": sections,
    "wording": wording,
    "notice": RESEARCH_NOTICE,
    "release": __version__,
}


def render_to_string(template: str, **template_values: object) -> str:
    return _templates.get_template(template).render(template_values)


def render_template(
    template: str, status_code: int = 200, **template_values: object
) -> HTMLResponse:
    return HTMLResponse(render_to_string(template, **template_values), status_code)
