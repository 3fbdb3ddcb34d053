"""High-dimensional Gaussian filtering in linear time, on the permutohedral lattice.

Adams, Baek and Davis, "Fast High-Dimensional Filtering Using the Permutohedral Lattice" (2010).
"""

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.jit import kernel, leaf_kernel


class Lattice:
    """A Gaussian filter over a fixed set of points.

    Args:
        points: (N, D) finite coordinates, in units of the Gaussian's standard deviation.

    Raises:
        ValueError: If `points` has another shape or is not finite.

    >>> blur = Lattice(np.array([[0, 0], [0.1, 0], [50, 50]]))
    >>> (blur(np.array([1, 3, 7])) / blur(np.ones(3))).round().tolist()
    [2.0, 2.0, 7.0]
    """

    def __init__(self, points: NDArray) -> None:
        if points.ndim != 2 or not points.shape[1]:
            raise ValueError(f"points must have shape (N, D) with D >= 1, got {points.shape}.")
        if not np.isfinite(points).all():
            raise ValueError("points must be finite, but contains NaN or infinity.")
        # A vertex's hash key is linear in its coordinates, so neighbors have fixed key offsets.
        hash_factors = np.random.default_rng(0).integers(-(2**63), 2**63, points.shape[1] + 1)
        keys, self._weights = _find_simplices(
            np.ascontiguousarray(points, np.float32), hash_factors
        )
        key_offsets = len(hash_factors) * hash_factors - hash_factors.sum()
        self._vertices, self._neighbors = _index_vertices(keys, key_offsets)

    def __call__(self, values: NDArray) -> NDArray[np.float32]:
        """Filter one value per point.

        Args:
            values: (N,) values.

        Returns:
            float32 (N,): the Gaussian-weighted sum of `values` at each point, up to a constant
            factor.

        Raises:
            ValueError: If `values` does not have one value per point.
        """
        expected_shape = self._weights.shape[:1]
        if values.shape != expected_shape:
            raise ValueError(f"values must have shape {expected_shape}, got {values.shape}.")
        values = np.ascontiguousarray(values, np.float32)
        return _filter_values(values, self._vertices, self._weights, self._neighbors)


@kernel
def _find_simplices(points: NDArray, hash_factors: NDArray) -> tuple[NDArray, NDArray]:
    """Return the vertex keys and barycentric weights, both (N, D + 1), of each point's simplex."""
    size, factor_sum = len(hash_factors), hash_factors.sum()
    keys = np.empty((len(points), size), np.int64)
    weights = np.empty((len(points), size), np.float32)
    axes = np.arange(1, size)
    scales = np.sqrt(2 / 3 / (axes * (axes + 1)))
    residuals, axis_order = np.empty(size), np.empty(size, np.int64)
    for index in range(len(points)):
        # Embed the point in the hyperplane whose coordinates sum to 0, and round to integers.
        suffix_sum, rounded_sum, key = 0.0, 0, 0
        for axis in range(size - 1, -1, -1):
            scaled = points[index, axis - 1] * scales[axis - 1] if axis else 0.0
            coordinate = suffix_sum - axis * scaled
            rounded = int(np.floor(coordinate + 0.5))
            residuals[axis] = coordinate - rounded
            suffix_sum += scaled
            rounded_sum += rounded
            key += size * rounded * hash_factors[axis]
        # If the rounded point is off the hyperplane, round the largest residuals the other way.
        for axis in range(size):
            rank = rounded_sum + _compute_descending_rank(residuals, axis)
            correction = (rank < 0) - (rank >= size)
            key += correction * size * hash_factors[axis]
            axis_order[rank + correction * size] = axis
        for corner in range(size):
            axis, next_axis = axis_order[size - 1 - corner], axis_order[-corner]
            weights[index, corner] = (
                residuals[axis] - residuals[next_axis] + (corner == -rounded_sum % size)
            )
            keys[index, corner] = key
            key += factor_sum - size * hash_factors[axis]
    return keys, weights


@leaf_kernel
def _compute_descending_rank(values: NDArray, index: int) -> int:
    """Return the position of `values[index]` in a stable descending sort of `values`."""
    rank = 0
    for other in range(len(values)):
        is_earlier_tie = (values[other] == values[index]) & (other < index)
        rank += (values[other] > values[index]) | is_earlier_tie
    return rank


@kernel
def _index_vertices(keys: NDArray, key_offsets: NDArray) -> tuple[NDArray, NDArray]:
    """Return each key's vertex index, from 1, and the neighbors (D + 1, V + 1, 2), 0 if absent."""
    flat_keys = keys.ravel()
    vertices = np.empty(len(flat_keys), np.int32)
    vertex_keys = np.empty(len(flat_keys) + 1, np.int64)
    table, vertex_count = np.zeros(1024, np.int32), 0
    for index, key in enumerate(flat_keys):
        slot = _find_slot(table, vertex_keys, key)
        if not table[slot]:
            vertex_count += 1
            table[slot], vertex_keys[vertex_count] = vertex_count, key
        vertices[index] = table[slot]
        if 4 * vertex_count > len(table):
            table = np.zeros(4 * len(table), np.int32)
            for vertex in range(1, vertex_count + 1):
                table[_find_slot(table, vertex_keys, vertex_keys[vertex])] = vertex
    neighbors = np.zeros((len(key_offsets), vertex_count + 1, 2), np.int32)
    for axis, key_offset in enumerate(key_offsets):
        for vertex in range(1, vertex_count + 1):
            neighbor = table[_find_slot(table, vertex_keys, vertex_keys[vertex] + key_offset)]
            if neighbor:
                neighbors[axis, vertex, 0], neighbors[axis, neighbor, 1] = neighbor, vertex
    return vertices.reshape(keys.shape), neighbors


@leaf_kernel
def _find_slot(table: NDArray, vertex_keys: NDArray, key: int) -> int:
    """Return the slot of `key` in a linear-probing hash table, or its insertion slot if absent."""
    slot = (key >> 32) & (len(table) - 1)
    while table[slot] and vertex_keys[table[slot]] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def _filter_values(
    values: NDArray, vertices: NDArray, weights: NDArray, neighbors: NDArray
) -> NDArray:
    """Splat `values` onto the vertices, blur along each lattice axis, and slice."""
    grid = np.zeros(neighbors.shape[1], np.float32)
    for index, value in enumerate(values):
        for corner in range(weights.shape[1]):
            grid[vertices[index, corner]] += weights[index, corner] * value
    for axis_neighbors in neighbors:
        previous = grid.copy()
        for vertex in range(len(grid)):
            forward, backward = axis_neighbors[vertex, 0], axis_neighbors[vertex, 1]
            grid[vertex] += (previous[forward] + previous[backward]) / 2
    sums = np.zeros_like(values)
    for index in range(len(values)):
        for corner in range(weights.shape[1]):
            sums[index] += weights[index, corner] * grid[vertices[index, corner]]
    return sums
