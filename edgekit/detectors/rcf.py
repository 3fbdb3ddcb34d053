"""RCF: Liu et al., "Richer Convolutional Features for Edge Detection", CVPR 2017."""

from collections.abc import Sequence
from typing import override

from pydantic import PositiveInt
from torch import Tensor, nn

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.tasks import TASKS, TaskName
from edgekit.detectors.backbone import Backbone, BackboneDetector
from edgekit.detectors.layers import (
    Fusion,
    PointwiseConv,
    initialize_normal,
    make_score_layer,
    resize_like,
)
from edgekit.errors import EdgekitError
from edgekit.losses import Loss
from edgekit.losses.cross_entropy import BalancedCrossEntropy


class RCF(BackboneDetector):
    """A VGG in which every convolution contributes to the side output of its stage.

    Args:
        backbone: The timm name of a VGG.
        pretrained: Whether a new run starts from the backbone's pretrained weights.
        width: The number of channels that each convolution's output is projected to.
        in_channels: The number of image channels.
        num_classes: The number of output maps.

    Raises:
        EdgekitError: If `backbone` is not a VGG.
    """

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        pretrained: bool = True,
        width: PositiveInt = 21,
        in_channels: PositiveInt = RGB_CHANNELS,
        num_classes: PositiveInt = 1,
    ) -> None:
        if not backbone.startswith("vgg"):
            raise EdgekitError(
                f"RCF requires a VGG backbone, such as 'vgg16.tv_in1k', got {backbone!r}."
            )
        super().__init__(
            Backbone(backbone, in_channels=in_channels, levels=5, output_stride=8), pretrained
        )
        self.num_classes = num_classes
        self.lateral = nn.ModuleList(
            initialize_normal(PointwiseConv(layer.out_channels, width), 0.01)
            for layer in self.backbone.features.children()
            if isinstance(layer, nn.Conv2d)
        )
        self.scores = nn.ModuleList(
            make_score_layer(width, num_classes) for _ in self.backbone.channels
        )
        self.fusion = Fusion(len(self.scores), num_classes)

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.side_outputs(images)[-1]

    @override
    def side_outputs(self, images: Tensor) -> Sequence[Tensor]:
        maps, projections = images, iter(self.lateral)
        stage_features: list[list[Tensor]] = [[]]
        for layer in self.backbone.features.children():
            maps = layer(maps)
            if isinstance(layer, nn.ReLU):
                stage_features[-1].append(next(projections)(maps))
            elif isinstance(layer, nn.MaxPool2d):
                stage_features.append([])
        side_logits = [
            resize_like(score(sum(features)).float(), images)
            for score, features in zip(self.scores, stage_features, strict=True)
        ]
        return [*side_logits, self.fusion(side_logits)]

    @override
    def default_loss(self, task: TaskName) -> Loss:
        if not TASKS[task].is_thin:
            return super().default_loss(task)
        return BalancedCrossEntropy(negative_weight=1.1, agreement=0.5)
