import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgekit import EdgekitError
from edgekit.detectors.outline import Outline
from edgekit.testing import check_detector


def test_detector_passes_interface_checks():
    check_detector("outline", pretrained=False)


def test_context_equals_receptive_field_radius():
    network = Outline(pretrained=False).eval().double()
    for parameter in network.parameters():  # Positive weights keep every ReLU active.
        parameter.data.abs_().add_(1e-3)
    for module in network.modules():
        if isinstance(module, nn.MaxPool2d):
            module.forward = lambda maps: F.avg_pool2d(maps, 3, 2, 1)
    output_columns = torch.arange(192, 208)
    images = torch.ones(16, 3, 16, 400, dtype=torch.double, requires_grad=True)
    network(images)[torch.arange(16), 0, 8, output_columns].sum().backward()
    row, column = images.grad.abs().sum((1, 2)).nonzero().T
    assert (column - output_columns[row]).abs().max() == network.context


def test_more_widths_than_backbone_levels_are_rejected():
    with pytest.raises(EdgekitError, match="strides"):
        Outline(widths=(8,) * 6)


@pytest.mark.parametrize("backbone", ["convnext_atto", "resnet18"])
@torch.no_grad()
def test_smaller_size_multiple_changes_only_border(backbone):
    options = {"backbone": backbone, "widths": (4,) * 5, "pretrained": False, "margin": False}
    reference, network = Outline(**options).eval(), Outline(**options, size_multiple=8).eval()
    nn.init.normal_(reference.pixels.weight)
    network.load_state_dict(reference.state_dict())
    images = torch.rand(1, 3, 32, 704)
    torch.testing.assert_close(network(images), reference(images))
    for width in 680, 688, 696:
        actual = network(images[..., :width])
        assert actual.shape[-1] == width
        torch.testing.assert_close(actual[..., :256], reference(images)[..., :256])
