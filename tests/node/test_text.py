import pytest

from node.results.sections import format_report_lines
from node.text import (
    format_headline,
    format_lesion_description,
    format_probability,
)
from tests.support.result_builders import (
    PREDICTION,
    build_complete_findings,
    build_findings,
    build_not_assessed_findings,
    build_reference,
)


def test_probability_is_never_0_or_100_percent():
    formatted = [format_probability(probability) for probability in (0.001, 0.414, 0.999)]
    assert formatted == ["under 1%", "41%", "over 99%"]


def test_same_endpoint_headings_are_unique():
    prediction = PREDICTION
    predictions = (
        prediction,
        prediction.model_copy(update={"lesion": 2, "probability": 0.2}),
        prediction.model_copy(
            update={"model": "later", "probability": None, "withheld": "too early"}
        ),
    )
    lines = format_report_lines(build_findings(predictions=predictions))
    assert [line for line in lines if line.startswith("Pathological")] == [
        "Pathological complete response (breast-pcr, lesion 1): 41%",
        "Pathological complete response (breast-pcr, lesion 2): 20%",
        "Pathological complete response (later): withheld",
    ]


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        (build_findings, "Left breast: 1 lesion, 24 mm"),
        (build_complete_findings, "Both breasts: 2 lesions, index lesion 24 mm (left)"),
        (lambda: build_complete_findings("rectal-mri"), "Rectum: 2 lesions, index lesion 24 mm"),
        (lambda: build_findings(lesions=[]), "No lesion detected"),
        (build_not_assessed_findings, "Not assessed"),
    ],
)
def test_headline_starts_with_site(findings, expected):
    assert format_headline(findings()) == expected


def test_description_uses_instance_and_frame_numbers():
    for enhanced, expected in ((False, "images 5 to 17"), (True, "image 1, frames 4 to 16")):
        findings = build_findings([build_reference(enhanced=enhanced)])
        description = format_lesion_description(findings, findings.lesions[0])
        assert description.endswith(f"series 1, {expected}")
