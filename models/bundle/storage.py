"""Reading and writing the files of a model bundle."""

import json
import os
from pathlib import Path

from pydantic import ValidationError

from models.bundle.card import BUNDLE_FORMAT_VERSION, BundleSchema, ModelCard
from models.errors import ModelError

CARD_FILE = "card.json"
MODEL_FILE = "model.json"
REPORT_FILE = "report.html"
MAX_BUNDLE_FILE_BYTES = 2**28


def validate_output_directory(directory: Path, replace: bool) -> None:
    """Raise `ModelError` if `directory` is not writable, or has a bundle without `replace`."""
    existing_ancestor = next(
        path for path in (directory, *directory.absolute().parents) if path.exists()
    )
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        raise ModelError(f"{directory} is not a writable directory.")
    if (directory / CARD_FILE).exists() and not replace:
        raise ModelError(f"{directory} already holds a bundle. Use another directory or --replace.")


def read_card(directory: Path) -> ModelCard:
    return read_bundle_file(directory / CARD_FILE, ModelCard)


def read_bundle_file[T: BundleSchema](path: Path, schema: type[T]) -> T:
    try:
        if path.stat().st_size > MAX_BUNDLE_FILE_BYTES:
            raise ModelError(f"{path} is larger than {MAX_BUNDLE_FILE_BYTES // 2**20} MB.")
        document = json.loads(path.read_bytes())
        if (
            isinstance(document, dict)
            and document.get("format", BUNDLE_FORMAT_VERSION) > BUNDLE_FORMAT_VERSION
        ):
            raise ModelError(f"{path.parent} was made by a later release. Upgrade Prognode.")
        return schema.model_validate(document)
    except OSError:
        raise ModelError(
            f"{path.parent} is not a bundle: it has no readable {path.name}."
        ) from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        raise ModelError(f"{path} is damaged: {location}: {first_error['msg']}.") from None
    except ValueError, TypeError, OverflowError, RecursionError:
        raise ModelError(f"{path} is damaged: it is not the JSON of a bundle.") from None
