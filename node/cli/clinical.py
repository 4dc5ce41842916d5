"""`prognode clinical`: import clinical values."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, DateOrder, get_actor
from pipelines.formatting import replace_control_characters

app = typer.Typer()
clinical_app = typer.Typer(help="Put clinical values on file.", no_args_is_help=True)
app.add_typer(clinical_app, name="clinical")


@clinical_app.command("import")
def import_values(
    table: Annotated[Path, typer.Argument(help="CSV, TSV, Excel or Parquet.", metavar="TABLE")],
    config: ConfigOption = DEFAULT_CONFIG,
    issuer: Annotated[
        str | None, typer.Option(help="Issuer of the patient IDs that the table gives none.")
    ] = None,
    dates: Annotated[DateOrder | None, typer.Option(help="How to read 01/02/2024.")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Withdraw what earlier tables said of these patients.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the values as they are read; store nothing.")
    ] = False,
) -> None:
    """Import a table of clinical values, and re-score its patients' current studies.

    Example: prognode clinical import receptors.csv
    """
    from node.config.loader import load_config
    from node.workflow.clinical_import import (
        format_clinical_table,
        import_clinical_table,
        load_import_table,
    )

    # A table becomes many small tuples, which the garbage collector would traverse repeatedly.
    gc.set_threshold(1_000_000)
    settings = load_config(config) if config.exists() or not dry_run else None
    loaded = load_import_table(table, settings, issuer, dates)
    if settings and not dry_run:
        print(import_clinical_table(loaded, settings, get_actor(), replace=replace))
    else:
        print(format_clinical_table(loaded))
    if loaded.ignored:
        print(replace_control_characters(f"Ignored columns: {', '.join(loaded.ignored)}"))
