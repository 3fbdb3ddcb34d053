"""Maximum-cardinality matching without costs, updated incrementally across thresholds.

With one annotator, the benchmark's counts depend only on the size of the matching. This module is
`assignment` with prices of 0 and 1, which form a minimum vertex cover (König's theorem): every
edge has a covered endpoint, every matched pair has exactly one, and no free node is covered.

A search visits only uncovered nodes. A failed search covers the nodes that it visited, so later
searches skip them. Without costs, a search may continue with any neighbor, which `tiles` finds in
a time that is nearly independent of the radius. Internally, nodes are tiled indices.
"""

from typing import NamedTuple

import numpy as np

from edgekit.ops.jit import StopFlag, kernel, leaf_kernel
from edgekit.ops.matching.levels import LevelChanges
from edgekit.ops.matching.neighbors import IntArray, Neighborhood, Nodes
from edgekit.ops.matching.tiles import (
    PixelSet,
    TiledIndex,
    TileGrid,
    add_pixel,
    find_neighbor,
    find_reachable_tiles,
    from_tiled_index,
    make_pixel_set,
    remove_pixel,
    to_tiled_index,
)


class _Partition(NamedTuple):
    """One side of the bipartite graph: the labels or the predicted pixels."""

    partners: Nodes  # Uninitialized for the nodes that were never inserted.
    free: PixelSet
    uncovered: PixelSet  # The matched nodes that are not in the vertex cover.
    unvisited: PixelSet  # The uncovered nodes that no search of the current phase has visited.


@kernel
def count_pairs(
    changes: LevelChanges,
    label_nodes: Nodes,
    neighborhood: Neighborhood,
    grid: TileGrid,
    stop_flag: StopFlag,
) -> tuple[IntArray, Nodes]:
    """Compute the size of a maximum matching of one annotator's labels at each of K levels.

    Args:
        changes: The levels.
        label_nodes: uint32 (N + 1,), as `find_label_indices` returns them.
        neighborhood: The allowed offsets. Their gains are ignored.
        grid: The tiling for `neighborhood`.
        stop_flag: If it is set, the kernel returns early with an incomplete result.

    Returns:
        The number of pairs at each level, int64 (K,), and the node of each label's partner at the
        last level or 0 if it is unmatched, uint32 (N + 1,).
    """
    added, added_starts, removed, removed_starts = changes
    labels, pixels = _make_partition(grid), _make_partition(grid)
    for node in label_nodes[1:]:
        _insert_node(labels, to_tiled_index(node, neighborhood, grid))
    is_reachable = find_reachable_tiles(labels.free, grid)  # No other pixel can be matched.
    sources = np.empty(max(len(added), 1), np.uint32)
    path, visited = np.empty(len(label_nodes), np.uint32), np.empty(len(label_nodes), np.uint32)
    pair_counts, pair_count = np.zeros(len(added_starts) - 1, np.int64), 0
    for level in range(len(pair_counts)):
        freed_count = 0
        for node in removed[removed_starts[level] : removed_starts[level + 1]]:
            pixel = to_tiled_index(node, neighborhood, grid)
            if not is_reachable[pixel >> 6]:
                continue
            label = np.int64(pixels.partners[pixel])
            if label:
                sources[freed_count] = label
                freed_count += 1
                labels.partners[label] = pixels.partners[pixel] = 0
                _remove_from_search(labels, label)
                add_pixel(labels.free, label)
            _remove_from_search(pixels, pixel)
            remove_pixel(pixels.free, pixel)
        pair_count -= freed_count
        pair_count += _augment_matching(
            sources[:freed_count], labels, pixels, grid, path, visited, stop_flag
        )

        new_count = 0
        for node in added[added_starts[level] : added_starts[level + 1]]:
            pixel = to_tiled_index(node, neighborhood, grid)
            if is_reachable[pixel >> 6]:
                _insert_node(pixels, pixel)
                sources[new_count] = pixel
                new_count += 1
        pair_count += _augment_matching(
            sources[:new_count], pixels, labels, grid, path, visited, stop_flag
        )
        pair_counts[level] = pair_count
    partners = np.zeros_like(label_nodes)
    for index in range(1, len(label_nodes)):
        partner = np.int64(labels.partners[to_tiled_index(label_nodes[index], neighborhood, grid)])
        partners[index] = from_tiled_index(partner, neighborhood, grid) if partner else 0
    return pair_counts, partners


@kernel
def _make_partition(grid: TileGrid) -> _Partition:
    partners = np.empty(64 * grid.tile_count, np.uint32)
    return _Partition(partners, make_pixel_set(grid), make_pixel_set(grid), make_pixel_set(grid))


@leaf_kernel
def _augment_matching(
    sources: Nodes,
    source_side: _Partition,
    target_side: _Partition,
    grid: TileGrid,
    path: Nodes,
    visited: Nodes,
    stop_flag: StopFlag,
) -> int:
    """Match as many of the free nodes `sources` as possible, and return the number of new pairs.

    The depth-first searches of one phase share their visited set (Pothen and Fan, 1990). A search
    that is blocked by an earlier one is retried in the next phase, in the opposite scan direction.
    """
    pair_count, pending_count, bottom_up = 0, len(sources), False
    while pending_count:
        blocked_count = visited_count = 0
        for index in range(pending_count):
            if stop_flag[0]:
                return pair_count
            source, search_start = np.int64(sources[index]), visited_count
            node, depth = source, 0
            end_node = find_neighbor(target_side.free, source, grid, bottom_up)
            while not end_node:
                neighbor = find_neighbor(target_side.unvisited, node, grid, bottom_up)
                if neighbor:
                    remove_pixel(target_side.unvisited, neighbor)
                    path[depth] = visited[visited_count] = neighbor
                    node = np.int64(target_side.partners[neighbor])
                    depth, visited_count = depth + 1, visited_count + 1
                    end_node = find_neighbor(target_side.free, node, grid, bottom_up)
                elif depth:
                    depth -= 1
                    node = np.int64(target_side.partners[path[depth - 1]]) if depth else source
                else:
                    break
            if end_node:
                _flip_path(source, path[:depth], end_node, source_side, target_side)
                visited[visited_count] = end_node
                pair_count, visited_count = pair_count + 1, visited_count + 1
            elif _update_cover(
                source,
                visited[search_start:visited_count],
                source_side,
                target_side,
                grid,
                search_start > 0,
            ):
                visited_count = search_start
            else:
                sources[blocked_count] = source
                blocked_count += 1
        for neighbor in visited[:visited_count]:
            add_pixel(target_side.unvisited, np.int64(neighbor))
        pending_count, bottom_up = blocked_count, not bottom_up
    return pair_count


@leaf_kernel
def _flip_path(
    source: TiledIndex,
    path: Nodes,
    end_node: TiledIndex,
    source_side: _Partition,
    target_side: _Partition,
) -> None:
    """Swap the matched and unmatched edges of the augmenting path from `source` to `end_node`."""
    remove_pixel(source_side.free, source)
    remove_pixel(target_side.free, end_node)
    add_pixel(target_side.uncovered, end_node)
    for depth in range(len(path) - 1, -1, -1):
        node = target_side.partners[path[depth]]
        source_side.partners[node], target_side.partners[end_node] = end_node, node
        end_node = np.int64(path[depth])
    source_side.partners[source], target_side.partners[end_node] = end_node, source


@leaf_kernel
def _update_cover(
    source: TiledIndex,
    visited: Nodes,
    source_side: _Partition,
    target_side: _Partition,
    grid: TileGrid,
    may_be_blocked: bool,
) -> bool:
    """Cover the `visited` nodes of a failed search and uncover their partners.

    Returns False, with the cover unchanged, if an earlier search of the phase blocked this one.
    """
    for node in visited:
        remove_pixel(target_side.uncovered, np.int64(node))
    is_blocked = may_be_blocked and find_neighbor(target_side.uncovered, source, grid, False) > 0
    for node in visited:
        if is_blocked or not may_be_blocked:
            break
        partner = np.int64(target_side.partners[node])
        is_blocked = find_neighbor(target_side.uncovered, partner, grid, False) > 0
    for node in visited:
        if is_blocked:
            add_pixel(target_side.uncovered, np.int64(node))
        else:
            add_pixel(source_side.uncovered, np.int64(target_side.partners[node]))
            add_pixel(source_side.unvisited, np.int64(target_side.partners[node]))
    return not is_blocked


@leaf_kernel
def _insert_node(partition: _Partition, node: TiledIndex) -> None:
    partition.partners[node] = 0
    add_pixel(partition.free, node)


@leaf_kernel
def _remove_from_search(partition: _Partition, node: TiledIndex) -> None:
    remove_pixel(partition.uncovered, node)
    remove_pixel(partition.unvisited, node)
