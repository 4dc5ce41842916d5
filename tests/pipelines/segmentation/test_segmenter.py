"""Segmenter bundles, with a model that returns its input."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from pipelines.imaging.resampling import resample_image
from pipelines.imaging.volume import Grid, Volume
from pipelines.segmentation.segmenter import SegmenterError, load_segmenter

CARD = {
    "name": "identity",
    "version": "1",
    "channels": ["pre", "early"],
    "spacing_mm": 2,
    "normalization": "z-score",
    "size_multiple": 16,
    "labels": ["background", "tumor"],
    "activation": "softmax",
}


def write_bundle(directory, **card_fields):
    image, output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, "c", "z", "y", "x"])
        for name in ("image", "output")
    )
    graph = helper.make_graph(
        [helper.make_node("Identity", ["image"], ["output"])], "identity", [image], [output]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, directory / "model.onnx")
    (directory / "card.json").write_text(json.dumps(CARD | card_fields), encoding="utf-8-sig")
    return directory


def predict_cube(directory):
    affine = np.array([[-2.0, 0, 0, 50], [0, 0, 1, -20], [0, -1, 0, 30], [0, 0, 0, 1]])
    grid = Grid((21, 45, 51), affine)
    images = {"pre": np.ones(grid.shape, np.float32), "early": np.zeros(grid.shape, np.float32)}
    images["early"][3:8, 10:21, 30:41] = 2
    maps = load_segmenter(directory).predict_probabilities(
        lambda name, target: resample_image(Volume(images[name], grid), target), grid
    )
    return maps["tumor"], grid.to_lps((5, 15, 35))


def test_probabilities_keep_patient_position(tmp_path):
    tumor, expected_center = predict_cube(write_bundle(tmp_path))
    center = tumor.grid.to_lps(np.argwhere(tumor.array > 0.55).mean(axis=0))
    assert center == pytest.approx(expected_center, abs=0.6)


@pytest.mark.parametrize(
    ("card_fields", "message"),
    [
        ({"spacing_mm": 0}, "spacing_mm"),
        ({"channels": ["flair"]}, "channels"),
        ({"labels": ["breast", "fgt"]}, 'must include "tumor"'),
        ({"labels": ["tumor"]}, "shape"),
    ],
)
def test_invalid_card_is_rejected(tmp_path, card_fields, message):
    with pytest.raises(SegmenterError, match=message):
        predict_cube(write_bundle(tmp_path, **card_fields))


def test_corrupt_model_is_rejected(tmp_path):
    (write_bundle(tmp_path) / "model.onnx").write_bytes(b"not a model")
    with pytest.raises(SegmenterError, match=r"model\.onnx"):
        predict_cube(tmp_path)
