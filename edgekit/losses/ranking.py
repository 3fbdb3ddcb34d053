"""RankED's losses (Cetinkaya, Kalkan and Akbas, CVPR 2024), computed exactly in O(n log n).

All valid pixels of a batch are ranked together by probability. Scores within `delta` of each other
are partially tied. The gradients are error-driven updates, not derivatives of the loss values:
each positive's gradient is minus its error, and the pixels that cause the error share the opposite
gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, override

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from edgekit.batch import Batch
from edgekit.losses.base import MultiOutputLoss
from edgekit.losses.ramps import LowerCertaintyRampMatrix, RampMatrix


@dataclass(frozen=True)
class Rank(MultiOutputLoss):
    """One minus a smoothed average precision. A pixel that any annotator labels is positive.

    Attributes:
        delta: The score difference within which two pixels are partially tied.
    """

    delta: PositiveFloat = 0.1

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        targets = _merge_annotators(batch.labels)
        return [
            compute_ranking_loss(logits.sigmoid(), targets, batch.valid, self.delta)
            for logits in outputs
        ]


@dataclass(frozen=True)
class InterpolatedAP(MultiOutputLoss):
    """`Rank` with interpolated precision: the maximum precision at any lower score.

    Attributes:
        delta: The score difference within which two pixels are partially tied.
    """

    delta: PositiveFloat = 0.4

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        targets, valid = _merge_annotators(batch.labels), batch.valid
        return [
            compute_ranking_loss(logits.sigmoid(), targets, valid, self.delta, interpolated=True)
            for logits in outputs
        ]


@dataclass(frozen=True)
class RankSort(MultiOutputLoss):
    """`Rank`, plus a term that sorts the positives by annotator agreement.

    Attributes:
        delta: The score difference within which two pixels are partially tied.
        radius: The distance in pixels within which annotators agree. The default is the
            tolerance of the BSDS500 benchmark.
        sort_weight: The weight of the sorting term.
    """

    delta: PositiveFloat = 0.1
    radius: Annotated[float, Field(ge=0, le=64)] = 4.34
    sort_weight: NonNegativeFloat = 1.0

    @override
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        certainty = compute_certainty(batch.labels, batch.annotators, self.radius)
        return [
            compute_ranking_loss(
                logits.sigmoid(), certainty, batch.valid, self.delta, sort_weight=self.sort_weight
            )
            for logits in outputs
        ]


def compute_certainty(labels: Tensor, annotators: Tensor, radius: float) -> Tensor:
    """Compute the fraction of annotators with a label within `radius` of each labeled pixel.

    Args:
        labels: bool (B, A, H, W).
        annotators: int64 (B,), the number of annotators of each image.
        radius: A Euclidean distance in pixels.

    Returns:
        float32 (B, 1, H, W) in [0, 1], zero at unlabeled pixels.
    """
    padding = int(radius)
    height, width = labels.shape[-2:]
    padded = F.pad(labels.to(torch.uint8), (padding,) * 4)
    # Dilate by a disk from its outermost rows inwards, so that each row reuses the horizontal
    # dilation of the previous one.
    row_dilated, half_width = padded.narrow(3, padding, width).clone(), 0
    dilated = torch.zeros_like(labels, dtype=torch.uint8)
    for row_offset in range(padding, -1, -1):
        while math.hypot(row_offset, half_width + 1) <= radius:
            half_width += 1
            for shift in (-half_width, half_width):
                row_dilated |= padded.narrow(3, padding + shift, width)
        for shift in (-row_offset, row_offset):
            dilated |= row_dilated.narrow(2, padding + shift, height)
    vote_counts = dilated.sum(1, keepdim=True, dtype=torch.int16) * _merge_annotators(labels)
    return vote_counts / annotators.clamp_min(1).view(-1, 1, 1, 1)


def compute_ranking_loss(
    scores: Tensor,
    certainty: Tensor,
    valid: Tensor,
    delta: float,
    *,
    interpolated: bool = False,
    sort_weight: float = 0.0,
) -> Tensor:
    """Compute a ranking loss over all valid pixels.

    Args:
        scores: Non-negative floats of any shape.
        certainty: The same shape, in [0, 1]. Pixels with a certainty above 0 are positive.
        valid: bool, the same shape.
        delta: The score difference within which two pixels are partially tied.
        interpolated: Whether to use interpolated precision.
        sort_weight: The weight of the term that sorts the positives by certainty.

    Returns:
        A scalar whose gradient is the error-driven update. It is 0 if there is no positive.
    """
    if scores.is_mps:  # MPS has no float64.
        tensors = scores.cpu(), certainty.cpu(), valid.cpu()
        loss = compute_ranking_loss(
            *tensors, delta, interpolated=interpolated, sort_weight=sort_weight
        )
        return loss.to(scores.device)
    scores = scores.flatten().to(torch.promote_types(scores.dtype, torch.float32))
    detached = scores.detach()
    compute = _ranking_operator if torch.compiler.is_compiling() else _compute_value_and_gradient
    value, gradient = compute(
        detached, certainty.flatten(), valid.flatten(), delta, interpolated, sort_weight
    )
    # The second term is zero, but carries `gradient` to `scores` and any NaN to the loss.
    return value + ((scores - detached) * gradient).sum()


def _compute_value_and_gradient(
    scores: Tensor,
    certainty: Tensor,
    valid: Tensor,
    delta: float,
    interpolated: bool,
    sort_weight: float,
) -> tuple[Tensor, Tensor]:
    sorted_scores, order = _sort_scores(scores)
    is_labeled, is_valid = (mask.index_select(0, order) for mask in (certainty.bool(), valid))
    positive_indices = (is_labeled & is_valid).nonzero().squeeze(1)
    if not len(positive_indices):
        return scores.new_zeros(()), scores.new_zeros(scores.shape)

    positive_scores = sorted_scores[positive_indices]
    positive_matrix = RampMatrix.from_sorted(positive_scores, positive_scores, delta)
    full_matrix = RampMatrix.from_sorted(sorted_scores, positive_scores, delta)
    is_negative = (is_valid & ~is_labeled).double()
    ranks = positive_matrix.sum_above(torch.ones_like(positive_scores))
    false_positives = full_matrix.sum_above(is_negative)
    # Interpolated AP counts a pixel's tie with itself as 1, not as 0.5.
    errors = false_positives / (ranks + false_positives + (0.5 if interpolated else 0))
    if interpolated:
        errors = errors.cummin(0).values
    gradient = full_matrix.sum_below(_divide_or_zero(errors, false_positives)).mul_(is_negative)
    gradient[positive_indices] = -errors
    if sort_weight:
        positive_certainty = certainty[order[positive_indices]].double()
        sort_errors, sort_gradient = _compute_sort_term(positive_matrix, ranks, positive_certainty)
        errors = errors + sort_weight * sort_errors
        gradient[positive_indices] += sort_weight * sort_gradient

    gradient = gradient.div_(len(positive_indices)).to(scores.dtype)
    return errors.mean().to(scores.dtype), torch.empty_like(gradient).scatter_(0, order, gradient)


# The intermediate shapes depend on the labels, so a compiled graph calls it as an opaque operator.
_ranking_operator = torch.library.custom_op(
    "edgekit::ranking_value_and_gradient",
    _compute_value_and_gradient,
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_ranking_operator.register_fake
def _infer_output_shapes(scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return scores.new_empty(()), scores.new_empty(scores.shape)


def _compute_sort_term(
    positive_matrix: RampMatrix, ranks: Tensor, certainty: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the sorting error and its gradient for each positive.

    The error is the mean uncertainty of the positives ranked above a pixel, minus its target: the
    same mean without the positives that are less certain than the pixel.
    """
    uncertainty = 1 - certainty
    inversions = LowerCertaintyRampMatrix(positive_matrix, certainty)
    inversion_counts = inversions.sum_above(torch.ones_like(uncertainty))
    excess = inversions.sum_above(uncertainty)
    targets = (positive_matrix.sum_above(uncertainty) - excess) / (ranks - inversion_counts)
    errors = (excess - inversion_counts * targets) / ranks
    # The authors' code doubles the gradient of this term, but not its value.
    return errors, 2 * (inversions.sum_below(_divide_or_zero(errors, inversion_counts)) - errors)


def _divide_or_zero(numerators: Tensor, denominators: Tensor) -> Tensor:
    return torch.where(denominators > 1e-10, numerators / denominators, 0)


def _sort_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending scores as float64, and their indices in `scores`."""
    # Non-negative floats sort like their bit patterns, and torch sorts integers much faster.
    bits, order = scores.view(torch.int32 if scores.itemsize == 4 else torch.int64).sort()
    return bits.view(scores.dtype).double(), order


def _merge_annotators(labels: Tensor) -> Tensor:
    """Return the union over annotators, as uint8 (B, 1, H, W)."""
    return labels.to(torch.uint8).amax(1, keepdim=True)
