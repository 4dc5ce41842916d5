"""Mask propagation from the DCE to T2, ADC and PET. Only masks are resampled, never images."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipelines.dicom.geometry import LazyVolume
from pipelines.errors import NotAssessedError
from pipelines.imaging.morphology import (
    compute_coverage_fraction,
    compute_overlap_fraction,
    resample_mask,
)
from pipelines.imaging.resampling import (
    create_aligned_grid,
    get_corner_points,
    get_slices_around_points,
)
from pipelines.imaging.volume import Grid, Volume
from pipelines.registration.translation import refine_translation, search_translation
from pipelines.segmentation.breast_tumors import DceScan, SegmentedTumor
from pipelines.segmentation.seg_lesions import LesionMask, extract_lesion_masks
from pipelines.study.model import Study

SequenceRole = Literal["t2", "adc", "pet"]

# Registration uses this margin around the mask.
REGISTRATION_MARGIN_MM = 25
MIN_COVERAGE_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class PropagatedMask:
    image: Volume
    # Defined on a crop of the image's grid.
    mask: Volume
    # True when the mask comes from a SEG drawn on this sequence.
    is_drawn: bool = False


class MaskPropagator:
    """Propagates masks to a study's other sequences, which are loaded lazily."""

    def __init__(self, study: Study) -> None:
        self._study = study
        pet = () if study.pet is None else (study.pet,)
        self._volumes_by_role: dict[SequenceRole, tuple[LazyVolume, ...]] = {
            "t2": study.t2,
            "adc": study.adc,
            "pet": pet,
        }
        self._images: dict[LazyVolume, Volume] = {}
        self._drawn_masks: dict[LazyVolume, list[LesionMask]] = {}
        self._results: dict[tuple[SegmentedTumor, SequenceRole], PropagatedMask | str] = {}
        self._max_translation_mm: dict[SequenceRole, float] = {}

    def has_sequence(self, role: SequenceRole) -> bool:
        return bool(self._volumes_by_role[role])

    def propagate_tumor(self, tumor: SegmentedTumor, role: SequenceRole) -> PropagatedMask | None:
        """Return the mask of `tumor` drawn on sequence `role`, or propagated from the DCE."""
        if (tumor, role) not in self._results:
            self._results[tumor, role] = self._try_propagate(tumor.mask, tumor.scan, role, tumor)
        result = self._results[tumor, role]
        return result if isinstance(result, PropagatedMask) else None

    def get_failure_reason(self, tumor: SegmentedTumor, role: SequenceRole) -> str:
        self.propagate_tumor(tumor, role)
        result = self._results[tumor, role]
        return result if isinstance(result, str) else ""

    def propagate_mask(
        self, mask: Volume, scan: DceScan, role: SequenceRole
    ) -> PropagatedMask | None:
        """Propagate the part of `mask`, such as the FGT, that sequence `role` covers."""
        result = self._try_propagate(mask, scan, role, None) if mask.array.any() else ""
        return result if isinstance(result, PropagatedMask) else None

    def build_notes(self, numbers_by_tumor: Mapping[SegmentedTumor, int]) -> list[str]:
        translation_notes = [
            f"Outlines were moved by up to {distance_mm:.1f} mm to match the {role.upper()} images."
            for role, distance_mm in self._max_translation_mm.items()
        ]
        return translation_notes + [
            f"{role.upper()} was left out for lesion {numbers_by_tumor[tumor]}. {result}"
            for (tumor, role), result in self._results.items()
            if isinstance(result, str) and self.has_sequence(role) and tumor in numbers_by_tumor
        ]

    def _try_propagate(
        self, mask: Volume, scan: DceScan, role: SequenceRole, tumor: SegmentedTumor | None
    ) -> PropagatedMask | str:
        """Return an error as a reason, so that it withholds only this sequence's values."""
        try:
            return self._propagate(mask, scan, role, tumor)
        except NotAssessedError as error:
            return str(error)

    def _propagate(
        self, mask: Volume, scan: DceScan, role: SequenceRole, tumor: SegmentedTumor | None
    ) -> PropagatedMask:
        name, volumes = role.upper(), self._volumes_by_role[role]
        if not volumes:
            raise NotAssessedError(f"The study has no {name} images.")
        for volume in volumes:
            if (
                tumor
                and _has_same_frame_of_reference(volume, scan)
                and (drawn_mask := self._find_drawn_mask(volume, tumor))
            ):
                return PropagatedMask(self._load_image(volume), drawn_mask, is_drawn=True)
        volume = max(
            volumes,
            key=lambda candidate: (
                _has_same_frame_of_reference(candidate, scan),
                compute_coverage_fraction(mask, candidate.grid),
            ),
        )
        translation = self._estimate_translation(mask, scan, volume)
        if translation is None:
            raise NotAssessedError(
                f"The {name} shares no frame of reference with the DCE and does not match it."
            )
        affine = mask.grid.affine.copy()
        affine[:3, 3] += translation
        translated = Volume(mask.array, Grid(mask.grid.shape, affine))
        if tumor and compute_coverage_fraction(translated, volume.grid) < MIN_COVERAGE_FRACTION:
            raise NotAssessedError(f"The {name} images do not cover the lesion.")
        if (propagated := resample_mask(translated, volume.grid)) is None:
            raise NotAssessedError(f"The lesion is smaller than the {name} voxels.")
        if tumor and translation.any():
            self._max_translation_mm[role] = max(
                self._max_translation_mm.get(role, 0), float(np.linalg.norm(translation))
            )
        return PropagatedMask(self._load_image(volume), propagated)

    def _load_image(self, volume: LazyVolume) -> Volume:
        if volume not in self._images:
            self._images[volume] = volume.load()
        return self._images[volume]

    def _estimate_translation(
        self, mask: Volume, scan: DceScan, volume: LazyVolume
    ) -> np.ndarray | None:
        grid = scan.registered_dce.grid
        corner_points = get_corner_points(mask.grid.crop(mask.get_bounding_box()))
        context = grid.crop(get_slices_around_points(grid, corner_points, REGISTRATION_MARGIN_MM))
        spacing = max(2.0, float(volume.grid.spacing.min()))
        region = scan.registered_dce.resample_phase(
            scan.registered_dce.dce.early_index,
            create_aligned_grid(get_corner_points(context), spacing),
        )
        if _has_same_frame_of_reference(volume, scan):
            return refine_translation(region, self._load_image(volume))
        return search_translation(scan.anatomy.early, region, self._load_image(volume))

    def _find_drawn_mask(self, volume: LazyVolume, tumor: SegmentedTumor) -> Volume | None:
        if volume not in self._drawn_masks:
            self._drawn_masks[volume] = [
                lesion_mask
                for seg in self._study.tumor_segmentations
                if seg.series_uid == volume.reference.series_uid and seg.source_role != "dce"
                for lesion_mask in extract_lesion_masks(
                    seg, self._load_image(volume), self._study.uid
                )
                if not lesion_mask.is_refined
            ]
        matches = (
            lesion_mask.mask
            for lesion_mask in self._drawn_masks[volume]
            if (lesion_mask.source == "seg" or tumor.source != "seg")
            and max(
                compute_overlap_fraction(lesion_mask.mask, tumor.mask),
                compute_overlap_fraction(tumor.mask, lesion_mask.mask),
            )
            > 0.25
        )
        return next(matches, None)


def _has_same_frame_of_reference(volume: LazyVolume, scan: DceScan) -> bool:
    frame_uid = volume.reference.frame_of_reference_uid
    return bool(frame_uid) and frame_uid == scan.frame_of_reference_uid
