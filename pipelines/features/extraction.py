"""Feature extraction for live studies, cohorts and `prognode extract`."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from pipelines.features import averaged, mazda, standard
from pipelines.features.base import UNDEFINED_REASON, FeatureError, FeatureTask, ValuesOrReasons
from pipelines.features.parameters import validate_parameters
from pipelines.features.sets import (
    ROLE_PREFIXES,
    ExtractionMethod,
    FeatureSet,
    resolve_feature_set,
)
from pipelines.features.threads import run_planned_tasks
from pipelines.findings import FeatureValues
from pipelines.imaging.volume import RegionOfInterest
from pipelines.options import AnalysisSettings, FeatureRequest

__all__ = ["extract_features", "extract_role_features", "list_feature_names"]

# Each module defines `list_features(feature_set)` and `plan_tasks(feature_set, region, requested)`.
# A requested feature that no task returns is undefined.
METHOD_MODULES: dict[ExtractionMethod, Any] = {
    "pyradiomics": standard,
    "averaged-matrices": averaged,
    "mazda-style": mazda,
}


def extract_features(
    requests: Iterable[FeatureRequest],
    regions: Mapping[str, RegionOfInterest],
    settings: AnalysisSettings = AnalysisSettings(),
) -> dict[str, FeatureValues]:
    """Return each set's values, with a reason for each requested feature that has none."""
    results = {}
    for request in _merge_requests(requests):
        try:
            feature_set = resolve_feature_set(request, settings)
            feature_results = _extract_set(feature_set, request.names, regions)
            fingerprint = feature_set.fingerprint
        except FeatureError as error:
            # An invalid set in one model must not fail the study's measurements.
            feature_results = dict.fromkeys(
                request.names or (), f"The feature set is faulty: {error}"
            )
            fingerprint = ""
        results[request.feature_set] = FeatureValues(
            fingerprint=fingerprint,
            values={
                name: value for name, value in feature_results.items() if isinstance(value, float)
            },
            missing={
                name: reason for name, reason in feature_results.items() if isinstance(reason, str)
            },
        )
    return results


def list_feature_names(feature_set: FeatureSet) -> list[str]:
    """List the feature columns in table order, excluding `feature_set.measurements`."""
    return [name for role in feature_set.roles for name in _map_column_names(feature_set, role)]


def extract_role_features(
    feature_set: FeatureSet,
    role: str | None,
    region: RegionOfInterest,
    requested: Collection[str] | None = None,
) -> ValuesOrReasons:
    """Extract the features of one `role`; names have no prefix if `role` is None.

    Raises `FeatureError` if `region` is unsuitable.
    """
    names = _select_column_names(feature_set, role, requested)
    (outputs,) = run_planned_tasks([lambda: _plan_tasks(feature_set, region, names)])
    return _merge_outputs(names, outputs)


def _plan_tasks(
    feature_set: FeatureSet, region: RegionOfInterest, names: Mapping[str, str]
) -> list[FeatureTask]:
    if not region.mask.array.any():
        raise FeatureError("The lesion is too small: it covers no voxel of this image.")
    return METHOD_MODULES[feature_set.method].plan_tasks(feature_set, region, names.values())


def _merge_outputs(names: Mapping[str, str], outputs: list[ValuesOrReasons]) -> ValuesOrReasons:
    """Merge the `outputs` of one role's tasks; `names` maps column names to feature names."""
    results: ValuesOrReasons = {}
    for output in outputs:
        results |= output
    return {column: results.get(feature, UNDEFINED_REASON) for column, feature in names.items()}


def _select_column_names(
    feature_set: FeatureSet, role: str | None, requested: Collection[str] | None
) -> dict[str, str]:
    names = _map_column_names(feature_set, role)
    if requested is None:
        return names
    requested = set(requested)
    return {name: feature_name for name, feature_name in names.items() if name in requested}


@functools.lru_cache(maxsize=64)
def _map_column_names(feature_set: FeatureSet, role: str | None) -> dict[str, str]:
    """Map column names to the extraction method's feature names."""
    names = METHOD_MODULES[feature_set.method].list_features(feature_set)
    if role is None:
        return {name: name for name in names}
    if feature_set.shape_role not in (None, role):
        names = [name for name in names if "_shape_" not in name]
    return {f"{ROLE_PREFIXES[role]}_{name}": name for name in names}


def _merge_requests(requests: Iterable[FeatureRequest]) -> list[FeatureRequest]:
    """Merge requests by feature set, so that shared features are computed once."""
    merged: dict[str, FeatureRequest] = {}
    for request in requests:
        existing = merged.setdefault(request.feature_set, request)
        names = None
        if existing.names is not None and request.names is not None:
            names = tuple(dict.fromkeys(existing.names + request.names))
        merged[request.feature_set] = existing.model_copy(update={"names": names})
    return list(merged.values())


def _extract_set(
    feature_set: FeatureSet,
    requested_names: Collection[str] | None,
    regions: Mapping[str, RegionOfInterest],
) -> ValuesOrReasons:
    if feature_set.definition is not None:
        feature_set = replace(feature_set, parameters=validate_parameters(feature_set.definition))

    names = {
        role: _select_column_names(feature_set, role, requested_names) for role in feature_set.roles
    }

    def plan_role(role: str) -> list[FeatureTask]:
        if not names[role]:
            return []
        try:
            if role not in regions:
                raise FeatureError(f"There is no {ROLE_PREFIXES[role]} image of this lesion.")
            return _plan_tasks(feature_set, regions[role], names[role])
        except FeatureError as error:
            reasons: ValuesOrReasons = dict.fromkeys(names[role].values(), str(error))
            return [lambda: reasons]

    outputs = run_planned_tasks([functools.partial(plan_role, role) for role in names])
    results: ValuesOrReasons = {}
    for role_names, role_outputs in zip(names.values(), outputs, strict=True):
        results |= _merge_outputs(role_names, role_outputs)
    unknown_names = [name for name in requested_names or () if name not in results]
    return results | dict.fromkeys(
        unknown_names, f"The set {feature_set.name} has no such feature."
    )
