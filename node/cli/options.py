"""Options shared by several commands, and access to the configured node."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from node.config.loader import Config
    from node.store.database import Store

DEFAULT_CONFIG = Path("config.toml")

# Repeated from `models.clinical.dates`, whose imports would slow every command's startup.
DateOrder = Literal["day-first", "month-first"]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ConfigOption = Annotated[
    Path, typer.Option("--config", metavar="FILE", envvar="PROGNODE_CONFIG", help="Config file.")
]
OptionalConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="PROGNODE_CONFIG",
        help="Use this node's settings, models and clinical values.",
    ),
]


def load_optional_config(path: Path | None) -> Config | None:
    """Load `path`, else config.toml in the working directory; return None if neither exists."""
    from node.config.loader import load_config

    if path is None and not DEFAULT_CONFIG.exists():
        return None
    return load_config(path or DEFAULT_CONFIG)


def open_node_store(config: Path, *, create: bool = True) -> Store:
    from node.config.loader import load_config
    from node.store.database import open_store

    return open_store(load_config(config).node.data_dir, create=create)


def get_actor() -> str:
    from node.store.audit import get_shell_actor

    return get_shell_actor()
