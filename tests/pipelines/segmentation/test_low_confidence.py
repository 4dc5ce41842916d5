"""Low-confidence findings and lymph nodes, from given probabilities through to the report."""

from dataclasses import dataclass
from datetime import date

import numpy as np
import pytest

from node.demo.breast_phantom import Mass
from node.demo.scanner import Visit, compute_coordinates
from node.results.sections import format_report_lines
from node.results.summary import draw_summary
from node.text import format_headline
from pipelines.imaging.volume import Volume
from pipelines.segmentation import breast_tumors
from pipelines.segmentation.segmenter import load_shipped_segmenter
from pipelines.views import LOW_CONFIDENCE_COLOR
from tests.support.breast_studies import compute_findings, generate_breast_study
from tests.support.scoring_builders import build_reference, build_values, install_model, run_scoring

LEFT = Mass(centre=(84, -62, 10), radii=(8, 8, 8))
LEFT_POSTERIOR = Mass(centre=(60, -30, -14), radii=(10, 10, 10))
RIGHT = Mass(centre=(-72, -50, 0), radii=(12, 12, 12))
NODE = Mass(centre=(128, 20, 30), radii=(4, 7, 5))


@dataclass
class GivenSegmenter:
    """Gives each mass a fixed probability, within the anatomy that the shipped model finds."""

    anatomy: dict
    tumors: dict
    nodes: dict
    card = load_shipped_segmenter().card

    def predict_probabilities(self, sample_channel, grid):
        if not self.anatomy:
            self.anatomy |= load_shipped_segmenter().predict_probabilities(sample_channel, grid)
        grid = self.anatomy["tumor"].grid
        points, maps = compute_coordinates(grid), dict(self.anatomy)
        for label, masses in (("tumor", self.tumors), ("node", self.nodes)):
            array = np.zeros(grid.shape, np.float32)
            for mass, probability in masses.items():
                array[mass.compute_mask(points)] = probability
            maps[label] = Volume(array, grid)
        return maps


@pytest.fixture(scope="module")
def analyze(tmp_path_factory):
    masses, anatomy = (LEFT, LEFT_POSTERIOR, RIGHT), {}
    visit = Visit("P", study_date=date(2024, 1, 1))
    _, study = generate_breast_study(tmp_path_factory.mktemp("study"), masses=masses, visit=visit)

    def analyze_with(tumors, nodes=(), **request):
        segmenter = GivenSegmenter(anatomy, tumors, dict(nodes))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(breast_tumors, "load_shipped_segmenter", lambda: segmenter)
            return compute_findings(study, settings={"correct_motion": False}, **request)

    return analyze_with


def test_low_confidence_findings_stay_out_of_headline_extent_and_ftv(analyze):
    findings = analyze({LEFT: 0.99, LEFT_POSTERIOR: 0.55, RIGHT: 0.55})
    lesion, *others = findings.lesions
    assert (lesion.is_index, lesion.confidence, lesion.low_confidence) == (True, 0.99, False)
    assert [(other.low_confidence, other.suspicious) for other in others] == [(True, False)] * 2
    assert format_headline(findings).startswith("Left breast: 1 lesion,")
    assert lesion.measurements["extent_mm"] == lesion.diameter_mm
    assert all("extent_mm" not in other.measurements for other in others)
    assert findings.measurements["total_ftv_ml"] == pytest.approx(lesion.measurements["ftv_ml"])
    assert "Low-confidence finding 2, right breast" in format_report_lines(findings)
    pixels = np.asarray(draw_summary(findings)).astype(int)
    assert (np.abs(pixels - LOW_CONFIDENCE_COLOR).max(axis=2) < 12).sum() > 50


def test_faint_probability_gives_a_finding_but_does_not_enlarge_a_lesion(analyze):
    halo = Mass(centre=LEFT.centre, radii=(8, 22, 8))
    (expected,) = analyze({LEFT: 0.99}).lesions
    lesion, faint = analyze({halo: 0.3, LEFT: 0.99, RIGHT: 0.3}).lesions
    assert (lesion.confidence, lesion.volume_ml) == (0.99, pytest.approx(expected.volume_ml, 0.02))
    assert (faint.side, faint.low_confidence) == ("right", True)


def test_lone_low_confidence_finding_is_neither_negative_nor_scored(analyze, tmp_path):
    install_model(tmp_path, "size", ["diameter_mm"])
    results = {
        probability: run_scoring(analyze({RIGHT: probability}), build_values(er=1), (), tmp_path)
        for probability in (0.55, 0.99)
    }
    findings, report = results[0.55].findings, " ".join(format_report_lines(results[0.55].findings))
    assert findings.index_lesion is None
    assert format_headline(findings) == "1 low-confidence finding to review"
    assert "Review 1 low-confidence finding" in findings.reason
    assert "No lesion detected" not in report
    assert findings.predictions == ()
    assert any(prediction.model == "size" for prediction in results[0.99].findings.predictions)


def test_low_confidence_remnant_prevents_complete_response(analyze):
    baseline, later = analyze({RIGHT: 0.99}), analyze({RIGHT: 0.55})
    identity = later.identity.model_copy(update={"study_date": date(2024, 6, 1)})
    searches = tuple(search.model_copy(update={"traces": ()}) for search in later.searches)
    # The same images would make it a copy of the baseline.
    references = (build_reference(),)
    later = later.model_copy(
        update={
            "identity": identity,
            "study_uid": "2.25.9",
            "searches": searches,
            "references": references,
            "series": (),
        }
    )
    findings = run_scoring(later, build_values(treatment_start=5), [baseline]).findings
    assert findings.comparison.category is None
    assert "faint enhancement" in findings.comparison.summary


def test_reader_can_make_low_confidence_finding_the_index_lesion(analyze):
    findings = analyze({LEFT: 0.99, RIGHT: 0.55}, corrections={"index": RIGHT.centre})
    lesion = findings.index_lesion
    assert (lesion.side, lesion.low_confidence, lesion.suspicious) == ("right", False, True)


@pytest.mark.parametrize(("probability", "expected_side"), [(0.86, "left"), (0.97, "right")])
def test_index_lesion_weighs_confidence_against_volume(analyze, probability, expected_side):
    assert analyze({LEFT: 0.99, RIGHT: probability}).index_lesion.side == expected_side


def test_lymph_nodes_are_reported_apart(analyze):
    findings = analyze({LEFT: 0.99}, {NODE: 0.9, LEFT: 0.6})
    (node,) = findings.lymph_nodes
    assert len(findings.lesions) == 1
    assert (node.side, node.short_axis_mm) == ("left", pytest.approx(8, abs=1.5))
    assert "lymph node" in " ".join(format_report_lines(findings)).lower()
