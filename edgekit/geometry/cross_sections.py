"""Subpixel centers and widths of a skeleton's chains, from cross sections of the foreground.

A cross section is unreliable near a junction, where it includes other lines, and near an endpoint,
where thinning bends the skeleton. The rest of a chain is its core.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.chains import Chains
from edgekit.geometry.curves import Indices, Points
from edgekit.geometry.foreground import Foreground
from edgekit.ops.jit import kernel

_SMOOTHING_PASSES = 12  # A standard deviation of 2.4 points, which removes the pixel grid's steps.
_MIN_WIDTH = 1.0  # A mask does not resolve narrower lines.
_WIDTH_TOLERANCE = 1.0  # The variation of a rasterized line's width, in pixels.
_MAX_CLIPPED_LENGTH = 5  # A line that touches the border for more widths than this runs along it.


class Cores(NamedTuple):
    """The cores of B chains, with M points in total.

    Attributes:
        chains: The chains, cropped to their cores of at least one point.
        points: (M,) centers.
        widths: (M,) widths in pixels.
        tangents: (B,) unit tangents of the skeleton at the first point of each core.
    """

    chains: Chains
    points: Points
    widths: NDArray[np.float64]
    tangents: Points


def measure_cores(
    foreground: Foreground,
    chains: Chains,
    points: Points,
    radii: NDArray[np.float64],
    is_junction: NDArray[np.bool_],
) -> Cores:
    """Find the core of each chain, and measure its centers and widths.

    Args:
        foreground: The foreground from which the skeleton was extracted.
        chains: B chains of the skeleton, with M points in total.
        points: (M,) coordinates of the skeleton.
        radii: (2, B) positive inscribed radius at each end of a chain.
        is_junction: (2, B) whether that end is a junction.
    """
    points = chains.smooth_values(points, _SMOOTHING_PASSES, fix_ends=True)
    normals = chains.compute_normals(points)
    # Inside a junction, a ray could follow another line across the whole image.
    limits = _compute_ray_limits(points, chains.bounds, radii * is_junction)
    distances, is_clipped = foreground.cast_rays(points, [normals, -normals], limits)
    end_indices = _find_cores(
        distances[0] + distances[1],
        is_clipped[0] | is_clipped[1],
        limits,
        chains.bounds,
        chains.is_cycle,
        radii,
        is_junction,
    )
    cores, indices = chains.crop(end_indices)
    tangents = -1j * normals[end_indices[0]]
    points, normals = points[indices], normals[indices]
    points = _center_points(cores, points, normals, distances.take(indices, axis=1))
    # The centered points give more accurate normals than the skeleton, unless there are too few.
    has_normals = cores.broadcast_values(cores.point_counts > 4)
    normals = np.where(has_normals, cores.compute_normals(points), normals)
    distances = foreground.cast_rays(points, [normals, -normals]).distances
    widths = _compute_widths(points, normals, distances, cores.bounds)
    widths = cores.smooth_values(widths, _SMOOTHING_PASSES, fix_ends=False)
    return Cores(cores, _center_points(cores, points, normals, distances), widths, tangents)


def _center_points(chains: Chains, points: Points, normals: Points, distances: NDArray) -> Points:
    """Move `points` to the midpoints of the cross sections `distances` (2, M), and smooth them."""
    left, right = distances
    # A much longer ray has entered a protrusion, such as a pruned branch, and reached no border.
    has_walls = abs(left - right) < np.minimum(left, right) / 2 + 2
    points = points + normals * ((left - right) / 2 * has_walls)
    smoothed = chains.smooth_values(points, _SMOOTHING_PASSES, fix_ends=True)
    # Adding the smoothed residual (Tukey's twicing) compensates for the shrinkage of bends.
    return smoothed + chains.smooth_values(points - smoothed, _SMOOTHING_PASSES, fix_ends=True)


@kernel
def _compute_ray_limits(points: Points, bounds: Indices, junction_radii: NDArray) -> NDArray:
    """Return 0 for the points in the inscribed disc of a junction, and infinity for the others."""
    limits = np.full(len(points), np.inf)
    for chain in range(len(bounds) - 1):
        first, last = bounds[chain], bounds[chain + 1] - 1
        for side, (start, step) in enumerate(((first, 1), (last, -1))):
            radius, index = junction_radii[side, chain], start
            # The first link is not counted, because merging junctions may have lengthened it.
            while radius and first <= index <= last:
                if index != start and abs(points[index] - points[start + step]) > radius:
                    break
                limits[index] = 0
                index += step
    return limits


@kernel
def _find_cores(
    widths: NDArray[np.float64],
    is_clipped: NDArray[np.bool_],
    limits: NDArray[np.float64],
    bounds: Indices,
    is_cycle: NDArray[np.bool_],
    radii: NDArray[np.float64],
    is_junction: NDArray[np.bool_],
) -> Indices:
    """Return the (2, B) indices of the first and last point of each core."""
    end_indices, margins = np.empty((2, len(is_cycle)), np.int64), np.empty(2, np.int64)
    for chain in range(len(is_cycle)):
        first, last = bounds[chain], bounds[chain + 1] - 1
        count = last - first + 1
        for side, (start, step) in enumerate(((first, 1), (last, -1))):
            radius = radii[side, chain]
            if is_cycle[chain]:
                margins[side] = 0
            elif is_junction[side, chain]:
                margins[side] = _find_junction_margin(widths, limits, start, step, count, radius)
            else:
                margins[side] = _find_endpoint_margin(
                    widths, is_clipped, start, step, count, radius
                )
        total = margins[0] + margins[1]
        if total >= count:  # One point remains, which divides the overlap.
            margins[0] = round((count - 1) * margins[0] / total)
            margins[1] = count - 1 - margins[0]
        end_indices[0, chain], end_indices[1, chain] = first + margins[0], last - margins[1]
    return end_indices


@kernel
def _find_junction_margin(
    widths: NDArray, limits: NDArray, start: int, step: int, count: int, radius: float
) -> int:
    """Count the points from a junction until the width stops decreasing."""
    margin, window = 0, int(2 * radius) + 4
    while margin < count and not limits[start + step * margin]:
        margin += 1
    max_margin = min(margin + 2 * window, count)
    while margin < max_margin:
        width, narrower_count = widths[start + step * margin], 0
        for offset in range(margin + 1, min(margin + window + 1, count)):
            narrower_count += 0 < widths[start + step * offset] < width - _WIDTH_TOLERANCE
        if 4 * narrower_count < window:
            break
        margin += 1
    return margin + int(radius / 3)


@kernel
def _find_endpoint_margin(
    widths: NDArray, is_clipped: NDArray[np.bool_], start: int, step: int, count: int, radius: float
) -> int:
    """Count the points from an endpoint that bend into a corner, or that the image border cuts.

    The further a skeleton enters a corner of a flat cap, the smaller is its endpoint's `radius`.
    """
    margin, scanned_count, width = 0, 0, 0.0
    while margin < count:
        while scanned_count < min(2 * margin + 3, count):
            width = max(width, widths[start + step * scanned_count])
            scanned_count += 1
        if margin >= min(width - 2 * radius + 2, 0.75 * width):
            break
        margin += 1
    unclipped = margin
    while unclipped < count and is_clipped[start + step * unclipped]:
        unclipped += 1
    if margin < unclipped < count:
        width = widths[start + step * unclipped]
        if unclipped <= _MAX_CLIPPED_LENGTH * width:
            return unclipped + int(width / 4) + 1
    return margin


@kernel
def _compute_widths(
    points: Points, normals: Points, distances: NDArray, bounds: Indices
) -> NDArray:
    """Return the lengths of the cross sections, limited by the inscribed disc.

    The limit applies at corners and protrusions. The disc's diameter alone would be biased, because
    it is a minimum over the noise of the outline.
    """
    widths = np.empty(len(points))
    for chain in range(len(bounds) - 1):
        first, stop = bounds[chain], bounds[chain + 1]
        for index in range(first, stop):
            left, right = distances[0, index], distances[1, index]
            window, diameter = int(min(left, right)) + 2, 0.0
            for side in range(2):
                squared_distance = distances[side, index] ** 2
                for other in range(max(index - window, first), min(index + window + 1, stop)):
                    distance, normal = distances[side, other] * (1 - 2 * side), normals[other]
                    offset = points[other] - points[index]
                    dx, dy = (
                        offset.real + distance * normal.real,
                        offset.imag + distance * normal.imag,
                    )
                    if distance != 0:
                        squared_distance = min(squared_distance, dx * dx + dy * dy)
                diameter += min(np.sqrt(squared_distance), 1.5 * min(left, right) + 1)
            widths[index] = max(min(left + right, diameter + _WIDTH_TOLERANCE), _MIN_WIDTH)
    return widths
