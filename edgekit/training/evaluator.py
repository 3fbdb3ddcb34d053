"""Predicting and scoring the images of one DataLoader, over all ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DistributedSampler

from edgekit._utils.allocator import release_freed_memory
from edgekit.batch import Batch
from edgekit.config.tasks import Task
from edgekit.images import quantize
from edgekit.metrics import create_metric
from edgekit.scoring.class_result import merge_class_results
from edgekit.scoring.result import Result

EXAMPLE_COUNT = 4
EXAMPLE_COLUMNS = ("image", "raw", "crisp", "label")
_BATCH_PIXELS = 2**21  # The size of an inference batch on a GPU.

type PredictFunction = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""Maps images (B, C, H, W) and any teacher maps to raw and crisp probabilities (B, K, H, W)."""


@dataclass(frozen=True)
class Validation:
    """The result of a validation. With several classes, scores are means over the classes.

    Attributes:
        scores: Every score, by a key such as `crisp/ods`, and each class's primary
            score, by a key such as `crisp/ods/road`.
        primary_scores: The score that ranks checkpoints, by protocol. The raw map's is first, and
            the head's is last.
        thresholds: The thresholds of the `ModelConfig`, by field name.
        curves: Recall and precision by protocol.
        examples: Rows of uint8 images, with the columns `EXAMPLE_COLUMNS`.
    """

    scores: dict[str, float]
    primary_scores: dict[str, float]
    thresholds: dict[str, Any]
    curves: dict[str, tuple[NDArray, NDArray]]
    examples: list[list[NDArray[np.uint8]]]


class _QueuedImage(NamedTuple):
    image: Tensor
    teacher_map: Tensor | None
    labels: NDArray[np.bool_]
    valid: NDArray[np.bool_]


class Evaluator:
    """Scores raw maps under the task's first protocol, and crisp maps under its last.

    On a GPU, images of equal size are queued and predicted as one batch. The Metrics score a
    batch in background threads while the next one is predicted.

    Args:
        task: The task, which determines the protocols.
        tolerance: The matching radius, or None for the task's default.
        class_names: The model's classes. It is empty for one unnamed class.
        predict: The function that computes the maps.
        loader: The DataLoader, whose sampler may repeat images to pad the last batch.
        device: The device of the images.

    Attributes:
        is_finite: Whether all maps on this rank were finite.
    """

    def __init__(
        self,
        task: Task,
        tolerance: Any,
        class_names: Sequence[str],
        predict: PredictFunction,
        loader: Any,
        device: torch.device,
    ) -> None:
        self._task, self._class_names, self._predict = task, class_names, predict
        self._num_classes = num_classes = len(class_names) or 1
        self._metrics = {
            protocol: create_metric(task.name, protocol, tolerance, num_classes).to(device)
            for protocol in task.default_protocols
        }
        self._threshold_metrics = [
            create_metric(name, protocol, tolerance or task.tolerance, num_classes).to(device)
            for name, protocol in task.threshold_protocols
        ]
        self._batch_pixels = _BATCH_PIXELS if device.type == "cuda" else 0
        self._remaining_count = count_unpadded_samples(loader)
        self._queues: dict[torch.Size, list[_QueuedImage]] = defaultdict(list)
        self._queued_pixels = 0
        self._examples: list[list[NDArray[np.uint8]]] = []
        self.is_finite = True

    def update(self, batch: Batch, flush: bool = True) -> None:
        """Add a batch of float32 images in [0, 1].

        Args:
            batch: The images and their labels.
            flush: Whether to predict all queued images now. It must be True for the last batch,
                since weight averaging restores the training weights when the epoch ends.
        """
        packed_labels = batch.pack_labels()
        image_count = int(min(len(batch.images), self._remaining_count))
        self._remaining_count -= image_count
        for index, image in enumerate(batch.images[:image_count]):
            teacher_map = None if batch.teacher_maps is None else batch.teacher_maps[index]
            labels, valid = packed_labels.unpack_image(index)
            self._queues[image.shape].append(_QueuedImage(image, teacher_map, labels, valid))
            self._queued_pixels += valid.size
        if flush or self._queued_pixels >= self._batch_pixels:
            for queue in self._queues.values():
                self._score_images(queue)
            if self._queued_pixels > 2 * _BATCH_PIXELS:
                release_freed_memory()
            self._queues.clear()
            self._queued_pixels = 0

    def compute(self, is_crisp: bool) -> Validation:
        """Compute the scores over all ranks. Every rank must call this.

        Args:
            is_crisp: Whether the model has an attached head, and therefore two thresholds.
        """
        results = {protocol: metric.gather_results() for protocol, metric in self._metrics.items()}
        scores = {
            f"{protocol}/{name}": float(value)
            for protocol, metric in self._metrics.items()
            for name, value in metric.summarize_results(results[protocol]).items()
            if value.ndim == 0
        }
        threshold_results = [metric.gather_results() for metric in self._threshold_metrics]
        threshold_results = threshold_results or list(results.values())
        thresholds = _find_thresholds(threshold_results[-1 if is_crisp else 0], "")
        if is_crisp:
            thresholds |= _find_thresholds(threshold_results[0], "raw_")
        curves, metric_name = {}, self._task.primary_metric
        for protocol, class_results in results.items():
            result = class_results[0]
            if self._num_classes > 1:
                result = merge_class_results(class_results, self._class_names)
                scores |= {
                    f"{protocol}/{metric_name}/{name}": class_result.scores(protocol)[metric_name]
                    for name, class_result in result.labeled_results.items()
                }
            curves[protocol] = result.curve(protocol)
        return Validation(
            scores,
            {protocol: scores[f"{protocol}/{metric_name}"] for protocol in results},
            thresholds,
            curves,
            self._examples,
        )

    def cancel(self) -> None:
        """Stop the background scoring, which would otherwise delay the exit of the process."""
        for metric in *self._metrics.values(), *self._threshold_metrics:
            metric.reset()

    def _score_images(self, queue: list[_QueuedImage]) -> None:
        images = torch.stack([item.image for item in queue])
        teacher_maps = [item.teacher_map for item in queue if item.teacher_map is not None]
        device_maps = self._predict(images, torch.stack(teacher_maps) if teacher_maps else None)
        maps = torch.stack(device_maps).float().cpu()
        self.is_finite &= bool(maps.isfinite().all())
        if not self.is_finite:
            return
        labels = [item.labels if self._num_classes > 1 else item.labels[0] for item in queue]
        ignore_masks = [~item.valid for item in queue]
        for metrics in self._metrics.values(), self._threshold_metrics:
            for metric, probabilities in zip(metrics, maps, strict=False):
                metric.update(probabilities, labels, ignore=ignore_masks)
        for index, item in enumerate(queue[: EXAMPLE_COUNT - len(self._examples)]):
            self._examples.append(_make_example(item, *maps[:, index].numpy()))


def _find_thresholds(results: list[Result], prefix: str) -> dict[str, Any]:
    """Return the classes' thresholds of the highest F-measure and their mean, by config field."""
    points = [result.find_best_point(result.settings.final_protocol) for result in results]
    if len(results) == 1:
        return {f"{prefix}threshold": points[0]["threshold"] or None}
    # A class without a matched label has no best threshold.
    thresholds = tuple(point["threshold"] if point["recall"] else None for point in points)
    values = list(filter(None, thresholds))
    mean = sum(values) / len(values) if values else None
    return {f"{prefix}threshold": mean, f"{prefix}class_thresholds": thresholds}


def _make_example(item: _QueuedImage, raw: NDArray, crisp: NDArray) -> list[NDArray[np.uint8]]:
    """Return a row of `EXAMPLE_COLUMNS`, with the maximum over classes in each map."""
    image = item.image.permute(1, 2, 0).numpy(force=True)
    is_rgb = image.shape[2] == 3
    votes = item.labels.sum(1) / max(item.labels.shape[1], 1)
    panels = image if is_rgb else image.mean(2), raw.max(0), crisp.max(0), votes.max(0)
    return [quantize(panel.clip(0, 1)) for panel in panels]


def count_unpadded_samples(loader: Any) -> float:
    """Return this rank's number of samples before a DistributedSampler starts to repeat them."""
    sampler = getattr(loader, "sampler", None)  # Lightning accepts any iterable as a loader.
    if not isinstance(sampler, DistributedSampler):
        return math.inf
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
