"""Cohort tables: one row per lesion and visit, with the same model inputs as in service."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from models.clinical.variables import DATE_VARIABLES, VARIABLES
from models.tables import validate_table_path
from node.batch.checkpoint import BatchEntry, CheckpointStore, move_checkpoint_store
from node.batch.cohort_columns import ExtraColumns
from node.batch.contact_sheet import Tile, write_contact_sheets
from node.batch.job import BatchJob, FinishedStudy
from node.batch.pseudonyms import Pseudonymizer, redact_uids
from node.batch.table_writer import TableRow, write_rows
from node.clinical.table import ClinicalTable
from node.config.loader import Config
from node.config.settings import ClinicalSettings
from node.results.digest import compute_digest
from node.scoring.context import StudyContext, build_study_context
from node.scoring.inputs import build_acquisition_columns, build_input_row
from node.scoring.patient import PatientRecord
from node.scoring.priors import continues_examination
from node.store.results import StudyAnalysis
from node.text import format_headline
from pipelines.features.sets import FeatureSet
from pipelines.findings import Findings, FrozenRecord, Lesion
from pipelines.options import AnalysisRequest, FeatureRequest

COHORT_COLUMNS = (
    "patient_id", "study_id", "visit", "lesion", "is_index", "side", "source", "reader", "status",
    "reason", "pipeline", "timing", "days_since_start", "synthetic", "feature_set",
    "feature_fingerprint", "lossy", "segmenter", "segmenter_version", "manufacturer",
    "scanner_model", "field_strength_t", "voxel_size_mm", "plane", "phase_seconds", "tracer",
)  # fmt: skip


class CohortStudyOutput(FrozenRecord):
    rows: list[dict[str, int | float | str | None]]
    caption: str = ""
    png: bytes | None = None
    # Read from the images, because a query response may omit them.
    issuer: str = ""
    birth_date: date | None = None
    # False for a study of another organ.
    is_visit: bool = True
    # True if an earlier study belongs to the same examination.
    continues_visit: bool = False


class _CohortStudy(NamedTuple):
    output: CohortStudyOutput
    # The patient_id, study_id and visit columns.
    id_columns: dict[str, Any]
    # The patient's ID in the clinical table, if any, and all issuers of that ID.
    patient_id: str | None
    issuers: set[str]


class CohortJob(BatchJob[CohortStudyOutput]):
    output_type = CohortStudyOutput
    work_directory_advice = " Give --work-dir a private directory that they share."

    def __init__(
        self,
        table_path: Path,
        work_root: Path,
        feature_set: FeatureSet,
        config: Config,
        clinical_tables: Sequence[ClinicalTable],
        pseudonymizer: Pseudonymizer | None,
        keep_columns: Sequence[str] = (),
        perturbation_count: int = 0,
    ) -> None:
        validate_table_path(table_path)
        self.table_path = table_path.resolve()
        path_digest = compute_digest(str(self.table_path))[:12]
        self.work_directory = work_root.resolve() / f".{table_path.name}-{path_digest}.work"
        self.contact_sheet_directory = self.table_path.with_name(f"{table_path.stem}-outlines")
        feature_request = FeatureRequest(
            feature_set=feature_set.name, definition=feature_set.definition
        )
        self.request = AnalysisRequest(
            settings=config.analysis,
            features=(feature_request,),
            all_readers=True,
            perturbation_count=perturbation_count,
        )
        self.lesion_row_count = 0
        self.extra_columns = ExtraColumns(
            clinical_tables, COHORT_COLUMNS, keep_columns, is_pseudonymized=bool(pseudonymizer)
        )
        self._feature_set, self._pseudonymizer = feature_set, pseudonymizer
        self._variable_names = {value.name for table in clinical_tables for value in table.values}
        self._row_builder = _CohortRowBuilder(feature_set.name, config.clinical, perturbation_count)
        # 0.1.0 had the real identifiers beside the table, where they were shared with it.
        move_checkpoint_store(
            self.table_path.with_name(f".{table_path.name}.work"), self.work_directory
        )

    def create_output_builder(
        self, study_uid: str, previous: CohortStudyOutput | None
    ) -> _CohortRowBuilder:
        return self._row_builder

    def publish_patient(
        self,
        studies: Sequence[FinishedStudy[CohortStudyOutput]],
        baselines: Sequence[StudyAnalysis],
        record: PatientRecord,
    ) -> None:
        rows = (row for study in studies for row in study.output.rows)
        self.lesion_row_count += sum(row["status"] == "ok" for row in rows)

    def finalize_run(self, checkpoints: CheckpointStore) -> list[str]:
        variables = [
            name
            for name in VARIABLES
            if name in self._variable_names and name not in DATE_VARIABLES
        ]
        leading_columns = (*COHORT_COLUMNS, *self.extra_columns.output_names.values(), *variables)
        self.table_path.parent.mkdir(parents=True, exist_ok=True)
        self._feature_set.save_definition(self.table_path)
        write_rows(
            lambda: self._iter_rows(checkpoints),
            self.table_path,
            leading_columns + self._feature_set.measurements,
        )
        write_contact_sheets(self._iter_tiles(checkpoints), self.contact_sheet_directory)
        return []

    def _iter_rows(self, checkpoints: CheckpointStore) -> Iterator[TableRow]:
        provenance = {
            "feature_set": self._feature_set.name,
            "feature_fingerprint": self._feature_set.fingerprint,
        }
        for study in self._iter_studies(checkpoints):
            for row in study.output.rows:
                reason = {"reason": self._redact_reason(str(row["reason"] or "")) or None}
                yield (
                    self._get_outcomes(study, row.get("side"))
                    | row
                    | reason
                    | study.id_columns
                    | provenance
                )

    def _iter_tiles(self, checkpoints: CheckpointStore) -> Iterator[Tile]:
        for output, id_columns, *_ in self._iter_studies(checkpoints):
            if output.is_visit:
                title = f"{id_columns['patient_id']}  visit {id_columns['visit']}"
                yield Tile(title, self._redact_reason(output.caption), output.png)

    def _iter_studies(self, checkpoints: CheckpointStore) -> Iterator[_CohortStudy]:
        pseudonymize = self._pseudonymizer
        # Sort by pseudonym: ordering by real ID would let a list of IDs reverse the pseudonyms.
        for entries in checkpoints.iter_patients(
            partial(pseudonymize, "P") if pseudonymize else str
        ):
            outputs = [
                self.get_output(checkpoints, entry) or _build_failed_output(entry)
                for entry in entries
            ]
            issuers = {output.issuer for output in outputs} - {""}
            birth_dates = sorted(
                {
                    study_output.birth_date
                    for study_output in outputs
                    if study_output.birth_date and not study_output.issuer
                }
            )
            visit_counts = Counter[str]()
            for entry, output in zip(entries, outputs, strict=True):
                study_uid = entry.record.study_uid
                patient_key = entry.record.patient_id if entry.is_linked else study_uid
                # As in HL7, the issuer follows the ID. It is added only if two patients share the
                # ID.
                patient_key += f"^^^{output.issuer}" if len(issuers) > 1 else ""
                is_shared = len(birth_dates) > 1 and not output.issuer
                if is_shared and output.birth_date:
                    patient_key += f"#{birth_dates.index(output.birth_date) + 1}"
                visit_counts[patient_key] += output.is_visit and not output.continues_visit
                id_columns = {
                    "patient_id": pseudonymize("P", patient_key) if pseudonymize else patient_key,
                    "study_id": pseudonymize("S", study_uid) if pseudonymize else study_uid,
                    "visit": visit_counts[patient_key] if output.is_visit else None,
                }
                clinical_id = entry.record.patient_id if entry.is_linked and not is_shared else None
                if entry.is_selected:
                    yield _CohortStudy(output, id_columns, clinical_id, issuers)

    def _get_outcomes(self, study: _CohortStudy, side: Any) -> dict[str, Any]:
        if not study.patient_id:
            return {}
        return self.extra_columns.get_cells(
            study.patient_id, study.output.issuer, side, study.issuers
        )

    def _redact_reason(self, reason: str) -> str:
        return redact_uids(reason) if self._pseudonymizer else reason


@dataclass(frozen=True)
class _CohortRowBuilder:
    feature_set: str
    settings: ClinicalSettings
    perturbation_count: int

    def __call__(
        self, analysis: StudyAnalysis, record: PatientRecord
    ) -> tuple[Findings, CohortStudyOutput]:
        context = build_study_context(analysis.findings, record, self.settings)
        findings = context.findings
        study_date, treatment_start = findings.identity.study_date, context.timeline.treatment_start
        study_columns = {
            "pipeline": findings.pipeline,
            "timing": context.timing,
            "days_since_start": (study_date - treatment_start).days
            if study_date and treatment_start
            else None,
            "synthetic": int(findings.identity.synthetic),
            "lossy": int(bool(findings.lossy_compressions)),
            **build_acquisition_columns(findings, 0),
        }
        rows: list[Any] = [
            study_columns | self._build_lesion_row(context, lesion, reader_index)
            for lesion in findings.confident_lesions
            for reader_index in range(1 + len(lesion.other_readers))
        ]
        caption = format_headline(findings)
        if findings.priority == "not-assessed":
            rows = [study_columns | {"status": "not-assessed", "reason": findings.reason}]
            caption = findings.reason
        elif not rows:
            rows = [study_columns | {"status": "no-lesion", "reason": caption}]
        output = CohortStudyOutput(
            rows=rows,
            caption=caption,
            png=findings.views[0].png if findings.views else None,
            issuer=findings.identity.issuer,
            birth_date=findings.identity.birth_date,
            is_visit=analysis.reportable,
            continues_visit=continues_examination(findings, context.patient.studies),
        )
        return findings, output

    def _build_lesion_row(
        self, context: StudyContext, lesion: Lesion, reader_index: int
    ) -> dict[str, Any]:
        features = (lesion.features, *lesion.other_readers)[reader_index].get(self.feature_set)
        values, missing = (features.values, features.missing) if features else ({}, {})
        is_perturbed = reader_index > len(lesion.other_readers) - self.perturbation_count
        row: dict[str, Any] = {
            **build_acquisition_columns(context.findings, lesion.outline.reference),
            "phase_seconds": _format_phase_times(lesion),
            "lesion": lesion.number,
            "is_index": int(lesion.is_index),
            "side": lesion.side,
            "source": "perturbed" if is_perturbed else lesion.source,
            "reader": reader_index + 1,
            "status": "ok",
            "reason": " ".join(dict.fromkeys(missing.values())) or None,
        }
        inputs = values if reader_index else build_input_row(context, lesion, self.feature_set)
        return row | inputs | dict.fromkeys(missing)


def _format_phase_times(lesion: Lesion) -> str | None:
    times = (point.seconds for point in lesion.curve[1:])
    return " ".join(f"{seconds:.0f}" for seconds in times if seconds is not None) or None


def _build_failed_output(entry: BatchEntry) -> CohortStudyOutput:
    reason = entry.failure or ""
    row: Any = {"status": "failed", "reason": reason}
    return CohortStudyOutput(rows=[row], caption=reason, issuer=entry.record.issuer)
