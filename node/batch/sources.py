"""Discovers the selected studies in local and remote sources."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from node.batch.checkpoint import BatchEntry, CheckpointStore, StudyPart
from node.batch.discovery import FileBatch, iter_file_batches
from node.batch.errors import BatchError
from node.batch.executor import WorkerPool, run_in_threads
from node.batch.indexing import compute_fingerprint, index_file_batch, merge_study_records
from node.config.loader import Config, get_default_issuer
from node.network.query import StudyQuery, StudyRecord
from node.results.digest import DigestRecord, compute_digest
from node.store.studies import MAX_STUDIES_PER_PATIENT
from node.worker import WorkerError
from node.workflow.history import get_candidate_pipelines, is_prior_candidate

if TYPE_CHECKING:
    from node.batch.manifests import Manifests
    from node.network.retrieval import QueryRetrieveClient

# One worker indexes this many files before additional workers are started.
PARALLEL_INDEXING_THRESHOLD = 5000

type RecordCorrector = Callable[[StudyRecord, Sequence[StudyPart]], StudyRecord]


class StudySources:
    def __init__(
        self,
        names: Sequence[str],
        config: Config,
        query: StudyQuery = StudyQuery(),
        method: Literal["get", "move"] | None = None,
        max_retrievals: int = 2,
        manifests: Manifests | None = None,
        correct_record: RecordCorrector = lambda record, _: record,
    ) -> None:
        self._correct_record = correct_record
        # Read errors, each of which may leave a study missing or incomplete.
        self.problems: list[str] = [*manifests.problems] if manifests else []
        self._manifest_parts = manifests.parts if manifests else []
        # Informational messages about the discovered studies.
        self.notes: list[str] = [*manifests.notes] if manifests else []
        self._config, self._query, self._issuer = config, query, get_default_issuer(config)
        # An empty name, such as an unset shell variable, must not mean the current directory.
        local_names = dict.fromkeys(name for name in names if name and Path(name).exists())
        self.roots = [Path(name).absolute() for name in local_names]
        remote_names = [name for name in names if name not in local_names]
        self._clients = {name: _open_client(name, config, method) for name in remote_names}
        self._retrieval_semaphore = threading.Semaphore(max_retrievals)

    def discover_studies(
        self,
        checkpoints: CheckpointStore,
        results_directory: Path | None,
        pool: WorkerPool,
        on_progress: Callable[[int], None],
    ) -> None:
        """Add the studies that match the query, and their candidate baselines, to `checkpoints`."""
        self._index_files(checkpoints, results_directory, pool, on_progress)
        checkpoints.save_parts("manifests", self._manifest_parts)
        records_by_source = {
            name: [*client.find_studies(self._query)] for name, client in self._clients.items()
        }
        self._select_studies(checkpoints, records_by_source)
        if self._clients and (baseline_query := self._build_baseline_query(checkpoints)):
            for name, client in self._clients.items():
                records_by_source[name] += client.find_studies(baseline_query)
            self._select_studies(checkpoints, records_by_source)
        max_interval_days = self._config.node.prior_days
        for entries in checkpoints.iter_patients():
            checkpoints.exclude_studies(_find_unneeded_uids(entries, max_interval_days))
        self._collect_notes(checkpoints)

    def retrieve_parts(self, parts: Sequence[StudyPart], directory: Path) -> list[Path]:
        """Retrieve the remote `parts` of a study into `directory`."""
        paths = []
        for index, part in enumerate(part for part in parts if part.kind == "remote"):
            with self._retrieval_semaphore:
                # Raises if the run has stopped and has deleted its image directory.
                (part_directory := directory / str(index)).mkdir()
                paths += self._clients[part.location].retrieve_study(
                    part.record.study_uid, part_directory
                )
        return paths

    def _index_files(
        self,
        checkpoints: CheckpointStore,
        results_directory: Path | None,
        pool: WorkerPool,
        on_progress: Callable[[int], None],
    ) -> None:
        def index_batch(batch: FileBatch) -> int:
            on_progress(len(batch.files))
            encoded = DigestRecord(
                "Batch", kind=batch.kind, place=batch.location, files=batch.files
            )
            if checkpoints.reuse_container(name := compute_digest(encoded)):
                return 0
            try:
                parts, problem = pool.run(index_file_batch, batch, self._config.node)
            except WorkerError as error:
                parts, problem = [], f"The files in {batch.location} cannot be listed: {error}."
            if problem:
                self.problems.append(problem)
            # A partial index is saved under a key that is never looked up, so the next run retries.
            checkpoints.save_parts(f"{name} in part" if problem else name, parts)
            return len(batch.files)

        batch_iterator, indexed_count = (
            iter_file_batches(self.roots, results_directory, self.problems),
            0,
        )
        while indexed_count < PARALLEL_INDEXING_THRESHOLD and (batch := next(batch_iterator, None)):
            indexed_count += index_batch(batch)
        run_in_threads(batch_iterator, index_batch, pool.size)

    def _select_studies(
        self, checkpoints: CheckpointStore, records_by_source: dict[str, list[StudyRecord]]
    ) -> None:
        for name, records in records_by_source.items():
            parts = {record.study_uid: _build_remote_part(name, record) for record in records}
            checkpoints.save_parts(compute_digest(name), parts.values())
        checkpoints.select_studies(self._evaluate_study)

    def _evaluate_study(self, parts: list[StudyPart]) -> tuple[StudyRecord, bool]:
        record = merge_study_records([part.record for part in parts])
        if not record.issuer and all(part.kind != "remote" for part in parts):
            record = replace(record, issuer=self._issuer)
        # A remote archive that returns no modalities has already applied the modality filter.
        remote_records = (part.record for part in parts if part.kind == "remote")
        corrected_record = self._correct_record(record, parts)
        candidate_records = (record, corrected_record, *remote_records)
        return corrected_record, any(map(self._query.matches, candidate_records))

    def _build_baseline_query(self, checkpoints: CheckpointStore) -> StudyQuery | None:
        """Build a query for priors, or return None if the first query cannot have excluded any."""
        query = self._query
        has_content_filter = query.description.strip("*") or query.modality.upper() not in (
            "",
            "MR",
        )
        if not (query.since or query.accession_numbers or has_content_filter):
            return None
        patient_ids = tuple(
            first_entry.record.patient_id
            for first_entry, *_ in checkpoints.iter_patients()
            if first_entry.is_linked
        )
        return (
            StudyQuery(until=query.until, modality="MR", patient_ids=patient_ids)
            if patient_ids
            else None
        )

    def _collect_notes(self, checkpoints: CheckpointStore) -> None:
        patient_ids, accession_numbers = (
            set(self._query.patient_ids),
            set(self._query.accession_numbers),
        )
        placeholder_id_count = 0
        for entries in checkpoints.iter_patients():
            for record, _, is_linked, _ in (entry for entry in entries if entry.is_selected):
                patient_ids.discard(record.patient_id)
                accession_numbers.discard(record.accession_number)
                placeholder_id_count += bool(record.patient_id and not is_linked)
        for unmatched, label in (
            (patient_ids, "patients"),
            (accession_numbers, "accession numbers"),
        ):
            if unmatched:
                self.notes.append(
                    f"No study matches for {len(unmatched)} of the {label} asked for."
                )
        if placeholder_id_count:
            self.notes.append(
                f"{placeholder_id_count} studies have a patient ID that over "
                f"{MAX_STUDIES_PER_PATIENT} MRI studies share. Each is taken as a patient of its "
                "own, with no clinical values."
            )


def _build_remote_part(name: str, record: StudyRecord) -> StudyPart:
    attributes = {
        "study_uid": record.study_uid,
        "patient_id": record.patient_id,
        "issuer": record.issuer,
        "study_date": record.study_date,
        "study_time": record.study_time,
        "accession_number": record.accession_number,
        "description": record.description,
        "modalities": record.modalities,
        "instances": record.instances,
    }
    # Without an instance count, changes are undetectable, so the fingerprint expires daily.
    fingerprint = compute_fingerprint(attributes, record.instances or date.today())
    return StudyPart(record, "remote", name, (), fingerprint)


def _open_client(
    name: str, config: Config, method: Literal["get", "move"] | None
) -> QueryRetrieveClient:
    configured_sources: tuple[Any, ...] = (*config.peers, *config.dicomweb)
    if "://" not in name and name not in {source.name for source in configured_sources}:
        raise BatchError(f"{name} is not a file, a directory, a URL or a configured peer.")
    from node.network.clients import create_archive_client

    return create_archive_client(name, config, method)


def _find_unneeded_uids(entries: Sequence[BatchEntry], max_interval_days: int) -> list[str]:
    """Return the unselected `entries` that cannot be the baseline of a selected one."""
    if all(entry.is_selected for entry in entries):
        return []
    follow_ups = [
        (entry.record, pipelines)
        for entry in entries
        if entry.is_selected and (pipelines := get_candidate_pipelines(entry.record))
    ]
    return [
        entry.record.study_uid
        for entry in entries
        if not entry.is_selected
        and not any(
            is_prior_candidate(entry.record, follow_up, pipelines, max_interval_days)
            for follow_up, pipelines in follow_ups
        )
    ]
