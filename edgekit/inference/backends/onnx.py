"""The ONNX Runtime backend, which runs the shipped graphs on the CPU without importing torch."""

from collections.abc import Mapping, Sequence
from copy import copy
from importlib.util import find_spec
from typing import Any, NamedTuple, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.config.dinov2 import MAX_TOKENS_PER_SIDE
from edgekit.config.tasks import TASKS, Task
from edgekit.inference.backends import convnext, dinov2
from edgekit.inference.backends.base import Backend, PendingMaps, stack_images
from edgekit.inference.backends.onnx_network import OnnxNetwork, convert_to_float
from edgekit.inference.backends.shipped_graphs import (
    GRAPH_DIRECTORY,
    HEAD_GRAPH_NAME,
    WEIGHTS_FILE,
    Graph,
    convert_weight,
    find_graph,
    pack_weights,
)
from edgekit.inference.backends.stems import Stems, extract_stems, replace_stems
from edgekit.inference.backends.tiling import Tiling
from edgekit.models.checkpoint import Checkpoint
from edgekit.registry import DETECTORS


class _TiledNetwork(NamedTuple):
    run: OnnxNetwork
    tiling: Tiling


class ArrayBackend(Backend[NDArray]):
    """The NumPy operations that the ONNX Runtime backends share."""

    _thread_count = 1

    @override
    def resize(self, images: NDArray, size: Sequence[int], antialias: bool = False) -> NDArray:
        import cv2

        height, width = size

        def resize_channel(channel: NDArray) -> NDArray:
            channel = convert_to_float(channel)
            if not antialias:
                return cv2.resize(channel, (width, height))
            resized = Image.fromarray(channel).resize((width, height), Image.Resampling.BILINEAR)
            return np.asarray(resized)

        return np.array([[resize_channel(channel) for channel in image] for image in images])

    @override
    def allocate_maps(self, images: NDArray) -> NDArray:
        return np.empty((len(images), self.num_classes, *images.shape[-2:]), np.float32)

    @override
    def submit(
        self,
        images: Sequence[NDArray],
        scales: Sequence[float],
        tile: int | None,
        thread_count: int,
    ) -> PendingMaps:
        backend = copy(self)  # Concurrent calls may have different thread counts.
        backend._thread_count = thread_count
        maps = backend.compute_maps(stack_images(images).transpose(0, 3, 1, 2), scales, tile)
        return lambda: maps


class OnnxBackend(ArrayBackend):
    """A single-class detector and its head, each on a shipped graph."""

    def __init__(
        self,
        task: Task,
        detector: _TiledNetwork,
        head: _TiledNetwork | None,
        memory_budget: float = 1,
    ) -> None:
        super().__init__(task, is_crisp=head is not None, memory_budget=memory_budget)
        self._detector, self._head = detector, head

    @override
    def detect(self, images: NDArray) -> NDArray:
        return self._detector.run(images, self._thread_count)

    @override
    def apply_head(self, raw: NDArray) -> NDArray:
        return self._head.run(raw, self._thread_count) if self._head else raw

    @override
    def get_detector_tiling(self, images: NDArray, tile: int | None) -> Tiling:
        return self._detector.tiling._replace(side=tile) if tile else self._detector.tiling

    @override
    def get_head_tiling(self, raw: NDArray) -> Tiling | None:
        return self._head.tiling if self._head else None


def is_onnx_runtime_installed() -> bool:
    """Return whether ONNX Runtime can be imported. New Python versions lack a build at first."""
    return find_spec("onnxruntime") is not None


def create_onnx_backend(
    checkpoint: Checkpoint, memory_budget: float = 1, allow_int8: bool = False
) -> OnnxBackend | None:
    """Create the backend, or return None if a network has no shipped graph or no runtime.

    Args:
        checkpoint: The model.
        memory_budget: As in `Backend`.
        allow_int8: Whether to use 8-bit integers in the networks that have such a graph.

    Raises:
        EdgekitError: If the weights of a frozen transformer are unavailable.
    """
    config, weights = checkpoint.config, dict(checkpoint.weights)
    if config.class_names or not is_onnx_runtime_installed():
        return None
    head_weights = _pop_weights(weights, "head.") if config.head else {}
    adapter_weights = _pop_weights(weights, dinov2.ADAPTER_PREFIX)
    stems = extract_stems(weights, config.in_channels)
    # An unexpected key counts as the detector's, so that its layout matches no graph.
    options = {"task": config.task, **config.detector.options}
    graph = find_graph(config.detector.name, options, weights)
    head_graph = (
        find_graph(HEAD_GRAPH_NAME, config.head.to_dict(), head_weights) if config.head else None
    )
    if not graph or (config.head and not head_graph) or (stems and graph.has_transformer):
        return None
    DETECTORS.get_entry(graph.name)  # Raises if a plugin registers the same name.
    if graph.has_transformer:
        detector = _load_with_transformer(graph, options, weights, adapter_weights, allow_int8)
    else:
        detector = None if adapter_weights else _load_network(graph, weights, allow_int8, stems)
    head = _load_network(head_graph, head_weights) if head_graph else None
    return detector and OnnxBackend(TASKS[config.task], detector, head, memory_budget)


def _pop_weights(weights: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name: weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def _load_network(
    graph: Graph, weights: Mapping[str, Any], allow_int8: bool = False, stems: Stems | None = None
) -> _TiledNetwork:
    if allow_int8 and not stems and graph.file == convnext.FLOAT_GRAPH_FILE:
        arrays = {name: convert_weight(weight) for name, weight in weights.items()}
        # Rounding would hide a NaN, which the float graph passes on to be reported.
        if all(np.isfinite(array).all() for array in arrays.values()):
            return _TiledNetwork(convnext.Int8Network.build(arrays), convnext.TILING)
    contents = (GRAPH_DIRECTORY / graph.file).read_bytes()
    contents = replace_stems(contents, stems) if stems else contents
    network = OnnxNetwork(contents, {WEIGHTS_FILE: pack_weights(weights)})
    return _TiledNetwork(network, Tiling(*graph.tiling))


def _load_with_transformer(
    graph: Graph,
    options: Mapping[str, Any],
    weights: Mapping[str, Any],
    adapter_weights: Mapping[str, Any],
    allow_int8: bool,
) -> _TiledNetwork | None:
    """Complete `graph` with its frozen transformer. Return None if the settings are invalid."""
    settings = dinov2.TransformerSettings.parse(graph.defaults | dict(options), adapter_weights)
    if settings is None:
        return None
    adapters = {name: convert_weight(weight) for name, weight in adapter_weights.items()}
    allow_int8 &= all(np.isfinite(array).all() for array in adapters.values())
    builder = dinov2.build_transformer(settings, adapters, allow_int8)
    contents = (GRAPH_DIRECTORY / graph.file).read_bytes() + builder.serialize()
    network = OnnxNetwork(contents, {WEIGHTS_FILE: pack_weights(weights), **builder.external_data})
    _, context, alignment = graph.tiling
    if "context" not in graph.defaults:  # Without that option, it is a number of tokens.
        context = context // graph.changes["patch"] * settings.patch
    return _TiledNetwork(network, Tiling(MAX_TOKENS_PER_SIDE * settings.patch, context, alignment))
