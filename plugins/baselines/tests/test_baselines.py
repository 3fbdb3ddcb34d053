"""The baseline detectors, and the import of their authors' checkpoints."""

import pytest
import segmentation_models_pytorch as smp
import torch
from edgekit_baselines.ldc import LDC
from edgekit_baselines.smp import SegmentationNetwork
from edgekit_baselines.teed import TEED
from kornia.models.dexined import DexiNed as KorniaDexiNed
from torch.nn import functional as F

from edgekit import EdgekitError
from edgekit.config.model import ModelConfig
from edgekit.models.importing import build_imported_model
from edgekit.models.model import Model
from edgekit.testing import check_detector

BGR_MEAN = torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)


def import_model(weights, name, **options):
    return build_imported_model(weights, ModelConfig(detector={"name": name, **options}), "File")


class AuthorsNetwork:
    """LDC or TEED as functions of weights with the authors' keys, which are drawn on first use."""

    def __init__(self, is_ldc):
        self.is_ldc, self.weights = is_ldc, {}

    def get_weight(self, key, *shape, scale=0.1, offset=0):
        return self.weights.setdefault(key, offset + scale * (2 * torch.rand(shape) - 1))

    def apply_activation(self, x):
        return x.relu() if self.is_ldc else x * torch.tanh(torch.log(1 + torch.sigmoid(x)))

    def apply_convolution(self, x, name, width, size, norm=None, **options):
        fan_in = x.shape[1] // options.get("groups", 1)
        scale = 0.004 if name == "block_1.conv1" else 2 / (size * fan_in**0.5)
        weight = self.get_weight(f"{name}.weight", width, fan_in, size, size, scale=scale)
        x = F.conv2d(x, weight, self.get_weight(f"{name}.bias", width), **options)
        if not (norm and self.is_ldc):
            return x
        offsets = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        statistics = (
            self.get_weight(f"{norm}.{key}", width, offset=offset)
            for key, offset in offsets.items()
        )
        return F.batch_norm(x, *statistics)

    def project(self, x, name, width, stride):
        return self.apply_convolution(x, f"{name}.conv", width, 1, f"{name}.bn", stride=stride)

    def run_block(self, x, name, width, stride):
        x = self.apply_convolution(
            x, f"{name}.conv1", width, 3, f"{name}.bn1", stride=stride, padding=1
        )
        return self.apply_convolution(
            self.apply_activation(x), f"{name}.conv2", width, 3, f"{name}.bn2", padding=1
        )

    def run_dense_block(self, x, skip, name, layer_count):
        width = skip.shape[1]
        for layer in (f"{name}.denselayer{index + 1}" for index in range(layer_count)):
            x = self.apply_activation(x)
            x = self.apply_convolution(x, f"{layer}.conv1", width, 3, f"{layer}.norm1", padding=2)
            x = self.apply_convolution(
                self.apply_activation(x), f"{layer}.conv2", width, 3, f"{layer}.norm2"
            )
            x = 0.5 * (x + skip)
        return x

    def upsample(self, x, name, widths, size, padding):
        for index, width in enumerate(widths):
            x = self.apply_activation(
                self.apply_convolution(x, f"{name}.features.{3 * index}", width, 1)
            )
            layer = f"{name}.features.{3 * index + 2}"
            weight = self.get_weight(f"{layer}.weight", width, width, size, size, scale=1 / size)
            x = F.conv_transpose2d(x, weight, self.get_weight(f"{layer}.bias", width), 2, padding)
        return x

    def __call__(self, images):
        first = self.apply_activation(
            self.run_block(255 * images.flip(1) - BGR_MEAN, "block_1", 16, 2)
        )
        second = self.run_block(first, "block_2", 32, 1)
        pooled = F.max_pool2d(second, 3, 2, 1)
        third_input = pooled + self.project(first, "side_1", 32, 2)
        skip = self.project(pooled, "pre_dense_3", 64 if self.is_ldc else 48, 1)
        third = self.run_dense_block(third_input, skip, "dblock_3", 2 if self.is_ldc else 1)
        sides = [
            self.upsample(first, "up_block_1", [1], 2, 0),
            self.upsample(second, "up_block_2", [1], 2, 0),
            self.upsample(third, "up_block_3", [16, 1], 4, 1),
        ]
        if not self.is_ldc:
            x = self.apply_activation(torch.cat(sides, 1))
            x = self.apply_convolution(x, "block_cat.DWconv1", 24, 3, padding=1, groups=3)
            x = x + self.apply_convolution(
                self.apply_activation(x), "block_cat.DWconv2", 24, 3, padding=1, groups=24
            )
            return [*sides, self.apply_activation(x.sum(1, keepdim=True))]
        third_pooled = F.max_pool2d(third, 3, 2, 1)
        skip = third_pooled + self.project(pooled, "pre_dense_2", 64, 2)
        fourth_input = third_pooled + self.project(third_input, "side_2", 64, 2)
        skip = self.project(skip, "pre_dense_4", 96, 1)
        fourth = self.run_dense_block(fourth_input, skip, "dblock_4", 3)
        sides.append(self.upsample(fourth, "up_block_4", [16, 16, 1], 8, 3))
        x = self.apply_convolution(torch.cat(sides, 1), "block_cat.conv1", 32, 3, padding=1)
        affine = (self.get_weight(f"block_cat.norm_layer1.{key}", 32) for key in ("weight", "bias"))
        x = self.apply_convolution(
            F.group_norm(x, 4, *affine).relu(), "block_cat.conv3", 4, 3, padding=1
        )
        return [*sides, (torch.cat(sides, 1) * x.softmax(1)).sum(1, keepdim=True)]


@pytest.mark.parametrize(("name", "parameter_count"), [("ldc", 674_000), ("teed", 59_000)])
@torch.no_grad()
def test_authors_layout_gives_reference_outputs(name, parameter_count):
    torch.manual_seed(0)
    reference, images = AuthorsNetwork(name == "ldc"), torch.rand(2, 3, 24, 40)
    expected = reference(images)
    model = import_model(reference.weights, name)
    actual = model.detector.side_outputs(model.preprocess(images))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert round(sum(x.numel() for x in model.parameters()), -3) == parameter_count

    stretched = import_model(model.state_dict(), name, stretch=True)(images)[0]
    probabilities = expected[-1][0].sigmoid()
    probabilities -= probabilities.min()
    torch.testing.assert_close(stretched, probabilities / probabilities.max(), atol=1e-3, rtol=0)


@torch.no_grad()
def test_teed_background_is_zero():
    detector = TEED()
    torch.nn.init.zeros_(detector.fusion.expansion.weight)
    torch.nn.init.zeros_(detector.fusion.output.weight)
    torch.nn.init.zeros_(detector.fusion.expansion.bias)
    values = []
    for bias in torch.linspace(-2, 0, 41):
        detector.fusion.output.bias.fill_(bias / 24)
        values.append(detector.predict(torch.zeros(1, 3, 4, 4)).min())
    assert 0 <= min(values) < 0.5 / 255


@torch.no_grad()
def test_dexined_equals_kornia_on_authors_input():
    network, images = KorniaDexiNed(pretrained=False).eval(), torch.rand(1, 3, 16, 32)
    expected = network(255 * images.flip(1) - BGR_MEAN)
    model = import_model(network.state_dict(), "dexined")
    torch.testing.assert_close(
        model.detector(model.preprocess(images)), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("detector_class", [LDC, TEED])
def test_detector_passes_interface_checks(detector_class):
    detector = detector_class()
    detector.exportable = False  # An export takes several seconds.
    check_detector(detector)


@pytest.mark.parametrize("architecture", sorted(smp.MODEL_ARCHITECTURES_MAPPING.keys() - {"dpt"}))
@torch.no_grad()
def test_every_architecture_predicts_any_size(architecture):
    detector = SegmentationNetwork(architecture, "tu-test_resnet", in_channels=4, num_classes=2)
    for size in (1, 1), (33, 70):
        assert Model(detector).eval()(torch.rand(1, 4, *size)).shape == (1, 2, *size)


@torch.no_grad()
def test_smp_state_dict_is_imported_with_normalization():
    arguments = {"decoder_segmentation_channels": 32, "decoder_pyramid_channels": 8}
    network = smp.FPN("tu-test_resnet", encoder_weights=None, **arguments).eval()
    options = {"architecture": "FPN", "encoder": "tu-test_resnet", "arguments": arguments}
    model = import_model(network.state_dict(), "smp", mean=[0] * 3, std=[1] * 3, **options)
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(model(images), network(images).sigmoid())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "unett"}, "Did you mean 'unet'"),
        ({"encoder": "resnet19"}, "detector.encoder"),
        ({"encoder": "tu-local-dir:resnet18"}, "detector.encoder"),
        ({"arguments": {"decoder_chanels": [8]}}, "Did you mean 'decoder_channels'"),
        ({"arguments": {"activation": "sigmoid"}}, "cannot set 'activation'"),
        ({"encoder": "tu-test_resnet", "arguments": {"encoder_depth": 3}}, "cannot build"),
    ],
)
def test_invalid_smp_options_are_rejected(options, message):
    with pytest.raises(EdgekitError, match=message):
        SegmentationNetwork(**options)
