"""The target edge map, and the loss on decoded pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgekit import Batch

AGREEMENT = 0.3
"""The minimum fraction of annotators for a positive pixel."""

_LINEAR_MARGIN = 0.05


def build_target_map(batch: Batch) -> Tensor:
    """Return the fraction of annotators (B, 1, H, W), set to 1 where it reaches `AGREEMENT`."""
    votes = batch.votes
    return votes.masked_fill(votes >= AGREEMENT, 1)


def to_logits(decoded: Tensor) -> Tensor:
    """Return the logit, extrapolated linearly near 0 and 1, which decoded values can overshoot."""
    clamped = decoded.clamp(_LINEAR_MARGIN, 1 - _LINEAR_MARGIN)
    return torch.logit(clamped) + (decoded - clamped) / (_LINEAR_MARGIN * (1 - _LINEAR_MARGIN))


def compute_pixel_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the cross-entropy, balanced over the batch, without pixels below `AGREEMENT`."""
    votes = batch.votes
    is_positive, is_negative = (votes >= AGREEMENT) & batch.valid, (votes == 0) & batch.valid
    positive_count, negative_count = is_positive.sum(), is_negative.sum()
    positive_losses = negative_count * is_positive * F.softplus(-logits)
    negative_losses = 1.1 * positive_count * is_negative * F.softplus(logits)
    pixel_count = (positive_count + negative_count).clamp_min(1)
    return (positive_losses + negative_losses).mean() / pixel_count
