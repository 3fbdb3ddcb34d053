"""A model's cost for one image: parameters, FLOPs, time and memory."""

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from edgekit._utils.parallel import count_compute_threads
from edgekit.detectors.hub import HubModel
from edgekit.inference.backends.base import Backend
from edgekit.inference.backends.factory import create_backend, create_torch_backend
from edgekit.inference.backends.torch import TorchBackend
from edgekit.models.checkpoint import Checkpoint

BSDS_SIZE = 321, 481
_TIMING_SECONDS, _MIN_RUNS, _MAX_RUNS = 2.0, 3, 50


@dataclass(frozen=True)
class Cost:
    """The cost of a network for one image.

    Attributes:
        parameters: The number of parameters, including those of a frozen backbone.
        flops: Those of convolutions, matrix products and attention. A multiply-add counts as two.
        seconds: The median time on the backend that `predict` uses.
        peak_bytes: The peak size of torch's live tensors, excluding the weights.
    """

    parameters: int
    flops: int
    seconds: float
    peak_bytes: int

    def format_columns(self) -> dict[str, str]:
        """Format the fields by column title. Only torch layers have counted FLOPs and memory."""
        return {
            "parameters": f"{self.parameters:,}",
            "GFLOPs": f"{self.flops / 1e9:.2f}" if self.flops else "-",
            "ms": f"{self.seconds * 1e3:.1f}",
            "peak MB": f"{self.peak_bytes / 1e6:.0f}" if self.flops else "-",
        }


def profile_checkpoint(
    checkpoint: Checkpoint, size: tuple[int, int], device: str = "auto"
) -> dict[str, Cost]:
    """Measure a model on one random image.

    Args:
        checkpoint: The model.
        size: The image's (height, width).
        device: A torch device, or "auto" for a GPU if there is one.

    Returns:
        The costs under the keys "detector", "head" (if the model has one) and "total".
    """
    config, backend = checkpoint.config, create_backend(checkpoint, device)
    device, scales = backend.device, config.predict.scales
    image = np.random.default_rng(0).integers(0, 256, (*size, config.in_channels), np.uint8)
    images = torch.from_numpy(image).permute(2, 0, 1)[None].to(device)
    total_seconds = _measure_seconds(backend, image, scales)

    headless = checkpoint.without_head()
    detector_model = headless.build_model().requires_grad_(False).to(device)
    unfolded = TorchBackend(detector_model)
    raw = unfolded.compute_maps(images, scales)[0]
    flops, peak_bytes = _count_flops_and_bytes(lambda: unfolded.compute_maps(images, scales))
    parameter_count = _count_parameters(detector_model.detector, images.device)
    if not backend.is_crisp:
        detector = Cost(parameter_count, flops, total_seconds, peak_bytes)
        return {"detector": detector, "total": detector}

    # The head's time is a difference, so both measurements must use the same runtime.
    create_same_backend = create_torch_backend if type(backend) is TorchBackend else create_backend
    detector_seconds = _measure_seconds(create_same_backend(headless, device), image, scales)
    detector = Cost(parameter_count, flops, detector_seconds, peak_bytes)
    model = checkpoint.build_model().requires_grad_(False).to(device)
    assert model.head
    flops, peak_bytes = _count_flops_and_bytes(lambda: model.apply_head(raw))
    head_seconds = max(total_seconds - detector_seconds, 0)
    head = Cost(_count_parameters(model.head, images.device), flops, head_seconds, peak_bytes)
    total = Cost(
        detector.parameters + head.parameters,
        detector.flops + head.flops,
        total_seconds,
        max(detector.peak_bytes, head.peak_bytes),
    )
    return {"detector": detector, "head": head, "total": total}


def _count_parameters(network: nn.Module, device: torch.device) -> int:
    attributes = (value for module in network.modules() for value in vars(module).values())
    count = sum(parameter.numel() for parameter in network.parameters())
    for hub_model in {value for value in attributes if isinstance(value, HubModel)}:
        with hub_model.acquire(device) as backbone:
            count += sum(parameter.numel() for parameter in backbone.parameters())
    return count


def _measure_seconds(backend: Backend, image: NDArray, scales: Sequence[float]) -> float:
    """Return the median time of a prediction, after one warm-up run."""

    def time_prediction() -> float:
        start = time.perf_counter()
        backend.submit([image], scales, None, count_compute_threads())()
        return time.perf_counter() - start

    time_prediction()
    times: list[float] = []
    while len(times) < _MIN_RUNS or (sum(times) < _TIMING_SECONDS and len(times) < _MAX_RUNS):
        times.append(time_prediction())
    return median(times)


@torch.no_grad()
def _count_flops_and_bytes(function: Callable[[], object]) -> tuple[int, int]:
    def count_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        return sdpa_flop_count(query, key, value)

    cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counter = FlopCounterMode(display=False, custom_mapping={cpu_attention: count_attention_flops})
    with counter, _MemoryTracker() as tracker:
        function()
    return counter.get_total_flops(), tracker.peak_bytes


class _MemoryTracker(TorchDispatchMode):
    """Tracks each new tensor's storage until it is freed. torch records this only on a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._bytes_by_address: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_addresses = {storage.data_ptr() for storage in _list_storages((args, kwargs))}
        for storage in _list_storages(result):
            if (address := storage.data_ptr()) not in input_addresses:
                self._bytes_by_address[address] = storage.nbytes()
                weakref.finalize(storage, self._bytes_by_address.pop, address, 0)
        self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_address.values()))
        return result


def _list_storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
