"""The registry of shipped and installed models."""

import os
import shutil
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from models.bundle.card import ModelCard
from models.bundle.storage import CARD_FILE, MODEL_FILE, REPORT_FILE, read_card
from models.errors import ModelError
from models.files import remove_atomically, write_atomically

if TYPE_CHECKING:
    from models.bundle.scoring import ModelBundle
# An empty marker file in an installed bundle: its scores are stored but never reported.
SHADOW_FILE = "shadow"
SHIPPED_MODELS_DIRECTORY = Path(__file__).parent / "shipped"

FileSignature = tuple[int, int, int] | None


class RegistryEntry(NamedTuple):
    card: ModelCard
    path: Path
    shipped: bool
    shadow: bool


class ModelRegistry:
    """Rescans `directory` on each call, so a running node detects a newly installed model."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory

    def list_entries(self) -> tuple[RegistryEntry, ...]:
        """Return the readable models, shipped before installed, each group sorted by name."""
        return tuple(result for result in self._scan_bundles() if isinstance(result, RegistryEntry))

    def list_errors(self) -> tuple[str, ...]:
        """Return the error message of each bundle that fails to load or fails its self-check."""
        errors = []
        for result in self._scan_bundles():
            try:
                if isinstance(result, ModelError):
                    raise result
                load_bundle(result.path)
            except ModelError as error:
                errors.append(str(error))
        return tuple(errors)

    def get_entry(self, name: str) -> RegistryEntry:
        entries = self.list_entries()
        for entry in entries:
            if entry.card.name == name:
                return entry
        names = ", ".join(entry.card.name for entry in entries)
        raise ModelError(f"There is no model or bundle called {name}. The models are {names}.")

    def load_model(self, name: str) -> ModelBundle:
        return load_bundle(self.get_entry(name).path)

    def resolve_path(self, model: str) -> Path:
        """Return the bundle directory of `model`, which is a model name or a bundle path."""
        path = Path(model)
        if path.name == CARD_FILE:
            path = path.parent
        is_model_name = model in {entry.card.name for entry in self.list_entries()}
        if not is_model_name:
            return path if path.exists() else self.get_entry(model).path
        model_path = self.get_entry(model).path
        if (path / CARD_FILE).is_file() and read_card(path) != read_card(model_path):
            raise ModelError(
                f"{model} is both a model and a different bundle in this directory. "
                f"Write ./{model} for the bundle, or {model_path} for the model."
            )
        return model_path

    def install_bundle(
        self, source: Path, *, shadow: bool = False, replace: bool = False
    ) -> RegistryEntry:
        """Copy the bundle at `source`. Reinstalling the same version only updates `shadow`."""
        card = load_bundle(source).card
        if (SHIPPED_MODELS_DIRECTORY / card.name / CARD_FILE).exists():
            raise ModelError(f"{card.name} is the name of a shipped model. Train with --name.")
        target = self._require_directory() / card.name
        if target.exists() and not replace:
            installed = self.get_entry(card.name).card
            if installed != card:
                raise ModelError(
                    f"{card.name} is installed, in version {installed.version}. "
                    "Add --replace to overwrite it."
                )
        target.parent.mkdir(parents=True, exist_ok=True)
        # Rename atomically: a running node must never read a partial bundle or miss a shadow
        # marker.
        with write_atomically(target) as staging_directory:
            staging_directory.mkdir()
            for name in (CARD_FILE, MODEL_FILE, REPORT_FILE):
                if (source / name).is_file():
                    with (
                        (source / name).open("rb") as source_file,
                        (staging_directory / name).open("wb") as target_file,
                    ):
                        shutil.copyfileobj(source_file, target_file)
                        target_file.flush()
                        os.fsync(target_file.fileno())
            if shadow:
                (staging_directory / SHADOW_FILE).touch()
        return RegistryEntry(card, target, shipped=False, shadow=shadow)

    def remove_model(self, name: str) -> None:
        if name in {path.name for path in _list_bundle_directories(SHIPPED_MODELS_DIRECTORY)}:
            raise ModelError(f"{name} comes with Prognode and cannot be removed.")
        # Look up by directory name, so that a corrupt bundle can also be removed.
        installed = {
            path.name: path for path in _list_bundle_directories(self._require_directory())
        }
        if name not in installed:
            raise ModelError(f"No installed model is called {name}.")
        remove_atomically(installed[name])

    def _require_directory(self) -> Path:
        if self.directory is None:
            raise ModelError("No node is named. Give --config, or run `prognode init` here.")
        return self.directory

    def _scan_bundles(self) -> list[RegistryEntry | ModelError]:
        shipped = [
            path
            for path in _list_bundle_directories(SHIPPED_MODELS_DIRECTORY)
            if (path / CARD_FILE).exists()
        ]
        results: list[RegistryEntry | ModelError] = []
        for path in (*shipped, *_list_bundle_directories(self.directory)):
            try:
                card = _read_card_cached(path, _get_file_signature(path / CARD_FILE))
                if card.name != path.name or (
                    path not in shipped and SHIPPED_MODELS_DIRECTORY / card.name in shipped
                ):
                    raise ModelError(f"{path} was not put there by `prognode models install`.")
                results.append(
                    RegistryEntry(card, path, path in shipped, (path / SHADOW_FILE).exists())
                )
            except ModelError as error:
                results.append(error)
        return results


def load_bundle(directory: Path) -> ModelBundle:
    """Return the verified bundle in `directory`, cached until its files change."""
    return _load_bundle_cached(
        directory,
        _get_file_signature(directory / CARD_FILE),
        _get_file_signature(directory / MODEL_FILE),
    )


def _list_bundle_directories(directory: Path | None) -> list[Path]:
    if directory is None or not directory.is_dir():
        return []
    return sorted(
        path for path in directory.iterdir() if path.is_dir() and path.name[0] not in "._"
    )


def _get_file_signature(path: Path) -> FileSignature:
    try:
        stat_result = path.stat()
    except OSError:
        return None
    return stat_result.st_ino, stat_result.st_mtime_ns, stat_result.st_size


@lru_cache(maxsize=256)
def _read_card_cached(directory: Path, signature: FileSignature) -> ModelCard:
    return read_card(directory)


@lru_cache(maxsize=32)
def _load_bundle_cached(directory: Path, *signatures: FileSignature) -> ModelBundle:
    # Imported lazily, so that listing cards does not import NumPy.
    from models.bundle.scoring import ModelBundle

    return ModelBundle.load(directory)
