"""The `monitor` command."""

from pathlib import Path
from typing import Annotated

import typer

from models.errors import ClinicalError, PrognodeError
from node.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, open_node_store

app = typer.Typer()


@app.command()
def monitor(
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only studies of this date or later.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="REPORT.html", help="The report to write.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Report results, readers' decisions and input drift, by month and by scanner.

    Example: prognode monitor --since 2026-01-01 --out monitoring.html
    """
    from models.clinical.dates import parse_date
    from node.monitoring.summary import build_monitoring_report

    if not (out or as_json):
        raise typer.BadParameter("Give --out, --json or both.")
    try:
        first_date = parse_date(since) if since else None
    except ClinicalError:
        raise typer.BadParameter("Write the date as 2026-01-31.", param_hint="--since") from None
    with open_node_store(config, create=False) as store:
        report = build_monitoring_report(store, first_date)
    if out:
        from node.console.monitoring_page import render_monitoring_file

        _write_report(out, render_monitoring_file(report))
    print(report.to_json() if as_json else f"Studies in {out}: {report.total.study_count}.")


def _write_report(path: Path, html: str) -> None:
    from models.files import write_atomically

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise PrognodeError(f"{path} cannot be written: {error.strerror}.") from None
