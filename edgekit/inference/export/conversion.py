"""Converting a model's pipeline to an ONNX graph, and verifying the graph against torch."""

import logging
import textwrap
from collections.abc import Sequence

import onnx
import torch

from edgekit.errors import EdgekitError
from edgekit.inference.backends.folding import fold_model
from edgekit.inference.backends.onnx import is_onnx_runtime_installed
from edgekit.inference.backends.onnx_network import OnnxNetwork
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.export.tracing import export_graph
from edgekit.inference.module import FrozenModel
from edgekit.inference.pipeline import Pipeline
from edgekit.inference.preprocessing import Detail
from edgekit.models.model import Model

log = logging.getLogger(__name__)

_MAX_ABSOLUTE_ERROR = 1e-3
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # The size limit of a protobuf message, less room for the graph.


def to_onnx(
    model: Model, scales: Sequence[float] = (1,), shape: tuple[int, ...] | None = None
) -> onnx.ModelProto:
    """Convert a model to a graph, and verify it. Without ONNX Runtime, warn that it is unverified.

    Args:
        model: The model. It is folded in place.
        scales: The resize factors over which the graph averages the detector's maps.
        shape: A fixed input shape (B, C, H, W). By default B, H and W are dynamic.

    Raises:
        EdgekitError: If the detector cannot be exported, or the graph differs from torch.
    """
    detector, name = model.detector, type(model.detector).__name__
    if not detector.exportable:
        raise EdgekitError(
            f"{name} cannot be exported: it sets `exportable = False`. Run it with "
            "`edgekit predict` or `edgekit.load`."
        )
    if sum(parameter.nbytes for parameter in model.parameters()) > _MAX_WEIGHT_BYTES:
        raise EdgekitError(f"{name} has more than the 2 GB of weights that one ONNX file holds.")
    # Above this side length, no size is a special case such as a single cell or a single window.
    window_size = detector.window.size if detector.window else 0
    side_length = max(window_size, 2 * detector.size_multiple, detector.min_size)
    channel_count = detector.in_channels
    example = torch.zeros(shape or (2, channel_count, side_length + 75, side_length + 141))
    module = FrozenModel(fold_model(model), scales, Detail(level="native"))
    try:
        proto = export_graph(module, example, is_dynamic=not shape)
    except torch.onnx.OnnxExporterError as error:
        cause = textwrap.shorten(str(error.__cause__ or error), 400)
        description = f"the shape {shape}" if shape else "a dynamic size"
        raise EdgekitError(f"{name} cannot be exported with {description}: {cause}") from error

    if not is_onnx_runtime_installed():
        log.warning(
            "The graph of %s was not verified against torch, because onnxruntime is not installed. "
            "It may be wrong if the detector branches on the image size. To verify it, export "
            "with a Python version that has onnxruntime.",
            name,
        )
        return proto
    # Tracing freezes any branch on the size, so the graph is verified at other sizes.
    other_shapes = [(3, channel_count, 21, 38), (1, channel_count, side_length + 97, 64)]
    _verify_graph(proto.SerializeToString(), model, scales, [shape] if shape else other_shapes)
    return proto


@torch.no_grad()
def _verify_graph(
    graph: bytes, model: Model, scales: Sequence[float], shapes: Sequence[tuple[int, ...]]
) -> None:
    network, pipeline = OnnxNetwork(graph), Pipeline(TorchBackend(model), scales)
    generator = torch.Generator().manual_seed(0)
    for shape in shapes:
        images = torch.rand(shape, generator=generator)
        expected = pipeline.infer(images)[1]
        try:
            actual = torch.from_numpy(network(images.numpy(), torch.get_num_threads()))
            torch.testing.assert_close(actual, expected, rtol=0, atol=_MAX_ABSOLUTE_ERROR)
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            raise EdgekitError(
                f"The graph of {type(model.detector).__name__} does not match torch on images of "
                f"shape {shape}, so it was not written: {textwrap.shorten(str(error), 400)} Check "
                "whether the detector branches or loops on a size, or uses random numbers."
            ) from error
