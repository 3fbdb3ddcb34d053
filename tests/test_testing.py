import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgekit import Detector, EdgekitError
from edgekit.detectors import Step
from edgekit.testing import check_detector


class ValidDetector(Detector):
    exportable = False  # Skipping the export keeps these tests fast.

    def __init__(self, width: int = 4):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 1, 1)

    def forward(self, images):
        return self.last(self.first(images).relu())


def make_variant(**members):
    return type("Variant", (ValidDetector,), members)


def with_output_transform(transform, **members):
    return make_variant(
        forward=lambda self, images: transform(ValidDetector.forward(self, images)), **members
    )


def with_step_transform(transform):
    return make_variant(
        training_step=lambda *arguments: transform(ValidDetector.training_step(*arguments))
    )


def resample_logits(logits):
    return F.interpolate(F.avg_pool2d(logits, 2), scale_factor=2)


class UnregisteredSubmoduleDetector(ValidDetector):
    def __init__(self):
        super().__init__()
        self.unregistered = [nn.Conv2d(1, 1, 1)]

    def forward(self, images):
        return self.unregistered[0](super().forward(images))


def test_valid_detectors_pass_and_are_not_modified():
    instance, rng_state = ValidDetector(), torch.get_rng_state()
    check_detector(instance)
    assert instance.training
    assert all(p.requires_grad and p.grad is None for p in instance.parameters())
    assert torch.equal(torch.get_rng_state(), rng_state)
    check_detector(ValidDetector, task="saliency", width=2)
    check_detector(with_step_transform(lambda step: Step(step.loss, None)))
    check_detector(with_output_transform(resample_logits, size_multiple=2, exportable=True))


class MultiClassDetector(Detector):
    in_channels, num_classes = 5, 3

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(5, 3, 3, padding=1)

    def forward(self, images):
        return self.conv(images)


class ConfigurableDetector(Detector):
    exportable = False

    def __init__(self, in_channels: int = 3, num_classes: int = 1):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, num_classes, 3, padding=1)

    def forward(self, images):
        return self.conv(images)


def test_channels_and_classes_come_from_attributes_or_constructor():
    check_detector(MultiClassDetector)
    check_detector(ConfigurableDetector, in_channels=1, num_classes=2)


def test_options_are_validated_as_in_recipes():
    with pytest.raises(EdgekitError, match="Did you mean 'size'"):
        check_detector("pidinet", sise="tiny")
    with pytest.raises(TypeError, match="already built"):
        check_detector(ValidDetector(), width=2)


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (nn.Identity, "subclass of edgekit.Detector"),
        (make_variant(mean=(0.5,) * 4), r"Variant\.mean has 4 values, but in_channels is 3"),
        (make_variant(in_channels=4), "another number of channels, set `in_channels`"),
        (make_variant(num_classes=2), r"must have \(1, 2, 64, 64\).*set `num_classes`"),
        (with_output_transform(resample_logits), r"shape \(1, 1, 32, 46\).*size_multiple"),
        (with_output_transform(lambda logits: logits[:, 0]), r"must have \(1, 1, 64, 64\)"),
        (
            with_output_transform(lambda logits: F.pad(logits, (1,) * 4, "reflect")[..., 2:, 2:]),
            "min_size",
        ),
        (make_variant(predict=ValidDetector.forward), "must be probabilities"),
        (with_output_transform(lambda logits: logits - logits.mean()), "rest of its batch"),
        (with_output_transform(lambda logits: F.dropout(logits)), "Two predictions"),
        (with_output_transform(torch.detach), "no gradient"),
        (with_output_transform(lambda logits: logits * 0), "Every gradient is zero"),
        (with_output_transform(lambda logits: logits + (logits * 0).sqrt()), "not finite"),
        (with_output_transform(lambda logits: logits.tanh().mul_(2)), "in-place"),
        (with_step_transform(lambda step: Step(step.loss / 0, None)), "finite scalar"),
        (with_step_transform(lambda step: step.loss), "return a Step"),
        (
            with_step_transform(lambda step: Step(step.loss, step.probabilities.detach())),
            "detached",
        ),
        (UnregisteredSubmoduleDetector, "checkpoint.*ModuleList"),
        (make_variant(fold=lambda self: self.last.bias.add_(1)), "`fold` changes"),
        (
            with_output_transform(lambda x: x if x.shape[-2] > 30 else -x, exportable=True),
            "Export failed",
        ),
    ],
)
def test_each_violation_has_specific_message(detector, message):
    with pytest.raises(AssertionError, match=message):
        check_detector(detector)


def test_unused_parameters_cause_warning():
    detector = ValidDetector()
    detector.unused = nn.Linear(1, 1)
    with pytest.warns(UserWarning, match=r"unused\.weight"):
        check_detector(detector)
