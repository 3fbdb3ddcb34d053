"""Canny's filter as a `Detector`, for the code that needs a torch module, such as the head."""

from typing import override

import torch
from torch import Tensor

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.detectors.base import Detector
from edgekit.errors import EdgekitError
from edgekit.geometry.canny import CannyFilter, LowRatio, Sigma


class Canny(Detector):
    """A detector without parameters. `CannyFilter` describes its options and its map."""

    exportable = False

    def __init__(
        self,
        sigma: Sigma = CannyFilter.sigma,
        low_ratio: LowRatio = CannyFilter.low_ratio,
        in_channels: int = RGB_CHANNELS,
    ) -> None:
        super().__init__()
        self.mean, self.std = (0.0,) * in_channels, (1.0,) * in_channels
        self.filter = CannyFilter(sigma, low_ratio)

    @override
    def forward(self, images: Tensor) -> Tensor:
        raise EdgekitError(
            "The detector 'canny' has no parameters to train. To train a head on it, run "
            "`edgekit train bsds500/crispen init=canny`."
        )

    @override
    def predict(self, images: Tensor) -> Tensor:
        if images.requires_grad and torch.is_grad_enabled():
            raise EdgekitError(
                "The detector 'canny' is not differentiable. Detach the images, or use a network "
                "such as `default`."
            )
        return torch.from_numpy(self.filter(images.float().numpy(force=True))).to(images.device)
