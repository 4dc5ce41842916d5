"""A model bundle (a directory with a card and fitted parameters) and patient scoring."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from models.bundle.acquisition import get_acquisition_exclusion_reason, get_scanner_name
from models.bundle.card import Z_95, BundleSchema, Interval, ModelCard, ModelInput
from models.bundle.formula import (
    FeatureMatrix,
    Harmonizer,
    Predictor,
    Preprocessor,
    score_to_probability,
)
from models.bundle.learners import FloatArray
from models.bundle.storage import CARD_FILE, MODEL_FILE, read_bundle_file, read_card
from models.errors import ModelError
from models.formatting import format_truncated_list

InputValue = float | str | None
SELF_CHECK_TOLERANCE = 1e-6
MAX_CONTRIBUTIONS = 5
# Rows times columns per batch. Bounds the memory use of scoring.
MAX_BATCH_ELEMENTS = 2_000_000


class ScoreContribution(NamedTuple):
    input: str
    value: InputValue
    # The score (log odds or log hazard) minus the score with this input at its training mean.
    effect: float


class BundlePrediction(NamedTuple):
    probability: float | None = None
    withheld: str | None = None
    contributions: tuple[ScoreContribution, ...] = ()
    imputed: tuple[str, ...] = ()
    # The missing inputs that caused the prediction to be withheld.
    missing: tuple[str, ...] = ()
    positive: bool | None = None
    votes: int | None = None
    # The 95% confidence interval of `probability`; None for a bundle of format 1.
    interval: Interval | None = None


class ApplicabilityDomain(BundleSchema):
    """The extent of the training data. Distance is the root mean square of a row's z-scores."""

    preparation: Preprocessor
    farthest: float

    def compute_distances(self, matrix: FeatureMatrix) -> np.ndarray:
        scaled = self.preparation.transform_matrix(matrix)
        return np.sqrt((scaled**2).sum(axis=1) / max(scaled.shape[1], 1))


class FittedModel(BundleSchema):
    """The content of `model.json`. Arrays are in the column order of the card's inputs."""

    predictor: Predictor
    typical: FloatArray
    domain: ApplicabilityDomain
    # The most influential inputs, for which contributions are reported.
    leading: tuple[str, ...]
    # Synthetic rows and their probabilities at training time, for the self-check.
    check_rows: FloatArray
    check_probabilities: FloatArray
    # Applied before all of the above.
    harmonizer: Harmonizer | None = None


def get_encoded_column_names(model_input: ModelInput) -> list[str]:
    """Return the matrix column names of an input: its name, or one per category level."""
    if model_input.kind == "category":
        return [f"{model_input.name}={level}" for level in model_input.levels]
    return [model_input.name]


def encode_inputs(
    inputs: Sequence[ModelInput], values: Mapping[str, np.ndarray], row_count: int
) -> FeatureMatrix:
    """One-hot encode `values` as a matrix. Missing numbers are NaN, missing levels are empty."""
    columns: list[np.ndarray] = []
    for model_input in inputs:
        column = values[model_input.name]
        if model_input.kind == "category":
            columns += [
                np.where(column == "", np.nan, column == level) for level in model_input.levels
            ]
        else:
            columns.append(column)
    matrix = np.array(columns, dtype=float).reshape(len(columns), row_count).T
    return FeatureMatrix.from_array(
        matrix, [name for model_input in inputs for name in get_encoded_column_names(model_input)]
    )


def is_missing(model_input: ModelInput, column: np.ndarray) -> np.ndarray:
    return column == "" if model_input.kind == "category" else np.isnan(column)


def normalize_category(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


@dataclass(frozen=True, eq=False)
class ModelBundle:
    card: ModelCard
    fitted: FittedModel

    @classmethod
    def load(cls, directory: Path) -> ModelBundle:
        """Load the bundle in `directory` and verify that it reproduces its check probabilities."""
        bundle = cls(read_card(directory), read_bundle_file(directory / MODEL_FILE, FittedModel))
        try:
            rows = FeatureMatrix.from_array(bundle.fitted.check_rows, bundle.columns)
            deviations = (
                bundle.fitted.predictor.predict_probability(rows)
                - bundle.fitted.check_probabilities
            )
            is_valid = len(deviations) > 0 and abs(deviations).max() < SELF_CHECK_TOLERANCE
            if harmonizer := bundle.fitted.harmonizer:
                harmonizer.transform_matrix(rows, harmonizer.scanners[:1] * len(rows.values))
            is_valid &= bundle.card.scanners == (harmonizer.scanners if harmonizer else ())
            bundle.compute_effects(rows, bundle.fitted.leading)
            bundle.fitted.domain.compute_distances(rows)
        except KeyError, IndexError, ValueError:
            is_valid = False
        if not is_valid:
            raise ModelError(
                f"{directory} fails its self-check: it no longer gives the answers it was saved "
                "with. Restore it from a copy, or train it again."
            )
        return bundle

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / MODEL_FILE).write_text(self.fitted.model_dump_json() + "\n", encoding="utf-8")
        card = self.card.model_dump_json(indent=2, exclude_none=True)
        (directory / CARD_FILE).write_text(card + "\n", encoding="utf-8")

    @cached_property
    def columns(self) -> list[str]:
        return [
            name
            for model_input in self.card.inputs
            for name in get_encoded_column_names(model_input)
        ]

    @cached_property
    def acquisition_inputs(self) -> list[ModelInput]:
        """The acquisition details that scoring reads in addition to the card's inputs."""
        names = (*self.card.acquisition, *self.card.scanner_columns)
        return [ModelInput(name=name, kind="category", may_impute=True) for name in names]

    def score_patient(self, inputs: Mapping[str, InputValue]) -> BundlePrediction:
        """Score one patient. `inputs` also has the values of `acquisition_inputs`."""
        values = {
            model_input.name: _to_column(model_input, inputs.get(model_input.name))
            for model_input in (*self.card.inputs, *self.acquisition_inputs)
        }
        return self.score_rows(values, 1)[0]

    def select_leading_inputs(self, inputs: Mapping[str, InputValue]) -> dict[str, float | str]:
        """Return the present, finite values in `inputs` of the most influential inputs."""
        values = {
            item.name: _to_input_value(_to_column(item, inputs.get(item.name))[0])
            for item in self.card.inputs
            if item.name in self.fitted.leading
        }
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, str) or (value is not None and math.isfinite(value))
        }

    def score_rows(
        self, values: Mapping[str, np.ndarray], row_count: int, explain: bool = True
    ) -> list[BundlePrediction]:
        """Score the columns in `values`, in the format that `encode_inputs` takes."""
        scores = self._validate_rows(values, row_count)
        acquisitions = [
            {column.name: values[column.name][row] for column in self.acquisition_inputs}
            for row in range(row_count)
        ]
        for row, acquisition in enumerate(acquisitions):
            if reason := get_acquisition_exclusion_reason(self.card, acquisition):
                scores[row] = BundlePrediction(withheld=reason)
        matrix = encode_inputs(self.card.inputs, values, row_count)
        if harmonizer := self.fitted.harmonizer:
            scanners = [get_scanner_name(self.card, acquisition) for acquisition in acquisitions]
            matrix = harmonizer.transform_matrix(matrix, scanners)
        valid_rows = np.flatnonzero([score.withheld is None for score in scores])
        is_out_of_domain = (
            self.fitted.domain.compute_distances(matrix.select_rows(valid_rows))
            > self.fitted.domain.farthest
        )
        for row in valid_rows[is_out_of_domain]:
            scores[row] = BundlePrediction(
                withheld=self._format_out_of_domain_reason(matrix.select_rows(slice(row, row + 1)))
            )
        valid_rows = valid_rows[~is_out_of_domain]
        predictor, top_inputs = self.fitted.predictor, self.fitted.leading if explain else ()
        batch_size = max(
            1, MAX_BATCH_ELEMENTS // (max(len(self.columns), 100) * (len(top_inputs) + 1))
        )
        for start in range(0, len(valid_rows), batch_size):
            batch = matrix.select_rows(valid_rows[start : start + batch_size])
            raw_scores = predictor.formula.compute_scores(batch)
            probability, positive = (
                score_to_probability(raw_scores, predictor.link),
                predictor.predict_labels(batch),
            )
            votes = predictor.votes.compute_scores(batch) if predictor.votes else None
            intervals = self._compute_intervals(raw_scores)
            effects = self.compute_effects(batch, top_inputs)
            order = np.argsort(-abs(effects), axis=1, kind="stable")[:, :MAX_CONTRIBUTIONS]
            for index, row in enumerate(valid_rows[start : start + batch_size]):
                scores[row] = scores[row]._replace(
                    probability=float(probability[index]),
                    interval=intervals[index],
                    positive=bool(positive[index]),
                    votes=None if votes is None else int(votes[index]),
                    contributions=tuple(
                        ScoreContribution(
                            top_inputs[i],
                            _to_input_value(values[top_inputs[i]][row]),
                            float(effect),
                        )
                        for i, effect in zip(
                            order[index], effects[index, order[index]], strict=True
                        )
                        if abs(effect) > 1e-9
                    ),
                )
        return scores

    def compute_effects(self, matrix: FeatureMatrix, names: Sequence[str]) -> np.ndarray:
        """Return, per row and input, the score minus the score with that input at its mean."""
        row_count, column_count = matrix.values.shape
        perturbed = np.tile(matrix.values, (len(names) + 1, 1, 1))
        for index, name in enumerate(names, start=1):
            columns = [matrix.column_indices[column] for column in self._columns_by_input[name]]
            perturbed[index][:, columns] = self.fitted.typical[columns]
        stacked = FeatureMatrix(
            perturbed.reshape(len(perturbed) * row_count, column_count), matrix.column_indices
        )
        scores = self.fitted.predictor.formula.compute_scores(stacked).reshape(
            len(perturbed), row_count
        )
        return (scores[0] - scores[1:]).T

    def _compute_intervals(self, scores: np.ndarray) -> Sequence[Interval | None]:
        if (uncertainty := self.card.uncertainty) is None:
            return [None] * len(scores)
        margins = Z_95 * np.sqrt(
            uncertainty.variance + uncertainty.slope_variance * (scores - uncertainty.center) ** 2
        )
        low, high = score_to_probability(
            np.array([scores - margins, scores + margins]), self.fitted.predictor.link
        )
        return list(zip(low.tolist(), high.tolist(), strict=True))

    @cached_property
    def _columns_by_input(self) -> dict[str, list[str]]:
        return {
            model_input.name: get_encoded_column_names(model_input)
            for model_input in self.card.inputs
        }

    def _validate_rows(
        self, values: Mapping[str, np.ndarray], row_count: int
    ) -> list[BundlePrediction]:
        """Return each row's withheld reason or, for a valid row, its imputed inputs."""
        missing_by_row: list[list[ModelInput]] = [[] for _ in range(row_count)]
        implausible_reasons: dict[int, str] = {}
        for model_input in self.card.inputs:
            column = values[model_input.name]
            is_empty = is_missing(model_input, column)
            for row in np.flatnonzero(is_empty).tolist():
                missing_by_row[row].append(model_input)
            for row in np.flatnonzero(~is_empty & ~_is_plausible(model_input, column)).tolist():
                implausible_reasons.setdefault(
                    row, _format_implausible_reason(model_input, column[row])
                )
        scores = []
        for row, missing_inputs in enumerate(missing_by_row):
            names = tuple(model_input.name for model_input in missing_inputs)
            is_mostly_missing = 2 * len(missing_inputs) > len(self.card.inputs)
            if missing := tuple(
                model_input.name
                for model_input in missing_inputs
                if is_mostly_missing or not model_input.may_impute
            ):
                reason = f"missing {format_truncated_list(missing, 6)}"
                scores.append(BundlePrediction(withheld=reason, missing=missing))
            elif row in implausible_reasons:
                scores.append(BundlePrediction(withheld=implausible_reasons[row]))
            else:
                scores.append(BundlePrediction(imputed=names))
        return scores

    def _format_out_of_domain_reason(self, row: FeatureMatrix) -> str:
        preparation = self.fitted.domain.preparation
        name = preparation.columns[int(abs(preparation.transform_matrix(row)).argmax())]
        return f"this case is far from the training data, most of all in {name}"


def _to_column(model_input: ModelInput, value: InputValue) -> np.ndarray:
    if model_input.kind == "category":
        text = value if isinstance(value, str) else "" if _is_missing_value(value) else f"{value:g}"
        return np.array([normalize_category(text)], dtype=object)
    if isinstance(value, str):
        # A string for a numeric input maps to infinity, which fails the plausibility check.
        return np.array([math.inf if value else math.nan])
    return np.array([math.nan if value is None else value], dtype=float)


def _is_missing_value(value: float | None) -> bool:
    return value is None or math.isnan(value)


def _to_input_value(value: float | str) -> InputValue:
    if isinstance(value, str):
        return value or None
    return None if math.isnan(value) else float(value)


def _is_plausible(model_input: ModelInput, column: np.ndarray) -> np.ndarray:
    if model_input.kind == "category":
        return np.isin(column, model_input.levels)
    if model_input.kind == "binary":
        return (column == 0) | (column == 1)
    low, high = model_input.plausible or (-1e100, 1e100)
    return (column >= low) & (column <= high)


def _format_implausible_reason(model_input: ModelInput, value: float | str) -> str:
    if model_input.kind == "category":
        return (
            f"{model_input.name} is none of the values seen in training "
            f"({', '.join(model_input.levels)})"
        )
    if model_input.kind == "binary":
        return f"{model_input.name} is implausible: expected 0 or 1"
    if model_input.plausible is None or math.isinf(float(value)):
        return f"{model_input.name} is implausible: expected a number"
    expected = (
        f"{model_input.plausible[0]:g} to {model_input.plausible[1]:g} {model_input.unit}".strip()
    )
    return f"{model_input.name} of {value:g} is implausible: expected {expected}"
