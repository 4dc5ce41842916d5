"""Evaluation of one study: its analysis without the reference mask, against the one with it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from pipelines.analysis import analyze_study
from pipelines.evaluation import metrics
from pipelines.evaluation.overlay import render_overlay
from pipelines.findings import Findings, FrozenRecord, Lesion, View
from pipelines.imaging.morphology import resample_mask
from pipelines.imaging.packing import create_reference_grid, unpack_mask
from pipelines.imaging.volume import Volume
from pipelines.options import AnalysisRequest
from pipelines.study.model import Study

SIZE_NAMES = ("diameter_mm", "extent_mm", "volume_ml", "ftv_ml")
# A reference this wide whose slices are mostly isolated was probably drawn on some slices only.
MIN_SPARSE_DIAMETER_MM = 15


class LesionMatch(FrozenRecord):
    """An automatic lesion, and the reference lesions that it detects."""

    confidence: float
    suspicious: bool
    # Indices of reference lesions; empty for a false positive.
    detected: tuple[int, ...]


class CaseEvaluation(FrozenRecord):
    status: Literal["ok", "no-reference", "not-assessed", "failed"]
    reason: str = ""
    # By column of cases.csv. A metric that is undefined for this case is absent.
    metrics: dict[str, int | float] = Field(default_factory=dict)
    # None unless the reference is complete, so that every other lesion is a false positive.
    matches: tuple[LesionMatch, ...] | None = None
    views: tuple[View, ...] = ()


def evaluate_study(
    study: Study, request: AnalysisRequest, is_partial: bool = False
) -> tuple[Findings, CaseEvaluation]:
    """Return the automatic findings of `study`, and their agreement with its tumor SEG or mask.

    If `is_partial`, the reference is known only on the slices where it is not empty.
    """
    blinded = replace(study, tumor_segmentations=(), masked_images={})
    automatic = analyze_study(blinded, request).findings
    reference = _analyze_reference(study, request)
    is_assessed = automatic.priority != "not-assessed"
    if isinstance(reference, str):
        if not is_assessed:
            return automatic, CaseEvaluation(status="not-assessed", reason=automatic.reason)
        comparison = _MaskComparison(automatic, automatic.model_copy(update={"lesions": ()}))
        return automatic, CaseEvaluation(
            status="no-reference",
            reason=reference,
            metrics=_describe_findings(automatic),
            views=comparison.render_views(study),
        )
    comparison = _MaskComparison(automatic, reference, is_partial)
    values = _describe_findings(automatic) | comparison.compute_overlap_metrics()
    if not is_partial:
        values |= comparison.count_lesions() | _compare_sizes(automatic, reference)
    return automatic, CaseEvaluation(
        # A study that has a tumor and is not assessed counts as a miss.
        status="ok" if is_assessed else "not-assessed",
        reason=comparison.get_sparsity_warning() if is_assessed else automatic.reason,
        metrics=values,
        matches=None if is_partial else tuple(comparison.matches.values()),
        views=comparison.render_views(study),
    )


def _analyze_reference(study: Study, request: AnalysisRequest) -> Findings | str:
    """Return findings that have only the reference's lesions, or the reason that there are none."""
    if not study.tumor_segmentations:
        return "The study has no tumour SEG or mask."
    manual = [seg for seg in study.tumor_segmentations if seg.is_manual]
    segs = [
        replace(seg, is_manual=True, is_reference=True)
        for seg in manual or study.tumor_segmentations
    ]
    if any(segment.kind == "rough" for segment in segs[0].segments):
        return "A box or seed is not a reference mask."
    findings = analyze_study(replace(study, tumor_segmentations=tuple(segs)), request).findings
    if findings.priority == "not-assessed":
        return findings.reason
    lesions = tuple(lesion for lesion in findings.lesions if lesion.source == "seg")
    if not lesions and any(segment.load().array.any() for segment in segs[0].segments):
        return "The reference mask does not lie on the images that are segmented."
    return findings.model_copy(update={"lesions": lesions})


def _describe_findings(findings: Findings) -> dict[str, int | float]:
    values: dict[str, int | float] = {
        "lesion_count": len(findings.lesions),
        "suspicious_count": sum(lesion.suspicious for lesion in findings.lesions),
    }
    if lesion := findings.index_lesion:
        values |= _get_sizes(lesion)
        values |= zip(("index_x_mm", "index_y_mm", "index_z_mm"), lesion.centre_lps_mm, strict=True)
    return values


def _get_sizes(lesion: Lesion) -> dict[str, float]:
    sizes = lesion.measurements | {"diameter_mm": lesion.diameter_mm, "volume_ml": lesion.volume_ml}
    return {name: sizes[name] for name in SIZE_NAMES if name in sizes}


def _compare_sizes(automatic: Findings, reference: Findings) -> dict[str, float]:
    """Return the sizes of the reference's largest lesion, and the index lesion's signed errors."""
    expected = _get_sizes(reference.lesions[0]) if reference.lesions else {}
    actual = _get_sizes(automatic.index_lesion) if automatic.index_lesion else {}
    return {f"reference_{name}": value for name, value in expected.items()} | {
        get_error_column(name): actual[name] - expected[name] for name in expected.keys() & actual
    }


def get_error_column(size_name: str) -> str:
    """Return the name of the error of `size_name`: diameter_mm gives diameter_error_mm."""
    return size_name.replace("_", "_error_", 1)


class _MaskComparison:
    """The automatic and reference masks of one study, on the reference's grids."""

    def __init__(self, automatic: Findings, reference: Findings, is_partial: bool = False) -> None:
        self._automatic, self._reference, self._is_partial = automatic, reference, is_partial
        self._grids = [create_reference_grid(volume) for volume in reference.references]
        # Each mask is paired with the index of its grid.
        self._reference_masks = [
            (lesion.outline.reference, unpack_mask(lesion.outline, reference.references))
            for lesion in reference.lesions
        ]
        self._truth = self._merge_masks(self._reference_masks)
        self._masks: dict[int, tuple[int, Volume]] = {}
        for lesion in automatic.lesions:
            grid_index = lesion.outline.reference
            mask = unpack_mask(lesion.outline, automatic.references)
            # A rectal reference may be drawn on another T2 than the one that is segmented.
            if resampled := resample_mask(mask, self._grids[grid_index]):
                self._masks[lesion.number] = grid_index, resampled
        self.matches = {lesion.number: self._match_lesion(lesion) for lesion in automatic.lesions}

    def compute_overlap_metrics(self) -> dict[str, int | float]:
        if not self._truth:
            return {}
        suspicious = [lesion for lesion in self._automatic.lesions if lesion.suspicious]
        hits = [lesion for lesion in suspicious if self.matches[lesion.number].detected]
        index_lesions = [lesion for lesion in self._automatic.lesions if lesion.is_index]
        values: dict[str, int | float] = {
            "dice": metrics.compute_dice(self._get_scored_masks(suspicious), self._truth),
            "index_dice": metrics.compute_dice(self._get_scored_masks(index_lesions), self._truth),
            "index_detected": int(any(self.matches[one.number].detected for one in index_lesions)),
            "tumor_detected": int(bool(hits)),
        }
        hit_masks = self._get_scored_masks(hits)
        if distance := metrics.compute_surface_distance(hit_masks, self._truth, self._is_partial):
            values |= {"surface_distance_mm": distance.mean_mm}
            values |= {"hausdorff_95_mm": distance.percentile_95_mm}
        return values

    def count_lesions(self) -> dict[str, int | float]:
        suspicious = [match.detected for match in self.matches.values() if match.suspicious]
        return {
            "false_positive_count": suspicious.count(()),
            "reference_lesion_count": len(self._reference_masks),
            "detected_lesion_count": len(set().union(*suspicious)),
        }

    def get_sparsity_warning(self) -> str:
        if self._is_partial or not self._truth:
            return ""
        occupancies = [mask.array.any(axis=(1, 2)) for mask in self._truth]
        adjacent_count = sum(int((used[1:] & used[:-1]).sum()) for used in occupancies)
        is_sparse = 2 * adjacent_count < sum(int(used.sum()) for used in occupancies)
        if is_sparse and self._reference.lesions[0].diameter_mm >= MIN_SPARSE_DIAMETER_MM:
            return "The reference has isolated slices. If only those were drawn, use --partial."
        return ""

    def render_views(self, study: Study) -> tuple[View, ...]:
        """Render the reference, the most prominent lesion elsewhere, and the study's MIPs."""
        targets = [("Reference", *target) for target in self._reference_masks[:1]]
        unmatched = [
            lesion
            for lesion in self._automatic.lesions
            if lesion.number in self._masks and not self.matches[lesion.number].detected
            if lesion.is_index or (lesion.suspicious and not self._is_partial)
        ]
        if unmatched:
            lesion = max(unmatched, key=lambda lesion: lesion.is_index)
            title = "Index lesion" if lesion.is_index else f"False positive: lesion {lesion.number}"
            targets.append((title, *self._masks[lesion.number]))
        volumes = [*(dce.early_volume for dce in study.dce), *study.t2]
        volumes += study.masked_images.values()
        views = []
        for title, grid_index, focus in targets:
            reference = self._reference.references[grid_index]
            image = next(volume for volume in volumes if volume.reference == reference).load()
            groups = (
                self._reference_masks,
                self._select_masks(one for one in self._automatic.lesions if one.suspicious),
                self._select_masks(one for one in self._automatic.lesions if not one.suspicious),
            )
            masks = ([mask for index, mask in group if index == grid_index] for group in groups)
            views.append(render_overlay(title, image, focus, *masks))
        return (*views, *(view for view in self._automatic.views if view.kind == "mip"))

    def _match_lesion(self, lesion: Lesion) -> LesionMatch:
        detected: tuple[int, ...] = ()
        for mask in self._get_scored_masks([lesion]):
            overlapped = {
                index: reference_mask
                for index, (_, reference_mask) in enumerate(self._reference_masks)
                if metrics.compute_intersection_ml(mask, [reference_mask])
            }
            if metrics.is_hit(mask, list(overlapped.values())):
                detected = tuple(overlapped)
        confidence = float(lesion.suspicious) if lesion.confidence is None else lesion.confidence
        return LesionMatch(confidence=confidence, suspicious=lesion.suspicious, detected=detected)

    def _select_masks(self, lesions: Iterable[Lesion]) -> list[tuple[int, Volume]]:
        return [self._masks[lesion.number] for lesion in lesions if lesion.number in self._masks]

    def _get_scored_masks(self, lesions: Iterable[Lesion]) -> list[Volume]:
        """Return the union of `lesions` on each grid, where the reference is known."""
        masks = self._select_masks(lesions)
        if self._is_partial:
            masks = [
                (index, metrics.restrict_to_slices(mask, reference_mask))
                for index, mask in masks
                for reference_index, reference_mask in self._reference_masks
                if reference_index == index
            ]
        return self._merge_masks(masks)

    def _merge_masks(self, masks: Sequence[tuple[int, Volume]]) -> list[Volume]:
        groups = [
            [mask for index, mask in masks if index == grid_index]
            for grid_index in range(len(self._grids))
        ]
        return metrics.merge_by_grid(groups, self._grids)
