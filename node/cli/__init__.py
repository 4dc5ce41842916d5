"""The `prognode` command. Each command imports its heavy libraries only when it runs."""

import gc
import io
import sys
from typing import Annotated

import typer

from models.errors import PrognodeError
from node import __version__
from node.cli import (
    batch,
    clinical,
    demo,
    extract,
    inspect,
    models,
    monitor,
    segmenters,
    service,
    setup,
    training,
    users,
)
from node.logs import suppress_library_logs

app = typer.Typer(
    name="prognode",
    help="A DICOM node that measures tumours and reports back to the PACS. For research use.",
    no_args_is_help=True,
    add_completion=False,
    # Tracebacks with local variables would print patient data.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_OPERATIONS_MODULES = (demo, setup, service, monitor, users, inspect)
_RESEARCH_MODULES = (batch, extract, training, models, segmenters, clinical)
for module in (*_OPERATIONS_MODULES, *_RESEARCH_MODULES):
    app.add_typer(module.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"prognode {__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    suppress_library_logs()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Characters that the terminal's encoding lacks must not raise UnicodeEncodeError.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except PrognodeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        # The interpreter would otherwise traverse every imported module several times on exit.
        gc.freeze()
