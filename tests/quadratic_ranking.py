"""Reference implementations of RankED's losses, with one matrix entry per pair of pixels.

Each loss takes flat scores and certainties, and returns its value and its gradient.
"""

import torch


def build_ramp_matrix(queries, scores, delta):
    return (scores[None] - queries[:, None]).div_(2 * delta).add_(0.5).clamp_(0, 1)


def compute_rank_loss(scores, certainty, delta, interpolated=False):
    is_positive, gradient = certainty > 0, torch.zeros_like(scores)
    positives, negatives = scores[is_positive], scores[~is_positive]
    if not len(positives):
        return scores.new_zeros(()), gradient
    negatives_above = build_ramp_matrix(positives, negatives, delta)
    false_positives = negatives_above.sum(1)
    ranks = build_ramp_matrix(positives, positives, delta).sum(1)
    weights = 1 / (ranks + false_positives + (0.5 if interpolated else 0))
    errors = false_positives * weights
    if interpolated:
        is_below = positives[None] <= positives[:, None]
        min_errors = torch.where(is_below, errors[None], torch.inf).amin(1)
        weights, errors = weights * torch.where(errors > 0, min_errors / errors, 1), min_errors
    gradient[is_positive], gradient[~is_positive] = -errors, weights @ negatives_above
    return errors.mean(), gradient / len(positives)


def compute_sort_loss(scores, certainty, delta):
    is_positive, gradient = certainty > 0, torch.zeros_like(scores)
    positives, levels = scores[is_positive], certainty[is_positive]
    if not len(positives):
        return scores.new_zeros(()), gradient
    ramps = build_ramp_matrix(positives, positives, delta)
    ordered = ramps * (levels[None] >= levels[:, None])
    inverted = ramps * (levels[None] < levels[:, None])
    errors = ramps @ (1 - levels) / ramps.sum(1) - ordered @ (1 - levels) / ordered.sum(1)
    weights = torch.where(inverted.sum(1) > 1e-10, errors / inverted.sum(1), 0)
    gradient[is_positive] = 2 * (weights @ inverted - errors)
    return errors.mean(), gradient / len(positives)


def compute_rank_sort_loss(scores, certainty, delta):
    terms = compute_rank_loss(scores, certainty, delta), compute_sort_loss(scores, certainty, delta)
    return tuple(first + second for first, second in zip(*terms, strict=True))
