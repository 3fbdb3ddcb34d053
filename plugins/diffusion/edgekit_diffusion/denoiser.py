"""A U-Net with one encoder and two decoders, conditioned on the diffusion time and the image."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from edgekit_diffusion.layers import (
    FourierFilter,
    ImageFusion,
    ResidualBlock,
    SelfAttention,
    TimeEmbedding,
    make_downsample,
    make_norm,
    make_upsample,
)


class UNetLevel(nn.Module):
    """The layers of one resolution. With `has_skips`, each block also takes a skip connection."""

    def __init__(self, widths: Sequence[int], depth: int, time_width: int, has_skips: bool) -> None:
        super().__init__()
        width = widths[depth]
        in_channels = 2 * width if has_skips else width
        self.first = ResidualBlock(in_channels, width, time_width)
        self.fusion = ImageFusion(width, pool_size=2 ** (len(widths) - 1 - depth))
        self.second = ResidualBlock(in_channels, width, time_width)
        self.attention = SelfAttention(width, is_linear=True)

    def forward(
        self,
        maps: Tensor,
        time_embedding: Tensor,
        image_features: Tensor,
        skips: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the output of the first block and the output of the level."""
        hidden = self.first(torch.cat([maps, skips[1]], 1) if skips else maps, time_embedding)
        maps = self.fusion(hidden, image_features)
        maps = self.second(torch.cat([maps, skips[0]], 1) if skips else maps, time_embedding)
        return hidden, self.attention(maps)


class Decoder(nn.Module):
    """The upsampling path of the U-Net, which starts with a Fourier filter."""

    def __init__(
        self, channels: int, widths: Sequence[int], time_width: int, bottleneck_size: int
    ) -> None:
        super().__init__()
        self.filter = FourierFilter(widths[-1], bottleneck_size)
        self.levels = nn.ModuleList(
            UNetLevel(widths, depth, time_width, has_skips=True) for depth in range(len(widths))
        )
        self.ups = nn.ModuleList(
            make_upsample(deep_width, width) for width, deep_width in pairwise(widths)
        )
        self.last = ResidualBlock(2 * widths[0], widths[0], time_width)
        self.output = nn.Conv2d(widths[0], channels, 1)
        # Unshuffled channels are adjacent pixels, so large initial weights cause a checkerboard.
        nn.init.normal_(self.output.weight, std=0.002)
        nn.init.zeros_(self.output.get_parameter("bias"))

    def forward(
        self,
        maps: Tensor,
        time_embedding: Tensor,
        pyramid: Sequence[Tensor],
        skips: Sequence[Sequence[Tensor]],
        stem_output: Tensor,
    ) -> Tensor:
        maps = self.filter(maps)
        for depth in reversed(range(len(self.levels))):
            _, maps = self.levels[depth](maps, time_embedding, pyramid[depth], skips[depth])
            if depth:
                maps = self.ups[depth - 1](maps)
        return self.output(self.last(torch.cat([maps, stem_output], 1), time_embedding))


class Denoiser(nn.Module):
    """Predicts the drift and the noise of a noisy latent.

    Args:
        channels: The number of latent channels.
        widths: The number of channels of each level.
        bottleneck_size: The height and width of the deepest level for a training crop.
    """

    def __init__(self, channels: int, widths: Sequence[int], bottleneck_size: int) -> None:
        super().__init__()
        time_width = 4 * widths[0]
        self.time = TimeEmbedding(time_width)
        self.enter = nn.Sequential(
            nn.Conv2d(channels + widths[0], widths[0], 7, padding=3), make_norm(widths[0])
        )
        self.levels = nn.ModuleList(
            UNetLevel(widths, depth, time_width, has_skips=False) for depth in range(len(widths))
        )
        self.downs = nn.ModuleList(
            make_downsample(width, deep_width) for width, deep_width in pairwise(widths)
        )
        self.middle = nn.ModuleList(
            ResidualBlock(widths[-1], widths[-1], time_width) for _ in range(2)
        )
        self.attention = SelfAttention(widths[-1], is_linear=False)
        self.decoders = nn.ModuleList(
            Decoder(channels, widths, time_width, bottleneck_size) for _ in range(2)
        )

    def forward(self, noisy: Tensor, time: Tensor, pyramid: Sequence[Tensor]) -> list[Tensor]:
        """Run the U-Net.

        Args:
            noisy: The latent (B, channels, h, w).
            time: (B, 1, 1, 1), in (0, 1].
            pyramid: The image features for each level.

        Returns:
            The raw drift and the raw noise, each with the shape of `noisy`.
        """
        time_embedding = self.time(time)
        maps = stem_output = self.enter(torch.cat([noisy, pyramid[0]], 1))
        skips = []
        for depth, level in enumerate(self.levels):
            hidden, maps = level(
                self.downs[depth - 1](maps) if depth else maps, time_embedding, pyramid[depth]
            )
            skips.append((hidden, maps))
        maps = self.attention(self.middle[0](maps, time_embedding))
        maps = self.middle[1](maps, time_embedding)
        return [
            decoder(maps, time_embedding, pyramid, skips, stem_output) for decoder in self.decoders
        ]
