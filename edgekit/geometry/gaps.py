"""Closing of the gaps in a mask, by bridges that continue its lines at their own width."""

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.centerlines import Centerlines
from edgekit.geometry.curves import Curves, Points
from edgekit.geometry.foreground import Foreground
from edgekit.geometry.linking import MAX_GAP_ANGLE, TANGENT_LENGTH
from edgekit.ops.jit import kernel

_STEP = 0.25  # The distance in pixels between the samples of a ray, and of a bridge.


def close_gaps(
    foreground: Foreground, skeleton: Curves, centerlines: Centerlines, max_gap: float
) -> Foreground:
    """Connect each endpoint to the nearest foreground in its direction.

    Args:
        foreground: The foreground.
        skeleton: Its skeleton.
        centerlines: The skeleton's centerlines, with widths.
        max_gap: The maximum length, in pixels, of the background that a bridge crosses.

    Returns:
        The union of the foreground and the bridges.
    """
    chains, points, widths, nodes, is_on_border, _ = centerlines
    assert widths is not None
    ends = chains.end_indices
    inner_indices = (ends + np.array([[1], [-1]]) * (TANGENT_LENGTH - 1)).clip(*ends)
    tangents = points[ends] - points[inner_indices]
    is_open = (skeleton.degrees[nodes] == 1) & ~is_on_border & (tangents != 0)
    ends, tangents = ends[is_open], tangents[is_open] / abs(tangents[is_open])
    max_gap = min(max_gap, float(np.hypot(*foreground.mask.shape)))
    bridges = _draw_bridges(foreground.mask, points[ends], tangents, widths[ends] / 2, max_gap)
    return foreground.add_pixels(bridges)


@kernel
def _draw_bridges(
    mask: NDArray[np.bool_], endpoints: Points, tangents: Points, radii: NDArray, max_gap: float
) -> NDArray[np.bool_]:
    bridges = np.zeros_like(mask)
    height, width = mask.shape
    for index in range(len(endpoints)):
        origin, radius = endpoints[index], radii[index]
        best_direction, best_distance, min_cost = 0j, 0.0, np.inf
        ray_count = int(2 * MAX_GAP_ANGLE * (radius + max_gap)) + 1  # Half a pixel apart.
        for ray in range(-ray_count, ray_count + 1):
            rotation = np.exp(1j * MAX_GAP_ANGLE * ray / ray_count)
            direction = tangents[index] * rotation
            distance = _find_gap_end(mask, origin, direction, radius, max_gap)
            cost = distance * (rotation.real + 2 * abs(rotation.imag))  # As in `link_lines`.
            if cost < min_cost:
                best_direction, best_distance, min_cost = direction, distance, cost
        if min_cost == np.inf:
            continue
        # A sample sets its nearest pixel, which adds half a pixel to each side.
        side_count = int((radius - 0.5) / _STEP)
        for tangent_offset in range(int(best_distance / _STEP) + 1):
            for normal_offset in range(-side_count, side_count + 1):
                point = origin + best_direction * complex(tangent_offset, normal_offset) * _STEP
                row, column = round(point.imag), round(point.real)
                if 0 <= row < height and 0 <= column < width:
                    bridges[row, column] = True
    return bridges


@kernel
def _find_gap_end(
    mask: NDArray[np.bool_], origin: complex, direction: complex, radius: float, max_gap: float
) -> float:
    """Return the distance at which a ray reenters `mask` within `max_gap`, or else infinity."""
    distance = gap = 0.0
    while gap <= max_gap:
        distance += _STEP
        point = origin + distance * direction
        row, column = round(point.imag), round(point.real)
        if not (0 <= row < mask.shape[0] and 0 <= column < mask.shape[1]):
            break
        if not mask[row, column]:
            gap += _STEP
        elif distance <= radius + 1:  # The ray is still in the line's own cap.
            gap = 0.0
        elif gap:
            return distance
    return np.inf
