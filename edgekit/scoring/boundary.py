"""The boundary benchmark, which scores edges and skeletons."""

from dataclasses import dataclass
from functools import partial
from typing import override

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.config.tolerance import Tolerance
from edgekit.images import Map, quantize
from edgekit.labels import Labels
from edgekit.ops.jit import kernel
from edgekit.ops.nms import suppress_non_maxima
from edgekit.ops.thinning import thin
from edgekit.scoring import curves
from edgekit.scoring.counts import compute_match_masks, count_matches, find_min_gray_levels
from edgekit.scoring.scorer import FloatArray, Rows, Scorer, compute_f_measure, divide_or_zero
from edgekit.scoring.validation import IgnoreMask


def compute_crispness(prediction: Map) -> float:
    """Return the fraction of a uint8 (H, W) map's sum that NMS retains. AC is its mean."""
    maxima = suppress_non_maxima(prediction, radius=2, smooth=False, divisor=255)
    return float(divide_or_zero(_sum_quotients(maxima, 1), _sum_quotients(prediction, 255)))


@partial(kernel, fastmath={"reassoc"})
def _sum_quotients(values: NDArray, divisor: int) -> float:
    """Return the float64 sum of the float32 quotients `values / divisor`."""
    total, flat_values = np.float64(0), values.ravel()
    for index in range(len(flat_values)):
        total += np.float32(flat_values[index]) / np.float32(divisor)
    return total


@dataclass(frozen=True)
class BoundaryScorer(Scorer):
    """Matches predicted pixels one to one with label pixels, at every threshold.

    The attributes below select the protocol's steps, in the order in which they are applied.

    Attributes:
        normalize: Divide the prediction by its maximum.
        smooth: Smooth the prediction before non-maximum suppression (NMS).
        suppress: Apply NMS.
        thin: Thin the thresholded prediction.
        drop_isolated: Remove predicted pixels that have no predicted neighbor.
        is_pre_seal: Apply SBD's original rules. An image without a label pixel counts nothing, and
            ignored pixels, which must be beyond the tolerance of any label, are removed last.
    """

    tolerance: Tolerance
    thresholds: int
    normalize: bool = False
    smooth: bool = False
    suppress: bool = False
    thin: bool = False
    drop_isolated: bool = False
    is_pre_seal: bool = False

    beta_squared = 1
    image_ranking_score = "f"

    @property
    @override
    def fields(self) -> list[tuple]:
        return [(self.protocol, np.int64, (self.thresholds, 4))]

    @override
    def measure(
        self, prediction: Map, labels: Labels, ignore: IgnoreMask = None
    ) -> dict[str, ArrayLike]:
        if self.is_pre_seal and not labels.any():
            return {self.protocol: 0}
        counts = count_matches(
            self._preprocess(prediction, find_min_gray_levels(self.thresholds)[0]),
            labels,
            tolerance=self.tolerance,
            thresholds=self.thresholds,
            thin=self.thin,
            drop_isolated=self.drop_isolated,
        )
        if self.is_pre_seal and ignore is not None:  # These pixels have no label to match.
            probabilities = prediction / 255
            for row, threshold in zip(counts, curves.make_thresholds(self.thresholds), strict=True):
                row[3] -= np.count_nonzero(thin(probabilities >= threshold) & ignore)
        return {self.protocol: counts}

    def _preprocess(self, prediction: Map, min_gray_level: int = 1) -> Map:
        """Apply the steps that precede thresholding. NMS may skip levels below `min_gray_level`."""
        if not (self.normalize or self.suppress):
            return prediction
        divisor = max(int(prediction.max()), 1) if self.normalize else 255
        if not self.suppress:
            return quantize(np.divide(prediction, divisor, dtype=np.float32))
        min_value = (min_gray_level - 1) / 255
        return quantize(
            suppress_non_maxima(
                prediction, smooth=self.smooth, divisor=divisor, min_value=min_value
            )
        )

    @override
    def compute_terms(self, rows: Rows) -> FloatArray:
        counts = rows[self.protocol]
        ois_counts = curves.select_per_image_best_counts(counts)
        return np.hstack([counts.reshape(len(rows), -1), ois_counts], dtype=np.float64)

    @staticmethod
    def split_totals(totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the (T, 4) counts by threshold, and the (4,) counts at per-image thresholds."""
        return totals[:-4].reshape(-1, 4), totals[-4:]

    @override
    def scores(self, totals: FloatArray) -> dict[str, float]:
        counts, ois_counts = self.split_totals(totals)
        curve = curves.compute_recall_precision(counts)
        return {
            "ods": curves.find_best_point(counts).f,
            "ois": float(compute_f_measure(*curves.compute_recall_precision(ois_counts))),
            "iap": curves.compute_interpolated_ap(*curve),
            "ap": curves.compute_average_precision(*curve),
            "r50": curves.compute_r50(*curve),
        }

    @override
    def find_best_point(self, totals: FloatArray) -> dict[str, float]:
        threshold, recall, precision, _ = curves.find_best_point(self.split_totals(totals)[0])
        return {"threshold": threshold, "recall": recall, "precision": precision}

    @override
    def curve(self, totals: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        recall, precision = curves.compute_recall_precision(self.split_totals(totals)[0])
        return curves.make_thresholds(self.thresholds), recall, precision

    @override
    def compute_image_scores(self, rows: Rows) -> dict[str, FloatArray]:
        points = np.array([curves.find_best_point(counts) for counts in rows[self.protocol]])
        return dict(zip(curves.OperatingPoint._fields, points.T, strict=True))

    @override
    def compute_outcome_masks(
        self, prediction: Map, labels: Labels, threshold: float
    ) -> NDArray[np.bool_]:
        binary_map = (self._preprocess(prediction) / 255 >= threshold).view(np.uint8)
        return compute_match_masks(
            binary_map,
            labels,
            tolerance=self.tolerance,
            thin=self.thin,
            drop_isolated=self.drop_isolated,
        )
