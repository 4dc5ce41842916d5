"""The text and provenance that a manuscript needs: methods, sample size and versions."""

import hashlib
import math
import platform
from importlib.metadata import version
from pathlib import Path

from models.bundle.card import Z_95
from models.report.results import TrainingResult
from models.validation.summary import count_events

LIBRARY_NAMES = (
    "numpy", "scipy", "scikit-learn", "imbalanced-learn", "xgboost-cpu", "shap",
    "pyradiomics-bhklab", "simpleitk",
)  # fmt: skip
# The criteria of Riley et al. (BMJ 2020), with their default for an unknown R².
RISK_MARGIN, TARGET_SHRINKAGE, ASSUMED_NAGELKERKE_R2 = 0.05, 0.9, 0.15
MIN_PRECISE_TEST_CLASS_SIZE = 100
RECIPE_DESCRIPTIONS = {
    "auto": "Inputs were scaled by median and interquartile range and arcsinh-transformed. Ridge "
    "regressions with correlation-weighted penalties were ranked in 5 inner folds, and the best 4 "
    "of 12 were averaged, unless a random forest was clearly better there",
    "shrinkage": "Standardised inputs were selected by ANOVA, LASSO and a correlation limit of "
    "0.85, and the classifier and its settings were chosen in 5 inner folds",
    "cad-pcr": "Backward logistic regression and Gaussian naive Bayes on 1 to 10 standardised "
    "inputs were compared in 5 inner folds",
    "nodes": "Min-max scaled inputs were filtered by variance and correlation, classes were "
    "balanced by SMOTE, and a radial SVM was fitted on the inputs with an information gain of at "
    "least 0.15 bits",
    "prognosis": "An SVM with one linear kernel for each group of variables was fitted, with "
    "kernel weights from a random search in 3 inner folds",
    "rectal": "For each group of variables, a LASSO score and a random forest were stacked by a "
    "linear SVM on scores from 5 inner folds, and a last SVM joined the groups",
}
IMBALANCE_DESCRIPTIONS = {
    "nodes": "Only training folds were oversampled.",
    "prognosis": "The SVM weighted both classes equally.",
    "rectal": "The SVMs weighted both classes equally.",
}


def build_provenance(result: TrainingResult, command: str, release: str) -> dict[str, str]:
    """Return what a repetition of `result` needs. `release` is the version of Prognode."""
    request, card = result.request, result.bundle.card
    files = [*request.source.files, *(request.test_source.files if request.test_source else ())]
    provenance = {"command": command, "seed": str(request.seed), "model version": card.version}
    for path in (*files, *filter(None, [request.groups])):
        provenance[f"SHA-256 of {path}"] = _compute_file_digest(path)
    provenance |= {"prognode": release, "python": platform.python_version()}
    return provenance | {name: version(name) for name in LIBRARY_NAMES}


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_required_patient_count(prevalence: float, parameter_count: int) -> int:
    """Return the sample size for a precise overall risk and for little overfitting."""
    null_likelihood = prevalence**prevalence * (1 - prevalence) ** (1 - prevalence)
    r_squared = ASSUMED_NAGELKERKE_R2 * (1 - null_likelihood**2)
    shrinkage_term = (TARGET_SHRINKAGE - 1) * math.log(1 - r_squared / TARGET_SHRINKAGE)
    risk_size = (Z_95 / RISK_MARGIN) ** 2 * prevalence * (1 - prevalence)
    return math.ceil(max(risk_size, parameter_count / shrinkage_term))


def format_sample_size_note(result: TrainingResult) -> str:
    sample = result.dataset.sample
    patient_count, parameter_count = len(set(sample.patients)), len(sample.names)
    class_size = min(count_events(sample.outcome, sample.patients))
    required_count = compute_required_patient_count(sample.outcome.prevalence, parameter_count)
    note = (
        f"Training had {patient_count} patients, {class_size} with the rarer outcome, and "
        f"{parameter_count} candidate parameters: {class_size / parameter_count:.3g} such patients "
        "for each. By the criteria of Riley et al. (BMJ 2020) for a binary outcome, with an "
        f"assumed Nagelkerke R² of {ASSUMED_NAGELKERKE_R2}, a regression on all of them needs "
        f"{required_count:,} patients. "
    )
    note += (
        "The cohort is large enough."
        if patient_count >= required_count
        else "The cohort is smaller, so the selected inputs and probabilities may be unstable."
    )
    if test := result.test_evaluation:
        test_class_size = min(count_events(test.rows.labels.outcome, test.rows.patients))
        note += (
            f" The external test has {test_class_size} patients with the rarer outcome; a precise "
            f"one needs at least {MIN_PRECISE_TEST_CLASS_SIZE}."
        )
    return note


def format_methods(result: TrainingResult, release: str) -> str:
    request, card, dataset = result.request, result.bundle.card, result.dataset
    internal, metric_name = (
        result.internal_evaluation.validation,
        dataset.sample.outcome.metric_name,
    )
    choices = "; ".join(map(": ".join, result.cross_validation.final_fit.choices.items()))
    feature_set = card.feature_set
    sentences = [
        f"A model of {card.endpoint} was developed with Prognode {release} on {internal.patients} "
        f"patients ({internal.events} with the event), from {len(dataset.inputs)} candidate "
        f"{card.timing} inputs.",
        f"The outcome was defined thus: {card.definition}",
        feature_set
        and f"Image features were the set {feature_set.name} ({feature_set.fingerprint}).",
        "Missing inputs took their training mean."
        if any(model_input.may_impute for model_input in dataset.inputs)
        else "No input was missing.",
        "Rows with no outcome were left out.",
        request.harmonize
        and "Scanner effects were removed by parametric ComBat without covariates, by "
        f"{', '.join(dataset.scanner_keys)}.",
        dataset.sample.repeated_values is not None
        and f"Inputs with an ICC(2,1) of {request.icc_threshold:g} or less between the first "
        "reading and any repeated one were left out.",
        f"{RECIPE_DESCRIPTIONS[card.recipe]}.",
        IMBALANCE_DESCRIPTIONS.get(card.recipe, "Class imbalance was not corrected."),
        "Probabilities were calibrated on inner held-out scores, and a prediction was positive "
        + ("with two votes of two." if card.recipe == "prognosis" else "by Youden's threshold."),
        f"All steps were repeated inside each fold of {internal.method}, split by patient with "
        f"seed {request.seed}.",
        f"The final model was fitted on all patients and uses {len(card.inputs)} inputs"
        + (f" ({choices})." if choices else "."),
        f"Discrimination was measured by the {metric_name}, with DeLong's 95% interval clustered "
        "by patient; calibration by its slope and the Brier score; and utility by decision curves.",
        result.internal_evaluation.clinical_predictions
        and "The model was compared with one of the clinical variables alone by DeLong's test.",
        "The effects of the inputs were described by SHAP values.",
        internal.by_site
        and f"The association of {', '.join(internal.by_site.columns)} with the outcome was tested "
        f"by the χ² or Fisher's exact test, and the {metric_name} was also computed from pairs of "
        "patients of the same site and scanner.",
        f"The model was then tested once on {card.validation.patients} other patients "
        f"({card.validation.events} with the event)."
        if result.test_evaluation
        else "There was no external test.",
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
