"""Accuracy of each recipe on noise, on synthetic signal and on public datasets.

python -m benchmarks.training_accuracy noise|planted [RECIPE...]
python -m benchmarks.training_accuracy real COHORTS_DIR [RECIPE...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from maintenance.shipped_models import cohorts
from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.recipes.base import Recipe, TrainingSample
from models.recipes.catalog import RECIPE_NAMES, get_recipe_class
from models.recipes.cross_validation import cross_validate
from models.tables import write_table
from models.training import train_model
from models.validation.outcome import PatientOutcomes

NOISE_SEED_COUNT = 5
SIGNAL_COLUMN_COUNT, SIGNAL_SHIFT = 10, 1.2
WORC_DATASETS = ("WORC-Lipo", "WORC-Desmoid", "WORC-Liver")


def generate_sample(
    seed: int, shift: float = 0, patient_count: int = 199, column_count: int = 4198
) -> TrainingSample:
    """Return Gaussian noise with `shift` added to the first columns of rows with the event."""
    rng = np.random.default_rng(seed)
    events = rng.permutation(np.arange(patient_count) < patient_count * 105 / 199).astype(float)
    values = rng.normal(size=(patient_count, column_count))
    values[:, :SIGNAL_COLUMN_COUNT] += shift * events[:, None]
    names = tuple(f"feature_{index}" for index in range(column_count))
    return TrainingSample(values, names, PatientOutcomes(events), np.arange(patient_count))


def create_recipe(name: str, sample: TrainingSample, seed: int = 0) -> Recipe:
    blocks = {"first": sample.names[::2], "second": sample.names[1::2]}
    return get_recipe_class(name)(blocks=blocks, random_state=seed)


def evaluate_on_synthetic_data(name: str, shift: float, seed_count: int) -> None:
    aucs = []
    for seed in range(seed_count):
        sample = generate_sample(seed, shift)
        cross_validation = cross_validate(create_recipe(name, sample, seed), sample)
        aucs.append(cross_validation.predictions.count_pairs(sample.outcome).concordance)
    print(f"{name:<10} mean AUC {np.mean(aucs):.3f} of {np.round(aucs, 3).tolist()}", flush=True)


def evaluate_on_public_data(name: str, directory: Path, temporary_directory: Path) -> None:
    if name in ("prognosis", "auto"):
        columns = ["patient_id", "age", "pathology_size_mm", "positive_nodes", "grade", "er", "pr"]
        table_paths = temporary_directory / "rotterdam.csv", temporary_directory / "gbsg2.csv"
        for loader, path in zip(
            (cohorts.ROTTERDAM.load_table, cohorts.GBSG2.load_table), table_paths, strict=True
        ):
            write_table(loader(directory)[[*columns, "progression", "years"]], path)
        target = TargetSpec(column="progression", time="years", horizon_years=5)
        _train_and_report(
            "Rotterdam", TrainingRequest(table_paths[0], name, target, test=table_paths[1])
        )
    if name == "prognosis":
        return
    groups = None
    if name == "rectal":
        groups = temporary_directory / "groups.json"
        groups.write_text(json.dumps({"original": ["MR_original_*"], "filtered": ["MR_*"]}))
    # The last dataset was not used in the design of `auto`.
    for dataset_name in (
        (*WORC_DATASETS, "Head-Neck-PET-CT") if name == "auto" else WORC_DATASETS[:1]
    ):
        path = directory / "radmlbench" / f"{dataset_name}.gz"
        _train_and_report(
            dataset_name, TrainingRequest(path, name, TargetSpec(column="Target"), groups=groups)
        )


def _train_and_report(dataset_name: str, request: TrainingRequest) -> None:
    card = train_model(request).bundle.card
    for validation in (card.validation, *card.other_validations):
        value = validation.auc or validation.c_index
        print(
            f"{request.recipe:<10} {dataset_name:<17} {value:.3f}: {validation.summary}", flush=True
        )


def main(mode: str = "", *arguments: str) -> None:
    if mode in ("noise", "planted"):
        for name in arguments or RECIPE_NAMES:
            evaluate_on_synthetic_data(
                name, *((0, NOISE_SEED_COUNT) if mode == "noise" else (SIGNAL_SHIFT, 1))
            )
    elif mode == "real" and arguments:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for name in arguments[1:] or RECIPE_NAMES:
                evaluate_on_public_data(name, Path(arguments[0]), Path(temporary_directory))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
