"""Selection of the input columns of a training table, with a reason for each exclusion."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from models.bundle.card import ModelInput, Timing, get_base_quantity_name
from models.bundle.scoring import is_missing, normalize_category
from models.clinical.variables import DATE_VARIABLES, VARIABLES
from models.dataset.inputs import CATEGORICAL_VARIABLES, InputReader, ParsedColumn
from models.dataset.labels import require_column
from models.dataset.leakage import follows_outcome
from models.dataset.request import TrainingRequest
from models.dataset.rows import RowSelection, is_cohort_export
from models.dataset.strata import SITE_KEYS
from models.errors import ModelError
from models.tables import RawTable, is_identifier, normalize_column_name
from models.validation.outcome import PatientOutcomes

METADATA_COLUMNS = frozenset(
    {"patient_id", "study_id", "visit", "lesion", "is_index", "side", "source", "reader"}
    | {"pipeline", "timing", "synthetic", "feature_set", "feature_fingerprint", "status", "reason"}
    | {"lossy"}
    | {"days_since_start", "motion_mm", "model", "version", "probability", "prediction"}
    | {"segmenter", "segmenter_version", "manufacturer", "scanner_model", "field_strength_t"}
    | {"voxel_size_mm", "plane", "phase_seconds", "tracer"}
    | {"withheld", "imputed", "votes", "main_inputs", "split", "fold"}
    | {"probability_low", "probability_high"}
)
# A table with more unknown columns than this is treated as a radiomic feature table.
MAX_UNKNOWN_CLINICAL_COLUMNS = 50
MAX_CATEGORY_LEVELS = 12
# A known variable with a larger fraction of unparsable cells uses a site-specific scale.
MAX_UNPARSABLE_FRACTION = 0.2
MIN_SERIES_LENGTH = 3
# A string with at least this frequency in a column with few levels is a category code.
MIN_CODE_FREQUENCY = 5
POST_BASELINE_REASON = "they are known only once treatment has begun"

_FEATURE_PATTERN = re.compile(
    r"^(baseline_)?(T2|DCE|ADC|PET)_|_(shape|shape2D|firstorder|glcm|glrlm|glszm|gldm|ngtdm)_"
)
_IDENTIFYING_PATTERN = re.compile(
    r"(^|_)(name|surname|initials|dob|birth\w*|date|dt|ssn|nhs|phone|e?mail|address|zip|postcode"
    r"|unnamed|diagnostics)(_|$)|^(no|nr|num|number|index|row|key|code)$"
)
_OUTCOME_PATTERN = re.compile(
    r"pcr|recur|relaps|surv|death|dead|died|deceas|alive|vital|outcome|respon|progress|follow"
    r"|censor|residual|regress|down_?stag|shrink|smith|miller|dworak|mandard|metasta"
    r"|(^|_)(d?[dpre]fs\w*|dmfs|dss|os|rcb\w*|trg\w*|ccr|yp\w*|events?|target|label|class|endpoint"
    r"|mets|fu|sstat|futime|months|days|\w*time(?!_to_peak))(_|$)"
    r"|^(years|yrs|weeks)($|_to_)"
)
_SURGICAL_PATTERN = re.compile(
    r"patholog|(?<!pre)(?<!pre_)surg|resect|mastect|post_?(op|crt|nac)|(?<!neo)adjuvant"
    r"|prognostic_index|(^|_)(p[tn]|ptnm|nodes?|nodal|ln|lvi|npi)(_|$)"
)
_POST_BASELINE_PATTERN = re.compile(
    r"(^|_)(change|pch|delta|final|interim|inter_?reg\w*|pre_?surg\w*|cycles|visit_?[2-9]"
    r"|(post|after|mid|during|on)_?(treatment|therapy|chemo\w*|rt|tx))(_|$)"
)
# The node's names have no visit index, but trials number visits from baseline: LD_T0, LD_T1.
_VISIT_PATTERN = re.compile(r"(.+)_([tv])(\d\d?)")
# Stage includes nodal status, which also determines adjuvant treatment.
_NODE_DEPENDENT_PATTERN = re.compile(
    r"stage|tnm|ajcc|chemo|therapy|radiat|endocrine|(^|_)hormone?$"
)
_CLINICAL_STAGE_PATTERN = re.compile(r"^(c|mri)_|^c(stage|tnm)|clinical|(^|_)c?t_?stage")


class InputSelection(NamedTuple):
    inputs: tuple[ModelInput, ...]
    # The excluded column names, by reason.
    excluded_columns: dict[str, list[str]]
    notes: tuple[str, ...]


def is_surgical(key: str) -> bool:
    return bool(_SURGICAL_PATTERN.search(key)) and not key.startswith(("c_", "clinical_", "mri_"))


def is_outcome(key: str) -> bool:
    return bool(_OUTCOME_PATTERN.search(key))


def select_inputs(rows: RowSelection, timing: Timing, request: TrainingRequest) -> InputSelection:
    """Select the inputs among the columns of `rows`."""
    table, labels, measurements = rows.table, rows.labels, request.measurements
    is_cohort_table = is_cohort_export(table)
    reader = InputReader(table)
    variables = {keys[0]: name for name, keys in reader.clinical_keys.items() if len(keys) == 1}
    known_keys = {
        key
        for key, header in zip(table.keys, table.header, strict=True)
        if key in variables
        or key == "subtype"
        or get_base_quantity_name(key) in measurements
        or _FEATURE_PATTERN.search(header)
    }
    is_feature_table = (
        len(set(table.keys) - known_keys - METADATA_COLUMNS) > MAX_UNKNOWN_CLINICAL_COLUMNS
    )
    reserved_keys, outcome = {*labels.keys, rows.id_key}, labels.outcome
    # Once LD_T0 is mapped to extent_mm, only its original name shows that LD_T1 is a later visit.
    original_keys = {normalize_column_name(origin.header) for origin in table.origins.values()}
    leakage_reasons = _find_post_baseline_columns(
        {*table.keys, *original_keys} - known_keys, timing
    )
    if any(map(_is_nodal, labels.keys)) and timing != "post-surgery":
        leakage_reasons |= {
            key: "they follow from the node status"
            for key in table.keys
            if _NODE_DEPENDENT_PATTERN.search(key) and not _CLINICAL_STAGE_PATTERN.search(key)
        }
    excluded_keys = _match_columns(table, request.excluded_columns)
    included_keys = _match_columns(table, request.included_columns)
    for name in request.included_columns:
        if "*" not in name and table.find_key(name) in reserved_keys | METADATA_COLUMNS:
            raise ModelError(f"--include {name}: the outcome and row metadata are never inputs.")
    included_keys -= excluded_keys | METADATA_COLUMNS
    site_keys = {*SITE_KEYS, table.find_key(request.site_column or "site")}
    leakage_reasons |= {key: "they name the site or scanner" for key in site_keys if key}
    series_keys = _find_numbered_series(table.keys)
    inputs: dict[str, ModelInput] = {}
    excluded_columns: dict[str, list[str]] = {}
    notes, unknown_headers = [], []
    for key, header in zip(table.keys, table.header, strict=True):
        if key in reserved_keys or (is_cohort_table and key in METADATA_COLUMNS):
            continue
        is_known, is_included = key in known_keys, key in included_keys
        reason = _get_name_exclusion_reason(
            key, variables.get(key), is_known, timing, is_cohort_table
        ) or leakage_reasons.get(key)
        if key in excluded_keys:
            reason = "--exclude names them"
        elif reason and is_included:
            notes.append(
                f"--include makes {header} an input, although such columns are left out as "
                f"{reason}."
            )
            reason = None
        if reason is None:
            if key in variables and variables[key] not in DATE_VARIABLES:
                model_input, column = _build_clinical_input(reader, key, variables[key])
            else:
                model_input, column = _build_generic_input(
                    reader, key, measurements, is_feature_table and not is_known
                )
            reason = _get_content_exclusion_reason(model_input, column, is_included)
            if reason is None and not is_known and not is_included:
                is_feature = is_feature_table or key in series_keys
                reason = _get_leakage_reason(
                    model_input, column, outcome, is_feature, is_feature_table
                )
                if reason is None and not is_feature:
                    unknown_headers.append(header)
        if reason:
            excluded_columns.setdefault(reason, []).append(header)
            continue
        has_missing_values = bool(is_missing(model_input, column.values).any())
        inputs[model_input.name] = model_input.model_copy(update={"may_impute": has_missing_values})
        if key in variables and model_input.column:
            notes.append(
                f"{header} is not on the node's scale ({VARIABLES[variables[key]].hint}). "
                "It is used as given."
            )
    if unknown_headers:
        notes.append(
            f"Prognode does not know when these were recorded: {', '.join(unknown_headers)}. "
            "--exclude any that was not known at the time of the prediction."
        )
    return InputSelection(tuple(inputs.values()), excluded_columns, tuple(notes))


def _match_columns(table: RawTable, patterns: Collection[str]) -> set[str]:
    """Return the keys that `patterns` name. A pattern that matches no column is an error."""
    keys = set()
    for pattern in patterns:
        matches = [
            key
            for key, header in zip(table.keys, table.header, strict=True)
            if "*" in pattern and fnmatchcase(header.lower(), pattern.lower())
        ]
        keys.update(matches or [require_column(table, pattern)])
    return keys


def _find_numbered_series(keys: Collection[str]) -> set[str]:
    """Return the keys of series such as f1, f2, f3, which are features and not single variables."""
    stems = {key: re.sub(r"\d+", "#", key) for key in keys}
    counts = Counter(stems.values())
    return {key for key, stem in stems.items() if counts[stem] >= MIN_SERIES_LENGTH}


def _is_nodal(key: str) -> bool:
    return bool(re.search(r"(^|_)(nodes?|nodal|ln|pn)(_|$)", key))


def _find_post_baseline_columns(keys: Collection[str], timing: Timing) -> dict[str, str]:
    """Map the `keys` measured after baseline to a reason, if `timing` is pre-treatment."""
    if timing != "pre-treatment":
        return {}
    post_baseline_keys = {key for key in keys if _POST_BASELINE_PATTERN.search(key)}
    # If size_baseline exists, size_week3 is a later measurement of the same quantity.
    prefixes = tuple(key.removesuffix("baseline") for key in keys if key.endswith("_baseline"))
    post_baseline_keys.update(
        key for key in keys if key.startswith(prefixes) and "baseline" not in key
    )
    visit_matches = [match for key in keys if (match := _VISIT_PATTERN.fullmatch(key))]
    # Without a T0 column, T1 and T2 are more likely MR sequences, and V20 a dose volume.
    if any(match[3] == "0" for match in visit_matches):
        first_key_by_variable: dict[tuple[str, ...], str] = {}
        for match in sorted(visit_matches, key=lambda match: int(match[3])):
            if first_key_by_variable.setdefault(match.group(1, 2), match[0]) != match[0]:
                post_baseline_keys.add(match[0])
    return dict.fromkeys(post_baseline_keys, POST_BASELINE_REASON)


def _get_name_exclusion_reason(
    key: str, variable: str | None, is_known: bool, timing: Timing, is_cohort_table: bool
) -> str | None:
    """Return the reason to exclude column `key` based on its name, or None."""
    surgical = (
        VARIABLES[variable].scope == "surgical" if variable else not is_known and is_surgical(key)
    )
    if key in METADATA_COLUMNS:
        return "they describe the row, not the patient"
    if variable in DATE_VARIABLES or (
        not is_known and (is_identifier(key) or _IDENTIFYING_PATTERN.search(key))
    ):
        return "they are identifiers or dates"
    if not variable and is_outcome(key):
        return "they are outcomes or follow-up"
    if surgical and timing != "post-surgery":
        return "they are known only after surgery"
    if timing == "pre-treatment" and key.endswith(("_change", "_change_pct")):
        return POST_BASELINE_REASON
    if is_cohort_table and not is_known:
        return "a node cannot supply them"
    if variable == "her2_ish":
        return "they are part of her2"
    return None


def _build_clinical_input(
    reader: InputReader, key: str, name: str
) -> tuple[ModelInput, ParsedColumn]:
    if name == "her2_ihc" and "her2" not in reader.clinical_keys:
        name = "her2"
    variable, column = VARIABLES[name], reader.read_variable(name)
    assert column is not None
    nonempty_count = np.count_nonzero(reader.table.get_strings(key))
    if len(column.errors) > MAX_UNPARSABLE_FRACTION * nonempty_count:
        return _read_unconverted_column(
            reader, key, ModelInput(name=f"{name}_as_given", column=key)
        )
    if name in CATEGORICAL_VARIABLES:
        return ModelInput(name=name, kind="category", levels=_get_levels(column)), column
    if variable.limits == (0, 1):
        return ModelInput(name=name, kind="binary"), column
    return ModelInput(name=name, unit=variable.unit, plausible=variable.limits), column


def _build_generic_input(
    reader: InputReader, key: str, measurements: Mapping[str, str], in_feature_table: bool
) -> tuple[ModelInput, ParsedColumn]:
    header = reader.table.get_header(key)
    if get_base_quantity_name(key) in measurements:
        model_input = create_measurement_input(key, measurements[get_base_quantity_name(key)])
    else:
        is_feature = in_feature_table or _FEATURE_PATTERN.search(header)
        model_input = ModelInput(
            name=header if is_feature else key, source="feature" if is_feature else "clinical"
        )
    return _read_unconverted_column(reader, key, model_input)


def _read_unconverted_column(
    reader: InputReader, key: str, model_input: ModelInput
) -> tuple[ModelInput, ParsedColumn]:
    column = reader.read_numbers(key, model_input.unit)
    if column.errors and model_input.source != "measurement" and _is_category(reader, key, column):
        column = ParsedColumn(
            np.array(list(map(normalize_category, reader.table.get_strings(key))), dtype=object), {}
        )
        model_input = ModelInput(
            name=model_input.name,
            column=model_input.column,
            kind="category",
            levels=_get_levels(column),
        )
    return model_input, column


def _is_category(reader: InputReader, key: str, column: ParsedColumn) -> bool:
    """Return whether non-numeric cells are category codes (3, 4a, 4b) rather than typos."""
    strings = reader.table.get_strings(key)
    if "stage" in key or len(column.errors) > MAX_UNPARSABLE_FRACTION * np.count_nonzero(strings):
        return True
    min_frequency = min(Counter(strings[list(column.errors)]).values())
    return len(set(strings) - {""}) <= MAX_CATEGORY_LEVELS and min_frequency >= MIN_CODE_FREQUENCY


def create_measurement_input(name: str, unit: str) -> ModelInput:
    """Return the input for a node measurement. Lengths and their changes have fixed limits."""
    plausible = None
    if name.endswith("_change_pct"):
        unit = "%"
        plausible = (-100.0, 2000.0) if get_base_quantity_name(name).endswith("_mm") else None
    elif unit == "mm":
        plausible = (0.0, 400.0)
    return ModelInput(name=name, source="measurement", unit=unit, plausible=plausible)


def _get_levels(column: ParsedColumn) -> tuple[str, ...]:
    return tuple(sorted(set(column.values) - {""}))


def _get_content_exclusion_reason(
    model_input: ModelInput, column: ParsedColumn, is_included: bool
) -> str | None:
    values = column.values[~is_missing(model_input, column.values)]
    if not len(values) or (2 * len(values) < len(column.values) and not is_included):
        return "they are empty in most rows"
    if (values == values[0]).all():
        return "they have one value"
    max_levels = len(values) / 2 if is_included else min(MAX_CATEGORY_LEVELS, len(values) / 3)
    return (
        "they are free text, dates or identifiers" if len(model_input.levels) > max_levels else None
    )


def _get_leakage_reason(
    model_input: ModelInput,
    column: ParsedColumn,
    outcome: PatientOutcomes,
    is_feature: bool,
    is_feature_table: bool,
) -> str | None:
    """Return the reason to exclude an unknown `column` based on its values, or None.

    It reads all rows, but removes only the columns most associated with `outcome`, which cannot
    inflate the validation metrics.
    """
    is_present = ~is_missing(model_input, column.values)
    if model_input.kind != "category" and _is_row_identifier(
        column.values[is_present], is_feature_table
    ):
        return "they are identifiers or dates"
    if follows_outcome(column.values, is_present, outcome, is_feature):
        return "they agree so closely with the outcome that they may follow from it"
    return None


def _is_row_identifier(values: np.ndarray, is_feature_table: bool) -> bool:
    """Return whether `values` are unique integers, nearly consecutive or of record-ID length."""
    if (values % 1).any() or len(set(values)) < len(values):
        return False
    return np.ptp(values) < 1.2 * len(values) or (not is_feature_table and values.min() >= 100_000)
