from node.store.clinical import get_clinical_values
from node.store.patients import PatientCorrection
from node.store.studies import find_study
from node.workflow.patients import record_conflict


def test_conflict_is_shown_and_resolved_in_one_step(authenticated_console):
    console = authenticated_console
    other = PatientCorrection(patient_id="<B>", issuer="", patient_name="Other^Olga")
    revision = console.get_revision("1.2.3")
    record_conflict(console.store, "1.2.3", other, "pacs")
    assert "Conflict" in console.client.get("/").text
    page = console.client.get("/studies/1.2.3").text
    assert "more than one patient ID" in page
    assert "&lt;B&gt;" in page
    assert "<B>" not in page
    assert console.post_form("/studies/1.2.3/patients/1", revision=revision).status_code == 409
    assert console.post_form("/studies/1.2.3/patients/1").status_code == 303
    study = find_study(console.store, "1.2.3")
    assert (study.patient_id, study.conflicting_patient_id) == ("<B>", None)
    # The result still names the former patient.
    console.post_form("/studies/1.2.3/values", er="positive")
    assert [len(get_clinical_values(console.store, name)) for name in ("P1", "<B>")] == [0, 1]
