import numpy as np
import pytest
import torch
from PIL import Image

from edgekit.batch import Batch
from edgekit.config.model import ModelConfig
from edgekit.detectors.pidinet import PiDiNet
from edgekit.detectors.pidinet_kernels import PixelDifferenceConv
from edgekit.models.importing import build_imported_model, read_state_dict
from tests.official_pidinet import MEAN, STD, OfficialPiDiNet, compute_official_loss

# For each official file: the parameter count and the mean of the fused map.
OFFICIAL_STATISTICS = {
    "table5_pidinet": (710_149, 0.152581),
    "table5_pidinet-l": (611_289, 0.157879),
    "table5_pidinet-small": (183_763, 0.165846),
    "table5_pidinet-small-l": (158_949, 0.166910),
    "table5_pidinet-tiny": (84_477, 0.172651),
    "table5_pidinet-tiny-l": (73_369, 0.180503),
    "table5_baseline": (710_149, 0.143423),
    "table6_pidinet": (710_149, 0.074458),
    "table7_pidinet": (710_149, 0.109218),
}
# For each official file: the fused map at four pixels, then the means of the four side outputs.
OFFICIAL_VALUES = {
    "table5_pidinet": [
        0.818823,
        0.551829,
        0.00722,
        0.780573,
        0.196295,
        0.168068,
        0.154706,
        0.184471,
    ],
    "table5_pidinet-tiny-l": [
        0.577493,
        0.759636,
        0.019671,
        0.868714,
        0.285011,
        0.217323,
        0.19235,
        0.204293,
    ],
}


def import_network(weights, **options):
    config = ModelConfig(detector={"name": "pidinet", **options})
    return build_imported_model(weights, config, "The file").detector


@pytest.mark.parametrize("name", OFFICIAL_STATISTICS)
@torch.no_grad()
def test_official_weights_reproduce_official_outputs(shared_data, name):
    image = np.array(Image.open(shared_data / "bsds500/images/test/100007.jpg"))
    assert image.sum() == 79_585_362, "The expected values require a different JPEG decoder."
    images = (torch.from_numpy(image).permute(2, 0, 1)[None] / 255 - MEAN) / STD
    network = import_network(read_state_dict(shared_data / f"pidinet/weights/{name}.pth"))
    *sides, fused = (logits.sigmoid()[0, 0] for logits in network.side_outputs(images))
    parameter_count, fused_mean = OFFICIAL_STATISTICS[name]
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count
    assert fused.mean().item() == pytest.approx(fused_mean, abs=1e-5)
    if name in OFFICIAL_VALUES:
        actual = [*fused[[0, 41, 160, 320], [0, 204, 240, 480]], *(side.mean() for side in sides)]
        np.testing.assert_allclose(actual, OFFICIAL_VALUES[name], atol=1e-5)


def test_equivalent_kernels_match_worked_example():
    def compute_kernel(conv_type):
        layer = PixelDifferenceConv(conv_type, 1, 1, 1)
        layer.weight.data = torch.arange(1.0, 10).view(1, 1, 3, 3)
        return layer.compute_kernel()[0, 0].tolist()

    assert compute_kernel("central") == [[1, 2, 3], [4, -40, 6], [7, 8, 9]]
    assert compute_kernel("angular") == [[-3, 1, 1], [-3, 0, 3], [-1, -1, 3]]
    assert compute_kernel("radial")[2] == [5, -5, 0, -6, 6]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("side_width", "conv_types", "schedule"),
    [(8, "CARV", "carv4"), (None, "CARV", "carv4"), (8, "VVVV", "baseline")],
)
def test_loss_and_gradients_match_reference_implementation(
    side_width, conv_types, schedule, device
):
    torch.manual_seed(0)
    official = OfficialPiDiNet(20, side_width, conv_types)
    network = import_network(official.state_dict(), schedule=schedule)
    official.double()
    network.to(device, torch.float32, memory_format=torch.channels_last)
    images, labels = torch.randn(2, 3, 27, 42), torch.rand(2, 5, 27, 42) < 0.1
    fields = images, labels, torch.tensor([5, 5]), torch.ones_like(labels[:, :1])
    batch = Batch(*(field.to(device) for field in fields))

    expected = sum(
        compute_official_loss(official(image[None].double()), votes[None])
        for image, votes in zip(images, batch.votes.cpu().double(), strict=True)
    )
    (expected / 2).backward()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss = network.training_step(batch, network.default_loss("edge")).loss
        loss.backward()

    assert loss.item() == pytest.approx(expected.item() / 2, rel=1e-5)
    gradients = {name: parameter.grad for name, parameter in official.named_parameters()}
    converted_gradients = import_network(gradients, schedule=schedule)
    for actual, expected_gradient in zip(
        network.parameters(), converted_gradients.parameters(), strict=True
    ):
        assert (actual.grad.cpu() - expected_gradient).norm() <= 2e-3 * expected_gradient.norm()


@torch.no_grad()
def test_fold_preserves_output_and_is_idempotent():
    network, images = PiDiNet("tiny"), torch.randn(1, 3, 8, 31)
    expected = network(images)
    for _ in range(2):
        network.fold()
        torch.testing.assert_close(network(images), expected)
    assert not any(isinstance(module, PixelDifferenceConv) for module in network.modules())


@pytest.mark.parametrize("light", [False, True])
@torch.no_grad()
def test_context_equals_receptive_field_radius(light):
    network = PiDiNet("tiny", light)
    radii = []
    for column in range(200, 208):  # NaN propagates to every output that depends on it.
        images = torch.zeros(1, 3, 8, 408)
        images[..., column] = torch.nan
        radii.append((network(images)[0, 0, 0].isnan().nonzero() - column).abs().max())
    assert max(radii) == network.context
