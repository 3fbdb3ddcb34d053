import pytest
import torch
from timm.layers import BatchNormAct2d, StdConv2d
from torch import nn

from edgekit import Detector
from edgekit.inference.backends.folding import fold_model, optimize_for_device
from tests.inference.toys import StridedDetector, build_model_with_head


class ConfigurableDetector(Detector):
    def __init__(self, connect, convolution=nn.Conv2d, norm=nn.BatchNorm2d):
        super().__init__()
        self.input_conv, self.norm = convolution(3, 4, 3, padding=1), norm(4)
        self.output_conv = nn.Conv2d(4, 1, 1)
        self.connect = connect

    def forward(self, images):
        return self.output_conv(self.connect(self, self.input_conv(images)))


def apply_norm(self, maps):
    return self.norm(maps)


@pytest.mark.parametrize(
    ("build_detector", "expected_norm_count"),
    [
        (StridedDetector, 0),
        (lambda: ConfigurableDetector(apply_norm, norm=BatchNormAct2d), 0),
        (lambda: ConfigurableDetector(apply_norm, convolution=StdConv2d), 1),
        (
            lambda: ConfigurableDetector(
                apply_norm, norm=lambda n: nn.BatchNorm2d(n, affine=False)
            ),
            0,
        ),
        (lambda: ConfigurableDetector(lambda self, maps: self.norm(maps) + maps), 1),
        (lambda: ConfigurableDetector(lambda self, maps: self.norm(maps.relu_())), 1),
        (lambda: ConfigurableDetector(lambda self, maps: self.norm(self.norm(maps))), 1),
        (
            lambda: ConfigurableDetector(
                lambda self, maps: self.norm(maps) * self.norm.weight.mean()
            ),
            1,
        ),
    ],
)
def test_batch_norm_is_folded_only_if_output_is_unchanged(build_detector, expected_norm_count):
    model, images = build_model_with_head(build_detector()), torch.rand(2, 3, 37, 50)
    expected = model(images)
    model = optimize_for_device(fold_model(model), "cpu")
    torch.testing.assert_close(model(images), expected, atol=1e-5, rtol=0)
    assert (
        sum(isinstance(module, nn.BatchNorm2d) for module in model.modules()) == expected_norm_count
    )
