"""Layers with 8-bit integer arithmetic, for a `GraphBuilder`. Feature maps are (B, H, W, C).

The range of an activation is derived from the weights, or from the one token that it belongs to. A
fine-tuned model therefore needs no calibration, and no range depends on the tile or the batch.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edgekit.inference.backends.graph_builder import Attribute, GraphBuilder

type Weights = NDArray[np.float32]

MAX_WEIGHT_LEVEL = 64
"""x86 CPUs without VNNI add two products in int16, which holds 2 * 255 * 64 but no more."""

LAYER_NORM_EPSILON = 1e-6

_GATE_RADIUS = 1.68
_MAX_HIDDEN_VALUE = 16  # On photos, the hidden values of `default` reach 10.
_MIN_SCALE = 1e-12


class Affine(NamedTuple):
    """A convolution's `weight` (O, C, h, w) or a linear layer's (O, C), and its `bias` (O,)."""

    weight: Weights
    bias: Weights

    def scale_inputs(self, scale: Weights, shift: Weights) -> "Affine":
        """Return the layer that first computes `inputs * scale + shift`, each (C,), unpadded."""
        kernels = self.weight.reshape(*self.weight.shape[:2], -1)
        weight = (kernels * scale[:, None]).reshape(self.weight.shape)
        return Affine(weight, self.bias + np.einsum("ock,c->o", kernels, shift))

    def scale_outputs(self, scale: Weights, shift: Weights | float = 0) -> "Affine":
        """Return the layer that then computes `outputs * scale + shift`, each (O,)."""
        return Affine((self.weight.T * scale).T, self.bias * scale + shift)


class Quantization(NamedTuple):
    """The uint8 level q stands for `(q - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.uint8

    @classmethod
    def from_range(cls, minimum: float, maximum: float) -> Self:
        """Cover [minimum, maximum], which contains 0. Values outside it are clipped."""
        scale = max((maximum - minimum) / 254, _MIN_SCALE)
        return cls(np.float32(scale), np.uint8(math.ceil(-minimum / scale)))


class Quantized(NamedTuple):
    """The name of a uint8 value in a graph, with its `Quantization`, in ONNX's input order."""

    name: str
    scale: np.float32
    zero_point: np.uint8


def quantize_weight(weight: Weights) -> tuple[NDArray[np.int8], Weights]:
    """Round `weight` (O, ...) to int8 levels, and return them with the scale (O,) of each row."""
    rows = weight.reshape(len(weight), -1)
    scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / MAX_WEIGHT_LEVEL, _MIN_SCALE)
    levels = rows / scales[:, None]
    return np.rint(levels, out=levels).astype(np.int8).reshape(weight.shape), scales


def add_quantization(graph: GraphBuilder, features: str, quantization: Quantization) -> Quantized:
    """Round float `features` to uint8."""
    return Quantized(graph.add_node("QuantizeLinear", features, *quantization), *quantization)


def add_normalization(graph: GraphBuilder, features: str, channel_count: int) -> Quantized:
    """Apply a layer normalization without its scale and shift, which the next layer must absorb.

    The result has the norm sqrt(channel_count), so no value is clipped.
    """
    ones = np.ones(channel_count, np.float32)
    normalized = graph.add_node("LayerNormalization", features, ones, epsilon=LAYER_NORM_EPSILON)
    norm = math.sqrt(channel_count)
    return add_quantization(graph, normalized, Quantization.from_range(-norm, norm))


def add_convolution(
    graph: GraphBuilder,
    features: Quantized,
    layer: Affine,
    output: Quantization,
    **attributes: Attribute,
) -> Quantized:
    """Convolve `features` with `layer`, and round the result to `output`."""
    levels, scales = quantize_weight(layer.weight)
    # A filter that is zero or negligible needs a larger scale, or its bias would overflow int32.
    scales = np.maximum(scales, abs(layer.bias) / features.scale / 2**30)
    bias = np.rint(layer.bias / scales / features.scale).astype(np.int32)
    inputs = *features, levels, scales, np.int8(0), *output, bias
    name = graph.add_node("com.microsoft.QLinearConv", *inputs, channels_last=1, **attributes)
    return Quantized(name, *output)


def add_linear(graph: GraphBuilder, features: Quantized, layer: Affine) -> str:
    """Apply `layer`, whose weight is flattened to (O, C), and return float features."""
    return _add_product(graph, features, layer.weight.reshape(len(layer.weight), -1), layer.bias)


def add_linear_per_token(graph: GraphBuilder, tokens: str, layer: Affine, zero_point: int) -> str:
    """Apply `layer` to float `tokens` (B, N, C), each of which is rounded with its own scale.

    Args:
        graph: The graph to extend.
        tokens: The layer's input.
        layer: A linear layer.
        zero_point: The number of levels for negative values, from 1 to 254.
    """
    minima, maxima = (
        graph.add_node(name, tokens, np.array([-1])) for name in ("ReduceMin", "ReduceMax")
    )
    scales = graph.add_node(
        "Max",
        graph.add_node("Div", minima, np.float32(-zero_point)),
        graph.add_node("Div", maxima, np.float32(255 - zero_point)),
        np.float32(_MIN_SCALE),
    )
    scaled = graph.add_node("Mul", tokens, graph.add_node("Reciprocal", scales))
    levels = add_quantization(graph, scaled, Quantization(np.float32(1), np.uint8(zero_point)))
    products = graph.add_node("Mul", _add_product(graph, levels, layer.weight), scales)
    return graph.add_node("Add", products, layer.bias)


def add_mlp(graph: GraphBuilder, normalized: Quantized, first: Affine, second: Affine) -> str:
    """Apply two 1 x 1 convolutions with a GELU between them, and return float features.

    ONNX Runtime has no integer GELU. It is approximated as x * gate(x), where the gate rises
    linearly from 0 at -`_GATE_RADIUS` to 1 at `_GATE_RADIUS`.

    Args:
        graph: The graph to extend.
        normalized: The result of `add_normalization`.
        first: The expanding layer, which has absorbed the normalization's scale and shift.
        second: The contracting layer.
    """
    rows = first.weight.reshape(len(first.weight), -1)
    # By the Cauchy-Schwarz inequality, no normalized input gives a larger value.
    max_values = first.bias + np.sqrt(np.einsum("oc,oc->o", rows, rows) * rows.shape[1])
    max_value = float(max_values.max().clip(_GATE_RADIUS, _MAX_HIDDEN_VALUE))
    # The gate starts at level 0, where rounding clips it, and ends at twice the zero point.
    zero_point = math.floor(255 * _GATE_RADIUS / (_GATE_RADIUS + max_value))
    hidden_range = Quantization(np.float32(_GATE_RADIUS / zero_point), np.uint8(zero_point))
    hidden = add_convolution(graph, normalized, first, hidden_range)
    gate_levels = graph.add_node("Clip", hidden.name, "", np.uint8(2 * zero_point))
    gate = Quantized(gate_levels, np.float32(0.5 / zero_point), np.uint8(0))
    output_range = Quantization.from_range(-_GATE_RADIUS / 8, max_value)
    activated = graph.add_node("com.microsoft.QLinearMul", *hidden, *gate, *output_range)
    return add_linear(graph, Quantized(activated, *output_range), second)


def _add_product(graph: GraphBuilder, features: Quantized, weight: Weights, *bias: Weights) -> str:
    levels, scales = quantize_weight(weight)
    inputs = features.name, levels.T, features.scale, scales, features.zero_point, ""
    return graph.add_node("com.microsoft.MatMulIntegerToFloat", *inputs, *bias)
