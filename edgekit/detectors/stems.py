"""Adapting the layers of an RGB detector that read the image to another number of channels."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.detectors.base import Detector
from edgekit.detectors.normalization import Renormalize


def adapt_stem(weight: Tensor, in_channels: int) -> Tensor:
    """Convert the weight (N, 3, h, w) of a convolution on RGB to (N, `in_channels`, h, w).

    A band other than the colors gets the sum of the RGB kernels, so a step in it looks like a step
    in brightness. Such bands are assumed to be uncorrelated, and keep their total variance. With
    more than three channels, they and the colors each contribute half.

    >>> adapt_stem(torch.tensor([1.0, 2, 3]).view(1, 3, 1, 1), 4).flatten().tolist()
    [0.5, 1.0, 1.5, 3.0]
    """
    has_colors = in_channels > RGB_CHANNELS
    band_count = in_channels - RGB_CHANNELS if has_colors else in_channels
    bands = weight.sum(1, keepdim=True).repeat(1, band_count, 1, 1) / math.sqrt(band_count)
    return torch.cat([weight, bands], 1) / 2 if has_colors else bands


def adapt_rgb_weights(rgb_weights: Mapping[str, Any], detector: Detector) -> dict[str, Any]:
    """Convert the state dict of an RGB detector for `detector`, which takes other channels.

    Normalizations, and tensors of another shape that are not a stem, keep the values of `detector`.
    """
    weights = dict(rgb_weights)
    for name, target in detector.state_dict().items():
        source = weights.get(name)
        if isinstance(source, Tensor) and source.shape != target.shape:
            is_stem = source.ndim == 4 and source.shape[1] == RGB_CHANNELS
            adapted = adapt_stem(source, detector.in_channels) if is_stem else target
            weights[name] = adapted if adapted.shape == target.shape else target
    for name, module in detector.named_modules():
        if isinstance(module, Renormalize):
            weights |= module.state_dict(prefix=f"{name}.")
    return weights
