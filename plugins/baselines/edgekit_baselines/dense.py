"""The encoder and upsampling blocks of LDC and TEED, which are small variants of DexiNed."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, override

from torch import Tensor, nn
from torch.nn import functional as F

from edgekit_baselines.base import FusedSidesDetector

_STEM_WIDTHS = 16, 32
_UPSAMPLING_WIDTH = 16

# The authors' module names, as patterns for the start of a key. All that match are applied.
_KEY_REPLACEMENTS = {
    r"block_1\.": "stem.0.",
    r"block_2\.": "stem.1.",
    r"side_1\.": "stages.0.input_projection.",
    r"side_2\.": "stages.1.input_projection.",
    r"pre_dense_2\.": "stages.1.skip_downsampling.",
    r"pre_dense_3\.": "stages.0.skip_projection.",
    r"pre_dense_4\.": "stages.1.skip_projection.",
    **{
        rf"dblock_{stage + 3}\.denselayer{layer + 1}\.": f"stages.{stage}.layers.{layer}."
        for stage in range(2)
        for layer in range(3)
    },
    **{rf"up_block_{index + 1}\.features\.": f"upsampling.{index}." for index in range(4)},
    r"block_cat\.(?:DW)?conv1\.": "fusion.expansion.",
    r"block_cat\.norm_layer1\.": "fusion.norm.",
    r"block_cat\.(?:DWconv2|conv3)\.": "fusion.output.",
    r"(st.*)\.conv1?\.": r"\1.0.",
    r"(st.*)\.(?:bn1?|norm1)\.": r"\1.1.",
    r"(st.*)\.conv2\.": r"\1.3.",
    r"(st.*)\.(?:bn|norm)2\.": r"\1.4.",
}


class LayerTypes(NamedTuple):
    """The constructors of a network's normalization, by channel count, and of its activation."""

    norm: Callable[[int], nn.Module]
    activation: Callable[[], nn.Module]

    def build_projection(self, in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
        """Build a normalized 1 x 1 convolution."""
        convolution = nn.Conv2d(in_channels, out_channels, 1, stride)
        return nn.Sequential(convolution, self.norm(out_channels))

    def build_conv_pair(
        self, in_channels: int, out_channels: int, stride: int = 1, padding: int = 1
    ) -> nn.Sequential:
        """Build two normalized 3 x 3 convolutions. The first pads by `padding` of the 2 pixels."""
        return nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, padding),
            self.norm(out_channels),
            self.activation(),
            nn.Conv2d(out_channels, out_channels, 3, padding=2 - padding),
            self.norm(out_channels),
        )

    def build_upsampling(self, in_channels: int, stride: int) -> nn.Sequential:
        """Build transposed convolutions from features at `stride` to one full-size logit map."""
        widths = [in_channels, *[_UPSAMPLING_WIDTH] * (stride.bit_length() - 2), 1]
        layers = nn.Sequential()
        for in_width, width in pairwise(widths):
            layers.append(nn.Conv2d(in_width, width, 1)).append(self.activation())
            layers.append(nn.ConvTranspose2d(width, width, stride, 2, padding=stride // 2 - 1))
        return layers


class DenseStage(nn.Module):
    """A stage that halves the resolution, and averages each layer's output with one skip map."""

    def __init__(
        self, types: LayerTypes, widths: Sequence[int], layer_count: int, is_first: bool
    ) -> None:
        super().__init__()
        previous_width, in_width, width = widths
        self.input_projection = types.build_projection(previous_width, in_width, 2)
        self.skip_downsampling = (
            None if is_first else types.build_projection(previous_width, in_width, 2)
        )
        self.skip_projection = types.build_projection(in_width, width, 1)
        self.activation = types.activation()
        self.layers = nn.ModuleList(
            types.build_conv_pair(width if index else in_width, width, padding=2)
            for index in range(layer_count)
        )

    def forward(
        self, features: Tensor, previous_input: Tensor, previous_pooled: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Map the previous stage's output, input and pooled input to those of this stage."""
        pooled = skip = F.max_pool2d(features, 3, 2, padding=1)
        features = stage_input = pooled + self.input_projection(previous_input)
        if self.skip_downsampling is not None:
            skip = skip + self.skip_downsampling(previous_pooled)
        skip = self.skip_projection(skip)
        for layer in self.layers:
            features = (layer(self.activation(features)) + skip) / 2
        return features, stage_input, pooled


class DenseDetector(FusedSidesDetector):
    """Two blocks at stride 2, then dense stages at strides 4, 8, ..., each with a side output.

    Args:
        types: The normalization and the activation.
        stages: The width and the number of layers of each dense stage.
        fusion: As `get_fusion` returns it.
        stretch: As in `FusedSidesDetector`.
    """

    def __init__(
        self, types: LayerTypes, stages: Sequence[tuple[int, int]], fusion: nn.Module, stretch: bool
    ) -> None:
        super().__init__(stretch)
        widths = [*_STEM_WIDTHS, *(width for width, _ in stages)]
        strides = [2, *(2 ** (index + 1) for index in range(len(stages) + 1))]
        self.size_multiple = strides[-1]
        first_block = types.build_conv_pair(3, widths[0], stride=2).append(types.activation())
        self.stem = nn.ModuleList([first_block, types.build_conv_pair(*_STEM_WIDTHS)])
        self.stages = nn.ModuleList(
            DenseStage(types, widths[index : index + 3], layer_count, is_first=index == 0)
            for index, (_, layer_count) in enumerate(stages)
        )
        self.upsampling = nn.ModuleList(map(types.build_upsampling, widths, strides))
        self.fusion = fusion

    @override
    def compute_sides(self, bgr_images: Tensor) -> list[Tensor]:
        stage_input = pooled = self.stem[0](bgr_images)
        levels = [stage_input, self.stem[1](stage_input)]
        for stage in self.stages:
            features, stage_input, pooled = stage(levels[-1], stage_input, pooled)
            levels.append(features)
        return [upsample(level) for upsample, level in zip(self.upsampling, levels, strict=True)]

    @override
    def get_fusion(self) -> nn.Module:
        return self.fusion

    @classmethod
    @override
    def translate_weights(cls, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def translate_key(key: str) -> str:
            for pattern, replacement in _KEY_REPLACEMENTS.items():
                key = re.sub(f"^{pattern}", replacement, key)
            return key

        return {translate_key(key): value for key, value in weights.items()}
