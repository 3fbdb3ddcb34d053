"""Outline, edgekit's own detector: a pretrained backbone with a narrow top-down decoder."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, override

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.dinov2 import FEATURE_BLOCK_COUNT
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.backbone import Backbone, BackboneDetector
from edgekit.detectors.frozen import DEFAULT_ADAPTED_BLOCKS, AdaptedBlocks, AdapterRank, FrozenViT
from edgekit.detectors.layers import pad_partial_patches, resize_like, upsample_2x
from edgekit.detectors.normalization import Normalization, Renormalize
from edgekit.errors import EdgekitError
from edgekit.losses import Loss
from edgekit.losses.cross_entropy import CrossEntropy

_FOUNDATION_LEVEL = 2  # The decoder level at stride 8.


class Outline(BackboneDetector):
    """A backbone, a top-down decoder to stride 2, and a pixel shuffle to full resolution.

    No layer runs at full resolution, which would dominate the run time on a CPU.

    Args:
        backbone: The name of a timm model. Levels deeper than the last of `widths` are removed.
        widths: The number of decoder channels at strides 2, 4, 8 and so on.
        foundation: The timm name of a vision transformer whose features are added at stride 8.
        patch: The number of image pixels per token of `foundation`, along each axis.
        drop_path: The stochastic depth rate, or the feature dropout rate of a frozen `foundation`.
        context: The radius of the receptive field. The default is exact for the default backbone
            and widths. Tiled prediction equals whole-image prediction only if it is large enough.
        pretrained: Whether a new run starts from pretrained weights.
        frozen: Whether `foundation` is excluded from training and from checkpoints.
        weights: A directory with the frozen model's weights, to use instead of the Hub.
        margin: Whether `predict` adds a reflected margin around the image.
        size_multiple: Pad images to a multiple of this instead of the deepest stride. The deeper
            levels then round their sizes up.
        in_channels: The number of image channels.
        num_classes: The number of output maps.
        adapter_rank: The rank of trainable updates to a frozen `foundation`, or 0 for none.
        adapted_blocks: The number of its last blocks that have such updates.

    Raises:
        EdgekitError: If the backbone lacks the strides that `widths` requires, or if
            `adapter_rank` is set without a frozen `foundation`.
    """

    def __init__(
        self,
        backbone: str = "resnet18.a1_in1k",
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=3)] = (32, 48, 64, 96),
        foundation: str | None = None,
        patch: Annotated[int, Field(ge=4, le=16)] = 14,
        drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        context: PositiveInt = 166,
        pretrained: bool = True,
        frozen: bool = False,
        weights: Path | None = None,
        margin: bool = True,
        size_multiple: Literal[8, 16] | None = None,
        in_channels: PositiveInt = RGB_CHANNELS,
        num_classes: PositiveInt = 1,
        adapter_rank: AdapterRank = 0,
        adapted_blocks: AdaptedBlocks = DEFAULT_ADAPTED_BLOCKS,
    ) -> None:
        if adapter_rank and not (foundation and frozen):
            raise EdgekitError("detector.adapter_rank requires `foundation` and `frozen: true`.")
        strides = [2 * 2**level for level in range(len(widths))]
        with torch.device("meta"):
            level_count = sum(stride <= strides[-1] for stride in Backbone(backbone).strides)
        super().__init__(
            Backbone(backbone, in_channels=in_channels, levels=level_count, drop_path=drop_path),
            pretrained,
            margin,
        )
        self.num_classes = num_classes
        channels = self.backbone.channels
        self.detail = None
        if self.backbone.strides == strides[1:]:
            # Stride 4 is too coarse to localize a line, so add a level at stride 2.
            self.detail = _make_block(in_channels, widths[0], kernel_size=4, stride=2)
            channels = [widths[0], *channels]
        elif self.backbone.strides != strides:
            raise EdgekitError(
                f"detector.widths has {len(widths)} values, which requires a backbone with the "
                f"strides {strides} or {strides[1:]}, but {backbone} has {self.backbone.strides}. "
                "Change detector.widths or detector.backbone."
            )
        self.foundation: _TrainableFoundation | _FrozenFoundation | None = None
        width, normalization = widths[_FOUNDATION_LEVEL], (self.mean, self.std)
        if foundation and frozen:
            transformer = FrozenViT(
                foundation, patch, normalization, weights, adapter_rank, adapted_blocks
            )
            self.foundation = _FrozenFoundation(transformer, width, drop_path)
            self.exportable, self.tile = False, transformer.tile
        elif foundation:
            self.foundation = _TrainableFoundation(
                foundation, patch, normalization, width, drop_path
            )
        self.lateral = nn.ModuleList(map(_make_projection, channels, widths))
        self.top_down = nn.ModuleList(
            _make_projection(deep_width, fine_width) for fine_width, deep_width in pairwise(widths)
        )
        self.merge = nn.ModuleList(_make_block(width, width) for width in widths)
        self.pixels = nn.Conv2d(widths[0], 4 * num_classes, 3, padding=1)
        nn.init.zeros_(self.pixels.weight)
        self.pixels.bias = nn.Parameter(torch.full((4 * num_classes,), -2.0))
        self.context = context
        if size_multiple and size_multiple < self.size_multiple:
            pad_partial_patches(self.backbone, size_multiple)
            self.min_size, self.size_multiple = self.size_multiple, size_multiple

    @override
    def forward(self, images: Tensor) -> Tensor:
        levels = ([] if self.detail is None else [self.detail(images)]) + self.backbone(images)
        decoded = None
        for level in reversed(range(len(levels))):
            features = self.lateral[level](levels.pop())
            if decoded is not None:
                features = features + self._upsample(self.top_down[level](decoded), features, level)
            if self.foundation is not None and level == _FOUNDATION_LEVEL:
                features = features + resize_like(self.foundation(images), features)
            decoded = self.merge[level](F.relu(features, inplace=True))
        return F.pixel_shuffle(self.pixels(decoded), 2)

    def _upsample(self, maps: Tensor, reference: Tensor, level: int) -> Tensor:
        """Upsample `maps` from `level + 1` to the size of `reference` at `level`."""
        if 4 * 2**level <= self.size_multiple:
            return resize_like(maps, reference)
        # The size of `maps` may have been rounded up, so crop instead of rescaling.
        height, width = reference.shape[-2:]
        return upsample_2x(maps).narrow(-2, 0, height).narrow(-1, 0, width)

    @override
    def default_loss(self, task: TaskName) -> Loss:
        return (
            CrossEntropy(positive_weight=6) if TASKS[task].is_thin else super().default_loss(task)
        )

    @override
    def load_pretrained(self) -> None:
        super().load_pretrained()
        if isinstance(self.foundation, _TrainableFoundation) and self.pretrained:
            self.foundation.transformer.load_pretrained()

    @override
    def cache_features(self, folder: Path) -> None:
        if isinstance(self.foundation, _FrozenFoundation):
            self.foundation.transformer.enable_cache(folder)

    @override
    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        # The transformer needs a much lower learning rate than the convolutional backbone.
        if isinstance(self.foundation, _TrainableFoundation) and self.pretrained:
            return self.foundation.transformer.parameters()
        return super().pretrained_parameters()


class _TrainableFoundation(nn.Module):
    """A fine-tuned vision transformer, on images resized so that a token spans `patch` pixels."""

    def __init__(
        self, name: str, patch: int, normalization: Normalization, width: int, drop_path: float
    ) -> None:
        super().__init__()
        self.patch = patch
        self.transformer = Backbone(name, in_channels=len(normalization[0]), drop_path=drop_path)
        self.renormalise = Renormalize(normalization, (self.transformer.mean, self.transformer.std))
        self.project = _make_projection(sum(self.transformer.channels), width)

    def forward(self, images: Tensor) -> Tensor:
        stride = self.transformer.strides[-1]
        size = [(length + self.patch - 1) // self.patch * stride for length in images.shape[-2:]]
        levels = self.transformer(F.interpolate(self.renormalise(images), size, mode="bilinear"))
        tokens = [F.layer_norm(maps.movedim(1, -1), maps.shape[1:2]) for maps in levels]
        return self.project(torch.cat(tokens, -1).movedim(-1, 1))


class _FrozenFoundation(nn.Module):
    """A frozen transformer, followed by trainable layers that adapt its features to the task."""

    def __init__(self, transformer: FrozenViT, width: int, dropout: float) -> None:
        super().__init__()
        self.transformer = transformer
        self.layers = nn.Sequential(
            nn.Dropout2d(dropout),
            _make_projection(FEATURE_BLOCK_COUNT * transformer.width, 2 * width),
            nn.ReLU(inplace=True),
            _make_block(2 * width, width),
            _make_projection(width, width),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self.transformer(images))


def _make_projection(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, bias=False), nn.BatchNorm2d(out_channels)
    )


def _make_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
