"""Generation, analysis and perturbation of breast studies for the CAD tests."""

from dataclasses import replace

import numpy as np

from node.demo.breast import BreastStudy, write_breast_study
from pipelines.analysis import analyze_study
from pipelines.imaging.packing import unpack_mask
from pipelines.imaging.volume import Grid, Volume
from pipelines.options import AnalysisRequest
from pipelines.study.reader import read_study


def generate_breast_study(directory, **spec):
    """Write a synthetic study and return it with its parsed `Study`."""
    generated = write_breast_study(directory, BreastStudy(**spec))
    return generated, read_study(generated.paths)


def read_study_directory(directory):
    return read_study(sorted(path for path in directory.rglob("*") if path.is_file()))


def compute_findings(study, **request):
    return analyze_study(study, AnalysisRequest(**request)).findings


def get_lesion_mask(findings, lesion):
    return unpack_mask(lesion.outline, findings.references)


def compute_dice(mask, ground_truth):
    predicted = mask.resample(ground_truth.grid).array
    return 2 * (predicted & ground_truth.array).sum() / (predicted.sum() + ground_truth.array.sum())


def transform_dce(study, transform_pixels=lambda array: array, spatial_transform=None):
    """Apply `transform_pixels` and the affine `spatial_transform` to every DCE phase."""

    def transform_stack(stack):
        affine = (
            stack.grid.affine
            if spatial_transform is None
            else spatial_transform @ stack.grid.affine
        )
        grid = Grid(stack.grid.shape, affine)
        reference = stack.reference.model_copy(update={"affine": tuple(map(tuple, affine))})
        volume = Volume(transform_pixels(stack.load().array), grid)
        return replace(stack, grid=grid, reference=reference, load=lambda: volume)

    def transform_acquisition(dce):
        phases = tuple(replace(phase, volume=transform_stack(phase.volume)) for phase in dce.phases)
        return replace(dce, phases=phases, side=dce.side if spatial_transform is None else None)

    return replace(study, dce=tuple(map(transform_acquisition, study.dce)))


def scale_intensities(study):
    return transform_dce(study, lambda array: array * np.float32(10))


def add_noise(study):
    """Add noise of 20% of the mean signal, which about doubles the scanner's noise."""
    rng = np.random.default_rng(0)

    def transform_pixels(array):
        noise = rng.standard_normal(array.shape, dtype=np.float32)
        return np.abs(array + noise * np.float32(0.2 * array.mean()))

    return transform_dce(study, transform_pixels)


def mirror_study(study):
    return transform_dce(study, spatial_transform=np.diag([-1.0, 1, 1, 1]))
