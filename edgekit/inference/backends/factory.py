"""Choosing and creating the backend for a model and a device."""

from typing import TYPE_CHECKING, Literal, get_args

from edgekit.errors import EdgekitError, explain_missing_packages, suggest_name
from edgekit.inference.backends.base import Backend
from edgekit.inference.backends.exported import ExportedBackend, ExportedModel
from edgekit.inference.backends.onnx import create_onnx_backend
from edgekit.inference.devices import choose_device
from edgekit.models.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "float32", "float16", "bfloat16"]


@explain_missing_packages()
def create_backend(
    source: Checkpoint | ExportedModel,
    device: "str | torch.device" = "auto",
    precision: Precision = "auto",
    memory_budget: float = 1,
) -> Backend:
    """Create the fastest backend: ONNX Runtime on the CPU where possible, and otherwise torch.

    Args:
        source: The model.
        device: A torch device, or "auto" for a GPU if there is one.
        precision: The detector's precision. "auto" is float32, except that ONNX Runtime uses 8-bit
            integers for the networks that have such a graph. Half precision requires a GPU.
        memory_budget: As in `Backend`.

    Raises:
        EdgekitError: If `device` is unavailable, or does not support `source` or `precision`.
    """
    if precision not in get_args(Precision):
        hint = suggest_name(str(precision), get_args(Precision))
        raise EdgekitError(f"Unknown precision {precision!r}. {hint}")
    if isinstance(source, ExportedModel) and str(device) not in ("auto", "cpu"):
        raise EdgekitError(f"An ONNX file runs on the CPU. For {device}, load its checkpoint.")
    is_canny = isinstance(source, Checkpoint) and _is_plain_canny(source)
    is_cpu_only = isinstance(source, ExportedModel) or (is_canny and str(device) == "auto")
    device = "cpu" if is_cpu_only else choose_device(device)
    if device == "cpu" and precision not in ("auto", "float32"):
        raise EdgekitError(
            f"Precision {precision} requires a GPU, but the model runs on the CPU. Use float32."
        )
    if isinstance(source, ExportedModel):
        return ExportedBackend(source)
    if device == "cpu" and is_canny:
        from edgekit.inference.backends.canny import CannyBackend

        return CannyBackend(source.config, memory_budget)
    allow_int8 = precision == "auto"
    if device == "cpu" and (backend := create_onnx_backend(source, memory_budget, allow_int8)):
        return backend
    return create_torch_backend(source, device, precision, memory_budget)


def create_torch_backend(
    checkpoint: Checkpoint, device: str, precision: Precision = "float32", memory_budget: float = 1
) -> Backend:
    """Create a torch backend with a folded copy of the model on `device`."""
    import torch

    from edgekit.inference.backends.folding import fold_model, optimize_for_device
    from edgekit.inference.backends.torch import TorchBackend

    return TorchBackend(
        optimize_for_device(fold_model(checkpoint.build_model()), device),
        memory_budget=memory_budget,
        autocast_dtype=None if precision in ("auto", "float32") else getattr(torch, precision),
    )


def _is_plain_canny(checkpoint: Checkpoint) -> bool:
    """Return whether the model is Canny's filter without a head, which has no weights."""
    return checkpoint.config.detector.name == "canny" and not checkpoint.weights
