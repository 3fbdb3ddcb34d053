"""Running a shipped RGB graph on other channels, by replacing the layers that read the image."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.inference.backends.shipped_graphs import convert_weight

type Stems = Mapping[str, NDArray[np.float32]]
"""Convolution weights (N, C, h, w) by name."""

_STEM_NAMES = (
    "detector.backbone.features.conv1.weight",
    "detector.backbone.features.stem_0.weight",
    "detector.detail.0.weight",
)
"""The weights that depend on the number of channels, in the graphs of `default` and `fine`."""


def extract_stems(weights: dict[str, Any], in_channels: int) -> Stems:
    """Return the stems that do not take RGB, and put RGB placeholders into `weights`.

    The layout of `weights` then identifies a shipped graph. Nothing is extracted without the `onnx`
    package, which `replace_stems` needs.
    """
    if in_channels == RGB_CHANNELS or find_spec("onnx") is None:
        return {}
    stems = {
        name: convert_weight(weights[name])
        for name in _STEM_NAMES
        if name in weights and weights[name].shape[1:2] == (in_channels,)
    }
    for name, weight in stems.items():
        weights[name] = np.zeros((len(weight), RGB_CHANNELS, *weight.shape[2:]), np.float32)
    return stems


def replace_stems(graph: bytes, stems: Stems) -> bytes:
    """Return the serialized `graph` with the input channels and the weights of `stems`."""
    import onnx

    model = onnx.load_from_string(graph)
    channel_count = next(iter(stems.values())).shape[1]
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = channel_count
    for tensor in model.graph.initializer:
        if tensor.name in stems:
            tensor.CopyFrom(onnx.numpy_helper.from_array(stems[tensor.name], tensor.name))
        elif tensor.name in ("mean", "std"):  # As in `adapt_statistic`.
            average = onnx.numpy_helper.to_array(tensor).mean()
            values = np.full((channel_count, 1, 1), average, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model.SerializeToString()
