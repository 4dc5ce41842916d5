import html
import re
import time
from datetime import date, timedelta

import pytest

from node.console import study_actions
from node.console.wording import format_for_reader
from node.store import instances, jobs, reviews
from node.store.audit import list_audit_events
from node.store.clinical import get_clinical_values
from node.store.database import Store
from node.store.erasure import erase_patient
from node.store.results import StoredResult, get_corrections, save_result
from pipelines.options import Corrections
from tests.support.result_builders import build_identity

STUDY_URL = "/studies/1.2.3"


def get_page_text(response):
    return " ".join(html.unescape(re.sub("<.*?>", " ", response.text, flags=re.S)).split())


def get_listed_study_uids(response):
    return re.findall(r'class="open" href="/studies/(.+?)"', response.text)


def test_worklist_ordering_and_filtering(authenticated_console, findings):
    authenticated_console.add_study(
        findings.model_copy(update={"study_uid": "1.5", "priority": "routine"})
    )
    instances.add_study(authenticated_console.store, "1.6", "live")
    instances.add_study(authenticated_console.store, "1.7", "prior")
    assert get_listed_study_uids(authenticated_console.client.get("/")) == ["1.2.3", "1.6", "1.5"]
    assert get_listed_study_uids(authenticated_console.client.get("/?priority=routine")) == ["1.5"]
    assert set(get_listed_study_uids(authenticated_console.search_studies(" P1 "))) == {
        "1.2.3",
        "1.5",
    }
    assert get_listed_study_uids(authenticated_console.search_studies(" ")) == []


def test_worklist_query_cost_independent_of_archive_size(authenticated_console, monkeypatch):
    """Count SQLite virtual machine steps, which do not depend on system load."""
    steps, original_init = [], Store.__init__

    def init_with_counter(store, directory):
        original_init(store, directory)
        store.conn.set_progress_handler(lambda: steps.append(1), 10)

    def count_vm_steps(first, last):
        with authenticated_console.store.atomic():
            authenticated_console.store.conn.executemany(
                "INSERT INTO studies (study_uid, origin, received_at, changed_at, priority) "
                "VALUES (?1, 'live', ?2, ?2, 'routine')",
                [(f"1.8.{index}", time.time() - 1800 * index) for index in range(first, last)],
            )
        steps.clear()
        assert len(get_listed_study_uids(authenticated_console.client.get("/"))) == 50
        return len(steps)

    monkeypatch.setattr(Store, "__init__", init_with_counter)
    baseline_steps = count_vm_steps(0, 1000)
    assert 0 < count_vm_steps(1000, 10_000) < 2 * baseline_steps
    assert not set(get_listed_study_uids(authenticated_console.client.get("/"))) & set(
        get_listed_study_uids(authenticated_console.client.get("/?page=2"))
    )


def test_study_page_shows_complete_result(authenticated_console):
    page = get_page_text(authenticated_console.client.get(STUDY_URL))
    for expected in (
        "Test, Patient",
        "High priority",
        "Lesion 2, right breast",
        "Volume 1.77 ml",
        "48.0 to 24.0 mm (-50%)",
        "Pathological complete response",
        "41%",
        "No grade.",
        "The table has no dates.",
        "For research use only",
    ):
        assert expected in page
    assert authenticated_console.client.get(f"{STUDY_URL}/summary.png").content.startswith(
        b"\x89PNG"
    )


def test_study_page_without_result_or_images(authenticated_console):
    instances.add_study(authenticated_console.store, "1.6", "live")
    jobs.enqueue_job(authenticated_console.store, "1.6", "analyse", delay_seconds=60)
    authenticated_console.store.execute(
        "UPDATE studies SET has_images = 0 WHERE study_uid = '1.2.3'"
    )
    assert "Receiving" in get_page_text(authenticated_console.client.get("/studies/1.6"))
    assert authenticated_console.client.get("/studies/1.6/summary.png").status_code == 404
    assert authenticated_console.client.get("/studies/1.404").status_code == 404
    assert "Reject" not in get_page_text(authenticated_console.client.get(STUDY_URL))
    response = authenticated_console.post_form(f"{STUDY_URL}/rerun")
    assert response.status_code == 409
    assert "images" in get_page_text(response)


def test_views_and_changes_are_audited(authenticated_console):
    authenticated_console.client.get(f"{STUDY_URL}/summary.png")
    authenticated_console.client.get(STUDY_URL)
    authenticated_console.post_form(f"{STUDY_URL}/values", er="+")
    authenticated_console.post_form(f"{STUDY_URL}/rerun")
    audit_events = list_audit_events(authenticated_console.store, "1.2.3")[::-1]
    assert {event.actor for event in audit_events} == {"ada"}
    assert [(event.action, event.detail) for event in audit_events] == [
        ("viewed", ""),
        ("entered", "ER positive"),
        ("clinical values changed", ""),
        ("re-run asked for", ""),
    ]


def test_clinical_form_parses_pathology_notation(authenticated_console):
    form_values = {
        "er": "90%",
        "her2": "2+ FISH negative",
        "other_name": "bmi",
        "other_value": "24.5",
    }
    assert (
        authenticated_console.post_form(
            f"{STUDY_URL}/values", side="left", date="2024-01-31", **form_values
        ).status_code
        == 303
    )
    assert [
        (value.name, value.value, value.side, str(value.date))
        for value in get_clinical_values(authenticated_console.store, "P1")
    ] == [
        ("er", 1, "left", "2024-01-31"),
        ("her2", 0, "left", "2024-01-31"),
        ("bmi", 24.5, None, "2024-01-31"),
    ]
    assert "ER positive left · 2024-01-31" in get_page_text(
        authenticated_console.client.get(STUDY_URL)
    )
    assert jobs.has_job(authenticated_console.store, "1.2.3", "report")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"her2": "2+"}, "HER2"),
        ({"date": "31/01/2024"}, "2024-01-31"),
        ({"date": str(date.today() + timedelta(2))}, "today"),
        ({"other_value": "3"}, "Choose the variable"),
        ({"other_name": "er", "other_value": "-"}, "twice"),
        ({"side": "both"}, "left, right"),
    ],
)
def test_invalid_form_saves_nothing_and_preserves_input(
    authenticated_console, fields, expected_message
):
    response = authenticated_console.post_form(f"{STUDY_URL}/values", er="positive", **fields)
    assert response.status_code == 422
    assert expected_message in re.search('role="alert">(.+?)<', response.text)[1]
    assert 'name="er" value="positive"' in response.text
    assert get_clinical_values(authenticated_console.store, "P1") == []


def test_same_patient_id_is_isolated_by_issuer(authenticated_console, findings):
    for uid, issuer in (("1.10", "North"), ("1.11", "South")):
        identity = build_identity(PatientID="7").model_copy(update={"issuer": issuer})
        authenticated_console.add_study(
            findings.model_copy(update={"study_uid": uid, "identity": identity})
        )
    authenticated_console.post_form("/studies/1.10/values", ki67="37%")
    assert "Ki-67 37" in get_page_text(authenticated_console.client.get("/studies/1.10"))
    other_response = authenticated_console.client.get("/studies/1.11")
    assert "None on file" in other_response.text
    assert "/studies/1.10" not in other_response.text


def test_corrections_accumulate_and_undo(authenticated_console, findings):
    console, (first, second) = authenticated_console, findings.lesions
    console.post_form(f"{STUDY_URL}/accept")
    console.post_form(f"{STUDY_URL}/lesions/2/index")
    assert reviews.find_acceptance(console.store, "1.2.3") is None
    status_codes = [
        console.post_form(f"{STUDY_URL}/lesions/1/reject", reason=reason).status_code
        for reason in ("", "unheard of", "vessel", "node")
    ]
    assert status_codes == [409, 409, 303, 409]
    assert get_corrections(console.store, "1.2.3") == Corrections(
        rejected=[first.centre_lps_mm], index=second.centre_lps_mm
    )
    assert [item.reason for item in reviews.list_rejections(console.store, "1.2.3")] == ["vessel"]
    # The correction's analysis is pending.
    assert console.post_form(f"{STUDY_URL}/accept").status_code == 409
    console.post_form(f"{STUDY_URL}/undo")
    assert get_corrections(console.store, "1.2.3") == Corrections()
    assert reviews.list_rejections(console.store, "1.2.3") == []


@pytest.mark.parametrize("change", ["result", "corrections", "patient"])
def test_every_action_on_outdated_page_is_refused(authenticated_console, findings, change):
    console, store = authenticated_console, authenticated_console.store
    revisions = {scope: console.get_revision("1.2.3", scope) for scope in ("result", "values")}
    if change == "patient":
        instances.set_patient(store, "1.2.3", "P2", "")
    else:
        console.post_form(f"{STUDY_URL}/values", er="negative")
    if change == "result":
        save_result(store, StoredResult(findings, 2, "another digest", []))
    elif change == "corrections":
        console.post_form(f"{STUDY_URL}/lesions/2/index")
    for viewed_url in ("/", STUDY_URL):
        console.client.get(viewed_url)
    database_dump = list(store.iterdump())
    for route in study_actions.router.routes:
        url = route.path.format(study_uid="1.2.3", number=1)
        revision = revisions["values" if url.endswith("/values") else "result"]
        response = console.post_form(url, revision=revision, reason="vessel", pr="positive")
        assert (response.status_code, "changed since you opened" in response.text) == (409, True)
    assert list(store.iterdump()) == database_dump


def test_image_of_replaced_result_is_not_served(authenticated_console, findings):
    console = authenticated_console
    urls = re.findall(r'<img src="(/studies/.+?)"', console.client.get(STUDY_URL).text)
    assert {console.client.get(url).status_code for url in urls} == {200}
    save_result(console.store, StoredResult(findings, 2, "another digest", []))
    assert {console.client.get(url).headers["Location"] for url in urls} == {"/static/replaced.svg"}


def test_reviews_are_erased_with_patient(authenticated_console):
    console = authenticated_console
    console.post_form(f"{STUDY_URL}/lesions/2/reject", reason="benign")
    console.store.execute("DELETE FROM jobs")
    console.post_form(f"{STUDY_URL}/accept")
    tables = [
        console.store[name] for name in ("acceptances", "lesion_rejections", "result_statistics")
    ]
    assert [table.count for table in tables] == [1, 1, 1]
    erase_patient(console.store, "P1", None, "tester")
    assert [table.count for table in tables] == [0, 0, 0]
    assert not any("benign" in event.detail for event in list_audit_events(console.store))


def test_withdrawal_of_absent_value_is_refused(authenticated_console):
    response = authenticated_console.post_form(f"{STUDY_URL}/values", er="Unknown")
    assert (response.status_code, "none can be withdrawn" in response.text) == (422, True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It may not hold: check it with `prognode models validate`.", "It may not hold."),
        ("Give --time-unit. The rest stays.", "The rest stays."),
        ("Without --time, patients count as event-free.", "Patients count as event-free."),
        ("Far off, most of all in `her2`.", "Far off, most of all in HER2."),
        ("With neoadjuvant treatment, hr.", "With neoadjuvant treatment, HR."),
        ("Series t1_fl3d -- 2 of breast-pcr.", "Series t1_fl3d -- 2 of breast-pcr."),
    ],
)
def test_format_for_reader(text, expected):
    assert format_for_reader(text) == expected
