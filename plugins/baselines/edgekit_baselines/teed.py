"""TEED: Soria et al., "Tiny and Efficient Model for the Edge Detection Generalization", 2023."""

from torch import Tensor, nn

from edgekit_baselines.dense import DenseDetector, LayerTypes


class Smish(nn.Module):
    """The activation x tanh(ln(1 + sigmoid(x)))."""

    def forward(self, features: Tensor) -> Tensor:
        return features * features.sigmoid().log1p().tanh()


class DepthwiseFusion(nn.Module):
    """The sum over all channels of two depthwise convolutions of the side outputs."""

    def __init__(self, side_count: int, multiplier: int = 8) -> None:
        super().__init__()
        width = side_count * multiplier
        self.expansion = nn.Conv2d(side_count, width, 3, padding=1, groups=side_count)
        self.output = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.activation = Smish()

    def forward(self, sides: Tensor) -> Tensor:
        features = self.expansion(self.activation(sides))
        features = features + self.output(self.activation(features))
        return self.activation(features.sum(1, keepdim=True))


class TEED(DenseDetector):
    """Three blocks without normalization, with 59,000 parameters."""

    context = 32
    min_probability = 0.4378  # The last activation is never below -0.25.

    def __init__(self, stretch: bool = False) -> None:
        super().__init__(LayerTypes(nn.Identity, Smish), [(48, 1)], DepthwiseFusion(3), stretch)
