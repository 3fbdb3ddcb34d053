"""Pruning of spurs, and merging of the junctions into which thinning splits a crossing."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.chains import Chains, trace_chains
from edgekit.geometry.curves import Curves, Indices, Points, extract_curves
from edgekit.geometry.foreground import Foreground
from edgekit.ops.jit import kernel
from edgekit.ops.thinning import thin

_GRID_TOLERANCE = 1.5  # The uncertainty, in pixels, of the length of a skeleton's chain.


def extract_skeleton(foreground: Foreground) -> tuple[Curves, Chains, NDArray[np.float64]]:
    """Thin the foreground, and remove the spurs and double junctions that thinning creates.

    A spur protrudes from the inscribed disc of its junction by less than that disc's radius. Two
    junctions are merged if their inscribed discs overlap.

    Returns:
        The skeleton of N points, its chains, and the (N,) inscribed radii, which are set only at
        endpoints and junctions.
    """
    curves = extract_curves(thin(foreground.mask))
    radii, is_node = np.zeros(len(curves.points)), curves.degrees != 2
    radii[is_node] = foreground.measure_radii(curves.points[is_node])
    while True:
        chains = trace_chains(curves)
        lengths, end_radii = chains.compute_lengths(curves.points[chains.path]), radii[chains.nodes]
        is_junction = curves.degrees[chains.nodes] > 2
        junction_radii = (end_radii * is_junction).sum(axis=0)
        protrusions = lengths + (end_radii * ~is_junction).sum(axis=0) - junction_radii
        is_spur = (is_junction[0] != is_junction[1]) & (
            protrusions < np.maximum(junction_radii, _GRID_TOLERANCE)
        )
        is_internal = is_junction.all(axis=0) & (lengths < junction_radii + _GRID_TOLERANCE)
        if is_spur.any():
            curves = prune_chains(curves, chains, is_spur, lengths)
        elif is_internal.any():
            candidates = _sort_by_length(is_internal, lengths)
            curves, radii = _merge_junctions(curves, chains, candidates, radii)
            return curves, trace_chains(curves), radii
        else:
            return curves, chains, radii


def find_short_chains(
    curves: Curves, chains: Chains, lengths: NDArray[np.float64], min_length: float
) -> NDArray[np.bool_]:
    """Return the (B,) mask of chains with an endpoint whose `lengths` are below `min_length`."""
    return (lengths < min_length) & (curves.degrees[chains.nodes] == 1).any(axis=0)


def prune_chains(
    curves: Curves, chains: Chains, is_pruned: NDArray[np.bool_], lengths: NDArray[np.float64]
) -> Curves:
    """Remove chains that have an endpoint, but never shorten a line that ends in a fork.

    A junction keeps at least two chains, which then form one line. The shortest are removed first.

    Args:
        curves: The curves.
        chains: Their B chains.
        is_pruned: (B,) mask of the candidates for removal.
        lengths: (B,) lengths of the chains.
    """
    is_removed = _select_removals(chains.nodes, curves.degrees, _sort_by_length(is_pruned, lengths))
    is_unlinked = np.zeros(len(curves.points), bool)
    is_unlinked[chains.path[chains.broadcast_values(is_removed)]] = True
    is_unlinked &= curves.degrees <= 2
    is_kept = ~(is_unlinked[curves.links[0]] | is_unlinked[curves.links[1]])
    return replace(curves, links=curves.links.compress(is_kept, axis=1))


def _sort_by_length(is_selected: NDArray[np.bool_], lengths: NDArray[np.float64]) -> Indices:
    indices = np.flatnonzero(is_selected)
    return indices[np.argsort(lengths[indices], kind="stable")]


def _merge_junctions(
    curves: Curves, chains: Chains, candidates: Indices, radii: NDArray[np.float64]
) -> tuple[Curves, NDArray[np.float64]]:
    """Contract the chains `candidates`, in order, and return the new curves and radii."""
    points, radii = curves.points.copy(), radii.copy()
    roots = _cluster_points(chains.nodes.take(candidates, axis=1), points, radii)
    contracted = candidates[np.equal(*roots[chains.nodes[:, candidates]])]
    chain_roots = np.full(len(chains), -1)
    chain_roots[contracted] = roots[chains.nodes[0, contracted]]
    point_roots = chains.broadcast_values(chain_roots)
    roots[chains.path[point_roots >= 0]] = point_roots[point_roots >= 0]
    links = roots[curves.links]
    return Curves(points, links.compress(links[0] != links[1], axis=1), curves.pixels), radii


@kernel
def _select_removals(nodes: Indices, degrees: Indices, candidates: Indices) -> NDArray[np.bool_]:
    is_removed, remaining_degrees = np.zeros(nodes.shape[1], np.bool_), degrees.copy()
    for chain in candidates:
        start, end = nodes[0, chain], nodes[1, chain]
        node = start if degrees[start] > degrees[end] else end
        if remaining_degrees[node] != 2:
            is_removed[chain] = True
            remaining_degrees[node] -= 1
    return is_removed


@kernel
def _cluster_points(links: Indices, points: Points, radii: NDArray[np.float64]) -> Indices:
    """Unite linked clusters whose discs overlap, and return the root of each point's cluster.

    A root's entries in `points` and `radii` become the cluster's centroid and largest radius.
    Comparing centroids keeps a row of close junctions from collapsing to one point.
    """
    roots, counts = np.arange(len(points)), np.ones(len(points))
    for link in range(links.shape[1]):
        first, second = links[0, link], links[1, link]
        while roots[first] != first or roots[second] != second:
            first, second = roots[first], roots[second]
        first, second = min(first, second), max(first, second)
        offset = points[second] - points[first]
        if first != second and abs(offset) < radii[first] + radii[second] + _GRID_TOLERANCE:
            roots[second] = first
            counts[first] += counts[second]
            points[first] += offset * (counts[second] / counts[first])
            radii[first] = max(radii[first], radii[second])
    for point in range(len(points)):
        roots[point] = roots[roots[point]]
    return roots
