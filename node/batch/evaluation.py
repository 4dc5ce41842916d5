"""Evaluation of the automatic segmentation against the reference masks of many studies."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from models.files import write_atomically
from node import __version__
from node.batch.checkpoint import BatchEntry, CheckpointStore
from node.batch.errors import BatchError
from node.batch.job import BatchJob
from node.batch.table_writer import TableRow, write_rows
from node.config.loader import Config
from pipelines.evaluation.case import SIZE_NAMES, CaseEvaluation, evaluate_study
from pipelines.evaluation.summary import ERROR_NAMES, EvaluationSummary, summarize_cases
from pipelines.findings import FrozenRecord, SegmenterIdentity
from pipelines.options import AnalysisRequest, Corrections
from pipelines.result import AnalysisResult

if TYPE_CHECKING:
    from pipelines.study.model import Study

TABLE_NAME, SUMMARY_NAME, REPORT_NAME = "cases.csv", "summary.json", "report.html"
CASE_COLUMNS = (
    "patient_id", "study_date", "status", "dice", "index_detected", "false_positive_count",
    *ERROR_NAMES, "index_dice", "tumor_detected", "surface_distance_mm", "hausdorff_95_mm",
    "reference_lesion_count", "detected_lesion_count", "lesion_count", "suspicious_count",
    *SIZE_NAMES, *(f"reference_{name}" for name in SIZE_NAMES),
    "index_x_mm", "index_y_mm", "index_z_mm", "segmenter", "segmenter_version",
    "study_id", "reason",
)  # fmt: skip


class EvaluationOutput(FrozenRecord):
    case: CaseEvaluation
    is_partial: bool = False
    segmenter: SegmenterIdentity | None = None


class EvaluationJob(BatchJob[EvaluationOutput]):
    output_type = EvaluationOutput
    # Set by `finalize_run`.
    summary: EvaluationSummary

    def __init__(self, directory: Path, config: Config, is_partial: bool) -> None:
        self._directory, self._is_partial = directory.resolve(), is_partial
        self.work_directory = self._directory / ".evaluation.work"
        if (self._directory / TABLE_NAME).exists() and not self.work_directory.exists():
            raise BatchError(f"--out would overwrite {directory / TABLE_NAME}. Choose another.")
        self.request = AnalysisRequest(settings=config.analysis)
        self.analyzer = partial(_evaluate_study, is_partial=is_partial)

    def is_output_intact(self, study_uid: str, output: EvaluationOutput) -> bool:
        return output.is_partial == self._is_partial

    def finalize_run(self, checkpoints: CheckpointStore) -> list[str]:
        from pipelines.evaluation.report import ReportCase, get_severity_key, write_report

        # Overlays are loaded one study at a time, so that memory does not grow with their count.
        results = []
        for entries in checkpoints.iter_patients():
            for entry in (entry for entry in entries if entry.is_selected):
                output = self._load_output(checkpoints, entry)
                case = output.case.model_copy(update={"views": ()})
                results.append((entry, output.model_copy(update={"case": case})))
        self.summary = summarize_cases([output.case for _, output in results])

        def iter_rows() -> Iterator[TableRow]:
            return (_build_row(entry, output) for entry, output in results)

        write_rows(iter_rows, self._directory / TABLE_NAME, CASE_COLUMNS)
        with write_atomically(self._directory / SUMMARY_NAME) as path:
            path.write_text(self.summary.model_dump_json(indent=2), encoding="utf-8")
        cases = (
            ReportCase(_format_title(entry), self._load_output(checkpoints, entry).case)
            for entry, _ in sorted(results, key=lambda result: get_severity_key(result[1].case))
        )
        segmenters = sorted({str(output.segmenter) for _, output in results if output.segmenter})
        facts = {"Segmenter": ", ".join(segmenters) or "none", "Prognode": __version__}
        if self._is_partial:
            facts["Reference"] = "partial, so only the slices that it marks are scored"
        with write_atomically(self._directory / REPORT_NAME) as path:
            write_report(path, self.summary, cases, facts)
        return []

    def _load_output(self, checkpoints: CheckpointStore, entry: BatchEntry) -> EvaluationOutput:
        return self.get_output(checkpoints, entry) or EvaluationOutput(
            case=CaseEvaluation(status="failed", reason=entry.failure or "")
        )


def _evaluate_study(
    study: Study, request: AnalysisRequest, is_partial: bool
) -> tuple[AnalysisResult, EvaluationOutput]:
    # A radiologist's corrections would hide the segmenter's errors.
    request = request.model_copy(update={"corrections": Corrections()})
    findings, case = evaluate_study(study, request, is_partial)
    output = EvaluationOutput(case=case, is_partial=is_partial, segmenter=findings.segmenter)
    return AnalysisResult(findings.model_copy(update={"views": ()})), output


def _build_row(entry: BatchEntry, output: EvaluationOutput) -> TableRow:
    record, case, segmenter = entry.record, output.case, output.segmenter
    return {name: round(value, 4) for name, value in case.metrics.items()} | {
        "patient_id": record.patient_id,
        "study_date": record.study_date.isoformat() if record.study_date else None,
        "study_id": record.study_uid,
        "status": case.status,
        "reason": case.reason or None,
        "segmenter": segmenter.name if segmenter else None,
        "segmenter_version": segmenter.version if segmenter else None,
    }


def _format_title(entry: BatchEntry) -> str:
    record = entry.record
    return f"{record.patient_id or record.study_uid} {record.study_date or ''}".strip()
