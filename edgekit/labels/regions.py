"""Derivation of lines from filled regions: outlines and center lines."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from edgekit.labels.layer import Mask
from edgekit.ops.thinning import thin

_SMOOTHING_SIGMA = 2.0
_CROP_MARGIN = 10  # pixels; exceeds the radius of the smoothing kernel
_MAX_THIN_REGION_WIDTH = 10  # pixels, averaged over a region
_MAX_VOID_BAND_RADIUS = 6  # pixels
_PRUNING_ITERATIONS = 3
_MAX_SPUR_EXTENT = 1.5  # in radii of the inscribed disk at the junction
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def extract_outline(region_ids: NDArray) -> Mask:
    """Extract a line one pixel wide around each region, shared where two regions touch.

    The line lies inside the region with the higher id. The image border is not an outline.

    Args:
        region_ids: (H, W), bool or with one integer per region.
    """
    return thin(_find_inner_boundaries(region_ids))


def fill_ignored_pixels(region_ids: NDArray, ignore_mask: Mask) -> tuple[NDArray, Mask]:
    """Extend the regions into ignored pixels, so that the border of those is not an outline.

    PASCAL VOC ignores a narrow band around each object, which contains the true outline. After
    filling, the outline runs along the middle of the band, so the band must count in the score.

    Args:
        region_ids: (H, W), bool or with one integer per region.
        void: The ignored pixels.

    Returns:
        The region ids, with each void pixel set to the nearest other pixel, and the pixels that
        remain ignored: all of `ignore_mask` except bands up to 12 pixels wide between two regions.
    """
    if ignore_mask.all():
        return region_ids, ignore_mask
    depth, nearest = ndimage.distance_transform_edt(ignore_mask, return_indices=True)
    filled = region_ids[tuple(nearest)]
    radius = _MAX_VOID_BAND_RADIUS
    narrow_bands = ignore_mask & (_compute_distance(depth > radius) > radius + 1)
    boundaries = _find_inner_boundaries(filled) & narrow_bands
    return filled, ignore_mask & ~(narrow_bands & (_compute_distance(boundaries) <= radius + 1))


def extract_skeleton(mask: Mask) -> Mask:
    """Extract the medial axis of the smoothed `mask` (H, W), with short spurs pruned."""
    return _compute_pruned_skeleton(_smooth_mask(mask))


def extract_center_lines(region_ids: NDArray) -> Mask:
    """Apply `extract_skeleton` to each region, but keep thin parts connected.

    Args:
        region_ids: (H, W), bool or with one integer per region and 0 for background.
    """
    dense_ids: NDArray = region_ids.astype(np.int32)
    if region_ids.dtype != bool:
        dense_ids = np.searchsorted(np.union1d(region_ids, [0]), region_ids)
    lines = np.zeros(region_ids.shape, bool)
    for region_id, box in enumerate(ndimage.find_objects(dense_ids), 1):
        window = tuple(
            slice(max(extent.start - _CROP_MARGIN, 0), extent.stop + _CROP_MARGIN) for extent in box
        )
        lines[window] |= _compute_pruned_skeleton(
            _smooth_wide_parts(dense_ids[window] == region_id)
        )
    return lines


def _find_inner_boundaries(region_ids: NDArray) -> Mask:
    padded = np.pad(region_ids, 1, mode="edge")
    neighbors = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return region_ids > np.minimum.reduce(neighbors)


def _compute_distance(mask: Mask) -> NDArray:
    """Compute each pixel's Euclidean distance to the nearest pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _smooth_mask(mask: Mask) -> Mask:
    return cv2.GaussianBlur(mask.astype(np.float32), (0, 0), _SMOOTHING_SIGMA) > 0.5


def _smooth_wide_parts(mask: Mask) -> Mask:
    """Smooth `mask`, then restore the thin branches and connections that smoothing removed."""
    perimeter = np.count_nonzero(_find_inner_boundaries(mask))
    if np.count_nonzero(mask) < _MAX_THIN_REGION_WIDTH / 2 * perimeter:
        return mask  # The whole region is thin, and smoothing would merge adjacent branches.
    smoothed = _smooth_mask(mask)
    component_ids, _ = ndimage.label(smoothed, _KERNEL_3X3)
    fragment_ids, fragment_count = ndimage.label(mask & ~smoothed, _KERNEL_3X3)
    is_restored = np.zeros(fragment_count + 1, bool)
    is_restored[fragment_ids[_compute_distance(smoothed) > 2 * _SMOOTHING_SIGMA]] = True
    adjacent_ids = ndimage.maximum_filter(component_ids, 3)
    is_contact = (fragment_ids > 0) & (adjacent_ids > 0)
    contacts = np.unique(np.stack([fragment_ids, adjacent_ids])[:, is_contact], axis=1)
    is_restored |= np.bincount(contacts[0], minlength=fragment_count + 1) > 1
    is_restored[0] = False
    return smoothed | is_restored[fragment_ids]


def _compute_pruned_skeleton(mask: Mask) -> Mask:
    from skimage.morphology import skeletonize  # The light install lacks scikit-image.

    radii = _compute_distance(~np.pad(mask, 1))[1:-1, 1:-1]
    skeleton = thin(skeletonize(np.ascontiguousarray(mask)))
    for _ in range(_PRUNING_ITERATIONS):
        if not (spurs := _find_shortest_spurs(skeleton, radii)):
            break
        skeleton[tuple(np.concatenate(spurs).T)] = False
        skeleton = thin(skeleton)
    return skeleton


def _find_shortest_spurs(skeleton: Mask, radii: NDArray) -> list[NDArray[np.intp]]:
    """For each junction, find the (N, 2) pixels of the spur that extends least beyond its disk."""
    window_sums = cv2.filter2D(
        skeleton.view(np.uint8), -1, _KERNEL_3X3, borderType=cv2.BORDER_CONSTANT
    )
    degrees = np.where(skeleton, window_sums - 1, 0)
    _, junction_ids = cv2.connectedComponents((degrees >= 3).view(np.uint8))
    _, branch_ids = cv2.connectedComponents((skeleton & (degrees < 3)).view(np.uint8))
    junction_points, points = np.argwhere(degrees >= 3), np.argwhere(skeleton)
    point_branch_ids = branch_ids[tuple(points.T)]

    shortest: dict[int, tuple[float, NDArray[np.intp]]] = {}
    for branch_id in np.unique(branch_ids[degrees == 1]):
        branch = points[point_branch_ids == branch_id]
        is_adjacent = (np.abs(junction_points[:, None] - branch).max(axis=2) <= 1).any(axis=1)
        if not is_adjacent.any():
            continue
        junction = tuple(junction_points[is_adjacent][0])
        extent = (np.hypot(*(branch - junction).T) + radii[tuple(branch.T)]).max()
        min_extent, _ = shortest.get(junction_ids[junction], (np.inf, None))
        if extent < min(min_extent, _MAX_SPUR_EXTENT * radii[junction]):
            shortest[junction_ids[junction]] = extent, branch
    return [branch for _, branch in shortest.values()]
