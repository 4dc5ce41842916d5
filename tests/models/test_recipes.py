import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.training_accuracy import create_recipe, generate_sample
from models.bundle.formula import Predictor
from models.recipes.auto import AutoRecipe
from models.recipes.base import FitResult, Recipe, TrainingSample, create_constant_formula
from models.recipes.catalog import RECIPE_NAMES, get_recipe_class
from models.recipes.cross_validation import cross_validate
from models.recipes.export import fit_learner
from models.recipes.nodes import NodesRecipe
from models.recipes.prognosis import PrognosisRecipe
from models.recipes.selection import select_uncorrelated
from models.recipes.shrinkage import create_classifier_grid
from models.validation.concordance import compute_concordance
from models.validation.folds import create_leave_one_out_folds, create_patient_folds
from models.validation.outcome import PatientOutcomes

# Slow recipes use fewer seeds.
NOISE_SEED_COUNTS = {
    "shrinkage": 1,
    "rectal": 1,
    "prognosis": 2,
    "cad-pcr": 3,
    "nodes": 2,
    "auto": 4,
}


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_noise_gives_chance_auc(name):
    """Feature selection before splitting would give an AUC above 0.9 on these samples."""
    samples = [generate_sample(seed, 0, 80, 800) for seed in range(NOISE_SEED_COUNTS[name])]
    results = [cross_validate(create_recipe(name, sample), sample, jobs=1) for sample in samples]
    aucs = [
        result.predictions.count_pairs(sample.outcome).concordance
        for result, sample in zip(results, samples, strict=True)
    ]
    assert abs(np.mean(aucs) - 0.5) < 0.16


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_recipe_fits_signal_and_round_trips(name):
    sample, test_sample = generate_sample(0, 1.5, 60, 150), generate_sample(1, 1.5, 200, 150)
    sample.values[::7, 3] = np.nan
    fit_result = create_recipe(name, sample).fit_sample(sample)
    probability = fit_result.predictor.predict_probability(test_sample.matrix)
    assert compute_concordance(probability, test_sample.outcome) > 0.85
    assert (
        fit_result.predictor.predict_labels(test_sample.matrix) == test_sample.outcome.events
    ).mean() > 0.7
    assert len(fit_result.alternatives) == {
        "shrinkage": 11,
        "rectal": 7,
        "nodes": 2,
        "auto": 0,
    }.get(name, 3)
    deserialized = Predictor.model_validate_json(fit_result.predictor.model_dump_json())
    assert deserialized.predict_probability(test_sample.matrix) == pytest.approx(
        probability, abs=1e-12
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_exported_learner_matches_library_ranking():
    sample, test_sample = generate_sample(0, 0.5, 80, 12), generate_sample(1, 0.5, 50, 12).values
    rows, events = sample.values, sample.outcome.events
    for candidate, model in (
        *create_classifier_grid(0).items(),
        *create_classifier_grid(0, True).items(),
    ):
        exported_scores = fit_learner(model, rows, events).compute_scores(test_sample)
        if isinstance(model, KNeighborsClassifier):
            model.fit(rows, events)
        if hasattr(model, "decision_function"):
            expected = model.decision_function(test_sample)
        else:
            expected = model.predict_proba(test_sample)[:, 1]
        order = np.argsort(exported_scores)
        assert np.ptp(exported_scores) > 0 and np.diff(expected[order]).min() > -1e-6, candidate


def test_recipe_implements_estimator_api():
    sample = generate_sample(0, 1.5, 60, 20)
    frame, events = pd.DataFrame(sample.values, columns=sample.names), sample.outcome.events
    assert cross_val_score(AutoRecipe(), frame, events, cv=3, scoring="roc_auc").min() > 0.9
    model = clone(AutoRecipe(random_state=3)).fit(frame, events)
    assert (model.predict(frame[frame.columns[::-1]]) == model.predict(frame)).all()


def test_training_folds_exclude_held_out_patients():
    patients = np.repeat(np.arange(30), 3)
    training_patient_sets = []

    class RecordingRecipe(Recipe):
        def fit_predictor(self, sample):
            training_patient_sets.append(set(sample.patients))
            return FitResult(Predictor(formula=create_constant_formula()))

    sample = TrainingSample(np.zeros((90, 1)), ("a",), PatientOutcomes(patients % 2.0), patients)
    result = cross_validate(RecordingRecipe(), sample, rounds=2, jobs=1)
    assert len(result.folds) == 10
    for training, (_, test_indices) in zip(training_patient_sets[1:], result.folds, strict=True):
        assert training == set(patients) - set(patients[test_indices])
    for training, test_indices in (
        *sample.create_folds(5, 0),
        *create_leave_one_out_folds(patients % 2, patients, 0),
    ):
        assert not set(patients[training]) & set(patients[test_indices])


def test_folds_are_stratified():
    labels = (np.arange(53) < 11).astype(float)
    assert {
        labels[test_indices].sum()
        for _, test_indices in create_patient_folds(labels, np.arange(53), 5, 0)
    } == {2, 3}
    assert {
        labels[train_indices].sum()
        for train_indices, _ in create_leave_one_out_folds(labels, np.arange(53), 0)
    } == {10}


def test_empty_selection_predicts_prevalence():
    sample = generate_sample(0, 0, 100, 5)
    predictor = NodesRecipe().fit_sample(sample).predictor
    assert predictor.columns == ()
    assert predictor.predict_probability(sample.matrix) == pytest.approx(
        sample.outcome.events.mean()
    )


def test_pruning_keeps_first_correlated_column():
    rows = np.random.default_rng(0).normal(size=(200, 600))
    rows[:, 5], rows[:, 590] = -rows[:, 2], rows[:, 1] + 0.1 * rows[:, 590]
    assert set(range(600)) - set(select_uncorrelated(rows, np.arange(600), 0.85)) == {5, 590}


@pytest.mark.parametrize("name", RECIPE_NAMES)
def test_low_icc_features_are_excluded(name):
    sample = generate_sample(0, 2, 40, 10)
    repeats = np.array([sample.values, sample.values])
    repeats[0, :, :3], repeats[1, :, 3:6] = np.random.default_rng(5).normal(size=(2, 40, 3))
    repeats[0, 20:] = np.nan
    recipe = get_recipe_class(name)()
    columns = recipe.fit_sample(sample._replace(repeated_values=repeats)).predictor.columns
    assert columns and set(columns) <= set(sample.names[6:])
    assert not recipe.fit_sample(sample._replace(repeated_values=-repeats)).predictor.columns


def test_auto_recipe_fits_nonlinear_signal():
    rows = np.random.default_rng(0).normal(size=(500, 4))
    events = abs(rows[:, 0]) > 0.7
    assert AutoRecipe().fit(rows[:200], events[:200]).score(rows[200:], events[200:]) > 0.9


@pytest.mark.parametrize("recipe", [PrognosisRecipe, AutoRecipe])
def test_survival_risk_accounts_for_censoring(recipe):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 4))
    event_times, censoring_times = rng.exponential(7 * np.exp(-rows[:, 0])), rng.uniform(0, 7, 600)
    model = recipe(blocks={"informative": ["0", "1"], "noise": ["2", "3"]}, horizon=5)
    model.fit(
        rows,
        np.column_stack([event_times < censoring_times, np.minimum(event_times, censoring_times)]),
    )
    true_risk = 1 - np.exp(-5 / 7 * np.exp(rows[:, 0]))
    # Treating censored rows as event-free would underestimate the risk by 0.17.
    assert abs(model.predict_proba(rows)[:, 1] - true_risk).mean() < 0.07
    for weights in model.fit_result_.group_weights.values():
        assert weights["informative"] > weights["noise"]
