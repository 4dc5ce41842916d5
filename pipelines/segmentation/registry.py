"""Installation of a site's segmenters, and selection of the segmenter for an organ."""

import filecmp
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from models.files import remove_atomically, write_atomically
from pipelines.catalog import Organ
from pipelines.findings import SegmenterIdentity
from pipelines.imaging.volume import Grid, Volume
from pipelines.options import SEGMENTER_SETTING_NAMES, AnalysisSettings
from pipelines.segmentation import nnunet
from pipelines.segmentation.segmenter import (
    CARD_FILENAME,
    MODEL_FILENAME,
    SHIPPED_DIRECTORY,
    Segmenter,
    SegmenterCard,
    SegmenterError,
    load_segmenter,
    load_shipped_segmenter,
    parse_card,
)

SHIPPED_NAME = "prognode-breast"

# Odd and unequal, so that a model that takes only one size fails at installation.
_TRIAL_SHAPE = (19, 35, 27)


def select_segmenter(settings: AnalysisSettings, organ: Organ) -> Segmenter | None:
    """Return the segmenter that `settings` name for `organ`, or None for the default."""
    if not (directory := settings.site_segmenters.get(organ)):
        return None
    segmenter = open_segmenter(Path(directory))
    if segmenter.card.organ != organ:
        raise SegmenterError(
            f"analysis.{SEGMENTER_SETTING_NAMES[organ]} names {segmenter.card.name}, which "
            f"segments the {segmenter.card.organ}."
        )
    return segmenter


def list_selected_identities(settings: AnalysisSettings) -> list[SegmenterIdentity]:
    """Return the segmenters that `settings` name. Raises if one cannot be opened."""
    segmenters = (select_segmenter(settings, organ) for organ in settings.site_segmenters)
    return [segmenter.card.identity for segmenter in segmenters if segmenter]


def open_segmenter(directory: Path) -> Segmenter:
    """Return the bundle in `directory`, cached until it is replaced."""
    if (card_path := directory / CARD_FILENAME).is_file():
        status = card_path.stat()
        return _open_cached_segmenter(directory, status.st_ino, status.st_mtime_ns)
    if directory.name == SHIPPED_NAME:
        return load_shipped_segmenter()
    raise SegmenterError(
        f"No segmenter is installed as {directory.name}. `prognode segmenters list` names those "
        "that are, and `prognode segmenters install` adds one."
    )


@lru_cache(maxsize=4)
def _open_cached_segmenter(directory: Path, *signature: int) -> Segmenter:
    segmenter = load_segmenter(directory)
    if segmenter.card.runtime == "nnunet":
        return nnunet.NnUnetSegmenter(segmenter.card, directory)
    return segmenter


@dataclass(frozen=True)
class SegmenterRegistry:
    # Has one bundle directory for each installed segmenter.
    directory: Path

    def list_directories(self) -> list[Path]:
        """Return the shipped bundle, then the installed ones by name."""
        installed = (path for path in self.directory.glob("[!._]*") if path.is_dir())
        return [SHIPPED_DIRECTORY, *sorted(installed)]

    def resolve_path(self, name: str) -> Path:
        """Return the directory of the installed segmenter `name`, or `name` if it is a bundle."""
        installed = self.directory / name
        is_path = not installed.is_dir() and Path(name, CARD_FILENAME).is_file()
        return (Path(name) if is_path else installed).absolute()

    def install_segmenter(
        self,
        source: Path,
        replace: bool = False,
        name: str | None = None,
        organ: Organ | None = None,
        channels: Sequence[str] = (),
    ) -> SegmenterCard:
        """Install the bundle or nnU-Net results directory `source`, if it passes a trial run.

        `name`, `organ` and `channels` describe an nnU-Net model, which has no card.
        """
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=self.directory) as parent:
                (staging := Path(parent, "bundle")).mkdir()
                if (source / CARD_FILENAME).is_file():
                    if name or organ or channels:
                        raise SegmenterError("A bundle's card gives its name, organ and channels.")
                    _copy_bundle(source, staging)
                else:
                    _convert_nnunet(source, staging, name, organ or "breast", channels)
                card = _run_trial(open_segmenter(staging))
                self._check_replacement(card, staging, replace)
                with write_atomically(self.directory / card.name) as target:
                    staging.rename(target)
        except OSError as error:
            raise SegmenterError(f"{error.filename}: {error.strerror}.") from None
        return card

    def remove_segmenter(self, name: str) -> None:
        if name == SHIPPED_NAME:
            raise SegmenterError(f"{name} comes with Prognode and cannot be removed.")
        # Look up by directory name, so that a corrupt bundle can also be removed.
        installed = {path.name: path for path in self.list_directories()[1:]}
        if name not in installed:
            raise SegmenterError(f"No segmenter is installed as {name}.")
        remove_atomically(installed[name])

    def _check_replacement(self, card: SegmenterCard, staging: Path, replace: bool) -> None:
        target = self.directory / card.name
        if card.name == SHIPPED_NAME:
            raise SegmenterError(f"{card.name} is the shipped segmenter's name. Choose another.")
        names = [path.name for path in staging.iterdir()]
        if not target.exists() or filecmp.cmpfiles(staging, target, names, False)[0] == names:
            return
        if not replace:
            raise SegmenterError(f"Another {card.name} is installed. --replace overwrites it.")
        # Results are compared and reused by name and version, so these must identify the files.
        if open_segmenter(target).card.version == card.version:
            raise SegmenterError(
                f"{card.name} {card.version} is installed with other files. Change the version."
            )


def _copy_bundle(source: Path, target: Path) -> None:
    is_onnx = load_segmenter(source).card.runtime == "onnx"
    fold_names = [path.name for path in source.glob("fold_*.pt")]
    model_names = [MODEL_FILENAME] if is_onnx else [nnunet.SETUP_FILENAME, *fold_names]
    for name in (CARD_FILENAME, *model_names):
        shutil.copyfile(source / name, target / name)


def _convert_nnunet(
    source: Path, target: Path, name: str | None, organ: Organ, channels: Sequence[str]
) -> None:
    if (results_directory := nnunet.find_results_directory(source)) is None:
        raise SegmenterError(
            f"{source} is neither a bundle, with {CARD_FILENAME} and {MODEL_FILENAME}, nor an "
            "nnU-Net v2 results directory, with plans.json, dataset.json and fold_ directories."
        )
    fields = nnunet.convert_results(results_directory, target, organ, channels)
    card = parse_card(fields | ({"name": name} if name else {}), "The segmenter's card")
    (target / CARD_FILENAME).write_text(card.model_dump_json(indent=2), encoding="utf-8")


def _run_trial(segmenter: Segmenter) -> SegmenterCard:
    """Segment a small volume of noise, and return the card if that gives probabilities."""
    card, generator = segmenter.card, np.random.default_rng(0)
    is_rectal = card.organ == "rectum"
    if any((channel == "t2") != is_rectal for channel in card.channels):
        raise SegmenterError(
            "A rectal segmenter takes only t2, and a breast one pre, early, late or subtraction. "
            f"This one segments the {card.organ} and takes {', '.join(card.channels)}."
        )
    grid = Grid(_TRIAL_SHAPE, np.diag([card.spacing_mm] * 3 + [1.0]))
    tumor = segmenter.predict_probabilities(
        lambda _, grid: Volume(generator.random(grid.shape, np.float32), grid), grid
    )["tumor"].array
    if tumor.min() < -1e-3 or tumor.max() > 1 + 1e-3:
        raise SegmenterError(
            f"{card.name} gives values outside 0 to 1. Set the card's activation to sigmoid or "
            "softmax."
        )
    return card
