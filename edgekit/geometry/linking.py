"""Edge linking: conversion of a thin, fragmented edge map to connected lines.

The kernels work on flattened, zero-padded masks. `offsets` holds the flat offsets of the eight
neighbors, clockwise from the east, so even directions are orthogonal and `offsets[2]` is the width.
"""

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.curves import Indices
from edgekit.ops.jit import kernel
from edgekit.ops.thinning import thin

Mask = NDArray[np.bool_]

# Lengths and areas are in pixels. docs/model-card.md describes how the values were selected.
_MAX_GAP = 5  # The maximum distance by which an endpoint is extended.
MAX_GAP_ANGLE = np.radians(32)  # The maximum angle between a line and its extension.
_MAX_HOLE_AREA = 16  # A loop around at most this area is treated as one doubled line.
_MAX_SPUR_LENGTH = 5  # A branch from a junction to an endpoint is removed up to this length.
_MAX_BORDER_TAIL_LENGTH = 8  # The same for the end of a line that runs along the image border.
_MIN_COMPONENT_MASS = 20  # The minimum sum of an open component's values, in units of `cutoff`.
_MAX_NOISE_AREA = 4  # A component of at most this area is removed regardless of its values.
TANGENT_LENGTH = 6  # The number of pixels from which the direction at an endpoint is estimated.
_MAX_SHORT_LENGTH = 3  # Up to this length the direction is unreliable, so only endpoints join.
_DOUBLE_EDGE_RADIUS = 3.7  # A pixel is removed if, within this distance, another pixel's value
_DOUBLE_EDGE_RATIO = 4  # exceeds its own by this factor.
_BORDER_WIDTH = 3  # A line is a border artifact if it stays within this distance of the border
_MIN_BORDER_LINE_LENGTH = 24  # for at least this length.

_NEIGHBOR_STEPS = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_WINDOW_STEPS = np.mgrid[-_MAX_GAP : _MAX_GAP + 1, -_MAX_GAP : _MAX_GAP + 1]
_DOUBLE_EDGE_STEPS = np.argwhere(np.hypot(*_WINDOW_STEPS) <= _DOUBLE_EDGE_RADIUS) - _MAX_GAP


def link_lines(levels: NDArray[np.uint8], cutoff: int) -> Mask:
    """Threshold a thin edge map, close its gaps, and remove spurs and weak components.

    Args:
        levels: uint8 (H, W) edge map.
        cutoff: The minimum gray level of an edge pixel, in [1, 255].

    Returns:
        bool (H, W) with 8-connected lines that are one pixel wide.

    Raises:
        ValueError: If `levels` is not two-dimensional or `cutoff` is out of range.

    >>> dashes = np.zeros((3, 30), np.uint8)
    >>> dashes[1, :12] = dashes[1, 15:] = 200
    >>> bool(link_lines(dashes, 50)[1].all())
    True
    """
    if levels.ndim != 2:
        raise ValueError(f"levels must have shape (H, W), got {levels.shape}.")
    if not 1 <= cutoff <= 255:
        raise ValueError(f"cutoff must be in [1, 255], got {cutoff}.")
    padding = max(_MAX_GAP, _MAX_HOLE_AREA) + 2  # Keeps every kernel access in bounds.
    is_border = np.zeros(np.add(levels.shape, 2 * padding), bool)
    is_border[[padding, -padding - 1]] = is_border[:, [padding, -padding - 1]] = True
    levels = np.pad(levels, padding)
    strides = levels.shape[1], 1
    values, offsets = levels.ravel(), _NEIGHBOR_STEPS @ strides

    def fill_and_thin(lines: Mask) -> tuple[Mask, Indices]:
        _fill_holes(lines, np.flatnonzero(lines), offsets, _MAX_HOLE_AREA)
        lines = thin(lines.reshape(levels.shape)).ravel()
        return lines, np.flatnonzero(lines)

    lines = values >= cutoff
    _remove_double_edges(lines, np.flatnonzero(lines), _DOUBLE_EDGE_STEPS @ strides, values)
    lines, pixels = fill_and_thin(lines)
    _close_gaps(lines, pixels, offsets)
    lines, pixels = fill_and_thin(lines)
    _prune_spurs(lines, pixels, offsets)
    lines, pixels = fill_and_thin(lines)
    _prune_border_tails(lines, pixels, offsets, is_border.ravel())
    _remove_weak_components(lines, np.flatnonzero(lines), offsets, values, cutoff)
    return lines.reshape(levels.shape)[padding:-padding, padding:-padding].copy()


def fill_holes(mask: Mask, max_area: int) -> Mask:
    """Fill the 4-connected holes of a mask that have at most `max_area` pixels.

    Args:
        mask: bool (H, W).
        max_area: The maximum area of a filled hole. A hole must not touch the image border.

    Returns:
        A new bool (H, W) array.
    """
    height, width = mask.shape
    padding = max_area + 2  # Keeps every kernel access in bounds.
    padded = np.zeros((height + 2 * padding, width + 1), bool)
    interior = padded[padding:-padding, :width]
    interior[:] = mask
    flat, offsets = padded.ravel(), _NEIGHBOR_STEPS @ (width + 1, 1)
    _fill_holes(flat, np.flatnonzero(flat), offsets, max_area)
    return interior.copy()


def remove_border_lines(levels: NDArray[np.uint8], cutoff: int) -> NDArray[np.uint8]:
    """Remove long lines along the image border, which are artifacts of scanning or resizing.

    Args:
        levels: uint8 (H, W) edge map.
        cutoff: The minimum gray level of an edge pixel.

    Returns:
        A copy of `levels` in which those lines are 0.
    """
    levels = levels.copy()
    for rotation in range(4):
        border = np.rot90(levels, rotation)[:_BORDER_WIDTH]
        transitions = np.diff((border >= cutoff).any(0), prepend=False, append=False)
        for start, stop in np.flatnonzero(transitions).reshape(-1, 2):
            if stop - start >= _MIN_BORDER_LINE_LENGTH:
                border[:, start:stop] = 0
    return levels


@kernel
def _remove_double_edges(
    lines: Mask, pixels: Indices, window_offsets: Indices, values: NDArray[np.uint8]
) -> None:
    """Remove the weak parallel responses that a blurred edge produces beside its main line.

    A weak line that meets a strong one also loses its last pixels, which `_close_gaps` restores.
    """
    for pixel in pixels:
        for offset in window_offsets:
            if values[pixel + offset] > _DOUBLE_EDGE_RATIO * values[pixel]:
                lines[pixel] = False


@kernel
def _fill_holes(lines: Mask, pixels: Indices, offsets: Indices, max_area: int) -> None:
    """Flood-fill the holes of at most `max_area`, which thinning would preserve as loops."""
    queue = np.empty(max_area + 4, np.int64)
    for pixel in pixels:
        # In row-major order, a hole's first pixel has line pixels above it and to its left.
        queue[0] = seed = pixel + offsets[2]
        if lines[seed] or not lines[seed - 1]:
            continue
        lines[seed], area, head = True, 1, 0
        while head < area <= max_area:
            for offset in offsets[::2]:
                neighbor = queue[head] + offset
                if not lines[neighbor]:
                    queue[area], lines[neighbor] = neighbor, True
                    area += 1
            head += 1
        for filled_pixel in queue[:area]:
            lines[filled_pixel] = area <= max_area


@kernel
def _count_links(lines: Mask, pixel: int, offsets: Indices) -> int:
    count = 0
    for direction in range(8):
        count += _has_link(lines, pixel, offsets, direction)
    return count


@kernel
def _has_link(lines: Mask, pixel: int, offsets: Indices, direction: int) -> bool:
    """Test for a neighbor in `direction`, ignoring a diagonal one next to an orthogonal one."""
    if not lines[pixel + offsets[direction]]:
        return False
    return direction % 2 == 0 or not (
        lines[pixel + offsets[direction - 1]] or lines[pixel + offsets[(direction + 1) % 8]]
    )


@kernel
def _trace_path(lines: Mask, endpoint: int, offsets: Indices, path: Indices) -> int:
    """Fill `path` from `endpoint` up to the next junction or endpoint, and return its length."""
    path[0], previous = endpoint, -1
    for length in range(1, len(path)):
        current = path[length - 1]
        if length > 1 and _count_links(lines, current, offsets) != 2:
            return length
        for direction in range(8):
            neighbor = current + offsets[direction]
            if _has_link(lines, current, offsets, direction) and neighbor != previous:
                path[length] = neighbor
        previous = current
    return len(path)


@kernel
def _is_endpoint(lines: Mask, pixel: int, offsets: Indices) -> bool:
    return lines[pixel] and _count_links(lines, pixel, offsets) == 1


@kernel
def _close_gaps(lines: Mask, pixels: Indices, offsets: Indices) -> None:
    """Extend each endpoint with a straight segment to the nearest line in its direction."""
    width, path = offsets[2], np.empty(TANGENT_LENGTH, np.int64)
    for endpoint in pixels:
        if not _is_endpoint(lines, endpoint, offsets):
            continue
        length = _trace_path(lines, endpoint, offsets, path)
        origin = path[length - 1]
        tangent = complex(endpoint % width - origin % width, endpoint // width - origin // width)
        tangent /= abs(tangent)
        best_gap, min_cost = 0j, np.inf
        for dy in range(-_MAX_GAP, _MAX_GAP + 1):
            for dx in range(-_MAX_GAP, _MAX_GAP + 1):
                target, gap = endpoint + dy * width + dx, complex(dx, dy)
                if lines[target] and 1.5 < abs(gap) <= _MAX_GAP:
                    relative_gap = gap / tangent  # The real axis is along the tangent.
                    joins_endpoint = _is_endpoint(lines, target, offsets)
                    cost = relative_gap.real + 2 * abs(relative_gap.imag) - 2 * joins_endpoint
                    is_aligned = relative_gap.real >= np.cos(MAX_GAP_ANGLE) * abs(gap)
                    is_allowed = joins_endpoint or length > _MAX_SHORT_LENGTH
                    if is_aligned and is_allowed and cost < min_cost:
                        best_gap, min_cost = gap, cost
        step_count = int(max(abs(best_gap.real), abs(best_gap.imag)))
        for step in range(1, step_count):
            point = best_gap * step / step_count
            lines[endpoint + round(point.imag) * width + round(point.real)] = True


@kernel
def _prune_spurs(lines: Mask, pixels: Indices, offsets: Indices) -> None:
    """Remove spurs from shortest to longest, so that a forked line keeps its longer branch."""
    path = np.empty(_MAX_SPUR_LENGTH + 1, np.int64)
    endpoints = [pixel for pixel in pixels if _is_endpoint(lines, pixel, offsets)]
    for max_length in range(2, _MAX_SPUR_LENGTH + 2):
        for endpoint in endpoints:
            if _is_endpoint(lines, endpoint, offsets):
                last = _trace_path(lines, endpoint, offsets, path[:max_length]) - 1
                if _count_links(lines, path[last], offsets) > 2:
                    for pixel in path[:last]:
                        lines[pixel] = False


@kernel
def _prune_border_tails(lines: Mask, pixels: Indices, offsets: Indices, is_border: Mask) -> None:
    """End each line at its first border pixel, because networks bend blurred edges along it."""
    path = np.empty(_MAX_BORDER_TAIL_LENGTH + 1, np.int64)
    for endpoint in pixels:
        if is_border[endpoint] and _is_endpoint(lines, endpoint, offsets):
            length = _trace_path(lines, endpoint, offsets, path)
            first_interior = np.argmin(is_border[path[:length]])  # 0 if all are on the border.
            for index in range(first_interior - 1):
                lines[path[index]] = False


@kernel
def _remove_weak_components(
    lines: Mask, pixels: Indices, offsets: Indices, values: NDArray[np.uint8], cutoff: int
) -> None:
    """Remove tiny components, and those of low mass unless they are closed and above `cutoff`."""
    is_visited, queue = np.zeros_like(lines), np.empty_like(pixels)
    for seed in pixels:
        if is_visited[seed]:
            continue
        queue[0], is_visited[seed] = seed, True
        area, head, mass, endpoint_count = 1, 0, 0, 0
        while head < area:
            pixel = queue[head]
            head += 1
            mass += values[pixel]
            endpoint_count += _is_endpoint(lines, pixel, offsets)
            for offset in offsets:
                if lines[pixel + offset] and not is_visited[pixel + offset]:
                    queue[area], is_visited[pixel + offset] = pixel + offset, True
                    area += 1
        is_closed_contour = not endpoint_count and mass >= area * cutoff
        is_weak = mass < _MIN_COMPONENT_MASS * cutoff and not is_closed_contour
        if area <= _MAX_NOISE_AREA or is_weak:
            for pixel in queue[:area]:
                lines[pixel] = False
