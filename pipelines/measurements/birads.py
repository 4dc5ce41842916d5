"""The BI-RADS descriptors of each lesion and each breast."""

from collections.abc import Sequence
from itertools import combinations
from math import dist

from pipelines.findings import BreastAssessment, Focality, Lesion
from pipelines.measurements.kinetics import classify_curve
from pipelines.measurements.lesion_shape import classify_lesion_type, measure_axis_sizes
from pipelines.measurements.location import BreastSurfaces, locate_lesion
from pipelines.segmentation.breast_tumors import DceScan, SegmentedTumor
from pipelines.segmentation.parenchyma import assess_parenchyma

# Lesions farther apart than this are multicentric even within one quadrant.
MAX_MULTIFOCAL_DISTANCE_MM = 50


def describe_lesions(tumors: Sequence[SegmentedTumor], lesions: Sequence[Lesion]) -> list[Lesion]:
    """Add the type, sizes, location and kinetics of each of `tumors` to its lesion."""
    surfaces_by_scan = {
        scan: BreastSurfaces.from_anatomy(scan.anatomy, scan.registered_dce.grid)
        for scan in {tumor.scan for tumor in tumors}
    }
    described = []
    for tumor, lesion in zip(tumors, lesions, strict=True):
        location = locate_lesion(tumor.mask, tumor.side, surfaces_by_scan[tumor.scan])
        initial_phase, delayed_phase = classify_curve(tumor.scan.registered_dce, lesion.curve)
        sizes = measure_axis_sizes(tumor.mask)
        update = {
            "lesion_type": classify_lesion_type(tumor.mask, lesion.diameter_mm),
            "quadrant": lesion.quadrant if location.quadrants else None,
            "quadrants": location.quadrants,
            "clock_position": None if lesion.quadrant == "central" else location.clock_position,
            "depth": location.depth,
            "initial_phase": initial_phase,
            "delayed_phase": delayed_phase,
            "measurements": lesion.measurements | sizes | location.measurements,
            "withheld": lesion.withheld | location.withheld,
        }
        described.append(lesion.model_copy(update=update))
    return described


def assess_breasts(
    scans: Sequence[DceScan], tumors: Sequence[SegmentedTumor], lesions: Sequence[Lesion]
) -> tuple[BreastAssessment, ...]:
    """Assess each breast, right first, on the first acquisition that shows it."""
    assessments = {
        assessment.side: assessment
        for scan in reversed(scans)
        for assessment in assess_parenchyma(
            scan.anatomy, [tumor.mask for tumor in tumors if tumor.scan is scan]
        )
    }
    suspicious = [lesion for lesion in lesions if lesion.suspicious]
    return tuple(
        assessments[side].model_copy(
            update={
                "focality": classify_focality([item for item in suspicious if item.side == side])
            }
        )
        for side in sorted(assessments, reverse=True)
    )


def classify_focality(lesions: Sequence[Lesion]) -> Focality | None:
    """Classify the suspicious lesions of one breast."""
    if len(lesions) < 2:
        return "unifocal" if lesions else None
    is_multicentric = any(_are_distant(*pair) for pair in combinations(lesions, 2))
    return "multicentric" if is_multicentric else "multifocal"


def _are_distant(first: Lesion, second: Lesion) -> bool:
    radii_mm = (first.diameter_mm + second.diameter_mm) / 2
    gap_mm = dist(first.centre_lps_mm, second.centre_lps_mm) - radii_mm
    are_located = bool(first.quadrants and second.quadrants)
    return gap_mm > MAX_MULTIFOCAL_DISTANCE_MM or (
        are_located and set(first.quadrants).isdisjoint(second.quadrants)
    )
