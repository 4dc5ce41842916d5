"""Builders of what a hospital sends to correct a study or a patient."""

import highdicom as hd
import pydicom
from pydicom.sr.coding import Code

from node.clinical.values import parse_manual_entry
from node.workflow.commands import record_clinical_values, set_corrections
from pipelines.findings import StudyIdentity
from pipelines.options import Corrections
from tests.support.harness import read_with_overrides


def build_rejection_note(items, code="113037"):
    """Build a key object selection titled `code` that references `items` (paths or data sets)."""
    images = [
        item if isinstance(item, pydicom.Dataset) else pydicom.dcmread(item) for item in items
    ]
    content = hd.ko.KeyObjectSelection(Code(code, "DCM", "Rejected"), images)
    return hd.ko.KeyObjectSelectionDocument(images, content, hd.UID(), 999, hd.UID(), 1, "PACS")


def relabel_study(study, **attributes):
    return [read_with_overrides(path, **attributes) for path in study.paths]


def build_merge_message(old_id, new_id, demographics=""):
    """`old_id` and `new_id` are CX values, and `demographics` is PID-5 onward."""
    return (
        "MSH|^~\\&|HIS|H|PROGNODE|H|20260101120000||ADT^A40^ADT_A39|1|P|2.5.1\r"
        f"EVN|A40|20260101120000\rPID|1||{new_id}||{demographics}\rMRG|{old_id}\r"
    )


def record_values(store, patient_id="PHANTOM-1", issuer="", **raw_values):
    identity = StudyIdentity(patient_id=patient_id, issuer=issuer)
    values = [
        value
        for name, text in raw_values.items()
        for value in parse_manual_entry(identity, name, text)
    ]
    record_clinical_values(store, values, "tester")


def read_current_sr(harness, study):
    return pydicom.dcmread(harness.get_result(study).objects[-1].path)


def reject_lesions(harness, study):
    rejected = tuple(lesion.centre_lps_mm for lesion in harness.get_result(study).findings.lesions)
    set_corrections(harness.store, study.study_uid, Corrections(rejected=rejected), "tester")
    harness.run_until_idle()
