"""Synthetic breast MRI and PET/MRI studies with known lesions."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from node.demo.breast_phantom import (
    TISSUE_SIGNALS,
    UNSUPPRESSED_FAT_T1,
    Mass,
    Tissue,
    build_tissue_labels,
    compute_blood_enhancement,
)
from node.demo.scanner import (
    AcquisitionPlane,
    Coordinates,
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
from pipelines.imaging.volume import Grid, Volume

# Seconds from the start of the study to the arrival of contrast.
CONTRAST_ARRIVAL_SECONDS = 600


@dataclass(frozen=True)
class BreastStudy:
    visit: Visit = Visit()
    masses: tuple[Mass, ...] = (Mass(),)
    plane: AcquisitionPlane = "axial"
    # "each" is one DCE acquisition for each breast; the right one's series are "right-dce-0", …
    breasts: Literal["both", "left", "right", "each"] = "both"
    pixel_mm: float = 2.0
    slice_mm: float = 4.0
    # From the arrival of contrast to the middle of each post-contrast phase.
    post_seconds: tuple[float, ...] = (120, 450)
    phases_share_series: bool = False
    fat_suppressed: bool = True
    contrast: bool = True
    # Asymptotic enhancement of normal fibroglandular tissue.
    background_pct: float = 35
    # Nipple displacement between the pre-contrast and post-contrast phases.
    motion_mm: float = 0
    noise: float = 6
    t2: bool = False
    adc: bool = False
    pet: bool = False
    seed: int = 0
    # Use equal anteroposterior and lateral fields of view, as scanners do.
    square: bool = False
    implants: bool = False
    # Fractional signal loss from the nipples to the chest wall, due to coil sensitivity.
    shading: float = 0
    # Leftward offset of the patient from the isocenter, applied after masses are positioned.
    off_centre_mm: float = 0
    # Whether a unilateral DCE series has the Laterality attribute.
    states_side: bool = True
    # Patient displacement in LPS between the DCE and the T2 and ADC series.
    later_shift_mm: Point = (0, 0, 0)
    # Whether the T2 and ADC have the DCE's frame of reference.
    shared_frame: bool = True


def write_breast_study(directory: Path, study: BreastStudy = BreastStudy()) -> GeneratedStudy:
    description = "PET/MRI BREAST" if study.pet else "MRI BREAST WITH AND WITHOUT CONTRAST"
    scanner = SimulatedScanner(directory, study.visit, repr(study), description, "BREAST")
    rng = np.random.default_rng(study.seed)
    primary_study = replace(study, breasts="left") if study.breasts == "each" else study
    grid = _build_grid(primary_study, study.pixel_mm, study.slice_mm)
    _write_dce(scanner, primary_study, grid, rng)
    if study.breasts == "each":
        right_study = replace(study, breasts="right")
        _write_dce(
            scanner,
            right_study,
            _build_grid(right_study, study.pixel_mm, study.slice_mm),
            rng,
            "right-",
        )
    frame_attributes: dict[str, Any] = (
        {} if study.shared_frame else {"FrameOfReferenceUID": scanner.derive_uid("later")}
    )
    if study.t2:
        t2_grid = _build_grid(study, study.pixel_mm, max(study.slice_mm, 4))
        t2 = _simulate_image(
            study,
            _compute_patient_coordinates(study, t2_grid, study.later_shift_mm),
            "t2",
            [480.0] * len(study.masses),
        )
        scanner.write_t2_series(
            simulate_acquisition(t2, t2_grid, study.noise, rng),
            2,
            "T2 FS",
            ScanOptions="FS",
            **frame_attributes,
        )
    if study.adc:
        adc_grid = _build_grid(study, max(study.pixel_mm, 2.5), max(study.slice_mm, 4))
        adc = _simulate_image(
            study,
            _compute_patient_coordinates(study, adc_grid, study.later_shift_mm),
            "adc",
            [mass.adc for mass in study.masses],
        )
        scanner.write_mr_series(
            "adc",
            simulate_acquisition(adc, adc_grid, 3 * study.noise, rng),
            3,
            300,
            SeriesDescription="DWI ADC",
            ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "ADC"],
            ScanningSequence="EP",
            RepetitionTime=6000,
            EchoTime=70,
            **frame_attributes,
        )
    if study.pet:
        pet_grid = _build_grid(study, 3, 3)
        suv = _simulate_image(
            study,
            _compute_patient_coordinates(study, pet_grid),
            "suv",
            [mass.suv for mass in study.masses],
        )
        scanner.write_pet_series(Volume(ndimage.gaussian_filter(suv, 0.5), pet_grid), 4)
    masks = [
        Volume(mass.compute_mask(_compute_patient_coordinates(study, grid)), grid)
        for mass in study.masses
    ]
    early_phase = 1 + int(np.argmin(np.abs(np.subtract(study.post_seconds, 120))))
    reference = scanner.series[f"dce-{early_phase}"]
    return GeneratedStudy(scanner.derive_uid("study"), scanner.series, reference, masks)


def _build_grid(study: BreastStudy, pixel_mm: float, slice_mm: float) -> Grid:
    x_ranges = {"left": (8, 136), "right": (-136, -8)}
    low_x, high_x = np.add(x_ranges.get(study.breasts, (-152, 152)), study.off_centre_mm)
    posterior_y = 184 if study.square else 120
    return build_box_grid(
        (low_x, -120, -56), (high_x, posterior_y, 56), study.plane, pixel_mm, slice_mm
    )


def _compute_patient_coordinates(
    study: BreastStudy, grid: Grid, shift: Point = (0, 0, 0)
) -> Coordinates:
    """Return the voxel coordinates of `grid` relative to the patient's anatomy."""
    x, y, z = compute_coordinates(grid)
    return x - shift[0] - study.off_centre_mm, y - shift[1], z - shift[2]


def _simulate_image(
    study: BreastStudy, points: Coordinates, signal_name: str, mass_values: list[float]
) -> NDArray[np.float32]:
    signal_by_tissue = np.array(
        [getattr(TISSUE_SIGNALS[tissue], signal_name) for tissue in Tissue], dtype=np.float32
    )
    return _insert_masses(
        study,
        points,
        signal_by_tissue[build_tissue_labels(points, study.seed, study.implants)],
        mass_values,
    )


def _insert_masses(
    study: BreastStudy, patient_points: Coordinates, image: NDArray[np.float32], values: list[float]
) -> NDArray[np.float32]:
    for mass, value in zip(study.masses, values, strict=True):
        mask = mass.compute_mask(patient_points)
        mass_points: Any = tuple(
            np.broadcast_to(axis, image.shape)[mask] for axis in patient_points
        )
        image[mask] = value * np.maximum(
            1 + mass.heterogeneity * generate_texture(mass_points, 11, study.seed), 0
        )
    return image


def _add_artifacts(study: BreastStudy, points: Coordinates, image: NDArray[np.float32]) -> None:
    for mass in study.masses:
        if mass.necrosis:
            x, y, z = (mass.necrosis * radius for radius in mass.radii)
            image[build_ellipsoid_mask(points, mass.centre, (x, y, z))] = TISSUE_SIGNALS[
                Tissue.FIBROGLANDULAR
            ].t1
        if mass.clip_mm:
            image[build_ellipsoid_mask(points, mass.centre, (mass.clip_mm,) * 3)] = 0
    if study.shading:
        image *= (1 - study.shading) ** ((points[1] + 100) / 100)


def _compute_t1_signals(study: BreastStudy, seconds: float) -> NDArray[np.float32]:
    """Return the T1 signal of each tissue at `seconds` after contrast arrival."""
    t1 = np.array([TISSUE_SIGNALS[tissue].t1 for tissue in Tissue], dtype=np.float32)
    if not study.fat_suppressed:
        t1[Tissue.FAT] = UNSUPPRESSED_FAT_T1
    enhancement = np.array([TISSUE_SIGNALS[tissue].enhancement_pct / 100 for tissue in Tissue])
    enhancement *= 1 - np.exp(-seconds / 90)
    enhancement[Tissue.FIBROGLANDULAR] = study.background_pct / 100 * (1 - np.exp(-seconds / 240))
    enhancement[Tissue.BLOOD] = compute_blood_enhancement(seconds) if seconds else 0
    return (t1 * (1 + enhancement)).astype(np.float32)


def _apply_motion(points: Coordinates, motion_mm: float) -> Coordinates:
    """Displace the breasts by up to `motion_mm`, keeping the chest wall fixed."""
    x, y, z = points
    displacement = motion_mm * np.clip((10 - y) / 110, 0, 1)
    return (
        (x + 0.8 * displacement).astype(np.float32),
        y,
        (z + 0.6 * displacement).astype(np.float32),
    )


def _write_dce(
    scanner: SimulatedScanner,
    study: BreastStudy,
    grid: Grid,
    rng: np.random.Generator,
    prefix: str = "",
) -> None:
    static_points = _compute_patient_coordinates(study, grid)
    static_labels = build_tissue_labels(static_points, study.seed, study.implants)
    duration = min(60, 2 * study.post_seconds[0], *np.diff(study.post_seconds).tolist())
    for phase, phase_center in enumerate((-duration / 2, *study.post_seconds)):
        points, labels = static_points, static_labels
        if phase == 0 and study.motion_mm:
            points = _apply_motion(static_points, study.motion_mm)
            labels = build_tissue_labels(points, study.seed, study.implants)
        seconds = max(phase_center, 0) if study.contrast else 0
        mass_signals = [
            TISSUE_SIGNALS[Tissue.FIBROGLANDULAR].t1 * (1 + mass.compute_enhancement(seconds))
            for mass in study.masses
        ]
        image = _insert_masses(
            study, points, _compute_t1_signals(study, seconds)[labels], mass_signals
        )
        _add_artifacts(study, points, image)
        attributes: dict[str, Any] = {
            "SeriesDescription": "T1 DCE" + (" FS" if study.fat_suppressed else ""),
            "ScanningSequence": "GR",
            "ScanOptions": "FS" if study.fat_suppressed else "",
            "MRAcquisitionType": "3D",
            "RepetitionTime": 5,
            "EchoTime": 2.4,
            "FlipAngle": 12,
            "AcquisitionNumber": phase + 1,
            "AcquisitionDuration": duration,
        }
        if study.breasts != "both" and study.states_side:
            attributes["Laterality"] = study.breasts[0].upper()
        if study.phases_share_series:
            attributes["SeriesTime"] = scanner.format_time(CONTRAST_ARRIVAL_SECONDS - duration)
            attributes["TemporalPositionIdentifier"] = phase + 1
            attributes["NumberOfTemporalPositions"] = len(study.post_seconds) + 1
        if phase or study.phases_share_series:
            attributes["ContrastBolusAgent"] = "Gadolinium"
            attributes["ContrastBolusStartTime"] = scanner.format_time(CONTRAST_ARRIVAL_SECONDS)
        series_number = (105 if prefix else 5) + (0 if study.phases_share_series else phase)
        volume = simulate_acquisition(image, grid, study.noise, rng)
        scanner.write_mr_series(
            f"{prefix}dce-{phase}",
            volume,
            series_number,
            CONTRAST_ARRIVAL_SECONDS + phase_center - duration / 2,
            **attributes,
        )
