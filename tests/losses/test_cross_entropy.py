import math

import pytest
import torch
from torch.nn import functional as F

from edgekit.batch import Batch
from edgekit.losses.cross_entropy import BalancedCrossEntropy, CrossEntropy


def make_batch(vote_counts, valid):
    """Create one row of pixels, where `vote_counts[i]` of five annotators label pixel i."""
    labels = (torch.arange(5)[:, None] < torch.tensor(vote_counts))[None, :, None]
    return Batch(
        torch.empty(0), labels, torch.tensor([5]), torch.tensor(valid).bool()[None, None, None]
    )


def test_balanced_loss_matches_worked_example():
    # One positive, two negatives, one pixel with too few votes, and one of padding.
    batch = make_batch([2, 0, 0, 1, 5], valid=[1, 1, 1, 1, 0])
    logits = torch.tensor([0.8, 0.1, 0.5, 0.3, 0.3]).logit().view(1, 1, 1, 5)
    total = -2 / 3 * math.log(0.8) - 1.1 / 3 * math.log(0.9 * 0.5)
    assert BalancedCrossEntropy(reduction="sum")(logits, batch).item() == pytest.approx(total)
    assert BalancedCrossEntropy()(logits, batch).item() == pytest.approx(total / (4.2 / 3))


def test_cross_entropy_matches_torch_with_soft_targets():
    batch, logits = make_batch([2, 0, 0, 1, 5], valid=[1, 0, 1, 1, 1]), torch.randn(1, 1, 1, 5)
    expected = F.binary_cross_entropy_with_logits(
        logits, batch.votes, batch.valid.float(), pos_weight=torch.tensor(7.0)
    )
    torch.testing.assert_close(CrossEntropy(7)(logits, batch), expected)


@pytest.mark.parametrize("loss", [CrossEntropy(), BalancedCrossEntropy()])
@pytest.mark.parametrize("valid", [[1, 1], [0, 0]])
def test_loss_is_finite_without_labels(loss, valid):
    logits = torch.tensor([[[[200.0, -200.0]]]], requires_grad=True)
    value = loss(logits, make_batch([0, 0], valid))
    assert value.isfinite()
    assert torch.autograd.grad(value, logits)[0].isfinite().all()
