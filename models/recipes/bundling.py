"""Creation of a bundle from a predictor: used inputs, applicability domain and self-check."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.bundle.card import ModelCard, ModelInput
from models.bundle.formula import FeatureMatrix, Harmonizer, Predictor
from models.bundle.scoring import (
    ApplicabilityDomain,
    FittedModel,
    ModelBundle,
    get_encoded_column_names,
)
from models.recipes.base import TrainingSample
from models.recipes.selection import standardize_sample

MAX_TOP_INPUTS = 20
SELF_CHECK_ROW_COUNT = 5
# A row is out of domain if its RMS z-score exceeds both this radius and a multiple of a high
# quantile of the training distances.
MIN_DOMAIN_RADIUS = 4.0
DOMAIN_QUANTILE, DOMAIN_MARGIN_FACTOR = 0.98, 1.5


def get_used_inputs(inputs: Sequence[ModelInput], predictor: Predictor) -> tuple[ModelInput, ...]:
    used_columns = set(predictor.columns)
    return tuple(
        model_input
        for model_input in inputs
        if used_columns.intersection(get_encoded_column_names(model_input))
    )


def fit_domain(
    inputs: Sequence[ModelInput], sample: TrainingSample
) -> tuple[ApplicabilityDomain, float]:
    """Return the domain and the leave-one-out fraction of training rows outside it."""
    preprocessor, rows = standardize_sample(
        sample.select_columns([i.name for i in inputs if i.kind == "number"])
    )
    row_count = len(rows)
    # Squared z-scores relative to the mean and standard deviation of all other rows.
    squares = rows**2 * row_count / np.maximum(row_count - 1 - rows**2, 1e-6)
    distances = np.sqrt(squares.sum(axis=1) / max(rows.shape[1], 1))
    max_distance = max(
        MIN_DOMAIN_RADIUS, DOMAIN_MARGIN_FACTOR * float(np.quantile(distances, DOMAIN_QUANTILE))
    )
    return ApplicabilityDomain(preparation=preprocessor, farthest=max_distance), float(
        (distances > max_distance).mean()
    )


def create_bundle(
    card: ModelCard,
    predictor: Predictor,
    sample: TrainingSample,
    harmonizer: Harmonizer | None = None,
) -> ModelBundle:
    """Bundle `predictor` with `card`, whose inputs must be those that the predictor uses.

    `sample` has the values after `harmonizer`.
    """
    names = [name for model_input in card.inputs for name in get_encoded_column_names(model_input)]
    sample = sample.select_columns(names)
    standardizer = standardize_sample(sample)[0]
    noise = np.random.default_rng(0).normal(size=(SELF_CHECK_ROW_COUNT, len(names)))
    check_rows = standardizer.centre + noise * standardizer.scale
    fitted = FittedModel(
        predictor=predictor,
        typical=standardizer.centre,
        domain=fit_domain(card.inputs, sample)[0],
        leading=(),
        harmonizer=harmonizer,
        check_rows=check_rows,
        check_probabilities=predictor.predict_probability(
            FeatureMatrix.from_array(check_rows, names)
        ),
    )
    bundle = ModelBundle(card, fitted)
    fitted = fitted.model_copy(update={"leading": _find_top_inputs(bundle, sample.matrix)})
    card_updates = {
        "threshold": predictor.threshold,
        "holds_training_rows": predictor.holds_training_rows,
    }
    return ModelBundle(card.model_copy(update=card_updates), fitted)


def assign_version(bundle: ModelBundle) -> ModelBundle:
    """Set the version to a digest of the fitted parameters, so that it is unique per model."""
    version = hashlib.sha256(bundle.fitted.model_dump_json().encode()).hexdigest()[:8]
    return replace(bundle, card=bundle.card.model_copy(update={"version": version}))


def _find_top_inputs(bundle: ModelBundle, matrix: FeatureMatrix) -> tuple[str, ...]:
    """Return the inputs with the largest mean absolute effect on a subsample of `matrix`."""
    names = [model_input.name for model_input in bundle.card.inputs]
    subsample = matrix.select_rows(slice(None, None, 1 + len(matrix.values) // 30))
    mean_effects = [
        mean_effect
        for start in range(0, len(names), 50)
        for mean_effect in abs(bundle.compute_effects(subsample, names[start : start + 50])).mean(
            axis=0
        )
    ]
    return tuple(
        names[index] for index in np.argsort(mean_effects, kind="stable")[::-1][:MAX_TOP_INPUTS]
    )
