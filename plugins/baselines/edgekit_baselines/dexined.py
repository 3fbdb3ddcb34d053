"""DexiNed: Soria et al., "Dense Extreme Inception Network for Edge Detection", 2023."""

from typing import override

from kornia.models.dexined import DexiNed as KorniaDexiNed
from torch import Tensor, nn

from edgekit_baselines.base import FusedSidesDetector


class DexiNed(FusedSidesDetector):
    """kornia's network, which has the layout of the authors' PyTorch checkpoint."""

    size_multiple = 16
    context = 384

    def __init__(self, stretch: bool = False) -> None:
        super().__init__(stretch)
        self.network = KorniaDexiNed(pretrained=False)
        for unused_layer in self.network.side_5, self.network.block_cat.bn:
            unused_layer.requires_grad_(False)  # They exist only to match the checkpoint's keys.

    @override
    def compute_sides(self, bgr_images: Tensor) -> list[Tensor]:
        return self.network.get_features(bgr_images)

    @override
    def get_fusion(self) -> nn.Module:
        return self.network.block_cat
