"""Writing a checkpoint as an ONNX file with metadata."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx

from edgekit.config.tasks import TASKS
from edgekit.errors import EdgekitError
from edgekit.images import MAX_PIXELS
from edgekit.inference.backends.exported import build_metadata
from edgekit.inference.backends.tiling import Tiling
from edgekit.inference.backends.torch import compute_tiling
from edgekit.inference.export.conversion import to_onnx
from edgekit.io.ownership import check_replaceable, write_owned_files
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model


def export_checkpoint(
    checkpoint: Checkpoint,
    path: Path,
    *,
    raw: bool = False,
    shape: Sequence[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write the graph of what `predict` computes at native resolution, including the scales.

    Args:
        checkpoint: The model.
        path: The file to write.
        raw: Omit the head.
        shape: A fixed input shape, (height, width) or (batch size, height, width).
        overwrite: Replace `path` even if it is not an unmodified export.

    Raises:
        EdgekitError: If the model cannot be exported, or a user's file would be replaced.
    """
    if checkpoint.config.predict.crf:
        raise EdgekitError("The CRF cannot be exported. Export with --set predict.crf=false.")
    input_shape = _expand_shape(shape, checkpoint.config.in_channels) if shape else None
    check_replaceable([path], overwrite)
    checkpoint = checkpoint.without_head() if raw else checkpoint
    model, scales = checkpoint.build_model(), checkpoint.config.predict.scales
    proto = to_onnx(model, scales, input_shape)
    metadata = build_metadata(checkpoint.config, _compute_graph_tiling(model, scales))
    onnx.helper.set_model_props(proto, metadata)
    write_owned_files({path: proto.SerializeToString()}, overwrite)


def _expand_shape(shape: Sequence[int], channel_count: int) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or min(shape) < 1 or math.prod(shape) > MAX_PIXELS:
        raise EdgekitError(
            "`shape` must be a height and a width, optionally after a batch size, with 1 to "
            f"{MAX_PIXELS:,} pixels in total, got {tuple(shape)}."
        )
    return shape[0] if len(shape) == 3 else 1, channel_count, *shape[-2:]


def _compute_graph_tiling(model: Model, scales: Sequence[float]) -> Tiling | None:
    """Return the tiling of the whole graph, or None if it resizes or uses sliding windows."""
    if tuple(scales) != (1,) or model.detector.window or TASKS[model.task].max_side_length:
        return None
    tiling = compute_tiling(model, model.detector.tile)
    return tiling._replace(context=tiling.context + (model.head.context if model.head else 0))
