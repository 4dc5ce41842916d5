"""The console in Chromium at a phone's and a laptop's width.

The tests share one browser and one server. No job runs, so a result changes only when a test says.
"""

import json
import re
from datetime import date, timedelta
from itertools import count
from types import SimpleNamespace

import pytest
from argon2 import PasswordHasher
from playwright.sync_api import expect
from pydicom import uid

from node.console.server import serve_console
from node.network.clients import create_destinations
from node.results.objects import ResultObject
from node.store import outbox, results, users
from node.store.audit import record_audit_event
from node.store.clinical import get_clinical_values
from node.store.patients import PatientCorrection
from node.workflow.delivery import attempt_next_delivery
from node.workflow.patients import record_conflict
from pipelines.findings import LesionPrediction, SeriesRole, VisitSize
from tests.support.browser import save_screenshot
from tests.support.console_client import PASSWORD, add_reported_study
from tests.support.harness import PACS_SETTINGS, NodeHarness
from tests.support.monitoring import GE_NAME, add_monitored_studies
from tests.support.network import make_dataset, run_mock_scp, save_datasets

SR_CLASS_UID = uid.Comprehensive3DSRStorage
LONG_NAME = "Wolfeschlegelsteinhausenbergerdorff^Maria"
study_numbers = count(1)


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A console and its store, with a PACS that refuses every object."""
    with (
        run_mock_scp([SR_CLASS_UID], EVT_C_STORE=lambda event: 0xA700) as pacs_port,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        monkeypatch.setattr(users, "_hasher", PasswordHasher(time_cost=1, memory_cost=64))
        harness = NodeHarness(
            tmp_path_factory.mktemp("node"),
            peers=[PACS_SETTINGS | {"port": pacs_port}],
            console={"port": 0},
        )
        for name in ("ada", "bo"):
            users.set_user(harness.store, name, PASSWORD)
        add_monitored_studies(harness.store, 10)
        with serve_console(harness.config, harness.metrics, list) as port:
            harness.url = f"http://127.0.0.1:{port}"
            yield harness
        harness.close()


def log_in(page, name="ada"):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(PASSWORD)
    click_button(page, "Log in")


@pytest.fixture(scope="module", params=[390, 1280])
def pages(request, browser, node):
    """A page of each of two users, with a clock that tests can advance."""
    pages = []
    for name in ("ada", "bo"):
        page = browser.new_page(viewport={"width": request.param, "height": 800}, base_url=node.url)
        page.set_default_timeout(240_000)
        page.clock.install()
        page.goto("/")
        log_in(page, name)
        pages.append(page)
    yield SimpleNamespace(own=pages[0], colleague=pages[1])
    for page in pages:
        page.close()


@pytest.fixture
def page(pages):
    return pages.own


@pytest.fixture
def add_study(node, findings):
    """Return a function that stores a result, by default of a new patient."""

    def add_study(origin="live", identity=(), **fields):
        number = next(study_numbers)
        attributes = {
            "patient_id": f"ID-{number}",
            "patient_name": LONG_NAME,
            "accession_number": f"ACC20260000000{number}",
            "study_date": date(2026, 3, 9),
            "description": "MR_BREAST_BILATERAL_WITH_AND_WITHOUT_CONTRAST",
        }
        fields["identity"] = findings.identity.model_copy(update=attributes | dict(identity))
        study = findings.model_copy(update={"study_uid": f"1.50.{number}"} | fields)
        add_reported_study(node.store, study, origin)
        return study

    return add_study


def open_study(page, study):
    page.goto(f"/studies/{study.study_uid}")


def click_button(page, name, container=None):
    with page.expect_navigation():
        (container or page).get_by_role("button", name=name, exact=True).click()


def reject_lesion(page, number, reason):
    lesion = page.locator(f"#lesion-{number}")
    lesion.get_by_label("Reason for rejecting").select_option(reason)
    click_button(page, "Reject", lesion)


def save_values(page, side="", **values):
    for name, text in values.items():
        page.locator(f"input[name={name}]").fill(text)
    page.locator("select[name=side]").select_option(side)
    click_button(page, "Save values")


def find_studies(page, query):
    page.get_by_role("searchbox").fill(query)
    click_button(page, "Find")


def check_layout(page, name):
    """Assert that no element of the page extends past the viewport, or is clipped."""
    width = page.viewport_size["width"]
    save_screenshot(page, f"{name}-{width}")
    overflowing = page.evaluate(
        """(width) => [...document.querySelectorAll("body *")]
            .filter((element) => element.getBoundingClientRect().right > width + 1)
            .map((element) => element.outerHTML.slice(0, 80))""",
        width,
    )
    assert overflowing == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def enqueue_report(node, study, destination):
    dataset = make_dataset(SR_CLASS_UID, StudyInstanceUID=study.study_uid)
    (path,) = save_datasets(node.store.directory / "results", dataset)
    uids = {"sop_class_uid": SR_CLASS_UID, "sop_instance_uid": dataset.SOPInstanceUID}
    report = ResultObject(kind="sr", path=path, series_uid=dataset.SeriesInstanceUID, **uids)
    results.save_result(node.store, node.get_result(study)._replace(objects=[report]))
    payload = json.dumps([node.store.to_relative_path(path)])
    outbox.enqueue_delivery(node.store, study.study_uid, destination, 1, "sr", payload)


def test_each_lesion_has_figures_beside_reject(page, add_study):
    series = SeriesRole(series_uid="1", number=4, description="t1_" * 20, role="dce", reason="DCE")
    open_study(page, add_study(series=(series,)))
    for number in (1, 2):
        lesion = page.locator(f"#lesion-{number}")
        expect(lesion.get_by_role("button", name="Reject")).to_be_visible()
        assert lesion.locator("img").count() >= 2
        for image in lesion.locator("img").all():
            image.scroll_into_view_if_needed()
            expect(image).not_to_have_js_property("naturalWidth", 0)
        expect(lesion.locator("figcaption").first).to_contain_text(f"Lesion {number}:")
    expect(page.locator("#conclusion")).to_contain_text("A suspicious lesion with no baseline.")
    check_layout(page, "study")


def test_image_loaded_after_result_is_replaced_is_placeholder(node, page, add_study):
    study = add_study()
    open_study(page, study)
    # Block refreshes, so that the page stays outdated.
    page.route("**/studies/*", lambda route: route.abort())
    results.save_result(node.store, results.StoredResult(study, 2, "another digest", []))
    # The summary image loads lazily, when its section is opened.
    with page.expect_response("**/static/replaced.svg"):
        page.get_by_text("Summary image").click()
    image = page.get_by_alt_text("Summary image")
    expect(image).to_have_js_property("naturalWidth", 480)
    page.unroute_all()
    page.clock.fast_forward(15_000)
    expect(image).to_have_attribute("src", re.compile("result=2-"))


def test_baseline_image_is_in_comparison_and_not_beside_reject(page, add_study, findings):
    baseline_view = findings.views[0].model_copy(update={"kind": "baseline", "caption": "Baseline"})
    trend = [
        VisitSize(study_date=date(2026, month, 1), diameter_mm=9, volume_ml=1) for month in (1, 2)
    ]
    comparison = findings.comparison.model_copy(update={"trend": tuple(trend)})
    open_study(page, add_study(views=(*findings.views, baseline_view), comparison=comparison))
    figures = page.locator("#comparison figure")
    expect(figures).to_contain_text(["Baseline", "Now. Lesion 1", "Sum of diameters"])
    for image in figures.locator("img").all():
        image.scroll_into_view_if_needed()
        expect(image).not_to_have_js_property("naturalWidth", 0)
    assert figures.nth(0).bounding_box()["y"] == figures.nth(1).bounding_box()["y"]
    expect(page.get_by_alt_text("Baseline")).to_have_count(1)
    check_layout(page, "comparison")


def test_accept_and_reject_with_reason(page, add_study):
    study = add_study()
    open_study(page, study)
    click_button(page, "Accept result")
    expect(page.locator("#conclusion")).to_contain_text("Accepted by ada")
    reject_lesion(page, 2, "Vessel")
    expect(page.locator("#conclusion")).to_contain_text("Rejected as vessel by ada")
    expect(page.locator("#conclusion")).not_to_contain_text("Accept")
    expect(page.locator("#lesion-2").get_by_role("button")).to_have_count(0)
    check_layout(page, "rejected")
    page.get_by_role("link", name="All events").click()
    expect(page.locator("table")).to_contain_text(re.compile("reason: vessel.+Accepted", re.S))


def test_undo_on_outdated_page_is_refused(node, pages, add_study):
    study = add_study()
    open_study(pages.own, study)
    reject_lesion(pages.own, 2, "Node")
    pages.own.route("**/studies/*", lambda route: route.abort())
    open_study(pages.colleague, study)
    reject_lesion(pages.colleague, 1, "Benign")
    click_button(pages.own, "Undo corrections")
    pages.own.unroute_all()
    expect(pages.own.get_by_role("alert")).to_contain_text("changed since you opened it")
    assert len(results.get_corrections(node.store, study.study_uid).rejected) == 2
    # Reload fetches the page, and does not repeat the submission.
    assert pages.own.reload().request.method == "GET"
    click_button(pages.own, "Undo corrections")
    assert results.get_corrections(node.store, study.study_uid).rejected == ()


def test_only_unknown_withdraws_and_only_from_one_breast(page, add_study):
    open_study(page, add_study())
    save_values(page, "left", er="90%")
    save_values(page, "right", er="negative")
    for text, expected in (
        ("pending", "is not a value"),
        ("?", "is not a value"),
        ("unknown", "Choose the side"),
    ):
        save_values(page, er=text)
        expect(page.get_by_role("alert")).to_contain_text(expected)
        expect(page.get_by_role("alert")).to_be_in_viewport()
        expect(page.locator("#values-on-file tr")).to_have_count(2)
    check_layout(page, "values-refused")
    save_values(page, "right", er="unknown")
    expect(page.get_by_role("status")).to_contain_text("Withdrawn")
    expect(page.locator("#values-on-file tr")).to_have_text([re.compile(r"positive\s+left")])


def test_typed_values_survive_expired_session(node, page, add_study):
    study = add_study()
    open_study(page, study)
    page.locator("input[name=ki67]").fill("30%")
    node.store.execute("UPDATE sessions SET expires = 0 WHERE user = 'ada'")
    page.clock.fast_forward(15_000)
    expect(page.locator("#refresh-warning")).to_contain_text("session has ended")
    save_values(page, "left")
    check_layout(page, "login")
    log_in(page)
    expect(page.get_by_role("alert")).to_contain_text("not saved yet")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert get_clinical_values(node.store, study.identity.patient_id) == []
    click_button(page, "Save values")
    expect(page.locator("#values-on-file")).to_contain_text(re.compile(r"Ki-67\s+30 %\s+left"))


def test_pages_refresh_while_typing(node, page, add_study):
    study = add_study()
    open_study(page, study)
    field = page.locator("input[name=er]")
    field.press_sequentially("pos")
    updated = study.model_copy(update={"reason": "A newer reason"})
    results.save_result(node.store, results.StoredResult(updated, 2, "another digest", []))
    page.clock.fast_forward(15_000)
    expect(page.locator("#conclusion")).to_contain_text("A newer reason")
    expect(field).to_be_focused()
    expect(field).to_have_value("pos")

    page.goto("/")
    page.get_by_role("searchbox").press("x")
    patient_id = add_study().identity.patient_id
    page.clock.fast_forward(30_000)
    expect(page.locator(".worklist")).to_contain_text(patient_id)
    expect(page.get_by_role("searchbox")).to_have_value("x")


def test_find_baseline_link_and_back(page, add_study, findings):
    identity = {"patient_id": f"FIND-{next(study_numbers)}"}
    baseline = add_study("prior", identity | {"study_date": date(2024, 1, 5)})
    comparison = findings.comparison.model_copy(update={"baseline_study_uid": baseline.study_uid})
    latest = add_study("live", identity, priority="routine", comparison=comparison)
    add_study("live", identity | {"study_date": date(2025, 6, 1)})
    page.goto("/")
    find_studies(page, identity["patient_id"])
    rows = page.locator(".worklist tbody tr")
    expect(rows).to_contain_text(["2026-03-09", "2025-06-01", "2024-01-05 Fetched prior"])
    check_layout(page, "find")
    find_studies(page, latest.identity.accession_number.lower())
    expect(rows).to_have_count(1)
    rows.get_by_role("link").click()
    page.get_by_role("link", name="Open the baseline").click()
    expect(page.locator("h1")).to_contain_text("2024-01-05")
    for _ in range(3):
        page.go_back()
    expect(rows).to_have_count(3)


def test_refused_delivery_is_not_done(node, page, add_study):
    study = add_study()
    enqueue_report(node, study, "pacs")
    row = page.locator("tr", has_text=study.identity.accession_number)
    page.goto("/")
    expect(row.locator(".state")).to_have_text("Sending")
    (destination,) = create_destinations(node.config)
    while attempt_next_delivery(node.config, destination, node.metrics, node.store):
        pass
    page.reload()
    expect(row.locator(".state")).to_have_text("Not delivered")
    expect(row).to_contain_text("A700")
    check_layout(page, "worklist")


def test_unconfigured_destination_has_reason(node, page, add_study):
    study = add_study()
    enqueue_report(node, study, "old-pacs")
    open_study(page, study)
    expect(page.locator("#deliveries")).to_contain_text("no longer sends results")
    click_button(page, "Resend")
    expect(page.get_by_role("alert")).to_contain_text("no longer sends results to old-pacs")
    check_layout(page, "undelivered")


def test_audit_trail_filter_and_pages(node, page):
    actor = f"auditor{next(study_numbers)}"
    with node.store.atomic():
        for index in range(60):
            record_audit_event(node.store, actor, "exported", detail=f"item {index}")
    page.goto("/audit")
    check_layout(page, "audit")
    page.get_by_label("Who").select_option(actor)
    page.get_by_label("From").fill(str(date.today() - timedelta(days=1)))
    click_button(page, "Filter")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(rows).to_contain_text([f"item {index}" for index in range(9, -1, -1)])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)
    page.get_by_role("link", name="Newer").click()
    expect(rows.first).to_contain_text("item 59")
    page.get_by_label("What").select_option("logged in")
    click_button(page, "Filter")
    expect(page.locator("main")).to_contain_text("No event matches")


def test_cards_and_errors_have_no_command_line_text(node, page, add_study):
    technical_text = re.compile(r"`|--\w|prognode \w|extent_mm|\bher2\b|breast-mri")
    page.goto("/models")
    expect(page.locator("#breast-pcr")).to_contain_text(re.compile(r"HER2.+AUC 0\.\d\d", re.S))
    expect(page.locator("#segmenter-prognode-breast")).to_contain_text(
        re.compile("Validation.+Dice.+Limitations", re.S)
    )
    assert not technical_text.search(page.locator("main").inner_text())
    assert "_" not in page.locator("main").inner_text()
    check_layout(page, "models")

    withheld = LesionPrediction(model="m", withheld="Far off in extent_mm; `prognode check` says.")
    study = add_study(predictions=(withheld,))
    other_patient = PatientCorrection(patient_id="OTHER", issuer="", patient_name="Other^Olga")
    record_conflict(node.store, study.study_uid, other_patient, "pacs")
    open_study(page, study)
    save_values(page, treatment_start="01/02/2026")
    expect(page.locator("#values").get_by_role("alert")).to_contain_text("write it as 2024-01-31")
    assert not technical_text.search(page.locator("main").inner_text())
    check_layout(page, "conflict")
    page.goto("/")
    assert not technical_text.search(page.locator("main").inner_text())
    page.goto("/studies/1.404")
    check_layout(page, "problem")


def test_monitoring_page(page):
    page.goto("/")
    page.get_by_role("link", name="Monitoring").click()
    page.get_by_text(f"{GE_NAME}, by month").click()
    expect(page.locator("details[open] tr", has_text="2026-02")).to_contain_text("Extent of")
    check_layout(page, "monitoring")
    for since, expected_count in (("2026-02-01", 0), ("", 1)):
        page.get_by_label("Studies since").fill(since)
        click_button(page, "Show")
        expect(page.locator("#months tr", has_text="2026-01")).to_have_count(expected_count)
