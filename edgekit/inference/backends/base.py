"""The runtime-independent part of inference: scales, then windows or tiles, then the head.

It is written once for tensors and arrays. A subclass only runs the networks on one batch.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.allocator import limit_retained_memory
from edgekit.config.tasks import Task
from edgekit.inference.backends.tiling import MIN_AUTO_TILE_SIDE, Tiling, fits_in_tile, run_tiled

if TYPE_CHECKING:
    from torch import Tensor

    from edgekit.detectors import Window

type Probabilities = NDArray[np.float32]
type PendingMaps = Callable[[], tuple[Probabilities, Probabilities]]
"""Waits for a submitted batch, and returns its raw and crisp maps (B, K, H, W)."""

TRAINING_MEMORY_BUDGET = 0.36
"""The `memory_budget` of a training process, which also holds an optimizer and its data."""


class Backend[Array: (Tensor, NDArray)](ABC):
    """A model on one runtime.

    Images are (B, C, H, W): floats in [0, 1], or uint8, which is converted one tile at a time.

    Args:
        task: The model's task.
        is_crisp: Whether a head follows the detector.
        num_classes: K, the number of output channels.
        memory_budget: The area of automatically sized tiles, as a fraction of the default.

    Attributes:
        is_thread_safe: Whether several threads may call `submit` at once.
        window: The detector's sliding window, if it has one.
        min_side: The side length to which a smaller image is padded.
    """

    is_thread_safe = True
    window: "Window | None" = None
    min_side = 1

    def __init__(
        self, task: Task, is_crisp: bool, num_classes: int = 1, memory_budget: float = 1
    ) -> None:
        self.task, self.is_crisp = task, is_crisp
        self.num_classes, self.memory_budget = num_classes, memory_budget

    @property
    def device(self) -> str:
        """The torch name of the device that runs the networks."""
        return "cpu"

    @property
    def supports_tiling(self) -> bool:
        """Whether the `tile` argument has an effect."""
        return not (self.task.max_side_length or self.window)

    @abstractmethod
    def detect(self, images: Array) -> Array:
        """Run the detector, and return probabilities (B, K, H, W)."""

    def apply_head(self, raw: Array) -> Array:
        """Run the head on the detector's probabilities (B, K, H, W)."""
        return raw

    @abstractmethod
    def get_detector_tiling(self, images: Array, tile: int | None) -> Tiling | None:
        """Return the tiling for `images`, of side `tile` if given, or None to run them whole."""

    def get_head_tiling(self, raw: Array) -> Tiling | None:
        """Return the head's tiling for `raw`, or None to run it whole."""
        return None

    @abstractmethod
    def resize(self, images: Array, size: Sequence[int], antialias: bool = False) -> Array:
        """Resize `images` to `size` (height, width) by bilinear interpolation, as floats."""

    @abstractmethod
    def allocate_maps(self, images: Array) -> Array:
        """Allocate uninitialized float32 maps (B, K, H, W) for `images`."""

    @abstractmethod
    def submit(
        self,
        images: Sequence[NDArray],
        scales: Sequence[float],
        tile: int | None,
        thread_count: int,
    ) -> PendingMaps:
        """Start `compute_maps` on host arrays. On a GPU, return before the result is ready.

        Args:
            images: Arrays (H, W, C) of one shape and dtype.
            scales: As in `compute_maps`.
            tile: As in `compute_maps`.
            thread_count: The number of CPU threads to use.

        Returns:
            A function that waits for the maps. Any thread may call it.
        """

    def compute_maps(
        self, images: Array, scales: Sequence[float] = (1,), tile: int | None = None
    ) -> tuple[Array, Array]:
        """Predict a batch of any size.

        Args:
            images: (B, C, H, W), uint8 or floats in [0, 1].
            scales: Resize factors. The detector's maps are averaged over them before the head.
            tile: The side length of a tile. None chooses one from the memory budget.

        Returns:
            The raw and the crisp probabilities (B, K, H, W). Without a head they are one object.
        """
        size = input_size = tuple(images.shape[-2:])
        if max_side := self.task.max_side_length:
            max_side = self.window.size if self.window else max_side
            max_side_length = self._compute_max(self._compute_max(*size), max_side)
            input_size = self._scale_size(size, max_side, max_side_length)
            images = self.resize(images, input_size, antialias=True)

        def detect_at_scale(scale: float) -> Array:
            if scale == 1 and not max_side:
                return self._detect_tiled(images, tile)
            scaled = self.resize(images, self._scale_size(input_size, round(1000 * scale), 1000))
            return self.resize(self._detect_tiled(scaled, tile), size)

        maps = map(detect_at_scale, scales)
        raw = next(maps) if len(scales) == 1 else sum(maps, start=next(maps)) / len(scales)
        return raw, self.apply_head_tiled(raw)

    def apply_head_tiled(self, raw: Array) -> Array:
        """Run the head on `raw` (B, K, H, W) of any size. Without a head, return `raw`."""
        if not self.is_crisp:
            return raw
        if not (tiling := self.get_head_tiling(raw)):
            return self.apply_head(raw)
        crisp = self.allocate_maps(raw)
        for index in range(raw.shape[1]):  # A tile of all classes would multiply the memory.
            run_tiled(
                self.apply_head, raw[:, index : index + 1], crisp[:, index : index + 1], tiling
            )
        return crisp

    def _detect_tiled(self, images: Array, tile: int | None) -> Array:
        if self.window:
            # Imported here because it needs torch. Only torch detectors have a window.
            from edgekit.inference.backends.windows import run_sliding_windows

            return run_sliding_windows(self.detect, images, self.window, self.num_classes)  # type: ignore[arg-type,return-value]
        tiling = self.get_detector_tiling(images, tile) if self.supports_tiling else None
        if tiling and not tile:
            budgeted_side = int(math.sqrt(self.memory_budget) * tiling.side)
            tiling = tiling._replace(side=max(budgeted_side, min(tiling.side, MIN_AUTO_TILE_SIDE)))
        if tiling is None or fits_in_tile(images, tiling.side):
            return self.detect(images)
        with limit_retained_memory():
            return run_tiled(self.detect, images, self.allocate_maps(images), tiling)

    def _compute_max(self, first: int, second: int) -> int:
        """Return the larger size. The torch backend keeps this symbolic during an export."""
        return max(first, second)

    def _scale_size(self, size: Sequence[int], numerator: int, denominator: int) -> tuple[int, ...]:
        """Multiply `size` by a fraction, in integer arithmetic so that it can be exported."""
        return tuple(
            self._compute_max((side * numerator + denominator // 2) // denominator, 1)
            for side in size
        )


def stack_images(images: Sequence[NDArray]) -> NDArray:
    """Stack arrays (H, W, C) to (B, H, W, C). A single image, which may be huge, is not copied."""
    if len(images) == 1:
        return np.require(images[0], requirements=["C", "W"])[None]
    return np.stack(images)
