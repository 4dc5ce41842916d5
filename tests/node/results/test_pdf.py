import pypdfium2

from node.results.pdf import build_pdf
from pipelines.findings import RESEARCH_NOTICE
from tests.support.result_builders import (
    build_complete_findings,
    build_findings,
    build_identity,
    build_lesion,
    build_not_assessed_findings,
    build_reference,
)


def extract_page_texts(findings):
    document = pypdfium2.PdfDocument(build_pdf(findings, 2))
    return [" ".join(page.get_textpage().get_text_range().split()) for page in document]


def test_complete_report_has_two_pages_that_name_the_patient():
    first_page, second_page = extract_page_texts(build_complete_findings())
    for page in (first_page, second_page):
        assert "Test, Patient · ID P1" in page and RESEARCH_NOTICE in page
    titles = ("Left breast", "Lesion 1, left breast", "Lymph nodes", "Not assessed")
    positions = [first_page.index(title) for title in titles]
    assert positions == sorted(positions)
    assert "Size (AP × TR × CC): 33 × 33 × 33 mm" in first_page
    assert "Pathological complete response: 41%" in first_page
    assert "Longest diameter in 3D: 48.0 to 24.0 mm (-50%)" in second_page
    assert "Lesion 2: without overlay" in second_page


def test_not_assessed_report_has_one_page_and_no_negative_result():
    (page,) = extract_page_texts(build_not_assessed_findings())
    assert "NOT ASSESSED No pre-contrast phase was received." in page
    assert "no lesion" not in page.lower()


def test_markup_in_user_text_stays_text():
    markup = '<img src="missing.png"/> & <b>'
    findings = build_findings(identity=build_identity(PatientID=markup), notes=[markup, "x" * 5000])
    (page,) = extract_page_texts(findings)
    assert page.count(markup) == 2


def test_many_lesions_fit_two_pages():
    reference = build_reference()
    lesions = [build_lesion(reference, number, radius=2) for number in range(1, 22)]
    findings = build_findings([reference], lesions[:1]).model_copy(update={"lesions": lesions})
    _, second_page = extract_page_texts(findings)
    assert "Lesion 18, left breast" in second_page
    assert "3 more are in the structured report." in second_page
