"""The results of training and evaluation, from which reports are rendered."""

from dataclasses import dataclass, field

import numpy as np

from models.bundle.card import ValidationMetrics
from models.bundle.scoring import ModelBundle
from models.dataset import TrainingRequest
from models.dataset.loader import TrainingDataset
from models.dataset.rows import RowSelection
from models.recipes.cross_validation import CrossValidationResult
from models.validation.summary import HeldOutPredictions


@dataclass(frozen=True)
class EvaluationResult:
    # The rows that were scored.
    rows: RowSelection
    predictions: HeldOutPredictions
    validation: ValidationMetrics
    notes: tuple[str, ...] = ()
    # Each row's subgroup, by column name.
    subgroups: dict[str, np.ndarray] = field(default_factory=dict)
    # The predictions of a model of the clinical inputs alone, if the model has others too.
    clinical_predictions: HeldOutPredictions | None = None


CLINICAL_BASELINE_LABEL = "Clinical variables alone"


@dataclass(frozen=True)
class TrainingResult:
    request: TrainingRequest
    bundle: ModelBundle
    dataset: TrainingDataset
    cross_validation: CrossValidationResult
    internal_evaluation: EvaluationResult
    test_evaluation: EvaluationResult | None

    @property
    def evaluations(self) -> dict[str, EvaluationResult]:
        external = {"External test": self.test_evaluation} if self.test_evaluation else {}
        return {"Cross-validation": self.internal_evaluation} | external
