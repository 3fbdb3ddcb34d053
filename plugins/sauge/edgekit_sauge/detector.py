"""The SAUGE detector and its recipe options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, override

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from edgekit import Batch, Detector, EdgekitError, Loss
from edgekit.config.band_values import RGB_CHANNELS
from edgekit.detectors import Step
from edgekit_sauge.features import Foundation
from edgekit_sauge.hub import TransformersModel
from edgekit_sauge.network import SideTransferNetwork
from edgekit_sauge.objective import compute_objective, compute_side_loss
from edgekit_sauge.sam import SegmentAnything
from edgekit_sauge.vit import DINOv2, RandomViT


class SAUGE(Detector):
    """A small trainable network on a frozen foundation model, with selectable edge granularity.

    Args:
        foundation: The frozen model. "random" is an untrained transformer that needs no download.
        weights: A directory with the frozen model's files, to use instead of the Hub.
        granularity: From 0 (coarse) to 1 (fine), or None for the fused map.
        prompt_grid: The number of SAM's point prompts along each axis.
        width: The number of channels of the fused features.
        side_width: The number of channels of the side features.
        detail_width: The number of channels of the image branch, which SAM does not use.
        in_channels: The number of image channels.

    Raises:
        EdgekitError: If `foundation` is pretrained and `in_channels` is not 3.
    """

    exportable = False

    def __init__(
        self,
        foundation: Literal[
            "sam-vit-base", "sam-vit-large", "dinov2-small", "dinov2-base", "random"
        ] = "sam-vit-base",
        weights: Path | None = None,
        granularity: Annotated[float, Field(ge=0, le=1)] | None = None,
        prompt_grid: Annotated[int, Field(ge=1, le=16)] = 8,
        width: Annotated[int, Field(gt=0, multiple_of=2)] = 48,
        side_width: PositiveInt = 12,
        detail_width: PositiveInt = 16,
        in_channels: PositiveInt = RGB_CHANNELS,
    ) -> None:
        super().__init__()
        self.granularity, self.in_channels = granularity, in_channels
        self.foundation = _build_foundation(foundation, weights, prompt_grid, in_channels)
        self.size_multiple = self.foundation.size_multiple
        detail_width = 0 if self.foundation.prompt_count else detail_width
        self.network = SideTransferNetwork(
            self.foundation, in_channels, width, side_width, detail_width
        )

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self._select_granularity(self.network(self.foundation(images), images))

    @override
    def default_loss(self, task: str) -> Loss:
        return compute_side_loss

    @override
    def training_step(self, batch: Batch, loss: Loss) -> Step:
        features = self.foundation(batch.images)
        outputs = self.network(features, batch.images)
        total_loss = compute_objective(outputs, batch, features.outline_counts, loss)
        return Step(total_loss, torch.sigmoid(self._select_granularity(outputs)))

    @override
    def load_pretrained(self) -> None:
        self.foundation.fetch_weights()

    def _select_granularity(self, outputs: Sequence[Tensor]) -> Tensor:
        """Return the fused logits, or the logits of the interpolation at `granularity`."""
        if self.granularity is None:
            return outputs[-1]
        coarse, medium, fine = map(torch.sigmoid, outputs[:3])
        signed_weight = 2 * self.granularity - 1
        blend = medium.lerp(fine if signed_weight > 0 else coarse, abs(signed_weight))
        return torch.logit(blend, eps=1e-6)


def _build_foundation(
    name: str, weights: Path | None, prompt_grid: int, in_channels: int
) -> Foundation:
    if name == "random":
        return RandomViT(in_channels)
    if in_channels != RGB_CHANNELS:
        raise EdgekitError(
            f"The frozen model {name} requires RGB images, but in_channels is {in_channels}. "
            "Use three channels, or choose another detector."
        )
    pretrained = TransformersModel.from_name(name, weights)
    if name.startswith("sam"):
        return SegmentAnything(pretrained, prompt_grid)
    return DINOv2(pretrained)
