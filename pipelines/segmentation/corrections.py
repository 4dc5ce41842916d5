"""Matching of a reader's corrections, which are LPS points, to lesions."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from pipelines.findings import Point
from pipelines.options import Corrections

# A correction applies to the nearest lesion within this distance or a quarter of its diameter.
CORRECTION_TOLERANCE_MM = 5


class LocatedLesion(Protocol):
    @property
    def centre_lps_mm(self) -> Point: ...

    @property
    def diameter_mm(self) -> float: ...


def find_nearest_lesion[LesionT: LocatedLesion](
    lesions: Sequence[LesionT], point: Point | None
) -> LesionT | None:
    if point is None or not lesions:
        return None
    distances = np.linalg.norm(
        [np.subtract(lesion.centre_lps_mm, point) for lesion in lesions], axis=1
    )
    nearest = lesions[int(distances.argmin())]
    return (
        nearest
        if distances.min() <= max(CORRECTION_TOLERANCE_MM, nearest.diameter_mm / 4)
        else None
    )


def remove_rejected[LesionT: LocatedLesion](
    lesions: Sequence[LesionT], corrections: Corrections
) -> list[LesionT]:
    rejected = [find_nearest_lesion(lesions, point) for point in corrections.rejected]
    return [
        lesion
        for lesion in lesions
        if not any(lesion is rejected_lesion for rejected_lesion in rejected)
    ]
