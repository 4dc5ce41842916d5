"""Options shared by the commands that train, apply and manage models."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from node.cli.options import load_optional_config

if TYPE_CHECKING:
    from models.bundle.card import TargetSpec
    from models.registry import ModelRegistry

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's name, or a bundle's directory.")
]
TableArgument = Annotated[Path, typer.Argument(metavar="TABLE", help="CSV, TSV, Excel or Parquet.")]
IdOption = Annotated[
    str | None,
    typer.Option("--id", metavar="COLUMN", help="The patient's identifier [default: patient_id]."),
]
JoinOption = Annotated[
    list[str] | None,
    typer.Option(
        "--join",
        metavar="TABLE",
        help="A file, a sheet of TABLE, or WORKBOOK:SHEET to join by patient; repeatable.",
    ),
]
MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="THEIRS=OURS",
        help="Rename a column; THEIRS:UNIT=OURS also converts it; repeatable.",
    ),
]
SubgroupOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Also report results by this column; repeatable."),
]
TimeOption = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="Follow-up time, for a survival outcome.")
]
TimeUnitOption = Annotated[
    Literal["days", "months", "years"] | None,
    typer.Option(help="The unit of --time, where it is in doubt."),
]
PositiveOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="VALUE", help="A value of the target that counts as the event; repeatable."
    ),
]
ScaleOption = Annotated[
    Literal["dworak", "mandard", "ajcc"] | None,
    typer.Option(help="The scale of the regression grade."),
]
NameOption = Annotated[
    str | None, typer.Option(help="The new model's name [default: its folder's].")
]
OverwriteOption = Annotated[bool, typer.Option("--replace", help="Overwrite a bundle in DIR.")]
TARGET_HELP = (
    "The outcome's column, or an endpoint to derive from pathology: pcr, pcrn, shrinkage_type, "
    "node_positive, good_response or down_staging."
)


def open_registry(config_path: Path | None) -> ModelRegistry:
    from models.registry import ModelRegistry

    config = load_optional_config(config_path)
    return ModelRegistry(config.node.data_dir / "models" if config else None)


def resolve_target(stored: TargetSpec | None, **overrides: object) -> TargetSpec:
    """Return the `stored` target with `overrides`, dropping the details of a replaced column."""
    from models.bundle.card import TargetSpec

    fields = stored.model_dump() if stored else {"column": "outcome"}
    for column, details in (("column", ("positive", "trg_scale")), ("time", ("time_unit",))):
        if overrides.get(column) not in (None, fields.get(column)):
            fields = {key: value for key, value in fields.items() if key not in details}
    target = TargetSpec.model_validate(
        fields | {key: value for key, value in overrides.items() if value}
    )
    if target.time and not target.horizon_years:
        raise typer.BadParameter("this model was trained without follow-up times; omit --time.")
    return target


def derive_model_name(directory: Path) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", directory.resolve().name.lower()).strip("-._")
