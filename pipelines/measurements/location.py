"""The position of a lesion relative to the nipple, the skin and the chest wall."""

import math
from dataclasses import dataclass
from typing import Self, get_args

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from pipelines.findings import Depth, Side
from pipelines.imaging.morphology import fill_holes, get_mask_points, get_nearest_values
from pipelines.imaging.volume import Grid, Volume
from pipelines.segmentation.anatomy import BreastAnatomy
from pipelines.segmentation.chest_wall import find_chest_wall

Points = NDArray[np.float64]

# What lies this far outside the breast mask tells whether its boundary is skin.
PROBE_DISTANCE_MM = 6
# The posterior component of the outward normal, above which a boundary faces the chest.
MAX_SKIN_NORMAL = 0.4
# The chest wall counts as imaged behind a point if it passes this close to its sagittal line.
MAX_CHEST_WALL_OFFSET_MM = 15
# The images must extend this far around the nipple, and in front of it.
NIPPLE_MARGIN_MM, NIPPLE_ANTERIOR_MARGIN_MM = 8, 2
MIN_SKIN_CONTRAST = 1.25
MIN_QUADRANT_FRACTION = 0.1
DISTANCE_TOLERANCE_MM = 3

NO_NIPPLE_REASON = "The nipple is not within the images, so no clock position is given either."
NO_SKIN_REASON = "The skin nearest to the lesion is not visible in the images."
NO_CHEST_WALL_REASON = "The chest wall behind the lesion was not found in the images."


@dataclass(frozen=True, eq=False)
class BreastSurfaces:
    """The boundary of the breasts, as LPS points."""

    # Only those within the images.
    nipples: dict[Side, Points]
    skin: Points
    chest_wall: Points
    # Where a breast ends without visible skin, as at the edge of the field of view.
    truncation: Points

    @classmethod
    def from_anatomy(cls, anatomy: BreastAnatomy, acquired_grid: Grid) -> Self:
        body = anatomy.body
        breasts = _clean_breast_mask(anatomy.breasts, body)
        points, normals = _find_boundary(breasts)
        probes = points + PROBE_DISTANCE_MM * normals
        is_air = ~get_nearest_values(body, probes).astype(bool)
        is_posterior = normals[:, 1] > MAX_SKIN_NORMAL
        is_cut = ~acquired_grid.contains(points + breasts.grid.spacing.max() * normals)
        # Suppressed fat can be as dark as air, so the body mask may end where no skin is.
        inner_signal = np.max(
            [get_nearest_values(anatomy.pre, points - depth * normals) for depth in (1, 4)], axis=0
        )
        is_distinct = inner_signal > MIN_SKIN_CONTRAST * get_nearest_values(
            anatomy.pre, probes
        ).astype(float)
        return cls(
            {
                side: nipple
                for side, nipple in anatomy.landmarks.nipples.items()
                if _is_nipple_imaged(nipple, acquired_grid)
            },
            skin=points[is_air & is_distinct & ~is_cut & ~is_posterior],
            chest_wall=find_chest_wall(anatomy, acquired_grid),
            truncation=points[(is_cut | (is_air & ~is_distinct)) & ~is_posterior],
        )

    def find_chest_wall_y(self, point: Points) -> float | None:
        """Return the y coordinate of the chest wall behind `point`, or None if it is not imaged."""
        offsets = np.linalg.norm((self.chest_wall - point)[:, ::2], axis=1)
        nearby_y = self.chest_wall[offsets <= MAX_CHEST_WALL_OFFSET_MM, 1]
        return float(np.median(nearby_y)) if len(nearby_y) else None


@dataclass(frozen=True)
class LesionLocation:
    measurements: dict[str, float]
    withheld: dict[str, str]
    quadrants: tuple[str, ...] = ()
    clock_position: int | None = None
    depth: Depth | None = None


def _clean_breast_mask(breasts: Volume, body: Volume) -> Volume:
    """Return `breasts` cropped, without holes, and without any air in front of the skin."""
    behind_skin = np.logical_or.accumulate(body.array, axis=1)
    air = Volume(~ndimage.maximum_filter(behind_skin, 3), body.grid)
    breasts = breasts.crop(breasts.get_bounding_box())
    is_allowed = ~air.resample(breasts.grid).array
    return Volume(fill_holes(breasts.array & is_allowed), breasts.grid)


def _find_boundary(mask: Volume) -> tuple[Points, Points]:
    """Return the centers of the outer voxel faces of `mask`, and their outward normals."""
    inside = np.pad(mask.array, 2)
    smoothed = ndimage.uniform_filter(inside.astype(np.float32), 5, mode="constant")
    faces, gradients = [], []
    for axis, step in enumerate(np.eye(3, dtype=int)):
        indices = np.argwhere(inside != np.roll(inside, -1, axis))
        faces.append(indices + step / 2)
        gradients.append(
            np.transpose(
                [
                    smoothed[*(indices - offset).T] - smoothed[*(indices + offset).T]
                    for offset in np.eye(3, dtype=int)
                ]
            )
        )
    normals = np.concatenate(gradients) @ mask.grid.affine[:3, :3].T
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-9)
    return mask.grid.to_lps(np.concatenate(faces) - 2), normals


def _is_nipple_imaged(nipple: Points, grid: Grid) -> bool:
    """A breast that the images cut off has its most anterior point at their edge."""
    offsets = NIPPLE_MARGIN_MM * np.array([(1, 0, 0), (-1, 0, 0), (0, 0, 1), (0, 0, -1)])
    return bool(
        grid.contains([*(nipple + offsets), nipple - (0, NIPPLE_ANTERIOR_MARGIN_MM, 0)]).all()
    )


def locate_lesion(mask: Volume, side: Side, surfaces: BreastSurfaces) -> LesionLocation:
    """Measure from the edge of `mask`, and name its position from its centroid."""
    points = get_mask_points(mask)
    center = points.mean(axis=0)
    tree = KDTree(
        get_mask_points(Volume(mask.array & ~ndimage.binary_erosion(mask.array), mask.grid))
    )

    def measure_distance(targets: Points) -> float:
        if not len(targets):
            return math.inf
        indices = mask.grid.to_index(targets)
        is_inside = ndimage.map_coordinates(mask.array, indices.T, order=0).any()
        # The target nearest the centroid bounds the search, which is slow for distant targets.
        bound = float(tree.query(targets[np.linalg.norm(targets - center, axis=1).argmin()])[0])
        distance = min(bound, float(tree.query(targets, distance_upper_bound=bound)[0].min()))
        return 0.0 if is_inside else max(distance - float(mask.grid.spacing.min()) / 2, 0.0)

    nipple, skin_mm = surfaces.nipples.get(side), measure_distance(surfaces.skin)
    measurements, withheld = {}, {}
    if nipple is None:
        withheld["nipple_distance_mm"] = NO_NIPPLE_REASON
    else:
        measurements["nipple_distance_mm"] = measure_distance(nipple[None])
    if skin_mm < measure_distance(surfaces.truncation) + DISTANCE_TOLERANCE_MM:
        measurements["skin_distance_mm"] = skin_mm
    else:
        withheld["skin_distance_mm"] = NO_SKIN_REASON
    if surfaces.find_chest_wall_y(center) is None:
        withheld["chest_wall_distance_mm"] = NO_CHEST_WALL_REASON
    else:
        measurements["chest_wall_distance_mm"] = measure_distance(surfaces.chest_wall)
    if nipple is None:
        return LesionLocation(measurements, withheld)
    leftward, _, upward = center - nipple
    return LesionLocation(
        measurements,
        withheld,
        quadrants=_list_quadrants(points - nipple, side),
        # As seen facing the patient, so 3 o'clock is toward the patient's left in both breasts.
        clock_position=round(math.atan2(leftward, upward) * 6 / math.pi) % 12 or 12,
        depth=_classify_depth(center[1], nipple[1], surfaces.find_chest_wall_y(nipple)),
    )


def _list_quadrants(offsets: Points, side: Side) -> tuple[str, ...]:
    """Return the quadrants that hold a share of `offsets` from the nipple, largest first."""
    is_upper, is_outer = offsets[:, 2] > 0, (offsets[:, 0] > 0) == (side == "left")
    fractions = np.bincount(2 * is_upper + is_outer, minlength=4) / len(offsets)
    names = ("lower inner", "lower outer", "upper inner", "upper outer")
    return tuple(
        names[index]
        for index in np.argsort(-fractions)
        if fractions[index] >= MIN_QUADRANT_FRACTION
    )


def _classify_depth(y: float, nipple_y: float, chest_wall_y: float | None) -> Depth | None:
    if chest_wall_y is None or chest_wall_y <= nipple_y:
        return None
    third = int(np.clip(3 * (y - nipple_y) / (chest_wall_y - nipple_y), 0, 2))
    return get_args(Depth)[third]
