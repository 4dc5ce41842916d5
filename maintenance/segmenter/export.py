"""Export of the trained U-Net to ONNX. Weights are stored as float16, and computed as float32."""

import io
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from maintenance.segmenter.network import SIZE_MULTIPLE, UNet, compute_features


class ProbabilityUNet(UNet):
    def forward(self, features: Tensor) -> Tensor:
        """Map the normalized phases, as `features`, to probabilities."""
        return super().forward(compute_features(features)).sigmoid()


def _halve_weights(model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        name, array = tensor.name, numpy_helper.to_array(tensor)
        if array.ndim == 5:
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), f"{name}.half"))
            cast = helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)


def export_network(checkpoint: Path, model_path: Path) -> None:
    """Write the averaged weights of `checkpoint` as an ONNX model."""
    network, file = ProbabilityUNet().eval(), io.BytesIO()
    network.load_state_dict(torch.load(checkpoint, "cpu")["average"])
    torch.onnx.export(
        network,
        (torch.rand(1, 3, *[2 * SIZE_MULTIPLE] * 3),),
        file,
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={name: {2: "z", 3: "y", 4: "x"} for name in ("image", "probabilities")},
        dynamo=False,
    )
    model = onnx.load_from_string(file.getvalue())
    _halve_weights(model)
    onnx.save(model, model_path)
