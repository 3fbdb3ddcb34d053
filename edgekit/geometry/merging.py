"""Agglomerative merging of adjacent regions by the mean strength of their common border."""

import heapq

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.watershed import LabelImage, find_root
from edgekit.ops.jit import kernel

FULL_WEIGHT_AREA = 8192
"""The area in pixels below which a region's borders are weakened, so that it merges earlier."""
AREA_EXPONENT = 0.15


def merge_basins(
    basins: LabelImage, gray_levels: NDArray[np.uint8]
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Merge the two regions with the weakest common border, until one region remains.

    A border's strength is the mean, over its pairs of adjacent pixels, of the pair's higher
    probability. It is multiplied by `min(area / FULL_WEIGHT_AREA, 1) ** AREA_EXPONENT`, where
    `area` is that of the smaller region.

    Args:
        basins: (H, W), with the ids 1 to N.
        gray_levels: The boundary map (H, W).

    Returns:
        For each of the N - 1 merges, the id of a basin in each of the two regions (N - 1, 2), and
        the strength (N - 1,) in [0, 1], which is ascending.
    """
    areas = np.bincount(basins.ravel())
    pairs, totals = _measure_borders(basins, gray_levels, len(areas))
    return _merge_regions(pairs, totals, areas, FULL_WEIGHT_AREA, AREA_EXPONENT)


@kernel
def _measure_borders(
    basins: LabelImage, gray_levels: NDArray[np.uint8], id_count: int
) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """Return each border's two basins (E, 2), and its sum of gray levels and length (E, 2)."""
    height, width = basins.shape
    capacity = 3 * id_count  # A planar graph has fewer edges.
    pairs, totals = np.empty((capacity, 2), np.int32), np.zeros((capacity, 2), np.int64)
    # Each basin has a linked list of its borders with basins of a lower id.
    heads, successors = np.full(id_count, -1, np.int32), np.empty(capacity, np.int32)
    border_count = 0
    for row in range(height):
        for column in range(width):
            basin = basins[row, column]
            for other in (max(row - 1, 0), column), (row, max(column - 1, 0)):
                if basins[other] == basin:
                    continue
                lower, higher = min(basin, basins[other]), max(basin, basins[other])
                border = heads[higher]
                while border >= 0 and pairs[border, 0] != lower:
                    border = successors[border]
                if border < 0:
                    border = border_count
                    border_count += 1
                    pairs[border, 0], pairs[border, 1] = lower, higher
                    successors[border], heads[higher] = heads[higher], border
                totals[border, 0] += max(gray_levels[row, column], gray_levels[other])
                totals[border, 1] += 1
    return pairs[:border_count], totals[:border_count]


@kernel
def _merge_regions(
    pairs: NDArray[np.int32],
    totals: NDArray[np.int64],
    areas: NDArray[np.int64],
    full_weight_area: int,
    area_exponent: float,
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Run the merges of `merge_basins`. `totals` and `areas` are modified."""
    id_count = len(areas)
    parents = np.arange(id_count).astype(np.int32)

    def compute_strength(border: int, first: int, second: int) -> float:
        weight = min(min(areas[first], areas[second]) / full_weight_area, 1.0) ** area_exponent
        return weight * totals[border, 0] / (255 * totals[border, 1])

    def encode_pair(first: int, second: int) -> int:
        return np.int64(min(first, second)) * id_count + max(first, second)  # type: ignore[return-value]

    # Each region has a linked list of border ends, as flat indices into `pairs`.
    heads, successors = np.full(id_count, -1, np.int32), np.empty(pairs.size, np.int32)
    end_counts = np.zeros(id_count, np.int32)
    borders_by_pair = {}
    heap = [(0.0, 0) for _ in range(0)]
    for border in range(len(pairs)):
        first, second = pairs[border]
        borders_by_pair[encode_pair(first, second)] = border
        heap.append((compute_strength(border, first, second), border))
        for end, region in (2 * border, first), (2 * border + 1, second):
            successors[end], heads[region] = heads[region], end
            end_counts[region] += 1
    heapq.heapify(heap)

    merges, strengths = np.empty((id_count - 2, 2), np.int32), np.empty(id_count - 2)
    merge_count = 0
    while merge_count < len(merges):
        # A merge never lowers the minimum strength of the borders that it combines. An outdated
        # entry is therefore a lower bound, and is updated only when it reaches the top.
        queued_strength, border = heapq.heappop(heap)
        if totals[border, 1] == 0:
            continue
        target, source = find_root(parents, pairs[border, 0]), find_root(parents, pairs[border, 1])
        strength = compute_strength(border, target, source)
        if strength > queued_strength:
            heapq.heappush(heap, (strength, border))
            continue
        if end_counts[target] < end_counts[source]:
            target, source = source, target
        merges[merge_count, 0], merges[merge_count, 1] = target, source
        strengths[merge_count] = queued_strength
        merge_count += 1
        totals[border, 1] = 0
        parents[source] = target
        areas[target] += areas[source]
        next_end = heads[source]
        while next_end >= 0:
            end, next_end = next_end, successors[next_end]
            border = end // 2
            if totals[border, 1] == 0:
                continue
            neighbor = find_root(parents, pairs[border, 1 - end % 2])
            key = encode_pair(target, neighbor)
            if key in borders_by_pair:
                combined = borders_by_pair[key]
                totals[combined, 0] += totals[border, 0]
                totals[combined, 1] += totals[border, 1]
                totals[border, 1] = 0
                strength = max(compute_strength(combined, target, neighbor), queued_strength)
                heapq.heappush(heap, (strength, combined))
            else:
                borders_by_pair[key] = border
                successors[end], heads[target] = heads[target], end
                end_counts[target] += 1
    return merges, strengths
