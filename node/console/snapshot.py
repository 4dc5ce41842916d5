"""The stored state that a study page shows, and the revisions that detect an outdated page."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fastapi import HTTPException

from node.scoring.patient import MatchedPatient, PatientRecord, match_patient
from node.store.database import Store
from node.store.patients import PatientCorrection
from node.store.results import (
    StoredResult,
    get_analyzed_identity,
    get_corrections,
    get_current_result,
)
from node.store.studies import StudyRow, find_study
from node.workflow.history import load_patient_record
from node.workflow.patients import list_patient_candidates
from pipelines.findings import Findings, StudyIdentity
from pipelines.options import Corrections

# What an action depends on, besides the patient: the result, or the clinical values on file.
ActionScope = Literal["result", "values"]


@dataclass(frozen=True)
class StudySnapshot:
    study: StudyRow
    result: StoredResult | None
    # Those of `result`, or a placeholder, with the study's current identity.
    findings: Findings
    corrections: Corrections
    record: PatientRecord
    # The patients to choose from, if the study came under several IDs.
    patient_candidates: list[PatientCorrection]

    @cached_property
    def patient(self) -> MatchedPatient:
        return match_patient(self.findings, self.record)

    @property
    def is_acceptable(self) -> bool:
        """Whether there is an assessed result that no pending job is about to replace."""
        is_assessed = self.result is not None and self.findings.priority != "not-assessed"
        return is_assessed and self.study.state == "done"

    def compute_revision(self, scope: ActionScope) -> str:
        """Return a digest that changes whenever anything that `scope` depends on changes."""
        state = (
            self.patient.values
            if scope == "values"
            else (self.result and get_result_key(self.result), self.corrections)
        )
        patient = self.study.patient_id, self.study.issuer, self.patient_candidates
        return hashlib.sha256(repr((patient, state)).encode()).hexdigest()


def get_result_key(result: StoredResult) -> str:
    return f"{result.version}-{result.digest[-16:]}"


def load_snapshot(store: Store, study_uid: str) -> StudySnapshot:
    if not (study := find_study(store, study_uid)):
        raise HTTPException(404, "The node holds no such study.")
    result = get_current_result(store, study_uid)
    placeholder = Findings(study_uid=study_uid, pipeline=None, identity=StudyIdentity())
    findings = result.findings if result else placeholder
    # After a merge, the result names the former patient until it is reported again.
    identity = (get_analyzed_identity(store, study_uid) or findings.identity).model_copy(
        update={"patient_id": study.patient_id, "issuer": study.issuer}
    )
    return StudySnapshot(
        study,
        result,
        findings.model_copy(update={"identity": identity}),
        get_corrections(store, study_uid),
        load_patient_record(store, study.patient_id),
        list_patient_candidates(store, study) if study.state == "conflict" else [],
    )
