"""The index of the shipped graphs, which are the most common networks without their weights.

`make graphs` generates them from the torch modules. A test compares the two.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GRAPH_DIRECTORY = Path(__file__).parents[2] / "models" / "graphs"
GRAPH_INDEX_PATH = GRAPH_DIRECTORY / "index.json"
HEAD_GRAPH_NAME = "matched"
WEIGHTS_FILE = "weights"
"""The name of every graph's external data, whose contents `pack_weights` returns."""

MIN_WEIGHT_MAGNITUDE = 1e-20
"""Smaller weights are zeroed. Weight decay makes unused ones denormal, which is slow on CPUs."""

# These affect only training, or only the weights' shapes, which `Graph.layout` covers.
_IGNORED_OPTIONS = {"drop_path", "pretrained", "in_channels", "num_classes"}
# These configure a frozen transformer, which is added to a graph when a model is loaded.
_TRANSFORMER_OPTIONS = {"patch", "weights", "adapter_rank", "adapted_blocks"}


class Graph(NamedTuple):
    """An entry of the index of shipped graphs.

    Attributes:
        file: The file name in `GRAPH_DIRECTORY`.
        name: The detector's registry name, or `HEAD_GRAPH_NAME`.
        defaults: The constructor's default arguments.
        changes: The arguments that the graph was built with, which override `defaults`.
        layout: `hash_weight_layout` of the network's weights.
        tiling: The fields of the network's `Tiling`.
    """

    file: str
    name: str
    defaults: dict[str, Any]
    changes: dict[str, Any]
    layout: str
    tiling: tuple[int, int, int]

    @property
    def has_transformer(self) -> bool:
        """Whether the graph lacks the nodes of a frozen transformer, which `dinov2` builds."""
        return bool(self.changes.get("foundation"))


@cache
def list_shipped_graphs() -> list[Graph]:
    """Read the index of shipped graphs."""
    return [Graph(**entry) for entry in json.loads(GRAPH_INDEX_PATH.read_bytes())]


def find_graph(name: str, options: Mapping[str, Any], weights: Mapping[str, Any]) -> Graph | None:
    """Find the shipped graph that has this name, these options and the layout of `weights`.

    The option `task` counts only for a detector whose constructor takes it.
    """
    for graph in list_shipped_graphs():
        actual, expected = graph.defaults | dict(options), graph.defaults | graph.changes
        keys = {*actual, *expected} - _IGNORED_OPTIONS - ({"task"} - set(expected))
        keys -= _TRANSFORMER_OPTIONS if graph.has_transformer else set()
        has_options = all(actual.get(key, ...) == expected.get(key, ...) for key in keys)
        if graph.name == name and has_options and graph.layout == hash_weight_layout(weights):
            return graph
    return None


def hash_weight_layout(weights: Mapping[str, Any]) -> str:
    """Compute a digest of the names and shapes of tensors or arrays."""
    shapes = [(name, list(getattr(weights[name], "shape", [-1]))) for name in sorted(weights)]
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]


def pack_weights(weights: Mapping[str, Any]) -> NDArray[np.float32]:
    """Concatenate the flattened tensors or arrays as float32, sorted by name."""
    return np.concatenate([convert_weight(weights[name]).ravel() for name in sorted(weights)])


def convert_weight(weight: Any) -> NDArray[np.float32]:
    """Convert a tensor or an array to a float32 array, without negligible values."""
    array = weight if isinstance(weight, np.ndarray) else weight.float().numpy(force=True)
    if array.dtype == np.float16:  # Its smallest magnitude is 6e-8.
        return array.astype(np.float32)
    return np.where(abs(array) < MIN_WEIGHT_MAGNITUDE, 0, array).astype(np.float32, copy=False)
