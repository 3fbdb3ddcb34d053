"""The scores of `edgekit eval` as torchmetrics Metrics, for any training loop.

>>> label = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
>>> label[..., 16] = True
>>> BoundaryScore(protocol="crisp")(label.float(), label)["ods"].item()
1.0
"""

import hashlib
import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from edgekit._utils.cores import count_usable_cores
from edgekit._utils.parallel import CancelableThreadPool
from edgekit.config.tasks import TaskName
from edgekit.config.tolerance import Tolerance
from edgekit.errors import EdgekitError
from edgekit.scoring.regions import (
    TERM_COUNT,
    compute_region_scores,
    measure_partition,
    validate_partitions,
)
from edgekit.scoring.result import EMPTY_LABELS_NOTE, Result
from edgekit.scoring.scorer import FloatArray
from edgekit.scoring.settings import ScoreSettings
from edgekit.scoring.validation import IgnoreMask, to_label_masks, to_uint8_map, validate_inputs

log = logging.getLogger(__name__)

type ArrayBatch = Tensor | NDArray | Sequence[Tensor | NDArray]
type ImageIds = Tensor | NDArray | Sequence[int | str | Tensor] | int | str

_KEY_BYTES = 16
_MAX_PENDING_PER_WORKER = 4
_NO_IMAGES_MESSAGE = "There are no images to score. Call `update` before `compute`."


class ImageInputs(NamedTuple):
    """Validated copies of one image's arrays, with one prediction and label for each class."""

    key: bytes
    predictions: list[NDArray]
    labels: list[NDArray]
    ignore: IgnoreMask


class ImageMetric(Metric):
    """The base class of the Metrics: it reduces each image to a row, and gathers rows across ranks.

    `update` queues images for background threads and returns, so scoring overlaps inference.

    Args:
        workers: The number of scoring threads. Defaults to one for each core.
        **kwargs: Arguments of `torchmetrics.Metric`.

    Raises:
        EdgekitError: `workers` is less than 1.
    """

    is_differentiable = False
    full_state_update = False

    records: list[Tensor] | Tensor
    """Each scored image's key and its row, as bytes, which no dtype conversion alters."""

    def __init__(self, workers: int | None = None, **kwargs: Any) -> None:
        if workers is not None and workers < 1:
            raise EdgekitError(f"workers must be at least 1, got {workers}.")
        # With a cached result, a rank without new images would skip the gather and block the rest.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.workers = workers
        self._pool: CancelableThreadPool | None = None
        self._futures: list[Future[bytes]] = []
        self.add_state("records", default=[], dist_reduce_fx="cat")
        # A MetricCollection shares the states of metrics whose states compare equal, but it cannot
        # share queued images. NaN equals nothing, so this state prevents the grouping.
        self.add_state("ungrouped", default=torch.tensor(math.nan), dist_reduce_fx="sum")

    @override
    def update(
        self,
        preds: ArrayBatch,
        targets: ArrayBatch,
        ids: ImageIds | None = None,
        ignore: ArrayBatch | None = None,
    ) -> None:
        """Validate a batch and queue it for scoring. A GPU is synchronized once.

        Each argument is a tensor or array with a leading batch dimension, or a list with one item
        for each image if the sizes differ. The shapes below are those of one image.

        Args:
            preds: Probabilities in [0, 1], which are quantized to 8 bits: (K, H, W), or (H, W)
                for one class. For `RegionScore`, integer ids (H, W).
            targets: Binary labels of A annotators: (K, A, H, W) or (K, H, W) for several classes,
                and (A, H, W) or (H, W) for one. For `RegionScore`, integer ids.
            ids: An identifier for each image. A repeated id counts once, also across ranks, so
                pass ids whenever a `DistributedSampler` pads the data.
            ignore: A binary (H, W) or (1, H, W) mask of the pixels to exclude, for all classes.
                The values of `preds` and `targets` on those pixels are unused, and may be NaN.

        Raises:
            EdgekitError: The arguments differ in length, or have an invalid shape or value. No
                image of the batch is added.
        """
        batch = self._prepare_batch(*_copy_to_host([preds, targets, ids, ignore]))
        worker_count = self.workers or count_usable_cores()
        max_pending = _MAX_PENDING_PER_WORKER * worker_count
        for inputs in batch:
            if len(self._futures) >= max_pending:  # Bound the memory that queued images hold.
                self._wait_for(self._futures[-max_pending])
            self._pool = self._pool or CancelableThreadPool(worker_count)
            self._futures.append(self._pool.submit(self._create_record, inputs))

    def _prepare_batch(self, preds: Any, targets: Any, ids: Any, ignore: Any) -> list[ImageInputs]:
        if getattr(preds, "ndim", None) == 2:
            preds, targets, ignore = [preds], [targets], None if ignore is None else [ignore]
        keys = None if ids is None else _hash_ids(ids)
        arguments = {"preds": preds, "targets": targets, "ids": keys, "ignore": ignore}
        lengths = {name: len(value) for name, value in arguments.items() if value is not None}
        if len(set(lengths.values())) > 1:
            summary = ", ".join(f"{length} {name}" for name, length in lengths.items())
            raise EdgekitError(f"Each argument needs one item for each image, got {summary}.")
        return [
            self._prepare_image(
                bytes(_KEY_BYTES) if keys is None else keys[index],
                _to_numpy(preds[index]),
                _to_numpy(targets[index]),
                None if ignore is None else _to_ignore_mask(ignore[index]),
            )
            for index in range(len(preds))
        ]

    @abstractmethod
    def _prepare_image(
        self, key: bytes, prediction: NDArray, target: NDArray, ignore: IgnoreMask
    ) -> ImageInputs:
        """Validate and copy one image's arrays."""

    @abstractmethod
    def _measure_image(self, inputs: ImageInputs) -> bytes:
        """Return the image's row, or no bytes if it is not scored. It runs on a scoring thread."""

    def _create_record(self, inputs: ImageInputs) -> bytes:
        row = self._measure_image(inputs)
        return inputs.key + row if row else b""

    def _unpack_rows(self, dtype: np.dtype, shape: tuple[int, ...]) -> NDArray:
        """Return the rows (images, *shape) of the synchronized state, without repeated ids."""
        tensors = [self.records] if isinstance(self.records, Tensor) else self.records
        packed = np.concatenate([_to_numpy(tensor) for tensor in tensors])
        records = packed.view([("key", f"S{_KEY_BYTES}"), ("rows", dtype, shape)])
        has_id = records["key"] != b""
        first_indices = np.unique(records["key"][has_id], return_index=True)[1]
        return np.concatenate([records[has_id][first_indices], records[~has_id]])["rows"]

    def _to_tensors(self, scores: dict[str, Any]) -> dict[str, Tensor]:
        dtype = torch.float32 if self.device.type == "mps" else torch.float64
        return {
            name: torch.tensor(score, dtype=dtype, device=self.device)
            for name, score in scores.items()
        }

    def _wait_for(self, future: Future[bytes]) -> bytes:
        """Return a future's result. After an interrupt or error, it raises until `reset`."""
        try:
            return future.result()
        except BaseException:
            self._stop_pool()
            raise

    def _stop_pool(self) -> None:
        if self._pool:
            self._pool.cancel()
        self._pool = None

    def _flush(self, always_append: bool = False) -> None:
        """Wait for the queued images, and move their records into the state."""
        if self._is_synced or not (self._futures or always_append):
            return
        packed = np.frombuffer(b"".join(map(self._wait_for, self._futures)), np.uint8).copy()
        assert isinstance(self.records, list)
        self.records.append(torch.from_numpy(packed).to(self.device))
        self._futures.clear()
        self._stop_pool()

    # These methods read or replace the state, so each accounts for the queued images first.

    @override
    def sync(self, *args: Any, **kwargs: Any) -> None:
        # `compute` calls this in a single process too. A rank without images sends an empty
        # uint8 tensor, because the gather needs the same dtype on every rank.
        self._flush(always_append=True)
        super().sync(*args, **kwargs)

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()
        return super().forward(*args, **kwargs)

    @override
    def reset(self) -> None:
        """Discard all images, and cancel the scoring of those that are queued."""
        self._stop_pool()
        self._futures.clear()
        super().reset()

    @property
    @override
    def metric_state(self) -> dict[str, list[Tensor] | Tensor]:
        self._flush()
        return super().metric_state

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()
        return super().state_dict(*args, **kwargs)

    @override
    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        return super().__getstate__()


class Score(ImageMetric):
    """The Metric of a task's probability maps.

    Args:
        settings: The task, protocol, tolerance and thresholds.
        workers: The number of scoring threads. Defaults to one for each core.
        num_classes: K, the number of classes. Each is scored separately.
        **kwargs: Arguments of `torchmetrics.Metric`.

    Raises:
        EdgekitError: `num_classes` or `workers` is less than 1.
    """

    def __init__(
        self,
        settings: ScoreSettings,
        workers: int | None = None,
        num_classes: int = 1,
        **kwargs: Any,
    ) -> None:
        if not isinstance(num_classes, int | np.integer) or num_classes < 1:
            raise EdgekitError(f"num_classes must be a positive integer, got {num_classes!r}.")
        super().__init__(workers, **kwargs)
        self.settings = settings
        self.num_classes = num_classes
        self._logged_notes: set[str] = set()

    @override
    def _prepare_image(
        self, key: bytes, prediction: NDArray, target: NDArray, ignore: IgnoreMask
    ) -> ImageInputs:
        class_count = self.num_classes
        if class_count == 1:
            prediction = prediction[None] if prediction.ndim == 2 else prediction
            target = target[None] if target.ndim < 4 else target
        if prediction.ndim != 3 or len(prediction) != class_count:
            raise EdgekitError(
                f"With num_classes={class_count}, each image's prediction must have shape "
                f"({class_count}, H, W), got {prediction.shape}."
            )
        if target.ndim not in (3, 4) or len(target) != class_count:
            raise EdgekitError(
                f"With num_classes={class_count}, each image's target must have shape "
                f"({class_count}, annotators, H, W) or ({class_count}, H, W), got {target.shape}."
            )
        # `validate_inputs` reports an ignore mask of another size.
        if ignore is not None and ignore.shape == prediction.shape[-2:] == target.shape[-2:]:
            prediction = np.where(ignore, 0, prediction)
            target = target if target.dtype == np.bool_ else np.where(ignore, 0, target)
        predictions = [to_uint8_map(class_prediction) for class_prediction in prediction]
        labels = [to_label_masks(class_target) for class_target in target]
        validate_inputs(predictions[0], labels[0], ignore)
        return ImageInputs(key, predictions, labels, ignore)

    @override
    def _measure_image(self, inputs: ImageInputs) -> bytes:
        return b"".join(
            self.settings.measure(prediction, labels, inputs.ignore).tobytes()
            for prediction, labels in zip(inputs.predictions, inputs.labels, strict=True)
        )

    @override
    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        if isinstance(incoming_state, Score):
            actual = incoming_state.settings, incoming_state.num_classes
            if actual != (expected := (self.settings, self.num_classes)):
                raise EdgekitError(f"Cannot merge a metric of {actual} into one of {expected}.")
        super().merge_state(incoming_state)

    def _build_results(self) -> list[Result]:
        """Return each class's result from the synchronized state."""
        rows = self._unpack_rows(self.settings.dtype, (self.num_classes,))
        if not len(rows):
            raise EdgekitError(_NO_IMAGES_MESSAGE)
        return [Result(self.settings, ("",) * len(rows), class_rows) for class_rows in rows.T]

    @override
    def compute(self) -> dict[str, Tensor]:
        """Score the images of all ranks. Every rank must call this.

        Returns:
            Each score as a scalar tensor, which is NaN where it is undefined. With several classes
            it is the mean over the classes that have a label pixel, and `<name>_per_class` is a
            (K,) tensor in which a class without any label pixel is NaN.

        Raises:
            EdgekitError: No rank has an image.
        """
        return self.summarize_results(self._build_results())

    def summarize_results(self, results: Sequence[Result]) -> dict[str, Tensor]:
        """Return the scores of `compute` for the output of `gather_results`, without a gather."""
        self._log_notes(results)
        class_scores = [result.scores(self.settings.protocols[0]) for result in results]
        scores: dict[str, Any] = class_scores[0]
        if self.num_classes > 1:
            has_labels = np.array([result.rows["label_pixels"].any() for result in results])
            columns = {name: np.array([row[name] for row in class_scores]) for name in scores}
            scores = {
                name: column[has_labels].mean() if has_labels.any() else math.nan
                for name, column in columns.items()
            } | {
                f"{name}_per_class": np.where(has_labels, column, math.nan)
                for name, column in columns.items()
            }
        return self._to_tensors(scores)

    def _log_notes(self, results: Sequence[Result]) -> None:
        """Log each note once, on rank 0."""
        notes = {
            f"{note}, in some images." for result in results for note in result.collect_notes()
        }
        if self.num_classes > 1:  # Most images lack some class, so only absent classes matter.
            notes.discard(f"{EMPTY_LABELS_NOTE}, in some images.")
            notes |= {
                f"Class {index} has no label in any image, and is excluded from the mean."
                for index, result in enumerate(results)
                if not result.rows["label_pixels"].any()
            }
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            for note in sorted(notes - self._logged_notes):
                log.warning("%s", note)
        self._logged_notes |= notes

    def gather_results(self) -> list[Result]:
        """Return each class's result over the images of all ranks. Every rank must call this."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._build_results()

    def result(self, class_index: int | None = None) -> Result:
        """Return one class's result over the images of all ranks. Every rank must call this.

        Args:
            class_index: From 0 to K - 1. It is required with several classes.

        Raises:
            EdgekitError: `class_index` is missing or out of range, or no rank has an image.
        """
        if class_index is None and self.num_classes == 1:
            class_index = 0
        if class_index is None or not 0 <= class_index < self.num_classes:
            raise EdgekitError(
                f"class_index must be from 0 to {self.num_classes - 1}, got {class_index}."
            )
        return self.gather_results()[class_index]

    def curve(self, class_index: int | None = None) -> tuple[FloatArray, FloatArray]:
        """Return the recall and the precision by ascending threshold. See `result`."""
        return self.result(class_index).curve(self.settings.protocols[0])


class BoundaryScore(Score):
    """ODS, OIS, iAP, AP, R50 and AC of edge maps.

    Args:
        protocol: "standard", "suppressed" or "crisp".
        tolerance: A fraction of the diagonal, or pixels such as "2px". Defaults to 0.0075.
        thresholds: The number of thresholds. Defaults to 99.
        num_classes: K, the number of classes.
        **kwargs: `workers`, and arguments of `torchmetrics.Metric`.
    """

    higher_is_better = True
    task: TaskName = "edge"

    def __init__(
        self,
        protocol: str = "standard",
        tolerance: Tolerance | None = None,
        thresholds: int | None = None,
        num_classes: int = 1,
        **kwargs: Any,
    ) -> None:
        settings = ScoreSettings.create(self.task, [protocol], tolerance, thresholds)
        super().__init__(settings, num_classes=num_classes, **kwargs)


class SkeletonScore(BoundaryScore):
    """`BoundaryScore` under the skeleton benchmark's protocol, whose ODS papers call the F-measure.

    The defaults are a tolerance of 0.01 and 100 thresholds.
    """

    task: TaskName = "skeleton"


class SaliencyScore(Score):
    """The F-measures, MAE, and the S- and E-measures of saliency maps.

    Args:
        protocol: "standard", which min-max normalizes each prediction, or "unstretched".
        num_classes: K, the number of classes.
        **kwargs: `workers`, and arguments of `torchmetrics.Metric`.
    """

    def __init__(self, protocol: str = "standard", num_classes: int = 1, **kwargs: Any) -> None:
        settings = ScoreSettings.create("saliency", [protocol])
        super().__init__(settings, num_classes=num_classes, **kwargs)


class MaskScore(Score):
    """Dice, IoU, clDice, AUC, mean Dice and the connected component error of filled masks.

    Args:
        threshold: The probability in (0, 1] at which predictions are binarized.
        num_classes: K, the number of classes.
        **kwargs: `workers`, and arguments of `torchmetrics.Metric`.
    """

    def __init__(self, threshold: float = 0.5, num_classes: int = 1, **kwargs: Any) -> None:
        settings = ScoreSettings.create("mask", threshold=threshold)
        super().__init__(settings, num_classes=num_classes, **kwargs)


class RegionScore(ImageMetric):
    """The Rand error, variation of information, covering and object F1 of closed regions.

    `update` takes label images with one integer id for each region. Pixels whose target id is 0
    are not scored.

    Args:
        workers: The number of scoring threads. Defaults to one for each core.
        **kwargs: Arguments of `torchmetrics.Metric`.

    >>> regions = torch.tensor([[[1, 1, 2, 2]]])
    >>> RegionScore()(regions, 3 - regions)["covering"].item()
    1.0
    """

    @override
    def _prepare_image(
        self, key: bytes, prediction: NDArray, target: NDArray, ignore: IgnoreMask
    ) -> ImageInputs:
        prediction = prediction[0] if prediction.ndim == 3 and len(prediction) == 1 else prediction
        validate_partitions(prediction, target, ignore)
        return ImageInputs(key, [prediction.copy()], [target.copy()], ignore)

    @override
    def _measure_image(self, inputs: ImageInputs) -> bytes:
        return measure_partition(inputs.predictions[0], inputs.labels[0], inputs.ignore).tobytes()

    @override
    def compute(self) -> dict[str, Tensor]:
        """Score the images of all ranks. Every rank must call this.

        Returns:
            The scalars `rand_error`, `variation_of_information`, `vi_split`, `vi_merge`, `covering`
            and `object_f1`.

        Raises:
            EdgekitError: No rank has a pixel to score.
        """
        rows = self._unpack_rows(np.dtype(np.float64), (TERM_COUNT,))
        if not len(rows):
            raise EdgekitError(_NO_IMAGES_MESSAGE)
        return self._to_tensors(compute_region_scores(rows))


def create_metric(
    task: TaskName, protocol: str, tolerance: Tolerance | None = None, num_classes: int = 1
) -> Score:
    """Create the Metric of any task.

    Args:
        task: The name of a task, such as "edge".
        protocol: One of the task's protocols.
        tolerance: The matching radius. Defaults to the task's.
        num_classes: K, the number of classes.

    Raises:
        EdgekitError: A name is unknown, or a value is out of range.
    """
    return Score(ScoreSettings.create(task, [protocol], tolerance), num_classes=num_classes)


def _copy_to_host(arguments: list[Any]) -> list[Any]:
    """Copy the tensors in nested lists to the CPU, synchronizing each CUDA stream once."""
    cuda_devices = set()

    def start_copy(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [start_copy(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda:
            cuda_devices.add(value.device)
        return value.detach().to("cpu", non_blocking=value.is_cuda)

    copies = start_copy(arguments)
    for device in cuda_devices:
        torch.cuda.current_stream(device).synchronize()
    return copies


def _to_numpy(array: Tensor | NDArray) -> NDArray:
    if isinstance(array, Tensor):
        return (array.float() if array.is_floating_point() else array).numpy(force=True)
    return np.asarray(array)


def _to_ignore_mask(ignore: Tensor | NDArray | None) -> IgnoreMask:
    """Convert a binary (H, W) or (1, H, W) array to a bool copy, or to None if it is all zero."""
    if ignore is None or not (mask := _to_numpy(ignore) != 0).any():
        return None
    return mask[0] if mask.ndim == 3 and len(mask) == 1 else mask


def _hash_ids(ids: ImageIds) -> list[bytes]:
    """Hash ids of any type to keys of one length, which ranks can exchange in a tensor."""
    if isinstance(ids, Tensor | np.ndarray | np.generic):
        ids = ids.tolist()
    if isinstance(ids, list | tuple | range):
        return [key for image_id in ids for key in _hash_ids(image_id)]
    return [hashlib.blake2b(repr(str(ids)).encode(), digest_size=_KEY_BYTES).digest()]
