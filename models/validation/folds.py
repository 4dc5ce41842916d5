"""Cross-validation splits grouped by patient."""

import numpy as np

from models.errors import ModelError

# The fewest patients of each class that a recipe's nested inner folds can be fitted on.
MIN_FOLD_CLASS_SIZE = 5
Split = tuple[np.ndarray, np.ndarray]


def create_patient_folds(
    labels: np.ndarray, patients: np.ndarray, fold_count: int, seed: int
) -> list[Split]:
    """Return (train, test) row indices, grouped by patient and stratified by event.

    `fold_count` is reduced if a fold would otherwise contain only one class.
    """
    patient_indices, has_event = _index_patients(labels, patients)
    fold_count = max(2, min(fold_count, int(has_event.sum()), int((~has_event).sum())))
    shuffled = np.random.default_rng(seed).permutation(len(has_event))
    fold_by_patient = np.empty(len(has_event), dtype=int)
    fold_by_patient[shuffled[np.argsort(has_event[shuffled], kind="stable")]] = (
        np.arange(len(fold_by_patient)) % fold_count
    )
    test_masks = [
        fold_by_patient[patient_indices] == fold_index for fold_index in range(fold_count)
    ]
    return [(np.flatnonzero(~test_mask), np.flatnonzero(test_mask)) for test_mask in test_masks]


def create_leave_one_out_folds(labels: np.ndarray, patients: np.ndarray, seed: int) -> list[Split]:
    """Hold out each patient, and drop one patient of the other class from that training set.

    Otherwise each training set is biased against the class of its held-out patient, and an
    uninformative model has an AUC near 0 instead of 0.5.
    """
    patient_indices, has_event = _index_patients(labels, patients)
    rng = np.random.default_rng(seed)
    splits = []
    for patient, event in enumerate(has_event):
        dropped_patient = rng.choice(np.flatnonzero(has_event != event))
        train_indices = np.flatnonzero(
            (patient_indices != patient) & (patient_indices != dropped_patient)
        )
        splits.append((train_indices, np.flatnonzero(patient_indices == patient)))
    return splits


def create_site_folds(labels: np.ndarray, patients: np.ndarray, sites: np.ndarray) -> list[Split]:
    """Hold out each site. Its patients' rows at other sites are not trained on either."""
    splits = []
    for site in sorted(set(sites)):
        held_out_patients = set(patients[sites == site])
        train_indices = np.flatnonzero([patient not in held_out_patients for patient in patients])
        event_count = len(set(patients[train_indices][labels[train_indices] > 0]))
        non_event_count = len(set(patients[train_indices])) - event_count
        if min(event_count, non_event_count) < MIN_FOLD_CLASS_SIZE:
            raise ModelError(
                f"--site: without {site}, {event_count} patients have the event and "
                f"{non_event_count} do not. Each fold needs {MIN_FOLD_CLASS_SIZE} of each."
            )
        splits.append((train_indices, np.flatnonzero(sites == site)))
    return splits


def get_first_row_mask(patients: np.ndarray) -> np.ndarray:
    """Select one row per patient, for statistics that assume independent rows."""
    is_first_row = np.zeros(len(patients), dtype=bool)
    is_first_row[np.unique(patients, return_index=True)[1]] = True
    return is_first_row


def _index_patients(labels: np.ndarray, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    patient_indices = np.unique(patients, return_inverse=True)[1]
    return patient_indices, np.bincount(patient_indices, labels) > 0
