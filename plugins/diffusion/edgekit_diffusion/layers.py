"""The layers of the denoiser and the autoencoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NUM_GROUPS = 8


def make_norm(width: int) -> nn.GroupNorm:
    """Create group normalization for `width` channels, a multiple of `NUM_GROUPS`."""
    return nn.GroupNorm(NUM_GROUPS, width)


def make_downsample(in_channels: int, out_channels: int) -> nn.Module:
    """Create a convolution that halves the height and width."""
    return nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1)


def make_upsample(in_channels: int, out_channels: int) -> nn.Module:
    """Create nearest-neighbor upsampling by 2, followed by a convolution."""
    return nn.Sequential(
        nn.Upsample(scale_factor=2), nn.Conv2d(in_channels, out_channels, 3, padding=1)
    )


class TimeEmbedding(nn.Module):
    """Embeds times (B, 1, 1, 1) as (B, width), with random Fourier features and an MLP."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 16 * torch.randn(64))
        self.mlp = nn.Sequential(
            nn.Linear(128, width), nn.GELU(), nn.Linear(width, width), nn.SiLU()
        )

    def forward(self, time: Tensor) -> Tensor:
        angles = 2 * math.pi * self.frequencies * time.view(-1, 1).log() / 4
        return self.mlp(torch.cat([angles.sin(), angles.cos()], 1))


class WeightStandardizedConv(nn.Conv2d):
    """A 3 x 3 convolution whose filters are standardized to zero mean and unit variance."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, maps: Tensor) -> Tensor:
        weight = F.layer_norm(self.weight, self.weight.shape[1:])
        return F.conv2d(maps, weight, self.bias, padding=1)


class ResidualBlock(nn.Module):
    """Two convolutions. With `time_width`, a time embedding modulates the first one's output."""

    def __init__(self, in_channels: int, out_channels: int, time_width: int | None = None) -> None:
        super().__init__()
        self.first = nn.Sequential(
            WeightStandardizedConv(in_channels, out_channels), make_norm(out_channels)
        )
        self.modulation = nn.Linear(time_width, 2 * out_channels) if time_width else None
        self.second = nn.Sequential(
            nn.SiLU(),
            WeightStandardizedConv(out_channels, out_channels),
            make_norm(out_channels),
            nn.SiLU(),
        )
        self.skip = (
            nn.Identity()
            if in_channels == out_channels
            else nn.Conv2d(in_channels, out_channels, 1)
        )

    def forward(self, maps: Tensor, time_embedding: Tensor | None = None) -> Tensor:
        hidden = self.first(maps)
        if self.modulation is not None:
            scale, shift = self.modulation(time_embedding)[..., None, None].chunk(2, 1)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return self.skip(maps) + self.second(hidden)


class SelfAttention(nn.Module):
    """Self-attention over all positions: linear attention if `is_linear`, and otherwise exact."""

    NUM_HEADS = 4

    def __init__(self, width: int, is_linear: bool) -> None:
        super().__init__()
        inner_width = min(width, 128)
        self.is_linear = is_linear
        self.project = nn.Sequential(
            make_norm(width), nn.Conv2d(width, 3 * inner_width, 1, bias=False)
        )
        self.output = nn.Conv2d(inner_width, width, 1)

    def forward(self, maps: Tensor) -> Tensor:
        projected = self.project(maps).flatten(2).unflatten(1, (3, self.NUM_HEADS, -1))
        queries, keys, values = projected.unbind(1)
        if self.is_linear:
            attended = values @ keys.softmax(-1).mT @ queries.softmax(-2)
        else:
            tokens = (tensor.mT.contiguous() for tensor in (queries, keys, values))
            attended = F.scaled_dot_product_attention(*tokens).mT
        return maps + self.output(attended.flatten(1, 2).unflatten(2, maps.shape[-2:]))


class ImageFusion(nn.Module):
    """Merges image features by a pointwise convolution, then by cross-attention after pooling."""

    NUM_HEADS = 8

    def __init__(self, width: int, pool_size: int) -> None:
        super().__init__()
        self.pool_size = pool_size
        self.local = nn.Conv2d(2 * width, width, 1)
        self.norm = make_norm(width)
        self.queries = nn.Linear(width, width)
        self.keys_and_values = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, maps: Tensor, image_features: Tensor) -> Tensor:
        maps = self.norm(maps + self.local(torch.cat([maps, image_features], 1)))
        query_maps, key_maps = (
            F.avg_pool2d(tensor, self.pool_size).permute(0, 2, 3, 1)
            for tensor in (image_features, maps)
        )
        queries, keys, values = (
            tensor.flatten(1, 2).unflatten(2, (self.NUM_HEADS, -1)).transpose(1, 2)
            for tensor in (self.queries(query_maps), *self.keys_and_values(key_maps).chunk(2, -1))
        )
        attended = F.scaled_dot_product_attention(queries, keys, values)
        attended = attended.transpose(1, 2).reshape(query_maps.shape)
        attended = (attended + self.mlp(attended)).permute(0, 3, 1, 2)
        return maps + F.interpolate(attended, maps.shape[-2:], mode="bilinear")


class FourierFilter(nn.Module):
    """A learned complex gain per channel and frequency of a `size` x `size` feature map."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.prepare = nn.Sequential(make_norm(width), nn.Conv2d(width, width, 3, padding=1))
        self.gains = nn.Parameter(0.02 * torch.randn(2, width, size, size // 2 + 1))

    def forward(self, maps: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(self.prepare(maps).float(), norm="ortho")
        gains = self.gains
        if gains.shape[-2:] != spectrum.shape[-2:]:
            # Shift before interpolating, so that adjacent rows are adjacent frequencies.
            centered = torch.fft.fftshift(gains, -2)
            centered = F.interpolate(centered, spectrum.shape[-2:], mode="bilinear")
            gains = torch.fft.ifftshift(centered, -2)
        filtered = spectrum * torch.complex(gains[0], gains[1])
        return maps + torch.fft.irfft2(filtered, maps.shape[-2:], norm="ortho")
