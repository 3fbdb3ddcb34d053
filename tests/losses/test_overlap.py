"""The mask losses against NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.morphology import diamond, skeletonize

from edgekit.batch import Batch
from edgekit.losses.overlap import ClDice, SkeletonRecall, SoftDice, compute_soft_skeleton


def make_batch(masks):
    labels = torch.tensor(masks)[:, None]
    annotators = torch.ones(len(labels), dtype=torch.int64)
    return Batch(labels.float(), labels, annotators, torch.ones_like(labels))


def generate_masks():
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(3, 32, 40)), (0, 3, 3))
    return field > 0.02


def generate_logits():
    return torch.randn(3, 1, 32, 40, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("per_image", "axis"), [(False, None), (True, (1, 2))])
def test_soft_dice_equals_formula(per_image, axis):
    masks, logits = generate_masks(), generate_logits()
    probabilities = logits.sigmoid()[:, 0].numpy()
    dice = (2 * (probabilities * masks).sum(axis) + 1) / ((probabilities + masks).sum(axis) + 1)
    cross_entropy = -np.log(np.where(masks, probabilities, 1 - probabilities)).mean()
    actual = SoftDice(cross_entropy=0.5, per_image=per_image)(logits, make_batch(masks))
    assert actual.item() == pytest.approx(1 - dice.mean() + 0.5 * cross_entropy, rel=1e-5)


def test_soft_skeleton_of_binary_mask_is_morphological_skeleton():
    mask = eroded = generate_masks()[0]
    expected = np.zeros_like(mask)
    for _ in range(11):
        previous, eroded = eroded, ndimage.binary_erosion(eroded, border_value=1)
        expected |= previous & ~ndimage.binary_dilation(eroded, np.ones((3, 3)))
    actual = compute_soft_skeleton(torch.tensor(mask).float()[None, None], 10)
    np.testing.assert_array_equal(actual[0, 0], expected)


def test_skeleton_recall_equals_formula():
    masks, logits = generate_masks(), generate_logits()
    tubes = masks & [ndimage.binary_dilation(skeletonize(mask), diamond(2)) for mask in masks]
    recall = (logits.sigmoid()[:, 0].numpy()[tubes].sum() + 1) / (tubes.sum() + 1)
    batch = make_batch(masks)
    actual = SkeletonRecall(weight=2)(logits, batch) - SoftDice()(logits, batch)
    assert actual.item() == pytest.approx(2 * (1 - recall), rel=1e-5)


@pytest.mark.parametrize("loss", [ClDice(), SkeletonRecall()])
def test_gap_costs_more_than_narrowing_of_equal_area(loss):
    masks = np.zeros((1, 24, 60), bool)
    masks[:, 8:15] = True
    with_gap, narrowed = masks.copy(), masks.copy()
    with_gap[:, :, 20:26] = False
    narrowed[:, [8, 14], 20:41] = False
    assert with_gap.sum() == narrowed.sum()
    batch = make_batch(masks)
    gap_logits, narrow_logits = (20 * torch.tensor(x[None]) - 10.0 for x in (with_gap, narrowed))
    assert SoftDice()(gap_logits, batch) == pytest.approx(SoftDice()(narrow_logits, batch))
    assert loss(gap_logits, batch) > loss(narrow_logits, batch) + 0.005


@pytest.mark.parametrize("loss", [SoftDice(), ClDice(), SkeletonRecall()])
@pytest.mark.parametrize("fill_value", [False, True])
def test_correct_constant_crop_has_zero_loss_and_finite_gradient(loss, fill_value):
    logits = torch.full((2, 1, 16, 16), 30.0 if fill_value else -30.0, requires_grad=True)
    value = loss(logits, make_batch(np.full((2, 16, 16), fill_value)))
    assert value.item() == pytest.approx(0, abs=1e-5)
    assert torch.autograd.grad(value, logits)[0].isfinite().all()
