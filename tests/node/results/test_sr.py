import highdicom as hd
import pydicom
import pytest
from pydicom.sr._concepts_dict import concepts
from pydicom.sr.coding import Code

from node.results import codes
from node.results.sections import format_report_lines
from node.results.writer import write_results
from node.text import NO_LESION_MESSAGE
from pipelines.findings import RESEARCH_NOTICE
from pipelines.measurements.quantities import QUANTITIES
from tests.support.dicom_validators import (
    get_dciodvfy_errors,
    get_pixelmed_errors,
    run_dsrdump,
    run_tid1500reader,
)
from tests.support.result_builders import (
    PREDICTION,
    build_complete_findings,
    build_findings,
    build_not_assessed_findings,
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return write_results(build_complete_findings(), tmp_path_factory.mktemp("full"), version=3)


def test_complete_report_is_valid(results):
    assert get_dciodvfy_errors(results) == []
    assert get_pixelmed_errors(results[-1].path) == []


@pytest.mark.parametrize(
    "expected",
    [
        "HIGH PRIORITY v3 - Prognode report (research)",
        '"Study priority")=(high,99PROGNODE,"High priority")',
        "A suspicious lesion with no baseline.",
        "Lesion 2, right breast",
        "Lesion 1: series 1, image 11",
        "Plasma flow, mean transit time: withheld. Too few phases.",
        "Baseline of 2024-01-05. Partial response by size",
        "Longest diameter in 3D 48.0 to 24.0 mm (-50%)",
        "right breast: no residual enhancement detected",
        "Pathological complete response: 41%. Model breast-pcr, version 3, on lesion 1: AUC 0.76",
        "HER2 positive (raises); extent of disease in this breast 31.0 mm (lowers)",
        "Missing and imputed: age.",
        "breast-nodes: withheld. No grade.",
        "Index lesion, non-mass enhancement, 2 o'clock, upper outer and lower outer quadrants",
        '"Clockface or region")=(129773009,SCT,"2 o\'clock position")',
        '"Current Response")=(112042,DCM,"Target Lesion Partial Response")',
        '"Size category (breast lesions only)")=(partial-response,99PROGNODE',
        '"Fibroglandular tissue, left breast")="scattered, 14% (80 ml)"',
        '"Background enhancement, left breast")="mild, 25%"',
        "unvalidated estimates",
        "Left: 1 seen, short axis 7 mm.",
        "No BI-RADS assessment category is given.",
        "Early phase: 1, at 90 s.",
        "The table has no dates.",
        RESEARCH_NOTICE,
    ],
)
def test_report_contains_text(results, expected):
    assert expected in run_dsrdump(results[-1].path)


def test_rectal_size_category_does_not_name_breast(tmp_path):
    report = write_results(build_complete_findings("rectal-mri"), tmp_path)[-1]
    assert '"Size category (the outlined tumour only)"' in run_dsrdump(report.path)


def test_dcmqi_reads_measurements_laterality_and_priority(results):
    first_group, second_group = run_tid1500reader(results[-1].path)["Measurements"]
    measurements = {
        item["quantity"]["CodeMeaning"]: (float(item["value"]), item["units"]["CodeValue"])
        for item in first_group["measurementItems"]
    }
    assert {quantity.label for quantity in QUANTITIES.values()} <= set(measurements)
    assert measurements["SUVbw (maximum)"] == measurements["Maximum SUV"]
    assert measurements["Longest diameter in 3D"] == (24, "mm")
    assert measurements["Longest diameter in 3D, change since baseline"] == (-50, "%")
    assert measurements["Probability by model breast-pcr"] == (41.4, "%")
    assert [group["Laterality"]["CodeMeaning"] for group in (first_group, second_group)] == [
        "Left",
        "Right",
    ]
    assert [group["ReferencedSegment"] for group in (first_group, second_group)] == [1, 2]
    assert "High priority" in str(first_group["qualitativeEvaluations"])


def test_report_structure(results):
    report = hd.sr.srread(results[-1].path)
    assert report.SOPClassUID == pydicom.uid.Comprehensive3DSRStorage
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert report.ConceptNameCodeSequence[0].CodeValue == "126003"
    assert report.VerificationFlag == "UNVERIFIED"
    continuity = {
        element.value for element in report.iterall() if element.keyword == "ContinuityOfContent"
    }
    assert continuity == {"SEPARATE"}
    evidence = {uid: sop_class for _, _, uid, sop_class in report.get_evidence()}
    assert evidence[results[0].sop_instance_uid] == pydicom.uid.SegmentationStorage
    assert len(evidence) == 1 + 20
    assert "Prognode" in [item.Manufacturer for item in report.ContributingEquipmentSequence]


def test_quantity_codes_are_unique_and_units_ascii():
    assert len({codes.get_quantity_code(name).value for name in QUANTITIES}) == len(QUANTITIES)
    for quantity in QUANTITIES.values():
        unit = codes.get_unit_code(quantity.unit).value
        assert unit.isascii() and " " not in unit


def test_standard_codes_are_in_the_dicom_dictionary():
    def iter_codes(value):
        if isinstance(value, Code):
            yield value
        elif isinstance(value, dict | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iter_codes(item)

    constants = {name: value for name, value in vars(codes).items() if name.isupper()}
    clock_codes = [codes.get_clock_code(hour) for hour in range(1, 13)]
    for code in [*iter_codes(constants), *clock_codes]:
        if code.scheme_designator != codes.PRIVATE_CODING_SCHEME and code != codes.MRI_PROCEDURE:
            meanings = {
                entry[code.value][0].lower()
                for entry in concepts[code.scheme_designator].values()
                if code.value in entry
            }
            assert code.meaning.partition(" (")[0].lower() in meanings


def test_negative_study_has_disclaimer_and_no_seg(tmp_path):
    findings = build_findings(lesions=[], priority="routine", reason="")
    results = write_results(findings, tmp_path)
    assert [result.kind for result in results] == ["summary", "sr"]
    assert get_dciodvfy_errors(results) == []
    assert NO_LESION_MESSAGE in run_dsrdump(results[-1].path)
    assert format_report_lines(findings)[0] == f"Routine. {NO_LESION_MESSAGE}"


def test_not_assessed_study_is_not_reported_negative(tmp_path):
    results = write_results(build_not_assessed_findings(), tmp_path)
    text = run_dsrdump(results[-1].path)
    assert [result.kind for result in results] == ["summary", "sr"]
    assert get_dciodvfy_errors(results) == get_pixelmed_errors(results[-1].path) == []
    assert "Not assessed v1 - Prognode report" in text
    assert "No pre-contrast phase was received." in text
    assert "no lesion" not in text.lower()


def test_special_characters_are_sanitized(tmp_path):
    special_text = "a\\b\x00\x1b\tc 日本語 " + "x" * 5000
    model = PREDICTION.model_copy(update={"model": "m" * 64, "endpoint": special_text})
    findings = build_findings(reason=special_text, notes=[special_text, " "], predictions=[model])
    results = write_results(findings, tmp_path)
    assert get_dciodvfy_errors(results) == []
    assert "a\\b   c 日本語 xxx" in run_dsrdump(results[-1].path)
