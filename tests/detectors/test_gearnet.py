import pytest
import torch
from torch.nn import functional as F

from edgekit.config.base import ComponentConfig
from edgekit.detectors.gearnet import GearNet, TransitionNode
from edgekit.detectors.gearnet_connections import build_connections
from edgekit.errors import EdgekitError
from edgekit.registry import DETECTORS


def build_small_gearnet(task="edge", **options):
    config = ComponentConfig(name="gearnet", backbone="test_resnet", widths=[8], **options)
    return config.build(DETECTORS, task=task)


@pytest.mark.parametrize(
    ("task", "parameter_count", "strides", "output_count"),
    [
        ("saliency", 51_644_449, [1, 2, 4, 8, 16], 1),
        ("edge", 15_275_031, [1, 2, 4, 8, 8], 4),
        ("skeleton", 20_938_151, [1, 2, 4, 8, 8], 4),
    ],
)
def test_default_networks_match_paper(task, parameter_count, strides, output_count):
    with torch.device("meta"):
        network = GearNet(task)
        shapes = [logits.shape for logits in network.side_outputs(torch.empty(1, 3, 32, 48))]
    assert sum(parameter.numel() for parameter in network.parameters()) == parameter_count
    assert network.backbone.strides == strides
    assert shapes == [(1, 1, 32, 48)] * output_count


@pytest.mark.parametrize(
    ("level_count", "encoders", "table"),
    [
        (6, (5, 3), "1-5 2-6 3-6 4-6 5-6 | 1-3 2-4 3-5 4-5"),
        (6, (3, 3), "1-3 2-4 3-5 4-6 5-6 | 1-3 2-4 3-5 4-5"),
        (6, (2, 2), "1-2 2-3 3-4 4-5 5-6 | 1-2 2-3 3-4 4-5"),
        (6, (4, 3), "1-4 2-5 3-6 4-6 5-6 | 1-3 2-4 3-5 4-5"),
        (5, (3, 3), "1-3 2-4 3-5 4-5 | 1-3 2-4 3-4"),
        (5, (3, 2), "1-3 2-4 3-5 4-5 | 1-2 2-3 3-4"),
        (5, (3, 1), "1-3 2-4 3-5 4-5 | 1-1 2-2 3-3 4-4"),
        (5, (4, 4), "1-4 2-5 3-5 4-5 | 1-4 2-4 3-4"),
    ],
)
def test_connections_match_paper_tables(level_count, encoders, table):
    explicit_encoders = [
        [range(int(node[0]), int(node[2]) + 1) for node in column.split()]
        for column in table.split("|")
    ]
    expected = [[[level - 1 for level in node] for node in column] for column in explicit_encoders]
    assert (
        build_connections(encoders, level_count)
        == build_connections(explicit_encoders, level_count)
        == expected
    )


@pytest.mark.parametrize(
    ("encoders", "message"),
    [
        ([2] * 6, "encoder 6 has no nodes"),
        ([[[1, 2], [1, 2]]], "node 2 must read level 2"),
        ([3, [[1, 6]]], "encoder 2 has 5 input levels"),
        ([[[]]], "node 1 must read level 1"),
        ([[[1, 2, 3], [2, 4, 6]]], "does not use level 5 of 6"),
        ([0], "encoders"),
    ],
)
def test_invalid_connections_are_rejected(encoders, message):
    with pytest.raises(EdgekitError, match=message):
        build_small_gearnet(encoders=encoders)


@pytest.mark.parametrize(("width", "identity"), [(4, 1), (5, 0)])
def test_node_matches_paper_equation(width, identity):
    maps = [None, torch.randn(1, 4, 8, 8), torch.randn(1, 6, 4, 4), torch.randn(1, 7, 4, 4)]
    node = TransitionNode([1, 2, 3], channels=[0, 4, 6, 7], strides=[1, 2, 4, 4], width=width)
    merged = sum(
        F.interpolate(layer(level), (8, 8), mode="bilinear")
        for layer, level in zip(node.inputs, maps[1:], strict=True)
    )
    expected = F.relu(node.smooth(F.relu(merged)) + (maps[1] if identity else 0))
    torch.testing.assert_close(node(maps), expected)


@pytest.mark.parametrize(
    ("task", "options", "output_count"),
    [
        ("edge", {}, 5),
        ("edge", {"fine_level": False, "encoders": [3]}, 5),
        ("skeleton", {"decoder": "top_down", "encoders": [[[1, 3, 5], [2, 4, 6]]]}, 1),
        ("saliency", {"decoder": "side_outputs"}, 5),
    ],
)
def test_all_parameters_of_variant_receive_gradients(task, options, output_count):
    network = build_small_gearnet(task, **options)
    logits = network.side_outputs(torch.randn(2, 3, 32, 48))
    assert [output.shape for output in logits] == [(2, 1, 32, 48)] * output_count
    logits[-1].sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_random_backbone_has_no_frozen_norm_or_separate_learning_rate():
    network = build_small_gearnet(pretrained=False)
    assert not list(network.pretrained_parameters())
    assert all(module.training for module in network.modules())
    assert not build_small_gearnet().backbone.features.bn1.training


def test_concat_node_with_repeated_weights_equals_sum_node():
    maps = [torch.rand(1, 4, 8, 8), torch.rand(1, 6, 4, 4)]
    sum_node, concat_node = (
        TransitionNode([0, 1], [4, 6], [1, 2], 4, merge) for merge in ("sum", "concat")
    )
    for layer in sum_node.inputs:  # Positive weights make the ReLU an identity.
        layer.weight.data.abs_()
    concat_node.inputs.load_state_dict(sum_node.inputs.state_dict())
    concat_node.smooth.weight.data = sum_node.smooth.weight.data.repeat(1, 2, 1, 1)
    torch.testing.assert_close(concat_node(maps), sum_node(maps))


def test_identity_and_stem_options():
    maps = torch.rand(1, 4, 8, 8)
    for identity in True, False:
        node = TransitionNode([0], [4], [1], 4, identity=identity)
        node.smooth.weight.data.zero_()
        assert torch.equal(node([maps]), maps * identity)
    stems = GearNet("edge", "test_resnet", pretrained=False, stem=3).stems
    assert [layer.out_channels for layer in stems[0][::2]] == [16] * 3
