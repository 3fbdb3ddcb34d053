"""Rejecting the size options that a model would ignore."""

from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError
from edgekit.inference.backends.base import Backend
from edgekit.inference.preprocessing import DetailLevel


def check_tile(backend: Backend, tile: int | None) -> None:
    """Raise an `EdgekitError` if `tile` is set, but `backend` cannot split an image."""
    if not tile or backend.supports_tiling:
        return
    if backend.task.max_side_length:
        reason = f"a {backend.task.name} model needs the whole image at once"
    elif backend.window:
        reason = f"its detector always runs on windows of {backend.window.size} pixels"
    else:
        reason = "its ONNX graph has a fixed shape, several scales or sliding windows"
    raise EdgekitError(
        f"--tile {tile} cannot apply to this model, because {reason}. Omit it. To use less "
        "memory, set --max-side."
    )


def check_detail(backend: Backend, config: ModelConfig, detail: DetailLevel | None) -> None:
    """Raise an `EdgekitError` if `detail` asks for a larger input than `backend` runs on."""
    task = backend.task
    if not (task.max_side_length and detail):
        return
    max_side = backend.window.size if backend.window else task.max_side_length
    if detail == "native" or detail * (config.working_size or max_side) > max_side:
        raise EdgekitError(
            f"--detail {detail} cannot apply to this model, because a {task.name} model runs on at "
            f"most {max_side} pixels a side. Omit it, or enlarge the input with --scales 2."
        )
