"""Scores of filled thin structures: Dice, IoU, clDice, AUC and the connected component error."""

import math
from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import EdgekitError
from edgekit.images import Map
from edgekit.labels import Labels
from edgekit.scoring.scorer import FloatArray, Rows, Scorer, compute_f_measure, divide_or_zero
from edgekit.scoring.validation import IgnoreMask

_LEVEL_COUNT = 256
_GRAY_LEVELS = np.arange(_LEVEL_COUNT) / 255


@dataclass(frozen=True)
class MaskScorer(Scorer):
    """Compares a prediction with one mask, at a threshold that is fixed in advance.

    Dice, IoU, clDice and AUC are computed from pixel counts that are summed over the images.
    `mean_dice` and `component_error` are means of per-image values.

    Attributes:
        threshold: A pixel is positive if its gray level divided by 255 is at least this.
    """

    threshold: float

    beta_squared = 1.0
    image_ranking_score = "dice"

    @property
    @override
    def fields(self) -> list[tuple]:
        return [
            # The number of background and of foreground pixels at each gray level.
            ("histograms", np.int64, (2, _LEVEL_COUNT)),
            # For the prediction's skeleton and the label's: its pixels in the other mask, and all.
            ("skeletons", np.int64, (2, 2)),
            # The number of 8-connected components of the prediction and of the label.
            ("components", np.int64, (2,)),
        ]

    @override
    def measure(
        self, prediction: Map, labels: Labels, ignore: IgnoreMask = None
    ) -> dict[str, ArrayLike]:
        # These imports are slow, and the other tasks' scorers do not need them.
        from scipy import ndimage
        from skimage.morphology import skeletonize

        if len(labels) != 1:
            raise EdgekitError(
                f"A mask is scored against one label for each image, got {len(labels)} annotators. "
                "Pass one annotator's mask, or their majority vote."
            )
        label, predicted_mask = labels[0], (self.threshold <= _GRAY_LEVELS)[prediction]
        histograms = np.array(
            [np.bincount(prediction[mask], minlength=_LEVEL_COUNT) for mask in (~label, label)]
        )
        if ignore is not None:  # Ignored pixels arrive as background at gray level 0.
            histograms[0, 0] -= np.count_nonzero(ignore)
        skeleton_counts, component_counts = [], []
        for mask, other_mask in (predicted_mask, label), (label, predicted_mask):
            is_covered = other_mask[skeletonize(mask)]
            skeleton_counts.append((np.count_nonzero(is_covered), is_covered.size))
            component_counts.append(ndimage.label(mask, np.ones((3, 3), bool))[1])
        return {
            "histograms": histograms,
            "skeletons": skeleton_counts,
            "components": component_counts,
        }

    @override
    def compute_terms(self, rows: Rows) -> FloatArray:
        image_scores = self.compute_image_scores(rows)
        return np.column_stack(
            [
                rows["histograms"].reshape(-1, 2 * _LEVEL_COUNT),
                rows["skeletons"].reshape(-1, 4),
                np.nan_to_num(image_scores["dice"]),
                ~np.isnan(image_scores["dice"]),
                image_scores["component_error"],
                np.ones(len(rows)),
            ]
        )

    @override
    def scores(self, totals: FloatArray) -> dict[str, float]:
        skeleton_counts = totals[2 * _LEVEL_COUNT : -4].reshape(2, 2)
        dice_sum, nonempty_count, component_error_sum, image_count = totals[-4:]
        scores = self._compute_pixel_scores(_get_histograms(totals), skeleton_counts) | {
            "mean_dice": dice_sum / nonempty_count if nonempty_count else math.nan,
            "component_error": component_error_sum / image_count,
        }
        return {name: float(score) for name, score in scores.items()}

    @override
    def compute_image_scores(self, rows: Rows) -> dict[str, FloatArray]:
        """Return the per-image scores. Overlaps are NaN if prediction and label are both empty."""
        scores = self._compute_pixel_scores(rows["histograms"], rows["skeletons"])
        predicted_counts, label_counts = rows["components"].T.astype(np.float64)
        is_empty = predicted_counts + label_counts == 0
        scores = {name: np.where(is_empty, np.nan, values) for name, values in scores.items()}
        return scores | {"component_error": np.abs(predicted_counts - label_counts)}

    def _compute_pixel_scores(
        self, histograms: NDArray, skeleton_counts: NDArray
    ) -> dict[str, FloatArray]:
        """Score `histograms` (..., 2, 256) and `skeleton_counts` (..., 2, 2)."""
        background, foreground = np.moveaxis(histograms, -2, 0).astype(np.float64)
        is_positive = self.threshold <= _GRAY_LEVELS
        intersection = foreground[..., is_positive].sum(-1)
        union = foreground.sum(-1) + background[..., is_positive].sum(-1)
        coverage = divide_or_zero(skeleton_counts[..., 0], skeleton_counts[..., 1])
        # The AUC is the fraction of (foreground, background) pairs in order. A tie counts half.
        ordered_count = (foreground * (background.cumsum(-1) - background / 2)).sum(-1)
        pair_count = foreground.sum(-1) * background.sum(-1)
        return {
            "dice": divide_or_zero(2 * intersection, union + intersection),
            "iou": divide_or_zero(intersection, union),
            "cl_dice": compute_f_measure(coverage[..., 1], coverage[..., 0]),
            "auc": ordered_count / np.where(pair_count, pair_count, np.nan),
        }

    @override
    def curve(self, totals: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        false_positives, true_positives = _get_histograms(totals)[:, ::-1].cumsum(1)[:, ::-1]
        recall = divide_or_zero(true_positives, true_positives[0])
        precision = divide_or_zero(true_positives, true_positives + false_positives)
        return _GRAY_LEVELS[1:], recall[1:], precision[1:]

    @override
    def find_best_point(self, totals: FloatArray) -> dict[str, float]:
        """Return the point of the highest Dice. Among ties, it is the closest to `threshold`."""
        thresholds, recall, precision = self.curve(totals)
        dice = compute_f_measure(recall, precision)
        index = np.lexsort((np.abs(thresholds - self.threshold), -dice))[0]
        return _make_point(thresholds[index], recall[index], precision[index])

    @override
    def find_operating_point(self, totals: FloatArray) -> dict[str, float]:
        thresholds, recall, precision = self.curve(totals)
        index = np.searchsorted(thresholds, self.threshold)
        return _make_point(self.threshold, recall[index], precision[index])

    @override
    def compute_outcome_masks(
        self, prediction: Map, labels: Labels, threshold: float
    ) -> NDArray[np.bool_]:
        positives, label = (threshold <= _GRAY_LEVELS)[prediction], labels[0]
        return np.stack([positives & label, ~positives & label, positives & ~label])


def _get_histograms(totals: FloatArray) -> FloatArray:
    return totals[: 2 * _LEVEL_COUNT].reshape(2, _LEVEL_COUNT)


def _make_point(threshold: float, recall: float, precision: float) -> dict[str, float]:
    return {"threshold": float(threshold), "recall": float(recall), "precision": float(precision)}
