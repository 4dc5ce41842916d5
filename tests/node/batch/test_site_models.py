"""End-to-end tests from a synthetic archive to a site model's prediction in the PACS."""

import json
import re
import shlex

import pandas as pd
import pytest

from node.demo.cohort import write_cohort
from pipelines.dicom.series import find_studies
from tests.support.environment import PROJECT_ROOT, run_prognode
from tests.support.node_process import NodeProcess, start_node

# Close to the minimum for training, since each patient's analysis takes seconds.
IMAGED_PATIENT_COUNT = 24
PATIENT_COUNT = 40


def iter_sr_texts(item):
    for child in item.get("ContentSequence", ()):
        names = [name.CodeMeaning for name in child.get("ConceptNameCodeSequence", ())]
        yield " ".join([*names, child.get("TextValue", "")])
        yield from iter_sr_texts(child)


def iter_sr_numbers(item):
    for child in item.get("ContentSequence", ()):
        yield from (
            float(measured_value.NumericValue)
            for measured_value in child.get("MeasuredValueSequence", ())
        )
        yield from iter_sr_numbers(child)


def assert_prediction_reported(orthanc, model, probability):
    (report,) = orthanc.find_datasets(Modality="SR")
    assert any(model in text for text in iter_sr_texts(report))
    assert pytest.approx(100 * probability, abs=0.51) in list(iter_sr_numbers(report))


def test_tutorial_commands_succeed(tmp_path, orthanc):
    _, tutorial = (PROJECT_ROOT / "docs/quickstart.md").read_text().split("## Train your own model")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.DOTALL):
        if language == "toml":
            with (tmp_path / "config.toml").open("a") as config:
                config.write(block.replace("4242", str(orthanc.port)))
            continue
        for line in block.splitlines():
            run_prognode(*shlex.split(line.removeprefix("prognode ")))
    assert json.loads((tmp_path / "my-response/card.json").read_text())["validation"]["auc"] > 0.7
    (probability,) = pd.read_csv("results/studies.csv")["probability_my-response"]
    assert probability > 0.5
    assert_prediction_reported(orthanc, "my-response", probability)
    assert (tmp_path / "cohort-outlines/sheet-001.png").exists()


@pytest.fixture(scope="module")
def cohort_factory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("generated")

    def get_cohort_directory(pipeline):
        if not (directory / pipeline).exists():
            list(write_cohort(directory / pipeline, pipeline, PATIENT_COUNT))
        return directory / pipeline

    return get_cohort_directory


def serve_new_study(node_directory, orthanc, cohort_directory):
    """Install the model `own`, send the new study by C-STORE, and return its findings."""
    NodeProcess(node_directory).run_command("models", "install", "own")
    ((uid, paths),) = find_studies([cohort_directory / "new-study"]).items()
    with start_node(node_directory, orthanc) as node:
        node.run_command("clinical", "import", cohort_directory / "clinical.csv")
        node.send_files(paths)
        node.wait_until_idle()
        findings = node.get_result(uid).findings
    (prediction,) = [candidate for candidate in findings.predictions if candidate.model == "own"]
    assert prediction.withheld is None
    assert_prediction_reported(orthanc, "own", prediction.probability)
    return findings, prediction.probability


@pytest.mark.parametrize(
    ("name", "pipeline"),
    [
        ("cad-pcr", "breast-mri"),
        ("shrinkage", "breast-mri"),
        ("nodes", "breast-pet-mri"),
        ("rectal", "rectal-mri"),
    ],
)
def test_live_features_match_training_features(cohort_factory, tmp_path, orthanc, name, pipeline):
    cohort_directory = cohort_factory(pipeline)
    input_options = (
        "--features",
        name,
        "--clinical",
        cohort_directory / "clinical.csv",
        "--real-ids",
    )
    # The new patient has no outcome, so training excludes that row.
    studies = [
        *sorted(cohort_directory.glob("archive/*"))[:IMAGED_PATIENT_COUNT],
        cohort_directory / "new-study",
    ]
    run_prognode("cohort", *studies, *input_options, "--out", "cohort.parquet")
    training_options = ("--recipe", name, "--target", "response", "--rounds", 1)
    run_prognode("train", "cohort.parquet", *training_options, "--out", "own")
    findings, probability = serve_new_study(tmp_path / "node", orthanc, cohort_directory)

    run_prognode("predict", "own", "cohort.parquet", "--out", "scores.csv")
    row = pd.read_parquet("cohort.parquet").iloc[-1]
    live_features = findings.index_lesion.features[name]
    assert live_features.fingerprint == row.feature_fingerprint
    assert live_features.values
    assert live_features.values == {feature: row[feature] for feature in live_features.values}
    assert probability == pytest.approx(pd.read_csv("scores.csv").probability.iloc[-1], abs=1e-4)


def test_prognosis_model_serves_from_clinical_values(cohort_factory, tmp_path, orthanc):
    cohort_directory = cohort_factory("breast-mri")
    outcome_options = (
        "--target",
        "relapse",
        "--time",
        "follow_up_years",
        "--horizon",
        3,
        "--rounds",
        1,
    )
    run_prognode(
        "train",
        cohort_directory / "clinical.csv",
        "--recipe",
        "prognosis",
        *outcome_options,
        "--out",
        "own",
    )
    findings, _ = serve_new_study(tmp_path / "node", orthanc, cohort_directory)
    assert not findings.index_lesion.features
