"""Commands that list, validate and install models."""

import sys
from pathlib import Path
from typing import Annotated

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
from node.cli.options import JsonOption, OptionalConfigOption

app = typer.Typer()
models_app = typer.Typer(
    help="List, show, validate, install and remove models.", no_args_is_help=True
)


@models_app.command("list")
def list_models(config: OptionalConfigOption = None, as_json: JsonOption = False) -> None:
    """List the shipped and installed models.

    \b
    Example: prognode models list
    """
    import json

    registry = open_registry(config)
    rows = [
        {
            "name": entry.card.name,
            "version": entry.card.version,
            "state": "shipped" if entry.shipped else "shadow" if entry.shadow else "installed",
            "timing": entry.card.timing,
            "endpoint": entry.card.endpoint,
            "performance": entry.card.performance,
        }
        for entry in registry.list_entries()
    ]
    lines = "{name} ({state}, version {version}, {timing})\n  {endpoint}: {performance}"
    print(json.dumps(rows, indent=2) if as_json else "\n".join(map(lines.format_map, rows)))
    for problem in registry.list_errors():
        print(f"Not usable: {problem}", file=sys.stderr)


@models_app.command()
def show(
    model: ModelArgument, config: OptionalConfigOption = None, as_json: JsonOption = False
) -> None:
    """Print a model's card.

    \b
    Example: prognode models show breast-pcr
    """
    from models.bundle.description import format_card
    from models.registry import load_bundle

    card = load_bundle(open_registry(config).resolve_path(model)).card
    print(card.model_dump_json(indent=2, exclude_none=True) if as_json else format_card(card))


@models_app.command()
def validate(
    model: ModelArgument,
    table: TableArgument,
    target: Annotated[
        str | None, typer.Option(metavar="COLUMN", help=f"{TARGET_HELP} [default: the card's]")
    ] = None,
    id_column: IdOption = None,
    joins: JoinOption = None,
    mappings: MapOption = None,
    time: TimeOption = None,
    time_unit: TimeUnitOption = None,
    positive: PositiveOption = None,
    trg_scale: ScaleOption = None,
    outcomes: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Outcomes to join by patient.")
    ] = None,
    subgroup: SubgroupOption = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML report.")
    ] = None,
    recalibrate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a copy calibrated to this table.")
    ] = None,
    name: NameOption = None,
    replace: OverwriteOption = False,
    config: OptionalConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a model on a labelled table, or on the scores that a node stored for it.

    \b
    Example: prognode models validate breast-pcr ours.csv --target pcr --recalibrate our-pcr
    """
    from models import evaluation
    from models.bundle.description import format_metrics, format_sites, format_subgroup
    from models.bundle.storage import validate_output_directory
    from models.dataset.source import TableSource
    from models.registry import load_bundle
    from models.validation.subgroups import compute_subgroup_metrics

    if recalibrate:
        validate_output_directory(recalibrate, replace)
    bundle = load_bundle(open_registry(config).resolve_path(model))
    requested_target = resolve_target(
        bundle.card.target,
        column=target,
        positive=positive,
        trg_scale=trg_scale,
        time=time,
        time_unit=time_unit,
    )
    joined_tables = (*(joins or ()), *([str(outcomes)] if outcomes else ()))
    source = TableSource(table, id_column, joined_tables, tuple(mappings or ()))
    result = evaluation.evaluate_model(
        bundle, source, requested_target, "local test", subgroup or ()
    )
    validation = result.validation
    lines = [
        validation.summary,
        format_metrics(validation),
        *map(format_subgroup, validation.subtypes),
        *result.notes,
    ]
    if validation.by_site:
        lines.insert(2, format_sites(validation.by_site))
    for column, subgroups in result.subgroups.items():
        subgroup_metrics = compute_subgroup_metrics(
            result.predictions, result.rows.labels.outcome, result.rows.patients, subgroups
        )
        lines += [f"{column} {format_subgroup(metrics)}" for metrics in subgroup_metrics]
    if report:
        from models.report.renderer import write_validation_report

        write_validation_report(bundle, result, report)
        lines.append(f"Wrote the report to {report}.")
    if recalibrate:
        recalibrated = evaluation.recalibrate_model(
            bundle, result, name or derive_model_name(recalibrate)
        )
        recalibrated.save(recalibrate)
        lines.append(
            f"Wrote {recalibrated.card.name} to {recalibrate}: "
            f"{format_metrics(recalibrated.card.validation)}."
        )
    print(validation.model_dump_json(indent=2, exclude_none=True) if as_json else "\n".join(lines))
    if as_json and result.notes:
        print("\n".join(result.notes), file=sys.stderr)


@models_app.command()
def install(
    bundle: Annotated[Path, typer.Argument(metavar="DIR", help="A directory that `train` wrote.")],
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Score and store, but never report.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace another installed version.")
    ] = False,
    config: OptionalConfigOption = None,
) -> None:
    """Put a model into service. A running node uses it from its next study.

    \b
    Example: prognode models install site-pcr --shadow
    """
    card = open_registry(config).install_bundle(bundle, shadow=shadow, replace=replace).card
    effect = "Its scores are stored and not reported." if shadow else "Its scores are reported."
    if not card.pipelines:
        effect = "It names no pipeline, so it scores tables only."
    print(f"Installed {card.name}, version {card.version}. {effect}")


@models_app.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An installed model.")],
    config: OptionalConfigOption = None,
) -> None:
    """Take a model out of service. Results already made keep its predictions.

    \b
    Example: prognode models remove site-pcr
    """
    open_registry(config).remove_model(name)
    print(f"Removed {name}.")


app.add_typer(models_app, name="models")
