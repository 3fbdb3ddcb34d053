"""The small network that converts a thick probability map to a crisp one."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit._utils.precision import use_full_precision
from edgekit.config.matched import DEFAULT_MATCHED, HeadConfig

_INITIAL_LOGIT = -4.0  # A low initial output leaves few candidates to match in the first steps.


class MatchEDHead(nn.Module):
    """Map a detector's probabilities (B, 1, H, W) to crisp logits of the same shape.

    Construct it together with the detector, before DDP wraps the model and before the optimizer
    is created.

    Args:
        widths: The number of output channels of each hidden layer.
        dilations: The dilation of each hidden layer.
        margin: The replicate padding that `predict` adds on each side, in pixels.
        separable: Whether to split each inner convolution into a depthwise and a pointwise one,
            which costs about a fifth as much.

    Attributes:
        attached: Whether the head is in use. `AttachHead` sets it, and the state dict stores it.
        context: The radius of the receptive field, in pixels.
    """

    def __init__(
        self,
        widths: Sequence[int] = DEFAULT_MATCHED.widths,
        dilations: Sequence[int] = DEFAULT_MATCHED.dilations,
        margin: int = DEFAULT_MATCHED.margin,
        separable: bool = DEFAULT_MATCHED.separable,
    ):
        super().__init__()
        layers: list[nn.Module] = []
        for in_channels, out_channels, dilation in zip(
            (1, *widths[:-1]), widths, dilations, strict=True
        ):
            make_conv = partial(nn.Conv2d, kernel_size=3, padding=dilation, dilation=dilation)
            if separable and layers:
                layers.append(make_conv(in_channels, in_channels, groups=in_channels, bias=False))
                layers.append(nn.Conv2d(in_channels, out_channels, 1))
            else:
                layers.append(make_conv(in_channels, out_channels))
            layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
        output_layer = nn.Conv2d(widths[-1], 1, 3, padding=1)
        output_layer.bias = nn.Parameter(torch.tensor([_INITIAL_LOGIT]))
        self.layers = nn.Sequential(*layers, output_layer)
        self.shape = HeadConfig(
            widths=tuple(widths), dilations=tuple(dilations), separable=separable, margin=margin
        )
        self.context = sum(dilations) + 1
        self.attached = False

    def forward(self, probabilities: Tensor) -> Tensor:
        """Compute float32 logits (B, 1, H, W) from probabilities (B, 1, H, W) in [0, 1]."""
        # Half precision would round away the maximum of a ridge, which the head must locate.
        device = probabilities.device
        with torch.autocast(device.type, enabled=False), use_full_precision(device):
            return self.layers(probabilities.float())

    def predict(self, probabilities: Tensor) -> Tensor:
        """Compute crisp probabilities, with `margin` pixels of replicate padding.

        The convolutions' zero padding resembles the end of a line, so without a margin lines
        would stop before the image border.

        Args:
            probabilities: (B, 1, H, W) in [0, 1].

        Returns:
            float32 (B, 1, H, W) in [0, 1].
        """
        if not (margin := self.shape.margin):
            return torch.sigmoid(self(probabilities))
        logits = self(F.pad(probabilities, [margin] * 4, mode="replicate"))
        return torch.sigmoid(logits[..., margin:-margin, margin:-margin])

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.attached)

    def set_extra_state(self, state: Tensor) -> None:
        self.attached = bool(state)
