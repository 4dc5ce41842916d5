"""The pipeline of a manifest row that has a mask and only some images: sizes and features."""

from pipelines.catalog import PipelineName
from pipelines.errors import NotAssessedError
from pipelines.findings import FeatureValues, Lesion
from pipelines.imaging.morphology import compute_coverage_fraction, resample_mask
from pipelines.imaging.packing import pack_mask
from pipelines.imaging.perturbation import perturb_mask
from pipelines.imaging.size import compute_centroid_lps_mm, compute_diameter_mm, compute_volume_ml
from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.options import AnalysisRequest
from pipelines.result import AnalysisResult, create_initial_findings
from pipelines.segmentation.propagation import MIN_COVERAGE_FRACTION
from pipelines.segmentation.seg_lesions import extract_lesion_masks
from pipelines.study.model import Study
from pipelines.views import render_views


def run_pipeline(study: Study, request: AnalysisRequest, pipeline: PipelineName) -> AnalysisResult:
    """Measure the mask on its source image, and place it on the others by position."""
    (seg,) = study.tumor_segmentations
    images = {role: volume.load() for role, volume in study.masked_images.items()}
    source_volume = study.masked_images[str(seg.source_role)]
    image = images[str(seg.source_role)]
    lesions = tuple(
        Lesion(
            number=number,
            tracking_uid=lesion_mask.tracking_uid,
            source=lesion_mask.source,
            is_index=number == 1,
            side=study.masked_side,
            centre_lps_mm=compute_centroid_lps_mm(lesion_mask.mask),
            volume_ml=compute_volume_ml(lesion_mask.mask),
            diameter_mm=compute_diameter_mm(lesion_mask.mask),
            features=_extract_mask_features(request, images, lesion_mask.mask),
            other_readers=tuple(
                _extract_mask_features(request, images, mask)
                for mask in perturb_mask(lesion_mask.mask, image.grid, request.perturbation_count)
            ),
            outline=pack_mask(lesion_mask.mask, image.grid, 0),
        )
        for number, lesion_mask in enumerate(extract_lesion_masks(seg, image, study.uid), 1)
    )
    if not lesions:
        raise NotAssessedError("The mask is empty.")
    findings = create_initial_findings(study, pipeline).model_copy(
        update={"references": (source_volume.reference,), "lesions": lesions, "notes": study.notes}
    )
    return AnalysisResult(findings.model_copy(update={"views": render_views(findings, 0, image)}))


def _extract_mask_features(
    request: AnalysisRequest, images: dict[str, Volume], mask: Volume
) -> dict[str, FeatureValues]:
    if not request.features:
        return {}
    # PyRadiomics is slow to import.
    from pipelines.features.extraction import extract_features

    regions = {
        role: RegionOfInterest(image, resampled)
        for role, image in images.items()
        if compute_coverage_fraction(mask, image.grid) >= MIN_COVERAGE_FRACTION
        and (resampled := resample_mask(mask, image.grid))
    }
    return extract_features(request.features, regions, request.settings)
