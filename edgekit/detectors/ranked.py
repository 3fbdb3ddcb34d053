"""RankED: Cetinkaya, Kalkan and Akbas, CVPR 2024. A UPerNet trained with ranking losses."""

import math
from collections.abc import Sequence
from typing import Annotated, override

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.backbone import Backbone, BackboneDetector
from edgekit.detectors.base import Window
from edgekit.detectors.layers import initialize_normal, make_score_layer, resize_like
from edgekit.errors import EdgekitError
from edgekit.losses import Loss
from edgekit.losses.ranking import RankSort

_POOL_SIZES = (1, 2, 3, 6)


class RankED(BackboneDetector):
    """A backbone with a UPerNet decoder.

    Its maps are thick, and their values are ordered but not calibrated, so 0.5 is not a
    meaningful threshold.

    Args:
        backbone: The name of a timm model.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        width: The number of decoder channels.
        stride: The stride of the finest decoded level, and so of the output before resizing.
        batch_norm: Whether the decoder uses batch normalization. Without it, as published, a
            learning rate of 2e-4 can saturate the sigmoid, from which ranking losses never recover.
        drop_path: The stochastic depth rate of the backbone.
        window: The size of the sliding windows in prediction, or None for whole images. It should
            equal the training crop, because the decoder pools over its whole input.
        overlap: The overlap between adjacent windows, in pixels.
        in_channels: The number of image channels.
        num_classes: The number of output maps.

    Raises:
        EdgekitError: If `overlap` is not less than `window`.
    """

    def __init__(
        self,
        backbone: str = "swin_tiny_patch4_window7_224.ms_in1k",
        pretrained: bool = True,
        width: PositiveInt = 512,
        stride: PositiveInt = 4,
        batch_norm: bool = False,
        drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.2,
        window: PositiveInt | None = 320,
        overlap: NonNegativeInt = 40,
        in_channels: PositiveInt = RGB_CHANNELS,
        num_classes: PositiveInt = 1,
    ) -> None:
        super().__init__(
            Backbone(backbone, in_channels=in_channels, drop_path=drop_path), pretrained
        )
        self.num_classes = num_classes
        if window is not None:
            if overlap >= window:
                raise EdgekitError(
                    f"detector.overlap must be less than detector.window ({window}), got {overlap}."
                )
            self.window = Window(window, window - overlap)
        self.first_level = sum(level_stride < stride for level_stride in self.backbone.strides[:-1])
        channels = self.backbone.channels[self.first_level :]
        self.norms = nn.ModuleList(map(nn.LayerNorm, channels))
        self.decoder = UPerNet(channels, width, batch_norm, num_classes)

    @override
    def forward(self, images: Tensor) -> Tensor:
        levels = self.backbone(images)[self.first_level :]
        levels = [
            norm(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            for norm, maps in zip(self.norms, levels, strict=True)
        ]
        logits = self.decoder(levels).float()
        # The probabilities are resized, not the logits. Resizing 1 - p separately keeps the
        # precision near p = 1.
        log_positive, log_negative = (
            resize_like(signed_logits.sigmoid(), images).clamp_min(1e-30).log()
            for signed_logits in (logits, -logits)
        )
        return log_positive - log_negative

    @override
    def default_loss(self, task: TaskName) -> Loss:
        return RankSort() if TASKS[task].is_thin else super().default_loss(task)


class UPerNet(nn.Module):
    """A pyramid pooling module on the deepest level, followed by a feature pyramid network.

    Args:
        channels: The number of channels of each input level, finest first.
        width: The number of decoder channels.
        batch_norm: Whether the 3 x 3 convolutions use batch normalization.
        num_classes: The number of output maps.
    """

    def __init__(
        self, channels: Sequence[int], width: int, batch_norm: bool = False, num_classes: int = 1
    ) -> None:
        super().__init__()
        *finer_channels, deepest_channels = channels
        pooled_channels = deepest_channels + len(_POOL_SIZES) * width
        self.pooled = nn.ModuleList(_make_block(deepest_channels, width, 1) for _ in _POOL_SIZES)
        self.top = _make_block(pooled_channels, width, 3, batch_norm)
        self.lateral = nn.ModuleList(_make_block(count, width, 1) for count in finer_channels)
        self.smooth = nn.ModuleList(
            _make_block(width, width, 3, batch_norm) for _ in finer_channels
        )
        self.merge = _make_block(len(channels) * width, width, 3, batch_norm)
        self.score = nn.Sequential(nn.Dropout2d(0.1), make_score_layer(width, num_classes))

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        """Map feature maps, finest first, to logits (B, K, h, w) at the size of the finest."""
        *finer, deepest = levels
        pooled = [
            resize_like(layer(_pool_adaptively(deepest, size)), deepest)
            for layer, size in zip(self.pooled, _POOL_SIZES, strict=True)
        ]
        top_down = self.top(torch.cat([deepest, *pooled], 1))
        outputs = [top_down]
        for index in reversed(range(len(finer))):
            top_down = self.lateral[index](finer[index]) + resize_like(top_down, finer[index])
            outputs.insert(0, self.smooth[index](top_down))
        finest, *coarser = outputs
        features = torch.cat([finest, *(resize_like(maps, finest) for maps in coarser)], 1)
        return self.score(self.merge(features))


def _make_block(
    in_channels: int, out_channels: int, kernel_size: int, batch_norm: bool = False
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    std = math.sqrt(2 / (kernel_size**2 * max(in_channels, out_channels)))
    norm = nn.BatchNorm2d(out_channels) if batch_norm else nn.Identity()
    return nn.Sequential(initialize_normal(convolution, std), norm, nn.ReLU(inplace=True))


def _pool_adaptively(maps: Tensor, output_size: int) -> Tensor:
    """Compute `adaptive_avg_pool2d` by matrix products, which export with dynamic input sizes."""

    def build_pooling_matrix(length: int) -> Tensor:
        indices = torch.arange(length, device=maps.device)
        starts = torch.arange(output_size, device=maps.device)[:, None] * length
        is_in_bin = ((indices + 1) * output_size > starts) & (
            indices * output_size < starts + length
        )
        return F.normalize(is_in_bin.to(maps.dtype), p=1)

    return build_pooling_matrix(maps.shape[2]) @ maps @ build_pooling_matrix(maps.shape[3]).T
