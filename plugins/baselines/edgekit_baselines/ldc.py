"""LDC: Soria, Pomboza-Junez and Sappa, "LDC: Lightweight Dense CNN for Edge Detection", 2022."""

from typing import ClassVar

from torch import Tensor, nn

from edgekit_baselines.dense import DenseDetector, LayerTypes


class AttentionFusion(nn.Module):
    """The average of the side outputs under weights that are predicted for each pixel."""

    def __init__(self, side_count: int, width: int = 32) -> None:
        super().__init__()
        self.expansion = nn.Conv2d(side_count, width, 3, padding=1)
        self.norm = nn.GroupNorm(4, width)
        self.output = nn.Conv2d(width, side_count, 3, padding=1)

    def forward(self, sides: Tensor) -> Tensor:
        weights = self.output(self.norm(self.expansion(sides)).relu()).softmax(1)
        return (weights * sides).sum(1, keepdim=True)


class LDC(DenseDetector):
    """The four-block network of the authors' checkpoints, with 674,000 parameters."""

    published_metadata: ClassVar = {
        "d236d6bf": {
            "trained_on": ["biped: train and val"],
            "working_size": 960,
            "threshold": 0.53,
        },
        "0124eba5": {"trained_on": ["brind: train and val"], "working_size": 393},
        "63fcc128": {"trained_on": ["multicue: the authors' split"], "working_size": 960},
    }

    def __init__(self, stretch: bool = False) -> None:
        super().__init__(
            LayerTypes(nn.BatchNorm2d, nn.ReLU), [(64, 2), (96, 3)], AttentionFusion(4), stretch
        )
