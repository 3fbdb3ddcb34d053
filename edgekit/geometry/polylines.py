"""Conversion of curves to polylines between their endpoints and junctions."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.chains import trace_chains
from edgekit.geometry.curves import Curves, Indices, Points
from edgekit.ops.jit import kernel


class Polyline(NamedTuple):
    """A line from one endpoint or junction to the next.

    Attributes:
        points: float64 (N, 2) coordinates x and y, with pixel centers at integers. A closed line
            ends with its first point, and lines that meet share the junction's coordinates exactly.
        confidence: The mean of the edge map along the line.
    """

    points: NDArray[np.float64]
    confidence: float


def trace_polylines(
    curves: Curves, confidence: NDArray[np.floating], tolerance: float = 0
) -> list[Polyline]:
    """Split `curves` into polylines at their junctions.

    Args:
        curves: The curves. Isolated points are omitted.
        confidence: The (H, W) map from which the curves were extracted.
        tolerance: The maximum distance, in pixels, from a removed point to its simplified line
            (Douglas and Peucker, 1973). With 0, all points are kept.

    Returns:
        The polylines, which together contain each link once.

    >>> from edgekit.geometry.curves import extract_curves
    >>> corner = np.array([[1, 1, 1], [0, 0, 1], [0, 0, 1]], bool)
    >>> trace_polylines(extract_curves(corner), corner * 0.5, 0.1)[0].points.tolist()
    [[0.0, 0.0], [2.0, 0.0], [2.0, 2.0]]
    """
    chains = trace_chains(curves)
    path, bounds = chains.path, chains.bounds
    if not len(path):
        return []
    values = confidence.ravel()[curves.pixels[path]]
    means = np.add.reduceat(values, bounds[:-1], dtype=float) / np.diff(bounds)
    points = curves.points[path]
    if tolerance:
        corners = np.flatnonzero(select_corners(points, bounds, float(tolerance)))
        points, bounds = points[corners], np.searchsorted(corners, bounds)
    coordinates = np.stack([points.real, points.imag], axis=1)
    return [
        Polyline(coordinates[start:stop], mean)
        for (start, stop), mean in zip(pairwise(bounds.tolist()), means.tolist(), strict=True)
    ]


def extract_region_border(regions: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Extract the inner boundary of a mask.

    Args:
        regions: bool (H, W).

    Returns:
        bool (H, W): the pixels with a 4-connected neighbor outside the mask or the image.
    """
    padded = np.pad(regions, 1)
    return regions & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:])


@kernel
def select_corners(points: Points, bounds: Indices, tolerance: float) -> NDArray[np.bool_]:
    """Return the mask of the points that the Douglas-Peucker algorithm keeps."""
    is_corner = np.zeros(len(points), np.bool_)
    stack = [(bounds[chain], bounds[chain + 1] - 1) for chain in range(len(bounds) - 1)]
    while stack:
        first, last = stack.pop()
        is_corner[first] = is_corner[last] = True
        chord = points[last] - points[first]
        # A closed chain is always split, so that it cannot collapse to one point.
        farthest, max_distance = -1, tolerance if chord else 0.0
        for index in range(first + 1, last):
            offset = points[index] - points[first]
            projection = min(max((offset / chord).real, 0.0), 1.0) if chord else 0.0
            distance = abs(offset - projection * chord)
            if distance > max_distance:
                farthest, max_distance = index, distance
        if farthest >= 0:
            stack.append((first, farthest))
            stack.append((farthest, last))
    return is_corner
