"""The amount of fibroglandular tissue (FGT), and its background enhancement (BPE)."""

from bisect import bisect
from collections.abc import Sequence
from typing import get_args

import numpy as np
from scipy import ndimage

from pipelines.findings import BpeCategory, BreastAssessment, FgtCategory, Side
from pipelines.imaging.morphology import Mask, dilate_mask, merge_masks
from pipelines.imaging.volume import Volume
from pipelines.segmentation.anatomy import BreastAnatomy
from pipelines.segmentation.enhancement import FloatImage
from pipelines.segmentation.surface import get_axis_coordinates

# The lower limits of the second to fourth category. BI-RADS defines none, and these are not
# validated against readers.
FGT_CATEGORY_LIMITS_PCT = (10, 20, 40)
BPE_CATEGORY_LIMITS_PCT = (15, 30, 50)
MIN_BPE_TISSUE_ML = 5
# Tissue this close to a lesion shares its enhancement.
LESION_MARGIN_MM = 6
# The percentiles that stand for pure tissue, inside and outside the FGT mask.
PURE_FGT_PERCENTILE, PURE_FAT_PERCENTILE = 75, 25


def assess_parenchyma(
    anatomy: BreastAnatomy, lesion_masks: Sequence[Volume]
) -> list[BreastAssessment]:
    """Measure each breast without its skin and `lesion_masks`, on the grid of `anatomy.pre`."""
    grid = anatomy.pre.grid
    lesions = merge_masks(lesion_masks, grid)
    inner = ndimage.minimum_filter(anatomy.breasts.resample(grid).array, 3) & ~lesions.array
    _, y, x = get_axis_coordinates(grid)
    # The back of the mask may hold muscle, which resembles FGT, and the fat of the axilla.
    inner &= anatomy.landmarks.compute_depth(x, y[:, None]) < 0
    is_remote = ~dilate_mask(lesions, LESION_MARGIN_MM)
    fgt_mask = anatomy.fgt.resample(grid).array
    is_near_fgt = ndimage.binary_dilation(fgt_mask)
    column_sides = np.array([anatomy.get_side((column_x, 0, 0)) for column_x in x])
    return [
        _assess_breast(
            side,
            anatomy.pre.array[region],
            anatomy.early.array[region],
            _refine_fgt(anatomy.pre.array[region], fgt_mask[region], is_near_fgt[region]),
            is_remote[region],
            grid.voxel_volume_ml,
        )
        for side in anatomy.landmarks.nipples
        if (region := inner & (column_sides == side)).any()
    ]


def _refine_fgt(pre: FloatImage, is_fgt: Mask, is_near_fgt: Mask) -> Mask:
    """Redraw the edge of `is_fgt` halfway between the signals of fat and FGT.

    Only `is_near_fgt` is searched, because coil shading makes distant fat resemble FGT.
    """
    if not is_fgt.any() or is_fgt.all():
        return is_fgt
    signal = pre * (1 if np.median(pre[is_fgt]) > np.median(pre[~is_fgt]) else -1)
    fat_signal = np.percentile(signal[~is_fgt], PURE_FAT_PERCENTILE)
    fgt_signal = np.percentile(signal[is_fgt], PURE_FGT_PERCENTILE)
    return np.asarray(is_near_fgt & (signal > (fat_signal + fgt_signal) / 2))


def _assess_breast(
    side: Side, pre: FloatImage, early: FloatImage, is_fgt: Mask, is_remote: Mask, voxel_ml: float
) -> BreastAssessment:
    fgt_pct, sample = 100 * float(is_fgt.mean()), is_fgt & is_remote & (pre > 0)
    assessment = BreastAssessment(
        side=side,
        fgt_ml=float(is_fgt.sum() * voxel_ml),
        fgt_pct=fgt_pct,
        fgt_category=get_args(FgtCategory)[bisect(FGT_CATEGORY_LIMITS_PCT, round(fgt_pct))],
    )
    if sample.sum() * voxel_ml < MIN_BPE_TISSUE_ML:
        return assessment
    bpe_pct = 100 * float(np.median(early[sample] / pre[sample]) - 1)
    category = get_args(BpeCategory)[bisect(BPE_CATEGORY_LIMITS_PCT, round(bpe_pct))]
    return assessment.model_copy(update={"bpe_pct": bpe_pct, "bpe_category": category})
