"""The pipeline as a differentiable torch module, for other pipelines, losses and the export."""

from collections.abc import Sequence
from typing import Self, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit._utils.precision import use_full_precision
from edgekit.errors import EdgekitError
from edgekit.inference.backends.torch import TorchBackend
from edgekit.inference.pipeline import Pipeline
from edgekit.inference.prediction import PreprocessedImage
from edgekit.inference.preprocessing import Detail, convert_to_uint8
from edgekit.models.model import Model


class FrozenModel(nn.Module):
    """Maps images (B, C, H, W) in [0, 1] to probabilities (B, K, H, W), with input gradients.

    It has no trainable weights, and stays in evaluation mode inside a module that trains.

    Args:
        model: The model, which is frozen in place.
        scales: The resize factors over which the detector's maps are averaged.
        detail: Gives the network's input size.
        snap_to_edges: As `ModelConfig.snaps_to_edges`.
    """

    def __init__(
        self, model: Model, scales: Sequence[float], detail: Detail, snap_to_edges: bool = False
    ) -> None:
        super().__init__()
        self.model = model.requires_grad_(False)
        self.pipeline = Pipeline(
            TorchBackend(model, use_tiles=False), scales, detail, snap_to_edges=snap_to_edges
        )
        self.eval()

    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        channel_count = self.model.detector.in_channels
        if images.ndim != 4 or images.shape[1] != channel_count:
            raise EdgekitError(
                f"Expected images of shape (B, {channel_count}, H, W), got {tuple(images.shape)}."
            )
        images = images / 255 if images.dtype == torch.uint8 else images
        size, backend = images.shape[-2:], self.pipeline.backend
        if (input_size := self.pipeline.detail.compute_input_size(size)) == tuple(size):
            return self._infer(images)
        # `Pipeline.preprocess` and `upscale_map` use Pillow. These are their differentiable forms.
        resized = F.interpolate(images.float(), input_size, mode="bicubic", antialias=True)
        resized = resized.clamp(0, 1)
        maps = self._infer(resized)
        if not backend.is_crisp:
            return F.interpolate(maps, size, mode="bilinear")
        indices = _compute_source_indices(
            images.detach(), resized.detach(), maps.detach(), self.pipeline.snap_to_edges
        )
        return F.pad(maps.flatten(2), (1, 0)).gather(2, indices).view(*maps.shape[:2], *size)

    def _infer(self, images: Tensor) -> Tensor:
        with use_full_precision(images.device):
            return self.pipeline.infer(images.to(self.model.mean.dtype))[1]


@torch.library.custom_op("edgekit::compute_source_indices", mutates_args=())
def _compute_source_indices(
    images: Tensor, resized_images: Tensor, maps: Tensor, snap_to_edges: bool
) -> Tensor:
    """Return (B, K, H * W): each full-size pixel's 1-based index into `maps`, or 0 off the lines.

    It is a custom operator so that `torch.compile` calls it without tracing it.
    """
    indices = np.zeros((*maps.shape[:2], images[0, 0].numel()), np.int64)
    for image_index, image_maps in enumerate(maps.float().cpu().numpy()):
        image, resized_image = (
            convert_to_uint8(batch[image_index].float().clamp(0, 1).permute(1, 2, 0).cpu().numpy())
            for batch in (images, resized_images)
        )
        source = PreprocessedImage(image, resized_image, snap_to_edges)
        for class_index, edges in enumerate(image_maps):
            targets, sources = source.redraw_ridges(edges)
            indices[image_index, class_index, targets] = sources + 1
    return torch.from_numpy(indices).to(images.device)


@_compute_source_indices.register_fake
def _(images: Tensor, resized_images: Tensor, maps: Tensor, snap_to_edges: bool) -> Tensor:
    return images.new_empty((*maps.shape[:2], images.shape[2] * images.shape[3]), dtype=torch.int64)
