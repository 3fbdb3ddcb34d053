"""A reference PiDiNet with the authors' structure: the test oracle and the timing baseline.

It shares no code with edgekit, uses the keys of the official checkpoints, and runs eagerly in
float32 and torch's default memory layout.
"""

import torch
from torch import nn
from torch.nn import functional as F

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def compute_plain_kernel(conv_type, weight):
    flat_weight = weight.flatten(2)
    if conv_type == "A":
        return (flat_weight - flat_weight[..., [3, 0, 1, 6, 4, 2, 7, 8, 5]]).view_as(weight)
    if conv_type == "C":
        kernel = flat_weight.clone()
        kernel[..., 4] = flat_weight[..., 4] - flat_weight.sum(-1)
        return kernel.view_as(weight)
    if conv_type == "R":
        kernel = flat_weight.new_zeros(*flat_weight.shape[:2], 25)
        kernel[..., [0, 2, 4, 10, 14, 20, 22, 24]] = flat_weight[..., 1:]
        kernel[..., [6, 7, 8, 11, 13, 16, 17, 18]] = -flat_weight[..., 1:]
        return kernel.view(*flat_weight.shape[:2], 5, 5)
    return weight


class PDC(nn.Conv2d):
    def __init__(self, conv_type, in_channels, out_channels, groups=1):
        super().__init__(in_channels, out_channels, 3, groups=groups, bias=False)
        self.conv_type = conv_type

    def forward(self, x):
        kernel = compute_plain_kernel(self.conv_type, self.weight)
        return F.conv2d(x, kernel, padding=kernel.shape[-1] // 2, groups=self.groups)


class Block(nn.Module):
    def __init__(self, conv_type, in_channels, out_channels, downsample):
        super().__init__()
        self.conv1 = PDC(conv_type, in_channels, in_channels, groups=in_channels)
        self.conv2 = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1) if downsample else None

    def forward(self, x):
        if self.shortcut:
            x = F.max_pool2d(x, 2)
        y = self.conv2(F.relu(self.conv1(x)))
        return y + (self.shortcut(x) if self.shortcut else x)


class CDCM(nn.Module):
    def __init__(self, in_channels, side_width):
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, side_width, 1)
        for number, dilation in enumerate((5, 7, 9, 11), 1):
            self.add_module(
                f"conv2_{number}",
                nn.Conv2d(
                    side_width, side_width, 3, padding=dilation, dilation=dilation, bias=False
                ),
            )

    def forward(self, x):
        projected = self.conv1(F.relu(x))
        return (
            self.conv2_1(projected)
            + self.conv2_2(projected)
            + self.conv2_3(projected)
            + self.conv2_4(projected)
        )


class CSAM(nn.Module):
    def __init__(self, side_width):
        super().__init__()
        self.conv1 = nn.Conv2d(side_width, 4, 1)
        self.conv2 = nn.Conv2d(4, 1, 3, padding=1, bias=False)

    def forward(self, x):
        return x * torch.sigmoid(self.conv2(self.conv1(F.relu(x))))


class OfficialPiDiNet(nn.Module):
    """Maps normalized images to five probability maps, the fused one last.

    `side_width=None` gives a light ("-l") model.
    """

    def __init__(self, base_width=60, side_width=24, conv_types="CARV"):
        super().__init__()
        widths = [base_width, 2 * base_width, 4 * base_width, 4 * base_width]
        self.init_block = PDC(conv_types[0], 3, base_width)
        self.stages, in_channels = [], base_width
        for stage, width in enumerate(widths, 1):
            self.stages.append([])
            for block, conv_type in enumerate(conv_types[1:] if stage == 1 else conv_types, 1):
                self.stages[-1].append(f"block{stage}_{block}")
                self.add_module(
                    f"block{stage}_{block}",
                    Block(conv_type, in_channels, width, stage > 1 and block == 1),
                )
                in_channels = width
        self.dilations = nn.ModuleList(
            CDCM(width, side_width) if side_width else nn.Identity() for width in widths
        )
        self.attentions = nn.ModuleList(
            CSAM(side_width) if side_width else nn.Identity() for _ in widths
        )
        self.conv_reduces = nn.ModuleList(
            nn.ModuleDict({"conv": nn.Conv2d(side_width or width, 1, 1)}) for width in widths
        )
        self.classifier = nn.Conv2d(4, 1, 1)

    def forward(self, images):
        x, side_logits = self.init_block(images), []
        for i, names in enumerate(self.stages):
            for name in names:
                x = getattr(self, name)(x)
            logits = self.conv_reduces[i].conv(self.attentions[i](self.dilations[i](x)))
            side_logits.append(F.interpolate(logits, images.shape[2:], mode="bilinear"))
        return [
            torch.sigmoid(logit)
            for logit in (*side_logits, self.classifier(torch.cat(side_logits, 1)))
        ]

    def load(self, path):
        state = torch.load(path, weights_only=True)["state_dict"]
        self.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
        return self.eval()

    def fold(self):
        for module in self.modules():
            if isinstance(module, PDC):
                module.weight = nn.Parameter(
                    compute_plain_kernel(module.conv_type, module.weight.detach())
                )
                module.conv_type = "V"
        return self


def compute_official_loss(outputs, votes, agreement=0.3, negative_weight=1.1):
    """Return the loss of one image's five probability maps, given the annotator fractions."""
    total = 0
    for probabilities in outputs:
        positive, negative = votes >= agreement, votes == 0
        pixel_count = positive.sum() + negative.sum()
        weights = (
            positive * negative.sum() + negative * negative_weight * positive.sum()
        ) / pixel_count
        total += F.binary_cross_entropy(
            probabilities, positive.to(votes.dtype), weights.to(votes.dtype), reduction="sum"
        )
    return total
