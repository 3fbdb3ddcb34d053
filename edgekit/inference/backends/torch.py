"""The torch backend, which runs any model on any device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit._utils.precision import use_inference_flags
from edgekit.config.tasks import TASKS
from edgekit.errors import EdgekitError
from edgekit.inference.backends.base import Backend, PendingMaps, Probabilities, stack_images
from edgekit.inference.backends.tiling import (
    CPU_HEAD_TILE_SIDE,
    DEFAULT_STRIDE,
    MIN_AUTO_TILE_SIDE,
    Tiling,
    fits_in_tile,
)
from edgekit.models.model import Model, symbolic_max

_TILE_BYTES = 1100 * 2**20
_LIVE_FEATURE_MAPS = 4  # A network's peak memory is about this many times its largest feature map.
_MAX_PINNED_PIXELS = 2**22  # torch never frees pinned memory, so larger batches do not use it.


class TorchBackend(Backend[Tensor]):
    """A torch model in evaluation mode.

    Args:
        model: The model, on the device that is to run it.
        use_tiles: Whether to tile large images to save memory. Tiling cannot be traced.
        memory_budget: As in `Backend`.
        autocast_dtype: The detector's reduced precision, or None. The head always uses float32.
    """

    def __init__(
        self,
        model: Model,
        use_tiles: bool = True,
        *,
        memory_budget: float = 1,
        autocast_dtype: torch.dtype | None = None,
    ) -> None:
        detector = model.detector
        super().__init__(TASKS[model.task], model.is_crisp, detector.num_classes, memory_budget)
        self.model, self._use_tiles, self._autocast_dtype = model, use_tiles, autocast_dtype
        self.window = detector.window
        self.min_side = max(self.window.size if self.window else 1, detector.min_size)
        # A plugin may keep state between layers, and hooks that collect features always do.
        is_built_in = type(detector).__module__.startswith("edgekit.")
        has_hooks = any(module._forward_hooks for module in model.modules())
        self.is_thread_safe = is_built_in and not has_hooks

    @property
    @override
    def device(self) -> str:
        return str(self.model.mean.device)

    @override
    def detect(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self._use_tiles else torch.contiguous_format
        images = _convert_to_float(images).contiguous(memory_format=layout)
        if self._autocast_dtype is None:
            return self.model.predict_raw(images)
        with torch.autocast(images.device.type, self._autocast_dtype):
            return self.model.predict_raw(images).float()

    @override
    def apply_head(self, raw: Tensor) -> Tensor:
        return self.model.apply_head(raw)

    @override
    def get_detector_tiling(self, images: Tensor, tile: int | None) -> Tiling | None:
        tile = tile or self.model.detector.tile
        if not self._use_tiles or fits_in_tile(images, tile or MIN_AUTO_TILE_SIDE):
            return None
        return compute_tiling(self.model, tile)

    @override
    def get_head_tiling(self, raw: Tensor) -> Tiling | None:
        if not (self._use_tiles and self.model.head):
            return None
        return Tiling(
            CPU_HEAD_TILE_SIDE if raw.is_cpu else MIN_AUTO_TILE_SIDE, self.model.head.context
        )

    @override
    def resize(self, images: Tensor, size: Sequence[int], antialias: bool = False) -> Tensor:
        if antialias and torch.compiler.is_exporting():  # OpenCV ignores the antialias attribute.
            row_weights, column_weights = map(_build_downscaling_matrix, images.shape[-2:], size)
            return row_weights @ images @ column_weights.T
        images = _convert_to_float(images)
        return F.interpolate(images, tuple(size), mode="bilinear", antialias=antialias)

    @override
    def allocate_maps(self, images: Tensor) -> Tensor:
        shape = len(images), self.num_classes, *images.shape[-2:]
        return images.new_empty(shape, dtype=torch.float32)

    @override
    def submit(
        self,
        images: Sequence[NDArray],
        scales: Sequence[float],
        tile: int | None,
        thread_count: int,
    ) -> PendingMaps:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        device = self.model.mean.device
        pixel_count = len(images) * math.prod(images[0].shape[:2])
        is_async = device.type == "cuda" and pixel_count <= _MAX_PINNED_PIXELS
        try:
            with torch.inference_mode(), use_float32(device):
                batch = _pin_images(images) if is_async else torch.from_numpy(stack_images(images))
                batch = batch.to(device, non_blocking=is_async).permute(0, 3, 1, 2)
                raw, crisp = self.compute_maps(batch, scales, tile)
                # A non-blocking copy to the host writes into pinned memory.
                host_maps = [
                    maps.contiguous().to("cpu", non_blocking=is_async)
                    for maps in ([raw] if crisp is raw else [raw, crisp])
                ]
        except torch.OutOfMemoryError:
            raise EdgekitError(
                f"{device} ran out of memory. Use smaller tiles (--tile 512), a lower --detail, "
                "smaller images (--max-side 1024), or --device cpu."
            ) from None
        copy_event = torch.cuda.current_stream(device).record_event() if is_async else None

        def wait_for_maps() -> tuple[Probabilities, Probabilities]:
            arrays = [maps.numpy() for maps in host_maps]
            if copy_event is not None:
                copy_event.synchronize()
                # The caller may keep the maps, and later batches must reuse the pinned buffers.
                arrays = [array.copy() for array in arrays]
            return arrays[0], arrays[-1]

        return wait_for_maps

    @override
    def _compute_max(self, first: int, second: int) -> int:
        return symbolic_max(first, second)


@contextmanager
def use_float32(device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast, TF32 and cuDNN benchmarking on `device`."""
    with torch.autocast(device.type, enabled=False), use_inference_flags(device):
        yield


def compute_tiling(model: Model, tile: int | None = None) -> Tiling:
    """Return a tiling that is aligned to the detector's stride, so that tiles leave no seams.

    Args:
        model: The model to tile for.
        tile: The side length of a tile. None chooses the largest that fits the memory limit.
    """
    alignment = math.lcm(model.detector.size_multiple, DEFAULT_STRIDE)
    return Tiling(tile or _estimate_max_tile_side(model), model.detector.context, alignment)


@torch.no_grad()
def _estimate_max_tile_side(model: Model) -> int:
    """Measure the feature maps on a small input, and extrapolate to `_TILE_BYTES`."""
    example = model.mean.new_zeros(1, model.detector.in_channels, 128, 128)
    max_bytes = 3 * example.nbytes  # The input is converted, normalized and padded.

    def record_size(module: nn.Module, inputs: object, output: object) -> None:
        nonlocal max_bytes
        if isinstance(output, Tensor):
            max_bytes = max(max_bytes, 4 * output.numel())

    hooks = [module.register_forward_hook(record_size) for module in model.detector.modules()]
    try:
        model.predict_raw(example)
    finally:
        for hook in hooks:
            hook.remove()
    example_pixels = model.preprocess(example)[0, 0].numel()
    pixel_count = _TILE_BYTES / (_LIVE_FEATURE_MAPS * max_bytes) * example_pixels
    return max(int(math.sqrt(pixel_count)), MIN_AUTO_TILE_SIDE)


def _pin_images(images: Sequence[NDArray]) -> Tensor:
    """Stack uint8 or float32 arrays (H, W, C) directly into pinned memory."""
    dtype = torch.uint8 if images[0].dtype == np.uint8 else torch.float32
    batch = torch.empty((len(images), *images[0].shape), dtype=dtype, pin_memory=True)
    np.stack(images, out=batch.numpy())
    return batch


def _build_downscaling_matrix(old_length: int, new_length: int) -> Tensor:
    """Return the (new_length, old_length) weights of an antialiased bilinear resize."""
    old_centers = (torch.arange(old_length) + 0.5) * new_length / old_length
    distances = old_centers - (torch.arange(new_length)[:, None] + 0.5)
    weights = (1 - distances.abs()).clamp(min=0)
    return weights / weights.sum(dim=1, keepdim=True)


def _convert_to_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images.float().div_(255)
