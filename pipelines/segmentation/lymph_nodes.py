"""Lymph nodes, which are reported apart from breast lesions."""

from collections.abc import Sequence

import numpy as np

from pipelines.findings import LymphNode
from pipelines.imaging.morphology import (
    compute_overlap_fraction,
    get_mask_points,
    get_nearest_values,
    iter_connected_components,
)
from pipelines.imaging.size import compute_centroid_lps_mm, compute_diameter_mm, compute_volume_ml
from pipelines.imaging.volume import Volume
from pipelines.segmentation.anatomy import BreastAnatomy

MIN_NODE_ML = 0.08


def measure_lymph_nodes(
    anatomy: BreastAnatomy, probability: Volume, lesion_masks: Sequence[Volume]
) -> tuple[LymphNode, ...]:
    """Measure each node of `anatomy` that is not already reported as a lesion."""
    nodes = []
    for mask in iter_connected_components(anatomy.nodes, MIN_NODE_ML):
        if any(compute_overlap_fraction(mask, lesion) > 0.3 for lesion in lesion_masks):
            continue
        points, center = get_mask_points(mask), compute_centroid_lps_mm(mask)
        # A solid ellipsoid's variance along an axis is a twentieth of the squared diameter.
        variance = (
            np.linalg.eigvalsh(np.cov(points.T, bias=True))[0] + mask.grid.spacing[0] ** 2 / 12
        )
        nodes.append(
            LymphNode(
                side=anatomy.get_side(center),
                centre_lps_mm=center,
                short_axis_mm=round(float(np.sqrt(20 * variance)), 1),
                long_axis_mm=round(compute_diameter_mm(mask), 1),
                volume_ml=compute_volume_ml(mask),
                confidence=round(
                    float(get_nearest_values(probability, points).astype(float).mean()), 3
                ),
            )
        )
    return tuple(nodes)
