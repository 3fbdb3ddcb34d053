"""Layers and helpers that several detectors share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def resize_like(maps: Tensor, reference: Tensor) -> Tensor:
    """Resize `maps` (B, C, h, w) bilinearly to the height and width of `reference`."""
    if torch.compiler.is_exporting():  # ONNX Runtime is much faster with a constant scale factor.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        if all(statically_known_true(reference.shape[i] == 2 * maps.shape[i]) for i in (-2, -1)):
            return upsample_2x(maps)
    return F.interpolate(maps, reference.shape[-2:], mode="bilinear", align_corners=False)


def upsample_2x(maps: Tensor) -> Tensor:
    """Resize `maps` (B, C, h, w) bilinearly to (B, C, 2h, 2w)."""
    return F.interpolate(maps, scale_factor=2.0, mode="bilinear", align_corners=False)


class _PaddedPatchConv(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        bottom, right = (stride - 1 for stride in self.stride)
        return super().forward(F.pad(maps, (0, right, 0, bottom), mode="replicate"))


def pad_partial_patches(network: nn.Module, size_multiple: int) -> None:
    """Make patch-merging convolutions pad a final, partial patch instead of dropping it.

    Args:
        network: Modified in place. Its state dict is unchanged.
        size_multiple: The input size is a multiple of this, so only layers with a larger
            cumulative stride are changed.
    """
    stride = 1
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.kernel_size == layer.stride != (1, 1):
            stride *= layer.stride[0]
            if stride > size_multiple:
                layer.__class__ = _PaddedPatchConv


def is_onednn_path(maps: Tensor) -> bool:
    """Return whether `maps` is processed by eager CPU kernels that can dispatch to oneDNN."""
    return (
        maps.is_cpu and not torch.compiler.is_compiling() and torch.backends.mkldnn.is_available()
    )


class PointwiseConv(nn.Conv2d):
    """A 1 x 1 convolution."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, maps: Tensor) -> Tensor:
        # Dilation has no effect on a 1 x 1 kernel, but it makes single-threaded torch dispatch to
        # oneDNN instead of a matrix product that can take twice as long.
        return F.conv2d(maps, self.weight, self.bias, dilation=2 if is_onednn_path(maps) else 1)


class Fusion(nn.Module):
    """HED's learned weighted sum of side outputs, for each class separately.

    It is initialized to their mean, and stays in float32 under autocast.
    """

    def __init__(self, side_count: int, num_classes: int = 1) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.weight = nn.Parameter(torch.full((side_count * num_classes, 1, 1), 1 / side_count))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, side_logits: Sequence[Tensor]) -> Tensor:
        """Fuse `side_count` logit maps (B, K, H, W) into one."""
        weighted = torch.cat(list(side_logits), 1) * self.weight
        if self.num_classes == 1:  # Exported single-class graphs keep 4-D tensors throughout.
            return weighted.sum(1, keepdim=True) + self.bias
        return weighted.unflatten(1, (-1, self.num_classes)).sum(1) + self.bias[:, None, None]


def initialize_normal(layer: nn.Conv2d, std: float) -> nn.Conv2d:
    """Initialize `layer` with weights from N(0, std^2) and a zero bias, and return it."""
    nn.init.normal_(layer.weight, std=std)
    return reset_bias(layer)


def reset_bias(layer: nn.Conv2d) -> nn.Conv2d:
    """Set the bias of `layer` to zero, and return the layer."""
    layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
    return layer


def make_score_layer(in_channels: int, num_classes: int) -> nn.Conv2d:
    """Create a 1 x 1 convolution from features to logits that are initially near zero."""
    return initialize_normal(PointwiseConv(in_channels, num_classes), 0.01)


class _Float32DepthwiseConv(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if not (is_onednn_path(maps) and torch.is_autocast_enabled("cpu")):
            return super().forward(maps)
        with torch.autocast("cpu", enabled=False):
            return super().forward(maps.float()).to(maps.dtype)


def keep_depthwise_in_float32(network: nn.Module) -> None:
    """Exempt 5 x 5 and strided depthwise convolutions from CPU autocast, in place.

    Their backward pass takes up to 30 times as long in bfloat16.
    """
    for layer in network.modules():
        is_depthwise = type(layer) is nn.Conv2d and 1 < layer.groups == layer.in_channels
        if is_depthwise and (layer.kernel_size == (5, 5) or layer.stride != (1, 1)):
            layer.__class__ = _Float32DepthwiseConv
