"""The MatchED target: one positive pixel for each labeled pixel."""

from typing import get_args

import numpy as np
import torch
from torch import Tensor

from edgekit.batch import PackedLabels, pack_mask, to_bool_mask
from edgekit.config.matched import DEFAULT_MATCHED, Distance
from edgekit.errors import EdgekitError
from edgekit.matched.pending_target import PendingTarget


def matching_target(
    probabilities: Tensor,
    labels: Tensor,
    alpha: float = DEFAULT_MATCHED.alpha,
    max_distance: int = DEFAULT_MATCHED.max_distance,
    min_confidence: float = DEFAULT_MATCHED.min_confidence,
    *,
    valid: Tensor | None = None,
    annotators: Tensor | None = None,
    distance: Distance = DEFAULT_MATCHED.distance,
) -> Tensor:
    """Match each annotator's labeled pixels one to one to nearby predicted pixels.

    The matching is exact on the whole image. It has the maximum number of pairs and, among
    those, the minimum total of `distance - alpha * probability`. It runs on the host, so
    `labels`, `valid` and `annotators` may stay on the CPU while `probabilities` is on a GPU.

    Args:
        probabilities: (B, K, H, W) in [0, 1], for K classes.
        labels: Binary (B, K, A, H, W) for A annotators, or (B, A, H, W) if K is 1.
        alpha: The weight of the probability in the cost of a pair.
        max_distance: The maximum distance within a pair, in pixels.
        min_confidence: The minimum probability of a candidate pixel.
        valid: Binary (B, 1, H, W). Invalid pixels are neither labels nor candidates.
        annotators: (B,), the number of each image's annotators. Further maps are ignored.
        distance: The metric, "manhattan" as published, or "euclidean".

    Returns:
        float32 (B, K, H, W): the mean over annotators of a map that is 1 at each matched
        candidate and at each unmatched labeled pixel.

    Raises:
        EdgekitError: If a shape, a value or a setting is invalid.

    >>> probabilities = torch.tensor([[[[0.0, 0.3, 0.9, 0.3, 0.0]]]])
    >>> matching_target(probabilities, torch.tensor([[[[1, 0, 0, 0, 0]]]])).flatten().tolist()
    [0.0, 0.0, 1.0, 0.0, 0.0]
    """
    _check_settings(alpha, max_distance, min_confidence, distance)
    _check_shapes(probabilities, labels, valid)
    if not probabilities.numel():
        return torch.zeros(probabilities.shape, dtype=torch.float32, device=probabilities.device)
    label_masks = to_bool_mask(labels, "labels").numpy(force=True)
    if valid is None:
        valid_masks = np.ones((len(labels), *labels.shape[-2:]), bool)
    else:
        valid_masks = to_bool_mask(valid, "valid").numpy(force=True)[:, 0]
    packed_labels = PackedLabels(
        pack_mask(label_masks if labels.ndim == 5 else label_masks[:, None]),
        pack_mask(valid_masks),
        _resolve_annotators(annotators, len(labels), labels.shape[-3]),
        labels.shape[-1],
    )
    settings = alpha, max_distance, min_confidence, distance
    return PendingTarget(probabilities, packed_labels, *settings).wait()


def _resolve_annotators(annotators: Tensor | None, batch_size: int, max_count: int) -> list[int]:
    if annotators is None:
        return [max_count] * batch_size
    counts = annotators.tolist()
    if annotators.shape != (batch_size,) or not set(counts) <= set(range(max_count + 1)):
        raise EdgekitError(
            f"annotators must hold {batch_size} counts from 0 to {max_count}, got {counts}."
        )
    return [*map(int, counts)]


def _check_shapes(probabilities: Tensor, labels: Tensor, valid: Tensor | None) -> None:
    shape = tuple(probabilities.shape)
    if len(shape) != 4:
        raise EdgekitError(
            f"probabilities must have the shape (B, 1, H, W) or (B, K, H, W), got {shape}."
        )
    num_classes = labels.shape[1] if labels.ndim == 5 else 1
    if labels.ndim not in (4, 5) or (len(labels), num_classes, *labels.shape[-2:]) != shape:
        raise EdgekitError(
            "labels must have the shape (B, A, H, W) for one class or (B, K, A, H, W) for K, to "
            f"match probabilities {shape}, got {tuple(labels.shape)}."
        )
    if valid is not None and valid.shape != (valid_shape := (shape[0], 1, *shape[2:])):
        raise EdgekitError(f"valid must have the shape {valid_shape}, got {tuple(valid.shape)}.")


def _check_settings(alpha: float, max_distance: int, min_confidence: float, distance: str) -> None:
    for name, value, maximum in (
        ("alpha", alpha, 1e6),
        ("max_distance", max_distance, 1e6),
        ("min_confidence", min_confidence, 1),
    ):
        if not 0 <= value <= maximum:
            raise EdgekitError(f"{name} must be between 0 and {maximum:,.0f}, got {value}.")
    if distance not in get_args(Distance):
        raise EdgekitError(f"distance must be one of {get_args(Distance)}, got {distance!r}.")
