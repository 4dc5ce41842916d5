"""Simulation of image volumes, and their export as DICOM series."""

from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import (
    ExplicitVRLittleEndian,
    MRImageStorage,
    PositronEmissionTomographyImageStorage,
    generate_uid,
)
from scipy import ndimage

from pipelines.findings import Point
from pipelines.imaging.volume import Grid, Volume

AcquisitionPlane = Literal["axial", "sagittal"]
Coordinates = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]

WEIGHT_KG = 70
DOSE_BQ = 280e6
FDG_HALF_LIFE_SECONDS = 6586.2
UPTAKE_SECONDS = 3600


@dataclass(frozen=True)
class Visit:
    """Patient and order attributes of a synthetic study."""

    patient_id: str = "PHANTOM-1"
    patient_name: str = "Phantom^One"
    issuer: str = ""
    birth_date: date | None = date(1972, 3, 9)
    sex: str = "F"
    study_date: date = date(2026, 3, 2)
    accession_number: str = ""
    urgent: bool = False


@dataclass(frozen=True)
class GeneratedStudy:
    study_uid: str
    # Files by series: "dce-0", "dce-1", …, "t2", "adc", "pet".
    series: dict[str, list[Path]]
    # The files of the series that `masks` are defined on, in slice order.
    reference: list[Path]
    # The ground-truth mask of each lesion.
    masks: list[Volume]

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.series.values() for path in paths]


def build_box_grid(
    low: Point, high: Point, plane: AcquisitionPlane, pixel_mm: float, slice_mm: float
) -> Grid:
    """Build a grid from `low` to `high` in LPS, in the usual orientation of `plane`."""
    axes = {
        "axial": np.array([[0, 0, 1], [0, 1, 0], [1, 0, 0]]),
        "sagittal": np.array([[-1, 0, 0], [0, 0, -1], [0, 1, 0]]),
    }[plane]
    spacing = np.array([slice_mm, pixel_mm, pixel_mm])
    shape = np.rint(np.abs(axes) @ np.subtract(high, low) / spacing).astype(int)
    affine = np.eye(4)
    affine[:3, :3] = axes.T * spacing
    affine[:3, 3] = np.add(low, high) / 2 - affine[:3, :3] @ ((shape - 1) / 2)
    return Grid(tuple(shape.tolist()), affine)


def compute_coordinates(grid: Grid) -> Coordinates:
    """Return LPS x, y and z of an axis-aligned `grid` as broadcastable sparse arrays."""
    indices = np.indices(grid.shape, dtype=np.float32, sparse=True)
    x, y, z = (
        (row[3] + row[axis] * indices[axis]).astype(np.float32)
        for row in grid.affine[:3]
        for axis in np.flatnonzero(row[:3])
    )
    return x, y, z


def build_ellipsoid_mask(points: Coordinates, center: Point, radii: Point) -> NDArray[np.bool_]:
    x, y, z = (
        ((axis - origin) / radius) ** 2
        for axis, origin, radius in zip(points, center, radii, strict=True)
    )
    return x + y <= 1 - z


def generate_texture(points: Coordinates, wavelength_mm: float, seed: int) -> NDArray[np.float32]:
    """Return a smooth pseudorandom field with mean 0 and standard deviation near 1."""
    rng = np.random.default_rng([seed, round(wavelength_mm * 10)])
    pattern: Any = np.float32(0)
    for _ in range(4):
        frequencies = (2 * np.pi / wavelength_mm * rng.uniform(0.5, 1.3, 3)).tolist()
        phases = rng.uniform(0, 2 * np.pi, 3).tolist()
        x, y, z = (
            np.sin(axis * frequency + phase)
            for axis, frequency, phase in zip(points, frequencies, phases, strict=True)
        )
        pattern = pattern + x * y * (z * 2**0.5)
    return pattern


def simulate_acquisition(
    signal: NDArray[Any], grid: Grid, noise_sd: float, rng: np.random.Generator
) -> Volume:
    """Apply a slight Gaussian blur and noise of `noise_sd` to `signal`."""
    image = ndimage.gaussian_filter(signal.astype(np.float32), 0.35)
    image += noise_sd * rng.standard_normal(image.shape, dtype=np.float32)
    return Volume(np.rint(np.abs(image)).astype(np.uint16), grid)


@dataclass
class SimulatedScanner:
    """A writer of one study's series, with UIDs derived from `uid_seed`."""

    output_directory: Path
    visit: Visit
    uid_seed: str
    description: str
    body_part: str
    series: dict[str, list[Path]] = field(default_factory=dict)

    def derive_uid(self, *parts: object) -> str:
        return generate_uid(entropy_srcs=[self.uid_seed, repr(parts)])

    def format_time(self, offset_seconds: float) -> str:
        start = datetime.combine(self.visit.study_date, time(10))
        return (start + timedelta(seconds=offset_seconds)).strftime("%H%M%S.%f")

    def write_mr_series(
        self,
        name: str,
        volume: Volume,
        series_number: int,
        offset_seconds: float,
        **attributes: Any,
    ) -> None:
        defaults = {
            "SOPClassUID": MRImageStorage,
            "Modality": "MR",
            "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
            "PatientPosition": "HFP" if self.body_part == "BREAST" else "HFS",
            "MagneticFieldStrength": 1.5,
            "SequenceVariant": "SP",
            "ScanOptions": "",
            "MRAcquisitionType": "2D",
            "EchoTrainLength": 1,
        }
        self._write_series(name, volume, series_number, offset_seconds, defaults | attributes)

    def write_t2_series(
        self, volume: Volume, series_number: int, description: str, **attributes: Any
    ) -> None:
        sequence = {"ScanningSequence": "SE", "RepetitionTime": 4500, "EchoTime": 95}
        attributes = sequence | {"EchoTrainLength": 17, "FlipAngle": 150} | attributes
        self.write_mr_series(
            "t2", volume, series_number, 0, SeriesDescription=description, **attributes
        )

    def write_pet_series(self, suv: Volume, series_number: int) -> None:
        """Write `suv` (SUVbw) as the equivalent activity concentration in Bq/ml."""
        bq_per_suv = DOSE_BQ * 2 ** (-UPTAKE_SECONDS / FDG_HALF_LIFE_SECONDS) / (WEIGHT_KG * 1000)
        radiopharmaceutical = Dataset()
        radiopharmaceutical.Radiopharmaceutical = "Fluorodeoxyglucose"
        radiopharmaceutical.RadiopharmaceuticalStartTime = self.format_time(-UPTAKE_SECONDS)
        radiopharmaceutical.RadionuclideTotalDose = DOSE_BQ
        radiopharmaceutical.RadionuclideHalfLife = FDG_HALF_LIFE_SECONDS
        attributes = {
            "SOPClassUID": PositronEmissionTomographyImageStorage,
            "Modality": "PT",
            "ImageType": ["ORIGINAL", "PRIMARY"],
            "SeriesDescription": "PET FDG AC",
            "SeriesType": ["STATIC", "IMAGE"],
            "Units": "BQML",
            "CorrectedImage": ["NORM", "DTIM", "ATTN", "SCAT", "DECY"],
            "DecayCorrection": "START",
            "ActualFrameDuration": 600_000,
            "NumberOfSlices": suv.grid.shape[0],
            "RescaleIntercept": 0,
            "RescaleSlope": f"{bq_per_suv / 1000:.8f}",
            "RadiopharmaceuticalInformationSequence": [radiopharmaceutical],
        }
        stored_volume = Volume(np.rint(suv.array * 1000).astype(np.uint16), suv.grid)
        self._write_series("pet", stored_volume, series_number, 0, attributes)

    def _write_series(
        self, name: str, volume: Volume, series_number: int, offset_seconds: float, attributes: Any
    ) -> None:
        image = self._build_series_header(volume.grid, series_number, offset_seconds)
        image.update(attributes)
        series_directory = self.output_directory / name
        series_directory.mkdir(parents=True, exist_ok=True)
        # Instance Numbers continue across phases that share a series.
        first_instance_number = sum(len(paths) for paths in self.series.values()) + 1
        self.series[name] = []
        for index, pixels in enumerate(volume.array):
            image.SOPInstanceUID = self.derive_uid(name, index)
            image.file_meta.MediaStorageSOPInstanceUID = image.SOPInstanceUID
            image.InstanceNumber = first_instance_number + index
            image.ImagePositionPatient = _format_decimals(volume.grid.to_lps([index, 0, 0]))
            image.PixelData = pixels.astype("<u2").tobytes()
            self.series[name].append(series_directory / f"{index:04}.dcm")
            image.save_as(self.series[name][-1], enforce_file_format=True)

    def _build_series_header(
        self, grid: Grid, series_number: int, offset_seconds: float
    ) -> Dataset:
        visit, study_date = self.visit, self.visit.study_date.strftime("%Y%m%d")
        directions = grid.direction_cosines
        image = Dataset()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        attributes: Any = {
            "SpecificCharacterSet": "ISO_IR 192",
            "SyntheticData": "YES",
            "Manufacturer": "Prognode",
            "ManufacturerModelName": "Phantom",
            "PatientName": visit.patient_name,
            "PatientID": visit.patient_id,
            "PatientBirthDate": visit.birth_date.strftime("%Y%m%d") if visit.birth_date else "",
            "PatientSex": visit.sex,
            "PatientWeight": WEIGHT_KG,
            "PatientSize": 1.68,
            "StudyInstanceUID": self.derive_uid("study"),
            "StudyID": "1",
            "StudyDescription": self.description,
            "AccessionNumber": visit.accession_number,
            "ReferringPhysicianName": "",
            "BodyPartExamined": self.body_part,
            "SeriesInstanceUID": self.derive_uid("series", series_number),
            "SeriesNumber": series_number,
            "FrameOfReferenceUID": self.derive_uid("frame of reference"),
            "PositionReferenceIndicator": "",
            "StudyDate": study_date,
            "SeriesDate": study_date,
            "AcquisitionDate": study_date,
            "StudyTime": self.format_time(0),
            "SeriesTime": self.format_time(offset_seconds),
            "AcquisitionTime": self.format_time(offset_seconds),
            "ImageOrientationPatient": _format_decimals([*directions[:, 2], *directions[:, 1]]),
            "PixelSpacing": _format_decimals(grid.spacing[1:]),
            "SliceThickness": _format_decimals(grid.spacing)[0],
            "Rows": grid.shape[1],
            "Columns": grid.shape[2],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 0,
        }
        image.update(attributes)
        if visit.issuer:
            image.IssuerOfPatientID = visit.issuer
        if visit.urgent:
            image.RequestedProcedurePriority = "STAT"
        return image


def _format_decimals(values: Any) -> list[str]:
    return [f"{value:.6f}" for value in values]
