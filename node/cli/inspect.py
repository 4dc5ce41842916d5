"""`prognode inspect`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from models.errors import PrognodeError
from node.cli.options import JsonOption, OptionalConfigOption, load_optional_config

app = typer.Typer()


@app.command()
def inspect(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", exists=True, help="DICOM files or directories."),
    ],
    as_json: JsonOption = False,
    export: Annotated[
        Path | None,
        typer.Option(metavar="DIR", file_okay=False, help="Write the volumes as NIfTI files."),
    ] = None,
    config: OptionalConfigOption = None,
) -> None:
    """Show each series' role, the pipeline that would run and what is missing.

    Example: prognode inspect exports/study-17 --export volumes
    """
    from pipelines.dicom.series import find_studies
    from pipelines.options import AnalysisSettings
    from pipelines.study.inspection import describe_study, export_volumes, format_study_report
    from pipelines.study.reader import read_study

    settings = (
        node_config.analysis
        if (node_config := load_optional_config(config))
        else AnalysisSettings()
    )
    studies = find_studies(paths)
    if not studies:
        raise PrognodeError(f"No DICOM study was found in {', '.join(map(str, paths))}.")
    reports: list[dict[str, Any]] = []
    for files in studies.values():
        study = read_study(files, settings)
        reports.append(describe_study(study, settings))
        if export is not None:
            reports[-1] |= export_volumes(study, export)
    if as_json:
        print(json.dumps({"studies": reports}, indent=2))
    else:
        print("\n\n".join(map(format_study_report, reports)))
    if failures := [failure for report in reports for failure in report.get("not_exported", ())]:
        raise PrognodeError(f"Some volumes were not exported. {' '.join(failures)}")
