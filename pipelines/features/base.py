"""Types, limits and errors shared by the feature modules, with no heavy imports."""

import math
from collections.abc import Callable
from typing import Any

from models.errors import PrognodeError

SITE_ROLES = ("dce", "t2", "adc", "pet")


class FeatureError(PrognodeError):
    """The requested features cannot be computed."""


def parse_site_roles(definition: dict[str, Any]) -> tuple[str, ...]:
    roles = definition.get("roles", SITE_ROLES)
    if not (
        isinstance(roles, list | tuple) and roles and all(role in SITE_ROLES for role in roles)
    ):
        raise FeatureError(f"roles must be a list of {', '.join(SITE_ROLES)}, not {roles!r}.")
    return tuple(dict.fromkeys(roles))


# Maps a name to its value, or to the reason that it has none.
ValuesOrReasons = dict[str, float | str]
# Computes some of a region's features. The tasks of a study run in parallel threads.
FeatureTask = Callable[[], ValuesOrReasons]

# A 2 × 2 × 2 cube. With fewer voxels, texture would be an interpolation artifact.
MIN_TEXTURE_VOXELS = 8
TOO_SMALL_REASON = f"The lesion is too small for texture: it has under {MIN_TEXTURE_VOXELS} voxels."
UNDEFINED_REASON = "The lesion is too small or too uniform for this feature."


def to_finite_or_reason(value: float | None) -> float | str:
    return float(value) if value is not None and math.isfinite(value) else UNDEFINED_REASON
