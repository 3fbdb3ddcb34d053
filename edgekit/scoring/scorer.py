"""The interface through which commands, Metrics and reports score any task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.config.tolerance import Tolerance
from edgekit.images import Map
from edgekit.labels import Labels
from edgekit.scoring.validation import IgnoreMask

type FloatArray = NDArray[np.float64]
type Rows = NDArray[Any]
"""A structured array with one row of statistics for each image. No pixels are retained."""

SCORE_TITLES = {
    "ods": "ODS",
    "ois": "OIS",
    "iap": "iAP",
    "ap": "AP",
    "r50": "R50",
    "ac": "AC",
    "max_f": "max F",
    "mean_f": "mean F",
    "max_f_image_first": "max F (image first)",
    "mean_f_image_first": "mean F (image first)",
    "adaptive_f": "adaptive F",
    "adaptive_precision": "adaptive precision",
    "adaptive_recall": "adaptive recall",
    "weighted_f": "weighted F",
    "mae": "MAE",
    "s_measure": "S-measure",
    "max_e": "max E",
    "mean_e": "mean E",
    "adaptive_e": "adaptive E",
    "dice": "Dice",
    "iou": "IoU",
    "cl_dice": "clDice",
    "auc": "AUC",
    "mean_dice": "mean Dice",
    "component_error": "component error",
}
UNRANKED_SCORES = frozenset({"ap"})
"""Scores that are reported only for comparison with papers. AP can fall as predictions improve."""


def divide_or_zero(numerator: ArrayLike, denominator: ArrayLike) -> FloatArray:
    """Return `numerator / denominator` elementwise, with 0 where `denominator` is 0."""
    return np.divide(numerator, np.where(denominator, denominator, np.inf))


def compute_f_measure(
    recall: FloatArray, precision: FloatArray, beta_squared: float = 1
) -> FloatArray:
    """Return the F-beta measure elementwise, with 0 where recall and precision are both 0."""
    return divide_or_zero(
        (1 + beta_squared) * precision * recall, beta_squared * precision + recall
    )


@dataclass(frozen=True)
class Scorer(ABC):
    """One evaluation protocol with its settings.

    `measure` reduces an image to a row of statistics, and `compute_terms` maps rows to additive
    terms. Every score is a function of the sum of those terms over images, called `totals`. Any
    subset or bootstrap resample of the images can therefore be scored without measuring again.

    Attributes:
        protocol: The protocol's name.
        tolerance: The matching radius, or None for a task that compares pixel by pixel.
        thresholds: The number of thresholds, or None for a task that uses all gray levels.
        beta_squared: The weight of recall in this benchmark's F-measure.
        image_ranking_score: The key of `compute_image_scores` by which a report ranks images.
    """

    protocol: str
    tolerance: Tolerance | None
    thresholds: int | None

    beta_squared: ClassVar[float]
    image_ranking_score: ClassVar[str]

    @property
    @abstractmethod
    def fields(self) -> list[tuple]:
        """The NumPy dtype fields that this scorer adds to a row."""

    @abstractmethod
    def measure(
        self, prediction: Map, labels: Labels, ignore: IgnoreMask = None
    ) -> dict[str, ArrayLike]:
        """Compute the values of `fields` for one image.

        Args:
            prediction: uint8 (H, W), 0 on ignored pixels.
            labels: bool (A, H, W), False on ignored pixels.
            ignore: bool (H, W), or None.
        """

    @abstractmethod
    def compute_terms(self, rows: Rows) -> FloatArray:
        """Return each image's contribution to the totals, as an (images, terms) array."""

    @abstractmethod
    def scores(self, totals: FloatArray) -> dict[str, float]:
        """Return the benchmark's scores, keyed as in `SCORE_TITLES`. An undefined score is NaN."""

    @abstractmethod
    def find_best_point(self, totals: FloatArray) -> dict[str, float]:
        """Return the `threshold`, `recall` and `precision` that maximize the F-measure."""

    def find_operating_point(self, totals: FloatArray) -> dict[str, float]:
        """Return the `threshold`, `recall` and `precision` at which the scores are reported."""
        return self.find_best_point(totals)

    @abstractmethod
    def curve(self, totals: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the thresholds in ascending order, and the recall and precision at each."""

    @abstractmethod
    def compute_image_scores(self, rows: Rows) -> dict[str, FloatArray]:
        """Return the per-image scores by name, each as an (images,) array."""

    @abstractmethod
    def compute_outcome_masks(
        self, prediction: Map, labels: Labels, threshold: float
    ) -> NDArray[np.bool_]:
        """Return bool (3, H, W): true positives, false negatives and false positives."""
