"""Placement of a SEG or RTSTRUCT on images, and its verification against referenced images."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.geometry import format_position, get_image_plane, get_image_positions
from pipelines.dicom.instances import Frame
from pipelines.dicom.series import DicomSeries
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Float64Array, Grid, Volume, get_outer_corners

# Measurements are invalid if a larger fraction of a segment lies outside the images.
MAX_OUTSIDE_FRACTION = 0.05
# In slice spacings. A resampled mask lies up to half a spacing from its nearest image.
MAX_SOURCE_DISTANCE = 0.75


class MaskPlane(NamedTuple):
    """A SEG frame or a contour, and the images that it references."""

    # The corners of a frame, or the vertices of a contour.
    points: Float64Array
    references: list[DicomAttributes]
    is_frame: bool = False
    thickness_mm: float = 0


def place_mask(mask: Volume, grids: Sequence[Grid], name: str) -> Volume:
    """Resample `mask` onto a crop of the grid in `grids` that best contains it."""
    if not mask.array.any():
        return Volume(np.zeros((1, 1, 1), bool), grids[0].crop((slice(1),) * 3))
    voxels = np.argwhere(mask.array)
    points = mask.grid.to_lps(voxels[:: len(voxels) // 2000 + 1])
    grid = select_containing_grid(grids, points)
    if (outside_fraction := 1 - grid.contains(points).mean()) > MAX_OUTSIDE_FRACTION:
        raise NotAssessedError(
            f"{outside_fraction:.0%} of {name}, near {format_position(points.mean(axis=0))}, lies "
            "outside the images."
        )
    resampled = _resample_onto_grid(mask, grid)
    if not resampled.array.any():
        raise NotAssessedError(f"A voxel of the images is larger than {name}.")
    return resampled.crop(resampled.get_bounding_box())


def select_containing_grid(grids: Sequence[Grid], points: Float64Array) -> Grid:
    return max(grids, key=lambda grid: grid.contains(points).mean())


def check_source_positions(
    planes: Sequence[MaskPlane], series: Sequence[DicomSeries], name: str
) -> None:
    """Raise if one of `planes` does not lie on an image in `series` that it references.

    Writers get either the positions or the references wrong, so neither can be preferred.
    """
    frames = {
        (frame.instance.uid, frame.index + 1): (source, frame)
        for source in series
        for frame in source.frames
        if source.modality != "SEG" and "ImagePositionPatient" in frame.attributes
    }
    keys_by_plane = [
        [key for item in plane.references for key in _get_frame_keys(item, frames) if key in frames]
        for plane in planes
    ]
    referenced_keys = {key for keys in keys_by_plane for key in keys}
    # Some writers reference one arbitrary image throughout, which identifies only the series.
    if len(referenced_keys) == 1 and np.ptp([plane.points[0] for plane in planes], axis=0).any():
        return
    grids = {key: _create_frame_grid(*frames[key]) for key in referenced_keys}
    for plane, keys in zip(planes, keys_by_plane, strict=True):
        if distance_mm := min((_compute_mismatch_mm(plane, grids[key]) for key in keys), default=0):
            raise NotAssessedError(
                f"The positions of {name} contradict its references: the outline at "
                f"{format_position(plane.points.mean(axis=0))} lies {distance_mm:.1f} mm from the "
                f"image of {frames[keys[0]][0].display_name} that it references. Export it again."
            )


def _get_frame_keys(
    reference: DicomAttributes, known_keys: Container[tuple[str, int]]
) -> list[tuple[str, int]]:
    """Return (SOP Instance UID, frame number) pairs; none for a whole multi-frame image."""
    uid = reference.get_string("ReferencedSOPInstanceUID")
    numbers = [text for text in reference.get_strings("ReferencedFrameNumber") if text.isdecimal()]
    if (uid, 2) not in known_keys:
        return [(uid, 1)]
    return [(uid, int(number)) for number in numbers]


def _create_frame_grid(series: DicomSeries, frame: Frame) -> Grid:
    thickness_mm = max(
        abs(frame.attributes.get_float(keyword) or 1)
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    origin = get_image_positions(series, [frame])[0]
    return get_image_plane(series, [frame]).create_grid(origin, 1, thickness_mm)


def _compute_mismatch_mm(plane: MaskPlane, image: Grid) -> float:
    """Return the distance from `plane` to the one-slice `image`, or 0 if they are consistent."""
    indices = image.to_index(plane.points)
    if np.ptp(indices[:, 0]) > MAX_SOURCE_DISTANCE:
        # A mask that was resampled to another orientation crosses its source images.
        return 0
    image_size = np.subtract(image.shape, 1)
    offsets_mm = np.abs(indices.mean(axis=0) - image_size / 2) * image.spacing
    tolerances_mm = np.maximum(image.spacing, (plane.thickness_mm, 0, 0))
    tolerances_mm *= (MAX_SOURCE_DISTANCE, 1.5, 1.5)
    # Only a frame with the image's field of view must share its center.
    if not (plane.is_frame and np.allclose(np.ptp(indices, axis=0)[1:], image_size[1:], atol=0.5)):
        offsets_mm[1:] = 0
    return float(np.linalg.norm(offsets_mm)) if (offsets_mm > tolerances_mm).any() else 0


def _resample_onto_grid(mask: Volume, grid: Grid) -> Volume:
    corner_indices = grid.to_index(get_outer_corners(mask.grid))
    lower_bounds = np.floor(corner_indices.min(axis=0)).astype(int).clip(0)
    upper_bounds = np.ceil(corner_indices.max(axis=0)).astype(int) + 1
    # At a half-voxel offset every nearest-neighbor lookup is a tie; this shift breaks ties
    # uniformly.
    shifted = Volume(mask.array, mask.grid.translate_to_index((0.01, 0.01, 0.01), mask.grid.shape))
    return shifted.resample(
        grid.crop(tuple(map(slice, lower_bounds.tolist(), upper_bounds.tolist(), strict=True)))
    )
