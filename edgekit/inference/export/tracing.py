"""Tracing a torch module to an ONNX graph that both ONNX Runtime and OpenCV can run."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import opset18 as op
from torch import Tensor, nn

_OPSET_VERSION = 18


def export_graph(
    network: nn.Module,
    example: Tensor,
    optimize: bool = True,
    is_dynamic: bool = True,
    other_inputs: Mapping[str, Tensor] | None = None,
) -> onnx.ModelProto:
    """Trace `network` to a graph with the input `images` and the output `probabilities`.

    Args:
        network: A module whose inputs and one output are each (B, channels, H, W).
        example: The input to trace with.
        optimize: Whether to fold constants and remove redundant nodes.
        is_dynamic: Whether B, H and W are dynamic. Otherwise they are those of `example`.
        other_inputs: Examples of further inputs by name. Each has its own H and W.
    """
    inputs = {"images": example, **(other_inputs or {})}
    prefixes = ["", *(f"{name}_" for name in other_inputs or ())]
    axes = [{0: "batch", 2: f"{prefix}height", 3: f"{prefix}width"} for prefix in prefixes]
    with _suppress_exporter_messages(), torch.no_grad():
        program = torch.onnx.export(
            network.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["probabilities"],
            dynamic_shapes=axes if is_dynamic else None,
            dynamo=True,
            opset_version=_OPSET_VERSION,
            custom_translation_table={torch.ops.aten.gelu.default: _translate_gelu},
            optimize=optimize,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    _remove_debug_metadata(proto)
    _add_kernel_shapes(proto.graph)
    return proto


def _remove_debug_metadata(message: Any) -> None:
    """Remove stack traces, which contain local paths, from a message and all nested ones."""
    for descriptor, value in message.ListFields():
        if descriptor.name in ("metadata_props", "doc_string"):
            message.ClearField(descriptor.name)
        elif descriptor.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _remove_debug_metadata(child)


def _add_kernel_shapes(graph: onnx.GraphProto) -> None:
    """Set each convolution's optional `kernel_shape` attribute, which OpenCV 4.9 requires."""
    kernel_shapes = {weight.name: weight.dims[2:] for weight in graph.initializer}
    for node in graph.node:
        has_shape = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type == "Conv" and not has_shape and node.input[1] in kernel_shapes:
            shape = kernel_shapes[node.input[1]]
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", shape))


def _translate_gelu(self: Any, approximate: str = "none") -> Any:
    """Order GELU's factors as OpenCV expects. It crashes on the exporter's default order.

    The parameters have the names of those of `aten.gelu`.
    """

    def make_constant(value: Any) -> Any:
        return op.CastLike(value, self)

    if approximate == "tanh":
        cube = op.Mul(self, op.Mul(self, self))
        polynomial = op.Add(self, op.Mul(make_constant(0.044715), cube))
        gate = op.Tanh(op.Mul(polynomial, make_constant(math.sqrt(2 / math.pi))))
    else:
        gate = op.Erf(op.Div(self, make_constant(math.sqrt(2))))
    return op.Mul(op.Mul(self, op.Add(gate, make_constant(1.0))), make_constant(0.5))


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """The exporter warns about its own internals, and about packages that edgekit does not use."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
