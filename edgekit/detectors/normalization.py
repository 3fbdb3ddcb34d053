"""Per-channel input normalization."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

type Normalization = tuple[Sequence[float], Sequence[float]]
"""The mean and the standard deviation of each channel."""

IMAGENET_MEAN = 0.485, 0.456, 0.406
IMAGENET_STD = 0.229, 0.224, 0.225


def adapt_statistic(values: Sequence[float], in_channels: int) -> tuple[float, ...]:
    """Return `values` if there is one per channel, and otherwise their average for each channel."""
    return tuple(values) if len(values) == in_channels else (fmean(values),) * in_channels


class Renormalize(nn.Module):
    """Convert images (B, C, H, W) from the `source` normalization to the `target` one."""

    gain: Tensor
    offset: Tensor

    def __init__(self, source: Normalization, target: Normalization) -> None:
        super().__init__()
        mean, std, target_mean, target_std = torch.tensor([*source, *target]).view(4, -1, 1, 1)
        self.register_buffer("gain", std / target_std)
        self.register_buffer("offset", (mean - target_mean) / target_std)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.gain + self.offset
