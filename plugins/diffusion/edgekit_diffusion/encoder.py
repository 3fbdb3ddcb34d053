"""Image encoders that return one feature map for each level of the denoiser."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from edgekit import EdgekitError
from edgekit.detectors.backbone import Backbone
from edgekit_diffusion.layers import make_downsample, make_norm


class BackboneEncoder(nn.Module):
    """A timm model's feature maps at `stride`, 2 * `stride` and so on, projected to `widths`.

    Raises:
        EdgekitError: If the model `name` has no feature map at one of those strides.
    """

    def __init__(self, name: str, in_channels: int, stride: int, widths: Sequence[int]) -> None:
        super().__init__()
        with torch.device("meta"):
            available_strides = Backbone(name).strides
        required_strides = [stride * 2**depth for depth in range(len(widths))]
        if not set(required_strides) <= set(available_strides):
            raise EdgekitError(
                f"The denoiser requires feature maps at strides {required_strides}, but {name} has "
                f"{available_strides}. Change `detector.stride`, `widths` or `backbone`."
            )
        self.level_indices = list(map(available_strides.index, required_strides))
        self.backbone = Backbone(name, in_channels=in_channels, levels=self.level_indices[-1] + 1)
        self.projections = nn.ModuleList(
            nn.Conv2d(self.backbone.channels[index], width, 1)
            for index, width in zip(self.level_indices, widths, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = self.backbone(images)
        return [
            projection(levels[index])
            for index, projection in zip(self.level_indices, self.projections, strict=True)
        ]


class ConvEncoder(nn.Module):
    """A small encoder with two convolutions per level, for training from scratch."""

    def __init__(self, in_channels: int, stride: int, widths: Sequence[int]) -> None:
        super().__init__()
        stem = nn.Conv2d(in_channels, widths[0], 2 * stride, stride, padding=stride // 2)
        strided_layers = [stem, *(make_downsample(*pair) for pair in pairwise(widths))]
        self.levels = nn.ModuleList(
            nn.Sequential(layer, make_norm(width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
            for layer, width in zip(strided_layers, widths, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for level in self.levels:
            maps.append(level(maps[-1]))
        return maps[1:]
