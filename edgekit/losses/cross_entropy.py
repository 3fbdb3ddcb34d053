"""Plain and class-balanced binary cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, override

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from edgekit.batch import Batch
from edgekit.losses.base import MultiOutputLoss

IMAGE_DIMS = (1, 2, 3)


@dataclass(frozen=True)
class CrossEntropy(MultiOutputLoss):
    """The mean of -w v log p - (1 - v) log(1 - p), where v is the fraction of annotators.

    Attributes:
        positive_weight: The weight w of the positive term.
    """

    positive_weight: PositiveFloat = 1.0

    takes_all_classes = True

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        votes = batch.votes
        positive_weights, negative_weights = self.positive_weight * votes, 1 - votes
        pixel_losses = [
            positive_weights * F.softplus(-logits) + negative_weights * F.softplus(logits)
            for logits in outputs
        ]
        return [(losses * batch.valid).mean() for losses in pixel_losses]


@dataclass(frozen=True)
class BalancedCrossEntropy(MultiOutputLoss):
    """HED's class-balanced cross-entropy, with RCF's handling of annotator disagreement.

    Positives are weighted by the image's fraction of negatives, and vice versa. The per-image
    losses are averaged over the batch. All classes of an image share its weights, as in CASENet.

    Attributes:
        negative_weight: An additional factor for the negatives, which no annotator labels.
        agreement: The minimum fraction of annotators for a positive. Labeled pixels below it are
            excluded from the loss.
        reduction: The weighted "sum" over an image's pixels, as published, or the weighted "mean".
    """

    negative_weight: PositiveFloat = 1.1
    agreement: PositiveFloat = 0.3
    reduction: Literal["mean", "sum"] = "mean"

    takes_all_classes = True

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        is_positive, is_negative = batch.classes(self.agreement)
        weights = compute_balanced_weights(is_positive, is_negative, self.negative_weight)
        image_losses = [
            (weights * compute_pixel_losses(logits, is_positive)).sum(IMAGE_DIMS)
            for logits in outputs
        ]
        if self.reduction == "mean":
            total_weights = weights.sum(IMAGE_DIMS).clamp_min(1e-6)
            image_losses = [losses / total_weights for losses in image_losses]
        return [losses.mean() for losses in image_losses]


def compute_balanced_weights(
    is_positive: Tensor, is_negative: Tensor, negative_weight: float
) -> Tensor:
    """Weight the positives by each image's fraction of negatives, and vice versa.

    The fractions count the pixels that are positive, or negative, for any class. The negatives of
    a class that an image lacks therefore have a weight.

    Args:
        is_positive: bool (B, K, H, W).
        is_negative: bool (B, K, H, W), disjoint from `is_positive`.
        negative_weight: An additional factor for the negatives.

    Returns:
        float32 (B, K, H, W), zero outside both masks.
    """
    positive_count = is_positive.any(1, keepdim=True).sum(IMAGE_DIMS, keepdim=True)
    negative_count = is_negative.any(1, keepdim=True).sum(IMAGE_DIMS, keepdim=True)
    pixel_count = (positive_count + negative_count).clamp_min(1)
    weights = is_positive * (negative_count / pixel_count)
    return weights + is_negative * (negative_weight * positive_count / pixel_count)


def compute_pixel_losses(logits: Tensor, is_positive: Tensor) -> Tensor:
    """Return the unreduced binary cross-entropy of `logits` with bool targets of the same shape."""
    return F.softplus(torch.where(is_positive, -logits, logits))
