"""The structure measure of Fan, Cheng, Liu, Li and Borji (2017), computed from histograms."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.images import Map
from edgekit.ops.jit import kernel
from edgekit.scoring.scorer import FloatArray
from edgekit.scoring.validation import IgnoreMask
from edgekit.scoring.weighted_f import EPS


def compute_block_histograms(
    prediction: Map, mask: NDArray[np.bool_], ignore: IgnoreMask = None
) -> NDArray[np.int64]:
    """Count the prediction's gray levels in the four blocks that meet at the mask's centroid.

    Args:
        prediction: uint8 (H, W).
        mask: bool (H, W), False on ignored pixels.
        ignore: bool (H, W), the pixels that are not counted.

    Returns:
        int64 (4, 2, 256), indexed by block, mask value and gray level.
    """
    area, row_sum, column_sum = _compute_moments(mask)
    # Zero-based coordinates are rounded half to even, as in pysodmetrics.
    split_row, split_column = (round(total / max(area, 1)) + 1 for total in (row_sum, column_sum))
    histograms = _count_gray_levels(prediction, mask.view(np.uint8), split_row, split_column)
    if ignore is not None:  # Ignored pixels were counted as background.
        ignore_bytes = ignore.astype(np.uint8, order="C")
        ignored_counts = _count_gray_levels(prediction, ignore_bytes, split_row, split_column)
        histograms[:, 0] -= ignored_counts[:, 1]
    return histograms


@kernel
def _compute_moments(mask: NDArray[np.bool_]) -> tuple[int, int, int]:
    area = row_sum = column_sum = 0
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            area += mask[y, x]
            row_sum += y * mask[y, x]
            column_sum += x * mask[y, x]
    return area, row_sum, column_sum


@kernel
def _count_gray_levels(
    prediction: Map, mask: Map, split_row: int, split_column: int
) -> NDArray[np.int64]:
    counts = np.zeros((4, 2, 256), np.int64)
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            block_index = 2 * (y >= split_row) + (x >= split_column)
            counts[block_index, min(mask[y, x], 1), prediction[y, x]] += 1
    return counts


class _RegionStatistics(NamedTuple):
    size: int
    mean: float
    squared_deviation_sum: float


@kernel
def _compute_statistics(histogram: NDArray[np.int64], values: FloatArray) -> _RegionStatistics:
    size = int(histogram.sum())
    # Dividing first gives a constant region a variance of exactly 0, which SSIM tests for.
    mean = (histogram / max(size, 1) * values).sum()
    return _RegionStatistics(size, mean, (histogram * (values - mean) ** 2).sum())


@kernel
def compute_s_measure(histograms: NDArray[np.int64], level_values: FloatArray) -> float:
    """Compute the S-measure of one image, in [0, 1].

    Args:
        histograms: The (4, 2, 256) output of `compute_block_histograms`.
        level_values: (256,), the saliency in [0, 1] that each gray level represents.
    """
    image_histograms = histograms[0] + histograms[1] + histograms[2] + histograms[3]
    background = _compute_statistics(image_histograms[0], 1 - level_values)
    foreground = _compute_statistics(image_histograms[1], level_values)
    if not (foreground.size and background.size):
        return foreground.mean + background.mean
    total = _compute_object_term(background) + _compute_object_term(foreground)
    for block in histograms:
        if block.any():
            total += block.sum() * _compute_ssim(block, level_values)
    return max(0.0, total / (2 * (background.size + foreground.size)))


@kernel
def _compute_object_term(region: _RegionStatistics) -> float:
    """Return the region's object score, weighted by its size."""
    deviation = math.sqrt(region.squared_deviation_sum / max(region.size - 1, 1))
    return region.size * 2 * region.mean / (region.mean**2 + 1 + deviation + EPS)


@kernel
def _compute_ssim(block: NDArray[np.int64], level_values: FloatArray) -> float:
    size, mean, squared_deviation_sum = _compute_statistics(block[0] + block[1], level_values)
    foreground_size = block[1].sum()
    mask_mean = foreground_size / size
    divisor = size - 1 + EPS
    centered_mask_sums = (1 - mask_mean) * block[1] - mask_mean * block[0]
    covariance = (centered_mask_sums * (level_values - mean)).sum() / divisor
    numerator = 4 * mean * mask_mean * covariance
    total_deviation = squared_deviation_sum + foreground_size * (1 - mask_mean)
    denominator = (mean**2 + mask_mean**2) * total_deviation / divisor
    return numerator / (denominator + EPS) if numerator else 1.0 * (denominator == 0)
