"""The settings that scores depend on, and the measurement of one image under them."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from edgekit._utils.parallel import map_with_idle_workers
from edgekit.config.tasks import TASKS, TaskName, get_task
from edgekit.config.tolerance import Tolerance, normalize_tolerance
from edgekit.errors import EdgekitError, suggest_name
from edgekit.images import Map
from edgekit.labels import Labels, prepare_labels
from edgekit.scoring.factory import build_scorer
from edgekit.scoring.scorer import Rows, Scorer
from edgekit.scoring.validation import IgnoreMask, is_inverted, validate_inputs

type Predictions = Map | Mapping[str, Map]
"""One uint8 (H, W) prediction for all protocols, or one for each protocol by name.

With classes, each is (K, H, W).
"""

MAX_THRESHOLDS = 1000

# The row fields that every task has. Their names are stored in scores.npz.
_COMMON_FIELDS: list[tuple] = [
    ("diagonal", np.float64),
    ("label_pixels", np.int64),
    ("thick", np.bool_),
    ("inverted", np.bool_),
    ("ignored_pixels", np.int64),
    ("label_checksum", np.int64),
]


@dataclass(frozen=True)
class ScoreSettings:
    """A task with its protocols, matching radius and thresholds. See `create`."""

    task: TaskName
    protocols: tuple[str, ...]
    tolerance: Tolerance | None
    thresholds: int | None
    threshold: float | None = None
    class_names: tuple[str, ...] = ()
    class_thresholds: tuple[float, ...] = ()

    @classmethod
    def create(
        cls,
        task: str,
        protocols: Sequence[str] | None = None,
        tolerance: Tolerance | None = None,
        thresholds: int | None = None,
        threshold: float | Sequence[float] | None = None,
        class_names: Sequence[str] = (),
    ) -> Self:
        """Validate settings, and replace each None with the task's default.

        Args:
            task: The name of a task, such as "edge".
            protocols: Names of the task's protocols.
            tolerance: A fraction of the image's diagonal, or pixels such as "2px".
            thresholds: The number of thresholds, from 1 to `MAX_THRESHOLDS`.
            threshold: The probability in (0, 1] at which the mask task binarizes a prediction,
                or one for each class. The attribute is then their mean.
            class_names: The classes, each of which is scored alone.

        Raises:
            EdgekitError: A name is unknown, or a value is out of range or unused by the task.
        """
        task_config = get_task(task)
        protocols = tuple(dict.fromkeys(protocols or task_config.default_protocols))
        for protocol in protocols:
            if protocol not in task_config.protocols:
                hint = suggest_name(protocol, task_config.protocols)
                raise EdgekitError(f"The {task} task has no protocol {protocol!r}. {hint}")
            if protocol in task_config.own_label_protocols and len(protocols) > 1:
                raise EdgekitError(f"The protocol {protocol!r} has its own labels. Score it alone.")
        class_thresholds: tuple[float, ...] = ()
        if isinstance(threshold, Sequence):
            class_thresholds = tuple(map(float, threshold))
            if not 0 < len(class_thresholds) == len(class_names):
                raise EdgekitError(
                    f"threshold has {len(class_thresholds)} values for {len(class_names)} classes."
                )
            for class_threshold in class_thresholds:
                cls.create(task, threshold=class_threshold)
            threshold = sum(class_thresholds) / len(class_thresholds)
        if not task_config.is_thin:
            if len(protocols) > 1:
                raise EdgekitError(f"The {task} task takes one protocol, got {list(protocols)}.")
            for name, value in ("tolerance", tolerance), ("thresholds", thresholds):
                if value is not None:
                    raise EdgekitError(
                        f"The {task} task compares pixel by pixel at all 256 gray levels, so it "
                        f"cannot use {name}={value}. Leave out `{name}`."
                    )
        if thresholds is not None and not 1 <= thresholds <= MAX_THRESHOLDS:
            raise EdgekitError(f"thresholds must be from 1 to {MAX_THRESHOLDS}, got {thresholds}.")
        if threshold is None:
            threshold = task_config.threshold if task_config.has_fixed_threshold else None
        elif not task_config.has_fixed_threshold:
            raise EdgekitError(
                f"The {task} task is scored over all thresholds, so it cannot use "
                f"threshold={threshold}. Omit `threshold`, or choose the mask task."
            )
        elif not 0 < threshold <= 1:
            raise EdgekitError(f"threshold must be above 0 and at most 1, got {threshold}.")
        return cls(
            task_config.name,
            protocols,
            task_config.tolerance if tolerance is None else normalize_tolerance(tolerance),
            thresholds or task_config.thresholds,
            None if threshold is None else float(threshold),
            tuple(class_names),
            class_thresholds,
        )

    @cached_property
    def class_settings(self) -> list["ScoreSettings"]:
        """The single-class settings of each class, or these settings if they name no class."""
        thresholds = self.class_thresholds or [self.threshold] * (len(self.class_names) or 1)
        return [
            replace(self, threshold=threshold, class_names=(), class_thresholds=())
            for threshold in thresholds
        ]

    @property
    def keeps_labels(self) -> bool:
        """Whether thick labels are matched as they are, without thinning."""
        return self.protocols[0] in TASKS[self.task].own_label_protocols

    @property
    def is_thin(self) -> bool:
        """Whether the task matches lines within a tolerance, rather than comparing regions."""
        return TASKS[self.task].is_thin

    @property
    def final_protocol(self) -> str:
        """The protocol that scores the model's final output, on which AC is measured."""
        return "crisp" if "crisp" in self.protocols else self.protocols[0]

    @property
    def primary_metric(self) -> str:
        """The key of the score that ranks results."""
        return TASKS[self.task].primary_metric

    @property
    def beta_squared(self) -> float:
        """The weight of recall in the task's F-measure."""
        return self.scorers[self.protocols[0]].beta_squared

    @cached_property
    def scorers(self) -> dict[str, Scorer]:
        """The scorer of each protocol."""
        return {
            protocol: build_scorer(
                TASKS[self.task], protocol, self.tolerance, self.thresholds, self.threshold
            )
            for protocol in self.protocols
        }

    @cached_property
    def dtype(self) -> np.dtype:
        """The structured dtype of an image's row."""
        crispness_fields = [("ac", np.float64)] if self.is_thin else []
        scorer_fields = [field for scorer in self.scorers.values() for field in scorer.fields]
        return np.dtype(_COMMON_FIELDS + crispness_fields + scorer_fields)

    def split_classes(
        self, predictions: Predictions, labels: Labels, ignore: IgnoreMask = None
    ) -> list[tuple[Predictions, Labels, IgnoreMask]]:
        """Return the arguments of `prepare` for each of `class_settings`.

        Args:
            predictions: uint8 (K, H, W), or such an array for each protocol.
            labels: bool (K, A, H, W). For one class, the arrays need no class axis.
            ignore: bool (H, W) or (K, H, W), or None.

        Raises:
            EdgekitError: An array has another number of classes.
        """
        if not (class_count := len(self.class_names)):
            return [(predictions, labels, ignore)]

        def add_class_axis(array: np.ndarray, ndim: int, name: str) -> np.ndarray:
            stacked = array[None] if array.ndim == ndim - 1 else array
            if stacked.ndim != ndim or len(stacked) != class_count:
                raise EdgekitError(
                    f"With {class_count} classes, the {name} must have {ndim} axes and a first "
                    f"axis of that length, got {array.shape}."
                )
            return stacked

        if not isinstance(predictions, Mapping):
            predictions = dict.fromkeys(self.protocols, predictions)
        maps = {key: add_class_axis(array, 3, "predictions") for key, array in predictions.items()}
        labels = add_class_axis(labels, 4, "labels")
        ignore_masks: Any = [ignore] * class_count
        if ignore is not None and ignore.ndim == 3:
            ignore_masks = add_class_axis(ignore, 3, "ignore masks")
        return [
            ({key: array[index] for key, array in maps.items()}, labels[index], ignore_masks[index])
            for index in range(class_count)
        ]

    def prepare(
        self, predictions: Predictions, labels: Labels, ignore: IgnoreMask = None
    ) -> tuple[dict[str, Map], Labels, bool]:
        """Validate one class's arrays, and zero the ignored pixels before any filtering.

        Args:
            predictions: uint8 (H, W), or such an array for each protocol.
            labels: bool (A, H, W).
            ignore: bool (H, W), or None.

        Returns:
            The prediction for each protocol, the labels to match, and whether the labels were
            thick and have been thinned.

        Raises:
            EdgekitError: An array has the wrong dtype or shape.
        """
        prepared_predictions = {}
        for protocol in self.protocols:
            prediction = predictions[protocol] if isinstance(predictions, Mapping) else predictions
            validate_inputs(prediction, labels, ignore)
            if ignore is not None and not getattr(self.scorers[protocol], "is_pre_seal", False):
                prediction = prediction * ~ignore
            prepared_predictions[protocol] = np.ascontiguousarray(prediction)
        labels = np.ascontiguousarray(labels if ignore is None else labels & ~ignore)
        if self.keeps_labels:
            return prepared_predictions, labels, False
        return prepared_predictions, *prepare_labels(labels, TASKS[self.task])

    def measure(self, predictions: Predictions, labels: Labels, ignore: IgnoreMask = None) -> Rows:
        """Reduce one image to its row. The arguments are those of `prepare` or `split_classes`.

        Returns:
            An array of `dtype` with one row, or with none if every pixel is ignored. With classes,
            a row has K elements.
        """
        if self.class_names:
            class_arrays = self.split_classes(predictions, labels, ignore)
            pairs = zip(self.class_settings, class_arrays, strict=True)
            rows = [settings.measure(*arrays) for settings, arrays in pairs]
            row_count = min(map(len, rows))
            return np.stack([class_rows[:row_count] for class_rows in rows], axis=1)
        predictions, labels, was_thick = self.prepare(predictions, labels, ignore)
        if ignore is not None and ignore.all():
            return np.zeros(0, self.dtype)
        final_prediction = predictions[self.final_protocol]
        row = np.zeros(1, self.dtype)
        row["diagonal"] = math.hypot(*final_prediction.shape)
        row["label_pixels"] = np.count_nonzero(labels)
        row["label_checksum"] = _compute_label_checksum(labels)
        row["thick"] = was_thick
        row["inverted"] = is_inverted(final_prediction, labels, ignore)
        row["ignored_pixels"] = 0 if ignore is None else np.count_nonzero(ignore)
        if self.is_thin:
            from edgekit.scoring.boundary import compute_crispness  # numba is slow to import.

            row["ac"] = compute_crispness(final_prediction)

        def measure_protocol(protocol: str) -> Mapping[str, Any]:
            return self.scorers[protocol].measure(predictions[protocol], labels, ignore)

        for fields in map_with_idle_workers(measure_protocol, self.protocols):
            for field, value in fields.items():
                row[field] = value
        return row


def _compute_label_checksum(labels: Labels) -> int:
    """Return a checksum that depends neither on annotator order nor on empty annotators."""
    return sum(zlib.crc32(np.packbits(label).data) for label in labels if label.any())
