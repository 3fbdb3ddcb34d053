"""Inference-only rewrites that make a model faster without changing its output."""

import math
from collections.abc import Callable
from itertools import product
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

from edgekit.inference.backends.shipped_graphs import MIN_WEIGHT_MAGNITUDE
from edgekit.models.model import Model

_SIMD_CHANNELS = 16  # CPU convolution kernels compute this many output channels at once.


@torch.no_grad()
def fold_model(model: Model) -> Model:
    """Freeze `model`, and fold its kernels and batch normalization into convolutions, in place."""
    model.eval().requires_grad_(False)
    for weight in model.parameters():
        weight.masked_fill_(weight.abs() < MIN_WEIGHT_MAGNITUDE, 0)
    detector = model.detector
    detector.fold()
    side_length = detector.window.size if detector.window else 64
    generator = torch.Generator().manual_seed(0)
    noise = torch.rand(1, detector.in_channels, side_length, side_length, generator=generator)
    noise = noise.to(model.mean.device)
    _fold_batch_norms(detector.eval(), lambda: model.predict_raw(noise))
    if model.head:
        _fold_batch_norms(model.head, lambda: model.apply_head(noise[:, :1]))
    return model


class _BlockConv2d(nn.Conv2d):
    """A 3 x 3 convolution with 1 or 4 outputs that fills all SIMD lanes with a block of pixels."""

    def forward(self, features: Tensor) -> Tensor:
        side_length = math.isqrt(_SIMD_CHANNELS // self.out_channels)
        shifted_kernels = [
            F.pad(self.weight, (x, side_length - 1 - x, y, side_length - 1 - y))
            for y, x in product(range(side_length), repeat=2)
        ]
        weight = torch.stack(shifted_kernels, 1).flatten(0, 1)
        bias = cast(Tensor, self.bias)[:, None].expand(-1, side_length**2).flatten()
        # The padding adds one block before the image, and one after it for any remaining pixels.
        blocks = F.conv2d(features, weight, bias, stride=side_length, padding=side_length + 1)
        height, width = features.shape[-2:]
        return (
            F.pixel_shuffle(blocks, side_length)
            .narrow(-2, side_length, height)
            .narrow(-1, side_length, width)
        )


def convert_to_block_convolutions(network: nn.Module) -> None:
    """Convert the output convolutions of `network`, in place, to a form that is faster on a CPU."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or layer.bias is None or layer.padding_mode != "zeros":
            continue
        is_plain = {*layer.stride, *layer.dilation, *layer.padding, layer.groups} == {1}
        is_output_layer = layer.out_channels in (1, 4) and layer.in_channels >= _SIMD_CHANNELS
        if layer.kernel_size == (3, 3) and is_plain and is_output_layer:
            layer.__class__ = _BlockConv2d


def optimize_for_device(model: Model, device: str) -> Model:
    """Move a folded model to `device`, in the form and memory layout that are fastest there."""
    if device == "cpu":
        convert_to_block_convolutions(model)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        for layer in model.modules():
            if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1):
                # Dilation does not change a 1 x 1 convolution, but makes torch use oneDNN for it.
                layer.dilation = (2, 2)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fold_batch_norms(network: nn.Module, run_example: Callable[[], Tensor]) -> None:
    """Fold batch normalization into convolutions, and revert that if the example's output changes.

    It changes if, for example, the network also uses a convolution's output before normalization.
    """
    if not any(map(_is_foldable, network.modules())):
        return
    pairs, expected = _find_conv_norm_pairs(network, run_example)
    names = {module: name for name, module in network.named_modules()}
    for norm, convolution in pairs.items():
        network.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))
        network.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    try:
        is_equal = torch.allclose(run_example(), expected, rtol=2e-4, atol=1e-7)
    except AttributeError:  # The network reads an attribute of the removed normalization.
        is_equal = False
    if not is_equal:
        for module in (*pairs, *pairs.values()):
            network.set_submodule(names[module], module)


def _is_foldable(module: nn.Module) -> bool:
    """Accept plain batch normalization, and timm's, which ends in the activation `act`."""
    return (
        isinstance(module, nn.BatchNorm2d)
        and type(module).__name__ in ("BatchNorm2d", "BatchNormAct2d")
        and module.track_running_stats
    )


def _find_conv_norm_pairs(
    network: nn.Module, run_example: Callable[[], Tensor]
) -> tuple[dict[nn.BatchNorm2d, nn.Conv2d], Tensor]:
    """Return the convolution that directly feeds each normalization, and the example's output."""
    last_call: tuple[nn.Conv2d, Tensor] | None = None
    pairs = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_call
        if isinstance(module, nn.Conv2d):
            last_call = module, output
        elif isinstance(module, nn.BatchNorm2d) and last_call and inputs[0] is last_call[1]:
            pairs[module] = last_call[0]

    hooks = [
        module.register_forward_hook(record_call)
        for module in network.modules()
        if isinstance(module, nn.Conv2d) or _is_foldable(module)
    ]
    output = run_example()
    for hook in hooks:
        hook.remove()
    return pairs, output
