"""Commands that work on generated studies."""

from pathlib import Path
from typing import Annotated

import typer

from pipelines.catalog import BREAST_MRI, PipelineName

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to work.")] = Path("demo-output"),
) -> None:
    """Send generated studies from a built-in PACS through the node and back.

    Example: prognode demo
    """
    from node.demo.runner import run_demo

    run_demo(out, lambda text: print(text, flush=True))


@app.command()
def generate(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="An empty directory.")],
    pipeline: Annotated[PipelineName, typer.Option(help="Kind of study.")] = BREAST_MRI.name,
    patients: Annotated[int, typer.Option(min=1, max=9998, help="Patients in the archive.")] = 40,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same cohort.")] = 0,
) -> None:
    """Generate an archive, a spreadsheet of outcomes and one new study, to try training on.

    Example: prognode generate practice --patients 40
    """
    from rich.progress import track

    from node.demo.cohort import write_cohort

    for _ in track(
        write_cohort(directory, pipeline, patients, seed), "", patients + 1, transient=True
    ):
        pass
    print(
        f"Wrote {directory / 'archive'}, {directory / 'clinical.csv'} and "
        f"{directory / 'new-study'}."
    )
