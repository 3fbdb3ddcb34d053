import torch

from edgekit.detectors.rcf import RCF


def test_parameter_count_and_side_outputs_match_paper():
    with torch.device("meta"):
        network = RCF()
        outputs = network.side_outputs(torch.empty(1, 3, 64, 96))
    lateral_parameter_count = 21 * (2 * 64 + 2 * 128 + 3 * 256 + 6 * 512 + 13)
    assert (
        sum(map(torch.numel, network.parameters()))
        == 14_714_688 + lateral_parameter_count + 5 * 22 + 6
    )
    assert [logits.shape for logits in outputs] == [(1, 1, 64, 96)] * 6
