"""Insertion of synthetic lesions into studies, to measure detection sensitivity.

The segmenter's training shares no code with this generator.
`python -m tests.support.lesion_insertion STUDY_DIRECTORY...` prints the rates for real studies.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from node.demo.scanner import generate_texture
from pipelines.imaging.morphology import (
    compute_overlap_fraction,
    get_mask_points,
    get_nearest_values,
)
from pipelines.imaging.resampling import get_slices_around_points
from pipelines.imaging.volume import Volume
from pipelines.measurements.kinetics import measure_kinetics
from pipelines.measurements.lesions import compute_index_score, is_suspicious
from pipelines.registration.dce import load_registered_dce
from pipelines.segmentation.breast_tumors import find_tumors
from tests.support.breast_studies import read_study_directory

DIAMETERS_MM = (8, 10, 14, 20, 30)
LOCATIONS = (
    "anywhere",
    "on a vessel",
    "by the skin",
    "behind the nipple",
    "on the chest wall",
    "in the axillary tail",
)


class InsertedLesion(NamedTuple):
    location: str
    kind: str
    diameter_mm: float
    early: float
    center: np.ndarray
    mask: Volume


class TrialResult(NamedTuple):
    lesion: InsertedLesion
    # Covered by any finding, and by findings that are not of low confidence.
    is_detected: bool
    is_confident: bool


def create_location_sampler(scan):
    """Return a function that gives the candidate points for a location and radius."""
    anatomy, body = scan.anatomy, scan.anatomy.body
    points = get_mask_points(anatomy.breasts)
    points = points[points[:, 1] < anatomy.landmarks.sternum_y + 30]
    spacing = body.grid.spacing
    skin_distance = ndimage.distance_transform_edt(body.array, spacing) - spacing[0] / 2
    depth = get_nearest_values(Volume(skin_distance, body.grid), points)
    uptake = get_nearest_values(scan.overview, points)
    nipples = np.array(list(anatomy.landmarks.nipples.values()))
    offsets = points - nipples[np.abs(points[:, None, 0] - nipples[:, 0]).argmin(axis=1)]
    lateral_mm = offsets[:, 0] * np.sign(points[:, 0] - anatomy.landmarks.midline_x)
    is_in_tail = (lateral_mm > 15) & (offsets[:, 2] > 20) & (offsets[:, 2] < 70)
    is_in_tail &= points[:, 1] > anatomy.landmarks.sternum_y - 20

    def is_breast_behind(distance_mm):
        return get_nearest_values(anatomy.breasts, np.add(points, (0, distance_mm, 0)))

    def get_candidate_points(location, radius):
        is_central = np.abs(offsets[:, 2]) < 45
        location_masks = {
            "anywhere": is_central,
            "on a vessel": is_central & (uptake > np.percentile(uptake, 99.5)),
            "by the skin": is_central & (depth < radius + 4),
            "behind the nipple": np.linalg.norm(offsets, axis=1) < radius + 10,
            "on the chest wall": is_central & ~is_breast_behind(radius + 2),
            "in the axillary tail": is_in_tail,
        }
        is_inside = (depth > radius + 1) & is_breast_behind(radius - 2)
        return points[is_inside & location_masks[location]]

    return get_candidate_points


def insert_lesions(scan, tumors, seed, attempt_count=16):
    """Return the DCE with inserted lesions, separated from each other and `tumors`."""
    rng, registered_dce, anatomy = np.random.default_rng(seed), scan.registered_dce, scan.anatomy
    arrays = [phase.array.astype(np.float32) for phase in registered_dce.phases]
    fgt_signal = np.median(
        registered_dce.resample_phase(0, anatomy.fgt.grid).array[anatomy.fgt.array]
    )
    occupied = [(tumor.centre_lps_mm, tumor.diameter_mm) for tumor in tumors]
    get_candidate_points, inserted = create_location_sampler(scan), []
    for _ in range(attempt_count):
        location, diameter = str(rng.choice(LOCATIONS)), int(rng.choice(DIAMETERS_MM))
        points = get_candidate_points(location, diameter / 2)
        for other, size in occupied:
            points = points[np.linalg.norm(points - other, axis=1) > (diameter + size) / 2 + 15]
        if not len(points):
            continue
        center = rng.choice(points) + rng.uniform(-1, 1, 3)
        kind = str(rng.choice(("mass", "rim", "non-mass"))) if diameter >= 20 else "mass"
        box = get_slices_around_points(registered_dce.grid, [center], diameter / 2 + 5)
        grid = registered_dce.grid.crop(box)
        coordinates = grid.to_lps(np.argwhere(np.ones(grid.shape))).T.reshape(3, *grid.shape)
        radii = diameter / 2 * rng.permutation((1, 0.9, 0.8))
        normalized_radius = np.sqrt(
            sum(((x - c) / r) ** 2 for x, c, r in zip(coordinates, center, radii, strict=True))
        )
        inside = (normalized_radius <= 1) & (
            (generate_texture(coordinates, 12, seed) > 0) | (kind != "non-mass")
        )
        enhancing_mask = inside & ((normalized_radius > 1 - 3 / radii.min()) | (kind != "rim"))
        lesion_fraction, enhancement = (
            ndimage.gaussian_filter(part.astype(np.float32), 0.5)
            for part in (inside, enhancing_mask)
        )
        early, late_ratio = rng.uniform(0.8, 1.8), rng.uniform(0.75, 1.25)
        enhancement *= early * (1 + 0.15 * generate_texture(coordinates, 9, seed + 1))
        for phase, array in enumerate(arrays):
            gain = 0 if phase == 0 else late_ratio if phase > registered_dce.dce.early_index else 1
            noise = rng.normal(0, 0.05, grid.shape)
            array[box] = (1 - lesion_fraction) * array[box] + fgt_signal * (
                lesion_fraction * (1 + noise) + gain * enhancement
            )
        occupied.append((center, diameter))
        inserted.append(
            InsertedLesion(location, kind, diameter, early, center, Volume(enhancing_mask, grid))
        )
    phases = tuple(Volume(array, registered_dce.grid) for array in arrays)
    return replace(registered_dce, phases=phases), inserted


def is_detected(lesion, tumors):
    """Return whether `tumors` cover at least half of the lesion's enhancing voxels."""
    return sum(compute_overlap_fraction(lesion.mask, tumor.mask) for tumor in tumors) >= 0.5


def run_detection_trials(study, seeds, registered_dce=None):
    """Yield, for each seed, the result for each inserted lesion and the false suspicious count.

    Any suspicious lesion is false but the inserted ones and the study's own index lesion.
    """
    registered_dce = registered_dce or load_registered_dce(study.dce[0], correct_motion=True)
    scan, native_tumors = find_tumors(study, 0, registered_dce)
    confident_tumors = [tumor for tumor in native_tumors if not tumor.is_low_confidence]
    cancers = sorted(confident_tumors, key=compute_index_score)[-1:]
    for seed in seeds:
        modified_dce, inserted = insert_lesions(scan, confident_tumors, seed)
        tumors = find_tumors(study, 0, modified_dce)[1]
        confident = [tumor for tumor in tumors if not tumor.is_low_confidence]
        results = [
            TrialResult(lesion, is_detected(lesion, tumors), is_detected(lesion, confident))
            for lesion in inserted
        ]
        false_count = sum(
            is_suspicious(tumor, measure_kinetics(modified_dce, tumor.mask).measurements)
            for tumor in confident
            if not any(
                compute_overlap_fraction(tumor.mask, true.mask) for true in inserted + cancers
            )
        )
        yield results, false_count


def print_detection_rates(trials):
    """Print a table of `trials`, which maps a study's name to its `run_detection_trials`."""
    totals, detected, confident, false_counts = Counter(), Counter(), Counter(), []
    for name, study_trials in trials.items():
        for results, false_count in study_trials:
            false_counts.append(false_count)
            for result in results:
                lesion = result.lesion
                groups = ("all", name, lesion.location, lesion.kind, f"{lesion.diameter_mm:2} mm")
                totals.update(groups)
                detected.update(groups * result.is_detected)
                confident.update(groups * result.is_confident)
    for group, total in sorted(totals.items()):
        print(f"{group}: {detected[group]} of {total}, {confident[group]} with confidence")
    print(f"False suspicious lesions a study: {np.mean(false_counts):.2f}")


if __name__ == "__main__":
    print_detection_rates(
        {
            directory.name: run_detection_trials(read_study_directory(directory), range(100, 103))
            for directory in map(Path, sys.argv[1:])
        }
    )
