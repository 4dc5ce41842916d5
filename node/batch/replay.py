"""Replay: writes a directory of results for each study, and a summary table."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from models.files import write_atomically
from models.registry import ModelRegistry
from node.batch.checkpoint import BatchEntry, CheckpointStore
from node.batch.discovery import RESULT_FILE_PATTERN
from node.batch.errors import BatchError
from node.batch.job import BatchJob, FinishedStudy
from node.batch.table_writer import TableRow, write_rows
from node.config.loader import Config
from node.config.network import ResultKind
from node.results.digest import compute_digest
from node.results.objects import ResultObject
from node.scoring.inputs import get_required_features
from node.scoring.patient import PatientRecord
from node.store.results import PublishedVersion, StoredResult, StudyAnalysis
from pipelines.findings import Findings, FrozenRecord, LesionPrediction
from pipelines.options import AnalysisRequest

TABLE_NAME = "studies.csv"
JSON_NAME, PDF_NAME, PNG_NAME = "findings.json", "report.pdf", "summary.png"
REPLAY_COLUMNS = (
    "study_uid", "patient_id", "study_date", "status", "pipeline", "priority", "reason", "lesions",
    "side", "volume_ml", "diameter_mm", "change",
)  # fmt: skip
DELIVERY_TIMEOUT_SECONDS = 60


class ReplayStudyOutput(FrozenRecord):
    # 0 if the study has no result objects, for example a study of another organ.
    version: int = 0
    digest: str = ""
    objects: tuple[ResultObject, ...] = ()
    row: Mapping[str, int | float | str | None] = Field(default_factory=dict)


class ReplayJob(BatchJob[ReplayStudyOutput]):
    output_type = ReplayStudyOutput

    def __init__(
        self, output_directory: Path, config: Config, registry: ModelRegistry, send: bool
    ) -> None:
        if send:
            _check_destinations(config)
        self.output_directory = output_directory.resolve()
        self.work_directory = self.output_directory / ".work"
        self.request = AnalysisRequest(
            settings=config.analysis,
            features=get_required_features(registry),
            with_kinetic_overlays="kinetics" in config.requested_result_kinds,
        )
        self._config, self._registry, self._send = config, registry, send
        self._rejection_reasons: dict[str, str] = {}

    def is_output_intact(self, study_uid: str, output: ReplayStudyOutput) -> bool:
        directory = self.output_directory / get_study_directory_name(study_uid)
        return all((directory / item.path.name).exists() for item in output.objects)

    def create_output_builder(
        self, study_uid: str, previous: ReplayStudyOutput | None
    ) -> _ReplayResultWriter:
        previous = previous or ReplayStudyOutput()
        version = PublishedVersion(previous.version, previous.digest, previous.objects)
        if self._send:
            from node.workflow.replay_import import find_sent_version

            # The version sent to the PACS determines the next version and the predecessor SR.
            version = find_sent_version(self._config, study_uid) or version
        # Workers may be remote, and must not receive DICOMweb credentials.
        config = self._config.model_copy(update={"dicomweb": ()})
        directory = self.output_directory / get_study_directory_name(study_uid)
        return _ReplayResultWriter(
            directory,
            config,
            self._registry,
            version,
            self._config.requested_result_kinds,
        )

    def publish_patient(
        self,
        studies: Sequence[FinishedStudy[ReplayStudyOutput]],
        baselines: Sequence[StudyAnalysis],
        record: PatientRecord,
    ) -> None:
        results = [
            (analysis, StoredResult(findings, output.version, output.digest, [*output.objects]))
            for analysis, findings, output in studies
            if output.objects
        ]
        if self._send and results:
            from node.workflow.replay_import import import_replay_results

            self._rejection_reasons |= import_replay_results(
                self._config, results, baselines, record.values
            )

    def finalize_run(self, checkpoints: CheckpointStore) -> list[str]:
        model_columns = [
            _format_column_name(registry_entry.card.name, registry_entry.shadow)
            for registry_entry in self._registry.list_entries()
        ]
        write_rows(
            lambda: self._iter_rows(checkpoints),
            self.output_directory / TABLE_NAME,
            (*REPLAY_COLUMNS, *model_columns),
        )
        for entry in _iter_selected_entries(checkpoints):
            if entry.failure:
                # A previous run's findings would be mistaken for this run's.
                directory = self.output_directory / get_study_directory_name(entry.record.study_uid)
                for name in (JSON_NAME, PDF_NAME, PNG_NAME):
                    (directory / name).unlink(missing_ok=True)
        if not self._send:
            return []
        from node.workflow.delivery import drain_outbox

        rejection_messages = [
            f"{uid} was not sent: {reason}" for uid, reason in self._rejection_reasons.items()
        ]
        return [*rejection_messages, *drain_outbox(self._config, DELIVERY_TIMEOUT_SECONDS)]

    def _iter_rows(self, checkpoints: CheckpointStore) -> Iterator[TableRow]:
        for entry in _iter_selected_entries(checkpoints):
            record, failure, output = (
                entry.record,
                entry.failure,
                self.get_output(checkpoints, entry),
            )
            id_columns = {
                "study_uid": record.study_uid,
                "patient_id": record.patient_id,
                "study_date": str(record.study_date or ""),
            }
            failure_columns = {"status": "failed", "priority": "not-assessed", "reason": failure}
            yield {**id_columns, **(output.row if output else failure_columns)}


@dataclass(frozen=True)
class _ReplayResultWriter:
    directory: Path
    config: Config
    registry: ModelRegistry
    previous: PublishedVersion
    requested_kinds: frozenset[ResultKind]

    def __call__(
        self, analysis: StudyAnalysis, record: PatientRecord
    ) -> tuple[Findings, ReplayStudyOutput]:
        from node.scoring.score import score_study
        from node.workflow.publication import write_next_version

        scoring = score_study(analysis.findings, record, self.registry, self.config)
        findings = scoring.findings
        self.directory.mkdir(mode=0o700, exist_ok=True)
        # An SR that was written must be superseded, even if the study is now of another organ.
        if self.previous.version:
            analysis = analysis._replace(reportable=True)
        result = write_next_version(
            findings, analysis, self._localize_previous(), self.directory, self.requested_kinds
        )
        self._remove_stale_objects(result.objects)
        self._write_documents(result)
        with write_atomically(self.directory / JSON_NAME) as temporary_path:
            temporary_path.write_text(findings.to_summary_json(), encoding="utf-8")
        return findings, ReplayStudyOutput(
            version=result.version,
            digest=result.digest,
            objects=tuple(result.objects),
            row=_build_summary_row(findings, scoring.shadow_predictions),
        )

    def _write_documents(self, result: StoredResult) -> None:
        """Write the files that open without DICOM software, unless they are up to date."""
        pdf_path, png_path = self.directory / PDF_NAME, self.directory / PNG_NAME
        if not result.objects or all(
            path.exists() and path.stat().st_mtime_ns >= result.objects[-1].path.stat().st_mtime_ns
            for path in (pdf_path, png_path)
        ):
            return
        from node.results.export import export_pdf, export_summary_png

        export_pdf(result.findings, result.version, result.objects, pdf_path)
        export_summary_png(result.objects, png_path)

    def _localize_previous(self) -> PublishedVersion:
        """Return the previous version with its files in `directory`, and without lost series."""
        objects = [self._copy_to_directory(item) for item in self.previous.objects]
        lost_series_uids = {item.series_uid for item in objects if not item.path.exists()}
        # An SR is referenced as predecessor even if its file is lost; the rest is regenerated.
        return PublishedVersion(
            self.previous.version,
            "" if lost_series_uids else self.previous.digest,
            [
                item
                for item in objects
                if item.kind == "sr" or item.series_uid not in lost_series_uids
            ],
            self.previous.findings,
        )

    def _copy_to_directory(self, result_object: ResultObject) -> ResultObject:
        """Copy `result_object` from the node or a previous output directory, if necessary."""
        path = self.directory / result_object.path.name
        if not path.exists() and result_object.path.exists():
            with write_atomically(path) as temporary_path:
                shutil.copyfile(result_object.path, temporary_path)
        return result_object.model_copy(update={"path": path})

    def _remove_stale_objects(self, current_objects: Sequence[ResultObject]) -> None:
        """Delete superseded objects, and those left by a killed run."""
        current_names = {result_object.path.name for result_object in current_objects}
        for path in self.directory.iterdir():
            if RESULT_FILE_PATTERN.fullmatch(path.name) and path.name not in current_names:
                path.unlink()


def get_study_directory_name(study_uid: str) -> str:
    """Return `study_uid`, or its digest if the UID is unsafe as a path component."""
    is_safe_name = re.fullmatch(r"[0-9A-Za-z][\w.-]{0,63}", study_uid, re.ASCII)
    return study_uid if is_safe_name else compute_digest(study_uid)[:32]


def _iter_selected_entries(checkpoints: CheckpointStore) -> Iterator[BatchEntry]:
    return (
        entry for entries in checkpoints.iter_patients() for entry in entries if entry.is_selected
    )


def _format_column_name(model: str, is_shadow: bool) -> str:
    return f"{'shadow' if is_shadow else 'probability'}_{model}"


def _build_summary_row(
    findings: Findings, shadow_predictions: tuple[LesionPrediction, ...]
) -> TableRow:
    is_assessed = findings.priority != "not-assessed"
    row: dict[str, float | str | None] = {
        "status": "ok" if is_assessed else "not-assessed",
        "pipeline": findings.pipeline,
        "priority": findings.priority,
        "reason": findings.reason,
        "lesions": len(findings.lesions) if is_assessed else None,
    }
    if index_lesion := findings.index_lesion:
        sizes = {
            "volume_ml": round(index_lesion.volume_ml, 3),
            "diameter_mm": round(index_lesion.diameter_mm, 1),
        }
        row |= {"side": index_lesion.side, **sizes}
    if findings.comparison:
        row["change"] = findings.comparison.category
    for is_shadow, predictions in ((False, findings.predictions), (True, shadow_predictions)):
        for prediction in predictions:
            applies_to_index_lesion = prediction.lesion in (
                None,
                index_lesion and index_lesion.number,
            )
            if prediction.probability is not None and applies_to_index_lesion:
                row[_format_column_name(prediction.model, is_shadow)] = prediction.probability
    return row


def _check_destinations(config: Config) -> None:
    from node.network.clients import create_instance_destinations

    if not (create_instance_destinations(config) or config.ris):
        raise BatchError("--send needs a config in which some peer has send_results = true.")
