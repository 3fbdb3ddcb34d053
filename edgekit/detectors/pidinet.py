"""PiDiNet: Su et al., "Pixel Difference Networks for Efficient Edge Detection", ICCV 2021."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, ClassVar, Literal, override

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.base import Detector
from edgekit.detectors.layers import Fusion, PointwiseConv, reset_bias, resize_like
from edgekit.detectors.pidinet_kernels import ConvType, PixelDifferenceConv, make_conv
from edgekit.detectors.pidinet_official import (
    METADATA_BY_DIGEST,
    has_difference_convolutions,
    translate_official_weights,
)
from edgekit.losses import Loss
from edgekit.losses.cross_entropy import BalancedCrossEntropy

type ModelSize = Literal["base", "small", "tiny"]
type KernelSchedule = Literal["carv4", "baseline"]

WIDTHS: dict[ModelSize, int] = {"base": 60, "small": 30, "tiny": 20}
STAGE_CONV_TYPES: dict[KernelSchedule, tuple[ConvType, ...]] = {
    "carv4": ("central", "angular", "radial", "plain"),
    "baseline": ("plain",) * 4,
}


class PiDiNet(Detector):
    """Four stages of pixel difference convolutions, each with a side output, and their fusion.

    Args:
        size: The model size, which determines the number of channels.
        light: Whether to omit dilation and attention from the side branches (the "-L" models).
        schedule: "carv4" for central, angular, radial and plain convolutions in each stage, or
            "baseline" for plain convolutions only.
        in_channels: The number of image channels.
        num_classes: The number of output maps.
    """

    # `size_multiple` stays 1: the published weights were trained and scored on unpadded images.
    min_size = 8

    published_metadata: ClassVar = METADATA_BY_DIGEST

    def __init__(
        self,
        size: ModelSize = "base",
        light: bool = False,
        schedule: KernelSchedule = "carv4",
        in_channels: PositiveInt = RGB_CHANNELS,
        num_classes: PositiveInt = 1,
    ) -> None:
        super().__init__()
        self.in_channels, self.num_classes = in_channels, num_classes
        first_type, *block_types = STAGE_CONV_TYPES[schedule]
        widths = [WIDTHS[size] * factor for factor in (1, 2, 4, 4)]
        first_layers = [make_conv(first_type, in_channels, widths[0])]
        first_layers += [DownsampleBlock(first_type, *pair) for pair in pairwise(widths)]
        self.stages = nn.ModuleList(
            nn.Sequential(
                first_layer, *(ResidualBlock(conv_type, width, width) for conv_type in block_types)
            )
            for first_layer, width in zip(first_layers, widths, strict=True)
        )
        self.sides = nn.ModuleList(
            LightSideBranch(width, num_classes)
            if light
            else SideBranch(width, WIDTHS[size] * 2 // 5, num_classes)
            for width in widths
        )
        self.fusion = Fusion(len(widths), num_classes)
        # The receptive field's radius is 75 pixels from the stages, 11 from resizing, and 96 from
        # the deepest side branch unless it is light.
        self.context = 86 if light else 182

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.side_outputs(images)[-1]

    @override
    def side_outputs(self, images: Tensor) -> Sequence[Tensor]:
        maps = images
        side_logits: list[Tensor] = []
        for stage, branch in zip(self.stages, self.sides, strict=True):
            maps = stage(maps)
            logits = branch(maps).float()
            side_logits.append(resize_like(logits, images) if side_logits else logits)
        return [*side_logits, self.fusion(side_logits)]

    @override
    def default_loss(self, task: TaskName) -> Loss:
        if not TASKS[task].is_thin:
            return super().default_loss(task)
        return BalancedCrossEntropy(negative_weight=1.1, agreement=0.3, reduction="sum")

    @override
    @torch.no_grad()
    def fold(self) -> None:
        for name, module in list(self.named_modules()):
            if isinstance(module, PixelDifferenceConv):
                self.set_submodule(name, module.to_plain_conv())

    @classmethod
    @override
    def translate_weights(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return translate_official_weights(weights)

    @classmethod
    @override
    def infer_options(
        cls, weights: Mapping[str, Tensor], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        stem_shape = weights.get("stages.0.0.weight", torch.empty(0)).shape
        size = next((size for size, width in WIDTHS.items() if stem_shape[:1] == (width,)), "base")
        inferred = {"size": size, "light": not any(".dilated." in name for name in weights)}
        if "schedule" not in options:
            is_carv4 = has_difference_convolutions(weights, STAGE_CONV_TYPES["carv4"])
            inferred["schedule"] = "carv4" if is_carv4 else "baseline"
        return inferred | dict(options)


class ResidualBlock(nn.Module):
    """A depthwise convolution, a ReLU and a pointwise convolution, added to the input."""

    def __init__(self, conv_type: ConvType, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.depthwise = make_conv(conv_type, in_channels, in_channels, groups=in_channels)
        self.pointwise = PointwiseConv(in_channels, out_channels, bias=False)

    def _compute_residual(self, maps: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(maps).relu_())

    def forward(self, maps: Tensor) -> Tensor:
        return self._compute_residual(maps).add_(maps)


class DownsampleBlock(ResidualBlock):
    """Max pooling by 2, followed by a residual block with a projection shortcut."""

    def __init__(self, conv_type: ConvType, in_channels: int, out_channels: int) -> None:
        super().__init__(conv_type, in_channels, out_channels)
        self.shortcut = PointwiseConv(in_channels, out_channels)

    @override
    def forward(self, maps: Tensor) -> Tensor:
        maps = F.max_pool2d(maps, 2)
        return self._compute_residual(maps).add_(self.shortcut(maps))


class LightSideBranch(nn.Module):
    """A pointwise convolution from a stage's features to logits (B, K, h, w)."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.score = PointwiseConv(in_channels, num_classes, bias=False)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, maps: Tensor) -> Tensor:
        return self.score(maps) + self.bias.view(-1, 1, 1)


class SideBranch(LightSideBranch):
    """A side branch with the paper's compact dilation and spatial attention modules."""

    def __init__(self, in_channels: int, width: int, num_classes: int) -> None:
        super().__init__(width, num_classes)
        self.narrow = reset_bias(PointwiseConv(in_channels, width))
        self.dilated = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
            for dilation in (5, 7, 9, 11)
        )
        self.attention = nn.Sequential(
            nn.ReLU(),
            reset_bias(PointwiseConv(width, 4)),
            nn.Conv2d(4, 1, 3, padding=1, bias=False),
            nn.Sigmoid(),
        )

    @override
    def forward(self, maps: Tensor) -> Tensor:
        projected = self.narrow(maps.relu())
        first_conv, *other_convs = self.dilated
        maps = first_conv(projected)
        for conv in other_convs:
            maps += conv(projected)
        # Attention is one scalar per pixel, so it can scale the logits instead of every channel.
        return self.score(maps) * self.attention(maps) + self.bias.view(-1, 1, 1)
