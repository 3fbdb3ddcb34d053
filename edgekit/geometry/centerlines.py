"""The complete centerlines of a skeleton: measured cores, extended to their nodes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.chains import Chains
from edgekit.geometry.cross_sections import Cores, measure_cores
from edgekit.geometry.curves import Curves, Indices, Points
from edgekit.geometry.extrapolation import (
    Extensions,
    fit_extensions,
    locate_endpoints,
    locate_junctions,
)
from edgekit.geometry.foreground import Foreground

_MAX_CROSSING_LENGTH = 4  # The longest chain inside a crossing, in its junctions' summed radii.


class Centerlines(NamedTuple):
    """One centerline for each of a skeleton's B chains, with M points in total, in pixels.

    Attributes:
        chains: The layout of the points.
        points: (M,) coordinates.
        widths: (M,) widths, or None if they are unknown.
        nodes: (2, B) identifier of the node at each end.
        is_on_border: (2, B) whether a centerline leaves the image there.
        is_branch: (B,) False for a chain inside a crossing, whose two junctions form one node.
    """

    chains: Chains
    points: Points
    widths: NDArray[np.float64] | None
    nodes: Indices
    is_on_border: NDArray[np.bool_]
    is_branch: NDArray[np.bool_]


def measure_centerlines(
    foreground: Foreground, skeleton: Curves, chains: Chains, radii: NDArray[np.float64]
) -> Centerlines:
    """Measure a centerline for each chain. The other arguments come from `extract_skeleton`."""
    degrees, radii = skeleton.degrees[chains.nodes], radii[chains.nodes].clip(0.5)
    positions, is_junction, is_endpoint = skeleton.points[chains.nodes], degrees > 2, degrees == 1
    cores = measure_cores(foreground, chains, skeleton.points[chains.path], radii, is_junction)
    extensions = fit_extensions(cores, positions.ravel())

    def move_junctions(nodes: Indices, is_moved: NDArray[np.bool_]) -> None:
        positions[is_moved] = locate_junctions(
            foreground,
            extensions.select_ends(is_moved.ravel()),
            nodes[is_moved],
            positions[is_moved],
            radii[is_moved],
        )

    move_junctions(chains.nodes, is_junction)
    # Thinning splits an acute crossing into two distant junctions, which have now converged.
    nodes, is_branch = _merge_node_pairs(
        chains.nodes,
        is_junction.all(axis=0)
        & (abs(positions[0] - positions[1]) < radii.max(axis=0))
        & (chains.point_counts < _MAX_CROSSING_LENGTH * radii.sum(axis=0)),
    )
    if not is_branch.all():
        move_junctions(nodes, np.isin(nodes, nodes[0, ~is_branch]) & is_branch)

    core_ends, is_on_border = cores.chains.end_indices, np.zeros(nodes.shape, bool)
    positions[is_endpoint], is_on_border[is_endpoint] = locate_endpoints(
        foreground,
        extensions.select_ends(is_endpoint.ravel()),
        positions[is_endpoint],
        cores.widths[core_ends[is_endpoint]] / 2,
    )
    positions[:, chains.is_cycle] = cores.points[core_ends[0, chains.is_cycle]]
    points, widths, bounds = _extend_cores(cores, extensions, positions.ravel())
    height, width = foreground.mask.shape
    points.real, points.imag = (
        points.real.clip(-0.5, width - 0.5),
        points.imag.clip(-0.5, height - 0.5),
    )
    layout = Chains(np.arange(len(points)), bounds, chains.is_cycle)
    return Centerlines(layout, points, widths, nodes, is_on_border, is_branch)


def _merge_node_pairs(
    nodes: Indices, is_candidate: NDArray[np.bool_]
) -> tuple[Indices, NDArray[np.bool_]]:
    """Contract each candidate chain that shares no node with another, which preserves all loops.

    Returns:
        The new `nodes` (2, B), and the (B,) mask of the remaining chains.
    """
    identifiers = np.arange(nodes.max(initial=0) + 1)
    counts = np.bincount(nodes[:, is_candidate].ravel(), minlength=len(identifiers))
    is_contracted = is_candidate & (counts[nodes] == 1).all(axis=0)
    identifiers[nodes[1, is_contracted]] = nodes[0, is_contracted]
    return identifiers[nodes], ~is_contracted


def _extend_cores(
    cores: Cores, extensions: Extensions, nodes: Points
) -> tuple[Points, NDArray[np.float64], Indices]:
    """Continue each core to its `nodes` (2 * B,), and return the points, widths and bounds."""
    chains, core_ends = cores.chains, cores.chains.end_indices.ravel()
    extensions = extensions._replace(origins=cores.points[core_ends])
    distances = extensions.project_points(nodes)

    # A node may lie inside the core, whose points beyond it are then dropped.
    arc_lengths = chains.compute_steps(cores.points).cumsum()
    overlaps = (0.25 - distances).reshape(2, -1)
    firsts, lasts = chains.end_indices
    firsts, stops = (
        np.searchsorted(arc_lengths, arc_lengths[firsts] + overlaps[0]).clip(firsts, lasts + 1),
        np.searchsorted(arc_lengths, arc_lengths[lasts] - overlaps[1]).clip(firsts, lasts + 1),
    )
    stops = np.maximum(firsts, stops)

    # An extension has points about one pixel apart, and is sheared so that it ends at its node.
    distances = distances.clip(0)
    counts = np.ceil(distances).clip(1).astype(np.int64)
    offsets = counts.cumsum() - counts
    ends = np.repeat(np.arange(len(nodes)), counts)
    fractions = 1 - (np.arange(len(ends)) - offsets[ends]) / counts[ends]
    misses = nodes - extensions.compute_points(distances)
    extension_points = extensions.select_ends(ends).compute_points(fractions * distances[ends])
    extension_points += fractions * misses[ends]
    extension_points[offsets] = nodes

    # Each centerline gathers three ranges: an extension, the core, and a reversed extension.
    offsets, counts = offsets.reshape(2, -1) + len(cores.points), counts.reshape(2, -1)
    range_starts = np.stack([offsets[0], firsts, offsets[1] + counts[1] - 1], axis=1).ravel()
    range_counts = np.stack([counts[0], stops - firsts, counts[1]], axis=1).ravel()
    range_bounds = np.append(0, range_counts.cumsum())
    steps = np.tile([1, 1, -1], len(chains))
    indices = np.repeat(range_starts - steps * range_bounds[:-1], range_counts)
    indices += np.repeat(steps, range_counts) * np.arange(len(indices))
    points = np.append(cores.points, extension_points)[indices]
    widths = np.append(cores.widths, cores.widths[core_ends[ends]])[indices]
    return points, widths, range_bounds[::3].copy()
