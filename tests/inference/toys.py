"""Small models with known behavior."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from edgekit import Detector
from edgekit.inference.backends.torch import TorchBackend
from edgekit.matched.head import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import Recipe

TINY_PIDINET = {"name": "pidinet", "size": "tiny", "light": True}


class StridedDetector(Detector):
    """Its output depends on the alignment of its stride, and on pixels up to `context` away."""

    size_multiple = 4
    context = 11

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(4),
            nn.Conv2d(4, 1, 3, padding=1),
        )

    def forward(self, images):
        return F.interpolate(self.layers(images), scale_factor=4, mode="bilinear")


def randomize_weights(network):
    """Set weights and statistics so that every layer affects the output, and attach any head."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
            if module.affine:
                module.bias.data.normal_(0, 0.2)
        elif isinstance(module, nn.Conv2d) and module.weight.abs().mean() < 0.01:
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if isinstance(module, MatchEDHead):
            module.attached = True
            for layer in module.layers if module.shape.separable else ():
                if isinstance(layer, nn.Conv2d):  # Twice the layers would attenuate the signal.
                    layer.weight.data *= 1.7
            module.layers[-1].bias.data.zero_()
            module.layers[-1].weight.data *= 10
    return network.eval()


def build_model_with_head(detector):
    return randomize_weights(Model(detector, MatchEDHead((4, 4), (1, 2))))


def make_checkpoint(detector=TINY_PIDINET, head=True, **recipe_keys):
    torch.manual_seed(0)
    matched = {"widths": [4, 4], "dilations": [1, 2]} if head else None
    recipe = Recipe.from_dict({"detector": detector, "matched": matched, **recipe_keys})
    model = randomize_weights(Model.from_config(recipe.to_model_config()))
    return Checkpoint(model.get_config(predict=recipe.predict), model.state_dict())


@torch.no_grad()
def predict_maps(model, images, scales=(1,), tile=None):
    return TorchBackend(model).compute_maps(images, scales, tile)


def make_image(height=24, width=31, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def to_tensor(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255
