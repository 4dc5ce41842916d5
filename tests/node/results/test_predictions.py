"""The wording of the shipped models' predictions."""

from node.config.network import RisSettings
from node.hl7.oru_builder import build_oru
from node.text import format_prediction_details, format_prediction_line, format_probability
from tests.support.scoring_builders import (
    build_lesion,
    build_study,
    build_values,
    get_prediction,
    run_scoring,
)


def score_receptors(**receptors):
    return run_scoring(build_study(build_lesion()), build_values(**receptors))


def test_base_rate_leads_in_a_subtype_without_skill():
    result = score_receptors(hr=1, her2=0)
    prediction = get_prediction(result, "breast-pcr")
    details = " ".join(format_prediction_details(prediction))
    base_rate = f"base rate {format_probability(prediction.subtype.base_rate)}"

    assert format_prediction_line(result.findings, prediction).endswith(base_rate)
    assert details.startswith("The model has shown no skill in HR+/HER2- disease")
    assert "AUC 0.41" in details and "AUC 0.77" not in details
    assert prediction.interval[0] < prediction.probability < prediction.interval[1]
    message = build_oru(result.findings, RisSettings(name="ris", host="127.0.0.1", port=2575))
    assert base_rate in message and "no skill" in message and "rests on" in message


def test_probability_leads_in_a_subtype_with_skill():
    result = score_receptors(hr=1, her2=0)
    prediction = get_prediction(result, "breast-pcr")
    subtype = prediction.subtype.model_copy(update={"has_shown_skill": True})
    prediction = prediction.model_copy(update={"subtype": subtype})
    interval, base_rate, *_ = format_prediction_details(prediction)

    line = format_prediction_line(result.findings, prediction)
    assert line.endswith(f": {format_probability(prediction.probability)}")
    assert interval.startswith("95% interval")
    assert base_rate.startswith("Base rate in HR+/HER2- disease")


def test_node_prediction_names_its_only_inputs():
    prediction = get_prediction(score_receptors(hr=1, her2=0), "breast-nodes")
    details = format_prediction_details(prediction)
    assert "The model rests on age and longest diameter in 3D alone." in details
