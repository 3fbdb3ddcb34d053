"""Confidence intervals for score differences, over test images and over training seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgekit.scoring.result import Result
from edgekit.scoring.scorer import FloatArray

RESAMPLE_COUNT = 2000
CLASS_RESAMPLE_COUNT = 500
"""The number of resamples of a result with classes, each of which scores every class."""
CONFIDENCE_LEVEL = 0.95
_RESAMPLE_BATCH_SIZE = 250


class Difference(NamedTuple):
    """A score difference with the bounds of its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes 0."""
        return self.low > 0 or self.high < 0


def compute_bootstrap_scores(result: Result, protocol: str) -> dict[str, FloatArray]:
    """Score `RESAMPLE_COUNT` resamples of the images, drawn with replacement.

    The resamples depend only on the image names, so two results on the same images are paired.

    Returns:
        Each score by name, with one value for each resample.
    """
    image_count = len(result.names)
    resample_count = CLASS_RESAMPLE_COUNT if result.settings.class_names else RESAMPLE_COUNT
    name_ranks = np.argsort(np.argsort(result.names, kind="stable"))
    rng = np.random.default_rng(0)
    probabilities = np.full(image_count, 1 / image_count)
    weight_batches = (
        rng.multinomial(image_count, probabilities, _RESAMPLE_BATCH_SIZE)[:, name_ranks]
        for _ in range(resample_count // _RESAMPLE_BATCH_SIZE)
    )
    samples = list(result.compute_weighted_scores(protocol, weight_batches))
    return {name: np.array([scores[name] for scores in samples]) for name in samples[0]}


def estimate_difference(
    scores: Sequence[float], baseline_scores: Sequence[float], bootstrap_differences: FloatArray
) -> Difference:
    """Estimate the difference of two methods' mean scores, with a confidence interval.

    With one seed for each method, the interval is the bootstrap's percentile interval, and does not
    cover training variance. Otherwise it combines Welch's interval over seeds with a normal
    interval over images. A method with one seed is assumed to have the other method's variance.

    Args:
        scores: The method's score for each seed.
        baseline_scores: The baseline's score for each seed.
        bootstrap_differences: The difference of the two means on each resample of the images.

    Returns:
        The difference, which is NaN if any score is undefined.
    """
    value = float(np.mean(scores) - np.mean(baseline_scores))
    upper_quantile = (1 + CONFIDENCE_LEVEL) / 2
    groups = [group for group in (scores, baseline_scores) if len(group) > 1]
    if not groups:
        low, high = np.quantile(bootstrap_differences, [(1 - CONFIDENCE_LEVEL) / 2, upper_quantile])
        return Difference(value, float(low), float(high))
    from scipy.special import stdtrit

    seed_counts = np.array([len(group) for group in groups])
    weights = 1 / seed_counts + (len(groups) == 1)
    variances = weights * [np.var(group, ddof=1) for group in groups]
    degrees_of_freedom = np.inf
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (seed_counts - 1)).sum()
    seed_term = stdtrit(degrees_of_freedom, upper_quantile) ** 2 * variances.sum()
    image_term = stdtrit(np.inf, upper_quantile) ** 2 * np.var(bootstrap_differences)
    half_width = float(np.sqrt(seed_term + image_term))
    return Difference(value, value - half_width, value + half_width)
