"""Resending of the current result on request."""

from node.workflow.commands import (
    resend_results,
)
from tests.support.corrections import reject_lesions


def test_resend_omits_seg_of_rejected_lesion(harness, study):
    harness.receive_and_process(*study.paths)
    reject_lesions(harness, study)
    harness.mark_all_delivered()
    resend_results(harness.store, harness.config, study.study_uid, "tester")
    pending = [
        (row.kind, row.version) for row in harness.list_deliveries(study) if row.state == "pending"
    ]
    assert pending == [("summary", 2), ("sr", 2)]
