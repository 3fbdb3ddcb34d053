"""The gradients of a training step, against the same losses written in plain torch."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgekit import Batch, Detector
from edgekit.config.recipe import Recipe
from edgekit.detectors import Step
from edgekit.matched import MatchEDHead, matching_target
from edgekit.models.model import Model
from edgekit.training.objective import Objective

ANNOTATOR_COUNT = 3


class LinearDetector(Detector):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 1, 3, padding=1)

    def forward(self, images):
        return self.conv(images)


class CustomStepDetector(LinearDetector):
    def training_step(self, batch, loss):
        logits = self(batch.images)
        return Step(loss(logits, batch), logits.sigmoid())


def compute_squared_error(logits, batch):
    return 40 * F.mse_loss(logits, batch.votes)


def make_model_and_batch(detector_class=LinearDetector):
    torch.manual_seed(0)
    model = Model(detector_class(), MatchEDHead((4,), (1,)))
    model.head.attached = True
    labels = torch.rand(2, ANNOTATOR_COUNT, 16, 16) < 0.1
    valid = torch.ones(2, 1, 16, 16, dtype=torch.bool)
    return model, Batch(torch.rand(2, 3, 16, 16), labels, torch.full((2,), ANNOTATOR_COUNT), valid)


def compute_gradients(loss, model):
    parameters = model.detector.conv.weight, model.head.layers[0].weight
    return torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)


def run_objective(model, batch, **matched):
    recipe = Recipe.from_dict({"detector": {"name": "unused"}, "matched": matched})
    return Objective(model, compute_squared_error, recipe).compute_losses(batch)


def compute_reference_losses(model, batch):
    """Return the detector's loss, and the head's for each pixel."""
    logits = model.detector(model.preprocess(batch.images))
    crisp = model.head(logits.sigmoid()).sigmoid()
    target = matching_target(crisp, batch.labels)
    pixel_losses = F.binary_cross_entropy(crisp, target, reduction="none")
    return compute_squared_error(logits, batch), pixel_losses


@pytest.mark.parametrize("detector_class", [LinearDetector, CustomStepDetector])
@pytest.mark.parametrize("weight", [0, 0.25, 3])
def test_weight_scales_only_head_gradient_into_detector(weight, detector_class):
    model, batch = make_model_and_batch(detector_class)
    detector_loss, pixel_losses = compute_reference_losses(model, batch)
    head_loss = pixel_losses.mean()
    detector_gradient, _ = compute_gradients(detector_loss, model)
    feedback, head_gradient = compute_gradients(head_loss, model)
    scaled_feedback = (detector_loss / head_loss).item() * feedback
    assert scaled_feedback.norm() > 1e-3 * detector_gradient.norm()

    actual = compute_gradients(run_objective(model, batch, weight=weight).total, model)
    expected = detector_gradient + weight * scaled_feedback, head_gradient
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("beta", [0, 0.5, 4])
def test_beta_multiplies_loss_summed_over_pixels_and_annotators(beta):
    model, batch = make_model_and_batch()
    detector_loss, pixel_losses = compute_reference_losses(model, batch)
    expected_loss = detector_loss + beta * ANNOTATOR_COUNT * pixel_losses.sum() / 2
    actual_loss = run_objective(model, batch, beta=beta, weight=100).total
    torch.testing.assert_close(actual_loss, expected_loss)
    actual, expected = (compute_gradients(loss, model) for loss in (actual_loss, expected_loss))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_skip_rescaled_removes_rescaled_images_from_head_loss():
    model, batch = make_model_and_batch()
    batch.is_rescaled = torch.tensor([False, True])
    _, pixel_losses = compute_reference_losses(model, batch)
    head_loss = run_objective(model, batch, skip_rescaled=True).values[-1]
    assert head_loss.item() == pytest.approx(pixel_losses[0].mean().item() / 2, rel=1e-5)


def test_last_rows_and_columns_of_padded_crop_are_supervised():
    model, batch = make_model_and_batch()
    model.head, model.detector.size_multiple = None, 10
    batch.valid[..., 14, :] = False
    loss = mock.Mock(side_effect=compute_squared_error)
    Objective(model, loss, Recipe.from_dict({"detector": {"name": "unused"}})).compute_losses(batch)
    padded_batch = loss.call_args.args[1]
    for name in ("labels", "valid"):
        expected = np.pad(getattr(batch, name), [(0, 0), (0, 0), (0, 4), (0, 4)], "symmetric")
        np.testing.assert_array_equal(getattr(padded_batch, name), expected)
