"""Searches for the postprocessing parameters of a trained model, on its validation images.

A search costs several validations, so it runs once, for the model that is saved.
"""

from collections.abc import Sequence
from typing import Any, Protocol, override

import numpy as np
import torch
from lightning import Trainer
from numpy.typing import NDArray

from edgekit.config.model import ModelConfig
from edgekit.config.tasks import TASKS
from edgekit.config.tolerance import Tolerance
from edgekit.data.conversion import to_batch
from edgekit.geometry.linking import link_lines
from edgekit.geometry.regions import build_region_hierarchy
from edgekit.images import quantize
from edgekit.inference.pipeline import predict_batch
from edgekit.labels.partitions import label_enclosed_regions
from edgekit.metrics import BoundaryScore, ImageInputs, ImageMetric
from edgekit.models.model import Model
from edgekit.scoring.regions import CANDIDATE_LEVELS, TERM_COUNT, find_best_level, measure_hierarchy
from edgekit.scoring.validation import IgnoreMask
from edgekit.training.evaluator import count_unpadded_samples
from edgekit.training.lightning_internals import iterate_validation_batches

_CUTOFFS = 5, 10, 18, 30, 46, 66, 88, 112, 138, 170  # The candidate thresholds, as gray levels.
_MAX_MARGIN = 12  # pixels


class Search(Protocol):
    """Selects the value of one field of a `ModelConfig`, from the images of all ranks."""

    field: str

    def add_image(self, raw: NDArray, crisp: NDArray, labels: NDArray, ignore: NDArray) -> None:
        """Add float maps (H, W), with their bool labels (A, H, W) and ignore mask (H, W)."""

    def compute(self) -> float | None:
        """Return the best value, or None if the images determine none. Every rank must call it."""

    def reset(self) -> None:
        """Discard the images, and stop their background scoring."""


class LineThresholdSearch:
    """Scores the connected lines of crisp maps at several thresholds.

    Linking closes gaps and removes weak components, so the map's best threshold need not be that
    of its lines. The lines at different thresholds are not nested, so each has its own Metric.

    Args:
        tolerance: The matching radius.
        device: The device on which the ranks exchange their counts.
    """

    field = "line_threshold"

    def __init__(self, tolerance: Tolerance | None, device: torch.device) -> None:
        self._metrics = {
            cutoff: BoundaryScore("crisp", tolerance, thresholds=1, workers=1).to(device)
            for cutoff in _CUTOFFS
        }

    def add_image(self, raw: NDArray, crisp: NDArray, labels: NDArray, ignore: NDArray) -> None:
        gray_levels = quantize(crisp)
        for cutoff, metric in self._metrics.items():
            metric.update(link_lines(gray_levels, cutoff).astype(np.float32), labels, ignore=ignore)

    def compute(self) -> float | None:
        """Return the median of the best thresholds, or None if no line matches a label."""
        results = (metric.result() for metric in self._metrics.values())
        scores = np.array([result.scores("crisp")["ods"] for result in results])
        if not scores.max() > 0:
            return None
        best_indices = np.flatnonzero(scores == scores.max())
        return _CUTOFFS[best_indices[len(best_indices) // 2]] / 255

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()


class RegionLevelSearch(ImageMetric):
    """Scores the regions of raw maps at every candidate level.

    An image whose lines enclose no region is skipped, so data such as cracks costs almost no time.
    """

    field = "region_level"

    def add_image(self, raw: NDArray, crisp: NDArray, labels: NDArray, ignore: NDArray) -> None:
        self.update(raw, labels, ignore=ignore)

    @override
    def _prepare_image(
        self, key: bytes, prediction: NDArray, target: NDArray, ignore: IgnoreMask
    ) -> ImageInputs:
        lines = target.copy() if ignore is None else target | ignore
        # Validation labels are thinned, which detaches a thick line from the image's border and so
        # joins the regions on its two sides. Excluding a margin separates them again.
        if margin := min(_MAX_MARGIN, min(lines.shape[1:]) // 8):
            lines[:, :margin] = lines[:, -margin:] = True
            lines[..., :margin] = lines[..., -margin:] = True
        return ImageInputs(key, [prediction.copy()], [lines], None)

    @override
    def _measure_image(self, inputs: ImageInputs) -> bytes:
        label_ids = label_enclosed_regions(inputs.labels[0])
        if label_ids.max() < 2:
            return b""
        return measure_hierarchy(build_region_hierarchy(inputs.predictions[0]), label_ids).tobytes()

    @override
    def compute(self) -> float | None:
        """Return the level with the highest covering, or None if no label encloses a region."""
        rows = self._unpack_rows(np.dtype(np.float64), (len(CANDIDATE_LEVELS), TERM_COUNT))
        return CANDIDATE_LEVELS[find_best_level(rows)] if len(rows) else None


def create_searches(
    config: ModelConfig, tolerance: Tolerance | None, device: torch.device
) -> list[Search]:
    """Create a search for each parameter that applies to the model and is not yet set.

    Args:
        config: The model's config. It has a threshold if held-out images validated its weights.
        tolerance: The matching radius, or None for the task's default.
        device: The device on which the ranks exchange their counts.
    """
    # With a working size, lines and regions are found at another resolution than the labels'.
    if config.threshold is None or config.num_classes > 1 or config.working_size:
        return []
    task = TASKS[config.task]
    searches: list[Search] = []
    if config.head:
        searches.append(LineThresholdSearch(tolerance or task.tolerance, device))
    if task.encloses_regions:
        searches.append(RegionLevelSearch().to(device))
    return [search for search in searches if getattr(config, search.field) is None]


def run_searches(
    searches: Sequence[Search], model: Model, config: ModelConfig, trainer: Trainer, loader: Any
) -> dict[str, Any]:
    """Predict the validation images once for all `searches`. Every rank must call this.

    Args:
        searches: The result of `create_searches`.
        model: A single-class model, on the trainer's device. It keeps its training mode.
        config: The model's prediction settings.
        trainer: Provides the device and `limit_val_batches`.
        loader: This rank's validation loader.

    Returns:
        The selected values, by their fields in `config`.
    """
    training_modes = {module: module.training for module in model.modules()}
    image_count = count_unpadded_samples(loader)
    model.eval()
    try:
        for raw_batch in iterate_validation_batches(trainer, loader):
            batch = to_batch(raw_batch, model.in_channels, 1)
            batch_size = int(min(len(batch.images), image_count))
            image_count -= batch_size
            maps = torch.stack(predict_batch(model, config, batch.images)).numpy(force=True)
            packed_labels = batch.pack_labels()
            for index in range(batch_size):
                labels, valid = packed_labels.unpack_image(index)
                for search in searches:
                    search.add_image(maps[0, index, 0], maps[1, index, 0], labels[0], ~valid)
        return {search.field: search.compute() for search in searches}
    finally:
        for search in searches:
            search.reset()
        for module, is_training in training_modes.items():
            module.training = is_training
