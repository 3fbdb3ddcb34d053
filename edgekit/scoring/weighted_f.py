"""The weighted F-measure of Margolin, Zelnik-Manor and Tal (2014)."""

import numpy as np
from numpy.typing import NDArray

from edgekit.images import Map
from edgekit.ops.jit import kernel
from edgekit.scoring.scorer import FloatArray

EPS = 2.0**-52
_BLUR_RADIUS = 3
_BLUR_WEIGHTS = np.exp(-(np.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1) ** 2) / (2 * 5**2))
_BLUR_WEIGHTS /= _BLUR_WEIGHTS.sum()
# Indexed by squared distance to the mask. At larger distances the weight rounds to 2.
_FALSE_POSITIVE_WEIGHTS = 2 - 0.5 ** (np.sqrt(np.arange(256**2)) / 5)


def compute_weighted_f(prediction: Map, level_values: FloatArray, mask: NDArray[np.bool_]) -> float:
    """Compute the weighted F-measure of one image, which is 0 for an empty mask.

    Args:
        prediction: uint8 (H, W).
        level_values: (256,), the saliency in [0, 1] that each gray level represents.
        mask: bool (H, W).
    """
    area = np.count_nonzero(mask)
    if not area:
        return 0.0
    errors = np.zeros((mask.shape[0] + 2 * _BLUR_RADIUS, mask.shape[1] + 2 * _BLUR_RADIUS))
    false_positives = _propagate_errors(
        prediction, level_values, mask, _FALSE_POSITIVE_WEIGHTS, errors
    )
    true_positives = area - _sum_false_negatives(errors, mask, _BLUR_WEIGHTS)
    recall = true_positives / area
    precision = true_positives / (true_positives + false_positives + EPS)
    return float(2 * precision * recall / (precision + recall + EPS))


@kernel
def _find_nearest_rows(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return the row of the nearest mask pixel in each pixel's column; the upper one on a tie."""
    height, width = mask.shape
    nearest_rows = np.empty((height, width), np.int32)
    last_rows = np.full(width, -2 * height, np.int32)
    for y in range(height):
        for x in range(width):
            last_rows[x] = y if mask[y, x] else last_rows[x]
            nearest_rows[y, x] = last_rows[x]
    last_rows[:] = 4 * height
    for y in range(height - 1, -1, -1):
        for x in range(width):
            last_rows[x] = y if mask[y, x] else last_rows[x]
            is_nearer = last_rows[x] - y < y - nearest_rows[y, x]
            nearest_rows[y, x] = last_rows[x] if is_nearer else nearest_rows[y, x]
    return nearest_rows


@kernel
def _propagate_errors(
    prediction: Map,
    level_values: FloatArray,
    mask: NDArray[np.bool_],
    weights: FloatArray,
    errors: FloatArray,
) -> float:
    """Fill the padded `errors` with the error of each pixel's nearest mask pixel.

    This is Felzenszwalb and Huttenlocher's distance transform. It uses integers, so that ties
    break as in SciPy's, on which published scores depend: leftward, then upward.

    Returns:
        The weighted sum of the false positives.
    """
    height, width = mask.shape
    nearest_rows = _find_nearest_rows(mask)
    columns = np.flatnonzero(nearest_rows[0] >= 0)
    # The lower envelope of the parabolas x -> (x - column)^2 + (y - row)^2, minus the common x^2.
    vertices = np.empty(len(columns), np.int64)
    offsets = np.empty(len(columns), np.int64)
    false_positives = 0.0
    for y in range(height):
        last = -1
        for column in columns:
            offset = column**2 + (y - nearest_rows[y, column]) ** 2
            while last > 0 and (offsets[last] - offsets[last - 1]) * (column - vertices[last]) >= (
                offset - offsets[last]
            ) * (vertices[last] - vertices[last - 1]):
                last -= 1
            last += 1
            vertices[last], offsets[last] = column, offset
        index = 0
        for x in range(width):
            while index < last and offsets[index + 1] - offsets[index] < 2 * x * (
                vertices[index + 1] - vertices[index]
            ):
                index += 1
            column = vertices[index]
            nearest_level = prediction[nearest_rows[y, column], column]
            errors[y + _BLUR_RADIUS, x + _BLUR_RADIUS] = 1 - level_values[nearest_level]
            if not mask[y, x]:
                squared_distance = min(offsets[index] + x * (x - 2 * column), len(weights) - 1)
                false_positives += level_values[prediction[y, x]] * weights[squared_distance]
    return false_positives


@kernel
def _sum_false_negatives(
    errors: FloatArray, mask: NDArray[np.bool_], blur_weights: FloatArray
) -> float:
    """Sum, over the mask, the minimum of each pixel's error and its blurred error."""
    height, width = mask.shape
    vertical_blur = np.empty(errors.shape[1])
    false_negatives = 0.0
    for y in range(height):
        if not mask[y].any():
            continue
        vertical_blur[:] = 0
        for offset in range(2 * _BLUR_RADIUS + 1):
            row, weight = errors[y + offset], blur_weights[offset]
            for x in range(len(vertical_blur)):
                vertical_blur[x] += weight * row[x]
        for x in range(width):
            if mask[y, x]:
                blurred_error = 0.0
                for offset in range(2 * _BLUR_RADIUS + 1):
                    blurred_error += blur_weights[offset] * vertical_blur[x + offset]
                false_negatives += min(errors[y + _BLUR_RADIUS, x + _BLUR_RADIUS], blurred_error)
    return false_negatives
