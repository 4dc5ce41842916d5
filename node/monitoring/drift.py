"""Comparison of a model's inputs with the training distribution in its bundle."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from models.errors import ModelError
from models.registry import ModelRegistry, load_bundle

# A mean of fewer values is noise, and comes close to disclosing one patient's value.
MIN_VALUE_COUNT = 10
MIN_DRIFT_SHIFT = 0.5
MIN_DRIFT_STANDARD_ERRORS = 3


class TrainingColumn(NamedTuple):
    input: str
    # The level of a categorical input.
    level: str | None
    is_proportion: bool
    mean: float
    standard_deviation: float


@dataclass(frozen=True)
class InputDrift:
    model: str
    input: str
    level: str | None
    is_proportion: bool
    count: int
    mean: float
    training_mean: float
    # The difference of the means, in training standard deviations.
    shift: float
    is_drifting: bool


class DriftCalculator:
    """Loads each bundle of `registry` at most once, when a sample first needs it."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._entries = {
            (entry.card.name, entry.card.version): entry for entry in registry.list_entries()
        }
        self._columns: dict[tuple[str, str], list[TrainingColumn]] = {}

    def iter_input_drift(
        self, model: str, version: str, rows: Sequence[Mapping[str, float | str]]
    ) -> Iterator[InputDrift]:
        """Compare `rows` with the training data; yield nothing if `version` is not installed."""
        if len(rows) < MIN_VALUE_COUNT or (key := (model, version)) not in self._entries:
            return
        if key not in self._columns:
            self._columns[key] = list(self._iter_training_columns(key))
        for name, level, is_proportion, training_mean, standard_deviation in self._columns[key]:
            values = [row[name] for row in rows if name in row]
            if len(values) < MIN_VALUE_COUNT:
                continue
            total = math.fsum(map(float, values)) if level is None else values.count(level)
            mean = total / len(values)
            shift = (mean - training_mean) / standard_deviation
            threshold = max(MIN_DRIFT_SHIFT, MIN_DRIFT_STANDARD_ERRORS / math.sqrt(len(values)))
            yield InputDrift(
                model,
                name,
                level,
                is_proportion,
                len(values),
                mean,
                training_mean,
                shift,
                is_drifting=abs(shift) >= threshold,
            )

    def _iter_training_columns(self, key: tuple[str, str]) -> Iterator[TrainingColumn]:
        try:
            bundle = load_bundle(self._entries[key].path)
        except ModelError:
            # A damaged bundle withholds its predictions, which are counted.
            return
        means = dict(zip(bundle.columns, bundle.fitted.typical.tolist(), strict=True))
        scaler = bundle.fitted.domain.preparation
        deviations = dict(zip(scaler.columns, scaler.scale.tolist(), strict=True))
        for item in bundle.card.inputs:
            for level in item.levels if item.kind == "category" else (None,):
                mean = means[item.name if level is None else f"{item.name}={level}"]
                is_proportion = item.kind != "number"
                deviation = (
                    math.sqrt(max(mean * (1 - mean), 0))
                    if is_proportion
                    else deviations.get(item.name, 0)
                )
                if deviation:
                    yield TrainingColumn(item.name, level, is_proportion, mean, deviation)
