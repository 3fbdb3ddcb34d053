import numpy as np
import pytest
import torch
from scipy.io import loadmat
from scipy.ndimage import distance_transform_edt

from edgekit.batch import Batch
from edgekit.losses.ranking import (
    InterpolatedAP,
    Rank,
    RankSort,
    compute_certainty,
    compute_ranking_loss,
)
from tests import quadratic_ranking as quadratic

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
LOSSES = [Rank(), RankSort(), InterpolatedAP()]
SCORES = torch.tensor([0.90, 0.62, 0.55, 0.30, 0.70, 0.58, 0.35, 0.05], dtype=torch.float64)
CERTAINTY = torch.tensor([0.6, 0.2, 1.0, 0.4, 0, 0, 0, 0], dtype=torch.float64)


def compute_value_and_gradient(scores, certainty, delta, valid=None, **options):
    scores = scores.clone().requires_grad_()
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    loss = compute_ranking_loss(scores, certainty, valid, delta, **options)
    return loss.detach(), torch.autograd.grad(loss, scores)[0]


def make_random_batch(device="cpu", label_density=0.1):
    torch.manual_seed(0)
    labels = torch.rand(2, 3, 12, 14) < label_density
    labels[1, 2] = False
    fields = torch.zeros(2, 3, 12, 14), labels, torch.tensor([3, 2]), torch.rand(2, 1, 12, 14) < 0.8
    logits = torch.randn(2, 1, 12, 14).to(device).requires_grad_()
    return logits, Batch(*(field.to(device) for field in fields))


def test_losses_match_worked_example():
    def to_row(value, gradient):
        return np.array([*gradient, value])

    ranking = to_row(*compute_value_and_gradient(SCORES, CERTAINTY, 0.1))
    sorting = to_row(*compute_value_and_gradient(SCORES, CERTAINTY, 0.1, sort_weight=1)) - ranking
    ap = to_row(*compute_value_and_gradient(SCORES, CERTAINTY, 0.4, interpolated=True))
    expected = [
        [0, -0.105263, -0.103125, -0.11, 0.181447, 0.106941, 0.03, 0, 0.318388],
        [0.124209, 0.179864, -0.229787, -0.074286, 0, 0, 0, 0, 0.152036],
        [-0.056, -0.08479, -0.08806, -0.10297, 0.162607, 0.113221, 0.048566, 0.007426, 0.33182],
    ]
    np.testing.assert_allclose([ranking, sorting, ap], expected, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_losses_match_quadratic_definitions(device):
    rng = np.random.default_rng(0)
    for _ in range(150):
        size, delta = rng.integers(1, 200), float(rng.choice([0.1, 0.4]))
        scores = rng.random(size).round(rng.choice([1, 2, 16]))  # Rounding creates ties.
        certainty = (
            np.ceil(rng.random(size) * (level_count := rng.choice([1, 5, 1e6]))) / level_count
        )
        certainty *= rng.random(size) < rng.choice([0, 0.1, 0.5, 1])
        valid = rng.random(size) < rng.choice([0.7, 1])
        scores, certainty, valid = (torch.tensor(x).to(device) for x in (scores, certainty, valid))
        arguments = scores[valid], certainty[valid], delta
        for options, expected in [
            ({}, quadratic.compute_rank_loss(*arguments)),
            ({"sort_weight": 1}, quadratic.compute_rank_sort_loss(*arguments)),
            ({"interpolated": True}, quadratic.compute_rank_loss(*arguments, interpolated=True)),
        ]:
            value, gradient = compute_value_and_gradient(scores, certainty, delta, valid, **options)
            torch.testing.assert_close((value, gradient[valid]), expected, rtol=0, atol=1e-9)
            assert not gradient[~valid].any()


@pytest.mark.parametrize("device", DEVICES)
def test_float32_scores_are_accurate_for_large_batch(device):
    torch.manual_seed(0)
    scores = torch.randn(200_000).sigmoid().to(device)
    certainty = (torch.randint(1, 6, (200_000,)) / 5 * (torch.rand(200_000) < 3e-4)).to(device)
    expected = quadratic.compute_rank_sort_loss(scores.double(), certainty.double(), 0.1)
    value, gradient = compute_value_and_gradient(scores, certainty, 0.1, sort_weight=1)
    torch.testing.assert_close((value.double(), gradient.double()), expected, rtol=1e-6, atol=1e-14)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", LOSSES)
def test_whole_batch_is_ranked_together(loss, device):
    logits, batch = make_random_batch(device)
    scores = logits.sigmoid()[batch.valid]
    certainty = compute_certainty(batch.labels, batch.annotators, 4.34)[batch.valid]
    arguments = scores.detach(), certainty, loss.delta
    value, gradient = (
        quadratic.compute_rank_sort_loss(*arguments)
        if isinstance(loss, RankSort)
        else quadratic.compute_rank_loss(*arguments, interpolated=isinstance(loss, InterpolatedAP))
    )
    with torch.autocast(device, torch.bfloat16):
        actual = loss(logits, batch)
    torch.testing.assert_close(actual, value)
    torch.testing.assert_close(
        torch.autograd.grad(3 * actual, logits), torch.autograd.grad(scores, logits, 3 * gradient)
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_loss_and_gradient_are_zero_without_labels(loss):
    logits, batch = make_random_batch(label_density=0)
    value = loss(logits, batch)
    assert value == 0
    assert not torch.autograd.grad(value, logits)[0].any()


@pytest.mark.parametrize("loss", LOSSES)
def test_nan_logits_give_nan_loss(loss):
    logits, batch = make_random_batch()
    assert loss(logits.masked_fill(logits > 2, torch.nan), batch).isnan()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("radius", [0, 1, 1.5, 4.34, 5, 20])
def test_certainty_agrees_with_distance_transforms(radius, device):
    _, batch = make_random_batch(device, label_density=0.03)
    actual = compute_certainty(batch.labels, batch.annotators, radius).cpu()
    for image, labels, count in zip(actual, batch.labels.cpu().numpy(), (3, 2), strict=True):
        is_near = [distance_transform_edt(~label_mask) <= radius for label_mask in labels[:count]]
        np.testing.assert_allclose(image[0], np.mean(is_near, 0) * labels.any(0), atol=1e-7)


def test_certainty_histogram_of_bsds500_image(shared_data):
    cells = loadmat(shared_data / "bsds500/groundTruth/test/100007.mat")["groundTruth"][0]
    labels = torch.from_numpy(np.stack([cell["Boundaries"][0, 0] for cell in cells]) > 0)
    certainty = compute_certainty(labels[None], torch.tensor([5]), RankSort().radius)
    assert certainty.unique(return_counts=True)[1][1:].tolist() == [1481, 2056, 91, 758, 4795]
