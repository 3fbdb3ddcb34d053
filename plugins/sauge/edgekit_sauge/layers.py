"""The layers of the side transfer network."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ChannelNorm(nn.LayerNorm):
    """Layer normalization over the channels of (B, C, H, W) maps."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Residual(nn.Sequential):
    """A sequence of layers whose output is added to its input."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def make_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    """Create a size-preserving convolution, followed by `ChannelNorm` and GELU."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(convolution, ChannelNorm(out_channels), nn.GELU())


def make_upsample_block(in_channels: int, out_channels: int) -> nn.Sequential:
    """Create a transposed convolution of stride 2, followed by `ChannelNorm` and GELU."""
    convolution = nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2)
    return nn.Sequential(convolution, ChannelNorm(out_channels), nn.GELU())


def make_upsample_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    """Create an upsampling block, followed by a residual convolution block."""
    return nn.Sequential(
        make_upsample_block(in_channels, out_channels),
        Residual(make_conv_block(out_channels, out_channels)),
    )


def make_spatial_gate(in_channels: int) -> nn.Sequential:
    """Create a layer that computes one weight in (0, 1) per pixel."""
    return nn.Sequential(nn.Conv2d(in_channels, 1, 3, padding=1), nn.Sigmoid())


def _make_separable_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, bias=False),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, groups=out_channels, bias=False),
    )


class FeatureFusionBlock(nn.Module):
    """Channel-wise cross-attention, followed by a gated feed-forward network.

    Args:
        width: The number of channels of both inputs and of the output.
        expansion: The hidden width of the feed-forward network, relative to `width`.
    """

    NUM_HEADS = 2

    def __init__(self, width: int, expansion: float) -> None:
        super().__init__()
        hidden_width = int(expansion * width)
        self.project = nn.Conv2d(width, width, 1)
        self.norm = ChannelNorm(width)
        self.queries = _make_separable_conv(width, width)
        self.keys_and_values = _make_separable_conv(width, 2 * width)
        self.temperature = nn.Parameter(torch.ones(self.NUM_HEADS, 1, 1))
        self.attended = nn.Conv2d(width, width, 1, bias=False)
        self.widen = nn.Sequential(
            ChannelNorm(width), _make_separable_conv(width, 2 * hidden_width)
        )
        self.narrow = nn.Conv2d(hidden_width, width, 1, bias=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, maps: Tensor, guide: Tensor) -> Tensor:
        """Update `maps` (B, width, h, w), with queries from `guide` of the same shape."""
        maps, guide = self.norm(maps), self.norm(self.project(guide))
        queries, keys, values = (
            projection.flatten(2).unflatten(1, (self.NUM_HEADS, -1))
            for projection in (self.queries(guide), *self.keys_and_values(maps).chunk(2, 1))
        )
        similarity = F.normalize(queries, dim=-1) @ F.normalize(keys, dim=-1).mT
        attention_output = (self.temperature * similarity).softmax(-1) @ values
        maps = maps + self.dropout(self.attended(attention_output.reshape(maps.shape)))
        gates, hidden = self.widen(maps).chunk(2, 1)
        return maps + self.dropout(self.narrow(F.gelu(gates) * hidden))


class DetailBranch(nn.Module):
    """Convolutions on the image, which localize edges more precisely than patch tokens can.

    Args:
        in_channels: The number of image channels.
        detail_width: The number of channels at full resolution.
        width: The number of channels of the embedding.
    """

    def __init__(self, in_channels: int, detail_width: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            _make_conv_bn_relu(in_channels, detail_width),
            _make_conv_bn_relu(detail_width, detail_width),
        )
        self.down = nn.Sequential(
            _make_conv_bn_relu(detail_width, width, stride=2),
            Residual(_make_conv_bn_relu(width, width), _make_conv_bn_relu(width, width)),
        )
        self.join_half = nn.Sequential(
            _make_conv_bn_relu(2 * width, width),
            Residual(
                _make_conv_bn_relu(width, width, dilation=2), _make_conv_bn_relu(width, width)
            ),
        )
        self.join_full = _make_conv_bn_relu(detail_width + width, width)

    def forward(self, images: Tensor, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Return full-resolution image features, and the stride-2 `embedding` merged with them."""
        image_features = self.stem(images)
        return image_features, self.join_half(torch.cat([embedding, self.down(image_features)], 1))

    def refine_maps(self, maps: Tensor, image_features: Tensor) -> Tensor:
        """Merge full-resolution `maps` (B, width, H, W) with the features from `forward`."""
        return self.join_full(torch.cat([maps.to(image_features.dtype), image_features], 1))


def _make_conv_bn_relu(
    in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
