"""Commands that list, install and remove segmenters."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli.options import JsonOption, OptionalConfigOption, load_optional_config
from pipelines.catalog import Organ

if TYPE_CHECKING:
    from node.config.loader import Config
    from pipelines.segmentation.registry import SegmenterRegistry

app = typer.Typer()
segmenters_app = typer.Typer(
    help="List, show, install and remove segmenters.", no_args_is_help=True
)
app.add_typer(segmenters_app, name="segmenters")

SegmenterOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="An installed segmenter, or a bundle's directory."),
]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A segmenter.")]


def open_segmenter_registry(config: Config | None) -> SegmenterRegistry:
    """Return the node's registry or, without a node, the user's."""
    from node.config.loader import SEGMENTERS_DIRECTORY_NAME
    from pipelines.segmentation.registry import SegmenterRegistry

    directory = config.node.data_dir if config else Path(typer.get_app_dir("prognode"))
    return SegmenterRegistry(directory / SEGMENTERS_DIRECTORY_NAME)


def apply_segmenter_option(config: Config, registry: SegmenterRegistry, name: str) -> Config:
    """Return `config` with the segmenter `name` selected for its organ."""
    from pipelines.options import SEGMENTER_SETTING_NAMES
    from pipelines.segmentation.registry import open_segmenter

    directory = registry.resolve_path(name)
    update = {SEGMENTER_SETTING_NAMES[open_segmenter(directory).card.organ]: str(directory)}
    return config.model_copy(update={"analysis": config.analysis.model_copy(update=update)})


def _get_configured_names(config: Config | None) -> list[str]:
    paths = config.analysis.site_segmenters.values() if config else ()
    return [Path(path).name for path in paths]


@segmenters_app.command("list")
def list_segmenters(config: OptionalConfigOption = None, as_json: JsonOption = False) -> None:
    """List the shipped and installed segmenters.

    \b
    Example: prognode segmenters list
    """
    from pipelines.segmentation.segmenter import SHIPPED_DIRECTORY, SegmenterError, load_segmenter

    node, rows = load_optional_config(config), []
    for directory in open_segmenter_registry(node).list_directories():
        try:
            card = load_segmenter(directory).card
        except SegmenterError as error:
            print(f"Not usable: {error}", file=sys.stderr)
            continue
        is_shipped = directory == SHIPPED_DIRECTORY
        is_default = is_shipped and not (node and node.analysis.breast_segmenter)
        rows.append(
            card.model_dump(include={"name", "version", "organ", "description"})
            | {"state": "shipped" if is_shipped else "installed"}
            | {"in_use": is_default or card.name in _get_configured_names(node)}
        )
    if as_json:
        return print(json.dumps(rows, indent=2))
    for row in rows:
        state = f"{row['state']}, in use" if row["in_use"] else row["state"]
        _print_line(f"{row['name']} ({state}, version {row['version']}, {row['organ']})")
        if row["description"]:
            _print_line(f"  {row['description']}")
    return None


@segmenters_app.command()
def show(
    name: NameArgument, config: OptionalConfigOption = None, as_json: JsonOption = False
) -> None:
    """Print a segmenter's card.

    \b
    Example: prognode segmenters show mama-mia
    """
    from pipelines.segmentation.registry import open_segmenter

    registry = open_segmenter_registry(load_optional_config(config))
    card = open_segmenter(registry.resolve_path(name)).card
    if as_json:
        return print(card.model_dump_json(indent=2))
    for key, value in card:
        if not isinstance(value, tuple):
            _print_line(f"{key}: {value}")
        elif key in ("channels", "labels"):
            _print_line(f"{key}: {', '.join(value)}")
        elif value:
            for line in (f"{key}:", *(f"  - {item}" for item in value)):
                _print_line(line)
    return None


@segmenters_app.command()
def install(
    source: Annotated[
        Path, typer.Argument(metavar="DIR", help="An ONNX bundle, or nnU-Net v2 results.")
    ],
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite another version.")] = False,
    name: Annotated[
        str | None, typer.Option(help="For nnU-Net: its name [default: its data set's].")
    ] = None,
    organ: Annotated[
        Organ | None, typer.Option(help="For nnU-Net: what it segments [default: breast].")
    ] = None,
    channel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IMAGE",
            help="For nnU-Net: pre, early, late, subtraction or t2, once for each channel.",
        ),
    ] = None,
    config: OptionalConfigOption = None,
) -> None:
    """Install a segmenter. It is used only where --segmenter or the config names it.

    \b
    Example: prognode segmenters install nnUNet_results/Dataset101_MAMAMIA --name mama-mia
    """
    from pipelines.options import SEGMENTER_SETTING_NAMES

    registry = open_segmenter_registry(load_optional_config(config))
    card = registry.install_segmenter(source, replace, name, organ, channel or ())
    _print_line(f"Installed {card.name}, version {card.version}, in {registry.directory}.")
    print(f"It segments the {card.organ}, from {', '.join(card.channels)}.")
    print(f"Check it with: prognode evaluate PATH --out DIR --segmenter {card.name}")
    setting_name = SEGMENTER_SETTING_NAMES[card.organ]
    print(f'A node uses it with {setting_name} = "{card.name}" under [analysis].')


@segmenters_app.command()
def remove(name: NameArgument, config: OptionalConfigOption = None) -> None:
    """Remove an installed segmenter. Results already made keep its masks.

    \b
    Example: prognode segmenters remove mama-mia
    """
    from pipelines.segmentation.segmenter import SegmenterError

    node = load_optional_config(config)
    if name in _get_configured_names(node):
        raise SegmenterError(f"The config's [analysis] names {name}. Change that first.")
    open_segmenter_registry(node).remove_segmenter(name)
    print(f"Removed {name}.")


def _print_line(text: str) -> None:
    """Print `text`, which comes from a card that anyone may have written."""
    from pipelines.formatting import replace_control_characters

    print(replace_control_characters(text))
