"""Conversion of a label image to polygons that share their borders."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import EdgekitError
from edgekit.geometry.curves import Indices
from edgekit.geometry.polylines import select_corners
from edgekit.geometry.watershed import LabelImage, label_components
from edgekit.ops.jit import kernel


class Polygon(NamedTuple):
    """One 4-connected region. Each ring is closed, and ends with its first point.

    Attributes:
        id: The region's value in the label image.
        area: The number of its pixels.
        exterior: float64 (N, 2) coordinates x and y, clockwise on the screen. Pixel centers are at
            integers, so the points are pixel corners at half-integers.
        holes: The rings around enclosed regions, counterclockwise.
    """

    id: int
    area: int
    exterior: NDArray[np.float64]
    holes: list[NDArray[np.float64]]


def trace_polygons(regions: ArrayLike, simplify: float = 0) -> list[Polygon]:
    """Trace the outline of each region. Adjacent polygons have identical points on their border.

    Args:
        regions: Integer ids (H, W). Pixels of id 0 belong to no polygon.
        simplify: The tolerance, in pixels, of each border's Douglas-Peucker simplification.
            Junctions and the image's corners remain. With 0, the polygons follow the pixels.

    Returns:
        One polygon for each 4-connected component, in the order of the ids.

    Raises:
        EdgekitError: If `regions` has another shape or type, or `simplify` is negative.

    >>> trace_polygons([[1, 1, 2]])[1].exterior.tolist()
    [[1.5, -0.5], [2.5, -0.5], [2.5, 0.5], [1.5, 0.5], [1.5, -0.5]]
    """
    regions = np.asarray(regions)
    if regions.ndim != 2 or regions.dtype.kind not in "ui":
        raise EdgekitError(
            f"`regions` must hold integer ids of shape (H, W), got {regions.dtype} {regions.shape}."
        )
    if not 0 <= simplify < np.inf:
        raise EdgekitError(f"`simplify` must be 0 or more pixels, got {simplify:g}.")
    components = label_components(regions)
    if not components.any():
        return []
    points, is_junction, bounds, pixels = _trace_rings(np.pad(components, 1, constant_values=-1))
    is_exterior = _compute_signed_areas(points, bounds) > 0
    if simplify:
        is_kept = _select_points(points, is_junction, bounds, float(simplify))
        points, bounds = points[is_kept], np.searchsorted(np.flatnonzero(is_kept), bounds)
    coordinates = np.stack([points.real, points.imag], axis=1) - 0.5
    areas = np.bincount(components.ravel())
    polygons: dict[int, Polygon] = {}
    # Rings are in raster order, so each exterior precedes its holes.
    for index, (start, stop) in enumerate(pairwise(bounds)):
        component, ring = components.flat[pixels[index]], coordinates[start:stop]
        if is_exterior[index]:
            region_id = int(regions.flat[pixels[index]])
            polygons[component] = Polygon(region_id, int(areas[component]), ring, [])
        else:
            polygons[component].holes.append(ring)
    return sorted(polygons.values(), key=lambda polygon: polygon.id)


def _compute_signed_areas(points: NDArray[np.complex128], bounds: Indices) -> NDArray[np.float64]:
    cross_products = np.append((points[:-1].conj() * points[1:]).imag, 0)
    cross_products[bounds[1:] - 1] = 0
    return np.add.reduceat(cross_products, bounds[:-1]) / 2


def _select_points(
    points: NDArray[np.complex128],
    is_junction: NDArray[np.bool_],
    bounds: Indices,
    tolerance: float,
) -> NDArray[np.bool_]:
    """Simplify each border between two junctions. A point that one side keeps, both sides keep."""
    point_ids = np.unique(points, return_inverse=True)[1]
    # `select_corners` takes disjoint chains, so a junction inside a ring is repeated.
    is_split = is_junction.copy()
    is_split[bounds[:-1]] = is_split[bounds[1:] - 1] = False
    path = np.repeat(np.arange(len(points)), 1 + is_split)
    chain_bounds = np.union1d(np.searchsorted(path, bounds), np.flatnonzero(np.diff(path) == 0) + 1)
    is_selected = np.zeros(len(points), bool)
    is_selected[point_ids[path[select_corners(points[path], chain_bounds, tolerance)]]] = True
    original_areas = _compute_signed_areas(points, bounds)
    while True:  # A ring that would lose over half of its area keeps all of its points.
        is_kept = is_selected[point_ids]
        new_bounds = np.searchsorted(np.flatnonzero(is_kept), bounds)
        is_collapsed = _compute_signed_areas(points[is_kept], new_bounds) / original_areas <= 0.5
        if not is_collapsed.any():
            return is_kept
        is_selected[point_ids[np.repeat(is_collapsed, np.diff(bounds))]] = True


@kernel
def _trace_rings(
    padded: LabelImage,
) -> tuple[NDArray[np.complex128], NDArray[np.bool_], Indices, Indices]:
    """Follow the pixel sides around each component of an image that is padded with -1.

    Returns:
        The turns and junctions of all rings as x + iy, where 0 is the image's top left corner;
        whether each is a junction; the bounds of the rings; and a flat pixel index for each ring.
    """
    height, width = padded.shape[0] - 2, padded.shape[1] - 2
    # Directions are east, south, west and north, with the component on the right. From the corner
    # (row, column), the pixel ahead and to the right is `padded[row + ..., column + ...]`.
    row_steps, column_steps = (0, 1, 0, -1), (1, 0, -1, 0)
    row_offsets, column_offsets = (1, 1, 0, 0), (1, 0, 0, 1)
    is_top_visited = np.zeros((height, width), np.bool_)
    # numba infers each list's type from its first item, which is a placeholder except in `bounds`.
    points, is_junction, bounds, pixels = [0j], [False], [0], [0]
    for start_row in range(height):
        for start_column in range(width):
            component = padded[start_row + 1, start_column + 1]
            has_top_side = component > 0 and padded[start_row, start_column + 1] != component
            if not has_top_side or is_top_visited[start_row, start_column]:
                continue
            row, column, direction = start_row, start_column, 0
            points.append(complex(column, row))  # The first top side of a ring follows a turn.
            is_junction.append(True)
            while not (direction == 0 and is_top_visited[row, column]):
                if direction == 0:
                    is_top_visited[row, column] = True
                row, column = row + row_steps[direction], column + column_steps[direction]
                left, behind = (direction + 3) % 4, (direction + 2) % 4
                ahead_right = padded[
                    row + row_offsets[direction], column + column_offsets[direction]
                ]
                ahead_left = padded[row + row_offsets[left], column + column_offsets[left]]
                neighbor = padded[row + row_offsets[behind], column + column_offsets[behind]]
                side_count = (
                    int(component != ahead_right)
                    + int(ahead_right != ahead_left)
                    + int(ahead_left != neighbor)
                    + 1
                )
                # Where a component touches itself diagonally, turning left keeps each ring simple.
                turn = 3 if ahead_left == component else 0 if ahead_right == component else 1
                direction = (direction + turn) % 4
                if turn or side_count > 2:
                    points.append(complex(column, row))
                    is_image_corner = row % height == 0 and column % width == 0
                    is_junction.append(side_count > 2 or is_image_corner)
            bounds.append(len(points) - 1)
            pixels.append(start_row * width + start_column)
    return np.array(points)[1:], np.array(is_junction)[1:], np.array(bounds), np.array(pixels)[1:]
