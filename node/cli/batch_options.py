"""The options that batch commands share, and the run that they describe."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from node.cli.options import DateOrder, OptionalConfigOption, load_optional_config
from node.cli.segmenters import SegmenterOption, apply_segmenter_option, open_segmenter_registry
from pipelines.catalog import Organ

if TYPE_CHECKING:
    from node.batch.job import BatchJob
    from node.batch.runner import BatchRunner


def create_option(help_text: str, metavar: str | None = None, *flags: str, **options: Any) -> Any:
    return typer.Option(*flags, help=help_text, metavar=metavar, **options)


SourcesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH...",
        help=(
            "Directories, DICOMDIRs, zip files, peers' names, dicom://AET@HOST:PORT, DICOMweb URLs."
        ),
    ),
]
ManifestSourcesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH...",
        help="Manifests of NIfTI, NRRD or MetaImage files, and any source that replay takes.",
    ),
]
ClinicalOption = Annotated[Path | None, create_option("Clinical values.", "TABLE")]
DatesOption = Annotated[DateOrder | None, create_option("How to read 01/02/2024 in a table.")]
SinceOption = Annotated[str | None, create_option("Only studies on or after this day.", "DATE")]
UntilOption = Annotated[str | None, create_option("Only studies on or before this day.", "DATE")]
ModalityOption = Annotated[str, create_option("Only studies with this modality, such as MR or PT.")]
DescriptionOption = Annotated[str, create_option("Only studies whose description holds this text.")]
PatientOption = Annotated[
    list[str] | None, create_option("Only this patient. May be repeated.", "ID")
]
PatientListOption = Annotated[Path | None, create_option("Only the patients listed here.", "FILE")]
AccessionOption = Annotated[
    list[str] | None, create_option("Only this order. May be repeated.", "NUMBER")
]
AccessionListOption = Annotated[
    Path | None, create_option("Only the accession numbers listed here.", "FILE")
]
DryRunOption = Annotated[bool, create_option("List what would run.", None, "--dry-run")]
WorkersOption = Annotated[int | None, create_option("Local processes. Default: one a core.", min=1)]
SchedulerOption = Annotated[str | None, create_option("Run on this Dask cluster.", "ADDRESS")]
RetrieveMethodOption = Annotated[
    Literal["get", "move"] | None, create_option("Fetch from a PACS by C-GET (default) or C-MOVE.")
]
RetrievalsOption = Annotated[int, create_option("Studies fetched from a PACS at once.", min=1)]


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Field names are option names."""

    dates: DatesOption = None
    segmenter: SegmenterOption = None
    config: OptionalConfigOption = None
    since: SinceOption = None
    until: UntilOption = None
    modality: ModalityOption = ""
    description: DescriptionOption = ""
    patient: PatientOption = None
    patients: PatientListOption = None
    accession: AccessionOption = None
    accessions: AccessionListOption = None
    dry_run: DryRunOption = False
    workers: WorkersOption = None
    scheduler: SchedulerOption = None
    retrieve: RetrieveMethodOption = None
    retrievals: RetrievalsOption = 2


class ManifestUse(NamedTuple):
    # The organ of rows that state none; None infers it from their images.
    default_organ: Organ | None = None
    with_clinical_values: bool = False


def add_batch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the first parameter of `command`, a `BatchOptions`, with one option per field."""
    shared_parameters = inspect.signature(BatchOptions).parameters
    _, *own_parameters = inspect.signature(command).parameters.values()
    parameters = [*own_parameters, *shared_parameters.values()]

    def run_command(**arguments: Any) -> None:
        options = BatchOptions(**{name: arguments.pop(name) for name in shared_parameters})
        command(options, **arguments)

    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


@contextmanager
def open_run(
    options: BatchOptions,
    source_names: list[str],
    *preload_modules: str,
    clinical_path: Path | None = None,
    manifest_use: ManifestUse | None = None,
) -> Iterator[tuple[BatchRunner, bool]]:
    """Yield the run that `options` describe, and whether a config file was found.

    Tables among `source_names` are read as manifests only with `manifest_use`.
    """
    from node.batch.executor import WorkerPool, open_dask_pool, open_local_pool

    with ExitStack() as stack:
        # Every output file holds patient data.
        stack.callback(os.umask, os.umask(0o077))
        if options.dry_run:
            pool = WorkerPool()
        elif options.scheduler:
            pool = stack.enter_context(open_dask_pool(options.scheduler))
        else:
            modules = ("node.workflow.analysis", "node.batch.task", *preload_modules)
            pool = stack.enter_context(open_local_pool(options.workers, modules))

        from node.batch.patient_data import PatientDataLoader
        from node.batch.runner import BatchRunner
        from node.batch.selection import build_study_query
        from node.batch.sources import StudySources
        from node.config.loader import Config, get_default_issuer

        node_config = load_optional_config(options.config)
        config = node_config or Config()
        if options.segmenter:
            registry = open_segmenter_registry(node_config)
            config = apply_segmenter_option(config, registry, options.segmenter)
        query = build_study_query(
            options.since,
            options.until,
            options.modality,
            options.description,
            options.patient or (),
            options.patients,
            options.accession or (),
            options.accessions,
        )
        issuer, manifests, tables = get_default_issuer(node_config), None, []
        table_paths = list(
            dict.fromkeys(path for path in map(Path, source_names) if _is_table(path))
        )
        if table_paths and manifest_use:
            from node.batch.manifests import load_manifests

            is_only_source = len(table_paths) == len(source_names)
            manifests = load_manifests(
                table_paths, is_only_source, issuer, options.dates, *manifest_use
            )
            tables += manifests.clinical_tables
        elif len(table_paths) == len(source_names):
            raise typer.BadParameter("only cohort and evaluate take a manifest", param_hint="PATH")
        if clinical_path:
            from node.clinical.table import load_clinical_table

            tables.append(load_clinical_table(clinical_path, issuer, options.dates))
        patient_loader = PatientDataLoader(node_config, tables)
        sources = StudySources(
            source_names,
            config,
            query,
            options.retrieve,
            options.retrievals,
            manifests,
            patient_loader.correct_record,
        )
        yield BatchRunner(config, sources, patient_loader, pool), node_config is not None


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".parquet") and path.is_file()


def require_output_path(out: Path | None, dry_run: bool) -> Path:
    if out is None and not dry_run:
        raise typer.BadParameter("it is needed unless --dry-run is given", param_hint="--out")
    return out or Path()


def print_plan(run: BatchRunner) -> None:
    selected_count = prior_count = 0
    for study, is_selected, *_ in run.iter_planned_studies():
        cells = (study.study_date or "no date", "/".join(study.modalities), study.description)
        texts = (study.study_uid, *map(str, cells), *([] if is_selected else ["(as a baseline)"]))
        print(*filter(str.isprintable, texts), sep="  ")
        selected_count, prior_count = selected_count + is_selected, prior_count + (not is_selected)
    suffix = f", and {prior_count} more as baselines" if prior_count else ""
    print(f"{selected_count} {'study' if selected_count == 1 else 'studies'} would run{suffix}.")
    for problem in (*run.sources.notes, *run.sources.problems):
        print(problem, file=sys.stderr)


def execute_run(run: BatchRunner, batch_job: BatchJob) -> bool:
    try:
        problems = run.execute_job(batch_job)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from here.", file=sys.stderr)
        raise typer.Exit(130) from None
    print(
        "Studies:",
        ", ".join(f"{count} {status}" for status, count in sorted(run.outcome_counts.items())),
    )
    if run.outcome_counts["failed as a baseline"]:
        problems.append("An earlier study failed, so a chosen one may lack its comparison.")
    if run.outcome_counts["failed"]:
        problems.append("The table says why studies failed. The same command tries them again.")
    for problem in (*run.sources.notes, *problems):
        print(problem, file=sys.stderr)
    return not problems
