"""Parsing of the outcome: event labels from a target column or endpoint, and follow-up."""

import re
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from models.bundle.card import TargetSpec
from models.dataset.endpoints import (
    ENDPOINT_ALIASES,
    ENDPOINTS,
    TRG_SCALE_ALIASES,
    PathologyError,
    normalize_pathology_key,
)
from models.errors import ModelError
from models.tables import RawTable, normalize_column_name
from models.validation.outcome import PatientOutcomes

YEARS_PER_UNIT = {"days": 1 / 365.25, "months": 1 / 12, "years": 1.0}
MAX_FOLLOW_UP_YEARS = 50
MAX_LIKELY_FOLLOW_UP_YEARS = 35
_EVENT_PATTERN = r"1([.,]0+)?(:.*)?|y|yes|true|pos|positive|\+|n\+|event|present|dead|died|deceased"
_NO_EVENT_PATTERN = (
    r"0([.,]0+)?(:.*)?|n|no|false|neg|negative|-|n0|none|censored|absent|alive|living"
)

_INVERTED_CODING_PATTERN = r"(is_)?(censor(ed|ing)?|alive|event_free|disease_free)"


class OutcomeLabels(NamedTuple):
    # NaN where the outcome is missing.
    outcome: PatientOutcomes
    # The keys of the source columns.
    keys: tuple[str, ...]
    endpoint: str
    definition: str
    organ: str | None


def require_column(table: RawTable, name: str) -> str:
    """Return the key of column `name`, or raise `ModelError` with close matches."""
    if key := table.find_key(name):
        return key
    suggestions = get_close_matches(normalize_column_name(name), table.keys, n=3, cutoff=0.5)
    hint = (
        f" Did you mean {' or '.join(map(table.get_header, suggestions))}?" if suggestions else ""
    )
    raise ModelError(f"{table.path} has no column {name}.{hint}")


def read_labels(table: RawTable, target: TargetSpec) -> OutcomeLabels:
    requested_name = normalize_pathology_key(normalize_column_name(target.column))
    name = ENDPOINT_ALIASES.get(requested_name, requested_name)
    endpoint, key = ENDPOINTS.get(name), table.find_key(target.column)
    is_graded = requested_name in (
        "smith_grade",
        "shrinkage_pattern",
        "positive_nodes",
        "pn",
        "trg",
    )
    if endpoint and not target.positive and (is_graded or key is None):
        events, keys, description = _derive_endpoint(table, name, target, key)
    else:
        key = require_column(table, target.column)
        (events, description), keys = (
            _parse_binary_column(table, key, target.positive, name),
            (key,),
        )
    if target.positive and is_graded:
        endpoint = None
    label = endpoint.label if endpoint else target.column
    definition = f"{endpoint.definition if endpoint else ''} Counted as: {description}.".strip()
    outcome = PatientOutcomes(events)
    if target.time is not None and target.horizon_years is not None:
        time_key = require_column(table, target.time)
        if not target.positive and re.fullmatch(_INVERTED_CODING_PATTERN, keys[0]):
            raise ModelError(
                f"In {table.get_header(keys[0])}, 1 may mean that there was no event. Name the "
                "value that is the event with --positive."
            )
        unit = _infer_time_unit(table, time_key, target)
        outcome = PatientOutcomes.from_survival(
            events, table.get_floats(time_key) * YEARS_PER_UNIT[unit], target.horizon_years
        )
        definition += f" Follow-up: {table.get_header(time_key)}, in {unit}."
        label, keys = f"{label} within {target.horizon_years:g} years", (*keys, time_key)
    return OutcomeLabels(outcome, keys, label, definition, endpoint.organ if endpoint else None)


def _parse_binary_column(
    table: RawTable, key: str, positive: tuple[str, ...], name: str
) -> tuple[np.ndarray, str]:
    """Return the event labels of column `key` and a description of the event."""
    strings = np.array([_normalize_label(text) for text in table.get_strings(key)], dtype=object)
    levels = sorted(set(strings) - {""})
    events = {_normalize_label(value) for value in positive}
    if events and not events & set(levels):
        raise ModelError(
            f"No row of {table.get_header(key)} in {table.path} is {' or '.join(positive)}."
        )
    if (
        not events
        and name == "shrinkage_type"
        and {w.removeprefix("type ") for w in levels} == {"1", "2"}
    ):
        events = {levels[0]}
    if not events:
        events = {level for level in levels if re.fullmatch(_EVENT_PATTERN, level)}
        non_events = {level for level in levels if re.fullmatch(_NO_EVENT_PATTERN, level)}
        for level in levels:
            negation_match = re.fullmatch(r"(?:non?|not)[ _-]?(.+)", level)
            if negation_match and negation_match[1] in levels:
                events, non_events = events | {negation_match[1]}, non_events | {level}
        ambiguous_levels = [level for level in levels if level not in events | non_events]
        # In a column that also has 0 or "no", a dash may denote a missing outcome.
        ambiguous_levels += ["-"] if "-" in non_events and len(non_events) > 1 else []
        if ambiguous_levels:
            raise table.build_cell_error(
                key,
                int(np.argmax(strings == ambiguous_levels[0])),
                "an outcome is 0 or 1, or yes or no. Correct it, or name the values that count "
                "as the event with --positive",
            )
    labels = np.where(strings == "", np.nan, [text in events for text in strings])
    return labels, f"{table.get_header(key)} is {' or '.join(sorted(events))}"


def _normalize_label(text: str) -> str:
    return re.sub(r"(?<=\d)[.,]0+$", "", text.lower())


def _derive_endpoint(
    table: RawTable, name: str, target: TargetSpec, target_key: str | None
) -> tuple[np.ndarray, tuple[str, ...], str]:
    """Derive endpoint `name` from the first derivation whose columns are all in `table`."""
    keys_by_name: dict[str, list[str]] = {}
    for key in table.keys:
        keys_by_name.setdefault(normalize_pathology_key(key), []).append(key)
    if target_key:
        keys_by_name = {normalize_pathology_key(target_key): [target_key]}
    derivations = ENDPOINTS[name].derivations
    for derivation in derivations:
        if all(column in keys_by_name for column in derivation.columns):
            break
    else:
        sources = "; or ".join(" and ".join(alternative.columns) for alternative in derivations)
        hint = f", nor the columns it follows from: {sources}" if sources else ""
        raise ModelError(f"{table.path} has no column {target.column}{hint}.")
    for first_key, *other_keys in (keys_by_name[column] for column in derivation.columns):
        if other_keys:
            names = " and ".join(map(table.get_header, (first_key, *other_keys)))
            raise ModelError(f"{names} could each give {name}. Name one as the target.")
    keys = {column: keys_by_name[column][0] for column in derivation.columns}
    scale = _resolve_trg_scale(keys["trg"], target) if "trg" in keys else ""
    labels = np.full(len(table.line_numbers), np.nan)
    for row, values in enumerate(zip(*map(table.get_strings, keys.values()), strict=True)):
        try:
            if all(values):
                labels[row] = derivation.rule(dict(zip(keys, values, strict=True), scale=scale))
        except PathologyError as error:
            raise table.build_cell_error(keys[error.key], row, str(error)) from None
    description = derivation.description + (f" on the {scale.title()} scale" if scale else "")
    # cT and cN are known before treatment, so they may still be inputs.
    return labels, tuple(keys[c] for c in keys if c not in ("ct", "cn")), description


def _resolve_trg_scale(key: str, target: TargetSpec) -> str:
    names = (*key.split("_"), (target.trg_scale or "").lower())
    scales = {TRG_SCALE_ALIASES[name] for name in names if name in TRG_SCALE_ALIASES}
    if len(scales) != 1:
        raise ModelError(
            "Regression grades run one way on Dworak's scale and the other way on Mandard's and "
            "the AJCC's. Name one scale, in the column's name or with --trg-scale dworak, mandard "
            "or ajcc."
        )
    return scales.pop()


def _infer_time_unit(table: RawTable, key: str, target: TargetSpec) -> str:
    """Return the follow-up unit: the declared one, or the only one consistent with the horizon."""
    times = table.get_floats(key)
    if (times < 0).any():
        raise table.build_cell_error(
            key, int(np.argmax(times < 0)), "a follow-up time cannot be negative"
        )
    max_time, horizon = np.nanmax(times, initial=0), target.horizon_years or 0
    declared_units = (
        [target.time_unit] if target.time_unit else [u for u in YEARS_PER_UNIT if u[:-1] in key]
    )
    candidate_units = [
        unit
        for unit in declared_units or YEARS_PER_UNIT
        if horizon <= max_time * YEARS_PER_UNIT[unit] <= MAX_FOLLOW_UP_YEARS
    ]
    # Integers up to 48 are more likely months that end before the horizon than years.
    is_integer = not np.nan_to_num(times % 1).any()
    if (
        not declared_units
        and candidate_units == ["years"]
        and max_time > MAX_LIKELY_FOLLOW_UP_YEARS
        and is_integer
    ):
        candidate_units = ["months", "years"]
    if len(candidate_units) == 1:
        return candidate_units[0]
    if candidate_units:
        raise ModelError(
            f"{table.get_header(key)} could be in {' or '.join(candidate_units)}. Give --time-unit."
        )
    raise ModelError(
        (
            f"The longest follow-up in {table.get_header(key)} is {max_time:g} "
            f"{''.join(declared_units[:1])}"
        ).rstrip()
        + f", which does not suit a horizon of {horizon:g} years. Check --horizon and --time-unit."
    )
