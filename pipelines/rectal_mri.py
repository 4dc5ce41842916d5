"""The rectal MRI pipeline: measurements and features of a tumor mask on the T2."""

from typing import NamedTuple

from pipelines.catalog import RECTAL_MRI
from pipelines.dicom.geometry import LazyVolume
from pipelines.errors import NotAssessedError
from pipelines.findings import FeatureValues, Lesion
from pipelines.formatting import format_series_name
from pipelines.imaging.morphology import compute_coverage_fraction, find_best_matching_mask
from pipelines.imaging.packing import pack_mask
from pipelines.imaging.perturbation import perturb_mask
from pipelines.imaging.resampling import resample_image
from pipelines.imaging.size import (
    compute_centroid_lps_mm,
    compute_diameter_mm,
    compute_largest_area_mm2,
    compute_length_mm,
    compute_volume_ml,
)
from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.options import AnalysisRequest
from pipelines.result import AnalysisResult, create_initial_findings
from pipelines.segmentation.corrections import find_nearest_lesion, remove_rejected
from pipelines.segmentation.detection import detect_lesions
from pipelines.segmentation.registry import select_segmenter
from pipelines.segmentation.seg_lesions import LesionMask, extract_lesion_masks
from pipelines.segmentation.seg_review import assign_lesion_numbers, restore_automatic_masks
from pipelines.segmentation.segmenter import Segmenter
from pipelines.study.model import Study, TumorSegmentation
from pipelines.study.series_selection import is_axial
from pipelines.views import render_views

# A T2 that covers a smaller fraction of the mask would underestimate the tumor.
MIN_COVERAGE_FRACTION = 0.95
SEG_INSTRUCTION = "Outline the tumour on the axial T2 and send the SEG."


class _RectalMasks(NamedTuple):
    t2: LazyVolume
    image: Volume
    lesion_masks: list[LesionMask]
    # The masks of each other reader.
    masks_by_reader: list[list[Volume]]
    notes: list[str]


def run_pipeline(study: Study, request: AnalysisRequest) -> AnalysisResult:
    segmenter = None if study.tumor_segmentations else select_segmenter(request.settings, "rectum")
    t2, image, lesion_masks, masks_by_reader, mask_notes = (
        _segment_t2(study, segmenter) if segmenter else _load_seg_masks(study, request)
    )
    masks = {lesion_mask.tracking_uid: lesion_mask.mask for lesion_mask in lesion_masks}
    measured = [_measure_lesion(lesion_mask, image) for lesion_mask in lesion_masks]
    accepted = remove_rejected(measured, request.corrections)
    confident = (lesion for lesion in accepted if not lesion.low_confidence)
    index_lesion = find_nearest_lesion(accepted, request.corrections.index) or next(confident, None)
    lesions = []
    lesion_numbers = assign_lesion_numbers([lesion.number for lesion in accepted])
    for lesion_number, lesion in zip(lesion_numbers, accepted, strict=True):
        mask = masks[lesion.tracking_uid]
        other_masks = [
            other
            for reader_masks in masks_by_reader
            if (other := find_best_matching_mask(mask, reader_masks))
        ]
        other_masks += perturb_mask(mask, image.grid, request.perturbation_count)
        update = {
            "number": lesion_number,
            "is_index": lesion is index_lesion,
            "low_confidence": lesion.low_confidence and lesion is not index_lesion,
            "suspicious": lesion is index_lesion or not lesion.low_confidence,
            "features": _extract_t2_features(request, image, mask),
            "other_readers": tuple(
                _extract_t2_features(request, image, other) for other in other_masks
            ),
        }
        lesions.append(lesion.model_copy(update=update))

    notes = [*study.notes, *mask_notes]
    findings = create_initial_findings(study, RECTAL_MRI.name).model_copy(
        update={
            "references": (t2.reference,),
            "lesions": tuple(lesions),
            "notes": tuple(notes),
            "segmenter": segmenter and segmenter.card.identity,
            "rejected_count": len(measured) - len(accepted),
        }
    )
    return AnalysisResult(findings.model_copy(update={"views": render_views(findings, 0, image)}))


def _segment_t2(study: Study, segmenter: Segmenter) -> _RectalMasks:
    t2 = next(filter(is_axial, study.t2))
    image = t2.load()
    maps = segmenter.predict_probabilities(lambda _, grid: resample_image(image, grid), image.grid)
    lesion_masks = sorted(
        detect_lesions(maps["tumor"], image.grid, segmenter.card, study.uid),
        key=lambda lesion: (lesion.is_low_confidence, -compute_volume_ml(lesion.mask)),
    )
    # These patients have a known tumor, so finding none must not read as a negative result.
    if all(lesion.is_low_confidence for lesion in lesion_masks):
        result = "only findings of low confidence" if lesion_masks else "no tumour"
        raise NotAssessedError(f"{segmenter.card.identity} found {result}. {SEG_INSTRUCTION}")
    notes = [segmenter.card.identity.note, _format_series_note(t2)]
    return _RectalMasks(t2, image, lesion_masks, [], notes)


def _load_seg_masks(study: Study, request: AnalysisRequest) -> _RectalMasks:
    seg, t2 = _select_seg_and_t2(study)
    image = t2.load()
    lesion_masks = extract_lesion_masks(seg, image, study.uid)
    if not seg.is_reference:
        lesion_masks = restore_automatic_masks(lesion_masks, (), image.grid)
    if not lesion_masks:
        raise NotAssessedError("The tumour SEG's outline is smaller than the T2 voxels.")
    masks_by_reader = _load_other_reader_masks(study, seg, t2, image) if request.all_readers else []
    notes = [seg.note, _format_series_note(t2)]
    if seg.series_uid != t2.reference.series_uid:
        notes.append("They were drawn on another series and carried to this one.")
    return _RectalMasks(t2, image, lesion_masks, masks_by_reader, notes)


def _select_seg_and_t2(study: Study) -> tuple[TumorSegmentation, LazyVolume]:
    """Return the highest-ranked SEG, and its source axial T2 or another that covers it.

    There is no fallback to an older SEG, because its masks are superseded.
    """
    seg = min(
        study.tumor_segmentations,
        key=lambda seg: (not seg.is_manual, seg.source_role not in ("t2", None)),
    )
    if not _has_only_final_segments(seg):
        raise NotAssessedError(
            f"A box or seed will not do for a finished outline. {SEG_INSTRUCTION}"
        )
    masks = [mask for segment in seg.segments if (mask := segment.load()).array.any()]
    if not masks:
        raise NotAssessedError(f"The tumour SEG is empty. {SEG_INSTRUCTION}")
    for t2 in sorted(study.t2, key=lambda t2: t2.reference.series_uid != seg.series_uid):
        if (
            is_axial(t2)
            and t2.reference.frame_of_reference_uid == seg.frame_of_reference_uid
            and all(
                compute_coverage_fraction(mask, t2.grid) >= MIN_COVERAGE_FRACTION for mask in masks
            )
        ):
            return seg, t2
    raise NotAssessedError(f"The tumour SEG does not lie within an axial T2. {SEG_INSTRUCTION}")


def _has_only_final_segments(seg: TumorSegmentation) -> bool:
    """Return whether no segment is rough; thresholding cannot refine one on rectal T2."""
    return all(segment.kind == "outline" for segment in seg.segments)


def _measure_lesion(lesion_mask: LesionMask, image: Volume) -> Lesion:
    mask = lesion_mask.mask
    return Lesion(
        number=lesion_mask.number or 0,
        tracking_uid=lesion_mask.tracking_uid,
        source=lesion_mask.source,
        confidence=lesion_mask.confidence,
        low_confidence=lesion_mask.is_low_confidence,
        centre_lps_mm=compute_centroid_lps_mm(mask),
        volume_ml=compute_volume_ml(mask),
        diameter_mm=compute_diameter_mm(mask),
        measurements={
            "length_mm": compute_length_mm(mask),
            "largest_area_mm2": compute_largest_area_mm2(mask),
        },
        outline=pack_mask(mask, image.grid, 0),
    )


def _extract_t2_features(
    request: AnalysisRequest, image: Volume, mask: Volume
) -> dict[str, FeatureValues]:
    if not request.features:
        return {}
    # PyRadiomics is slow to import, and many sites' models need no features.
    from pipelines.features.extraction import extract_features

    return extract_features(
        request.features, {"t2": RegionOfInterest(image, mask)}, request.settings
    )


def _load_other_reader_masks(
    study: Study, selected_seg: TumorSegmentation, t2: LazyVolume, image: Volume
) -> list[list[Volume]]:
    return [
        [lesion_mask.mask for lesion_mask in extract_lesion_masks(seg, image, study.uid)]
        for seg in study.tumor_segmentations
        if seg is not selected_seg
        and _has_only_final_segments(seg)
        and seg.is_manual == selected_seg.is_manual
        and seg.source_role in (selected_seg.source_role, "t2", None)
        and seg.frame_of_reference_uid == t2.reference.frame_of_reference_uid
    ]


def _format_series_note(t2: LazyVolume) -> str:
    reference = t2.reference
    series_name = format_series_name(reference.series_number, reference.series_uid)
    return f"They were measured on {series_name} ({reference.description})."
