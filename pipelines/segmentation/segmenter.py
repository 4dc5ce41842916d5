"""Segmenter bundles: an ONNX model, and a card that declares its inputs and outputs.

A bundle is a directory with `card.json` and `model.onnx`, and holds no code. The model maps a
float32 array of shape (1, channel, z, y, x), aligned with LPS, to one of shape (1, label, z, y, x).
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydantic import Field, ValidationError
from scipy import special

from models.errors import PrognodeError
from pipelines.errors import NotAssessedError
from pipelines.findings import FrozenRecord, SegmenterIdentity
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points
from pipelines.imaging.threads import map_in_threads
from pipelines.imaging.volume import Grid, Volume

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CARD_FILENAME = "card.json"
MODEL_FILENAME = "model.onnx"
SHIPPED_DIRECTORY = Path(__file__).parent / "shipped"
# About 0.5 m each way at 1 mm.
MAX_VOXEL_COUNT = 2**27

# "late" is the early phase again if the acquisition has no late phase.
type SegmenterChannel = Literal["pre", "early", "late", "t2"]
# "subtraction" is early minus pre.
type InputChannel = SegmenterChannel | Literal["subtraction"]
type SegmenterLabel = Literal[
    "background", "tumor", "breast", "fgt", "vessel", "node", "nipple", "other"
]
type ChannelSampler = Callable[[SegmenterChannel, Grid], Volume]
type ProbabilityMaps = dict[SegmenterLabel, Volume]


class SegmenterError(PrognodeError):
    """A segmenter bundle is missing or invalid."""


class SegmenterCard(FrozenRecord):
    format: Literal[1] = 1
    name: str = Field(pattern=r"^[a-z0-9][a-z0-9._-]{0,63}$")
    version: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$", coerce_numbers_to_str=True)
    # An "nnunet" bundle is written by `prognode segmenters install`, and has no ONNX model.
    runtime: Literal["onnx", "nnunet"] = "onnx"
    organ: Literal["breast", "rectum"] = "breast"
    description: str = ""
    channels: tuple[InputChannel, ...] = Field(min_length=1)
    spacing_mm: float = Field(ge=0.3, le=5)
    # "tissue-percentile" divides all channels by the 95th percentile of the first channel's
    # above-mean voxels. "z-score" standardizes all channels together.
    normalization: Literal["tissue-percentile", "z-score", "z-score-per-channel", "none"]
    # Each axis is zero-padded to a multiple of this.
    size_multiple: int = Field(default=1, ge=1, le=128)
    labels: tuple[SegmenterLabel, ...] = Field(min_length=1)
    # What turns the model's output into probabilities.
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    # A connected region above this tumor probability is a finding.
    detection_threshold: float = Field(default=0.5, gt=0, lt=1)
    # A finding below this confidence is reported as one of low confidence.
    confidence_threshold: float = Field(default=0, ge=0, le=1)
    # Whether mask edges are redrawn on the subtraction in the acquired voxels.
    refine: bool = False
    training_data: tuple[str, ...] = ()
    licenses: tuple[str, ...] = ()
    figures: tuple[str, ...] = ()
    limitations: tuple[str, ...] = ()

    @property
    def identity(self) -> SegmenterIdentity:
        return SegmenterIdentity(name=self.name, version=self.version)


class Segmenter(Protocol):
    @property
    def card(self) -> SegmenterCard: ...

    def predict_probabilities(self, sample_channel: ChannelSampler, grid: Grid) -> ProbabilityMaps:
        """Return a probability map for each label, on any grid that covers the acquired `grid`."""


def sample_channels(
    names: Sequence[InputChannel], sample_channel: ChannelSampler, grid: Grid
) -> NDArray[np.float32]:
    def sample_input(name: InputChannel) -> NDArray[np.float32]:
        if name == "subtraction":
            return np.subtract(sample_input("early"), sample_input("pre"))
        return sample_channel(name, grid).array

    return np.stack(map_in_threads(sample_input, names))


def normalize_channels(channels: NDArray[np.float32], normalization: str) -> NDArray[np.float32]:
    if normalization == "none":
        return channels
    if normalization == "tissue-percentile":
        first = channels[0, ::2, ::2, ::2]
        tissue = first[first > first.mean(dtype=np.float64)]
        scale = float(np.percentile(tissue, 95)) if tissue.size else 0
        return np.asarray(np.maximum(channels, 0) / (scale if scale > 0 else 1), np.float32)
    axes = (1, 2, 3) if normalization == "z-score-per-channel" else None
    deviation = np.maximum(channels.std(axes, keepdims=True), np.float32(1e-8))
    return np.asarray((channels - channels.mean(axes, keepdims=True)) / deviation, np.float32)


@dataclass(frozen=True, eq=False)
class OnnxSegmenter:
    card: SegmenterCard
    model_path: Path

    @cached_property
    def session(self) -> InferenceSession:
        # ONNX Runtime is slow to import, and most commands segment nothing.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # Workers share the cores by limiting ITK's thread count.
        options.intra_op_num_threads = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False
        options.log_severity_level = 4
        try:
            # Loading from bytes keeps a model from referencing other files as external data.
            return onnxruntime.InferenceSession(
                self.model_path.read_bytes(), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            raise SegmenterError(f"Cannot load {self.model_path}: {error}") from error

    def predict_probabilities(self, sample_channel: ChannelSampler, grid: Grid) -> ProbabilityMaps:
        card = self.card
        grid = create_aligned_grid(get_corner_points(grid), card.spacing_mm)
        if np.prod(grid.shape, dtype=float) > MAX_VOXEL_COUNT:
            raise NotAssessedError("The field of view is too large to be segmented.")
        channels = sample_channels(card.channels, sample_channel, grid)
        channels = normalize_channels(channels, card.normalization)
        padding = [divmod(-size % card.size_multiple, 2) for size in grid.shape]
        channels = np.pad(channels, [(0, 0), *((half, half + odd) for half, odd in padding)])
        output = self._run_model(channels)
        box = [
            slice(half, half + size) for (half, _), size in zip(padding, grid.shape, strict=True)
        ]
        output = output[:, *box]
        if card.activation == "sigmoid":
            output = special.expit(output)
        elif card.activation == "softmax":
            output = special.softmax(output, axis=0)
        return {
            label: Volume(np.ascontiguousarray(array), grid)
            for label, array in zip(card.labels, output, strict=True)
        }

    def _run_model(self, channels: NDArray[np.float32]) -> NDArray[np.float32]:
        from onnxruntime import RunOptions

        options = RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        inputs = {self.session.get_inputs()[0].name: channels[None]}
        try:
            output = np.asarray(self.session.run(None, inputs, options)[0], np.float32)
        except Exception as error:  # As in `session`.
            raise SegmenterError(
                f"Segmenter {self.card.name} must take float32 of shape (1, channel, z, y, x), "
                f"for any multiples of size_multiple. For {channels[None].shape}: {error}"
            ) from error
        expected_shape = (1, len(self.card.labels), *channels.shape[1:])
        if output.shape != expected_shape or not np.isfinite(output).all():
            raise SegmenterError(
                f"Segmenter {self.card.name} must return finite values of shape {expected_shape}; "
                f"it returned shape {output.shape}."
            )
        return output[0]


def load_segmenter(directory: Path) -> OnnxSegmenter:
    """Read the bundle in `directory`. The model is loaded on first use."""
    card_path = directory / CARD_FILENAME
    try:
        fields = json.loads(card_path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SegmenterError(f"Cannot read {card_path}: {error}") from error
    return OnnxSegmenter(parse_card(fields, str(card_path)), directory / MODEL_FILENAME)


def parse_card(fields: Any, source_name: str) -> SegmenterCard:
    try:
        card = SegmenterCard.model_validate(fields)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise SegmenterError(f"{source_name} is invalid. {'; '.join(problems)}.") from error
    if "tumor" not in card.labels:
        raise SegmenterError(f'{source_name} is invalid. labels: must include "tumor".')
    return card


@cache
def load_shipped_segmenter() -> OnnxSegmenter:
    return load_segmenter(SHIPPED_DIRECTORY)
