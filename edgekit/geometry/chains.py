"""Chains: the sequences of points between the endpoints and junctions of curves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.curves import Curves, Indices, Points
from edgekit.ops.jit import kernel


@dataclass(frozen=True)
class Chains:
    """B non-empty chains, concatenated to M points. An axis of size 2 is (start, end).

    Attributes:
        path: (M,) indices of the points in the curves. A junction appears once for each link.
        bounds: (B + 1,) slice bounds of the chains in `path`.
        is_cycle: (B,) whether a chain is a loop without a junction. It ends with its first point.
    """

    path: Indices
    bounds: Indices
    is_cycle: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.is_cycle)

    @cached_property
    def end_indices(self) -> Indices:
        """(2, B) indices in `path` of each chain's first and last point."""
        return np.stack([self.bounds[:-1], self.bounds[1:] - 1])

    @cached_property
    def nodes(self) -> Indices:
        """(2, B) indices in the curves of each chain's first and last point."""
        return self.path[self.end_indices]

    @cached_property
    def point_counts(self) -> Indices:
        """(B,) number of points in each chain."""
        return np.diff(self.bounds)

    def broadcast_values(self, values: NDArray) -> NDArray:
        """Repeat one value per chain (..., B) for each of its points, as (..., M)."""
        return np.repeat(values, self.point_counts, axis=-1)

    def sum_values(self, values: NDArray) -> NDArray:
        """Sum one value per point (M,) over each chain, as (B,)."""
        return np.add.reduceat(values, self.bounds[:-1])

    def compute_steps(self, points: Points) -> NDArray[np.float64]:
        """Return the distance of each of `points` (M,) from the previous one in its chain, or 0."""
        steps = np.zeros(len(points))
        np.abs(points[1:] - points[:-1], out=steps[1:])
        steps[self.bounds[:-1]] = 0
        return steps

    def compute_lengths(self, points: Points) -> NDArray[np.float64]:
        """Return the (B,) arc lengths of the chains through `points` (M,)."""
        return self.sum_values(self.compute_steps(points))

    def compute_normals(self, points: Points) -> Points:
        """Return the (M,) unit normals of the chains through `points` (M,)."""
        return _compute_normals(points, self.bounds, self.is_cycle)

    def smooth_values(self, values: NDArray, passes: int, *, fix_ends: bool) -> NDArray:
        """Like `Curves.smooth_values` for `values` (M,), but separately for each chain."""
        return _smooth_values(values, self.bounds, self.is_cycle, passes, fix_ends)

    def crop(self, end_indices: Indices) -> tuple[Self, Indices]:
        """Crop each chain to the inclusive range `end_indices` (2, B) of indices in `path`.

        Returns:
            The cropped chains, and the index in `path` of each of their points.
        """
        counts = end_indices[1] - end_indices[0] + 1
        bounds = np.append(0, counts.cumsum())
        indices = np.arange(bounds[-1]) + np.repeat(end_indices[0] - bounds[:-1], counts)
        return type(self)(self.path[indices], bounds, self.is_cycle), indices


def trace_chains(curves: Curves) -> Chains:
    """Split `curves` at their junctions.

    Args:
        curves: The curves. Isolated points are omitted.

    Returns:
        The chains, which together contain each link once.
    """
    path, bounds = _trace_chains(curves.links.ravel(), curves.degrees)
    return Chains(path, bounds, curves.degrees[path[bounds[:-1]]] == 2)


@kernel
def _trace_chains(link_ends: Indices, degrees: Indices) -> tuple[Indices, Indices]:
    """Return the concatenated point indices of all chains, and the slice bounds of the chains.

    Link k connects the points `link_ends[k]` and `link_ends[k + link_count]`.
    """
    link_count = len(link_ends) // 2
    ends_by_point, stops = np.empty_like(link_ends), np.cumsum(degrees) - degrees
    for end, point in enumerate(link_ends):  # A counting sort.
        ends_by_point[stops[point]] = end
        stops[point] += 1
    is_visited = np.zeros(len(link_ends), np.bool_)
    path, bounds = np.empty_like(link_ends), np.zeros(link_count + 1, np.int64)
    path_length = chain_count = 0
    # The first pass starts at endpoints and junctions. The links that remain form simple cycles.
    for include_cycles in (False, True):
        for start in range(len(degrees)):
            if degrees[start] == 2 and not include_cycles:
                continue
            for index in range(stops[start] - degrees[start], stops[start]):
                end = ends_by_point[index]
                if is_visited[end]:
                    continue
                path[path_length] = start
                path_length += 1
                while not is_visited[end]:
                    opposite_end = end + link_count if end < link_count else end - link_count
                    is_visited[end] = is_visited[opposite_end] = True
                    path[path_length] = point = link_ends[opposite_end]
                    path_length += 1
                    if degrees[point] == 2:  # Continue along the point's other link.
                        stop = stops[point]
                        end = ends_by_point[stop - 1] + ends_by_point[stop - 2] - opposite_end
                chain_count += 1
                bounds[chain_count] = path_length
    return path[:path_length], bounds[: chain_count + 1]


@kernel
def _compute_normals(points: Points, bounds: Indices, is_cycle: NDArray[np.bool_]) -> Points:
    normals = np.empty_like(points)
    for chain in range(len(is_cycle)):
        first, last = bounds[chain], bounds[chain + 1] - 1
        for index in range(first, last + 1):
            tangent = points[min(index + 1, last)] - points[max(index - 1, first)]
            if is_cycle[chain] and not first < index < last:
                tangent = points[first + 1] - points[last - 1]
            norm = np.sqrt(tangent.real**2 + tangent.imag**2)
            normals[index] = complex(-tangent.imag / norm, tangent.real / norm) if norm else 1j
    return normals


@kernel
def _smooth_values(
    values: NDArray, bounds: Indices, is_cycle: NDArray[np.bool_], passes: int, fix_ends: bool
) -> NDArray:
    """Apply a binomial filter of `2 * passes + 1` taps, as repeated sums of adjacent values."""
    smoothed = values.copy()
    buffer = np.empty(len(values) + 2 * passes, values.dtype)
    for chain in range(len(is_cycle)):
        source = values[bounds[chain] : bounds[chain + 1]]
        last = len(source) - 1
        if not last:
            continue
        for index in range(last + 1):
            buffer[passes + index] = source[index]
        for offset in range(1, passes + 1):
            if is_cycle[chain]:
                before, after = buffer[passes + last - offset], buffer[passes + offset]
            else:
                before, after = buffer[passes + offset], buffer[passes + last - offset]
                if fix_ends:  # A point reflection preserves the end values and linear trends.
                    before, after = 2 * source[0] - before, 2 * source[last] - after
            buffer[passes - offset], buffer[passes + last + offset] = before, after
        for count in range(last + 2 * passes, last, -1):
            for index in range(count):
                buffer[index] += buffer[index + 1]
        scale = 0.25**passes
        for index in range(last + 1):
            smoothed[bounds[chain] + index] = buffer[index] * scale
    return smoothed
