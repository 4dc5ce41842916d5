"""Installation and use of a site's ONNX segmenters, with models that threshold their input."""

import json

import onnx
import pandas as pd
import pydicom
import pytest
from onnx import helper

from node.demo.rectal import RectalStudy, write_rectal_study
from pipelines.segmentation.segmenter import SegmenterError
from tests.support.batch import read_findings_json, run_in_process, write_small_breast_study
from tests.support.dicom_validators import get_pixelmed_errors, run_tool


def write_bundle(directory, threshold=250, shape=(1, 1, "z", "y", "x"), **card_fields):
    image, output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name in ("image", "logits")
    )
    node = helper.make_node("Sub", ["image", "threshold"], ["logits"])
    constant = helper.make_tensor("threshold", onnx.TensorProto.FLOAT, [], [threshold])
    graph = helper.make_graph([node], "threshold", [image], [output], [constant])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    directory.mkdir(exist_ok=True)
    onnx.save(model, directory / "model.onnx")
    card = {"name": "ours", "version": "1", "channels": ["subtraction"], "spacing_mm": 2}
    card |= {"normalization": "none", "labels": ["tumor"], "activation": "sigmoid"}
    (directory / "card.json").write_text(json.dumps(card | card_fields))
    return directory


def list_segmenters():
    rows = json.loads(run_in_process("segmenters", "list", "--json").stdout)
    return [(row["state"], row["version"], row["in_use"]) for row in rows if row["name"] == "ours"]


def test_install_show_replace_and_remove(tmp_path):
    (tmp_path / "config.toml").write_text('[analysis]\nbreast_segmenter = "ours"\n')
    bundle = write_bundle(tmp_path / "bundle")
    (bundle / "extra.py").touch()
    for _ in range(2):
        run_in_process("segmenters", "install", bundle)
    assert list_segmenters() == [("installed", "1", True)]
    installed_paths = (tmp_path / "data/segmenters").rglob("*")
    assert {path.name for path in installed_paths} == {"ours", "card.json", "model.onnx"}
    assert "channels: subtraction" in run_in_process("segmenters", "show", "ours").stdout

    with pytest.raises(SegmenterError, match="Change the version"):
        run_in_process("segmenters", "install", write_bundle(bundle, 300), "--replace")
    with pytest.raises(SegmenterError, match="--replace"):
        run_in_process("segmenters", "install", write_bundle(bundle, 300, version="2"))
    run_in_process("segmenters", "install", bundle, "--replace")
    assert list_segmenters() == [("installed", "2", True)]

    with pytest.raises(SegmenterError, match="Change that first"):
        run_in_process("segmenters", "remove", "ours")
    (tmp_path / "config.toml").write_text("")
    run_in_process("segmenters", "remove", "ours")
    assert list_segmenters() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (1, 1, 32, 32, 32)}, "any multiples of size_multiple"),
        ({"activation": "none"}, "outside 0 to 1"),
        ({"organ": "rectum"}, "takes only t2"),
        ({"name": "../ours"}, "name"),
        ({"version": "1\\2"}, "version"),
        ({"name": "prognode-breast"}, "shipped"),
    ],
)
def test_unusable_bundle_is_not_installed(tmp_path, options, message):
    with pytest.raises(SegmenterError, match=message):
        run_in_process("segmenters", "install", write_bundle(tmp_path / "bundle", **options))
    assert list_segmenters() == []


def test_unknown_segmenter_stops_run(tmp_path):
    with pytest.raises(SegmenterError, match="No segmenter is installed as theirs"):
        run_in_process("evaluate", ".", "--out", "out", "--segmenter", "theirs")


def test_new_version_is_applied_and_named_in_cohort(tmp_path):
    write_small_breast_study(tmp_path / "archive")
    for version, threshold, status in (("1", 250, "ok"), ("2", 5000, "no-lesion")):
        bundle = write_bundle(tmp_path / "bundle", threshold, version=version)
        run_in_process("segmenters", "install", bundle, "--replace")
        run_in_process("cohort", "archive", "--features", "cad-pcr", "--segmenter", "ours")
        row = pd.read_csv("cohort.csv", dtype=str).iloc[0]
        assert (row.segmenter, row.segmenter_version, row.status) == ("ours", version, status)


def test_rectal_study_needs_no_seg_and_results_name_segmenter(tmp_path):
    study = write_rectal_study(tmp_path / "archive", RectalStudy(pixel_mm=1.5, slice_mm=6))

    def replay_study(threshold, version):
        fields = {"organ": "rectum", "channels": ["t2"], "version": version}
        bundle = write_bundle(tmp_path / "bundle", threshold, **fields)
        run_in_process("replay", "archive", "--out", version, "--segmenter", bundle)
        return read_findings_json(tmp_path / version, study)

    # Only the bladder is this bright.
    findings = replay_study(1000, "7.1")
    (lesion,) = findings["lesions"]
    assert lesion["centre_lps_mm"][:2] == pytest.approx((0, -42), abs=2)
    assert (findings["priority"], lesion["source"], lesion["is_index"]) == (
        "high",
        "automatic",
        True,
    )
    assert findings["segmenter"] == {"name": "ours", "version": "7.1"}
    (seg_path,), (sr_path,) = (tmp_path.glob(f"7.1/*/{kind}-*.dcm") for kind in ("seg", "sr"))
    (segment,) = pydicom.dcmread(seg_path).SegmentSequence
    (algorithm,) = segment.SegmentationAlgorithmIdentificationSequence
    assert (algorithm.AlgorithmName, algorithm.AlgorithmVersion) == ("ours", "7.1")
    assert '"Algorithm Version")="7.1"' in run_tool("dsrdump", "+Pl", sr_path)
    assert get_pixelmed_errors(sr_path) == []

    findings = replay_study(5000, "8")
    assert findings["priority"] == "not-assessed"
    assert "ours 8 found no tumour" in findings["reason"]
