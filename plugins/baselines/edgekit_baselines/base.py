"""The input convention and the side outputs that DexiNed, LDC and TEED share."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn

from edgekit import Batch, Detector, Loss
from edgekit.detectors import Step

_UNLIMITED_TILE_SIDE = 2**16


class FusedSidesDetector(Detector):
    """A network that takes BGR images in [0, 255] minus a mean, and fuses its side outputs.

    Args:
        stretch: Rescale each map to the range [0, 1], as the authors' code does when it saves one.
            This amplifies the noise of an image without edges, and disables automatic tiling.

    Attributes:
        mean: The authors' mean, in edgekit's RGB order.
        min_probability: The lower bound of the sigmoid of the output, which is rescaled to 0.
    """

    mean = 123.68 / 255, 116.779 / 255, 103.939 / 255
    std = (1 / 255,) * 3
    min_probability = 0.0

    def __init__(self, stretch: bool = False) -> None:
        super().__init__()
        self.stretch, self.tile = stretch, _UNLIMITED_TILE_SIDE if stretch else None

    def compute_sides(self, bgr_images: Tensor) -> list[Tensor]:
        """Map images (B, 3, H, W) to one logit map (B, 1, H, W) for each stage."""
        raise NotImplementedError

    def get_fusion(self) -> nn.Module:
        """Return the module that maps the S stacked sides (B, S, H, W) to logits (B, 1, H, W)."""
        raise NotImplementedError

    @override
    def side_outputs(self, images: Tensor) -> Sequence[Tensor]:
        sides = self.compute_sides(images.flip(1))
        return [*sides, self.get_fusion()(torch.cat(sides, 1))]

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.side_outputs(images)[-1]

    @override
    def predict(self, images: Tensor) -> Tensor:
        return self._rescale_probabilities(super().predict(images))

    @override
    def training_step(self, batch: Batch, loss: Loss) -> Step:
        step = super().training_step(batch, loss)
        assert step.probabilities is not None
        return Step(step.loss, self._rescale_probabilities(step.probabilities))

    def _rescale_probabilities(self, maps: Tensor) -> Tensor:
        if not self.stretch:
            return (maps - self.min_probability) / (1 - self.min_probability)
        maps = maps - maps.amin((-2, -1), keepdim=True)
        return maps / maps.amax((-2, -1), keepdim=True).clamp(min=1e-12)
