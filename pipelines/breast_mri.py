"""The breast DCE-MRI pipeline: motion correction, segmentation, measurements and features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pipelines.catalog import BREAST_MRI, PipelineName
from pipelines.findings import FeatureValues, Findings, Lesion, View
from pipelines.imaging.morphology import merge_masks
from pipelines.imaging.perturbation import perturb_mask
from pipelines.imaging.resampling import get_bounding_slices
from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.kinetic_overlay import compute_kinetic_overlay
from pipelines.measurements.birads import assess_breasts, describe_lesions
from pipelines.measurements.kinetics import compute_kinetic_map
from pipelines.measurements.lesions import compute_total_ftv_ml, measure_lesion, rank_lesions
from pipelines.options import AnalysisRequest
from pipelines.registration.dce import load_registered_dce
from pipelines.result import AnalysisResult, create_initial_findings
from pipelines.segmentation.breast_tumors import (
    DceScan,
    SegmentedTumor,
    confirm_tumor,
    find_other_reader_tumors,
    find_tumors,
    remove_duplicates,
)
from pipelines.segmentation.corrections import remove_rejected
from pipelines.segmentation.propagation import MaskPropagator
from pipelines.segmentation.registry import select_segmenter
from pipelines.segmentation.seg_review import assign_lesion_numbers
from pipelines.study.model import Study
from pipelines.study.positioning import check_positioning
from pipelines.views import render_views

# Margin around a lesion for the image filters of a feature set.
FILTER_MARGIN_MM = 30

RegionOverrides = Callable[[SegmentedTumor], Mapping[str, RegionOfInterest]]


@dataclass(frozen=True, eq=False)
class SegmentedStudy:
    """A study whose lesions are segmented but not yet measured."""

    study: Study
    request: AnalysisRequest
    scans: tuple[DceScan, ...]
    # In the order of `Findings.lesions`.
    tumors: tuple[SegmentedTumor, ...]
    propagator: MaskPropagator
    notes: tuple[str, ...]
    rejected_count: int

    @cached_property
    def numbers_by_tumor(self) -> dict[SegmentedTumor, int]:
        numbers = assign_lesion_numbers([tumor.number for tumor in self.tumors])
        return dict(zip(self.tumors, numbers, strict=True))


def run_pipeline(study: Study, request: AnalysisRequest) -> AnalysisResult:
    segmented = segment_study(study, request)
    return build_result(
        segmented,
        [characterize_lesion(segmented, tumor) for tumor in segmented.tumors],
        BREAST_MRI.name,
    )


def segment_study(study: Study, request: AnalysisRequest) -> SegmentedStudy:
    scans, detected, notes = [], [], list(study.notes)
    segmenter = select_segmenter(request.settings, "breast")
    for reference_index, dce in enumerate(study.dce):
        registered_dce = load_registered_dce(dce, request.settings.correct_motion)
        notes += check_positioning(
            registered_dce.phases[0],
            registered_dce.early,
            check_coverage=not study.tumor_segmentations,
        )
        scan, tumors = find_tumors(study, reference_index, registered_dce, segmenter)
        scans.append(scan)
        detected += tumors
        notes += [*dce.notes, *registered_dce.notes, *scan.notes]
        notes += [scan.segmenter.note] if scan.segmenter else []
    detected = remove_duplicates(detected)
    accepted = remove_rejected(detected, request.corrections)
    accepted = confirm_tumor(accepted, request.corrections.index)
    return SegmentedStudy(
        study,
        request,
        tuple(scans),
        tuple(accepted),
        MaskPropagator(study),
        tuple(notes),
        rejected_count=len(detected) - len(accepted),
    )


def characterize_lesion(
    segmented: SegmentedStudy, tumor: SegmentedTumor, get_regions: RegionOverrides = lambda _: {}
) -> Lesion:
    """Measure `tumor` and extract features; `get_regions` overrides its region by role."""
    lesion = measure_lesion(tumor, segmented.numbers_by_tumor[tumor], segmented.propagator)
    if not segmented.request.features:
        return lesion
    other_reader_tumors = (
        find_other_reader_tumors(segmented.study, tumor) if segmented.request.all_readers else []
    )
    other_reader_tumors += [
        replace(tumor, mask=mask)
        for mask in perturb_mask(
            tumor.mask, tumor.scan.registered_dce.grid, segmented.request.perturbation_count
        )
    ]
    update = {
        "features": _extract_tumor_features(segmented, tumor, get_regions(tumor)),
        "other_readers": tuple(
            _extract_tumor_features(segmented, other, get_regions(other))
            for other in other_reader_tumors
        ),
    }
    return lesion.model_copy(update=update)


def _extract_tumor_features(
    segmented: SegmentedStudy, tumor: SegmentedTumor, overrides: Mapping[str, RegionOfInterest]
) -> dict[str, FeatureValues]:
    # PyRadiomics is slow to import, and many sites' models need no features.
    from pipelines.features.extraction import extract_features
    from pipelines.features.sets import get_required_roles, select_subtraction_phase

    registered_dce = tumor.scan.registered_dce
    regions = {"dce": RegionOfInterest(registered_dce.early, tumor.mask), **overrides}
    required_roles = get_required_roles(segmented.request.features) - set(regions)
    if "subtraction" in required_roles:
        box = get_bounding_slices(tumor.mask.grid, registered_dce.grid, FILTER_MARGIN_MM)
        phase_index = select_subtraction_phase(
            [phase.seconds for phase in registered_dce.dce.phases]
        )
        regions["subtraction"] = RegionOfInterest(
            registered_dce.compute_subtraction(phase_index, registered_dce.grid.crop(box)),
            tumor.mask,
        )
    for role in ("t2", "adc", "pet"):
        if role in required_roles and (
            propagated := segmented.propagator.propagate_tumor(tumor, role)
        ):
            regions[role] = RegionOfInterest(propagated.image, propagated.mask)
    return extract_features(segmented.request.features, regions, segmented.request.settings)


def build_result(
    segmented: SegmentedStudy,
    lesions: Sequence[Lesion],
    pipeline: PipelineName,
    notes: Sequence[str] = (),
    pet: Volume | None = None,
) -> AnalysisResult:
    """Build the result from `lesions`, in the order of `segmented.tumors`.

    If `pet` is given, its MIP is added to the views.
    """
    settings = segmented.request.settings
    references = tuple(dce.early_volume.reference for dce in segmented.study.dce)
    confident_tumors = [tumor for tumor in segmented.tumors if not tumor.is_low_confidence]
    measurements = {"total_ftv_ml": compute_total_ftv_ml(confident_tumors)}
    if settings.correct_motion:
        measurements["motion_mm"] = max(scan.registered_dce.motion_mm for scan in segmented.scans)
    described = describe_lesions(segmented.tumors, lesions)
    ranked = rank_lesions(segmented.tumors, described, segmented.request.corrections.index)
    nodes = [node for scan in segmented.scans for node in scan.lymph_nodes]
    propagation_notes = segmented.propagator.build_notes(segmented.numbers_by_tumor)
    update = {
        "references": references,
        "segmenter": next(filter(None, (scan.segmenter for scan in segmented.scans)), None),
        "searches": tuple(scan.search for scan in segmented.scans),
        "lesions": ranked,
        "breasts": assess_breasts(segmented.scans, segmented.tumors, ranked),
        "rejected_count": segmented.rejected_count,
        "lymph_nodes": tuple(sorted(nodes, key=lambda node: -node.short_axis_mm)),
        "measurements": measurements,
        "notes": tuple(dict.fromkeys([*segmented.notes, *propagation_notes, *notes])),
    }
    findings = create_initial_findings(segmented.study, pipeline).model_copy(update=update)
    subtractions = {
        scan.reference_index: scan.registered_dce.compute_subtraction(
            scan.registered_dce.dce.early_index, scan.registered_dce.grid
        )
        for scan in segmented.scans
        if settings.always_subtract or references[scan.reference_index].shares_series
    }
    return AnalysisResult(
        findings.model_copy(update={"views": _render_scan_views(segmented, findings, pet)}),
        subtractions,
        dict(_iter_kinetic_overlays(segmented)) if segmented.request.with_kinetic_overlays else {},
    )


def _iter_kinetic_overlays(segmented: SegmentedStudy) -> Iterator[tuple[int, Volume]]:
    for scan in segmented.scans:
        masks = [tumor.mask for tumor in segmented.tumors if tumor.scan is scan]
        region = merge_masks([scan.anatomy.breasts, *masks], scan.anatomy.breasts.grid)
        if overlay := compute_kinetic_overlay(scan.registered_dce, region):
            yield scan.reference_index, overlay


def _render_scan_views(
    segmented: SegmentedStudy, findings: Findings, pet: Volume | None
) -> tuple[View, ...]:
    """Render the views of each acquisition, starting with the index lesion's."""
    index_tumors = [
        tumor
        for tumor, lesion in zip(segmented.tumors, findings.lesions, strict=True)
        if lesion.is_index
    ]
    ordered_tumors = [*index_tumors, *segmented.tumors]
    views: list[View] = []
    for scan in dict.fromkeys([*(tumor.scan for tumor in ordered_tumors), *segmented.scans]):
        views += render_views(
            findings,
            scan.reference_index,
            scan.registered_dce.early,
            subtraction=scan.overview,
            kinetics={
                lesion.number: compute_kinetic_map(scan.registered_dce, tumor.mask)
                for tumor, lesion in zip(segmented.tumors, findings.lesions, strict=True)
                if tumor.scan is scan
            },
            pet=None if views else pet,
        )
    return tuple(views)
