"""Row selection, patient identifiers, and the provenance columns of a cohort table."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np

from models.bundle.card import FeatureSetRef, TargetSpec, Timing
from models.dataset.labels import OutcomeLabels, read_labels, require_column
from models.errors import ModelError
from models.tables import RawTable, is_identifier

_PATIENT_ID_PATTERN = re.compile(
    r"patient|subj|participant|pseudonym|^(pid|mrn|(pat|pt)_?(id|n\w+)|case(_?id)?)$"
)
_TRUE_TOKENS = ("1", "1.0", "true", "yes", "y")


class SelectionStep(NamedTuple):
    # Why rows were excluded; "" for the complete table.
    reason: str
    # What remains after the step.
    row_count: int
    patient_count: int

    @classmethod
    def from_table(cls, reason: str, table: RawTable, id_key: str | None) -> SelectionStep:
        ids = (
            table.line_numbers
            if id_key is None
            else map(_normalize_patient_id, table.get_raw_column(id_key))
        )
        return cls(reason, len(table.line_numbers), len(set(ids)))


class RowSelection(NamedTuple):
    table: RawTable
    labels: OutcomeLabels
    patients: np.ndarray
    id_key: str | None
    # The rows of each later reader or perturbed mask.
    repeat_tables: tuple[RawTable, ...]
    timing: Timing | None
    steps: tuple[SelectionStep, ...]

    @property
    def exclusion_counts(self) -> dict[str, int]:
        """The number of excluded rows, by reason."""
        return {
            step.reason: previous.row_count - step.row_count
            for previous, step in pairwise(self.steps)
        }

    def filter_rows(self, row_mask: np.ndarray, reason: str) -> RowSelection:
        if row_mask.all():
            return self
        table = self.table.select_rows(row_mask)
        return self._replace(
            table=table,
            labels=self.labels._replace(outcome=self.labels.outcome.select_rows(row_mask)),
            patients=self.patients[row_mask],
            steps=(*self.steps, SelectionStep.from_table(reason, table, self.id_key)),
        )

    def iter_repeats(self) -> Iterator[tuple[RawTable, np.ndarray]]:
        """Yield each later reader's rows, and for each the index of the same lesion in `table`."""
        lesions = _get_lesion_keys(self.table, self.id_key)
        row_by_lesion = {lesion: row for row, lesion in enumerate(lesions)}
        for table in self.repeat_tables:
            keys = _get_lesion_keys(table, self.id_key)
            indices = np.array([row_by_lesion.get(key, -1) for key in keys], dtype=int)
            if (is_matched := indices >= 0).any():
                yield table.select_rows(is_matched), indices[is_matched]


def is_cohort_export(table: RawTable) -> bool:
    """Return whether `table` is an output of `prognode cohort`."""
    return {"pipeline", "timing", "status"} <= set(table.keys)


def select_usable_rows(
    raw_table: RawTable,
    target: TargetSpec,
    id_column: str | None,
    timing: Timing | None,
    per_lesion: bool,
) -> RowSelection:
    """Select the first reader's successfully analyzed rows of one `timing` with an outcome."""
    id_key = require_column(raw_table, id_column) if id_column else find_patient_id_key(raw_table)
    steps = [SelectionStep.from_table("", raw_table, id_key)]

    def filter_rows(table: RawTable, row_mask: np.ndarray, reason: str) -> RawTable:
        if not row_mask.any():
            raise ModelError(
                f"{raw_table.path} has no row to use" + (f": {reason}." if len(row_mask) else ".")
            )
        if not row_mask.all():
            table = table.select_rows(row_mask)
            steps.append(SelectionStep.from_table(reason, table, id_key))
        return table

    if is_cohort_export(raw_table):
        raw_table = filter_rows(
            raw_table,
            _get_lowercase_strings(raw_table, "status") == "ok",
            "their study gave no result",
        )
    timings = Counter(
        t for t in _get_lowercase_strings(raw_table, "timing") if t in get_args(Timing)
    )
    if timings:
        timing = timing or (
            "pre-treatment" if timings["pre-treatment"] else timings.most_common(1)[0][0]
        )
        raw_table = filter_rows(
            raw_table,
            _get_lowercase_strings(raw_table, "timing") == timing,
            f"their timing is not {timing}",
        )
    if "is_index" in raw_table.keys and not per_lesion:
        raw_table = filter_rows(
            raw_table, get_boolean_column(raw_table, "is_index"), "they are not the index lesion"
        )
    readers, lesions = (
        _get_lowercase_strings(raw_table, "reader"),
        _get_lesion_keys(raw_table, id_key),
    )
    if not is_cohort_export(raw_table) and (id_key is None or len(set(lesions)) == len(lesions)):
        # If no lesion was read twice, every reader is a first reader.
        readers[:] = ""
    reader_order = sorted(set(readers) - {""}, key=lambda reader: (len(reader), reader))
    repeat_tables = tuple(raw_table.select_rows(readers == name) for name in reader_order[1:])
    raw_table = filter_rows(
        raw_table, ~np.isin(readers, reader_order[1:]), "they are another reader's"
    )
    labels = read_labels(raw_table, target)
    events, years, _ = labels.outcome
    has_outcome = ~np.isnan(events if years is None else events + years)
    raw_table = filter_rows(raw_table, has_outcome, "their outcome is missing")
    labels = labels._replace(outcome=labels.outcome.select_rows(has_outcome))

    patients = get_patient_ids(raw_table, id_key)
    return RowSelection(raw_table, labels, patients, id_key, repeat_tables, timing, tuple(steps))


def find_patient_id_key(table: RawTable) -> str | None:
    """Return the key of the patient identifier column, or None."""
    if "patient_id" in table.keys:
        return "patient_id"
    identifiers = [key for key in table.keys if is_identifier(key) and "fingerprint" not in key]
    candidates = [key for key in identifiers if _PATIENT_ID_PATTERN.search(key)] or identifiers
    if len(candidates) > 1:
        names = " or ".join(map(table.get_header, candidates[:5]))
        raise ModelError(f"The patient's identifier could be {names}. Name it with --id.")
    return candidates[0] if candidates else None


def get_patient_ids(table: RawTable, key: str | None) -> np.ndarray:
    if key is None:
        return table.line_numbers.astype(str).astype(object)
    raw_ids = table.get_raw_column(key)
    if not all(raw_ids):
        raise table.build_cell_error(
            key, int(np.argmax(raw_ids == "")), "the patient's identifier is missing"
        )
    return np.array(list(map(_normalize_patient_id, raw_ids)), dtype=object)


def _normalize_patient_id(patient_id: str) -> str:
    # Merging two patients only coarsens the folds; splitting one patient would cause leakage.
    return patient_id.casefold().lstrip("0")


def get_treatment_days(table: RawTable) -> np.ndarray:
    """Return each row's days since the start of treatment, NaN if missing."""
    if "days_since_start" not in table.keys:
        return np.full(len(table.line_numbers), np.nan)
    return table.get_floats("days_since_start")


def get_boolean_column(table: RawTable, key: str) -> np.ndarray:
    return np.isin(_get_lowercase_strings(table, key), _TRUE_TOKENS)


def get_pipeline_names(table: RawTable) -> tuple[str, ...]:
    return tuple(sorted(set(_get_lowercase_strings(table, "pipeline")) - {""}))


def read_feature_set_ref(table: RawTable) -> FeatureSetRef | None:
    """Return the feature set of `table`, with its definition if a sidecar file exists."""
    if not {"feature_set", "feature_fingerprint"} <= set(table.keys):
        return None
    pairs = zip(
        table.get_strings("feature_set"), table.get_strings("feature_fingerprint"), strict=True
    )
    feature_sets = {pair for pair in pairs if all(pair)}
    if len(feature_sets) > 1:
        raise ModelError(
            f"{table.path} mixes features from {len(feature_sets)} feature sets or fingerprints. "
            "Make the whole table again with one."
        )
    sidecar_path = table.path.with_name(f"{table.path.name}.feature-set.json")
    try:
        definition = json.loads(sidecar_path.read_bytes()) if sidecar_path.exists() else None
        references = [
            FeatureSetRef(name=n, fingerprint=f, definition=definition) for n, f in feature_sets
        ]
    except OSError, ValueError:
        raise ModelError(f"{sidecar_path} is not the definition of a feature set.") from None
    return references[0] if references else None


def validate_feature_set(expected: FeatureSetRef | None, table: RawTable) -> None:
    actual = read_feature_set_ref(table) if expected else None
    if expected and actual and actual.fingerprint != expected.fingerprint:
        raise ModelError(
            f"The features in {table.path} were computed another way than the model's: "
            f"fingerprint {actual.fingerprint}, not {expected.fingerprint}."
        )


def _get_lowercase_strings(table: RawTable, key: str) -> np.ndarray:
    strings = table.get_strings(key) if key in table.keys else [""] * len(table.line_numbers)
    return np.array([text.lower() for text in strings], dtype=object)


def _get_lesion_keys(table: RawTable, id_key: str | None) -> list[tuple[str, ...]]:
    keys = (id_key or "", "study_id", "visit", "lesion", "side")
    return list(zip(*(_get_lowercase_strings(table, key) for key in keys), strict=True))
