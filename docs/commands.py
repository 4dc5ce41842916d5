"""Render the index of commands from their help."""

from collections.abc import Iterator
from typing import Any

import typer.main

from docs.tables import format_list, format_table
from node.cli import app

INTRODUCTION = """\
# Commands

`prognode COMMAND --help` describes each option and gives an example. `prognode --version` prints
the release. Commands that use a [config](configuration.md) also take `--config FILE`.
"""


def iter_command_rows(command: Any, names: tuple[str, ...] = ()) -> Iterator[tuple[str, str, str]]:
    """Yield the synopsis, summary and options of each command under `command`."""
    if hasattr(command, "commands"):
        for name, subcommand in command.commands.items():
            yield from iter_command_rows(subcommand, (*names, name))
        return
    arguments, options = [], []
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            arguments.append(parameter.metavar or parameter.name.upper())
        elif "--config" not in parameter.opts:
            options.append(parameter.opts[0])
    summary = " ".join(command.help.partition("\n\n")[0].split())
    yield f"`{' '.join([*names, *arguments])}`", summary, format_list(options).strip()


def render_command_index() -> str:
    rows = iter_command_rows(typer.main.get_command(app))
    return f"{INTRODUCTION}\n{format_table('Command, Does, Options', rows)}"
