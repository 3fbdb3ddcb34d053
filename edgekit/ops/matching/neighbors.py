"""The implicit bipartite graph between labeled and predicted pixels.

Edges are never stored, so a large tolerance needs little memory. A pixel's *node* is its flat index
in the image padded by the neighborhood's radius. A *label* is a labeled pixel, and labels are
indexed from 1 in row-major order. Index 0 is reserved on both sides to mean "unmatched".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.bits import find_lowest_bit
from edgekit.ops.jit import kernel

IntArray = NDArray[np.int64]
Nodes = NDArray[np.uint32]  # numba omits the negative-index check for unsigned indices.

PAIR_GAIN = 1 << 59
"""A pair's gain is this minus its cost. It exceeds any total cost, so cardinality has priority."""
INFINITE_COST = 1 << 61
"""A price or cost that exceeds every gain."""


class Neighborhood(NamedTuple):
    """The node offsets within the matching radius, and the layout of the padded image."""

    offsets: IntArray  # Sorted by ascending cost, so that a search can stop early.
    gains: IntArray  # The gain of a pair at each offset.
    row_radius: int  # The maximum vertical offset, which is also the padding.
    column_radius: int
    stride: int  # The width of the padded image.
    origin: int  # The node of pixel (0, 0). It is at least 1.
    node_count: int


def make_neighborhood(
    shape: tuple[int, ...],
    radius: float,
    distance: Callable[[IntArray, IntArray], NDArray],
    unit: float,
) -> Neighborhood:
    """Build the neighborhood of all offsets within `radius`.

    Args:
        shape: The image's (H, W).
        radius: The maximum distance within a pair, in pixels.
        distance: A vectorized function from the offsets (dy, dx) to their distance.
        unit: The cost of a distance of one pixel. Costs are rounded to integers.

    Raises:
        ValueError: If the padded image has 2 ** 31 pixels or more.
    """
    height, width = shape
    row_radius, column_radius = int(min(radius, height - 1)), int(min(radius, width - 1))
    stride = width + 2 * column_radius
    dy, dx = np.ogrid[-row_radius : row_radius + 1, -column_radius : column_radius + 1]
    distances = distance(dy, dx)
    is_within_radius = distances <= radius
    costs = np.rint(distances[is_within_radius] * float(unit)).astype(np.int64)
    order = np.argsort(costs, kind="stable")
    offsets = (dy * stride + dx)[is_within_radius][order]
    origin = 1 + row_radius * stride + column_radius
    node_count = 1 + (height + 2 * row_radius) * stride
    if node_count >= 1 << 31:
        raise ValueError(
            f"An image of {height} x {width} pixels is too large to match: padded by the radius "
            f"{radius:g}, it must have fewer than 2 ** 31 pixels."
        )
    gains = PAIR_GAIN - costs[order]
    return Neighborhood(offsets, gains, row_radius, column_radius, stride, origin, node_count)


@kernel
def find_label_nodes(label_mask: NDArray[np.bool_], neighborhood: Neighborhood) -> Nodes:
    """Find the node of each labeled pixel.

    Args:
        label_mask: C-contiguous bool (H, W) with N labeled pixels.
        neighborhood: The neighborhood for that shape.

    Returns:
        uint32 (N + 1,): the node of each label. Element 0 is unused.
    """
    height, width = label_mask.shape
    mask_bytes = label_mask.view(np.uint8).ravel()  # LLVM vectorizes over bytes but not booleans.
    label_count = 0
    for index in range(len(mask_bytes)):
        label_count += mask_bytes[index] != 0
    label_nodes = np.zeros(label_count + 1, np.uint32)
    label = 1
    for y in range(height):
        for left in range(0, width, 64):  # Labels are sparse, so scan 64 pixels at a time.
            chunk, word = mask_bytes[y * width + left :], np.uint64(0)
            for x in range(min(64, width - left)):
                word |= np.uint64(chunk[x] != 0) << np.uint64(x)
            first_node = neighborhood.origin + y * neighborhood.stride + left
            while word:
                label_nodes[np.uint32(label)] = first_node + find_lowest_bit(word)
                label += 1
                word &= word - np.uint64(1)
    return label_nodes
