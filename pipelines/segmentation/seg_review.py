"""Comparison of a SEG's lesions with the automatic ones, by their voxels.

Tools rewrite every attribute of a SEG that they save, so only the voxels show what a reader did.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pipelines.dicom.geometry import format_position
from pipelines.dicom.segment_description import parse_segment_description
from pipelines.findings import Point, Side
from pipelines.imaging.morphology import compute_overlap_fraction
from pipelines.imaging.packing import compute_mask_checksum, pack_mask
from pipelines.imaging.size import compute_centroid_lps_mm, compute_diameter_mm, compute_volume_ml
from pipelines.imaging.volume import Grid
from pipelines.segmentation.seg_lesions import LesionMask

# Two masks are the same finding if this fraction of either lies inside the other.
MIN_OVERLAP_FRACTION = 0.1
MAX_LISTED_FINDINGS = 10


def restore_automatic_masks(
    seg_masks: Sequence[LesionMask], automatic_masks: Sequence[LesionMask], grid: Grid
) -> list[LesionMask]:
    """Mark the unedited masks of `seg_masks` as automatic, and retain numbers and tracking UIDs."""
    automatic_masks = _sort_masks(automatic_masks)
    by_checksum = {_compute_checksum(mask, grid): mask for mask in automatic_masks}
    masks = [_restore_source(mask, by_checksum, grid) for mask in seg_masks]
    is_derived = any(
        mask.number or mask is not original for mask, original in zip(masks, seg_masks, strict=True)
    )
    if not is_derived:
        return masks
    used_numbers = {mask.number for mask in masks if mask.number}
    used_uids = {mask.tracking_uid for mask in masks}
    for index, mask in enumerate(masks):
        rank, match = next(
            (pair for pair in enumerate(automatic_masks, 1) if _is_same_finding(mask, pair[1])),
            (None, None),
        )
        has_uid = mask.segment is not None and mask.segment.tracking_uid == mask.tracking_uid
        if match and not has_uid and match.tracking_uid not in used_uids:
            mask = replace(mask, tracking_uid=match.tracking_uid)
            used_uids.add(match.tracking_uid)
        # A new lesion never takes the number of one that the reader deleted.
        next_number = max([len(automatic_masks), *used_numbers]) + 1
        number = mask.number or (rank if rank and rank not in used_numbers else next_number)
        used_numbers.add(number)
        masks[index] = replace(mask, number=number)
    return masks


def are_masks_unedited(
    masks: Sequence[LesionMask], automatic_masks: Sequence[LesionMask], grid: Grid
) -> bool:
    """Return whether `masks`, from `restore_automatic_masks`, are exactly `automatic_masks`."""
    return all(mask.source == "automatic" for mask in masks) and (
        {_compute_checksum(mask, grid) for mask in masks}
        == {_compute_checksum(mask, grid) for mask in automatic_masks}
    )


def format_omission_notes(
    masks: Sequence[LesionMask],
    automatic_masks: Sequence[LesionMask],
    modality: str,
    get_side: Callable[[Point], Side],
) -> list[str]:
    """Return a report note on the automatic findings that `masks` leave out, if there are any."""
    omitted = [
        automatic
        for automatic in _sort_masks(automatic_masks)
        if not any(_is_same_finding(mask, automatic) for mask in masks)
    ]
    if not omitted:
        return []
    descriptions = [
        f"{compute_diameter_mm(finding.mask):.0f} mm in the {get_side(center)} breast at "
        f"{format_position(np.array(center))}" + ", of low confidence" * finding.is_low_confidence
        for finding in omitted[:MAX_LISTED_FINDINGS]
        for center in [compute_centroid_lps_mm(finding.mask)]
    ]
    descriptions += ["and others"] * (len(omitted) > MAX_LISTED_FINDINGS)
    subject = "an automatic finding" if len(omitted) == 1 else f"{len(omitted)} automatic findings"
    return [f"The {modality} leaves out {subject}: {'; '.join(descriptions)}."]


def assign_lesion_numbers(requested_numbers: Sequence[int | None]) -> list[int]:
    """Grant each requested number once, and give the other lesions the lowest free numbers."""
    free_numbers = (
        number
        for number in range(1, 2 * len(requested_numbers) + 1)
        if number not in requested_numbers
    )
    return [
        number if number and requested_numbers.index(number) == index else next(free_numbers)
        for index, number in enumerate(requested_numbers)
    ]


def _restore_source(
    mask: LesionMask, automatic_by_checksum: dict[str, LesionMask], grid: Grid
) -> LesionMask:
    if mask.segment is None or not mask.segment.may_be_automatic:
        return mask
    checksum = _compute_checksum(mask, grid)
    described = parse_segment_description(mask.segment.description)
    origin = (
        described
        if described and described.checksum == checksum
        else automatic_by_checksum.get(checksum)
    )
    if origin is None:
        return mask
    return replace(
        mask,
        source="automatic",
        confidence=origin.confidence,
        is_low_confidence=origin.is_low_confidence,
    )


def _compute_checksum(mask: LesionMask, grid: Grid) -> str:
    return compute_mask_checksum(pack_mask(mask.mask, grid, 0))


def _is_same_finding(first: LesionMask, second: LesionMask) -> bool:
    return any(
        compute_overlap_fraction(mask, other) >= MIN_OVERLAP_FRACTION
        for mask, other in ((first.mask, second.mask), (second.mask, first.mask))
    )


def _sort_masks(masks: Sequence[LesionMask]) -> list[LesionMask]:
    """Sort `masks` in the order of their lesion numbers."""
    return sorted(masks, key=lambda mask: (mask.is_low_confidence, -compute_volume_ml(mask.mask)))
