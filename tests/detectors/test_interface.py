"""Properties that all built-in detectors share."""

import pytest
import torch

from edgekit.batch import Batch
from edgekit.config.base import ComponentConfig
from edgekit.registry import DETECTORS
from edgekit.testing import check_detector

SMALL_DETECTORS = {
    "pidinet": ("pidinet", "edge", {"size": "tiny"}),
    "gearnet-edge": ("gearnet", "edge", {"backbone": "test_resnet"}),
    "gearnet-saliency": ("gearnet", "saliency", {"backbone": "vgg11", "widths": [8]}),
    "rcf": ("rcf", "edge", {"backbone": "vgg11", "width": 4}),
    "ranked": ("ranked", "edge", {"backbone": "test_resnet", "width": 8, "window": None}),
}
ALL_DETECTORS = SMALL_DETECTORS | {
    "ranked-swin": ("ranked", "edge", {"width": 8, "batch_norm": True}),
    "outline": ("outline", "edge", {"backbone": "test_resnet"}),
    "outline-foundation": (
        "outline",
        "edge",
        {"backbone": "test_convnext", "widths": [4] * 4, "foundation": "test_vit", "patch": 16},
    ),
}


def build_detector(config, **shape_options):
    name, task, options = config
    torch.manual_seed(0)
    detector = ComponentConfig(name=name, **options).build(DETECTORS, task=task, **shape_options)
    return detector, detector.default_loss(task)


def make_batch(in_channels=3, num_classes=1, device="cpu"):
    labels = torch.rand(2, num_classes, 2, 32, 32) < 0.1
    valid = torch.rand(2, 1, 32, 32) < 0.9
    fields = torch.randn(2, in_channels, 32, 32), labels.squeeze(1), torch.tensor([2, 2]), valid
    return Batch(*(field.to(device) for field in fields))


def run_step(training_step, detector, batch, loss):
    step = training_step(batch, loss)
    return step, torch.autograd.grad(step.loss, list(detector.parameters()))


@pytest.mark.parametrize(("name", "task", "options"), SMALL_DETECTORS.values(), ids=SMALL_DETECTORS)
def test_detector_passes_interface_checks(name, task, options):
    check_detector(name, task=task, **options)


@pytest.mark.parametrize("config", ALL_DETECTORS.values(), ids=ALL_DETECTORS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_mixed_precision_step_matches_float32(config, device):
    detector, loss = build_detector(config)
    detector.to(device, memory_format=torch.channels_last).eval()
    batch = make_batch(device=device)
    expected = detector.training_step(batch, loss)
    with torch.autocast(device, torch.bfloat16):
        step = detector.training_step(batch, loss)
    step.loss.backward()
    torch.testing.assert_close(step, expected, rtol=0.05, atol=0.05)
    assert all(parameter.grad.isfinite().all() for parameter in detector.parameters())


@pytest.mark.parametrize("config", ALL_DETECTORS.values(), ids=ALL_DETECTORS)
def test_detector_trains_with_five_channels_and_three_classes(config):
    detector, loss = build_detector(config, in_channels=5, num_classes=3)
    assert (detector.in_channels, detector.num_classes) == (5, 3)
    assert len(detector.mean) == len(detector.std) == 5
    step, gradients = run_step(detector.training_step, detector, make_batch(5, 3), loss)
    assert step.probabilities.shape == (2, 3, 32, 32)
    assert all(gradient.isfinite().all() for gradient in gradients)


@torch.no_grad()
def test_fusion_combines_each_class_separately():
    detector, _ = build_detector(SMALL_DETECTORS["pidinet"], num_classes=3)
    detector.fusion.bias.copy_(torch.tensor([1, 2, 3]))
    *side_logits, fused = detector.side_outputs(torch.randn(2, 3, 16, 16))
    expected = torch.stack(side_logits).mean(0) + torch.tensor([1, 2, 3]).view(3, 1, 1)
    torch.testing.assert_close(fused, expected)


@pytest.mark.parametrize("config", ALL_DETECTORS.values(), ids=ALL_DETECTORS)
def test_training_step_compiles_as_one_graph(config):
    torch.compiler.reset()
    (detector, loss), batch = build_detector(config), make_batch()
    compiled_step = torch.compile(detector.training_step, fullgraph=True, backend="eager")
    results = []
    for training_step in (detector.training_step, compiled_step):
        torch.manual_seed(0)
        results.append(run_step(training_step, detector, batch, loss))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
