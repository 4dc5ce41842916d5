"""Job handlers: call the workflow for a claimed job, and commit its outcome."""

import pkgutil
import shutil
from collections.abc import Callable
from pathlib import Path

from node.config.loader import Config
from node.store import jobs
from node.store.database import Store, open_store
from node.store.studies import StudyRow, find_study
from node.workflow.outcome import JobOutcome

Workflow = Callable[[Store, Config, StudyRow, jobs.Job], JobOutcome]

# Named, so that only workers import the imaging libraries.
WORKER_WORKFLOWS: dict[jobs.JobKind, str] = {
    "analyse": "node.workflow.analysis_job:analyze_stored_study",
    "report": "node.workflow.report_job:report_stored_study",
}


def prepare_worker(kind: jobs.JobKind, models_directory: Path) -> None:
    if kind == "analyse":
        pkgutil.resolve_name("node.workflow.analysis_job:preload_feature_kernels")(models_directory)


def handle_worker_job(config: Config, job: jobs.Job) -> None:
    handle_job(config, pkgutil.resolve_name(WORKER_WORKFLOWS[job.kind]), job)


def handle_job(config: Config, workflow: Workflow, job: jobs.Job) -> None:
    with open_store(config.node.data_dir) as store:
        if not (study := find_study(store, job.study_uid)):
            return
        outcome = workflow(store, config, study, job)
        with store.atomic():
            # The claim is lost if the study was erased. A report whose inputs have changed since
            # the claim is already stale, and is not sent.
            is_valid = jobs.is_latest_request if job.kind == "report" else jobs.is_job_claimed
            if is_valid(store, job):
                outcome.save()
            elif outcome.new_directory:
                shutil.rmtree(outcome.new_directory, ignore_errors=True)
            match outcome.state:
                case "done":
                    jobs.complete_job(store, job)
                case "waiting":
                    jobs.defer_job(store, job, outcome.due_at, outcome.note)
                case "failed":
                    jobs.mark_job_failed(store, job, outcome.note)
