"""The state of a minimum-cost maximum-cardinality matching between labels and nearby pixels.

The solver is an incremental Hungarian algorithm. Every node has a price (its dual variable), and
the matching has the maximum total gain while two invariants hold:

- A pair's gain is at most the sum of its two prices, with equality if the pair is matched.
- A node's price is at least its initial price, with equality if the node is unmatched.

A node that is inserted or loses its partner violates them locally. One Dijkstra search over the
reduced costs restores them. All arithmetic is in integers, so results are exact and deterministic.

Pixels form a dense grid and labels are sparse, so each direction has its own search:
`label_assignment` starts from a label, and `pixel_assignment` starts from a pixel.
"""

from typing import NamedTuple

import numpy as np

from edgekit.ops.jit import kernel
from edgekit.ops.matching.neighbors import IntArray, Nodes

UNMATCHED = np.uint32(0)


class Partition(NamedTuple):
    """One side of the bipartite graph: the labels, by index, or the pixels, by node."""

    prices: IntArray  # `INFINITE_COST` for a pixel that is not a candidate.
    partners: Nodes


class SearchBuffers(NamedTuple):
    """The scratch arrays of a Dijkstra search. They refer to a matched pair by its label."""

    distances: IntArray  # Negative for reached pairs, and all 0 between searches.
    parents: Nodes
    frontier: Nodes
    visited: Nodes


@kernel
def make_partition(node_count: int, price: int) -> Partition:
    """Allocate `node_count` unmatched nodes with the initial `price`."""
    return Partition(np.full(node_count, price, np.int64), np.zeros(node_count, np.uint32))


@kernel
def make_search_buffers(label_count: int) -> SearchBuffers:
    """Allocate the buffers for searches over the label indices below `label_count`."""
    buffers = np.empty((3, label_count), np.uint32)
    return SearchBuffers(np.zeros(label_count, np.int64), buffers[0], buffers[1], buffers[2])
