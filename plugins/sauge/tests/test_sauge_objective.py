import math

import pytest
import torch
from edgekit_sauge.objective import (
    build_granularity_labels,
    compute_diversity_loss,
    compute_guide_loss,
    compute_side_loss,
)
from edgekit_sauge.sam import count_outlines

from edgekit import Batch


def make_batch(labels, annotators):
    valid = torch.ones_like(labels[:, :1])
    return Batch(valid.float().expand(-1, 3, -1, -1), labels, torch.tensor(annotators), valid)


def test_granularity_labels_match_reference_loop():
    torch.manual_seed(0)
    counts = [1, 2, 3, 4, 5, 6, 0]
    labels = torch.rand(7, 6, 20, 20) < torch.rand(7, 6, 1, 1) / 4
    for maps, count in zip(labels, counts, strict=True):
        maps[count:] = False
    coarse, medium, fine = build_granularity_labels(make_batch(labels, counts))
    for index, count in enumerate(counts[:-1]):
        by_density = sorted(labels[index, :count], key=torch.sum)
        assert coarse[index, 0].equal(by_density[0])
        assert medium[index, 0].equal(by_density[0] | by_density[min((count + 1) // 2, count - 1)])
        assert fine[index, 0].equal(medium[index, 0] | by_density[-1])
    assert not fine[-1].any()


def test_losses_match_worked_example():
    batch = make_batch(torch.tensor([True, False, False, False]).view(1, 1, 1, 4), [1])
    logits, negative_weight = torch.zeros(1, 1, 1, 4), 1.1 / 4
    assert compute_side_loss(logits, batch).item() == pytest.approx(
        (3 / 4 + 3 * negative_weight) * math.log(2) / 4
    )

    outline_counts = torch.tensor([1.0, 3, 0, 0]).view(1, 1, 1, 4)
    weights = 3 / 4 * math.exp(math.cos(1)) + negative_weight * (math.exp(1 - 3 / 2) + 2 * math.e)
    expected = weights * math.log(2) / 4
    assert compute_guide_loss(logits, batch, outline_counts).item() == pytest.approx(
        expected, rel=0.01
    )

    maps = [torch.logit(logits + value) for value in (0.1, 0.5, 0.8)]
    labels = [~batch.valid, batch.labels, batch.labels]
    assert compute_diversity_loss(maps, labels, batch.valid).item() == pytest.approx(
        -(0.4 + 0.7) / 4
    )
    assert compute_diversity_loss(maps, labels, ~batch.labels) == 0


def test_count_outlines_uses_only_confident_stable_distinct_masks():
    logits = torch.full((5, 12, 12), -9.0)
    logits[:2, :, :4] = 9  # Two duplicate masks.
    logits[2, 8:] = 9
    logits[3, :, 7:] = 9  # A mask with a low score.
    logits[4, :3] = 0.5  # An unstable mask.
    scores = torch.tensor([0.95, 0.9, 0.95, 0.5, 0.95])
    expected = torch.zeros(12, 12)
    expected[:, 3:5] += 1
    expected[7:9] += 1
    assert count_outlines(logits, scores).equal(expected)
    assert not count_outlines(logits, 0 * scores).any()
