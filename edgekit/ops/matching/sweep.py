"""Minimum-cost maximum matchings of annotators' labels, updated incrementally across thresholds."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import get_stop_flag, map_with_idle_workers
from edgekit.ops.intrinsics import VECTOR_LENGTH
from edgekit.ops.jit import StopFlag, kernel
from edgekit.ops.matching.assignment import (
    UNMATCHED,
    Partition,
    make_partition,
    make_search_buffers,
)
from edgekit.ops.matching.label_assignment import assign_labels
from edgekit.ops.matching.label_index import (
    NO_EDGE,
    locate_node,
    make_cost_table,
    make_label_index,
    set_entries,
    set_partner,
)
from edgekit.ops.matching.levels import LevelChanges
from edgekit.ops.matching.neighbors import INFINITE_COST, Neighborhood, Nodes
from edgekit.ops.matching.pixel_assignment import assign_pixels
from edgekit.ops.matching.simd import LANE_COUNT, BlockTable, make_block_table

_INT32_PAIR_GAIN = 1 << 30  # The difference of a distance and a price is at least -2 times this.


class Sweep(NamedTuple):
    """The matchings of one annotator at all levels."""

    matched_pixels: LevelChanges  # A level may add and then remove the same pixel.
    partners: Nodes  # uint32 (N + 1,): each label's pixel at the last level, or `UNMATCHED`.


def match_levels(
    changes: LevelChanges, annotators: Sequence[Nodes], neighborhood: Neighborhood
) -> list[Sweep]:
    """Match each annotator's labels to the predicted pixels of each level.

    Args:
        changes: The levels.
        annotators: Each annotator's labels, uint32 (N + 1,), as `find_label_nodes` returns them.
        neighborhood: The allowed offsets, with Euclidean costs in units of `COST_UNIT`.

    Returns:
        The result for each annotator.

    Raises:
        CancelledError: The thread's pool was canceled.
    """
    costs = neighborhood.gains[0] - neighborhood.gains
    dtype: np.dtype = np.dtype(np.int64)
    if costs[-1] * max(map(len, annotators)) < _INT32_PAIR_GAIN:  # It exceeds any total cost.
        dtype = np.dtype(np.int32)
        neighborhood = neighborhood._replace(gains=_INT32_PAIR_GAIN - costs)
    tables = neighborhood, make_cost_table(neighborhood), make_block_table(neighborhood)
    thread_state = threading.local()

    def match_annotator(label_nodes: Nodes) -> Sweep:
        if not hasattr(thread_state, "pixels"):  # Resetting them is faster than allocating them.
            node_count = neighborhood.node_count + LANE_COUNT - 1
            thread_state.pixels = make_partition(node_count, INFINITE_COST)
        with get_stop_flag() as stop_flag:
            pixels = thread_state.pixels
            return _match_annotator(changes, label_nodes, pixels, *tables, dtype, stop_flag)

    return map_with_idle_workers(match_annotator, annotators)


@kernel
def _match_annotator(
    changes: LevelChanges,
    label_nodes: Nodes,
    pixels: Partition,
    neighborhood: Neighborhood,
    cost_table: NDArray[np.int32],
    block_table: BlockTable,
    dtype: np.dtype,
    stop_flag: StopFlag,
) -> Sweep:
    """Match one annotator's labels. `pixels` has no candidates before and after the call."""
    added, added_starts, removed, removed_starts = changes
    index = make_label_index(label_nodes, neighborhood, dtype)
    labels, search = make_partition(len(label_nodes), 0), make_search_buffers(len(label_nodes))
    frontier_distances = np.zeros(len(label_nodes) + VECTOR_LENGTH, dtype)
    freed_labels = np.empty(len(label_nodes), np.uint32)
    # Each change of a pixel matches at most one pixel, and unmatches at most one.
    capacity, matched_count, unmatched_count = len(added) + len(removed) + 1, 0, 0
    matched, unmatched = np.empty(capacity, np.uint32), np.empty(capacity, np.uint32)
    matched_starts, unmatched_starts = np.zeros_like(added_starts), np.zeros_like(added_starts)
    for level in range(len(added_starts) - 1):
        freed_count = 0
        for pixel in removed[removed_starts[level] : removed_starts[level + 1]]:
            label = freed_labels[freed_count] = pixels.partners[pixel]
            unmatched[unmatched_count + freed_count] = pixel
            freed_count += label != UNMATCHED
            labels.partners[label] = pixels.partners[pixel] = UNMATCHED
            pixels.prices[pixel], index.records[label].cost = INFINITE_COST, NO_EDGE
        unmatched_count += freed_count

        # Thinning often shifts a line by one pixel, so inserting the new pixels first rematches
        # most freed labels without a search of their own.
        new_counts = assign_pixels(
            added[added_starts[level] : added_starts[level + 1]],
            labels,
            pixels,
            neighborhood,
            cost_table,
            index,
            search,
            frontier_distances,
            matched[matched_count:],
            unmatched[unmatched_count:],
            stop_flag,
        )
        matched_count += new_counts[0]
        unmatched_count += new_counts[1]

        for label in freed_labels[:freed_count]:
            if labels.partners[label] or stop_flag[0]:
                continue
            start = np.int64(label)
            visited_count, pixel = assign_labels(
                start, start + 1, label_nodes, labels, pixels, neighborhood, block_table, search
            )
            search.visited[visited_count] = label
            for visited_label in search.visited[: visited_count + 1]:
                record = index.records[visited_label]
                set_entries(index.prices, record, labels.prices[visited_label])
                record.cost = NO_EDGE
                if labels.partners[visited_label]:
                    row, column = locate_node(labels.partners[visited_label], neighborhood.stride)
                    set_partner(record, cost_table, index, row, column)
            matched[matched_count] = pixel
            matched_count += pixel != UNMATCHED
        matched_starts[level + 1], unmatched_starts[level + 1] = matched_count, unmatched_count

    for pixel in added:
        pixels.prices[pixel] = INFINITE_COST
    for pixel in labels.partners:
        pixels.partners[pixel] = UNMATCHED
    matched, unmatched = matched[:matched_count].copy(), unmatched[:unmatched_count].copy()
    return Sweep(
        LevelChanges(matched, matched_starts, unmatched, unmatched_starts), labels.partners
    )
