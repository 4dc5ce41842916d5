"""A synthetic rectal T2 study with a known tumor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from node.demo.scanner import (
    GeneratedStudy,
    SimulatedScanner,
    Visit,
    build_box_grid,
    build_ellipsoid_mask,
    compute_coordinates,
    generate_texture,
    simulate_acquisition,
)
from pipelines.findings import Point
from pipelines.imaging.volume import Volume

RECTUM_CENTER_Y = 25


@dataclass(frozen=True)
class RectalStudy:
    visit: Visit = Visit()
    centre: Point = (6, RECTUM_CENTER_Y, 0)
    radii: Point = (15, 12, 21)
    # Standard deviation of the tumor texture, as a fraction of its signal.
    heterogeneity: float = 0.08
    pixel_mm: float = 1.0
    slice_mm: float = 3.0
    noise: float = 8
    seed: int = 0


def write_rectal_study(
    output_directory: Path, study: RectalStudy = RectalStudy()
) -> GeneratedStudy:
    """Write the T2 series; use `write_seg` for the SEG that the pipeline requires."""
    grid = build_box_grid((-90, -90, -36), (90, 90, 36), "axial", study.pixel_mm, study.slice_mm)
    points = compute_coordinates(grid)
    x, y, _ = points
    radial_distance = np.hypot(x, y - RECTUM_CENTER_Y)
    tumor_mask = build_ellipsoid_mask(points, study.centre, study.radii)
    image = np.zeros(grid.shape, dtype=np.float32)
    layers: list[tuple[Any, Any]] = [
        (
            (x / 88) ** 2 + (y / 84) ** 2 <= 1,
            720 + 25 * generate_texture(points, 25, study.seed),
        ),  # fat
        (
            build_ellipsoid_mask((np.abs(x), y, points[2]), (64, 5, 0), (14, 42, 90)),
            150,
        ),  # pelvic muscles
        (build_ellipsoid_mask(points, (0, 68, 0), (26, 10, 90)), 380),  # sacrum
        (build_ellipsoid_mask(points, (0, -42, 14), (34, 26, 30)), 1100),  # bladder
        (radial_distance <= 17, 170),  # rectal wall
        (radial_distance <= 12, 850),  # lumen
        (
            tumor_mask,
            400 * np.maximum(1 + study.heterogeneity * generate_texture(points, 6, study.seed), 0),
        ),
    ]
    for mask, signal in layers:
        np.copyto(image, signal, where=mask)
    scanner = SimulatedScanner(
        output_directory, study.visit, repr(study), "MRI RECTUM STAGING", "RECTUM"
    )
    volume = simulate_acquisition(image, grid, study.noise, np.random.default_rng(study.seed))
    scanner.write_t2_series(volume, 3, "T2 TSE AX RECTUM")
    reference = scanner.series["t2"]
    return GeneratedStudy(
        scanner.derive_uid("study"), scanner.series, reference, [Volume(tumor_mask, grid)]
    )
