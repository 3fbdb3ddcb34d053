"""Holistically-nested edge detection (Xie and Tu, ICCV 2015) on any timm backbone."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit import Detector
from edgekit.detectors.backbone import Backbone


class HED(Detector):
    """One side output per backbone level, and their learned fusion.

    The typed keyword arguments are the options in a recipe's `detector` section, except for
    `in_channels` and `num_classes`, which edgekit passes.

    Args:
        backbone: The name of a timm model.
        levels: The maximum number of backbone levels.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        in_channels: C, the number of image channels.
        num_classes: K, the number of output maps.
    """

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        levels: int = 5,
        pretrained: bool = True,
        in_channels: int = 3,
        num_classes: int = 1,
    ) -> None:
        super().__init__()
        self.pretrained, self.in_channels, self.num_classes = pretrained, in_channels, num_classes
        self.backbone = Backbone(backbone, in_channels=in_channels, levels=levels)
        self.sides = nn.ModuleList(
            nn.Conv2d(channels, num_classes, 1) for channels in self.backbone.channels
        )
        # One group per class, so that each class fuses only its own side outputs.
        self.fuse = nn.Conv2d(len(self.sides) * num_classes, num_classes, 1, groups=num_classes)
        nn.init.constant_(self.fuse.weight, 1 / len(self.sides))
        # edgekit normalizes and pads the images according to these attributes.
        self.mean, self.std = self.backbone.mean, self.backbone.std
        self.size_multiple = self.backbone.strides[-1]

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, C, H, W) to logits (B, K, H, W). Only this method is required."""
        return self.side_outputs(images)[-1]

    def side_outputs(self, images: Tensor) -> list[Tensor]:
        """Return every logit map that the loss is applied to, with the fused map last."""
        side_logits = [
            F.interpolate(layer(features), images.shape[-2:], mode="bilinear")
            for layer, features in zip(self.sides, self.backbone(images), strict=True)
        ]
        return [*side_logits, self.fuse(torch.stack(side_logits, 2).flatten(1, 2))]

    def load_pretrained(self) -> None:
        """Download the weights here, not in the constructor, so that checkpoints load offline."""
        if self.pretrained:
            self.backbone.load_pretrained()

    def pretrained_parameters(self) -> Iterable[nn.Parameter]:
        """Return the parameters whose learning rate is `optimizer.backbone_lr`."""
        return self.backbone.parameters() if self.pretrained else ()
