"""After any sequence of events, the live results equal a fresh replay of the surviving inputs."""

import json
import tempfile
from pathlib import Path

import pydicom
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from node.errors import InstanceConflictError
from node.store import instances, jobs
from node.store.database import open_store
from node.store.results import save_corrections
from node.workflow.commands import set_corrections
from node.workflow.hl7_ingest import ingest_hl7_message
from node.workflow.patients import resolve_conflict
from pipelines.options import Corrections
from tests.support.batch import read_findings_json, run_in_process
from tests.support.corrections import (
    build_merge_message,
    build_rejection_note,
    record_values,
    relabel_study,
)
from tests.support.harness import NodeHarness

PATIENT_IDS = st.sampled_from("AAB")
INDICES = st.integers(0, 2)


class NodeStateMachine(RuleBasedStateMachine):
    """Drives a node, and tracks the inputs that survive in plain variables."""

    def __init__(self, visits, directory):
        super().__init__()
        self.visits, self.directory = visits, Path(tempfile.mkdtemp(dir=directory))
        self.harness = NodeHarness(self.directory / "live")
        # By visit index. A retracted study leaves `patient_ids`.
        self.patient_ids, self.corrections, self.sent_indices = {}, {}, set()
        self.values, self.is_merged = [], False

    def get_surviving_id(self, patient_id):
        return "A" if self.is_merged else patient_id

    def select_study(self, index):
        indices = sorted(self.patient_ids)
        return indices[index % len(indices)]

    @initialize(order=st.permutations(range(3)), patient_id=PATIENT_IDS)
    def send_first_studies(self, order, patient_id):
        self.send_study(order[0], "A")
        self.send_study(order[1], patient_id)
        self.harness.run_until_idle()

    @precondition(lambda self: len(self.sent_indices) < 3)
    @rule(index=INDICES, patient_id=PATIENT_IDS)
    def send_study(self, index, patient_id):
        unsent_indices = sorted({0, 1, 2} - self.sent_indices)
        index = index if index in unsent_indices else unsent_indices[0]
        self.harness.receive_instances(*relabel_study(self.visits[index], PatientID=patient_id))
        self.sent_indices.add(index)
        self.patient_ids[index] = patient_id

    @rule(patient_id=PATIENT_IDS, her2=st.sampled_from(["positive", "negative"]))
    def record_receptors(self, patient_id, her2):
        values = {"er": "positive", "pr": "positive", "her2": her2}
        record_values(self.harness.store, patient_id, **values)
        self.values.append((patient_id, values))

    @precondition(lambda self: self.patient_ids)
    @rule(index=INDICES)
    def toggle_lesion_rejection(self, index):
        study = self.visits[index := self.select_study(index)]
        self.harness.run_until_idle()
        lesions = self.harness.get_result(study).findings.lesions
        corrections = Corrections(rejected=tuple(lesion.centre_lps_mm for lesion in lesions))
        set_corrections(self.harness.store, study.study_uid, corrections, "tester")
        self.corrections[index] = corrections

    @precondition(lambda self: len(self.patient_ids) > 1)
    @rule(index=INDICES)
    def retract_study(self, index):
        patient_id = self.patient_ids.pop(index := self.select_study(index))
        images = relabel_study(self.visits[index], PatientID=patient_id)
        self.harness.receive_instances(build_rejection_note(images))

    @precondition(lambda self: not self.is_merged)
    @rule(index=INDICES, is_moved=st.booleans())
    def resolve_patient_conflict(self, index, is_moved):
        study = self.visits[index := self.select_study(index)]
        other_id = "B" if self.patient_ids[index] == "A" else "A"
        dataset = pydicom.dcmread(study.paths[0])
        dataset.PatientID = other_id
        with pytest.raises(InstanceConflictError):
            self.harness.receive_instances(dataset)
        self.harness.run_jobs("report")
        if is_moved:
            self.patient_ids[index] = other_id
        resolve_conflict(
            self.harness.store, study.study_uid, self.patient_ids[index], None, "tester"
        )

    @precondition(lambda self: not self.is_merged)
    @rule()
    def merge_patients(self):
        ingest_hl7_message(self.harness.config, build_merge_message("B", "A"), "")
        self.is_merged = True

    @rule(kind=st.sampled_from(["analyse", "report"]))
    def run_one_job(self, kind):
        if job := jobs.claim_job(self.harness.store, kind):
            self.harness.handlers[kind](job)

    @rule(kind=st.sampled_from(["analyse", "report"]))
    def restart_during_job(self, kind):
        jobs.claim_job(self.harness.store, kind)
        self.harness.close()
        self.harness = NodeHarness(self.directory / "live")
        jobs.recover_jobs(self.harness.store, 0)

    def teardown(self):
        self.harness.run_deferred_jobs()
        live = {
            index: json.loads(
                self.harness.get_result(self.visits[index]).findings.to_summary_json()
            )
            for index in self.patient_ids
        }
        self.harness.close()
        if live:
            assert live == self.replay_surviving_inputs()

    def replay_surviving_inputs(self):
        (archive := self.directory / "archive").mkdir()
        (config_path := self.directory / "config.toml").touch()
        # A new database supplies the values and corrections, which are not in the files.
        with open_store(self.directory / "data") as store:
            for patient_id, values in self.values:
                record_values(store, self.get_surviving_id(patient_id), **values)
            for index, patient_id in self.patient_ids.items():
                study = self.visits[index]
                instances.add_study(store, study.study_uid, "prior")
                save_corrections(store, study.study_uid, self.corrections.get(index, Corrections()))
                for dataset in relabel_study(study, PatientID=self.get_surviving_id(patient_id)):
                    dataset.save_as(archive / dataset.SOPInstanceUID)
        output_directory = self.directory / "out"
        run_in_process("replay", archive, "--config", config_path, "--out", output_directory)
        return {
            index: read_findings_json(output_directory, self.visits[index])
            for index in self.patient_ids
        }


@pytest.mark.usefixtures("cached_pipeline")
def test_results_at_rest_equal_fresh_replay(visits, tmp_path):
    run_state_machine_as_test(
        lambda: NodeStateMachine(visits, tmp_path),
        settings=settings(max_examples=6, stateful_step_count=10, phases=[Phase.generate]),
    )
