"""The Dice and tracing losses, against per-pixel implementations of their formulas."""

import math

import pytest
import torch

from edgekit import Batch
from edgekit.config.base import ComponentConfig
from edgekit.losses import compute_total_loss
from edgekit.losses.crispness import Dice, Tracing
from edgekit.registry import LOSSES


def make_example(seed, annotator_count=1, has_labels=True):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(1, 1, 12, 14, generator=generator)
    labels = (torch.rand(1, annotator_count, 12, 14, generator=generator) < 0.01) & has_labels
    labels[0, :, 2, 2] = labels[0, 0, 2:4, 3] = has_labels
    valid = torch.ones_like(labels[:, :1])
    return logits, Batch(logits, labels, torch.tensor([annotator_count]), valid)


def compute_reference_tracing(logits, labels, boundary_weight, texture_weight, radius=2):
    """Compute the tracing loss of logits (H, W) and labels (A, H, W), one pixel at a time."""
    probabilities, votes, is_labeled = logits.sigmoid(), labels.float().mean(0), labels.any(0)
    positive_count, negative_count = (votes >= 0.3).sum(), (votes == 0).sum()
    positive_fraction = positive_count / (positive_count + negative_count)
    total = 0
    for y, x in torch.ones_like(is_labeled).nonzero().tolist():
        window, patch = (
            (slice(max(y - r, 0), y + r + 1), slice(max(x - r, 0), x + r + 1)) for r in (radius, 1)
        )
        if votes[y, x] >= 0.3:
            total -= (1 - positive_fraction) * probabilities[y, x].log()
        elif votes[y, x] == 0:
            total -= 1.1 * positive_fraction * (1 - probabilities[y, x]).log()
        if is_labeled[y, x]:
            labeled_mass = probabilities[window][is_labeled[window]].sum()
            total -= boundary_weight * (labeled_mass / probabilities[window].sum()).log()
        elif not is_labeled[window].any():
            total -= texture_weight * (1 - probabilities[patch].sum() / 9).log()
    return total


@pytest.mark.parametrize("seed", range(3))
def test_dice_matches_formula(seed):
    logits, batch = make_example(seed)
    pairs = list(zip(logits.sigmoid().flatten().tolist(), batch.labels.flatten(), strict=True))
    dice = sum(p * p + int(label) for p, label in pairs) / sum(2 * p for p, label in pairs if label)
    entropy = -sum(math.log(p if label else 1 - p) for p, label in pairs)
    assert Dice()(logits, batch).item() == pytest.approx(dice + 0.001 * entropy, rel=1e-5)


@pytest.mark.parametrize("annotator_count", [1, 5])
@pytest.mark.parametrize(
    ("options", "term_weights"),
    [
        ({}, [(2, 0.1)] * 3 + [(1, 0.05)] * 2 + [(4, 0.02)]),
        ({}, [(4, 0.02)]),
        ({"boundary": 4.0, "texture": 0.05, "radius": 3}, [(4, 0.05)] * 2),
    ],
)
def test_tracing_value_and_gradient_match_reference(options, term_weights, annotator_count):
    _, batch = make_example(0, annotator_count)
    outputs = [make_example(seed)[0].requires_grad_() for seed in range(len(term_weights))]
    expected = sum(
        compute_reference_tracing(logits[0, 0], batch.labels[0], *weights, options.get("radius", 2))
        for logits, weights in zip(outputs, term_weights, strict=True)
    )
    loss = ComponentConfig(name="tracing", **options).build(LOSSES)
    actual = compute_total_loss(loss, outputs, batch)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x, outputs) for x in (actual, expected)))


@pytest.mark.parametrize("loss", [Dice(), Tracing()])
@pytest.mark.parametrize("offset", [-200, 0, 200])
@pytest.mark.parametrize("has_labels", [False, True])
def test_loss_and_gradient_are_finite_for_saturated_logits(loss, offset, has_labels):
    logits, batch = make_example(0, has_labels=has_labels)
    value = loss(logits := (logits + offset).requires_grad_(), batch)
    value.backward()
    assert value.isfinite()
    assert logits.grad.isfinite().all()
