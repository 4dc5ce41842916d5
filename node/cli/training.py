"""Commands that train a model and score a table with it."""

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

from node.cli.model_options import (
    TARGET_HELP,
    IdOption,
    JoinOption,
    MapOption,
    ModelArgument,
    NameOption,
    OverwriteOption,
    PositiveOption,
    ScaleOption,
    SubgroupOption,
    TableArgument,
    TimeOption,
    TimeUnitOption,
    derive_model_name,
    open_registry,
    resolve_target,
)
from node.cli.options import OptionalConfigOption

app = typer.Typer()


@app.command()
def train(
    table: TableArgument,
    recipe: Annotated[
        str,
        typer.Option(metavar="NAME", help="shrinkage, cad-pcr, nodes, prognosis, rectal or auto."),
    ],
    target: Annotated[str, typer.Option(metavar="COLUMN", help=TARGET_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Directory for the bundle and report.")],
    id_column: IdOption = None,
    joins: JoinOption = None,
    mappings: MapOption = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Use a column that would be left out; repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out; repeatable.")
    ] = None,
    rounds: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, metavar="N", help="Rounds of validation [default: 3; cad-pcr 1]."
        ),
    ] = None,
    time: TimeOption = None,
    horizon: Annotated[
        float | None,
        typer.Option(min=0.01, metavar="YEARS", help="The time that the risk is given for."),
    ] = None,
    groups: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The columns to use, in named groups.")
    ] = None,
    test: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Other patients to test the model on.")
    ] = None,
    name: NameOption = None,
    positive: PositiveOption = None,
    trg_scale: ScaleOption = None,
    time_unit: TimeUnitOption = None,
    timing: Annotated[
        Literal["pre-treatment", "on-treatment", "pre-surgery", "post-surgery"] | None,
        typer.Option(help="When in treatment the model applies."),
    ] = None,
    pipeline: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A pipeline that it applies to; repeatable."),
    ] = None,
    input_groups: Annotated[
        bool,
        typer.Option(
            "--input-groups", help="Also validate each sequence, with and without clinical data."
        ),
    ] = False,
    site: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Validate by leaving one site out.")
    ] = None,
    harmonize: Annotated[
        bool,
        typer.Option("--harmonize", help="Remove scanner effects by ComBat, inside the folds."),
    ] = False,
    subgroup: SubgroupOption = None,
    icc: Annotated[
        float,
        typer.Option(
            min=-1, max=1, help="With repeated readings, the ICC that an input must exceed."
        ),
    ] = 0.75,
    predictions: Annotated[
        Path | None,
        typer.Option(metavar="TABLE", help="Also write held-out predictions with identifiers."),
    ] = None,
    allow_patient_rows: Annotated[
        bool,
        typer.Option(
            "--allow-patient-rows",
            help="Permit classifiers that store training patients' inputs in the bundle.",
        ),
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Seed of the splits.")] = 0,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Processes [default: every core].")
    ] = None,
    replace: OverwriteOption = False,
) -> None:
    """Train and validate a model, and write its bundle and report.

    \b
    Example: prognode train cohort.csv --recipe auto --target pcr --out site-pcr
    """
    from models import training
    from models.bundle.description import format_card
    from models.bundle.storage import REPORT_FILE, validate_output_directory
    from models.dataset import TrainingRequest
    from models.report.supplements import tabulate_predictions, write_training_report
    from models.tables import write_table
    from node import __version__
    from pipelines.catalog import PIPELINES_BY_ORGAN
    from pipelines.measurements.quantities import QUANTITIES

    if (time is None) != (horizon is None):
        raise typer.BadParameter("--time and --horizon go together.")
    validate_output_directory(out, replace)
    request = TrainingRequest(
        table,
        recipe,
        resolve_target(
            None,
            column=target,
            positive=positive,
            trg_scale=trg_scale,
            time=time,
            time_unit=time_unit,
            horizon_years=horizon,
        ),
        name=name or derive_model_name(out),
        id_column=id_column,
        joins=tuple(joins or ()),
        mappings=tuple(mappings or ()),
        included_columns=tuple(include or ()),
        excluded_columns=tuple(exclude or ()),
        allow_patient_rows=allow_patient_rows,
        site_column=site,
        harmonize=harmonize,
        subgroup_columns=tuple(subgroup or ()),
        icc_threshold=icc,
        groups=groups,
        test=test,
        timing=timing,
        pipelines=tuple(pipeline or ()),
        pipelines_by_organ=PIPELINES_BY_ORGAN,
        rounds=rounds,
        input_groups=input_groups,
        seed=seed,
        jobs=jobs or -1,
        measurements={key: quantity.unit for key, quantity in QUANTITIES.items()},
    )
    if predictions:
        _validate_output_table("--predictions", predictions, [*request.source.files, test, groups])
    with _open_progress_bar() as progress:
        trained = training.train_model(request, progress)
    trained.bundle.save(out)
    write_training_report(trained, out, shlex.join(["prognode", *sys.argv[1:]]), __version__)
    if predictions:
        write_table(tabulate_predictions(trained, include_ids=True), predictions)
    print(format_card(trained.bundle.card))
    print(f"Wrote the bundle to {out}, and its report to {out / REPORT_FILE}.")


@app.command()
def predict(
    model: ModelArgument,
    table: TableArgument,
    out: Annotated[Path, typer.Option(metavar="TABLE", help="The table to write.")],
    id_column: IdOption = None,
    joins: JoinOption = None,
    mappings: MapOption = None,
    config: OptionalConfigOption = None,
) -> None:
    """Add a model's probability and main inputs to each row of a table.

    \b
    Example: prognode predict breast-pcr patients.csv --out scored.csv
    """
    from models.dataset.source import TableSource
    from models.prediction import predict_table
    from models.registry import load_bundle
    from models.tables import write_table
    from pipelines.findings import RESEARCH_NOTICE

    source = TableSource(table, id_column, tuple(joins or ()), tuple(mappings or ()))
    _validate_output_table("--out", out, source.files)
    scored, warnings = predict_table(load_bundle(open_registry(config).resolve_path(model)), source)
    write_table(scored, out)
    reasons = scored["withheld"][scored["probability"].isna()]
    print(
        f"Scored {len(scored) - len(reasons)} of {len(scored)} rows into {out}. {RESEARCH_NOTICE}"
    )
    for reason, count in reasons.value_counts().head(5).items():
        print(f"  {count} withheld: {reason}")
    for warning in warnings:
        print(warning)


def _validate_output_table(option: str, path: Path, input_paths: Iterable[Path | None]) -> None:
    from models.tables import validate_table_path

    validate_table_path(path)
    if path.exists() and any(p and p.exists() and p.samefile(path) for p in input_paths):
        raise typer.BadParameter(f"{option} must not be the table that is read.")


@contextmanager
def _open_progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that draws a bar on a terminal, or logs a line for each 10%."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Validating", total=None)

        def update_progress(completed: int, total: int) -> None:
            bar.update(task, completed=completed, total=total)
            if (
                not console.is_terminal
                and completed
                and 10 * completed // total > 10 * (completed - 1) // total
            ):
                console.print(f"Fitted {completed} of {total}.")

        yield update_progress
