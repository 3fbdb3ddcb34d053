"""Pixel kernels for label images: connected components, watershed basins and flooding.

All of them use 4-connectivity, so an 8-connected line of one pixel's width separates two regions.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.ops.jit import kernel

type LabelImage = NDArray[np.int32]
"""(H, W), with one positive id for each region."""

_MAX_DISTANCE = 16  # pixels; a gap in a line that is twice as wide does not separate two basins


def label_components(values: NDArray) -> LabelImage:
    """Number the components of equal nonzero `values` (H, W) in raster order from 1. 0 stays 0."""
    if not values.size:
        return np.zeros(values.shape, np.int32)
    if values.dtype != np.int32:
        dense_values = np.unique(values, return_inverse=True)[1].reshape(values.shape) + 1
        values = (dense_values * (values != 0)).astype(np.int32)
    return _label_components(np.ascontiguousarray(values))


def find_basins(gray_levels: NDArray[np.uint8]) -> LabelImage:
    """Compute the watershed of a boundary map (H, W), with one basin for each regional minimum.

    Where the map is 0, its elevation decreases with the distance from the nearest nonzero pixel.
    The two sides of a line with a gap are therefore separate basins.
    """
    distance = cv2.distanceTransform((gray_levels == 0).view(np.uint8), cv2.DIST_L2, 3)
    elevation = gray_levels + (_MAX_DISTANCE - np.minimum(distance, _MAX_DISTANCE).astype(np.int32))
    seeds = _select_minima(_label_components(elevation + np.int32(1)), elevation)
    flood_labels(seeds, elevation.astype(np.uint16))
    return seeds


@kernel
def find_root(parents: NDArray[np.int32], index: int) -> int:
    """Return the root of `index` in a disjoint-set forest, with path halving."""
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@kernel
def _label_components(values: NDArray[np.int32]) -> LabelImage:
    height, width = values.shape
    # Each horizontal run of one value is a node. Memory is committed only for the runs that exist.
    run_starts, parents = np.empty(values.size + 2, np.int32), np.empty(values.size + 1, np.int32)
    flat_values, run_count, above = values.ravel(), 0, 1
    for row in range(height):
        row_values, first_run = values[row], run_count + 1
        for column in range(width):
            if column == 0 or row_values[column] != row_values[column - 1]:
                run_count += 1
                run_starts[run_count], parents[run_count] = row * width + column, run_count
        run_starts[run_count + 1] = (row + 1) * width
        run = first_run
        while above < first_run:  # Visit each pair of vertically adjacent runs.
            if flat_values[run_starts[above]] == flat_values[run_starts[run]]:
                first, second = find_root(parents, above), find_root(parents, run)
                parents[max(first, second)] = min(first, second)
            end_offset = run_starts[above + 1] + width - run_starts[run + 1]
            above, run = above + (end_offset <= 0), run + (end_offset >= 0)
    labels = np.empty(values.size, np.int32)
    component_count = 0
    for run in range(1, run_count + 1):  # A parent precedes its children, so it is renumbered.
        if flat_values[run_starts[run]] == 0:
            parents[run] = 0
        elif parents[run] == run:
            component_count += 1
            parents[run] = component_count
        else:
            parents[run] = parents[parents[run]]
        labels[run_starts[run] : run_starts[run + 1]] = parents[run]
    return labels.reshape(height, width)


@kernel
def _select_minima(plateaus: LabelImage, elevation: NDArray[np.int32]) -> LabelImage:
    """Renumber the `plateaus` that have no lower neighbor from 1, and set the others to 0."""
    height, width = plateaus.shape
    new_ids = np.ones(plateaus.max() + 1, np.int32)
    for row in range(height):
        for column in range(width):
            lowest = min(
                elevation[max(row - 1, 0), column],
                elevation[min(row + 1, height - 1), column],
                elevation[row, max(column - 1, 0)],
                elevation[row, min(column + 1, width - 1)],
            )
            if lowest < elevation[row, column]:
                new_ids[plateaus[row, column]] = 0
    minimum_count = 0
    for plateau in range(1, len(new_ids)):
        minimum_count += new_ids[plateau]
        new_ids[plateau] *= minimum_count
    for row in range(height):
        for column in range(width):
            plateaus[row, column] = new_ids[plateaus[row, column]]
    return plateaus


@kernel
def flood_labels(seeds: LabelImage, elevations: NDArray[np.unsignedinteger]) -> None:
    """Extend `seeds` (H, W) in place to their zero pixels, in ascending order of `elevations`.

    Both arrays must be C-contiguous and of one shape. Each elevation has a FIFO queue, so a plateau
    is divided evenly.
    """
    labels, elevation, width = seeds.ravel(), elevations.ravel(), seeds.shape[1]
    size, queue_count = len(labels), int(np.iinfo(elevations.dtype).max) + 1
    # Each queue is a linked list, whose sentinel node has the index `size + elevation`.
    successors = np.empty(size + queue_count, np.int32)
    tails = np.arange(size, size + queue_count)
    for row in range(len(seeds)):
        above, below = seeds[max(row - 1, 0)], seeds[min(row + 1, len(seeds) - 1)]
        values = seeds[row]
        for column in range(width):
            left, right = values[max(column - 1, 0)], values[min(column + 1, width - 1)]
            if min(above[column], below[column], left, right) == 0 and values[column]:
                index = row * width + column
                successors[tails[elevation[index]]] = index
                tails[elevation[index]] = index
    for current in range(queue_count):
        index = size + current
        while index != tails[current]:
            index = successors[index]
            column = index % width
            left, right = index - (column > 0), index + (column < width - 1)
            for neighbor in (index - width, left, right, index + width):
                if 0 <= neighbor < size and labels[neighbor] == 0:
                    labels[neighbor] = labels[index]
                    queue = max(int(elevation[neighbor]), current)
                    successors[tails[queue]] = neighbor
                    tails[queue] = neighbor
