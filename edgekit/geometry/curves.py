"""Curves as graphs of points with subpixel coordinates.

This module uses only NumPy: the default prediction of a large image draws curves, and must not pay
numba's import time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Points = NDArray[np.complex128]
"""Coordinates as x + iy, with pixel centers at integers. Multiplying by i rotates by 90 degrees."""


@dataclass(frozen=True)
class Curves:
    """An undirected graph of N points and L links.

    Attributes:
        points: (N,) coordinates.
        links: (2, L) indices of the linked points, with each pair listed once.
        pixels: (N,) flat index of each point's pixel in the source map.
    """

    points: Points
    links: Indices
    pixels: Indices

    @cached_property
    def degrees(self) -> Indices:
        """(N,) number of links: 1 at an endpoint, 2 inside a line, and more at a junction."""
        return np.bincount(self.links.ravel(), minlength=len(self.points))

    @cached_property
    def _neighbors(self) -> Indices:
        """(2, N) first and last neighbor of each point. An isolated point is its own neighbor."""
        sources, targets = self.links.ravel(), self.links[::-1].ravel()
        neighbors = np.tile(np.arange(len(self.points)), (2, 1))
        neighbors[0, sources[::-1]], neighbors[1, sources] = targets[::-1], targets
        return neighbors

    def with_points(self, points: Points) -> Self:
        """Return a copy with the coordinates `points` (N,) and the same links."""
        curves = replace(self, points=points)
        # The cached properties depend only on the links, so the copy shares them.
        vars(curves).update(degrees=self.degrees, _neighbors=self._neighbors)
        return curves

    def smooth_values(self, values: NDArray, passes: int, rate: NDArray | float = 1) -> NDArray:
        """Smooth one value per point along the curves, with a variance of `passes * rate / 2`.

        Args:
            values: (N,) real or complex values.
            passes: The number of iterations of a three-point filter.
            rate: The strength of the filter in [0, 1], as a scalar or (N,).

        Returns:
            (N,) smoothed values.
        """
        (previous, following), weight = self._neighbors, rate / 4
        for _ in range(passes):
            values = values + weight * (values[previous] + values[following] - 2 * values)
        return values

    def smooth_points(self, passes: int, rate: NDArray | float = 1) -> Self:
        """Return a copy with `smooth_values` applied to all but the endpoints and junctions."""
        return self.with_points(self.smooth_values(self.points, passes, rate * (self.degrees == 2)))

    def compute_normals(self) -> Points:
        """Return the (N,) unit normals. The sign of each is arbitrary."""
        previous, following = self.points[self._neighbors]
        tangents = following - np.where(self.degrees == 1, self.points, previous)
        return 1j * np.exp(1j * np.angle(tangents))

    def rescale(self, old_size: Sequence[int], new_size: Sequence[int]) -> Self:
        """Return a copy in the coordinates of an image resized from `old_size` to `new_size`.

        Both sizes start with (height, width).
        """
        x = (self.points.real + 0.5) * new_size[1] / old_size[1] - 0.5
        y = (self.points.imag + 0.5) * new_size[0] / old_size[0] - 0.5
        return self.with_points(x + 1j * y)

    def rasterize(self, size: Sequence[int]) -> tuple[Indices, Indices]:
        """Draw each link as an 8-connected line segment.

        Args:
            size: The output's (height, width). Points outside it are clipped to its border.

        Returns:
            The flat output index of each drawn pixel, and the source pixel of the nearer end of
            its link.

        >>> line = Curves(np.array([0j, 3 + 1j]), np.array([[0], [1]]), np.array([7, 8]))
        >>> [indices.tolist() for indices in line.rasterize((2, 4))]
        [[0, 1, 6, 7], [7, 7, 8, 8]]
        """
        starts, ends = clip_points(self.points, size).round()[self.links]
        deltas = ends - starts
        step_counts = np.maximum(abs(deltas.real), abs(deltas.imag)).astype(np.int64)
        link_indices = np.repeat(np.arange(len(step_counts)), step_counts + 1)
        first_samples = np.cumsum(step_counts + 1) - (step_counts + 1)
        steps = np.arange(len(link_indices)) - first_samples[link_indices]
        fractions = steps / np.maximum(step_counts, 1)[link_indices]
        samples = (starts[link_indices] + fractions * deltas[link_indices]).round()
        nearest_points = self.links[(fractions > 0.5).astype(np.int64), link_indices]
        return (samples.imag * size[1] + samples.real).astype(np.int64), self.pixels[nearest_points]


def clip_points(points: Points, size: Sequence[int]) -> Points:
    """Clip `points` to the pixel centers of an image of `size` (height, width)."""
    return points.real.clip(0, size[1] - 1) + 1j * points.imag.clip(0, size[0] - 1)


def extract_curves(lines: NDArray[np.bool_]) -> Curves:
    """Convert a mask of thin lines to curves.

    Args:
        lines: bool (H, W).

    Returns:
        One point per set pixel, linked to its 8-connected neighbors.

    >>> extract_curves(np.array([[1, 1], [0, 1]], bool)).links.T.tolist()
    [[0, 1], [1, 2]]
    """
    pixels = np.flatnonzero(lines)
    rows, columns = np.divmod(pixels, lines.shape[1])
    padded = np.pad(lines, 1)

    def has_neighbor(dy: int, dx: int) -> NDArray[np.bool_]:
        return padded[rows + 1 + dy, columns + 1 + dx]

    links = []
    for dy, dx in (0, 1), (1, 1), (1, 0), (1, -1):
        is_linked = has_neighbor(dy, dx)
        if dy and dx:  # A diagonal that duplicates two orthogonal links would create a junction.
            is_linked &= ~(has_neighbor(dy, 0) | has_neighbor(0, dx))
        neighbors = np.searchsorted(pixels, pixels[is_linked] + dy * lines.shape[1] + dx)
        links.append(np.stack([np.flatnonzero(is_linked), neighbors]))
    return Curves(columns + 1j * rows, np.hstack(links), pixels)


def extract_ridges(edges: NDArray[np.float32], min_value: float) -> Curves:
    """Extract the subpixel centerlines of the ridges of a crisp map.

    As in Devernay's method (1995), a point is a maximum along its row or its column, whichever is
    closer to the ridge's normal.

    Args:
        edges: float32 (H, W).
        min_value: The minimum height of a ridge.

    Returns:
        The centerlines. A point's source pixel is the maximum of the three across the ridge.
    """
    width = edges.shape[1]
    blurred = _apply_binomial_filter(edges)
    left, right, above, below = _get_neighbor_values(_apply_binomial_filter(blurred))
    is_vertical = left + right < above + below

    def get_normal_neighbors(image: NDArray) -> tuple[NDArray, NDArray]:
        left, right, above, below = _get_neighbor_values(image)
        return np.where(is_vertical, left, above), np.where(is_vertical, right, below)

    previous, following = get_normal_neighbors(blurred)
    profiles = np.stack([edges, *get_normal_neighbors(edges)])
    is_maximum = (blurred > previous) & (blurred >= following)
    curves = extract_curves(is_maximum & (profiles.max(axis=0) >= min_value))
    pixels = curves.pixels
    offsets = fit_parabola_peak(
        *(image.ravel()[pixels] for image in (previous, blurred, following))
    )
    is_vertical = is_vertical.ravel()[pixels]
    peak_offsets = np.array([0, -1, 1])[profiles.reshape(3, -1)[:, pixels].argmax(axis=0)]
    points = curves.points + offsets * np.where(is_vertical, 1, 1j)
    return Curves(points, curves.links, pixels + peak_offsets * np.where(is_vertical, 1, width))


def fit_parabola_peak(previous: NDArray, center: NDArray, following: NDArray) -> NDArray:
    """Return the vertex, clipped to [-0.5, 0.5], of the parabola through samples at -1, 0 and 1."""
    curvature = np.maximum(2 * center - previous - following, 1e-9)
    return ((following - previous) / (2 * curvature)).clip(-0.5, 0.5)


def _get_neighbor_values(image: NDArray) -> tuple[NDArray, ...]:
    """Return the left, right, upper and lower neighbor of each pixel, with zero padding."""
    padded = np.pad(image, 1)
    return padded[1:-1, :-2], padded[1:-1, 2:], padded[:-2, 1:-1], padded[2:, 1:-1]


def _apply_binomial_filter(image: NDArray) -> NDArray:
    padded = np.pad(image, 1, mode="edge")
    rows = padded[:-2] + 2 * padded[1:-1] + padded[2:]
    return (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) / 16
