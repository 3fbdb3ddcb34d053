"""Losses for filled masks: soft Dice, and two extensions that reward connected centerlines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from edgekit.batch import Batch
from edgekit.config.base import Fraction
from edgekit.losses.base import MultiOutputLoss
from edgekit.losses.cross_entropy import IMAGE_DIMS, CrossEntropy

_SMOOTHING = 1.0  # One pixel, added to both terms of a ratio so that empty masks score 1.


@dataclass(frozen=True)
class SoftDice(MultiOutputLoss):
    """One minus the soft Dice coefficient 2 sum(p g) / (sum p + sum g), plus a cross-entropy.

    Attributes:
        cross_entropy: The weight of the mean binary cross-entropy.
        per_image: Whether each image has its own ratio. By default the sums run over the whole
            batch, which is more stable if many crops are empty.
    """

    cross_entropy: NonNegativeFloat = 1.0
    per_image: bool = False

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        predictions = [logits.sigmoid() * batch.valid for logits in outputs]
        overlap_losses = self._compute_overlap_losses(predictions, batch.votes * batch.valid)
        cross_entropies = CrossEntropy().compute_losses(outputs, batch)
        return [
            overlap_loss.mean() + self.cross_entropy * cross_entropy
            for overlap_loss, cross_entropy in zip(overlap_losses, cross_entropies, strict=True)
        ]

    def _compute_overlap_losses(self, predictions: list[Tensor], target: Tensor) -> list[Tensor]:
        return [
            1 - self._divide_sums(2 * prediction * target, prediction + target)
            for prediction in predictions
        ]

    def _divide_sums(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        dims = IMAGE_DIMS if self.per_image else None
        return (numerator.sum(dims) + _SMOOTHING) / (denominator.sum(dims) + _SMOOTHING)


@dataclass(frozen=True)
class ClDice(SoftDice):
    """`SoftDice` with a fraction of its Dice term replaced by soft clDice (Shit et al., 2021).

    Attributes:
        alpha: The weight of the clDice term. The Dice term has the weight 1 - alpha.
        iterations: The number of erosions in the soft skeleton. It must be at least the largest
            half-width of a structure, in pixels of a training crop.
    """

    alpha: Fraction = 0.3
    iterations: PositiveInt = 10

    @override
    def _compute_overlap_losses(self, predictions: list[Tensor], target: Tensor) -> list[Tensor]:
        target_skeleton = compute_soft_skeleton(target, self.iterations)
        dice_losses = super()._compute_overlap_losses(predictions, target)
        losses = []
        for prediction, dice_loss in zip(predictions, dice_losses, strict=True):
            skeleton = compute_soft_skeleton(prediction, self.iterations)
            precision = self._divide_sums(skeleton * target, skeleton)
            recall = self._divide_sums(target_skeleton * prediction, target_skeleton)
            cl_dice = 2 * precision * recall / (precision + recall)
            losses.append((1 - self.alpha) * dice_loss + self.alpha * (1 - cl_dice))
        return losses


@dataclass(frozen=True)
class SkeletonRecall(SoftDice):
    """`SoftDice` plus one minus the soft recall of the label's skeleton (Kirchhoff et al., 2024).

    The skeleton is computed on the host, which synchronizes a GPU once per step.

    Attributes:
        weight: The weight of the recall term.
        radius: The Manhattan radius in pixels by which the skeleton is dilated within the label.
    """

    weight: NonNegativeFloat = 1.0
    radius: NonNegativeInt = 2

    @override
    def _compute_overlap_losses(self, predictions: list[Tensor], target: Tensor) -> list[Tensor]:
        skeleton = _skeletonize_batch(target >= 0.5)
        for _ in range(self.radius):
            skeleton = torch.maximum(*_compute_axis_maxima(skeleton))
        skeleton = skeleton * target
        dice_losses = super()._compute_overlap_losses(predictions, target)
        return [
            dice_loss + self.weight * (1 - self._divide_sums(prediction * skeleton, skeleton))
            for prediction, dice_loss in zip(predictions, dice_losses, strict=True)
        ]


def compute_soft_skeleton(maps: Tensor, iterations: int) -> Tensor:
    """Compute a differentiable morphological skeleton.

    It is the soft union, over successive erosions, of the pixels that an opening removes.

    Args:
        maps: float32 (B, 1, H, W) in [0, 1].
        iterations: The number of erosions. Structures of a larger half-width have no skeleton.

    Returns:
        float32 (B, 1, H, W) in [0, 1].
    """
    skeleton = torch.zeros_like(maps)
    for _ in range(iterations + 1):
        eroded = -torch.maximum(*_compute_axis_maxima(-maps))
        residual = F.relu(maps - F.max_pool2d(eroded, 3, stride=1, padding=1))
        skeleton, maps = skeleton + residual * (1 - skeleton), eroded
    return skeleton


def _compute_axis_maxima(maps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima over 3 x 1 and over 1 x 3 neighborhoods."""
    return F.max_pool2d(maps, (3, 1), 1, (1, 0)), F.max_pool2d(maps, (1, 3), 1, (0, 1))


# As a custom operator, it is opaque to `torch.compile` and causes no graph break.
@torch.library.custom_op(
    "edgekit::skeletonize", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _skeletonize_batch(masks: Tensor) -> Tensor:
    """Map bool (B, 1, H, W) to float32 skeletons of the same shape, on the same device."""
    from skimage.morphology import skeletonize

    skeletons = np.stack([skeletonize(mask[0]) for mask in masks.numpy(force=True)])
    return torch.from_numpy(skeletons[:, None]).to(masks.device, torch.float32)


@_skeletonize_batch.register_fake
def _infer_skeleton_shape(masks: Tensor) -> Tensor:
    return masks.new_empty(masks.shape, dtype=torch.float32)
