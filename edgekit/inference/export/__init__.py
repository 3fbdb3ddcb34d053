"""Export of a model as one ONNX graph, with dynamic batch and image sizes or one fixed shape."""

from edgekit.inference.export.conversion import to_onnx
from edgekit.inference.export.files import export_checkpoint
from edgekit.inference.export.tracing import export_graph

__all__ = ["export_checkpoint", "export_graph", "to_onnx"]
