"""Confounding by scanner, leave-one-site-out validation and harmonization."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.errors import PrognodeError
from models.recipes.base import TrainingSample
from models.recipes.harmonization import harmonize_sample
from models.registry import load_bundle
from models.tables import read_table
from models.training import train_model
from models.validation.folds import create_site_folds
from models.validation.outcome import PatientOutcomes

FEATURE_NAMES = [f"DCE_feature_{index}" for index in range(60)]


def generate_table(signal=0.0, shift=1.5, prevalences=(0.75, 0.2), site_size=100, seed=0):
    """Return noise features with a location and scale per scanner, and `signal` in five."""
    rng = np.random.default_rng(seed)
    scanners = np.repeat(np.arange(len(prevalences)), site_size)
    events = np.concatenate([np.arange(site_size) < site_size * rate for rate in prevalences])
    values = rng.normal(size=(len(events), len(FEATURE_NAMES)))
    values[:, :5] += signal * events[:, None]
    offsets, log_scales = shift * rng.normal(size=(2, len(prevalences), len(FEATURE_NAMES)))
    values = values * np.exp(0.2 * log_scales[scanners]) + offsets[scanners]
    return pd.DataFrame(values, columns=FEATURE_NAMES).assign(
        patient_id=[f"P{seed}-{index}" for index in range(len(events))],
        scanner=np.array(list("ABC"))[scanners],
        pcr=events.astype(int),
    )


@pytest.fixture
def train_table(write_file):
    def train_and_get_bundle(table, **options):
        target = TargetSpec(column="pcr")
        request = TrainingRequest(write_file(table), "auto", target, rounds=1, jobs=1, **options)
        return train_model(request).bundle

    return train_and_get_bundle


@pytest.mark.parametrize("column", ["Site", "manufacturer"])
def test_scanner_effect_is_not_the_headline(train_table, column):
    card = train_table(generate_table().rename(columns={"scanner": column})).card
    metrics = card.validation
    assert metrics.auc == pytest.approx(0.5, abs=0.1) and metrics.by_site.pooled > 0.7
    assert metrics.by_site.is_confounded and metrics.sensitivity is None
    assert "within sites" in card.performance and column.lower() not in card.column_names


def test_training_and_validation_name_the_confounding(run_cli, write_file):
    path = write_file(generate_table(site_size=30))
    options = ("--target", "pcr", "--rounds", 1, "--jobs", 1, "--out", "m")
    run_cli("train", path, "--recipe", "auto", *options)
    assert "is confounded with the outcome" in Path("m/report.html").read_text()
    assert "is confounded with the outcome" in run_cli("models", "validate", "m", path)


def test_balanced_sites_retain_the_pooled_headline(train_table):
    metrics = train_table(generate_table(0.8, 0.3, (0.4, 0.4), 50)).card.validation
    assert not metrics.by_site.is_confounded and metrics.auc == metrics.by_site.pooled


def test_complete_confounding_shows_no_skill(train_table):
    metrics = train_table(generate_table(prevalences=(1, 0), site_size=20)).card.validation
    assert (metrics.auc, metrics.auc_interval) == (0.5, (0, 1))


@pytest.mark.parametrize("site_column", [None, "scanner"])
def test_harmonization_recovers_the_signal(train_table, site_column):
    expected = train_table(generate_table(0.8, shift=0), site_column=site_column).card.validation
    card = train_table(generate_table(0.8), harmonize=True, site_column=site_column).card
    assert card.validation.auc == pytest.approx(expected.auc, abs=0.03) and expected.auc > 0.8
    assert ("leave-one-site-out" in card.validation.method) == bool(site_column)


def test_harmonized_bundle_corrects_known_scanners_and_withholds_others(
    run_cli, write_file, train_table
):
    table = generate_table(1, 3, (0.5, 0.5, 0.5), 40).rename(columns={"scanner": "scanner_model"})
    train_table(table[:83].assign(field_strength_t=3.0), harmonize=True).save(Path("m"))
    card = load_bundle(Path("m").resolve()).card
    assert card.scanners == ("a 3", "b 3") and "has under 5 patients: 3." in " ".join(card.notes)
    run_cli("predict", "m", write_file(table.assign(field_strength_t=3)), "--out", "o.csv")
    scores = read_table("o.csv")
    assert scores["withheld"][80:].str.contains("has not seen the scanner c 3").all()
    means = scores[:80].groupby(["scanner_model", "pcr"])["probability"].mean().unstack()
    assert (means[0] < 0.3).all() and (means[1] > 0.7).all()
    inputs = table.iloc[0].to_dict() | {"field_strength_t": 3.0}
    probability = load_bundle(Path("m").resolve()).score_patient(inputs).probability
    assert probability == pytest.approx(scores["probability"][0], abs=1e-6)
    with pytest.raises(PrognodeError, match="two or more scanners"):
        train_table(table[:40], harmonize=True)


def build_sample(table):
    return TrainingSample(
        table[FEATURE_NAMES].to_numpy(copy=True),
        tuple(FEATURE_NAMES),
        PatientOutcomes(table["pcr"].to_numpy(float)),
        table["patient_id"].to_numpy(object),
        scanners=table["scanner"].to_numpy(object),
        harmonized_names=frozenset(FEATURE_NAMES),
    )


def test_combat_matches_neurocombat():
    from neuroCombat import neuroCombat

    table = generate_table(1, 1, (0.7, 0.2, 0.5), 20)[:52]
    expected = neuroCombat(table[FEATURE_NAMES].to_numpy().T, table[["scanner"]], "scanner")
    actual = harmonize_sample(build_sample(table))[0].values
    np.testing.assert_allclose(actual, expected["data"].T, atol=1e-4)


def test_combat_ignores_held_out_rows_and_tolerates_gaps():
    sample, train_indices = build_sample(generate_table(site_size=20)), np.arange(0, 40, 2)
    sample.values[:, 0], sample.values[::3, 1], sample.values[:20, 2] = 7, np.nan, np.nan
    harmonized, expected = harmonize_sample(sample, train_indices)
    assert (np.isnan(harmonized.values) == np.isnan(sample.values)).all()
    sample.values[1::2] += 100
    actual = harmonize_sample(sample, train_indices)[1]
    np.testing.assert_array_equal([actual.scale, actual.offset], [expected.scale, expected.offset])


def test_site_folds_never_train_on_a_held_out_patient():
    labels, sites = np.arange(42) % 2, np.repeat(["a", "b", "c"], 14)
    patients = np.append(np.arange(41), 1)
    for train_indices, test_indices in create_site_folds(labels, patients, sites):
        assert len(set(sites[test_indices])) == 1
        assert not set(patients[train_indices]) & set(patients[test_indices])
    with pytest.raises(PrognodeError, match="without a, 0 patients have the event"):
        create_site_folds(1.0 * (sites == "a"), patients, sites)
