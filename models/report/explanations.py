"""SHAP values of a bundle's most influential inputs."""

import logging
import warnings

import numpy as np

from models.bundle.formula import FeatureMatrix
from models.bundle.scoring import ModelBundle, get_encoded_column_names
from models.report.coefficients import is_additive

MAX_EXPLAINED_PATIENTS = 80
COALITION_COUNT = 200


def compute_shap_values(bundle: ModelBundle, matrix: FeatureMatrix) -> np.ndarray:
    """Return SHAP values per row and top input, relative to the training means.

    All other inputs keep each patient's values.
    """
    names = bundle.fitted.leading
    formula = bundle.fitted.predictor.formula
    if is_additive(formula):
        # Each input's effect is then the same in every coalition.
        return bundle.compute_effects(matrix, names)
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        import shap

    logging.getLogger("shap").setLevel(logging.ERROR)
    column_masks = np.zeros((len(names), len(matrix.column_indices)))
    inputs = {model_input.name: model_input for model_input in bundle.card.inputs}
    for index, name in enumerate(names):
        column_masks[
            index,
            [matrix.column_indices[column] for column in get_encoded_column_names(inputs[name])],
        ] = 1

    def explain_row(row: np.ndarray) -> np.ndarray:
        def score_coalitions(coalitions: np.ndarray) -> np.ndarray:
            values = np.where((1 - coalitions) @ column_masks > 0, bundle.fitted.typical, row)
            return formula.compute_scores(FeatureMatrix(values, matrix.column_indices))

        explainer = shap.KernelExplainer(score_coalitions, np.zeros((1, len(names))))
        return explainer.shap_values(np.ones(len(names)), nsamples=COALITION_COUNT, l1_reg=False)

    # SHAP samples coalitions from NumPy's global random generator.
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="shap")
        return np.array([explain_row(row) for row in matrix.values])
