"""End-to-end test of the console in Chromium, against a running node."""

import re

from playwright.sync_api import expect

from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.demo.scanner import Visit
from node.store.outbox import list_deliveries
from tests.support.browser import save_screenshot
from tests.support.console_client import PASSWORD
from tests.support.node_process import start_node


def test_review_and_correction_workflow(browser, orthanc, tmp_path):
    x, y, z = Mass().centre
    masses = Mass(), Mass(centre=(-x, y, z), radii=(8, 8, 8))
    positive_study = write_breast_study(tmp_path / "found", BreastStudy(masses=masses))
    screening_spec = BreastStudy(Visit("PHANTOM-2", "Phantom^Two"), masses=())
    negative_study = write_breast_study(tmp_path / "clear", screening_spec)

    with start_node(tmp_path / "node", orthanc) as node, browser.new_page() as page:
        page.set_default_timeout(240_000)
        node.run_command("users", "add", "ada", input=PASSWORD)
        node.send_files([*positive_study.paths, *negative_study.paths])
        node.wait_until_idle()
        browser_errors = []
        page.on("console", lambda message: browser_errors.append((message.text, message.location)))
        page.on(
            "request", lambda request: node.url in request.url or browser_errors.append(request.url)
        )

        def click_button(name, index=0):
            if name == "Reject":
                page.get_by_label("Reason for rejecting").nth(index).select_option("Benign")
            page.get_by_role("button", name=name).nth(index).click()
            expect(page.get_by_role("status")).to_be_visible()
            node.wait_until_idle()
            page.goto(f"{node.url}/studies/{positive_study.study_uid}")
            return node.get_result(positive_study.study_uid).findings

        page.goto(node.url)
        page.get_by_label("Name").fill("ada")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Log in").click()
        expect(page.locator(".worklist .badge")).to_have_text(["High priority", "Routine"])

        page.get_by_role("link", name="Phantom, One").click()
        (image := page.locator(".lesion img").first).scroll_into_view_if_needed()
        expect(image).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#series")).to_contain_text("DCE")
        assert click_button("Make index").index_lesion.number == 2
        assert [lesion.side for lesion in click_button("Reject", 1).lesions] == ["left"]

        for name, text in {"er": "90%", "pr": "negative", "her2": "3+"}.items():
            page.locator(f"input[name={name}]").fill(text)
        probabilities = {
            prediction.model: prediction.probability
            for prediction in click_button("Save values").predictions
        }
        expect(page.locator("#predictions")).to_contain_text(f"{probabilities['breast-pcr']:.0%}")
        assert (
            len(orthanc.find_datasets(Modality="SR", StudyInstanceUID=positive_study.study_uid))
            == 4
        )
        save_screenshot(page, "study")

        click_button("Re-run")
        for study in orthanc.request("GET", "/studies").json():
            orthanc.request("DELETE", f"/studies/{study}")
        click_button("Resend")
        (report,) = orthanc.find_datasets(Modality="SR")
        assert " v4 " in report.SeriesDescription
        with node.open_store() as store:
            assert {row.state for row in list_deliveries(store, positive_study.study_uid)} == {
                "delivered"
            }

        click_button("Accept result")
        metrics_text = node.get("/metrics").text
        assert re.search(r'rejected_lesions\{reason="benign",.+\} 1', metrics_text)
        assert "PHANTOM-" not in metrics_text

        page.get_by_role("link", name="Audit trail").click()
        expect(page.locator("table")).to_contain_text("Lesion 2, right breast")
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_role("heading")).to_have_text("Log in")
        page.goto(f"{node.url}/studies/{positive_study.study_uid}")
        expect(page.get_by_role("heading")).to_have_text("Log in")
        assert browser_errors == []
