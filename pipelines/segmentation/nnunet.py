"""nnU-Net v2 models as segmenters. Needs the nnunet extra.

nnU-Net's checkpoints are pickles, and its plans name Python objects. A bundle holds only the
tensors, read without running code, and plans that name only PyTorch and nnU-Net's networks.
"""

import contextlib
import hashlib
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from models.errors import PrognodeError
from pipelines.catalog import Organ
from pipelines.imaging.volume import Grid, Volume
from pipelines.segmentation.segmenter import (
    ChannelSampler,
    ProbabilityMaps,
    SegmenterCard,
    SegmenterError,
    sample_channels,
)

SETUP_FILENAME = "nnunet.json"
CHECKPOINT_FILENAMES = ("checkpoint_final.pth", "checkpoint_best.pth")

_NETWORK_PATTERN = re.compile(r"dynamic_network_architectures\.architectures\.\w+\.[A-Z]\w+")
_LAYER_PATTERN = re.compile(r"torch\.nn(\.modules\.[a-z]+)?\.[A-Z]\w+")
_TUMOR_LABEL_PATTERN = re.compile(r"tumou?r|lesion|cancer|carcinoma|mass|gtv", re.IGNORECASE)
# In order of precedence; any other channel of a breast model is the early phase.
_CHANNEL_PATTERNS = {"subtraction": "sub|diff", "pre": "pre|native|mask", "late": "late|delay"}


@dataclass(frozen=True, eq=False)
class NnUnetSegmenter:
    card: SegmenterCard
    directory: Path

    @cached_property
    def _predictor(self) -> Any:
        with _use_nnunet(self.directory):
            import torch
            from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
            from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

            setup = json.loads((self.directory / SETUP_FILENAME).read_bytes())
            plans, dataset = PlansManager(setup["plans"]), setup["dataset"]
            configuration = plans.get_configuration(setup["configuration"])
            head_count = plans.get_label_manager(dataset).num_segmentation_heads
            network = _build_network(configuration, len(self.card.channels), head_count)
            folds = [
                torch.load(path, "cpu", weights_only=True)
                for path in sorted(self.directory.glob("fold_*.pt"))
            ]
            network.load_state_dict(folds[0])
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            predictor = nnUNetPredictor(device=device, allow_tqdm=False)
            predictor.manual_initialization(
                network, plans, configuration, folds, dataset, "", setup["mirror_axes"]
            )
            return predictor

    def predict_probabilities(self, sample_channel: ChannelSampler, grid: Grid) -> ProbabilityMaps:
        """Predict in the acquired voxels, which nnU-Net normalizes and resamples by its plans."""
        predictor = self._predictor
        channels = sample_channels(self.card.channels, sample_channel, grid)
        if self.card.normalization == "z-score":
            names: Any = ("t2",) if self.card.organ == "rectum" else ("pre", "early", "late")
            phases = sample_channels(names, sample_channel, grid)
            channels = (channels - phases.mean()) / (phases.std() or np.float32(1))
        if "Reorient" in predictor.plans_manager.plans["image_reader_writer"]:
            images = (sitk.DICOMOrient(Volume(array, grid).to_sitk(), "RAS") for array in channels)
            volumes = [Volume.from_sitk(image) for image in images]
            channels, grid = np.stack([volume.array for volume in volumes]), volumes[0].grid
        with _use_nnunet(self.directory):
            import torch

            # Workers share the cores by limiting ITK's thread count.
            torch.set_num_threads(sitk.ProcessObject.GetGlobalDefaultNumberOfThreads())
            labels, probabilities = predictor.predict_single_npy_array(
                channels, {"spacing": grid.spacing.tolist()}, save_or_return_probabilities=True
            )
        values = _find_tumor_labels(predictor.dataset_json["labels"])
        tumor = probabilities[values].sum(axis=0, dtype=np.float32)
        # With several labels, the most probable one can be below the threshold of 0.5.
        tumor = np.where(np.isin(labels, values), tumor.clip(min=0.501), tumor.clip(max=0.5))
        return {"tumor": Volume(tumor, grid)}


def find_results_directory(path: Path) -> Path | None:
    """Return the directory of one trained configuration, at or up to three levels below `path`."""
    found = [
        plans_path.parent
        for depth in range(4)
        for plans_path in sorted(path.glob(f"{'*/' * depth}plans.json"))
        if any(plans_path.parent.glob("fold_*"))
    ]
    if len(found) > 1:
        raise SegmenterError(f"{path} has several models. Name one: {', '.join(map(str, found))}")
    return found[0] if found else None


def convert_results(
    source: Path, target: Path, organ: Organ, channels: Sequence[str]
) -> dict[str, Any]:
    """Write the model in the results directory `source` to `target`; return its card's fields."""
    with _use_nnunet(source):
        import torch
        from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

        plans, dataset = (
            json.loads((source / name).read_bytes()) for name in ("plans.json", "dataset.json")
        )
        _find_tumor_labels(dataset["labels"])
        channel_names = dataset.get("channel_names") or dataset["modality"]
        names = [channel_names[key] for key in sorted(channel_names, key=int)]
        channels = channels or [_infer_channel(name, organ) for name in names]
        if not len(names) == len(channels) == len(set(channels)):
            raise SegmenterError(
                f"The model's channels are {', '.join(names)}. Give --channel once for each."
            )
        digest = hashlib.sha256(json.dumps([plans, dataset, channels]).encode())
        for index, path in enumerate(_find_checkpoints(source)):
            checkpoint = _load_checkpoint(path)
            torch.save(dict(checkpoint["network_weights"]), target / f"fold_{index}.pt")
            digest.update(path.read_bytes())
        setup = {
            "plans": plans,
            "dataset": dataset,
            "configuration": checkpoint["init_args"]["configuration"],
            "mirror_axes": checkpoint.get("inference_allowed_mirroring_axes"),
        }
        (target / SETUP_FILENAME).write_text(json.dumps(setup), encoding="utf-8")
        configuration = PlansManager(plans).get_configuration(setup["configuration"])
        if configuration.previous_stage_name:
            raise SegmenterError("A cascade is not supported. Install 3d_fullres or 3d_lowres.")
        # Plans that normalize nothing expect what MAMA-MIA documents: one z-score for all phases.
        is_prenormalized = "NoNormalization" in configuration.normalization_schemes
        return {
            "name": re.sub(r"[^a-z0-9._]+", "-", plans["dataset_name"].lower()).strip("-._")[:64],
            "version": digest.hexdigest()[:8],
            "runtime": "nnunet",
            "organ": organ,
            "description": f"nnU-Net {setup['configuration']}, folds: {index + 1}",
            "channels": channels,
            "spacing_mm": float(np.clip(min(configuration.spacing), 0.3, 5)),
            "normalization": "z-score" if is_prenormalized else "none",
            "labels": ["tumor"],
        }


@contextlib.contextmanager
def _use_nnunet(directory: Path) -> Iterator[None]:
    """Suppress nnU-Net's console output, and raise its errors as `SegmenterError`."""
    if not find_spec("nnunetv2"):
        raise SegmenterError("An nnU-Net model needs PyTorch. Install Prognode's nnunet extra.")
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    except PrognodeError, MemoryError:
        raise
    except Exception as error:  # nnU-Net validates nothing, so any exception can result.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise SegmenterError(f"The nnU-Net model in {directory} cannot be used. {cause}") from error


def _build_network(configuration: Any, channel_count: int, head_count: int) -> Any:
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    name, arguments = configuration.network_arch_class_name, configuration.network_arch_init_kwargs
    imported_keys = configuration.network_arch_init_kwargs_req_import
    layer_names = filter(None, (arguments[key] for key in imported_keys))
    if not (_NETWORK_PATTERN.fullmatch(name) and all(map(_LAYER_PATTERN.fullmatch, layer_names))):
        raise SegmenterError("plans.json names code outside torch.nn and nnU-Net's own networks.")
    return get_network_from_plans(
        name, arguments, imported_keys, channel_count, head_count, deep_supervision=False
    )


def _find_checkpoints(source: Path) -> list[Path]:
    """Return one checkpoint for each numbered fold, or else that of fold_all."""
    for pattern in ("fold_[0-9]*", "fold_all"):
        for name in CHECKPOINT_FILENAMES:
            if paths := sorted(source.glob(f"{pattern}/{name}")):
                return paths
    raise SegmenterError(f"{source} has no fold with {' or '.join(CHECKPOINT_FILENAMES)}.")


def _load_checkpoint(path: Path) -> dict[str, Any]:
    from pickle import UnpicklingError

    import torch

    # The training log holds NumPy values, whose constructors had another module before NumPy 2.
    constructors: list[Any] = [np.float32().__reduce__()[0], np.empty(0).__reduce__()[0]]
    allowed = [np.dtype, np.ndarray, *(type(np.dtype(code)) for code in "efdil?"), *constructors]
    allowed += [(item, f"numpy.core.multiarray.{item.__name__}") for item in constructors]
    try:
        with torch.serialization.safe_globals(allowed):
            return dict(torch.load(path, "cpu", weights_only=True))
    except UnpicklingError:
        raise SegmenterError(f"{path} is damaged, or holds code as well as weights.") from None


def _find_tumor_labels(labels: dict[str, Any]) -> list[int]:
    if any(isinstance(value, list) for value in labels.values()):
        raise SegmenterError("A model trained on regions is not supported, only one on labels.")
    foreground = {name: int(value) for name, value in labels.items() if name != "ignore"}
    foreground = {name: value for name, value in foreground.items() if value}
    names = [
        name for name in foreground if len(foreground) == 1 or _TUMOR_LABEL_PATTERN.search(name)
    ]
    if not names:
        raise SegmenterError(
            f"None of the labels {', '.join(foreground)} is a tumour. Rename one in dataset.json."
        )
    return [foreground[name] for name in names]


def _infer_channel(name: str, organ: Organ) -> str:
    if organ == "rectum" or "t2" in name.lower():
        return "t2"
    matches = (
        key for key, pattern in _CHANNEL_PATTERNS.items() if re.search(pattern, name.lower())
    )
    return next(matches, "early")
