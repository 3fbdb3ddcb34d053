"""The inference pipeline: preprocess, backend, postprocess.

`edgekit.load`, `predict_step`, validation, `Predictor.module` and the export all run it.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from operator import call
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit._utils.parallel import count_compute_threads, map_in_threads, map_with_thread_budget
from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError
from edgekit.images import MAX_PIXELS
from edgekit.inference.backends.base import TRAINING_MEMORY_BUDGET, Backend, Probabilities
from edgekit.inference.batching import group_into_batches, restore_order
from edgekit.inference.crf import refine_saliency, require_crf
from edgekit.inference.prediction import Prediction, PreprocessedImage, apply_per_class
from edgekit.inference.preprocessing import Detail, DetailLevel, convert_to_uint8, resize_image

if TYPE_CHECKING:
    from torch import Tensor

    from edgekit.models.model import Model

type _ImageBatch = dict[int, PreprocessedImage]
type _PredictionBatch = dict[int, Prediction]

_CPU_BATCH_PIXELS = 2**17  # The feature maps of a larger batch do not fit in the cache.
_GPU_BATCH_PIXELS = 2**21
# Larger batches run one at a time, because each uses all the cores and much of the memory.
_MAX_CONCURRENT_CPU_PIXELS = 2**18
_MAX_CONCURRENT_CPU_BATCHES = 8
_GPU_DOWNLOAD_THREADS = 3
_IMAGE_PIXELS_PER_INPUT_PIXEL = 16  # This many buffered image pixels cost as much as one input.
_MIN_COST_SIDE = 64


@dataclass(frozen=True)
class Pipeline:
    """A backend with the settings that define a model's prediction.

    Attributes:
        backend: Runs the detector and the head.
        scales: The resize factors over which the detector's maps are averaged.
        detail: Gives the network's input size for each image.
        tile: The side length of a tile, or None to choose it from the memory budget.
        use_crf: Whether the dense CRF refines the maps.
        snap_to_edges: As `ModelConfig.snaps_to_edges`.
        keeps_bit_depth: Whether float images are resized as floats instead of as uint8.
    """

    backend: Backend
    scales: Sequence[float] = (1,)
    detail: Detail = field(default_factory=Detail)
    tile: int | None = None
    use_crf: bool = False
    snap_to_edges: bool = False
    keeps_bit_depth: bool = False

    @classmethod
    def from_config(
        cls,
        backend: Backend,
        config: ModelConfig,
        detail: DetailLevel | None = None,
        tile: int | None = None,
    ) -> Self:
        """Create the pipeline with the scales, working size and CRF of `config`.

        Raises:
            EdgekitError: If `detail` is invalid, or the CRF does not apply to the task.
        """
        settings = config.predict
        if settings.crf:
            require_crf(config.task)
        return cls(
            backend,
            settings.scales,
            Detail(config.working_size, detail),
            tile,
            settings.crf,
            config.snaps_to_edges,
            keeps_bit_depth=bool((bands := config.resolve_bands()) and not bands.is_8_bit),
        )

    def preprocess(
        self, pixels: NDArray, valid: NDArray[np.bool_] | None = None
    ) -> PreprocessedImage:
        """Resize an image to the network's input size.

        Args:
            pixels: (H, W, C), uint8 or float32 in [0, 1].
            valid: bool (H, W), False where the image has no data.
        """
        image = convert_to_uint8(pixels)
        input_size = self.detail.compute_input_size(image.shape[:2])
        float_image = None
        if image is not pixels and (self.keeps_bit_depth or input_size == image.shape[:2]):
            float_image = resize_image(pixels, input_size, Image.Resampling.BICUBIC)
            resized = image if float_image is pixels else convert_to_uint8(float_image)
        else:
            resized = resize_image(image, input_size, Image.Resampling.BICUBIC)
        return PreprocessedImage(image, resized, self.snap_to_edges, valid, float_image)

    def infer(self, images: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Run a torch backend on (B, C, h, w) at the input size. Return the raw and crisp maps."""
        return self.backend.compute_maps(images, self.scales, self.tile)

    def postprocess(
        self, source: PreprocessedImage, raw: Probabilities, crisp: Probabilities
    ) -> Prediction:
        """Build the prediction from the backend's maps (K, h, w), and apply the CRF if enabled.

        Raises:
            EdgekitError: If the maps are not finite.
        """
        if not np.isfinite(crisp.sum()):
            raise EdgekitError(
                "The model's output contains NaN. Its weights are damaged, its training diverged, "
                "or it overflows at --precision float16."
            )
        if len(raw) == 1:
            raw, crisp = raw[0], crisp[0]
        if self.use_crf:  # The CRF uses the colors of the full-size image.
            colors = source.image[..., :3]
            refined = apply_per_class(
                lambda plane: refine_saliency(colors, source.upscale_map(plane, False)), raw
            )
            return Prediction(replace(source, resized_image=source.image), refined, refined)
        return Prediction(source, raw, crisp if self.backend.is_crisp else raw)

    def predict(self, sources: Iterable[PreprocessedImage]) -> Iterator[Prediction]:
        """Predict a stream of preprocessed images in batches, and yield the results in order."""
        return restore_order(self._run_batches(sources))

    def _run_batches(self, sources: Iterable[PreprocessedImage]) -> Iterator[_PredictionBatch]:
        is_cpu = self.backend.device == "cpu"
        budget = _CPU_BATCH_PIXELS if is_cpu else _GPU_BATCH_PIXELS
        budget = min(budget, self.tile**2) if self.tile else budget
        max_concurrent_cost = _MAX_CONCURRENT_CPU_PIXELS if is_cpu else 2 * _GPU_BATCH_PIXELS

        def is_small(batch: _ImageBatch) -> bool:
            return sum(map(self._compute_cost, batch.values())) <= max_concurrent_cost

        all_batches = group_into_batches(sources, _get_batch_key, self._compute_cost, budget)
        with _restore_torch_threads():
            for are_small, batches in groupby(all_batches, is_small):
                if are_small and not is_cpu:
                    yield from self._run_asynchronously(batches)
                    continue
                is_concurrent = are_small and self.backend.is_thread_safe
                yield from map_with_thread_budget(
                    lambda batch, thread_count: self._submit(batch, thread_count)(),
                    batches,
                    _MAX_CONCURRENT_CPU_BATCHES if is_concurrent else 1,
                )

    def _run_asynchronously(self, batches: Iterator[_ImageBatch]) -> Iterator[_PredictionBatch]:
        """Queue batches on the GPU from this thread, while other threads wait for earlier ones."""
        pending = map(partial(self._submit, thread_count=count_compute_threads()), batches)
        first_two = list(islice(pending, 2))
        if len(first_two) == 1:  # A single call should not pay for a thread pool.
            yield first_two.pop()()
        else:
            yield from map_in_threads(call, chain(first_two, pending), _GPU_DOWNLOAD_THREADS)

    def _submit(self, batch: _ImageBatch, thread_count: int) -> Callable[[], _PredictionBatch]:
        inputs = [source.network_input for source in batch.values()]
        height, width = inputs[0].shape[:2]
        if height * width * max(self.scales) ** 2 > MAX_PIXELS:
            raise EdgekitError(
                f"At scale {max(self.scales):g}, an image of {height} x {width} is over the limit "
                f"of {MAX_PIXELS:,} pixels. A scale is a factor, such as 0.5 or 2."
            )
        wait_for_maps = self.backend.submit(inputs, self.scales, self.tile, thread_count)

        def wait_for_predictions() -> _PredictionBatch:
            predictions = map(self.postprocess, batch.values(), *wait_for_maps())
            return dict(zip(batch, predictions, strict=True))

        return wait_for_predictions

    def _compute_cost(self, source: PreprocessedImage) -> float:
        """Estimate an image's memory use, in input pixels of the network."""
        return max(
            math.prod(source.resized_image.shape[:2]) * max(*self.scales, 1) ** 2,
            max(self.backend.min_side, _MIN_COST_SIDE) ** 2,
            math.prod(source.size) / _IMAGE_PIXELS_PER_INPUT_PIXEL,
        )


def predict_batch(
    model: "Model", config: ModelConfig, images: "Tensor"
) -> tuple["Tensor", "Tensor"]:
    """Predict with a live model what `edgekit.load` predicts with its checkpoint.

    It uses the memory budget of a training process. It does not synchronize with the host, unless
    the images must be downscaled to the working size or `config` enables the CRF.

    Args:
        model: A model in evaluation mode. It is not modified.
        config: Provides the scales, the working size and the CRF setting.
        images: (B, C, H, W), uint8 or floats in [0, 1], on the model's device.

    Returns:
        The raw and the crisp probabilities, each float32 (B, K, H, W) on the images' device.
        Without an attached head they are equal.
    """
    import torch

    from edgekit.inference.backends.torch import TorchBackend, use_float32

    backend = TorchBackend(model, memory_budget=TRAINING_MEMORY_BUDGET)
    pipeline, size = Pipeline.from_config(backend, config), tuple(images.shape[-2:])
    images = images.float() if images.is_floating_point() else images
    if not pipeline.use_crf and pipeline.detail.compute_input_size(size) == size:
        with torch.no_grad(), use_float32(images.device):
            raw, crisp = pipeline.infer(images)
        return raw.float(), crisp.float()

    arrays = map(np.ascontiguousarray, images.permute(0, 2, 3, 1).numpy(force=True))
    maps = [result.upscale_maps() for result in pipeline.predict(map(pipeline.preprocess, arrays))]
    stacked = torch.from_numpy(np.stack(maps, axis=1)).to(images.device)
    raw, crisp = stacked.reshape(2, len(images), -1, *size)
    return raw, crisp


def _get_batch_key(source: PreprocessedImage) -> tuple:
    return source.network_input.shape, source.network_input.dtype


@contextmanager
def _restore_torch_threads() -> Iterator[None]:
    """Undo the torch backend's changes to the thread count, which is process-wide."""
    torch = sys.modules.get("torch")
    thread_count = torch.get_num_threads() if torch else None
    try:
        yield
    finally:
        if torch and torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
