"""The search of `assignment` that starts from a predicted pixel.

At a large radius, a search visits hundreds of pairs, each with about a hundred edges. Both the
edges and the frontier are therefore scanned with SIMD instructions. The order of the scans decides
between matchings of equal cost, so changing it changes the benchmark's precision slightly.
"""

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.bits import find_lowest_bit
from edgekit.ops.intrinsics import VECTOR_LENGTH, find_first_minimum, select_value
from edgekit.ops.jit import StopFlag, leaf_kernel
from edgekit.ops.matching.assignment import UNMATCHED, Partition, SearchBuffers
from edgekit.ops.matching.label_index import (
    NO_EDGE,
    Costs,
    LabelIndex,
    find_close_entries,
    get_cost,
    get_entry_range,
    locate_node,
    set_entries,
    set_partner,
)
from edgekit.ops.matching.neighbors import Neighborhood, Nodes

_GROUP_MASK = (1 << VECTOR_LENGTH) - 1


@leaf_kernel
def assign_pixels(
    sources: Nodes,
    labels: Partition,
    pixels: Partition,
    neighborhood: Neighborhood,
    cost_table: NDArray[np.int32],
    index: LabelIndex,
    search: SearchBuffers,
    frontier_distances: Costs,
    matched_pixels: Nodes,
    unmatched_pixels: Nodes,
    stop_flag: StopFlag,
) -> tuple[int, int]:
    """Insert the new pixels `sources` into the optimal matching, in place.

    Args:
        sources: The nodes of the pixels.
        labels: The labels.
        pixels: The pixels.
        neighborhood: The allowed offsets and their gains.
        cost_table: From `make_cost_table`.
        index: The index of the N labels, with their current prices and partners.
        search: Buffers of at least N + 1 elements.
        frontier_distances: At least N + `VECTOR_LENGTH` zeros, of the dtype of `index.distances`.
        matched_pixels: Receives the sources that become matched.
        unmatched_pixels: Receives the pixels that they displace.
        stop_flag: If it is set, the kernel returns early with an incomplete result.

    Returns:
        The numbers of nodes written to `matched_pixels` and to `unmatched_pixels`.
    """
    frontier, visited = search.frontier, search.visited
    _, _, records, entry_labels, rows, columns, prices, distances, entry_groups = index
    stride, radius = neighborhood.stride, neighborhood.column_radius
    pair_gain, min_gain = neighborhood.gains[0], neighborhood.gains[-1]
    matched_count = unmatched_count = 0
    for source in sources:
        if stop_flag[0]:
            break
        # A pixel on a path is identified by its label, and the source by UNMATCHED. The shortest
        # path so far increases the total gain by `-best_distance`. It ends by matching the pixel of
        # `last_label` to the free `end_label`, or by unmatching it if `end_label` is UNMATCHED.
        best_distance, last_label, end_label = 0, UNMATCHED, UNMATCHED
        label, base_distance, frontier_size, visited_count = UNMATCHED, 0, 0, 0
        row, column = locate_node(source, stride)
        start, stop = get_entry_range(index, row, column, radius)
        if start == stop:
            continue
        records[0].partner_row, records[0].partner_column = row, column
        while True:
            start, stop = get_entry_range(index, row, column, radius)
            bounds = base_distance - pair_gain, base_distance - min_gain + 1
            # Two flat loops mispredict fewer branches than a loop over each vector's entries.
            group_count = 0
            while start < stop:
                mask = find_close_entries(
                    rows, columns, prices, distances, start, row, column, best_distance, bounds
                )
                mask &= (1 << min(stop - start, VECTOR_LENGTH)) - 1
                entry_groups[np.uint32(group_count)] = start << VECTOR_LENGTH | mask
                group_count += mask != 0
                start += VECTOR_LENGTH
            group_index = 0
            while group_index < group_count:
                group = entry_groups[np.uint32(group_index)]
                entry = np.uint32((group >> VECTOR_LENGTH) + find_lowest_bit(group))
                group = entry_groups[np.uint32(group_index)] = group & group - 1
                group_index += group & _GROUP_MASK == 0
                cost = get_cost(cost_table, index, entry, row, column)
                old_distance, new_distance = distances[entry], bounds[0] + prices[entry] + cost
                if cost == NO_EDGE or new_distance >= min(best_distance, old_distance):
                    continue
                neighbor = entry_labels[entry]
                record, is_new = records[neighbor], old_distance == 0
                if record.cost == NO_EDGE:
                    best_distance, last_label, end_label = new_distance, label, neighbor
                    continue
                position = select_value(is_new, np.uint32(frontier_size), record.position)
                frontier_size += is_new
                frontier[position], frontier_distances[position] = neighbor, new_distance
                record.position, record.parent = position, label
                set_entries(distances, record, new_distance)

            if not frontier_size:
                break
            nearest = find_first_minimum(frontier_distances, frontier_size)
            distance = frontier_distances[nearest]
            if distance >= best_distance:
                break
            frontier_size -= 1
            last = np.uint32(frontier_size)
            label = visited[np.uint32(visited_count)] = frontier[nearest]
            visited_count += 1
            frontier[nearest], records[frontier[last]].position = frontier[last], nearest
            frontier_distances[nearest] = frontier_distances[last]
            frontier_distances[last] = 0
            record = records[label]
            row, column = record.partner_row, record.partner_column
            base_distance = distance + pair_gain - record.cost - prices[record.entries[0]]
            if base_distance < best_distance:
                best_distance, last_label, end_label = base_distance, label, UNMATCHED

        pixels.prices[source] = -best_distance
        for position in range(frontier_size):
            frontier_distances[position] = 0
            set_entries(distances, records[frontier[position]], 0)
        for label in visited[:visited_count]:
            record = records[label]
            price = prices[record.entries[0]] + best_distance - distances[record.entries[0]]
            labels.prices[label] = price
            pixels.prices[_get_partner(record, stride)] = pair_gain - record.cost - price
            set_entries(prices, record, price)
            set_entries(distances, record, 0)
        if not best_distance:
            continue

        matched_pixels[matched_count] = source
        unmatched_pixels[unmatched_count] = _get_partner(records[last_label], stride)
        matched_count += 1
        unmatched_count += end_label == UNMATCHED
        while True:  # Flip the augmenting path, from its end back to the source.
            record = records[last_label]
            pixel = _get_partner(record, stride)
            pixels.partners[pixel], labels.partners[end_label] = end_label, pixel
            if end_label:
                row, column = record.partner_row, record.partner_column
                set_partner(records[end_label], cost_table, index, row, column)
            if not last_label:
                break
            last_label, end_label = record.parent, last_label
    return matched_count, unmatched_count


@leaf_kernel
def _get_partner(record: np.record, stride: int) -> np.uint32:
    return np.uint32(1 + record.partner_row * stride + record.partner_column)
