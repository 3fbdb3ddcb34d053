"""Pixel difference convolutions, in which each weight multiplies the difference of two pixels."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from edgekit.detectors.layers import is_onednn_path

type ConvType = Literal["central", "angular", "radial", "plain"]
type Offset = tuple[int, int]

_OFFSETS = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)]
_CLOCKWISE_OFFSETS = [_OFFSETS[index] for index in (1, 2, 5, 0, 4, 8, 3, 6, 7)]
_DIRECTIONS = [(0, 0), *(offset for offset in _OFFSETS if offset != (0, 0))]

# For each of the nine weights, the offsets of the added pixel and of the subtracted pixel.
_PIXEL_PAIRS: dict[ConvType, list[tuple[Offset, Offset]]] = {
    "central": [(offset, (0, 0)) for offset in _OFFSETS],
    "angular": list(zip(_OFFSETS, _CLOCKWISE_OFFSETS, strict=True)),
    "radial": [((2 * row, 2 * column), (row, column)) for row, column in _DIRECTIONS],
}


def find_unused_weight(conv_type: ConvType) -> int | None:
    """Return the flat index of the weight that subtracts a pixel from itself, if there is one."""
    pairs = enumerate(_PIXEL_PAIRS.get(conv_type, ()))
    return next((index for index, (added, subtracted) in pairs if added == subtracted), None)


def make_conv(
    conv_type: ConvType, in_channels: int, out_channels: int, groups: int = 1
) -> nn.Module:
    """Create a size-preserving convolution of `conv_type`, with 3 x 3 weights and no bias."""
    if conv_type == "plain":
        return nn.Conv2d(in_channels, out_channels, 3, padding=1, groups=groups, bias=False)
    return PixelDifferenceConv(conv_type, in_channels, out_channels, groups)


class PixelDifferenceConv(nn.Module):
    """A pixel difference convolution, computed as the equivalent plain convolution.

    Attributes:
        weight: (out_channels, in_channels / groups, 3, 3), one weight per pixel pair.
        taps: (9, size, size), the plain kernel that corresponds to each of the nine weights.
    """

    taps: Tensor

    def __init__(
        self, conv_type: ConvType, in_channels: int, out_channels: int, groups: int
    ) -> None:
        super().__init__()
        self.groups = groups
        self.radius = radius = 2 if conv_type == "radial" else 1
        self.weight = nn.Conv2d(in_channels, out_channels, 3, groups=groups, bias=False).weight
        taps = torch.zeros(9, 2 * radius + 1, 2 * radius + 1)
        for tap, pair in zip(taps, _PIXEL_PAIRS[conv_type], strict=True):
            for sign, (row, column) in zip((1, -1), pair, strict=True):
                tap[radius + row, radius + column] += sign
        self.register_buffer("taps", taps, persistent=False)

    def compute_kernel(self) -> Tensor:
        """Return the equivalent plain kernel: 5 x 5 if radial, and 3 x 3 otherwise."""
        # In a matrix product, autocast and TF32 would round the weights before subtracting them.
        return (self.weight.flatten(2)[..., None, None] * self.taps).sum(2)

    def forward(self, maps: Tensor) -> Tensor:
        kernel = self.compute_kernel()
        if self.radius == 2 and self.groups > 1 and is_onednn_path(maps):
            return _DepthwiseConv5x5.apply(maps, kernel.to(maps.dtype))
        return F.conv2d(maps, kernel, padding=self.radius, groups=self.groups)

    def to_plain_conv(self) -> nn.Conv2d:
        """Return an equivalent `nn.Conv2d` with the kernel precomputed."""
        kernel = self.compute_kernel().detach()
        out_channels, group_channels, kernel_size, _ = kernel.shape
        convolution = nn.Conv2d(
            group_channels * self.groups,
            out_channels,
            kernel_size,
            padding=self.radius,
            groups=self.groups,
            bias=False,
            device="meta",
        )
        convolution.weight = nn.Parameter(kernel, self.weight.requires_grad)
        return convolution


class _DepthwiseConv5x5(torch.autograd.Function):
    """A depthwise 5 x 5 convolution with a faster CPU backward pass.

    oneDNN's weight gradient is ten times slower for kernels wider than three columns, so it is
    assembled from the gradients of the left three and the right three columns.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernel)
        return F.conv2d(maps, kernel, padding=2, groups=len(kernel))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, kernel = ctx.saved_tensors
        channels = len(kernel)
        left, right = (
            conv2d_weight(
                F.pad(maps, padding), (channels, 1, 5, 3), gradient, padding=(2, 0), groups=channels
            )
            for padding in ((2, 0), (0, 2))
        )
        return (
            F.conv2d(gradient, kernel.flip(2, 3), padding=2, groups=channels),
            torch.cat([left, right[..., 1:]], -1),
        )
