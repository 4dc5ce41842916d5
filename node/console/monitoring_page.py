"""The monitoring page, and the same content as a self-contained file."""

import time
from datetime import date
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import BeforeValidator

from node.console.dependencies import AuthenticatedContext
from node.console.rendering import render_to_string
from node.monitoring import drift
from node.monitoring.causes import CAUSE_LABELS
from node.monitoring.summary import MonitoringReport, build_monitoring_report

router = APIRouter()

# A date field that is left empty submits an empty string.
OptionalDate = Annotated[date | None, BeforeValidator(lambda text: text or None), Query()]


@router.get("/monitoring")
def get_monitoring_page(context: AuthenticatedContext, since: OptionalDate = None) -> Response:
    report = build_monitoring_report(context.store, since)
    return context.render_page("monitoring.html", **_build_template_values(report))


def render_monitoring_file(report: MonitoringReport) -> str:
    return render_to_string(
        "monitoring_file.html",
        stylesheet=files("node.console").joinpath("static/console.css").read_text(encoding="utf-8"),
        created_at=time.time(),
        **_build_template_values(report),
    )


def _build_template_values(report: MonitoringReport) -> dict[str, Any]:
    return {"report": report, "cause_labels": CAUSE_LABELS, "drift_rules": drift}
