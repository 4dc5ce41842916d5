"""Reading of NIfTI, NRRD and MetaImage files, and validation of their geometry."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import (
    Float64Array,
    Grid,
    Volume,
    compute_max_displacement_mm,
    is_same_grid,
    normalize_columns,
)

_NIFTI_SUFFIXES = (".nii", ".nii.gz")
_IMAGE_IOS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
VOLUME_FILE_SUFFIXES = (*_NIFTI_SUFFIXES, *_IMAGE_IOS)
MAX_VOXEL_COUNT = 2**30
# Covers direction cosines that are rounded to three decimal places.
ROUNDING_TOLERANCE = 2e-3
IDENTITY_AFFINE_NOTE = (
    "The image's affine is the identity, as for an array saved without geometry: sizes assume "
    "voxels of 1 mm."
)
_MILLIMETERS_PER_NIFTI_UNIT = {1: 1000, 3: 0.001}
_NRRD_UNITS_PATTERN = re.compile(rb"^(?:space )?units:(.*)$", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class VolumeFile:
    name: str
    # Indexed [layer, slice, row, column].
    layers: NDArray[Any]
    # One grid, or the sform and the qform of a NIfTI file in which they conflict.
    grids: tuple[Grid, ...]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def select_grid(self, paired_grids: tuple[Grid, ...] = ()) -> Grid:
        """Return the file's grid. A conflict is resolved only by a match in `paired_grids`."""
        if len(self.grids) == 1:
            return self.grids[0]
        sform, qform = self.grids
        if np.allclose(sform.spacing, qform.spacing, rtol=ROUNDING_TOLERANCE):
            for grid in self.grids:
                if any(are_grids_equivalent(grid, paired) for paired in paired_grids):
                    return grid
        raise NotAssessedError(
            f"{self.name} has conflicting transforms: its qform and sform place the voxels up to "
            f"{compute_max_displacement_mm(sform, qform):.1f} mm apart. Set the code of the wrong "
            "one to 0."
        )

    def to_volume(self, paired_grids: tuple[Grid, ...] = ()) -> Volume:
        if len(self.layers) > 1:
            raise NotAssessedError(f"{self.name} holds several volumes or channels, not one.")
        return Volume(self.layers[0], self.select_grid(paired_grids))


def is_volume_file(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_FILE_SUFFIXES)


def open_volume_file(path: Path) -> VolumeFile:
    if not is_volume_file(path):
        raise NotAssessedError(f"{path.name} must end in {', '.join(VOLUME_FILE_SUFFIXES)}.")
    is_nifti = path.name.lower().endswith(_NIFTI_SUFFIXES)
    file = _read_nifti(path) if is_nifti else _read_itk_image(path)
    if file.layers.dtype.kind not in "iuf":
        raise NotAssessedError(f"{path.name} holds colour or complex values, not real numbers.")
    return file


def are_grids_equivalent(first: Grid, second: Grid) -> bool:
    """Return whether two grids differ by no more than the rounding of their headers."""
    tolerance = np.append(ROUNDING_TOLERANCE * first.spacing, 0.1 * first.spacing.min())
    return is_same_grid(first, second) or (
        first.shape == second.shape
        and bool((np.abs(first.affine - second.affine) <= tolerance).all())
    )


def has_default_position(grid: Grid) -> bool:
    """Return whether `grid` has the origin and axes that libraries give to a bare array."""
    return np.allclose(np.abs(grid.affine[:3]), np.eye(3, 4)[::-1] * grid.spacing[::-1, None])


def has_identity_affine(grid: Grid) -> bool:
    return has_default_position(grid) and np.allclose(grid.spacing, 1)


def _read_nifti(path: Path) -> VolumeFile:
    """Read with nibabel, since ITK hides one of the two transforms and refuses rounded ones."""
    import nibabel
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    try:
        image: Any = nibabel.load(path, mmap=False)
        _check_voxel_count(path, image.shape)
        array, header = np.asarray(image.dataobj), image.header
        forms = header.get_sform(coded=True), header.get_qform(coded=True)
    except (ImageFileError, HeaderDataError, OSError, EOFError, ValueError, zlib.error) as error:
        cause = str(error).partition("\n")[0]
        raise NotAssessedError(f"{path.name} cannot be read: {cause}") from error
    is_rescaled = array.dtype.kind == "f" and header.get_data_dtype().kind != "f"
    dtype = np.float32 if is_rescaled else array.dtype.newbyteorder("=")
    shape = (*array.shape, 1, 1)[:3][::-1]
    layers = np.ascontiguousarray(array.T, dtype).reshape(-1, *shape)
    pixdim = np.abs(header["pixdim"][1:4], dtype=float)
    # Without a transform, ITK's convention is the LPS axes.
    ras_affines = [affine for affine, code in forms if code] or [
        np.diag([*pixdim * (-1, -1, 1), 1])
    ]
    unit_mm = _MILLIMETERS_PER_NIFTI_UNIT.get(int(header["xyzt_units"]) % 8, 1)
    grids = []
    for ras_affine in ras_affines:
        affine = np.diag([-unit_mm, -unit_mm, unit_mm, 1]) @ ras_affine[:, [2, 1, 0, 3]]
        grids.append(_create_grid(path, shape, affine, pixdim[::-1] * unit_mm))
    is_consistent = are_grids_equivalent(grids[0], grids[-1])
    return VolumeFile(path.name, layers, tuple(grids[:1] if is_consistent else grids))


def _read_itk_image(path: Path) -> VolumeFile:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_IMAGE_IOS[path.name.lower()[path.name.rindex(".") :]])
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        _check_voxel_count(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
        image = reader.Execute()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].rpartition("): ")[2]
        raise NotAssessedError(f"{path.name} cannot be read: {cause}") from error
    if reader.GetImageIO() == "NrrdImageIO":
        _check_nrrd_units(path)
    image = sitk.JoinSeries(image) if image.GetDimension() == 2 else image
    dimension, shape = image.GetDimension(), image.GetSize()[2::-1]
    array = sitk.GetArrayFromImage(image)
    if image.GetNumberOfComponentsPerPixel() > 1:
        array = np.moveaxis(array, -1, 0)
    spacing = np.array(image.GetSpacing()[2::-1])
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (dimension, dimension))[:3, 2::-1] * spacing
    affine[:3, 3] = image.GetOrigin()[:3]
    return VolumeFile(
        path.name,
        array.reshape(-1, *shape),
        (_create_grid(path, shape, affine, spacing),),
        {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()},
    )


def _check_voxel_count(path: Path, shape: tuple[int, ...]) -> None:
    if not 0 < np.prod(shape, dtype=float) <= MAX_VOXEL_COUNT:
        raise NotAssessedError(f"{path.name} must have from 1 to {MAX_VOXEL_COUNT:,} voxels.")


def _check_nrrd_units(path: Path) -> None:
    """Refuse a length unit other than millimeters, which ITK would ignore."""
    with path.open("rb") as file:
        header = re.split(rb"\n\r?\n", file.read(65_536), maxsplit=1)[0]
    units = b" ".join(_NRRD_UNITS_PATTERN.findall(header)).decode("latin-1").lower()
    if match := re.search(r'"([cunµ]?m|microns?|(centi|micro)?met(er|re)s?|in(ch\w*)?)"', units):
        raise NotAssessedError(f"{path.name} has the length unit {match[1]}, not mm.")


def _create_grid(
    path: Path, shape: tuple[int, ...], affine: Float64Array, declared_spacing: Float64Array
) -> Grid:
    """Return the grid of `affine`, with the rounding error of its axes removed."""
    if not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise NotAssessedError(f"{path.name} has no valid geometry: its transform is singular.")
    spacing, directions = Grid(shape, affine).spacing, normalize_columns(affine[:3, :3])
    if (skew := np.abs(directions.T @ directions - np.eye(3)).max()) > 5 * ROUNDING_TOLERANCE:
        raise NotAssessedError(
            f"{path.name} is sheared: its axes are {np.degrees(np.arcsin(skew)):.1f}° from "
            "perpendicular. Resample it onto a rectangular grid."
        )
    if np.allclose(spacing, declared_spacing, rtol=ROUNDING_TOLERANCE):
        spacing = declared_spacing
    if skew > 1e-6:
        left_vectors, _, right_vectors = np.linalg.svd(directions)
        directions = left_vectors @ right_vectors
    affine[:3, :3] = directions * spacing
    return Grid(shape, affine)
