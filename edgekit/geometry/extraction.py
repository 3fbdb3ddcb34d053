"""Extraction of graphs from masks and from curves."""

from collections.abc import Callable
from itertools import compress, pairwise

import numpy as np
from numpy.typing import ArrayLike

from edgekit.geometry.centerlines import Centerlines, measure_centerlines
from edgekit.geometry.chains import Chains, trace_chains
from edgekit.geometry.curves import Curves
from edgekit.geometry.foreground import Foreground
from edgekit.geometry.gaps import close_gaps
from edgekit.geometry.graph import Branch, Graph, Node
from edgekit.geometry.graph_options import GraphOptions
from edgekit.geometry.topology import extract_skeleton, find_short_chains, prune_chains


def extract_graph(
    mask: ArrayLike,
    pixel_size: float | str = 1.0,
    *,
    threshold: float = 0.5,
    max_gap: float = 0,
    min_branch_length: float = 0,
) -> Graph:
    """Extract the centerlines of a filled mask or a line map, with their lengths and widths.

    Args:
        mask: (H, W). Floats in [0, 1] are probabilities, and so are uint8 values divided by 255 if
            their maximum is at least 128. In any other array, nonzero values are foreground.
        pixel_size: The side length of a pixel, as a number or with a unit, such as "0.2mm".
        threshold: The minimum probability of the foreground, in (0, 1].
        max_gap: An endpoint is connected to foreground that is at most this far ahead, in the unit
            of `pixel_size`.
        min_branch_length: Shorter branches that have an endpoint are removed, in the same unit.

    Returns:
        The graph. Its coordinates are in pixels, and its lengths and widths are in the unit of
        `pixel_size`.

    Raises:
        EdgekitError: If `mask` is not two-dimensional, or a value is out of range.

    >>> mask = np.zeros((20, 100), bool)
    >>> mask[8:13] = True
    >>> (branch,) = extract_graph(mask, pixel_size=0.2).branches
    >>> round(branch.length, 2), round(branch.mean_width, 2)
    (20.0, 1.0)
    """
    options = GraphOptions.parse(pixel_size, max_gap, min_branch_length)
    return extract_mask_graph(mask, threshold, options)


def extract_mask_graph(mask: ArrayLike, threshold: float, options: GraphOptions) -> Graph:
    """Like `extract_graph`, but with validated `options`."""
    foreground = _close_gaps(Foreground.from_array(mask, threshold), options.max_gap_pixels)
    skeleton, chains, radii = extract_skeleton(foreground)

    def measure_chains(skeleton: Curves, chains: Chains) -> Centerlines:
        return measure_centerlines(foreground, skeleton, chains, radii)

    return _build_graph(skeleton, chains, measure_chains, foreground.mask.shape, options)


def extract_line_graph(
    lines: ArrayLike,
    locate_curves: Callable[[Curves], Curves],
    size: tuple[int, ...],
    options: GraphOptions,
) -> Graph:
    """Extract a graph without widths from lines that belong to an image of another resolution.

    Args:
        lines: bool (h, w) with lines that are one pixel wide.
        locate_curves: A function that transfers curves from `lines` to subpixel image coordinates.
        size: The image's (H, W).
        options: The options, whose `pixel_size` is that of the image.

    Returns:
        The graph, in the image's coordinates.
    """
    foreground = Foreground.from_array(lines, 0.5)
    scale = max(np.divide(size, foreground.mask.shape))
    curves = locate_curves(
        extract_skeleton(_close_gaps(foreground, options.max_gap_pixels / scale))[0]
    )

    def measure_chains(curves: Curves, chains: Chains) -> Centerlines:
        ends = curves.points[chains.nodes] + (0.5 + 0.5j)
        border_distances = np.min(
            [ends.real, ends.imag, size[1] - ends.real, size[0] - ends.imag], 0
        )
        is_on_border = (border_distances < scale) & (curves.degrees[chains.nodes] == 1)
        points, is_branch = curves.points[chains.path], np.ones(len(chains), bool)
        return Centerlines(chains, points, None, chains.nodes, is_on_border, is_branch)

    return _build_graph(curves, trace_chains(curves), measure_chains, size, options)


def _close_gaps(foreground: Foreground, max_gap: float) -> Foreground:
    if not max_gap:
        return foreground
    skeleton, chains, radii = extract_skeleton(foreground)
    centerlines = measure_centerlines(foreground, skeleton, chains, radii)
    return close_gaps(foreground, skeleton, centerlines, max_gap)


def _build_graph(
    curves: Curves,
    chains: Chains,
    measure_chains: Callable[[Curves, Chains], Centerlines],
    size: tuple[int, ...],
    options: GraphOptions,
) -> Graph:
    """Prune `curves` until no measured branch is too short, and convert them to a graph."""
    while True:
        centerlines = measure_chains(curves, chains)
        lengths = centerlines.chains.compute_lengths(centerlines.points) * options.pixel_size
        is_short = find_short_chains(curves, chains, lengths, options.min_branch_length)
        if not is_short.any():
            break
        curves = prune_chains(curves, chains, is_short, lengths)
        chains = trace_chains(curves)
    nodes, node_indices = _create_nodes(centerlines)
    branches = _create_branches(centerlines, node_indices, options.pixel_size)
    return Graph(nodes, branches, (size[0], size[1]), options.pixel_size, options.unit)


def _create_nodes(centerlines: Centerlines) -> tuple[list[Node], list[list[int]]]:
    """Return the nodes, and the node indices of the branches' starts and of their ends."""
    nodes, end_indices, is_on_border = (
        values[:, centerlines.is_branch].ravel()
        for values in (centerlines.nodes, centerlines.chains.end_indices, centerlines.is_on_border)
    )
    _, first_ends, node_indices, degrees = np.unique(
        nodes, return_index=True, return_inverse=True, return_counts=True
    )
    points = centerlines.points[end_indices[first_ends]]
    kinds = np.where(is_on_border[first_ends], "border", "endpoint")
    kinds[degrees == 2], kinds[degrees > 2] = "loop", "junction"
    columns = (column.tolist() for column in (points.real, points.imag, degrees, kinds))
    return list(map(Node, *columns)), node_indices.reshape(2, -1).tolist()


def _create_branches(
    centerlines: Centerlines, node_indices: list[list[int]], pixel_size: float
) -> list[Branch]:
    chains, points, widths = centerlines.chains, centerlines.points, centerlines.widths
    steps = chains.compute_steps(points)
    lengths = chains.sum_values(steps) * pixel_size
    slices = [slice(*bounds) for bounds in pairwise(chains.bounds.tolist())]
    width_columns: list[list] = [[None] * len(chains)] * 3
    if widths is not None:
        widths = widths * pixel_size
        # The trapezoidal rule. The offset defines the mean of a branch of length 0.
        weights = steps + np.roll(steps, -1) + 1e-12
        max_widths = np.maximum.reduceat(widths, chains.bounds[:-1])
        mean_widths = chains.sum_values(weights * widths) / chains.sum_values(weights)
        width_columns = [
            np.minimum(mean_widths, max_widths).tolist(),
            max_widths.tolist(),
            [widths[span] for span in slices],
        ]
    coordinates = np.stack([points.real, points.imag], axis=1)
    columns = [[coordinates[span] for span in slices], lengths.tolist(), *width_columns]
    is_branch = centerlines.is_branch.tolist()
    return list(map(Branch, *node_indices, *(compress(column, is_branch) for column in columns)))
