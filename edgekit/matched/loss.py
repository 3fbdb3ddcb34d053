"""The loss of the MatchED head, and the weight of its gradient in the detector."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgekit.config.matched import DEFAULT_MATCHED, Distance
from edgekit.matched.target import matching_target


def matching_loss(
    logits: Tensor,
    labels: Tensor,
    alpha: float = DEFAULT_MATCHED.alpha,
    max_distance: int = DEFAULT_MATCHED.max_distance,
    min_confidence: float = DEFAULT_MATCHED.min_confidence,
    *,
    valid: Tensor | None = None,
    annotators: Tensor | None = None,
    distance: Distance = DEFAULT_MATCHED.distance,
    summed: bool = False,
) -> Tensor:
    """Compute the cross-entropy between the head's logits and their `matching_target`.

    Args:
        logits: (B, K, H, W), for K classes.
        labels: Binary (B, K, A, H, W) for A annotators, or (B, A, H, W) if K is 1.
        alpha, max_distance, min_confidence, annotators, distance: See `matching_target`.
        valid: Binary (B, 1, H, W). Invalid pixels add nothing to the loss.
        summed: Whether to sum over pixels and annotators and average over images, as published.
            By default, the loss is the mean over all three.

    Returns:
        A float32 scalar.

    Raises:
        EdgekitError: If a shape, a value or a setting is invalid.
    """
    logits = logits.float()
    target = matching_target(
        torch.sigmoid(logits.detach()),
        labels,
        alpha,
        max_distance,
        min_confidence,
        valid=valid,
        annotators=annotators,
        distance=distance,
    )
    if summed and annotators is None:
        annotators = torch.full((len(labels),), labels.shape[-3], device=logits.device)
    return compute_target_loss(logits, target, valid, annotators if summed else None)


def compute_target_loss(
    logits: Tensor, target: Tensor, valid: Tensor | None, annotators: Tensor | None = None
) -> Tensor:
    """Compute the cross-entropy of `matching_loss` for a given target.

    Args:
        logits: float32 (B, K, H, W).
        target: float32 (B, K, H, W) in [0, 1].
        valid: Binary (B, 1, H, W), or None if all pixels are valid.
        annotators: (B,). If given, the loss is summed over pixels and this many annotators.

    Returns:
        A float32 scalar.
    """
    weights = None if valid is None else valid.to(logits.device).float()
    if annotators is None:
        return F.binary_cross_entropy_with_logits(logits, target, weights)
    pixel_losses = F.binary_cross_entropy_with_logits(logits, target, weights, reduction="none")
    return (pixel_losses.sum((2, 3)) * annotators.to(logits.device)[:, None]).mean()


def weigh_feedback(
    head_input: Tensor, weight: float, detector_loss: Tensor | float, head_loss: Tensor | float
) -> None:
    """Scale the gradient that flows from the head into the detector. Call it before `backward`.

    The detector receives the gradient of a head loss that is `weight` times its own loss, so
    `weight` has the same meaning for a sum, a mean and a ranking loss. The gradient of the head's
    own parameters is unchanged. Tensor losses avoid a device synchronization.

    Args:
        head_input: The tensor that was passed to the head.
        weight: The ratio of the head's loss to the detector's, at least 0.
        detector_loss: The value of the detector's loss.
        head_loss: The value of the head's loss.
    """
    if head_input.requires_grad:
        detector_value = torch.as_tensor(detector_loss).detach()
        head_value = torch.as_tensor(head_loss).detach()
        factor = torch.where(head_value == 0, 0, weight * detector_value.abs() / head_value)
        head_input.register_hook(lambda gradient: gradient * factor)
