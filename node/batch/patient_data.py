"""Patient data from outside the batch: the node's database and a clinical table."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from node.batch.checkpoint import StudyPart
from node.batch.indexing import read_birth_date
from node.clinical.values import ClinicalValue
from node.config.loader import Config
from node.network.query import StudyRecord
from node.scoring.patient import PatientRecord
from node.store.clinical import apply_merges
from node.store.database import DATABASE_NAME, open_store
from node.store.instances import get_rejected_instances
from node.store.patients import (
    IssuedId,
    MergeRule,
    PatientCorrection,
    list_merges,
    list_patient_corrections,
)
from node.store.results import get_corrections
from node.store.studies import find_conflicting_study_uids
from node.workflow.history import load_patient_record
from pipelines.options import Corrections

if TYPE_CHECKING:
    from node.clinical.table import ClinicalTable


class StudyAmendments(NamedTuple):
    """What the node was told about a study that its files do not show."""

    corrections: Corrections = Corrections()
    patient: PatientCorrection | None = None
    rejected_uids: tuple[str, ...] = ()
    has_patient_conflict: bool = False
    # The merge that supplies `patient`, unless the node has itself corrected the study.
    merge: MergeRule | None = None


class PatientData(NamedTuple):
    # Has the values stored in the node, followed by those of the clinical table.
    record: PatientRecord
    # By Study Instance UID.
    amendments: dict[str, StudyAmendments]


class PatientDataLoader:
    """Loads patient data from a node's database and clinical tables, all optional."""

    def __init__(
        self,
        config: Config | None,
        tables: Sequence[ClinicalTable] = (),
    ) -> None:
        has_database = config and (config.node.data_dir / DATABASE_NAME).exists()
        self._data_dir = config.node.data_dir if config and has_database else None
        self._merges: dict[IssuedId, MergeRule] = {}
        self._patient_corrections: dict[str, PatientCorrection] = {}
        self._study_merges: dict[str, MergeRule] = {}
        if self._data_dir:
            with open_store(self._data_dir, create=False) as store:
                self._merges = list_merges(store)
                self._patient_corrections = list_patient_corrections(store)
        self.tables = tables
        self._table_values: dict[str, list[ClinicalValue]] = defaultdict(list)
        for table in tables:
            for value in apply_merges(table.values, self._merges):
                self._table_values[value.patient_id].append(value)

    def correct_record(self, record: StudyRecord, parts: Sequence[StudyPart]) -> StudyRecord:
        """Return `record` under the patient that the node has it under, or has merged it into."""
        merge = self._merges.get((record.patient_id, record.issuer))
        if (
            merge
            and record.study_uid not in self._patient_corrections
            and merge.accepts_birth_date(read_birth_date(parts))
        ):
            self._patient_corrections[record.study_uid] = merge.survivor
            self._study_merges[record.study_uid] = merge
        if patient := self._patient_corrections.get(record.study_uid):
            return replace(record, patient_id=patient.patient_id, issuer=patient.issuer)
        return record

    def load_patient_data(self, patient_id: str, study_uids: Collection[str]) -> PatientData:
        record, amendments = PatientRecord(), dict.fromkeys(study_uids, StudyAmendments())
        if self._data_dir:
            with open_store(self._data_dir, create=False) as store:
                record = load_patient_record(store, patient_id)
                conflicting_uids = find_conflicting_study_uids(store)
                for uid in study_uids:
                    amendments[uid] = StudyAmendments(
                        get_corrections(store, uid),
                        self._patient_corrections.get(uid),
                        tuple(get_rejected_instances(store, uid)),
                        uid in conflicting_uids,
                        self._study_merges.get(uid),
                    )
        values = (*record.values, *self._table_values.get(patient_id, ()))
        return PatientData(replace(record, values=values), amendments)
