"""Summing a loss over side outputs and classes, eagerly and compiled."""

import pytest
import torch

from edgekit import Batch
from edgekit.losses import compute_total_loss
from edgekit.losses.crispness import Tracing
from edgekit.losses.cross_entropy import BalancedCrossEntropy, CrossEntropy
from edgekit.losses.overlap import SoftDice
from edgekit.losses.ranking import Rank
from edgekit.registry import LOSSES


def make_example(seed=0, num_classes=3):
    torch.manual_seed(seed)
    outputs = [torch.randn(2, num_classes, 12, 14, requires_grad=True) for _ in range(2)]
    labels = (torch.rand(2, num_classes, 3, 12, 14) < 0.1).squeeze(1)
    valid = torch.rand(2, 1, 12, 14) < 0.8
    return outputs, Batch(torch.zeros(2, 5, 12, 14), labels, torch.tensor([3, 3]), valid)


@pytest.mark.parametrize(
    "loss",
    [CrossEntropy(), Rank(), SoftDice(), lambda logits, batch: (logits * batch.votes).mean()],
)
def test_total_is_sum_over_outputs_and_mean_over_classes(loss):
    outputs, batch = make_example()
    expected = sum(
        loss(logits[:, [k]], Batch(batch.images, batch.labels[:, k], batch.annotators, batch.valid))
        for logits in outputs
        for k in range(3)
    )
    torch.testing.assert_close(compute_total_loss(loss, outputs, batch), expected / 3)


@pytest.mark.parametrize("loss", [BalancedCrossEntropy(), Tracing(boundary=0, texture=0)])
def test_balanced_weights_penalize_class_absent_from_crop(loss):
    _, batch = make_example()
    batch.labels[:, 2] = False
    logits = torch.zeros(2, 3, 12, 14, requires_grad=True)
    compute_total_loss(loss, [logits], batch).backward()
    assert torch.equal(logits.grad[:, 2:] > 0, batch.valid)


def test_subclass_call_override_is_used():
    class DoubledLoss(CrossEntropy):
        def __call__(self, logits, batch):
            return 2 * super().__call__(logits, batch)

    outputs, batch = make_example()
    expected = 2 * compute_total_loss(CrossEntropy(), outputs, batch)
    torch.testing.assert_close(compute_total_loss(DoubledLoss(), outputs, batch), expected)


@pytest.mark.parametrize("name", [entry.name for entry in LOSSES.list_entries()])
def test_loss_compiles_as_one_graph_for_any_labels(name):
    torch.compiler.reset()
    loss = LOSSES.load(name)()
    compiled = torch.compile(compute_total_loss, fullgraph=True, backend="aot_eager")
    for seed, stance in enumerate(["default", "fail_on_recompile"]):
        outputs, batch = make_example(seed)
        with torch.compiler.set_stance(stance):
            actual = compiled(loss, outputs, batch)
        expected = compute_total_loss(loss, outputs, batch)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x, outputs) for x in (actual, expected)))
