"""Runs a batch job: lists the studies, processes patients concurrently, and writes the totals."""

import importlib
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

from node.batch.checkpoint import BatchEntry, open_checkpoint_store
from node.batch.errors import BatchError
from node.batch.executor import WorkerPool, run_in_threads
from node.batch.job import BatchJob
from node.batch.patient import PatientProcessor
from node.batch.patient_data import PatientDataLoader
from node.batch.progress import show_progress
from node.batch.sources import StudySources
from node.config.loader import Config
from node.logs import suppress_library_logs
from pipelines.options import AnalysisSettings


@dataclass
class BatchRunner:
    config: Config
    sources: StudySources
    patient_loader: PatientDataLoader
    pool: WorkerPool = WorkerPool()
    # Study count by outcome.
    outcome_counts: Counter[str] = field(default_factory=Counter)

    def iter_planned_studies(self) -> Iterator[BatchEntry]:
        """Yield the studies that would be processed, without leaving any files."""
        suppress_library_logs()
        with (
            tempfile.TemporaryDirectory() as directory,
            open_checkpoint_store(Path(directory)) as checkpoints,
        ):
            with show_progress("Listing files") as indexing_progress:
                self.sources.discover_studies(
                    checkpoints, None, self.pool, indexing_progress.advance
                )
            for entries in checkpoints.iter_patients():
                yield from entries

    def execute_job(self, job: BatchJob) -> list[str]:
        """Run `job`, and return the problem messages that are not specific to one study."""
        suppress_library_logs()
        directory, pool, sources = job.work_directory, self.pool, self.sources
        segmenters = _list_site_segmenters(job.request.settings)
        with open_checkpoint_store(directory) as checkpoints:
            with _use_empty_directory(directory / "images"):
                if inaccessible_paths := [
                    path for path in (directory, *sources.roots) if not pool.is_path_visible(path)
                ]:
                    path = inaccessible_paths[0]
                    advice = job.work_directory_advice if path == directory else ""
                    raise BatchError(f"Every Dask worker must see {path} at that path.{advice}")
                # The final table needs pandas, and this process is mostly idle until then.
                Thread(target=importlib.import_module, args=["pandas"]).start()
                with show_progress("Listing files") as indexing_progress:
                    sources.discover_studies(
                        checkpoints, directory.parent, pool, indexing_progress.advance
                    )
                study_count, patient_count = checkpoints.count_studies_and_patients()
                if not study_count:
                    message = "\n".join(
                        ["No DICOM study was found that matches.", *sources.problems]
                    )
                    raise BatchError(message)
                concurrency = min(pool.size, patient_count)
                thread_count = pool.core_count and max(pool.core_count // concurrency, 1)
                with show_progress("Studies", study_count) as progress_reporter:
                    processor = PatientProcessor(
                        self.config,
                        sources,
                        self.patient_loader,
                        pool,
                        job,
                        checkpoints,
                        thread_count,
                        progress_reporter,
                        self.outcome_counts,
                        segmenters,
                    )
                    run_in_threads(
                        checkpoints.iter_patients(), processor.process_patient, concurrency
                    )
            return [*sources.problems, *job.finalize_run(checkpoints)]


@contextmanager
def _use_empty_directory(directory: Path) -> Iterator[None]:
    """Create `directory` empty, removing a killed run's images, and delete it on exit."""

    def remove_directory() -> None:
        renamed_directory = directory.with_suffix(".old")
        shutil.rmtree(renamed_directory, ignore_errors=True)
        # Rename first, so that a retrieval still in progress cannot add files.
        with suppress(FileNotFoundError):
            shutil.rmtree(directory.rename(renamed_directory), ignore_errors=True)

    remove_directory()
    directory.mkdir(mode=0o700)
    try:
        yield
    finally:
        remove_directory()


def _list_site_segmenters(settings: AnalysisSettings) -> list[str]:
    """Return the name and version of each segmenter that `settings` select."""
    if not settings.site_segmenters:
        return []
    # Imports the imaging libraries, which the coordinator does not otherwise need.
    from pipelines.segmentation.registry import list_selected_identities

    return [str(identity) for identity in list_selected_identities(settings)]
