import pytest
import torch
from torch.nn import functional as F

from edgekit.detectors.ranked import RankED, _pool_adaptively
from edgekit.errors import EdgekitError


@pytest.mark.parametrize(("size", "count"), [("tiny", 31_414_785), ("base", 33_233_409)])
def test_decoder_parameter_count_matches_paper(size, count):
    with torch.device("meta"):
        network = RankED(f"swin_{size}_patch4_window7_224")
    assert sum(parameter.numel() for parameter in network.decoder.parameters()) == count
    assert network.window == (320, 280)


@pytest.mark.parametrize("output_size", [1, 2, 3, 6])
@pytest.mark.parametrize("size", [(1, 2), (10, 10), (11, 16)])
def test_pooling_matches_adaptive_avg_pool2d(size, output_size):
    maps = torch.randn(2, 3, *size)
    torch.testing.assert_close(
        _pool_adaptively(maps, output_size), F.adaptive_avg_pool2d(maps, output_size)
    )


@pytest.mark.parametrize("gain", [1, 1e5])
def test_output_interpolates_probabilities(gain):
    network, decoder_outputs = RankED("test_resnet", width=8).eval(), []
    network.decoder.score[1].weight.data *= gain
    network.decoder.register_forward_hook(lambda _, __, logits: decoder_outputs.append(logits))
    logits = network(torch.randn(1, 3, 32, 64))
    assert decoder_outputs[0].shape == (1, 1, 8, 16)
    expected = F.interpolate(decoder_outputs[0].sigmoid(), (32, 64), mode="bilinear")
    torch.testing.assert_close(logits.sigmoid(), expected)
    logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_overlap_must_be_less_than_window():
    with pytest.raises(EdgekitError, match="overlap"):
        RankED("test_resnet", window=32)
