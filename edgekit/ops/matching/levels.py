"""The pixels that are added and removed as a map is binarized at descending thresholds.

A *level* is the binary map at one threshold, optionally thinned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import get_stop_flag
from edgekit.ops.bits import count_bits, find_lowest_bit
from edgekit.ops.jit import StopFlag, inline_kernel, kernel, leaf_kernel
from edgekit.ops.matching.neighbors import IntArray, Neighborhood, Nodes
from edgekit.ops.thinning import TILE_ROWS, Bits, drop_isolated_bits, pack, thin_bits


class LevelChanges(NamedTuple):
    """The differences between consecutive levels, in compressed sparse row layout.

    Level k adds the nodes `added[added_starts[k] : added_starts[k + 1]]`, and likewise for
    `removed`. Only thinning removes nodes.
    """

    added: Nodes
    added_starts: IntArray
    removed: Nodes
    removed_starts: IntArray


def count_pixels(changes: LevelChanges) -> IntArray:
    """Return the number of pixels at each of the K levels, as int64 (K,)."""
    return (changes.added_starts - changes.removed_starts)[1:]


def count_union_pixels(masks: Sequence[LevelChanges], node_count: int) -> IntArray:
    """Return the number of pixels that are in any of `masks` at each level, as int64 (K,).

    Args:
        masks: The changes of each mask, over the same K levels.
        node_count: The exclusive upper bound of the nodes.
    """
    added, added_starts, removed, removed_starts = zip(*masks, strict=True)
    return _count_union_pixels(
        *_concatenate_rows(added, added_starts),
        *_concatenate_rows(removed, removed_starts),
        node_count,
    )


def _concatenate_rows(nodes: Sequence[Nodes], starts: Sequence[IntArray]) -> tuple[Nodes, IntArray]:
    """Concatenate `nodes`, and return their `starts` in the result as (mask count, K + 1)."""
    offsets = np.cumsum([0, *map(len, nodes[:-1])])
    return np.concatenate(nodes), np.array(starts) + offsets[:, None]


@kernel
def _count_union_pixels(
    added: Nodes, added_starts: IntArray, removed: Nodes, removed_starts: IntArray, node_count: int
) -> IntArray:
    mask_counts, pixel_count = np.zeros(node_count, np.int32), 0
    pixel_counts = np.empty(added_starts.shape[1] - 1, np.int64)
    for level in range(len(pixel_counts)):
        for mask in range(len(added_starts)):
            for node in added[added_starts[mask, level] : added_starts[mask, level + 1]]:
                pixel_count += mask_counts[node] == 0
                mask_counts[node] += 1
            for node in removed[removed_starts[mask, level] : removed_starts[mask, level + 1]]:
                mask_counts[node] -= 1
                pixel_count -= mask_counts[node] == 0
        pixel_counts[level] = pixel_count
    return pixel_counts


def compute_level_changes(
    image: NDArray[np.uint8],
    cutoffs: IntArray,
    neighborhood: Neighborhood,
    *,
    thin: bool,
    drop_isolated: bool,
) -> LevelChanges:
    """Compute how the mask `image >= cutoff` changes from each cutoff to the next.

    Args:
        image: uint8 (H, W).
        cutoffs: int64 (K,) gray levels in [1, 255], in descending order.
        neighborhood: Defines the node of each pixel.
        thin: Whether to thin each mask.
        drop_isolated: Whether to remove the pixels that have no 8-connected neighbor.

    Returns:
        The changes of the K levels. The first level is compared with an empty mask.
    """
    candidates = pack(image >= int(cutoffs[-1]))
    levels_by_gray = np.searchsorted(-cutoffs, -np.arange(256))
    bit_indices, starts = _sort_by_level(image, candidates, levels_by_gray, len(cutoffs))
    mask, steps = np.zeros_like(candidates), (bool(thin), bool(drop_isolated))
    with get_stop_flag() as stop_flag:
        return _collect_changes(mask, bit_indices, starts, neighborhood, *steps, stop_flag)


@kernel
def _sort_by_level(
    image: NDArray[np.uint8], candidates: Bits, levels_by_gray: IntArray, level_count: int
) -> tuple[IntArray, IntArray]:
    """Sort the pixels of `candidates` by the first level that has them, by counting sort.

    Returns:
        Each pixel's flat bit index in `candidates`, and the (K + 1,) start of each level.
    """
    strip_count, row_count = candidates.shape
    unsorted = np.empty(count_bits(candidates.ravel()), np.int64)
    levels, starts = np.empty(len(unsorted), np.uint8), np.zeros(level_count + 2, np.int64)
    count = np.uint32(0)
    for strip in range(1, strip_count - 1):
        for row in range(1, row_count - 1):
            word = candidates[strip, row]
            while word:
                bit = find_lowest_bit(word)
                gray = image[np.uint32(row - 1), np.uint32(64 * (strip - 1) + bit)]
                unsorted[count] = 64 * (strip * row_count + row) + bit
                levels[count] = levels_by_gray[gray]
                count = np.uint32(count + 1)
                word &= word - np.uint64(1)
    for level in levels:
        starts[level + 2] += 1
    starts, bit_indices = np.cumsum(starts), np.empty_like(unsorted)
    for index, level in enumerate(levels):
        bit_indices[np.uint64(starts[level + 1])] = unsorted[index]
        starts[level + 1] += 1
    return bit_indices, starts[:-1]


@kernel
def _collect_changes(
    mask: Bits,
    bit_indices: IntArray,
    starts: IntArray,
    neighborhood: Neighborhood,
    thin: bool,
    drop_isolated: bool,
    stop_flag: StopFlag,
) -> LevelChanges:
    """Add the pixels of `_sort_by_level` to the empty `mask`, and compare consecutive levels."""
    added, removed = np.empty(len(bit_indices), np.uint32), np.empty(len(bit_indices), np.uint32)
    added_starts, removed_starts = np.zeros_like(starts), np.zeros_like(starts)
    words, previous_lines = mask.ravel(), mask.copy()
    for level in range(len(starts) - 1):
        added_count, removed_count = added_starts[level], removed_starts[level]
        if starts[level] < starts[level + 1] and not stop_flag[0]:
            for index in bit_indices[starts[level] : starts[level + 1]]:
                words[index >> 6] |= np.uint64(1) << np.uint64(index & 63)
            lines = mask.copy()
            if thin:
                thin_bits(lines)
            if drop_isolated:
                drop_isolated_bits(lines)
            added = _reserve_nodes(added, added_count, starts[level + 1])
            removed = _reserve_nodes(removed, removed_count, starts[level + 1])
            new_counts = _list_changes(
                previous_lines, lines, neighborhood, added[added_count:], removed[removed_count:]
            )
            added_count, removed_count = added_count + new_counts[0], removed_count + new_counts[1]
            previous_lines = lines
        added_starts[level + 1], removed_starts[level + 1] = added_count, removed_count
    added, removed = added[: added_starts[-1]], removed[: removed_starts[-1]]
    return LevelChanges(added, added_starts, removed, removed_starts)


@kernel
def _reserve_nodes(nodes: Nodes, count: int, extra_count: int) -> Nodes:
    """Return `nodes`, or a larger copy, with room for `extra_count` after the first `count`."""
    if count + extra_count <= len(nodes):
        return nodes
    resized = np.empty(2 * (count + extra_count), np.uint32)
    for index in range(count):
        resized[index] = nodes[index]
    return resized


@leaf_kernel
def _list_changes(
    old_mask: Bits, new_mask: Bits, neighborhood: Neighborhood, added: Nodes, removed: Nodes
) -> tuple[int, int]:
    """Write the pixels that only `new_mask` and only `old_mask` has, and return both counts."""
    added_count = removed_count = 0
    for strip in range(1, new_mask.shape[0] - 1):
        for top in range(0, new_mask.shape[1] - 2, TILE_ROWS):
            old_words, new_words = old_mask[strip, top + 1 :], new_mask[strip, top + 1 :]
            changed_rows = np.uint64(0)  # Few words change, so a vectorized scan finds them.
            for row in range(TILE_ROWS):
                changed_rows |= np.uint64(old_words[row] != new_words[row]) << np.uint64(row)
            while changed_rows:
                row = find_lowest_bit(changed_rows)
                old_word, new_word = old_words[np.uint32(row)], new_words[np.uint32(row)]
                first_node = neighborhood.origin + (top + row) * neighborhood.stride
                first_node += 64 * (strip - 1)
                added_count = _append_nodes(new_word & ~old_word, first_node, added, added_count)
                removed_count = _append_nodes(
                    old_word & ~new_word, first_node, removed, removed_count
                )
                changed_rows &= changed_rows - np.uint64(1)
    return added_count, removed_count


@inline_kernel
def _append_nodes(word: np.uint64, first_node: int, nodes: Nodes, count: int) -> int:
    """Write the node of each set bit of `word` after `count` nodes, and return the new count."""
    while word:
        nodes[np.uint64(count)] = first_node + find_lowest_bit(word)
        count += 1
        word &= word - np.uint64(1)
    return count
