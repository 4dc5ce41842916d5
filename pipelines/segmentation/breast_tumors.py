"""Breast lesion masks: from a tumor SEG if the study has one, otherwise automatic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Literal

from pipelines.findings import (
    MARKED_BPE_NOTE,
    DetectionSummary,
    LymphNode,
    Point,
    SegmenterIdentity,
    Side,
)
from pipelines.imaging.morphology import (
    compute_overlap_fraction,
    dilate_mask,
    find_best_matching_mask,
    merge_masks,
)
from pipelines.imaging.size import compute_centroid_lps_mm, compute_diameter_mm, compute_volume_ml
from pipelines.imaging.volume import Grid, Volume
from pipelines.registration.dce import RegisteredDce
from pipelines.segmentation.anatomy import BreastAnatomy, build_anatomy
from pipelines.segmentation.corrections import find_nearest_lesion
from pipelines.segmentation.detection import detect_lesions
from pipelines.segmentation.enhancement import (
    check_contrast_arrival,
    compute_enhancement_maps,
    has_marked_bpe,
)
from pipelines.segmentation.lymph_nodes import measure_lymph_nodes
from pipelines.segmentation.parenchyma import assess_parenchyma
from pipelines.segmentation.residual import find_residual_enhancement
from pipelines.segmentation.seg_lesions import LesionMask, extract_lesion_masks
from pipelines.segmentation.seg_review import (
    are_masks_unedited,
    format_omission_notes,
    restore_automatic_masks,
)
from pipelines.segmentation.segmenter import (
    ChannelSampler,
    Segmenter,
    SegmenterChannel,
    SegmenterError,
    load_shipped_segmenter,
)
from pipelines.study.model import Study, TumorSegmentation

# Tumors are sought this far beyond the breast mask, which they may invade or distort.
BREAST_MARGIN_MM = 8


@dataclass(frozen=True, eq=False)
class DceScan:
    """One unilateral or bilateral DCE acquisition with its anatomy."""

    # The index into `Findings.references`.
    reference_index: int
    registered_dce: RegisteredDce
    anatomy: BreastAnatomy
    # Early minus pre-contrast in the breasts, on a coarse grid.
    overview: Volume
    search: DetectionSummary
    lymph_nodes: tuple[LymphNode, ...]
    notes: tuple[str, ...]
    # None if the masks are from a SEG.
    segmenter: SegmenterIdentity | None

    @property
    def frame_of_reference_uid(self) -> str:
        return self.registered_dce.dce.early_volume.reference.frame_of_reference_uid


@dataclass(frozen=True, eq=False)
class SegmentedTumor:
    scan: DceScan
    # Defined on a crop of the scan's grid.
    mask: Volume
    tracking_uid: str
    source: Literal["automatic", "seg"]
    confidence: float | None = None
    is_low_confidence: bool = False
    # The lesion number to retain from an earlier result.
    number: int | None = None

    @cached_property
    def centre_lps_mm(self) -> Point:
        return compute_centroid_lps_mm(self.mask)

    @cached_property
    def diameter_mm(self) -> float:
        return compute_diameter_mm(self.mask)

    @property
    def side(self) -> Side:
        return self.scan.anatomy.get_side(self.centre_lps_mm)


def find_tumors(
    study: Study,
    reference_index: int,
    registered_dce: RegisteredDce,
    segmenter: Segmenter | None = None,
) -> tuple[DceScan, list[SegmentedTumor]]:
    """Segment one acquisition. `segmenter` replaces the shipped one for the tumors only."""
    shipped, dce = load_shipped_segmenter(), registered_dce.dce
    segmenter = segmenter or shipped
    sample_channel = _create_channel_sampler(registered_dce)
    probabilities = shipped.predict_probabilities(sample_channel, registered_dce.grid)
    pre, early, late = (
        sample_channel(channel, probabilities["breast"].grid)
        for channel in ("pre", "early", "late")
    )
    anatomy = build_anatomy(probabilities, pre, early, dce.side)

    @cache
    def detect_masks() -> list[LesionMask]:
        if segmenter is shipped:
            is_near_breast = dilate_mask(anatomy.breasts, BREAST_MARGIN_MM)
            tumor = Volume(probabilities["tumor"].array * is_near_breast, anatomy.breasts.grid)
        else:
            tumor = segmenter.predict_probabilities(sample_channel, registered_dce.grid)["tumor"]
        return detect_lesions(
            tumor,
            registered_dce.grid,
            segmenter.card,
            study.uid,
            partial(registered_dce.compute_subtraction, dce.early_index),
        )

    seg_masks, notes = _load_seg_masks(study, registered_dce, detect_masks, anatomy)
    is_automatic = seg_masks is None
    lesion_masks = detect_masks() if seg_masks is None else seg_masks
    masks = [lesion_mask.mask for lesion_mask in lesion_masks]
    # A lesion that extends beyond the breast mask stays visible in the MIP.
    breasts = merge_masks([anatomy.breasts, *masks], anatomy.breasts.grid)
    maps = compute_enhancement_maps(pre, early, late, breasts)
    check_contrast_arrival(anatomy, maps)
    # Enhancement that a reader excluded from a SEG is not tumor.
    is_manual = not is_automatic and all(mask.is_reviewed for mask in lesion_masks)
    search = DetectionSummary(
        sides=tuple(anatomy.landmarks.nipples),
        is_masked=is_automatic
        and has_marked_bpe(anatomy, maps)
        and any(
            breast.bpe_category not in ("minimal", "mild")
            for breast in assess_parenchyma(anatomy, masks)
        ),
        traces=()
        if is_manual
        else find_residual_enhancement(anatomy, maps, probabilities["tumor"], masks),
    )
    notes += (MARKED_BPE_NOTE,) if search.is_masked else ()
    nodes = measure_lymph_nodes(anatomy, probabilities["node"], masks)
    identity = segmenter.card.identity if is_automatic else None
    scan = DceScan(
        reference_index, registered_dce, anatomy, maps.subtraction, search, nodes, notes, identity
    )
    return scan, [
        SegmentedTumor(
            scan,
            lesion_mask.mask,
            lesion_mask.tracking_uid,
            lesion_mask.source,
            lesion_mask.confidence,
            lesion_mask.is_low_confidence,
            lesion_mask.number,
        )
        for lesion_mask in lesion_masks
    ]


def _create_channel_sampler(registered_dce: RegisteredDce) -> ChannelSampler:
    dce = registered_dce.dce
    phase_indices = {"pre": 0, "early": dce.early_index, "late": dce.late_index or dce.early_index}
    resample_phase = cache(registered_dce.resample_phase)

    def sample_channel(channel: SegmenterChannel, grid: Grid) -> Volume:
        if channel not in phase_indices:
            raise SegmenterError(f"A breast segmenter cannot take the channel {channel!r}.")
        return resample_phase(phase_indices[channel], grid)

    return sample_channel


def extract_dce_masks(
    seg: TumorSegmentation, study: Study, registered_dce: RegisteredDce
) -> list[LesionMask]:
    """Return the lesions of `seg` on the DCE grid, refining on the early subtraction."""
    dce = registered_dce.dce
    if seg.frame_of_reference_uid != dce.early_volume.reference.frame_of_reference_uid:
        return []
    return extract_lesion_masks(
        seg,
        registered_dce.early,
        study.uid,
        lambda grid: registered_dce.compute_subtraction(dce.early_index, grid),
    )


def _load_seg_masks(
    study: Study,
    registered_dce: RegisteredDce,
    detect_masks: Callable[[], list[LesionMask]],
    anatomy: BreastAnatomy,
) -> tuple[list[LesionMask] | None, tuple[str, ...]]:
    """Return the masks of the highest-ranked SEG of this acquisition, and report notes.

    A SEG that only repeats the result of `detect_masks` is ignored.
    """
    ranked = sorted(
        study.tumor_segmentations,
        key=lambda seg: (not seg.is_manual, seg.source_role not in ("dce", None)),
    )
    is_located = False
    for seg in ranked:
        masks = extract_dce_masks(seg, study, registered_dce)
        if not masks and not _is_erased(seg, registered_dce):
            continue
        is_located = True
        note = seg.note if masks else "A SEG made by a person has no tumour left in it."
        if seg.is_reference:
            return masks, (note,)
        automatic_masks, grid = detect_masks(), registered_dce.grid
        masks = restore_automatic_masks(masks, automatic_masks, grid)
        if not (masks and are_masks_unedited(masks, automatic_masks, grid)):
            omissions = format_omission_notes(
                masks, automatic_masks, seg.modality, anatomy.get_side
            )
            return masks, (note, *omissions)
    if ranked and not is_located and len(study.dce) == 1:
        return None, ("A tumour SEG was left out: it does not lie on the DCE images.",)
    return None, ()


def _is_erased(seg: TumorSegmentation, registered_dce: RegisteredDce) -> bool:
    references_dce = any(
        phase.volume.reference.series_uid == seg.series_uid for phase in registered_dce.dce.phases
    )
    return (
        seg.is_manual
        and references_dce
        and not any(segment.load().array.any() for segment in seg.segments)
    )


def _get_sort_key(tumor: SegmentedTumor) -> tuple[bool, float, Point]:
    return tumor.is_low_confidence, -compute_volume_ml(tumor.mask), tumor.centre_lps_mm


def remove_duplicates(tumors: Sequence[SegmentedTumor]) -> list[SegmentedTumor]:
    """Sort as `Findings.lesions` and remove duplicates from overlapping acquisitions."""
    unique: list[SegmentedTumor] = []
    for tumor in sorted(tumors, key=_get_sort_key):
        other_masks = (other.mask for other in unique if other.scan is not tumor.scan)
        if not any(
            compute_overlap_fraction(tumor.mask, other_mask) > 0.3 for other_mask in other_masks
        ):
            unique.append(tumor)
    return unique


def confirm_tumor(tumors: Sequence[SegmentedTumor], point: Point | None) -> list[SegmentedTumor]:
    """Clear the low-confidence flag of the tumor that a reader chose at `point`, and re-sort."""
    selected = find_nearest_lesion(tumors, point)
    confirmed = (
        replace(tumor, is_low_confidence=False) if tumor is selected else tumor for tumor in tumors
    )
    return sorted(confirmed, key=_get_sort_key)


def find_other_reader_tumors(study: Study, tumor: SegmentedTumor) -> list[SegmentedTumor]:
    """Return the masks of `tumor` in each older manual SEG on the DCE, newest first."""
    segs = [
        seg
        for seg in study.tumor_segmentations
        if seg.is_manual and seg.source_role in ("dce", None)
    ]
    reader_masks = [
        seg_masks
        for seg in segs
        if (seg_masks := extract_dce_masks(seg, study, tumor.scan.registered_dce))
    ]
    masks = (
        find_best_matching_mask(tumor.mask, (lesion_mask.mask for lesion_mask in older))
        for older in reader_masks[1:]
    )
    return [replace(tumor, mask=mask, source="seg") for mask in masks if mask]
