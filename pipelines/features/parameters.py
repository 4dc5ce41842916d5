"""Parsing and validation of a site's PyRadiomics parameter file, which is never executed."""

import copy
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from pykwalify.errors import PyKwalifyException
from radiomics.featureextractor import RadiomicsFeatureExtractor
from ruamel.yaml import YAML, YAMLError

from pipelines.features.base import FeatureError, parse_site_roles

MAX_FILE_BYTES = 100_000
MAX_ENTRY_COUNT = 2_000
MAX_NESTING_DEPTH = 5
SECTIONS = ("setting", "imageType", "featureClass", "roles")
# These do not affect feature values, and PyRadiomics would set the tolerance process-wide.
IGNORED_SETTINGS = ("additionalInfo", "geometryTolerance", "correctMask")
MAX_SETTING_VALUES = {
    "padDistance": 100,
    "binCount": 1024,
    "level": 4,
    "start_level": 4,
    "sigma": 20,
    "distances": 5,
    "lbp2DRadius": 20,
    "lbp2DSamples": 32,
}
# Converted to float, so that 10 and 10.0 give the same fingerprint.
FLOAT_SETTINGS = (
    "binWidth",
    "normalizeScale",
    "removeOutliers",
    "resampledPixelSpacing",
    "resegmentRange",
)
# A null value disables these settings; for any other setting it is an error.
NULLABLE_SETTINGS = (
    "binCount",
    "interpolator",
    "minimumROISize",
    "removeOutliers",
    "resampledPixelSpacing",
    "resegmentRange",
    "weightingNorm",
)
LIST_LENGTH_RANGES = {
    "resampledPixelSpacing": (3, 3),
    "resegmentRange": (1, 2),
    "sigma": (1, 20),
    "distances": (1, 5),
}


def read_parameters(path: Path) -> dict[str, Any]:
    """Read and validate a feature set definition from a YAML or JSON file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FeatureError(f"it is over {MAX_FILE_BYTES:,} bytes long.")
        document = YAML(typ="safe", pure=True).load(path.read_bytes())
        return validate_parameters(document)
    except (OSError, YAMLError, RecursionError, OverflowError, ValueError, FeatureError) as error:
        cause = re.sub(r'\s+(in "<byte string>",)?\s*', " ", str(error))
        raise FeatureError(f"{path.name} is not a usable parameter file: {cause}") from error


def validate_parameters(document: Any) -> dict[str, Any]:
    """Return the definition without null and ignored settings, or raise `FeatureError`."""
    _check_plain_data(document)
    if not isinstance(document, dict) or not document:
        raise FeatureError("it needs at least one of setting, imageType and featureClass.")
    if unknown_keys := document.keys() - {*SECTIONS, "voxelSetting"}:
        raise FeatureError(f"{min(unknown_keys)!r} is not one of {', '.join(SECTIONS)}.")
    definition = {key: copy.deepcopy(document[key]) for key in SECTIONS if document.get(key)}
    parse_site_roles(definition)
    for section in ("setting", "imageType", "featureClass"):
        if not isinstance(definition.get(section, {}), dict):
            raise FeatureError(f"{section} must hold lines of the form name: value.")
    general_settings = definition["setting"] = _normalize_settings(
        definition.get("setting", {}), {}
    )
    filters = definition.get("imageType", {})
    for image_type in filters:
        filters[image_type] = _normalize_settings(filters[image_type] or {}, general_settings)
    try:
        RadiomicsFeatureExtractor({key: definition[key] for key in definition if key != "roles"})
    except (PyKwalifyException, TypeError, ValueError) as error:
        cause = str(getattr(error, "msg", error)).removeprefix("Schema validation failed:")
        raise FeatureError(cause.strip(" \n-")) from error
    if "LBP3D" in filters:
        raise FeatureError("the LBP3D filter does not work with current SciPy.")
    if "LoG" in filters and "sigma" not in general_settings | filters["LoG"]:
        raise FeatureError("LoG needs a list of sigma values.")
    if "shape2D" in definition.get("featureClass", {}) and not general_settings.get("force2D"):
        raise FeatureError("shape2D needs force2D: true.")
    return definition


def _normalize_settings(settings: Any, inherited: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(settings, dict):
        raise FeatureError(f"settings must be of the form name: value, not {settings!r}.")
    normalized = {}
    for name, value in settings.items():
        if name in IGNORED_SETTINGS:
            continue
        if value is not None:
            _check_limits(name, value)
            normalized[name] = (
                np.array(value, dtype=float).tolist() if name in FLOAT_SETTINGS else value
            )
        elif name not in NULLABLE_SETTINGS:
            raise FeatureError(f"{name} has no value.")
        elif name in inherited or name == "interpolator":
            normalized[name] = None
    return normalized


def _check_plain_data(document: Any) -> None:
    """Check types, depth and entry count; YAML aliases can expand without bound."""
    pending, entry_count = [(document, 0)], 0
    while pending:
        value, depth = pending.pop()
        entry_count += 1
        if entry_count > MAX_ENTRY_COUNT or depth > MAX_NESTING_DEPTH:
            raise FeatureError("it is larger or more deeply nested than parameters can be.")
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise FeatureError("every name must be text.")
            value = list(value.values())
        if isinstance(value, list):
            pending += [(item, depth + 1) for item in value]
        elif not isinstance(value, str | int | float | None):
            raise FeatureError(f"{value!r} is neither text nor a number.")
        elif isinstance(value, float) and not math.isfinite(value):
            raise FeatureError(f"{value} is not a finite number.")


def _check_limits(name: str, value: Any) -> None:
    values = value if isinstance(value, list) else [value]
    min_length, max_length = LIST_LENGTH_RANGES.get(name, (1, 1))
    if not min_length <= len(values) <= max_length:
        expected_length = (
            max_length if min_length == max_length else f"{min_length} to {max_length}"
        )
        raise FeatureError(f"{name} takes {expected_length} values, not {len(values)}.")
    # PyRadiomics accepts strings for numeric settings and fails later.
    is_numeric = name in MAX_SETTING_VALUES or name in FLOAT_SETTINGS
    if is_numeric and not all(type(item) in (int, float) for item in values):
        raise FeatureError(f"{name} takes numbers without quotes, not {value!r}.")
    if name in MAX_SETTING_VALUES and max(values) > MAX_SETTING_VALUES[name]:
        raise FeatureError(f"{name} is at most {MAX_SETTING_VALUES[name]}, not {max(values)}.")
