"""What distinguishes one batch command from another: the typed output that it builds per study."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from node.batch.checkpoint import BatchEntry, CheckpointStore
from node.scoring.patient import PatientRecord
from node.store.results import StudyAnalysis
from pipelines.findings import Findings, FrozenRecord
from pipelines.options import AnalysisRequest

if TYPE_CHECKING:
    from pipelines.result import AnalysisResult
    from pipelines.study.model import Study

# Both run in a worker, so they must be picklable and small.
type Analyzer[Output] = Callable[[Study, AnalysisRequest], tuple[AnalysisResult, Output]]
# Returns the scored findings, and the output. The record has all studies of the patient.
type OutputBuilder[Output] = Callable[[StudyAnalysis, PatientRecord], tuple[Findings, Output]]


class FinishedStudy[Output](NamedTuple):
    analysis: StudyAnalysis
    findings: Findings
    output: Output


class BatchJob[Output: FrozenRecord](ABC):
    """For each patient, the runner analyzes every study, then builds the output of each.

    An output that depends on pixel data comes from `analyzer`, and is checkpointed with the
    analysis. One that depends on the patient's history comes from `create_output_builder`, and is
    built again on every run.
    """

    output_type: type[Output]
    # Contains the checkpoint store and retrieved images.
    work_directory: Path
    # Ends the error for a `work_directory` that a Dask worker cannot see.
    work_directory_advice = ""
    request: AnalysisRequest
    # Replaces the routed pipeline for selected studies.
    analyzer: Analyzer[Output] | None = None

    def is_output_intact(self, study_uid: str, output: Output) -> bool:
        """Return whether a previous run's `output` can be updated without pixel data."""
        return True

    def create_output_builder(
        self, study_uid: str, previous: Output | None
    ) -> OutputBuilder[Output] | None:
        """Return the builder for `study_uid`, or None to retain the output of `analyzer`."""
        return None

    def publish_patient(  # noqa: B027
        self,
        studies: Sequence[FinishedStudy[Output]],
        baselines: Sequence[StudyAnalysis],
        record: PatientRecord,
    ) -> None:
        """Publish one patient's `studies`, after their checkpoints are committed.

        `baselines` are the patient's studies that were analyzed but not selected.
        """

    @abstractmethod
    def finalize_run(self, checkpoints: CheckpointStore) -> list[str]:
        """Write the outputs that cover the whole run, and return any problem messages."""

    def get_output(self, checkpoints: CheckpointStore, entry: BatchEntry) -> Output | None:
        """Return the output of `entry`, or None if it failed or was not selected."""
        if entry.failure or not entry.is_selected:
            return None
        return checkpoints.get_output(entry.record.study_uid, self.output_type)
