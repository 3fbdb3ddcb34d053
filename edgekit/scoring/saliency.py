"""Saliency scores: the F-measures, MAE, and the S- and E-measures."""

from dataclasses import dataclass
from typing import override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import EdgekitError
from edgekit.images import Map
from edgekit.labels import Labels
from edgekit.scoring.s_measure import compute_block_histograms, compute_s_measure
from edgekit.scoring.scorer import FloatArray, Rows, Scorer, compute_f_measure, divide_or_zero
from edgekit.scoring.validation import IgnoreMask
from edgekit.scoring.weighted_f import EPS, compute_weighted_f

_GRAY_LEVELS = np.arange(256) / 255
_ADAPTIVE_SCORES = ("adaptive_recall", "adaptive_precision", "adaptive_f", "adaptive_e")
_PER_IMAGE_SCORES = ("mae", "s_measure", "weighted_f", *_ADAPTIVE_SCORES)


@dataclass(frozen=True)
class SaliencyScorer(Scorer):
    """Compares a prediction with one mask, pixel by pixel, at all 256 gray levels.

    Attributes:
        stretch: Whether each prediction is first min-max normalized to [0, 1].
    """

    stretch: bool

    beta_squared = 0.3
    image_ranking_score = "weighted_f"

    @property
    @override
    def fields(self) -> list[tuple]:
        # `selected` counts the background and the foreground pixels at or above each gray level.
        score_fields = [(name, np.float64) for name in _PER_IMAGE_SCORES]
        return [("selected", np.int64, (2, 256)), *score_fields]

    def _compute_level_values(self, prediction: Map) -> FloatArray:
        """Return the saliency in [0, 1] that each of the 256 gray levels represents."""
        minimum, maximum = _GRAY_LEVELS[prediction.min()], _GRAY_LEVELS[prediction.max()]
        if self.stretch and minimum < maximum:
            return ((_GRAY_LEVELS - minimum) / (maximum - minimum)).clip(0, 1)
        return _GRAY_LEVELS

    @override
    def measure(
        self, prediction: Map, labels: Labels, ignore: IgnoreMask = None
    ) -> dict[str, ArrayLike]:
        if len(labels) != 1:
            raise EdgekitError(
                f"Saliency is scored against one mask for each image, got {len(labels)}."
            )
        mask = labels[0]
        values = self._compute_level_values(prediction if ignore is None else prediction[~ignore])
        block_histograms = compute_block_histograms(prediction, mask, ignore)
        histograms = block_histograms.sum(axis=0)
        pixel_count = histograms.sum()
        cumulative_counts = histograms[:, ::-1].cumsum(axis=1)[:, ::-1]
        cumulative_counts = np.hstack([cumulative_counts, [[0], [0]]])
        quantized_values = (values * 255).astype(np.int64)

        adaptive_threshold = np.minimum(2 * (histograms.sum(axis=0) / pixel_count @ values), 1)
        adaptive_counts = cumulative_counts[:, np.searchsorted(values, adaptive_threshold)]
        adaptive_scores = self._compute_binary_scores(
            *adaptive_counts.tolist(), *cumulative_counts[:, 0].tolist()
        )
        return {
            "selected": cumulative_counts[:, np.searchsorted(quantized_values, np.arange(256))],
            "weighted_f": compute_weighted_f(prediction, values, mask),
            "mae": (histograms[0] @ values + histograms[1] @ (1 - values)) / pixel_count,
            "s_measure": compute_s_measure(block_histograms, values),
            **dict(zip(_ADAPTIVE_SCORES, adaptive_scores, strict=True)),
        }

    def _compute_binary_scores(
        self,
        false_positives: NDArray,
        true_positives: NDArray,
        background_size: NDArray,
        foreground_size: NDArray,
    ) -> list[FloatArray]:
        """Return the recall, precision, F-measure and E-measure of thresholded predictions."""
        recall = divide_or_zero(true_positives, foreground_size)
        precision = divide_or_zero(true_positives, true_positives + false_positives)
        return [
            recall,
            precision,
            compute_f_measure(recall, precision, self.beta_squared),
            _compute_e_measure(false_positives, true_positives, background_size, foreground_size),
        ]

    def _compute_image_curves(self, rows: Rows) -> list[FloatArray]:
        """Return the recall, precision, F-measure and E-measure, each as (images, 256)."""
        false_positives, true_positives = rows["selected"].swapaxes(0, 1)
        return self._compute_binary_scores(
            false_positives, true_positives, false_positives[:, :1], true_positives[:, :1]
        )

    @override
    def compute_terms(self, rows: Rows) -> FloatArray:
        score_columns = [rows[name] for name in _PER_IMAGE_SCORES]
        curves = self._compute_image_curves(rows)
        return np.column_stack([*curves, *score_columns, np.ones(len(rows))])

    @staticmethod
    def _compute_means(totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the (4, 256) mean curves, and the means of `_PER_IMAGE_SCORES`."""
        means = totals[:-1] / totals[-1]
        return means[: 4 * 256].reshape(4, 256), means[4 * 256 :]

    @override
    def scores(self, totals: FloatArray) -> dict[str, float]:
        (recall, precision, image_first_f, e_measure), mean_scores = self._compute_means(totals)
        curve_first_f = compute_f_measure(recall, precision, self.beta_squared)
        scores = {
            "max_f": curve_first_f.max(),
            "mean_f": curve_first_f.mean(),
            "max_f_image_first": image_first_f.max(),
            "mean_f_image_first": image_first_f.mean(),
            **dict(zip(_PER_IMAGE_SCORES, mean_scores, strict=True)),
            "max_e": e_measure.max(),
            "mean_e": e_measure.mean(),
        }
        return {name: float(score) for name, score in scores.items()}

    @override
    def find_best_point(self, totals: FloatArray) -> dict[str, float]:
        curve = np.stack(self.curve(totals))
        best_index = compute_f_measure(curve[1], curve[2], self.beta_squared).argmax()
        threshold, recall, precision = curve[:, best_index].tolist()
        return {"threshold": threshold, "recall": recall, "precision": precision}

    @override
    def curve(self, totals: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        recall, precision, _, _ = self._compute_means(totals)[0]
        return _GRAY_LEVELS, recall, precision

    @override
    def compute_image_scores(self, rows: Rows) -> dict[str, FloatArray]:
        _, _, f_measure, e_measure = self._compute_image_curves(rows)
        scores = {name: rows[name] for name in _PER_IMAGE_SCORES}
        return {"max_f": f_measure.max(axis=1), **scores, "max_e": e_measure.max(axis=1)}

    @override
    def compute_outcome_masks(
        self, prediction: Map, labels: Labels, threshold: float
    ) -> NDArray[np.bool_]:
        positives = (self._compute_level_values(prediction) >= threshold)[prediction]
        mask = labels[0]
        return np.stack([positives & mask, ~positives & mask, positives & ~mask])


def _compute_e_measure(
    false_positives: NDArray,
    true_positives: NDArray,
    background_size: NDArray,
    foreground_size: NDArray,
) -> FloatArray:
    """Compute the enhanced alignment measure (Fan et al., 2018) from the confusion matrix."""
    pixel_count = background_size + foreground_size
    positive_count = false_positives + true_positives
    confusion_matrix = {
        (1, 1): true_positives,
        (1, 0): false_positives,
        (0, 1): foreground_size - true_positives,
        (0, 0): background_size - false_positives,
    }
    alignment_sum = np.zeros(np.shape(true_positives))
    for (predicted_value, label_value), count in confusion_matrix.items():
        prediction_bias = predicted_value - positive_count / pixel_count
        label_bias = label_value - foreground_size / pixel_count
        alignment = 2 * prediction_bias * label_bias / (prediction_bias**2 + label_bias**2 + EPS)
        alignment_sum += count * (1 + alignment) ** 2 / 4
    alignment_sum = np.where(background_size == 0, positive_count, alignment_sum)
    alignment_sum = np.where(foreground_size == 0, pixel_count - positive_count, alignment_sum)
    # The reference divides by the pixel count minus 1, so a perfect prediction scores just over 1.
    return alignment_sum / np.maximum(pixel_count - 1, 1)
