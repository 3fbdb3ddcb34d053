"""Context managers for exact float32 convolutions on a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.backends import cudnn


def use_full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Disable TF32 on a CUDA `device`. Its 10-bit mantissa changes the gray levels of a map."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return nullcontext()
    return _disable_tf32()


@contextmanager
def use_inference_flags(device: torch.device) -> Iterator[None]:
    """Disable TF32, and cuDNN's autotuning, which would run again for each new image size."""
    with use_full_precision(device), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_override_attribute(cudnn, "benchmark", False))
        yield


@contextmanager
def _disable_tf32() -> Iterator[None]:
    # torch has two APIs. Setting `allow_tf32` overwrites `fp32_precision`, and reading it raises
    # if the two disagree, as they may in the host program.
    operators: list[Any] = [cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for operator in operators:
            stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        with suppress(RuntimeError):
            stack.enter_context(_override_attribute(cudnn, "allow_tf32", False))
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


@contextmanager
def _override_attribute(target: Any, name: str, value: Any) -> Iterator[None]:
    previous_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous_value)
