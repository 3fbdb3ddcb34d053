"""ODS, OIS, AP and R50 from match counts, as in the Berkeley and Dollár toolboxes.

The last axis of a `counts` array has four entries: matched label pixels, all label pixels, matched
predicted pixels and all predicted pixels. The axis before it runs over T ascending thresholds.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.scoring.scorer import FloatArray, compute_f_measure, divide_or_zero

_INTERPOLATION_WEIGHTS = np.linspace(0, 1, 100)
_AP_RECALL_SAMPLES = np.arange(101) / 100


class OperatingPoint(NamedTuple):
    """A point on a precision-recall curve, with its F-measure."""

    threshold: float
    recall: float
    precision: float
    f: float


def make_thresholds(count: int) -> FloatArray:
    """Return `count` evenly spaced thresholds in the open interval (0, 1)."""
    return np.linspace(1 / (count + 1), 1 - 1 / (count + 1), count)


def compute_recall_precision(counts: NDArray) -> tuple[FloatArray, FloatArray]:
    """Return the recall and the precision of (..., 4) counts, with 0 for an empty denominator."""
    recall = divide_or_zero(counts[..., 0], counts[..., 1])
    precision = divide_or_zero(counts[..., 2], counts[..., 3])
    return recall, precision


def find_best_point(counts: NDArray) -> OperatingPoint:
    """Return the point of maximum F for (T, 4) counts, interpolating between thresholds."""
    curve = np.stack([make_thresholds(len(counts)), *compute_recall_precision(counts)])
    if len(counts) > 1:
        weights = _INTERPOLATION_WEIGHTS
        curve = (curve[:, 1:, None] * weights + curve[:, :-1, None] * (1 - weights)).reshape(3, -1)
    f_measures = compute_f_measure(curve[1], curve[2])
    best_index = f_measures.argmax()
    threshold, recall, precision = curve[:, best_index].tolist()
    return OperatingPoint(threshold, recall, precision, float(f_measures[best_index]))


def select_per_image_best_counts(counts: NDArray) -> NDArray:
    """Select each image's counts at its best threshold, for OIS: (images, T, 4) -> (images, 4)."""
    best_indices = compute_f_measure(*compute_recall_precision(counts)).argmax(axis=1)
    return counts[np.arange(len(counts)), best_indices]


def find_unique_recalls(recall: FloatArray) -> NDArray[np.intp]:
    """Return the index of the lowest threshold for each distinct recall, by ascending recall."""
    return np.unique(recall, return_index=True)[1]


def compute_average_precision(recall: FloatArray, precision: FloatArray) -> float:
    """Return the toolbox's AP: the area under the curve, over only the recalls that it spans."""
    indices = find_unique_recalls(recall)
    if len(indices) < 2:
        return 0.0
    samples = np.interp(_AP_RECALL_SAMPLES, recall[indices], precision[indices], left=0, right=0)
    # The toolbox divides 101 samples by 100, and every published AP depends on that.
    return float(samples.sum() / 100)


def compute_interpolated_ap(recall: FloatArray, precision: FloatArray) -> float:
    """Return the area, from recall 0, under the maximum precision at each or any higher recall.

    Unlike the toolbox's AP, it does not penalize a curve that starts at a high recall.
    """
    order = np.argsort(recall, kind="stable")
    envelope = np.maximum.accumulate(precision[order][::-1])[::-1]
    heights = (envelope + np.append(envelope[0], envelope[:-1])) / 2
    return float(np.diff(recall[order], prepend=0) @ heights)


def compute_r50(recall: FloatArray, precision: FloatArray) -> float:
    """Return the highest recall at a precision of at least 0.5, or NaN if there is none."""
    order = np.lexsort((precision, recall))[::-1]
    recall, precision = recall[order], precision[order]
    if not (precision >= 0.5).any():
        return np.nan
    first_index = int(np.argmax(precision >= 0.5))
    crossing = slice(max(first_index - 1, 0), first_index + 1)
    return float(np.interp(0.5, precision[crossing], recall[crossing]))
