"""GearNet: Hou et al., "Three Birds One Stone", one network for saliency, edges and skeletons."""

import logging
import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, override

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.dinov2 import FEATURE_BLOCK_COUNT
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.backbone import Backbone, BackboneDetector
from edgekit.detectors.frozen import DEFAULT_ADAPTED_BLOCKS, AdaptedBlocks, AdapterRank, FrozenViT
from edgekit.detectors.gearnet_connections import EncoderSpec, build_connections
from edgekit.detectors.layers import Fusion, initialize_normal, make_score_layer, resize_like
from edgekit.errors import EdgekitError
from edgekit.losses import Loss
from edgekit.losses.cross_entropy import BalancedCrossEntropy, CrossEntropy

logger = logging.getLogger(__name__)

type DecoderType = Literal["top_down", "side_outputs"]
type MergeMode = Literal["sum", "concat"]

_FINE_WIDTH = 32
_FOUNDATION_WIDTH = 128


class _TaskDefaults(NamedTuple):
    output_stride: int
    widths: tuple[int, ...]
    encoders: tuple[EncoderSpec, ...]
    decoder: DecoderType
    has_large_context: bool
    """Whether there is a sixth backbone block, and a stem on every side path."""
    loss: Loss


_TASK_DEFAULTS: dict[TaskName, _TaskDefaults] = {
    "edge": _TaskDefaults(8, (16,), (3, 3), "side_outputs", False, BalancedCrossEntropy(1.1, 0.5)),
    "skeleton": _TaskDefaults(
        8, (32, 64, 128, 256), (3, 3), "side_outputs", False, BalancedCrossEntropy(1.0)
    ),
    "saliency": _TaskDefaults(
        16, (32, 64, 128, 256, 512), (5, 3), "top_down", True, CrossEntropy()
    ),
}


def _get_task_defaults(task: TaskName) -> _TaskDefaults:
    """Return the paper's settings for `task`, or for the most similar task that it covers."""
    return _TASK_DEFAULTS.get(task) or _TASK_DEFAULTS["edge" if TASKS[task].is_thin else "saliency"]


class GearNet(BackboneDetector):
    """A backbone, a cascade of encoders that merge each level with deeper ones, and a decoder.

    `encoders`, `widths`, `decoder`, `output_stride` and `stem` default to the paper's values for
    `task`.

    Args:
        task: The task that selects the defaults.
        backbone: The name of a timm model.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        encoders: For each encoder, the number of consecutive input levels per node, or each
            node's 1-based input levels.
        widths: The number of channels of each side path, finest first. The last value repeats.
        decoder: "side_outputs" supervises every level and their fusion, and "top_down" only the
            finest level.
        fine_level: Whether to add a level at full resolution. By default it is added for edges
            and skeletons if the backbone has none.
        output_stride: The stride beyond which the backbone is dilated, if it supports that.
        freeze_norm: Whether a pretrained backbone keeps its batch normalization statistics.
        merge: How a node combines its inputs.
        identity: Whether a node has a residual connection from its own level.
        stem: The number of convolutions at the start of each side path.
        foundation: The timm name of a frozen DINOv2. Four of its blocks replace the backbone's
            levels after the third.
        patch: The number of image pixels per token of `foundation`, along each axis.
        weights: A directory with the frozen model's weights, to use instead of the Hub.
        in_channels: The number of image channels.
        num_classes: The number of output maps.
        adapter_rank: The rank of trainable updates to a frozen `foundation`, or 0 for none.
        adapted_blocks: The number of its last blocks that have such updates.
        margin: Whether `predict` adds a reflected margin around the image.

    Raises:
        EdgekitError: If `encoders` is invalid, or `adapter_rank` is set without `foundation`.
    """

    context = 192

    def __init__(
        self,
        task: TaskName = "edge",
        backbone: str = "vgg16.tv_in1k",
        pretrained: bool = True,
        encoders: tuple[EncoderSpec, ...] | None = None,
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None,
        decoder: DecoderType | None = None,
        fine_level: bool | None = None,
        output_stride: Literal[8, 16, 32] | None = None,
        freeze_norm: bool = True,
        merge: MergeMode = "sum",
        identity: bool = True,
        stem: NonNegativeInt | None = None,
        foundation: str | None = None,
        patch: Annotated[int, Field(ge=4, le=32)] = 14,
        weights: Path | None = None,
        in_channels: PositiveInt = RGB_CHANNELS,
        num_classes: PositiveInt = 1,
        adapter_rank: AdapterRank = 0,
        adapted_blocks: AdaptedBlocks = DEFAULT_ADAPTED_BLOCKS,
        margin: bool = False,
    ) -> None:
        if adapter_rank and not foundation:
            raise EdgekitError("detector.adapter_rank requires `foundation`.")
        defaults = _get_task_defaults(task)
        feature_extractor = Backbone(
            backbone,
            in_channels=in_channels,
            levels=3 if foundation else 5,
            output_stride=output_stride or defaults.output_stride,
            freeze_norm=freeze_norm and pretrained,
        )
        super().__init__(feature_extractor, pretrained, margin)
        self.num_classes = num_classes
        channels, strides = feature_extractor.channels, feature_extractor.strides

        self.fine: nn.Module | None = None
        self.deep: nn.Module | None = None
        if fine_level is None:
            fine_level = strides[0] > 1 and not defaults.has_large_context
        if fine_level:
            self.fine = _make_block(in_channels, _FINE_WIDTH, _FINE_WIDTH)
            channels, strides = [_FINE_WIDTH, *channels], [1, *strides]
        self.foundation: FoundationLevels | None = None
        if foundation:
            transformer = FrozenViT(
                foundation, patch, (self.mean, self.std), weights, adapter_rank, adapted_blocks
            )
            self.foundation = FoundationLevels(transformer)
            channels = channels + [_FOUNDATION_WIDTH] * FEATURE_BLOCK_COUNT
            # Strides only determine which levels are resized, and 0 differs from every other.
            strides = strides + [0] * FEATURE_BLOCK_COUNT
            self.exportable, self.tile, self.context = False, transformer.tile, 4 * patch
        elif defaults.has_large_context:
            deep_width = min(channels[-1], 512)
            block = _make_block(channels[-1], *[deep_width] * 3, dilation=2)
            self.deep = nn.Sequential(nn.MaxPool2d(3, stride=1, padding=1), *block)
            channels, strides = [*channels, deep_width], [*strides, strides[-1]]

        base_widths = widths or defaults.widths
        path_widths = [base_widths[min(i, len(base_widths) - 1)] for i in range(len(channels))]
        stem = 2 * defaults.has_large_context if stem is None else stem
        self.stems = nn.ModuleList(
            _make_block(level_channels, *[width] * stem)
            for level_channels, width in zip(channels, path_widths, strict=True)
        )
        if stem:
            channels = path_widths
        elif widths and encoders == ():
            logger.warning(
                "detector.widths has no effect with encoders=[] and stem=0, which is plain HED."
            )

        self.encoders = nn.ModuleList()
        encoders = defaults.encoders if encoders is None else encoders
        for nodes in build_connections(encoders, len(path_widths)):
            self.encoders.append(
                nn.ModuleList(
                    TransitionNode(levels, channels, strides, width, merge, identity)
                    for levels, width in zip(nodes, path_widths, strict=False)
                )
            )
            channels = path_widths[: len(nodes)]
        is_top_down = (decoder or defaults.decoder) == "top_down"
        decoder_class = TopDownDecoder if is_top_down else SideOutputDecoder
        self.decoder = decoder_class(channels, num_classes)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.side_outputs(images)[-1]

    @override
    def side_outputs(self, images: Tensor) -> Sequence[Tensor]:
        levels = self.backbone(images)
        if self.fine is not None:
            levels = [self.fine(images), *levels]
        if self.foundation is not None:
            levels = [*levels, *self.foundation(images)]
        if self.deep is not None:
            levels = [*levels, self.deep(levels[-1])]
        levels = [stem(maps) for stem, maps in zip(self.stems, levels, strict=True)]
        for encoder in self.encoders:
            levels = [node(levels) for node in encoder.children()]
        return self.decoder(levels, images)

    @override
    def default_loss(self, task: TaskName) -> Loss:
        return super().default_loss(task) if TASKS[task].loss else _get_task_defaults(task).loss

    @override
    def cache_features(self, folder: Path) -> None:
        if self.foundation is not None:
            self.foundation.transformer.enable_cache(folder)


class FoundationLevels(nn.Module):
    """Projects the output of each selected block of a frozen transformer to one level."""

    def __init__(self, transformer: FrozenViT) -> None:
        super().__init__()
        self.transformer = transformer
        in_channels = FEATURE_BLOCK_COUNT * transformer.width
        out_channels = FEATURE_BLOCK_COUNT * _FOUNDATION_WIDTH
        self.narrow = nn.Sequential(
            nn.Dropout2d(0.1),
            nn.Conv2d(in_channels, out_channels, 1, groups=FEATURE_BLOCK_COUNT, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        return self.narrow(self.transformer(images)).chunk(FEATURE_BLOCK_COUNT, dim=1)


class TransitionNode(nn.Module):
    """Merges one level with deeper levels, at the resolution of the first.

    Args:
        input_levels: The indices of the inputs, starting with the node's own level.
        channels: The number of channels of every level.
        strides: The stride of every level.
        width: The number of output channels.
        merge: Whether the projected inputs are summed or concatenated.
        identity: Whether to add the node's own level to the output, if it has `width` channels.
    """

    def __init__(
        self,
        input_levels: Sequence[int],
        channels: Sequence[int],
        strides: Sequence[int],
        width: int,
        merge: MergeMode = "sum",
        identity: bool = True,
    ) -> None:
        super().__init__()
        self.input_levels, self.merge_mode = input_levels, merge
        self.needs_resize = [strides[level] != strides[input_levels[0]] for level in input_levels]
        self.has_identity = identity and channels[input_levels[0]] == width
        gain = 1 / math.sqrt(len(input_levels))
        self.inputs = nn.ModuleList(
            _make_conv(channels[level], width, gain=gain) for level in input_levels
        )
        self.smooth = _make_conv(width * len(input_levels) if merge == "concat" else width, width)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        shortcut = levels[self.input_levels[0]]
        merged, *deeper_inputs = (
            resize_like(layer(levels[level]), shortcut) if needs_resize else layer(levels[level])
            for level, layer, needs_resize in zip(
                self.input_levels, self.inputs, self.needs_resize, strict=True
            )
        )
        if self.merge_mode == "concat":
            merged = torch.cat([merged, *deeper_inputs], 1)
        else:
            for maps in deeper_inputs:
                merged += maps
        merged = self.smooth(merged.relu_())
        return (merged.add_(shortcut) if self.has_identity else merged).relu_()


class SideOutputDecoder(nn.Module):
    """HED's decoder: one logit map per level, followed by their fusion."""

    def __init__(self, widths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.scores = nn.ModuleList(make_score_layer(width, num_classes) for width in widths)
        self.fusion = Fusion(len(widths), num_classes)

    def forward(self, levels: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        side_logits = [
            resize_like(score(maps).float(), images)
            for score, maps in zip(self.scores, levels, strict=True)
        ]
        return [*side_logits, self.fusion(side_logits)]


class TopDownDecoder(nn.Module):
    """Adds each level to the next finer one, and computes one logit map from the finest."""

    def __init__(self, widths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(
            _make_conv(deep_width, fine_width) for fine_width, deep_width in pairwise(widths)
        )
        self.smooth = nn.ModuleList(_make_block(width, width) for width in widths[:-1])
        self.score = make_score_layer(widths[0], num_classes)

    def forward(self, levels: Sequence[Tensor], images: Tensor) -> list[Tensor]:
        merged = levels[-1]
        for index in reversed(range(len(levels) - 1)):
            upsampled = resize_like(self.narrow[index](merged), levels[index])
            merged = self.smooth[index](levels[index] + upsampled)
        return [resize_like(self.score(merged).float(), images)]


def _make_conv(
    in_channels: int, out_channels: int, dilation: int = 1, gain: float = 1.0
) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation)
    return initialize_normal(layer, gain * math.sqrt(2 / (9 * in_channels)))


def _make_block(*widths: int, dilation: int = 1) -> nn.Sequential:
    """Create a convolution and a ReLU for each pair of consecutive `widths`."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(widths):
        layers += [_make_conv(in_channels, out_channels, dilation), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)
