"""The named feature sets and their fingerprints.

Re-scoring checks fingerprints, so this module neither imports PyRadiomics nor reads pixel data.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pipelines.features.base import FeatureError, parse_site_roles
from pipelines.options import AnalysisSettings, FeatureRequest

ExtractionMethod = Literal["pyradiomics", "averaged-matrices", "mazda-style"]

# Increment a version if and only if a change to that method changes its values.
METHOD_VERSIONS: dict[ExtractionMethod, int] = {
    "pyradiomics": 1,
    "averaged-matrices": 1,
    "mazda-style": 1,
}

ROLE_PREFIXES = {"dce": "DCE", "subtraction": "DCE", "t2": "T2", "adc": "ADC", "pet": "PET"}
FEATURE_CLASSES = ("shape", "firstorder", "glcm", "glrlm", "glszm", "gldm", "ngtdm")
# The first phases of a fast DCE precede lesion enhancement.
MIN_SUBTRACTION_DELAY_S = 30


@dataclass(frozen=True, eq=False)
class FeatureSet:
    name: str
    method: ExtractionMethod
    roles: tuple[str, ...]
    parameters: dict[str, Any]
    # The only role with shape features, for sets whose roles share one mask.
    shape_role: str | None = None
    # PyRadiomics features to exclude, as class_Name.
    excluded_features: tuple[str, ...] = ()
    # Lesion measurements included in the set, by their keys in `QUANTITIES`.
    measurements: tuple[str, ...] = ()
    early_seconds: float = 0

    # Sets are cache keys. The sigmas 1 and 1.0 are equal numbers but give different feature names.
    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def definition(self) -> dict[str, Any] | None:
        """The parameters that a bundle must store to recompute a site-defined set."""
        return None if self.name in BUILT_IN_SETS else self.parameters

    def save_definition(self, table_path: Path) -> None:
        """Write a site-defined set's definition as the sidecar that `prognode train` reads."""
        if self.definition:
            sidecar_path = table_path.with_name(f"{table_path.name}.feature-set.json")
            sidecar_path.write_text(json.dumps(self.definition, indent=2), encoding="utf-8")

    @property
    def fingerprint(self) -> str:
        """A digest that is equal exactly for sets defined to give the same values."""
        images = {
            "dce": f"phase nearest {self.early_seconds:g} s after contrast, as stored",
            "subtraction": (
                f"first phase from {MIN_SUBTRACTION_DELAY_S} s after contrast, minus pre-contrast"
            ),
            "t2": "as stored",
            "adc": "1e-6 mm2/s",
            "pet": "SUVbw",
        }
        return _compute_digest(
            {
                "method": [self.method, METHOD_VERSIONS[self.method]],
                "images": {role: images[role] for role in self.roles},
                "parameters": self.parameters,
                "shape_role": self.shape_role,
                "without": self.excluded_features,
                "measurements": self.measurements,
            }
        )


def _build_isotropic_parameters(sigmas: range, **settings: Any) -> dict[str, Any]:
    return {
        "setting": {"resampledPixelSpacing": [1, 1, 1], **settings},
        "imageType": {"Original": {}, "LoG": {"sigma": list(map(float, sigmas))}, "Wavelet": {}},
        "featureClass": dict.fromkeys(FEATURE_CLASSES),
    }


BUILT_IN_SETS = {
    "shrinkage": FeatureSet(
        "shrinkage",
        "pyradiomics",
        ("dce", "t2", "adc"),
        _build_isotropic_parameters(range(1, 7), binWidth=25),
        shape_role="dce",
    ),
    "cad-pcr": FeatureSet(
        "cad-pcr", "averaged-matrices", ("subtraction",), {"levels": 256, "percentiles": [1, 99]}
    ),
    "nodes": FeatureSet(
        "nodes",
        "pyradiomics",
        ("t2", "adc", "dce", "pet"),
        _build_isotropic_parameters(
            range(1, 4), normalize=True, normalizeScale=100, voxelArrayShift=300, binWidth=64
        ),
        excluded_features=("glcm_SumAverage",),
        measurements=(
            "suv_max",
            "suv_mean",
            "suv_min",
            "suv_parenchyma",
            "adc_darkest",
            "adc_parenchyma",
            "plasma_flow",
            "distribution_volume",
            "mean_transit_s",
        ),
    ),
    "rectal": FeatureSet(
        "rectal",
        "mazda-style",
        ("t2",),
        {"deviations": 3, "matrix_levels": 64, "gradient_levels": 16, "wavelet_levels": 256},
    ),
}


def load_feature_set(
    name_or_path: str | Path, settings: AnalysisSettings = AnalysisSettings()
) -> FeatureSet:
    """Load a built-in set by name, or a site-defined set from a PyRadiomics file."""
    name, path = str(name_or_path).strip().lower(), Path(name_or_path)
    if name in BUILT_IN_SETS:
        return resolve_feature_set(FeatureRequest(feature_set=name), settings)
    if not path.is_file():
        raise _create_unknown_set_error(str(name_or_path))
    from pipelines.features.parameters import read_parameters

    definition = read_parameters(path)
    # The digest distinguishes sets whose files have the same name.
    name = f"{path.stem}-{_compute_digest(definition)[:8]}"
    return resolve_feature_set(FeatureRequest(feature_set=name, definition=definition), settings)


def resolve_feature_set(
    request: FeatureRequest, settings: AnalysisSettings = AnalysisSettings()
) -> FeatureSet:
    """Return the set for `request`, with the site's `early_seconds` applied."""
    name, definition = request.feature_set, request.definition
    if name in BUILT_IN_SETS:
        return replace(BUILT_IN_SETS[name], early_seconds=settings.early_seconds)
    if definition is None:
        raise _create_unknown_set_error(name)
    roles = parse_site_roles(definition)
    return FeatureSet(name, "pyradiomics", roles, definition, early_seconds=settings.early_seconds)


def get_required_roles(requests: Iterable[FeatureRequest]) -> set[str]:
    """Return the roles whose regions `extract_features` reads for `requests`."""
    required_roles = set()
    for request in requests:
        try:
            roles = resolve_feature_set(request).roles
        except FeatureError:
            # Extraction reports the error as the reason for each missing value.
            continue
        prefixes = {name.partition("_")[0] for name in request.names or ()}
        required_roles |= {
            role for role in roles if request.names is None or ROLE_PREFIXES[role] in prefixes
        }
    return required_roles


def select_subtraction_phase(seconds: Sequence[float | None]) -> int:
    """Return the phase index for the role "subtraction"; `seconds[0]` is pre-contrast."""
    post_contrast_indices = range(1, len(seconds))
    return next(
        (
            index
            for index in post_contrast_indices
            if (delay := seconds[index]) is None or delay >= MIN_SUBTRACTION_DELAY_S
        ),
        post_contrast_indices[-1],
    )


def _create_unknown_set_error(name: str) -> FeatureError:
    known_names = ", ".join(BUILT_IN_SETS)
    return FeatureError(f"{name!r} is neither a feature set ({known_names}) nor a parameter file.")


def _compute_digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
