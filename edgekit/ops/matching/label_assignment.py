"""The search of `assignment` that starts from a label.

A label whose cheapest pixel is free takes that pixel without a search. Otherwise, a SIMD scan of
the pixel grid selects the few edges that can shorten a path, and only those are relaxed.
"""

import numpy as np

from edgekit.ops.bits import find_lowest_bit
from edgekit.ops.intrinsics import select_value
from edgekit.ops.jit import leaf_kernel
from edgekit.ops.matching.assignment import UNMATCHED, Partition, SearchBuffers
from edgekit.ops.matching.neighbors import INFINITE_COST, Neighborhood, Nodes
from edgekit.ops.matching.simd import MAX_KEY_COST, BlockTable, find_min_key, find_offsets_below


@leaf_kernel
def assign_labels(
    start: int | np.int64,
    stop: int | np.int64,
    label_nodes: Nodes,
    labels: Partition,
    pixels: Partition,
    neighborhood: Neighborhood,
    block_table: BlockTable,
    search: SearchBuffers,
) -> tuple[int, np.uint32]:
    """Insert unmatched labels into the optimal matching, in place.

    Args:
        start: The index of the first label to insert, at least 1.
        stop: The index after the last one.
        label_nodes: uint32 (N + 1,): the node of each label. Element 0 is unused.
        labels: At least N + 1 elements. Those of the inserted labels may be in any state.
        pixels: The pixels, followed by the padding that `simd` requires. Only the prices of
            matched pixels are modified.
        neighborhood: The allowed offsets and their gains.
        block_table: The blocks of `neighborhood`.
        search: Buffers of at least N + 1 elements.

    Returns:
        For the last label, the number of other labels whose price changed, which are at the start
        of `search.visited`, and the pixel that became matched or `UNMATCHED`.
    """
    label_prices, label_partners = labels
    pixel_prices, pixel_partners = pixels
    distances, parents, frontier, visited = search
    offsets, gains = neighborhood.offsets, neighborhood.gains
    blocks, group_starts = block_table
    group_count, pair_gain = len(group_starts) - 1, gains[0]
    visited_count, matched_pixel = 0, UNMATCHED
    for source_index in range(start, stop):
        source = np.uint32(source_index)
        center = np.int64(label_nodes[source])
        min_cost, cheapest_pixel = MAX_KEY_COST, UNMATCHED
        for group in range(group_count):
            if pair_gain - gains[64 * group] >= min_cost:
                break
            key = find_min_key(
                pixel_prices, center, blocks, group_starts[group], group_starts[group + 1]
            )
            if key >> 6 < min_cost:
                min_cost = key >> 6
                cheapest_pixel = np.uint32(center + offsets[64 * group + (key & 63)])
        if cheapest_pixel and not pixel_partners[cheapest_pixel]:
            pixel_partners[cheapest_pixel], label_partners[source] = source, cheapest_pixel
            label_prices[source] = pair_gain - min_cost
            visited_count, matched_pixel = 0, cheapest_pixel
            continue

        # The shortest path so far increases the total gain by `-best_distance`. It ends by matching
        # `last_label` to the free `end_pixel`, or by unmatching it if `end_pixel` is UNMATCHED.
        best_distance, last_label, end_pixel = 0, source, UNMATCHED
        label, base_distance, frontier_size, visited_count = source, 0, 0, 0
        label_partners[source] = UNMATCHED
        while True:
            center = np.int64(label_nodes[label])
            for group in range(group_count):
                limit = best_distance - base_distance
                if -gains[64 * group] >= limit:  # Prices are non-negative and gains descend.
                    break
                mask = find_offsets_below(
                    pixel_prices,
                    center,
                    blocks,
                    group_starts[group],
                    group_starts[group + 1],
                    limit,
                )
                while mask:
                    index = np.uint32(64 * group + find_lowest_bit(mask))
                    mask &= mask - np.uint64(1)
                    pixel = np.uint32(center + offsets[index])
                    new_distance = base_distance + pixel_prices[pixel] - gains[index]
                    if new_distance >= best_distance:
                        continue
                    neighbor = pixel_partners[pixel]
                    if neighbor:
                        old_distance = distances[neighbor]
                        frontier[np.uint32(frontier_size)] = neighbor
                        frontier_size += old_distance == 0
                        distances[neighbor] = min(new_distance, old_distance)
                        parents[neighbor] = select_value(
                            new_distance < old_distance, label, parents[neighbor]
                        )
                    else:
                        best_distance, last_label, end_pixel = new_distance, label, pixel

            distance, nearest = best_distance, 0
            for position in range(frontier_size):
                candidate_distance = distances[frontier[position]]
                nearest = select_value(candidate_distance < distance, position, nearest)
                distance = select_value(candidate_distance < distance, candidate_distance, distance)
            if distance == best_distance:
                break
            label = visited[np.uint32(visited_count)] = frontier[np.uint32(nearest)]
            visited_count, frontier_size = visited_count + 1, frontier_size - 1
            frontier[np.uint32(nearest)] = frontier[np.uint32(frontier_size)]
            # This pixel's distance is final, so exclude it from the scans until the search ends.
            pixel_prices[label_partners[label]] += INFINITE_COST
            base_distance = distance + label_prices[label]
            if base_distance < best_distance:
                best_distance, last_label, end_pixel = base_distance, label, UNMATCHED

        for position in range(frontier_size):
            distances[frontier[position]] = 0
        for position in range(visited_count):
            label = visited[position]
            price_increase, distances[label] = best_distance - distances[label], 0
            pixel_prices[label_partners[label]] += price_increase - INFINITE_COST
            label_prices[label] -= price_increase
        label_prices[source], matched_pixel = -best_distance, end_pixel

        while True:  # Flip the augmenting path, from its end back to the source.
            previous_partner = label_partners[last_label]
            label_partners[last_label], pixel_partners[end_pixel] = end_pixel, last_label
            if last_label == source:
                break
            last_label, end_pixel = parents[last_label], previous_partner
    return visited_count, matched_pixel
