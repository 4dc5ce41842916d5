"""`prognode replay`, `prognode cohort` and `prognode evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from node.cli.batch_options import (
    BatchOptions,
    ClinicalOption,
    ManifestSourcesArgument,
    ManifestUse,
    SourcesArgument,
    add_batch_options,
    create_option,
    execute_run,
    open_run,
    print_plan,
    require_output_path,
)
from pipelines.catalog import Organ

DEFAULT_COHORT_PATH = Path("cohort.csv")
# The organ of a manifest's rows, where the feature set implies one.
_FEATURE_SET_ORGANS: dict[str, Organ] = {
    "shrinkage": "breast",
    "cad-pcr": "breast",
    "nodes": "breast",
    "rectal": "rectum",
}

app = typer.Typer()


@app.command()
@add_batch_options
def replay(
    options: BatchOptions,
    sources: SourcesArgument,
    out: Annotated[Path | None, create_option("Gets a directory for each study.", "DIR")] = None,
    clinical: ClinicalOption = None,
    send: Annotated[
        bool, create_option("Send the results to PACS and RIS.", None, "--send")
    ] = False,
) -> None:
    """Analyse archived studies as the live node would. Run it again to resume.

    Example: prognode replay /archive --out results --clinical receptors.csv
    """
    out = require_output_path(out, options.dry_run)
    with open_run(
        options, sources, "node.workflow.publication", "node.scoring.score", clinical_path=clinical
    ) as (
        run,
        has_node_config,
    ):
        from models.registry import ModelRegistry
        from node.batch.replay import TABLE_NAME, ReplayJob

        if options.dry_run:
            return print_plan(run)
        registry = ModelRegistry(
            run.config.node.data_dir.resolve() / "models" if has_node_config else None
        )
        succeeded = execute_run(run, ReplayJob(out, run.config, registry, send))
    print(f"Results are in {out}; {out / TABLE_NAME} lists them.")
    raise typer.Exit(0 if succeeded else 1)


@app.command()
@add_batch_options
def cohort(
    options: BatchOptions,
    sources: ManifestSourcesArgument,
    features: Annotated[
        str, create_option("A feature set, or a PyRadiomics parameter file.", "SET")
    ],
    out: Annotated[
        Path | None, create_option("A .csv or .parquet file. Default: cohort.csv.", "TABLE")
    ] = None,
    clinical: ClinicalOption = None,
    real_ids: Annotated[bool, create_option("Write real identifiers.", None, "--real-ids")] = False,
    key: Annotated[
        Path | None, create_option("The pseudonyms' key; made if absent.", "FILE")
    ] = None,
    keep: Annotated[
        list[str] | None, create_option("Also write this column. May be repeated.", "COLUMN")
    ] = None,
    perturb: Annotated[
        int, create_option("Add rows from this many perturbed masks.", "COUNT", min=0, max=20)
    ] = 0,
    work_dir: Annotated[
        Path | None,
        create_option("Holds real identifiers, to resume. Default: ~/.config/prognode.", "DIR"),
    ] = None,
) -> None:
    """Build a table to train on, with a row for each lesion and visit. Run it again to resume.

    Example: prognode cohort /archive --features cad-pcr --clinical outcomes.xlsx --out cohort.csv
    """
    table_path, user_directory = out or DEFAULT_COHORT_PATH, Path(typer.get_app_dir("prognode"))
    _refuse_overwrite(table_path, [*sources, *filter(None, [clinical])])
    with open_run(
        options,
        sources,
        "pipelines.features.extraction",
        clinical_path=clinical,
        manifest_use=ManifestUse(_FEATURE_SET_ORGANS.get(features.strip().lower()), True),
    ) as (run, _):
        from node.batch.cohort import CohortJob
        from node.batch.pseudonyms import Pseudonymizer
        from pipelines.features.sets import load_feature_set

        feature_set = load_feature_set(features, run.config.analysis)
        if options.dry_run:
            return print_plan(run)
        key = key or user_directory / "pseudonym.key"
        job = CohortJob(
            table_path,
            work_dir or user_directory / "cohorts",
            feature_set,
            run.config,
            run.patient_loader.tables,
            None if real_ids else Pseudonymizer(key),
            keep or (),
            perturb,
        )
        if not out and table_path.exists() and not job.work_directory.exists():
            raise typer.BadParameter(f"it is needed, as {table_path} exists", param_hint="--out")
        succeeded = execute_run(run, job)
    print(
        f"Wrote {table_path}, with {job.lesion_row_count} lesion rows. Outlines: "
        f"{job.contact_sheet_directory}"
    )
    if not real_ids:
        print(f"Identifiers are pseudonyms. Keep their key, {key}, to yourself.")
    print(f"{job.work_directory} has real identifiers, to resume from. It may be deleted.")
    if excluded_names := job.extra_columns.excluded_names:
        print(f"Left out, as they could identify a patient: {', '.join(excluded_names)}")
        print("--keep COLUMN keeps one that cannot.")
    for name, column in job.extra_columns.output_names.items():
        if column != name:
            print(f"Your column {name} is {column}, as the table has a {name} of its own.")
    raise typer.Exit(0 if succeeded else 1)


@app.command()
@add_batch_options
def evaluate(
    options: BatchOptions,
    sources: ManifestSourcesArgument,
    out: Annotated[Path | None, create_option("Gets cases.csv and report.html.", "DIR")] = None,
    partial: Annotated[
        bool, create_option("Score only the slices that a reference marks.", None, "--partial")
    ] = False,
) -> None:
    """Compare automatic masks with reference masks: tumour SEGs, or a manifest's.

    Example: prognode evaluate cases.csv --out evaluation
    """
    out = require_output_path(out, options.dry_run)
    with open_run(options, sources, "pipelines.evaluation.case", manifest_use=ManifestUse()) as (
        run,
        _,
    ):
        from node.batch.evaluation import REPORT_NAME, TABLE_NAME, EvaluationJob
        from pipelines.evaluation.summary import format_headline

        if options.dry_run:
            return print_plan(run)
        _refuse_overwrite(out / TABLE_NAME, sources)
        job = EvaluationJob(out, run.config, partial)
        succeeded = execute_run(run, job)
    print(format_headline(job.summary))
    print(f"Wrote {out / TABLE_NAME} and {out / REPORT_NAME}.")
    raise typer.Exit(0 if succeeded else 1)


def _refuse_overwrite(output_path: Path, input_paths: Sequence[str | Path]) -> None:
    for path in input_paths:
        if Path(path).resolve() == output_path.resolve():
            raise typer.BadParameter(f"it would overwrite {path}", param_hint="--out")
