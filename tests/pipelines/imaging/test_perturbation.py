import numpy as np

from pipelines.evaluation.metrics import compute_dice
from pipelines.imaging.perturbation import perturb_mask
from pipelines.imaging.volume import Grid, RegionOfInterest, Volume

GRID = Grid((12, 60, 60), np.diag([3.0, 0.7, 0.7, 1]))


def test_perturbations_differ_as_readers_do_and_are_repeatable():
    # The ball touches the image's edge.
    points = GRID.to_lps(np.moveaxis(np.indices(GRID.shape), 0, -1))
    mask = Volume(np.linalg.norm(points - (18, 9, 20), axis=-1) < 10, GRID)
    masks = perturb_mask(mask, GRID, 5)
    scores = [compute_dice([perturbed], [mask]) for perturbed in masks]
    assert len(set(scores)) == 5
    assert all(0.75 < score < 0.97 for score in scores)
    assert np.array_equal(perturb_mask(mask, GRID, 1)[0].array, masks[0].array)
    for perturbed in masks:
        RegionOfInterest(mask, perturbed).locate_mask()


def test_single_voxel_never_vanishes():
    mask = Volume(np.zeros(GRID.shape, bool), GRID)
    mask.array[5, 30, 30] = True
    assert all(perturbed.array.any() for perturbed in perturb_mask(mask, GRID, 20))
