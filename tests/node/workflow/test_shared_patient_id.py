"""The database work for many studies under one patient ID."""

from datetime import date, timedelta
from itertools import count

from node.store import instances, jobs
from node.store.results import StudyAnalysis
from node.store.studies import find_study
from node.workflow.history import load_patient_record
from node.workflow.patients import save_study_analysis
from pipelines.findings import Findings, StudyIdentity


def test_sqlite_instruction_count_is_linear_in_study_count(harness):
    store, counter = harness.store, count()

    def count_instructions(indices):
        """Run the analysis and report jobs' queries; count in units of 100 instructions."""
        start_count = next(counter)
        for index in indices:
            study_uid, study_date = f"1.2.{index}", date(2020, 1, 1) + timedelta(days=index)
            identity = StudyIdentity(patient_id="ANONYMOUS", study_date=study_date)
            findings = Findings(study_uid=study_uid, pipeline="breast-mri", identity=identity)
            instances.add_study(store, study_uid, "live")
            instances.set_patient(store, study_uid, "ANONYMOUS", "")
            instances.set_pipeline(store, study_uid, "breast-mri", reportable=True)
            save_study_analysis(store, StudyAnalysis(findings, ""))
            jobs.find_pending_prior_uids(store, find_study(store, study_uid))
            load_patient_record(store, "ANONYMOUS")
        return next(counter) - start_count

    store.conn.set_progress_handler(lambda: next(counter) < 0, 100)
    with store.atomic():
        counts = [count_instructions(range(start, start + 150)) for start in range(0, 600, 150)]
    assert counts[3] < 1.1 * counts[1]
