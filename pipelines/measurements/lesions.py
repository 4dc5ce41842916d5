"""Per-lesion and study-level breast measurements."""

from collections.abc import Mapping, Sequence

import numpy as np

from pipelines.findings import Lesion, Point
from pipelines.imaging.morphology import get_mask_points
from pipelines.imaging.packing import pack_mask
from pipelines.imaging.resampling import get_bounding_slices
from pipelines.imaging.size import (
    compute_diameter_mm,
    compute_in_plane_diameter_mm,
    compute_volume_ml,
)
from pipelines.measurements.kinetics import compute_ftv_mask, measure_kinetics
from pipelines.segmentation.breast_tumors import SegmentedTumor
from pipelines.segmentation.corrections import find_nearest_lesion
from pipelines.segmentation.propagation import MaskPropagator

MIN_SUSPICIOUS_DIAMETER_MM = 8
MIN_SUSPICIOUS_VOLUME_ML = 0.1
MIN_SUSPICIOUS_ENHANCEMENT_PCT = 50
# For the index lesion, a confidence that is higher by a tenth outweighs three times the volume.
INDEX_CONFIDENCE_EXPONENT = 12


def is_suspicious(tumor: SegmentedTumor, measurements: Mapping[str, float]) -> bool:
    return tumor.source == "seg" or (
        not tumor.is_low_confidence
        and tumor.diameter_mm >= MIN_SUSPICIOUS_DIAMETER_MM
        and compute_volume_ml(tumor.mask) >= MIN_SUSPICIOUS_VOLUME_ML
        and measurements.get("early_enhancement_pct", 0) >= MIN_SUSPICIOUS_ENHANCEMENT_PCT
    )


def measure_lesion(tumor: SegmentedTumor, lesion_number: int, propagator: MaskPropagator) -> Lesion:
    mask, registered_dce = tumor.mask, tumor.scan.registered_dce
    kinetics = measure_kinetics(registered_dce, mask)
    measurements = {
        "in_plane_diameter_mm": compute_in_plane_diameter_mm(mask)
    } | kinetics.measurements
    withheld = dict(kinetics.withheld)
    if adc := propagator.propagate_tumor(tumor, "adc"):
        values = adc.image.crop(get_bounding_slices(adc.mask.grid, adc.image.grid)).array
        values = values[adc.mask.array]
        # Scanners store zero where the ADC fit failed.
        if (values > 0).mean() >= 0.5:
            measurements["adc_mean"] = float(values[values > 0].mean(dtype=np.float64))
        else:
            withheld["adc_mean"] = "The ADC map has no value in most of the lesion."
    elif propagator.has_sequence("adc"):
        withheld["adc_mean"] = propagator.get_failure_reason(tumor, "adc")
    return Lesion(
        number=lesion_number,
        tracking_uid=tumor.tracking_uid,
        source=tumor.source,
        suspicious=is_suspicious(tumor, measurements),
        confidence=tumor.confidence,
        low_confidence=tumor.is_low_confidence,
        side=tumor.side,
        quadrant=tumor.scan.anatomy.get_quadrant(tumor.centre_lps_mm),
        centre_lps_mm=tumor.centre_lps_mm,
        volume_ml=compute_volume_ml(mask),
        diameter_mm=tumor.diameter_mm,
        measurements=measurements,
        withheld=withheld,
        curve=kinetics.curve,
        outline=pack_mask(mask, registered_dce.grid, tumor.scan.reference_index),
    )


def compute_index_score(tumor: SegmentedTumor) -> float:
    confidence = 1 if tumor.confidence is None else tumor.confidence
    return compute_volume_ml(tumor.mask) * confidence**INDEX_CONFIDENCE_EXPONENT


def rank_lesions(
    tumors: Sequence[SegmentedTumor], lesions: Sequence[Lesion], index_point: Point | None
) -> tuple[Lesion, ...]:
    """Mark the index lesion and add the ipsilateral extent of disease to each lesion."""
    selected = find_nearest_lesion(tumors, index_point)
    suspicious = [
        tumor
        for tumor, lesion in zip(tumors, lesions, strict=True)
        if lesion.suspicious or tumor is selected
    ]
    eligible = suspicious or [tumor for tumor in tumors if not tumor.is_low_confidence]
    index_tumor = selected or max(eligible, key=compute_index_score, default=None)
    extents = {
        side: compute_diameter_mm(*(tumor.mask for tumor in suspicious if tumor.side == side))
        for side in {tumor.side for tumor in suspicious}
    }
    ranked = []
    for tumor, lesion in zip(tumors, lesions, strict=True):
        update: dict[str, object] = {
            "is_index": tumor is index_tumor,
            "suspicious": tumor in suspicious,
        }
        if tumor.is_low_confidence:
            update["withheld"] = lesion.withheld | {"extent_mm": "The finding has low confidence."}
        elif tumor.side in extents:
            update["measurements"] = {"extent_mm": extents[tumor.side]} | lesion.measurements
        else:
            reason = {"extent_mm": "No lesion in this breast is suspicious."}
            update["withheld"] = lesion.withheld | reason
        ranked.append(lesion.model_copy(update=update))
    return tuple(ranked)


def compute_total_ftv_ml(tumors: Sequence[SegmentedTumor]) -> float:
    """Return the FTV of the union of `tumors`, counting shared voxels once."""
    total_ml = 0.0
    for scan in dict.fromkeys(tumor.scan for tumor in tumors):
        grid = scan.registered_dce.grid
        masks = (
            compute_ftv_mask(scan.registered_dce, scan_tumor.mask)
            for scan_tumor in tumors
            if scan_tumor.scan is scan
        )
        voxels = np.rint(grid.to_index(np.concatenate([get_mask_points(mask) for mask in masks])))
        total_ml += (
            len(np.unique(np.ravel_multi_index(voxels.T.astype(int), grid.shape)))
            * grid.voxel_volume_ml
        )
    return total_ml
