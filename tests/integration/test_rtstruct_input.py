"""An RTSTRUCT takes the place of a SEG in the live node and in each batch command."""

import json

import pandas as pd
import pydicom
import pytest

from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import Volume
from tests.support.batch import run_in_process
from tests.support.dicom_datasets import create_structure_set, save_instances, trace_contours
from tests.support.harness import NodeHarness, write_small_study


@pytest.fixture(scope="module")
def contoured(tmp_path_factory):
    """A study's directory and images, an RTSTRUCT of part of its tumor, and that part's volume."""
    directory = tmp_path_factory.mktemp("contoured")
    generated = write_small_study(directory)
    tumor = generated.masks[0]
    part = Volume(tumor.array.copy(), tumor.grid)
    part.array[: tumor.get_bounding_box()[0].start + 3] = False
    body = Volume(tumor.array | True, tumor.grid)
    image = pydicom.dcmread(generated.reference[0])
    rois = [("BODY", "EXTERNAL", trace_contours(body)), ("GTV", "GTV", trace_contours(part))]
    structure_set = create_structure_set(rois, frame_of_reference_uid=image.FrameOfReferenceUID)
    for keyword in ("StudyInstanceUID", "StudyDate", "PatientID", "PatientName"):
        structure_set.add(image[keyword])
    (path,) = save_instances(directory, [structure_set])
    return directory, generated, path, compute_volume_ml(part)


def test_late_structure_set_replaces_live_result(contoured, tmp_path):
    _, generated, path, expected_ml = contoured
    harness = NodeHarness(tmp_path)
    try:
        harness.receive_and_process(*generated.paths)
        harness.receive_and_process(path)
        result = harness.get_result(generated)
    finally:
        harness.close()
    (lesion,) = result.findings.lesions
    assert (result.version, lesion.source) == (2, "seg")
    assert lesion.volume_ml == pytest.approx(expected_ml)


def test_batch_commands_read_structure_set(contoured, tmp_path, monkeypatch):
    directory, _, _, expected_ml = contoured
    monkeypatch.chdir(tmp_path)
    assert "1 tumour segment by a person" in run_in_process("inspect", directory).stdout

    run_in_process("replay", directory, "--out", "replay")
    findings = json.loads(next(tmp_path.glob("replay/*/findings.json")).read_text())
    assert findings["lesions"][0]["volume_ml"] == pytest.approx(expected_ml)

    run_in_process("evaluate", directory, "--out", "evaluation")
    assert 0.5 < pd.read_csv("evaluation/cases.csv").dice[0] < 0.97
