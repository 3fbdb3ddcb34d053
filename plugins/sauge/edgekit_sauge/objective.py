"""SAUGE's multi-granularity labels and its three losses. Each loss is a mean over all pixels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor
from torch.nn import functional as F

from edgekit import Batch, Loss

SIDE_WEIGHT = 0.5
DIVERSITY_WEIGHT = 0.1


def compute_objective(
    outputs: Sequence[Tensor], batch: Batch, outline_counts: Tensor | None, loss: Loss
) -> Tensor:
    """Compute the weighted sum of the guide, side and diversity losses.

    Args:
        outputs: The coarse, medium, fine and fused logits, each (B, 1, H, W).
        batch: A single-class batch.
        outline_counts: (B, 1, H, W) from SAM, or None for other foundation models.
        loss: The loss for the coarse, medium and fine outputs.

    Returns:
        A scalar.
    """
    *side_logits, fused_logits = outputs
    labels = build_granularity_labels(batch)
    single_annotator = batch.annotators.clamp_max(1)
    side_loss = sum(
        loss(logits, replace(batch, labels=label, annotators=single_annotator))
        for logits, label in zip(side_logits, labels, strict=True)
    )
    diversity_loss = compute_diversity_loss(side_logits, labels, batch.valid)
    guide_loss = compute_guide_loss(fused_logits, batch, outline_counts)
    return guide_loss + SIDE_WEIGHT * side_loss + DIVERSITY_WEIGHT * diversity_loss


def build_granularity_labels(batch: Batch) -> list[Tensor]:
    """Return nested coarse, medium and fine labels, each bool (B, 1, H, W).

    They are the cumulative unions of the sparsest, the median and the densest annotation.
    """
    counts = batch.annotators[:, None]
    is_padding = torch.arange(batch.labels.shape[1], device=counts.device) >= counts
    densities = batch.labels.sum((2, 3)).float().masked_fill(is_padding, torch.inf)
    last_rank = (counts - 1).clamp_min(0)
    median_rank = torch.minimum((counts + 1) // 2, last_rank)
    ranks = torch.cat([torch.zeros_like(last_rank), median_rank, last_rank], 1)
    indices = densities.argsort(stable=True).gather(1, ranks)
    sparse, median, dense = batch.labels.take_along_dim(indices[..., None, None], 1).split(1, 1)
    return [sparse, sparse | median, sparse | median | dense]


def compute_side_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the class-balanced cross-entropy with the union of the annotations."""
    return _compute_balanced_losses(logits, batch.votes > 0, batch.valid).mean()


def compute_diversity_loss(
    side_logits: Sequence[Tensor], labels: Sequence[Tensor], valid: Tensor
) -> Tensor:
    """Return the paper's "differ" loss, which rewards outputs that differ where their labels do."""
    pairs = combinations(zip(map(torch.sigmoid, side_logits), labels, strict=True), 2)
    differences = [
        ((first_map - second_map).abs() * ((first_label ^ second_label) & valid)).mean()
        for (first_map, first_label), (second_map, second_label) in pairs
    ]
    return -torch.stack(differences).sum()


def compute_guide_loss(logits: Tensor, batch: Batch, outline_counts: Tensor | None) -> Tensor:
    """Return the loss of the fused map against a label sampled from the annotators' distribution.

    Negative pixels on the outlines of SAM's masks have a lower weight.
    """
    votes = batch.votes
    sampled_votes = votes + ((votes * (1 - votes)).sqrt() + 0.001) * torch.randn_like(votes)
    label = sampled_votes >= 0.2
    log_weights = sampled_votes.clamp(0, 1).cos()
    if outline_counts is not None:
        image_dims = (1, 2, 3)
        outline_area = (outline_counts > 0).sum(image_dims, keepdim=True).clamp_min(1)
        mean_count = outline_counts.sum(image_dims, keepdim=True) / outline_area
        log_weights = log_weights - ~label * outline_counts / mean_count.clamp_min(1)
    return (log_weights.exp() * _compute_balanced_losses(logits, label, batch.valid)).mean()


def _compute_balanced_losses(logits: Tensor, label: Tensor, valid: Tensor) -> Tensor:
    """Return each pixel's cross-entropy, weighted by the opposite class's fraction of the batch."""
    positive_fraction = (label & valid).sum() / valid.sum().clamp_min(1)
    weights = torch.where(label, 1 - positive_fraction, 1.1 * positive_fraction) * valid
    return weights * F.softplus(torch.where(label, -logits, logits))
