"""Processing of one patient in a batch run: analyze every study, then build each output."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from models.errors import PrognodeError
from node import __version__
from node.batch.checkpoint import BatchEntry, CheckpointStore
from node.batch.errors import BatchError
from node.batch.executor import WorkerPool
from node.batch.job import BatchJob, FinishedStudy
from node.batch.patient_data import PatientDataLoader, StudyAmendments
from node.batch.progress import ProgressReporter
from node.batch.sources import StudySources
from node.batch.task import AnalysisTask, TaskFailure, analyze_parts, call_task
from node.config.loader import Config
from node.network.query import StudyRecord
from node.results.digest import compute_digest
from node.scoring.patient import PatientRecord
from node.store.results import StudyAnalysis
from node.worker import WorkerError
from node.workflow.history import (
    add_studies,
    build_failed_findings,
    get_candidate_pipelines,
    is_mri_candidate,
)
from pipelines.findings import Findings, FrozenRecord, StudyIdentity


class _AnalyzedStudy[Output](NamedTuple):
    entry: BatchEntry
    input_key: str
    analysis: StudyAnalysis
    # The output of the job's analyzer, or else of a previous run.
    output: Output | None
    is_cached: bool


@dataclass
class PatientProcessor[Output: FrozenRecord]:
    config: Config
    sources: StudySources
    patient_loader: PatientDataLoader
    pool: WorkerPool
    job: BatchJob[Output]
    checkpoints: CheckpointStore
    thread_count: int
    progress: ProgressReporter
    outcome_counts: Counter[str]
    # The names and versions of the request's segmenters, which can be replaced between runs.
    segmenters: list[str]

    def process_patient(self, entries: list[BatchEntry]) -> None:
        record, amendments = self.patient_loader.load_patient_data(
            entries[0].record.patient_id if entries[0].is_linked else "",
            [entry.record.study_uid for entry in entries],
        )
        analyzed: dict[str, _AnalyzedStudy[Output]] = {}
        finished: list[FinishedStudy[Output]] = []
        with self._create_temp_directory() as directory:
            for entry in entries:
                study_uid = entry.record.study_uid
                with self._record_failure(entry):
                    analyzed[study_uid] = self._analyze_study(
                        entry, amendments[study_uid], Path(directory)
                    )
                self.progress.advance(1)
            record = _add_entries(record, entries, analyzed)
            for study in analyzed.values():
                if study.entry.is_selected:
                    with self._record_failure(study.entry):
                        finished.append(self._finish_study(study, record))
        baselines = [study.analysis for study in analyzed.values() if not study.entry.is_selected]
        self.outcome_counts.update(["used as a baseline"] * len(baselines))
        self.job.publish_patient(finished, baselines, record)

    def _analyze_study(
        self, entry: BatchEntry, amendments: StudyAmendments, patient_directory: Path
    ) -> _AnalyzedStudy[Output]:
        job, checkpoints, study_uid = self.job, self.checkpoints, entry.record.study_uid
        if amendments.has_patient_conflict:
            raise BatchError("The node has this study under conflicting patient IDs. Resolve that.")
        parts = checkpoints.get_parts(study_uid)
        request = job.request.model_copy(
            update={"default_issuer": entry.record.issuer, "corrections": amendments.corrections}
        )
        input_key = compute_digest(
            sum(part.fingerprint for part in parts),
            request.model_dump_json(),
            __version__,
            self.segmenters,
        )
        if patient := amendments.patient:
            input_key = compute_digest(input_key, patient.model_dump_json())
        if amendments.rejected_uids:
            input_key = compute_digest(input_key, amendments.rejected_uids)
        # A baseline has its own key, to preserve the checkpoint of a run that selected the study.
        checkpoint_key = study_uid if entry.is_selected else f"baseline {study_uid}"
        previous = checkpoints.get_output(checkpoint_key, job.output_type)
        if previous is None or job.is_output_intact(study_uid, previous):
            for key in dict.fromkeys((checkpoint_key, study_uid)):
                if analysis := checkpoints.get_analysis(key, input_key):
                    return _AnalyzedStudy(entry, input_key, analysis, previous, is_cached=True)
        with self._create_temp_directory() as directory:
            task = AnalysisTask(
                parts,
                self.sources.retrieve_parts(parts, Path(directory)),
                request,
                amendments,
                job.analyzer if entry.is_selected else None,
                self.config.limits,
                Path(directory),
                patient_directory,
                self.thread_count,
            )
            analysis, output = self._run_task(partial(analyze_parts, task))
        # Subtraction volumes do not outlive the run, so such an analysis is saved with its output.
        if not (entry.is_selected and analysis.subtractions_directory):
            checkpoints.save_checkpoint(checkpoint_key, input_key, analysis, output or previous)
        return _AnalyzedStudy(entry, input_key, analysis, output or previous, is_cached=False)

    def _finish_study(
        self, study: _AnalyzedStudy[Output], record: PatientRecord
    ) -> FinishedStudy[Output]:
        study_uid, analysis = study.entry.record.study_uid, study.analysis
        findings, output = analysis.findings, study.output
        if builder := self.job.create_output_builder(study_uid, output):
            findings, output = self._run_task(partial(builder, analysis, record))
        if output is None:
            raise BatchError("The job has neither an analyzer nor an output builder.")
        self.checkpoints.save_checkpoint(study_uid, study.input_key, analysis, output)
        self.outcome_counts["unchanged" if study.is_cached else "analysed"] += 1
        return FinishedStudy(analysis._replace(subtractions_directory=None), findings, output)

    def _run_task[Value](self, function: Callable[[], Value]) -> Value:
        run, outcome = partial(self.pool.run, call_task, function, self.config.node), None
        # A worker can die for reasons unrelated to the study, so retry once.
        with suppress(WorkerError):
            outcome = run()
        outcome = outcome or run()
        if isinstance(outcome, TaskFailure):
            raise BatchError(outcome.message)
        return outcome

    @contextmanager
    def _record_failure(self, entry: BatchEntry) -> Iterator[None]:
        try:
            yield
        except PrognodeError as error:
            self.checkpoints.mark_failed(entry.record.study_uid, str(error))
            self.outcome_counts["failed" if entry.is_selected else "failed as a baseline"] += 1

    def _create_temp_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.job.work_directory / "images")


def _add_entries(
    record: PatientRecord, entries: list[BatchEntry], analyzed: dict[str, _AnalyzedStudy]
) -> PatientRecord:
    """Add the MRI studies of `entries`. A failed one retains any findings that the node has."""
    stored_uids, findings = {prior.study_uid for prior in record.priors}, list[Findings]()
    for study in (entry.record for entry in entries if is_mri_candidate(entry.record)):
        if study.study_uid in analyzed:
            findings.append(analyzed[study.study_uid].analysis.findings)
        elif study.study_uid not in stored_uids:
            findings += [
                build_failed_findings(study.study_uid, _get_identity(study), pipeline, "")
                for pipeline in sorted(get_candidate_pipelines(study))
            ]
    issuers = record.issuers | {entry.record.issuer for entry in entries}
    return add_studies(replace(record, issuers=issuers), findings)


def _get_identity(record: StudyRecord) -> StudyIdentity:
    return StudyIdentity(
        patient_id=record.patient_id,
        issuer=record.issuer,
        study_date=record.study_date,
        study_time=record.study_time,
    )
