"""The demo's generated studies as training backgrounds, so that the segmenter also serves them."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import ndimage

from maintenance.segmenter.labels import Array
from maintenance.segmenter.scene import NIPPLE_RADIUS_MM
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import BREAST_CENTER_X, Tissue, build_tissue_labels
from node.demo.scanner import build_ellipsoid_mask, compute_coordinates
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points
from pipelines.registration.dce import load_registered_dce
from pipelines.study.reader import read_study

SPACING_MM = 2.0
# The demo and the tests use small seeds.
PHANTOMS = (
    BreastStudy(masses=(), seed=1000),
    BreastStudy(masses=(), seed=1001, plane="sagittal", breasts="left"),
    BreastStudy(masses=(), seed=1002, fat_suppressed=False, motion_mm=4),
    BreastStudy(masses=(), seed=1003, motion_mm=10),
    BreastStudy(masses=(), seed=1004, background_pct=300),
    BreastStudy(
        masses=(), seed=1005, background_pct=200, fat_suppressed=False, post_seconds=(120,)
    ),
    BreastStudy(masses=(), seed=1006, plane="sagittal", breasts="left", implants=True, shading=0.6),
    BreastStudy(masses=(), seed=1007, plane="sagittal", breasts="left", pixel_mm=1.2, slice_mm=2),
    BreastStudy(masses=(), seed=1008, motion_mm=3, post_seconds=(120,)),
    BreastStudy(masses=(), seed=1009, slice_mm=6.5),
    BreastStudy(masses=(), seed=1010, plane="sagittal", breasts="left", pixel_mm=2.8, slice_mm=5.5),
    BreastStudy(masses=(), seed=1011, plane="sagittal", breasts="right", pixel_mm=3, slice_mm=7.5),
    BreastStudy(masses=(), seed=1012, fat_suppressed=False, implants=True),
    BreastStudy(masses=(), seed=1013, background_pct=130, pixel_mm=2.5, slice_mm=5),
)
NIPPLE_CENTER = (BREAST_CENTER_X, -102, 0)


def create_phantom(study: BreastStudy) -> dict[str, Array]:
    """Return the image and maps of a `Scene`, sampled as the segmenter's input is."""
    with tempfile.TemporaryDirectory() as directory:
        (dce,) = read_study(write_breast_study(Path(directory), study).paths).dce
        registered = load_registered_dce(dce, correct_motion=True)
    grid = create_aligned_grid(get_corner_points(registered.grid), SPACING_MM)
    indices = (0, dce.early_index, dce.late_index or dce.early_index)
    image = np.stack([registered.resample_phase(index, grid).array for index in indices]).clip(0)
    points = compute_coordinates(grid)
    labels, y = build_tissue_labels(points, study.seed, study.implants), points[1]
    chest = np.maximum.accumulate(labels == Tissue.MUSCLE, axis=1)
    breast = (labels != Tissue.AIR) & ~chest & (y < 40)
    soft_tissue = breast & np.isin(labels, (Tissue.FAT, Tissue.FIBROGLANDULAR, Tissue.BLOOD))
    fgt, nothing = labels == Tissue.FIBROGLANDULAR, np.zeros(labels.shape, bool)
    return {
        "image": image / np.median(image[0][fgt]),
        "breast": breast,
        "fgt": fgt,
        "vessel": breast & (labels == Tissue.BLOOD),
        "nipple": build_ellipsoid_mask(
            (np.abs(points[0]), *points[1:]), NIPPLE_CENTER, (NIPPLE_RADIUS_MM,) * 3
        ),
        "vessel_weight": breast,
        "tumor_site": ndimage.binary_erosion(soft_tissue, iterations=2)
        * (y < 0)
        * (0.4 + 0.6 * fgt),
        "soft_tissue": soft_tissue,
        **dict.fromkeys(("tumor", "node", "node_site"), nothing),
        **{f"{label}_weight": ~nothing for label in ("tumor", "breast", "fgt", "node", "nipple")},
    }
