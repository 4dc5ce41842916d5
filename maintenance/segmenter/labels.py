"""Weak labels for a real training case, from its FTV mask and its entry in annotations.toml."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from maintenance.segmenter.scene import NIPPLE_RADIUS_MM, SCENE_SPACING_MM

type Array = NDArray[Any]
# The loss weight of the axilla, where annotations.toml lists only the distinct nodes.
UNLISTED_NODE_WEIGHT = 0.3


def _create_tumor_label(subtraction: Array, ftv_fraction: Array) -> tuple[Array, Array]:
    """Return the tumor without the FTV mask's vessels and specks, and the voxels in doubt."""
    ftv = ftv_fraction > 0.3
    level = np.percentile(subtraction[ftv_fraction > 0.5], 75)
    is_enhancing = ndimage.gaussian_filter(subtraction, 0.6) > 0.42 * level
    tumor = ndimage.binary_closing(ndimage.binary_dilation(ftv, iterations=2) & is_enhancing)
    components, _ = ndimage.label(ndimage.binary_opening(tumor, np.ones((2, 2, 2))))
    sizes = np.bincount(components.ravel())[1:]
    tumor = np.isin(components, 1 + np.flatnonzero(sizes > 0.1 * sizes.max()))
    closed = ndimage.binary_closing(tumor, np.ones((3, 3, 3)), iterations=2) | tumor
    planes = (np.expand_dims(ndimage.generate_binary_structure(2, 1), axis) for axis in range(3))
    core = np.sum([ndimage.binary_fill_holes(closed, plane) for plane in planes], 0) > 0
    core = ndimage.binary_opening(core & ~closed, iterations=2)
    tumor = ndimage.binary_fill_holes(tumor | ndimage.binary_dilation(core, iterations=4))
    hull = ndimage.binary_fill_holes(ndimage.binary_closing(ftv, iterations=4))
    # The FTV box may cut through the lesion.
    extension = ndimage.binary_dilation(tumor, iterations=12, mask=is_enhancing | tumor)
    return tumor, (ndimage.binary_dilation(tumor) | ftv | hull | extension) & ~tumor


def _interpolate_chest_wall(knots: list[list[int]], shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the row index of the chest wall at each (z, x), and its uncertainty in voxels."""
    axes = [
        (np.arange(size) / size - 0.1) / 0.8 * (count - 1)
        for size, count in zip((shape[0], shape[2]), np.shape(knots), strict=True)
    ]
    coordinates = np.meshgrid(*axes, indexing="ij")
    rows = ndimage.map_coordinates(np.array(knots, float), coordinates, order=1, mode="nearest")
    slope = ndimage.gaussian_filter(np.hypot(*np.gradient(rows)), 3)
    return rows[:, None], 2 + 5 * slope[:, None]


def _create_ellipsoid(center: list[float], radii: list[float], shape: tuple[int, ...]) -> Array:
    axes = zip(np.indices(shape, sparse=True), center, radii, strict=True)
    return np.asarray(sum(((index - mean) / radius) ** 2 for index, mean, radius in axes) <= 1)


def _create_node_label(subtraction: Array, ellipsoids: list[list[float]]) -> Array:
    """Return the enhancing part of each ellipsoid, given as its center and radii."""
    nodes = np.zeros(subtraction.shape, bool)
    for ellipsoid in ellipsoids:
        region = _create_ellipsoid(ellipsoid[:3], ellipsoid[3:], subtraction.shape)
        nodes |= region & (subtraction > 0.4 * np.percentile(subtraction[region], 90))
    return np.asarray(ndimage.binary_closing(nodes) | nodes)


def create_labels(
    image: Array, ftv_fraction: Array, annotation: dict[str, Any]
) -> dict[str, Array]:
    """Return the maps of a `Scene`, from 0 to 1, for the normalized three-phase `image`."""
    subtraction = image[1] - image[0]
    tumor, is_doubtful = _create_tumor_label(subtraction, ftv_fraction)
    slices, rows = np.arange(len(tumor))[:, None, None], np.arange(tumor.shape[1])[:, None]
    wall, uncertainty = _interpolate_chest_wall(annotation["chest_wall"], tumor.shape)
    smooth = ndimage.gaussian_filter(image.mean(0), 1)
    is_bright = smooth > 1.25 * np.median(smooth[:, 3:8]) + 0.08
    body = np.maximum.accumulate(ndimage.binary_opening(is_bright, iterations=1), axis=1)
    body = ndimage.binary_opening(np.pad(body, 4, "edge"), iterations=3)[4:-4, 4:-4, 4:-4]
    tissue = (
        body & ndimage.binary_closing(np.pad(is_bright, 5, "edge"), iterations=4)[5:-5, 5:-5, 5:-5]
    )
    depth = ndimage.distance_transform_edt(tissue)
    is_anterior, is_posterior = rows < wall - uncertainty, rows > wall + uncertainty
    is_axilla = rows > annotation["axilla"]
    breast = (depth > 1.5) & is_anterior & ~is_axilla | tumor
    is_air = ~ndimage.binary_dilation(body, iterations=annotation.get("skin_margin", 3))
    is_outside = is_posterior | (is_air & (rows < wall - 8))
    is_outside &= ~ndimage.binary_dilation(tumor, iterations=3)
    interior = breast & (depth > 4)
    fgt = np.clip((image[0] - annotation["fat"]) / (annotation["fgt"] - annotation["fat"]), 0, 1)
    # Near the skin, bright voxels may be unsuppressed fat or thickened skin.
    first, last, last_row = annotation["fgt_bounds"]
    is_central = (depth > 7) & (slices >= first) & (slices <= last) & (rows <= last_row)
    is_fgt_known = interior & (is_central | (fgt < 0.1)) & (rows < wall - uncertainty - 2)
    is_clear = ndimage.distance_transform_edt(~(tumor | is_doubtful)) > 5
    node_site = (depth > 5) & is_anterior & is_axilla & (slices > 0.4 * len(tumor))
    nodes = _create_node_label(subtraction, annotation.get("nodes", []))
    is_near_node = ndimage.binary_dilation(nodes, iterations=3)
    is_node_known = (rows < annotation["axilla"] - 10) | (rows > wall + uncertainty + 25)
    nipples = np.zeros_like(tumor)
    for center in annotation["nipples"]:
        nipples |= _create_ellipsoid(center, [NIPPLE_RADIUS_MM / SCENE_SPACING_MM] * 3, tumor.shape)
    return {
        "tumor": tumor,
        "breast": breast,
        "fgt": fgt * is_fgt_known * ~tumor * ~is_doubtful,
        "node": nodes,
        "nipple": nipples,
        "tumor_weight": ~is_doubtful,
        "breast_weight": breast | is_outside,
        "fgt_weight": np.maximum(0.5 * is_fgt_known * ~is_doubtful, is_outside),
        "node_weight": np.where(is_node_known | is_near_node, 1, UNLISTED_NODE_WEIGHT),
        "nipple_weight": np.broadcast_to(nipples.any() | (rows > 40), tumor.shape),
        "tumor_site": (interior & is_clear & ~is_near_node)
        * (0.4 + 0.3 * fgt + 0.3 * (rows > wall - 12)),
        "node_site": node_site & ~is_near_node,
        "soft_tissue": (depth > 1) & (rows < wall + 1),
    }
