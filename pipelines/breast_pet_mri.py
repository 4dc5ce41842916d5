"""The breast PET/MRI pipeline: breast MRI plus uptake, diffusion and perfusion."""

from contextlib import suppress
from functools import cache

import numpy as np
from scipy import ndimage

from pipelines import breast_mri
from pipelines.catalog import BREAST_PET_MRI
from pipelines.errors import NotAssessedError
from pipelines.features.base import ValuesOrReasons
from pipelines.findings import Lesion, Side
from pipelines.imaging.morphology import get_mask_points
from pipelines.imaging.volume import RegionOfInterest, Volume
from pipelines.measurements import diffusion, perfusion, pet
from pipelines.options import AnalysisRequest
from pipelines.result import AnalysisResult
from pipelines.segmentation.breast_tumors import DceScan, SegmentedTumor
from pipelines.segmentation.propagation import SequenceRole
from pipelines.study.model import Study

# Parenchyma is sampled at least this far from any lesion and from the nipple.
PARENCHYMA_MARGIN_MM = 15
MIN_PARENCHYMA_ML = 0.5


def run_pipeline(study: Study, request: AnalysisRequest) -> AnalysisResult:
    segmented = breast_mri.segment_study(study, request)
    quantifier = _PetMriQuantifier(segmented)
    lesions = []
    for tumor in segmented.tumors:
        results = (
            quantifier.measure_uptake(tumor)
            | quantifier.measure_diffusion(tumor)
            | quantifier.measure_perfusion(tumor)
            | quantifier.measure_parenchyma(tumor.scan, tumor.side)
        )
        lesions.append(
            _add_measurements(
                breast_mri.characterize_lesion(segmented, tumor, quantifier.get_regions), results
            )
        )
    return breast_mri.build_result(
        segmented, lesions, BREAST_PET_MRI.name, quantifier.notes, quantifier.load_pet_image()
    )


def _add_measurements(lesion: Lesion, results: ValuesOrReasons) -> Lesion:
    reasons = {name: reason for name, reason in results.items() if isinstance(reason, str)}
    values = {name: value for name, value in results.items() if name not in reasons}
    update = {"measurements": lesion.measurements | values, "withheld": lesion.withheld | reasons}
    return lesion.model_copy(update=update)


class _PetMriQuantifier:
    """Measures the paper's quantitative parameters, caching values shared by lesions."""

    def __init__(self, segmented: breast_mri.SegmentedStudy) -> None:
        self.segmented = segmented
        self.propagator = segmented.propagator
        self.tracer = segmented.study.pet_tracer
        self.notes = [f"PET tracer: {self.tracer.name or 'not stated'}."]
        self.measure_parenchyma = cache(self._compute_parenchyma_means)
        self._get_uptake = cache(self._compute_uptake)
        self._get_breast_mask = cache(
            lambda scan: self.propagator.propagate_mask(scan.anatomy.breasts, scan, "pet")
        )
        self._get_arterial_input = cache(
            lambda scan: perfusion.find_arterial_input(scan.registered_dce, scan.anatomy.organs)
        )

    def load_pet_image(self) -> Volume | None:
        for tumor in self.segmented.tumors:
            if propagated := self.propagator.propagate_tumor(tumor, "pet"):
                return propagated.image
        with suppress(NotAssessedError):
            return self.segmented.study.pet.load() if self.segmented.study.pet else None
        return None

    def get_regions(self, tumor: SegmentedTumor) -> dict[str, RegionOfInterest]:
        propagated, uptake = self.propagator.propagate_tumor(tumor, "pet"), self._get_uptake(tumor)
        return (
            {"pet": RegionOfInterest(propagated.image, uptake.region)}
            if propagated and uptake
            else {}
        )

    def measure_uptake(self, tumor: SegmentedTumor) -> ValuesOrReasons:
        if (uptake := self._get_uptake(tumor)) is None:
            return dict.fromkeys(
                pet.UPTAKE_MEASUREMENTS, self.propagator.get_failure_reason(tumor, "pet")
            )
        if uptake.is_faint:
            self.notes.append(
                f"Lesion {self.segmented.numbers_by_tumor[tumor]} barely stands out on PET, "
                "so its metabolic volume is confined to its MRI outline."
            )
        if not self.tracer.is_fdg:
            return {**uptake.measurements, "tlg_g": pet.TLG_WITHHELD_REASON}
        return {**uptake.measurements}

    def _compute_uptake(self, tumor: SegmentedTumor) -> pet.PetUptake | None:
        if (propagated := self.propagator.propagate_tumor(tumor, "pet")) is None:
            return None
        neighbors = (
            other_tumor
            for other_tumor in self.segmented.tumors
            if pet.is_adjacent_lesion(tumor.mask, other_tumor.mask)
        )
        other_masks = [
            other.mask
            for other_tumor in neighbors
            if (other := self.propagator.propagate_tumor(other_tumor, "pet"))
        ]
        breasts = self._get_breast_mask(tumor.scan)
        return pet.measure_uptake(
            RegionOfInterest(propagated.image, propagated.mask),
            is_drawn=propagated.is_drawn,
            other_masks=other_masks,
            tissue_mask=breasts.mask if breasts else None,
        )

    def measure_diffusion(self, tumor: SegmentedTumor) -> ValuesOrReasons:
        if (propagated := self.propagator.propagate_tumor(tumor, "adc")) is None:
            return {"adc_darkest": self.propagator.get_failure_reason(tumor, "adc")}
        registered_dce, mask = tumor.scan.registered_dce, propagated.mask
        viable_mask = diffusion.compute_viable_mask(
            tumor.mask,
            registered_dce.compute_subtraction(registered_dce.dce.early_index, tumor.mask.grid),
        )
        necrotic_mask = Volume(tumor.mask.array & ~viable_mask.array, viable_mask.grid)
        if necrosis := self.propagator.propagate_mask(necrotic_mask, tumor.scan, "adc"):
            mask = Volume(mask.array & ~necrosis.mask.resample(mask.grid).array, mask.grid)
        min_adc = diffusion.compute_darkest_adc(RegionOfInterest(propagated.image, mask))
        return {"adc_darkest": min_adc or "Too little of the lesion enhances and has an ADC value."}

    def measure_perfusion(self, tumor: SegmentedTumor) -> ValuesOrReasons:
        registered_dce = tumor.scan.registered_dce
        result = perfusion.get_exclusion_reason(registered_dce.dce) or perfusion.measure_perfusion(
            registered_dce, tumor.mask, self._get_arterial_input(tumor.scan)
        )
        if isinstance(result, str):
            return dict.fromkeys(perfusion.PERFUSION_MEASUREMENTS, result)
        self.notes.append(self._get_arterial_input(tumor.scan).note)
        return {**result}

    def _compute_parenchyma_means(self, scan: DceScan, side: Side) -> ValuesOrReasons:
        fgt_mask = scan.anatomy.get_fgt_mask(side)
        tumor_points = [get_mask_points(other_tumor.mask) for other_tumor in self.segmented.tumors]
        points = np.concatenate([*tumor_points, [scan.anatomy.landmarks.nipples[side]]])
        indices = np.clip(
            np.rint(fgt_mask.grid.to_index(points)), 0, np.subtract(fgt_mask.grid.shape, 1)
        )
        is_unoccupied = np.ones(fgt_mask.grid.shape, dtype=bool)
        is_unoccupied[tuple(indices.astype(int).T)] = False
        is_distant = (
            ndimage.distance_transform_edt(is_unoccupied, fgt_mask.grid.spacing)
            >= PARENCHYMA_MARGIN_MM
        )
        normal_fgt = Volume(fgt_mask.array & is_distant, fgt_mask.grid)
        return {
            "suv_parenchyma": self._compute_masked_mean(normal_fgt, scan, "pet"),
            "adc_parenchyma": self._compute_masked_mean(normal_fgt, scan, "adc"),
        }

    def _compute_masked_mean(self, mask: Volume, scan: DceScan, role: SequenceRole) -> float | str:
        if not self.propagator.has_sequence(role):
            return f"The study has no {role.upper()} images."
        if propagated := self.propagator.propagate_mask(mask, scan, role):
            cropped = RegionOfInterest(propagated.image, propagated.mask).crop_to_mask()
            # Prefer the eroded mask, which avoids partial volume with fat at the FGT boundary.
            for sample_mask in (ndimage.binary_erosion(cropped.mask.array), cropped.mask.array):
                values = cropped.image.array[sample_mask & (cropped.image.array > 0)]
                if values.size * cropped.image.grid.voxel_volume_ml >= MIN_PARENCHYMA_ML:
                    return float(values.mean(dtype=float))
        return f"Too little normal parenchyma of this breast is in the {role.upper()} images."
