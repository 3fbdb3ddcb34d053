"""Scoring a checkpoint on a data set. It equals `predict` followed by `eval`, without the files."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from edgekit._utils.parallel import map_in_threads
from edgekit.config.base import validate
from edgekit.config.recipe import DataConfig
from edgekit.config.tasks import TASKS
from edgekit.config.tolerance import Tolerance
from edgekit.datasets.base import Sample, Source, Split
from edgekit.datasets.factory import resolve_tolerance
from edgekit.datasets.recipe_data import RecipeData
from edgekit.errors import EdgekitError
from edgekit.images import Map, SensorRange, quantize
from edgekit.inference.backends.factory import Precision
from edgekit.inference.prediction import Maps, Prediction, PreprocessedImage
from edgekit.inference.predictor import Predictor
from edgekit.inference.sharding import Shard
from edgekit.labels import Encoding, GroundTruth
from edgekit.models.checkpoint import Checkpoint
from edgekit.scoring.evaluation import Case, evaluate
from edgekit.scoring.result import Result, merge_results
from edgekit.scoring.settings import ScoreSettings

log = logging.getLogger(__name__)

type _PredictedSample = tuple[Callable[[], Maps], GroundTruth]
"""The maps are computed lazily, so that upscaling them runs on a scoring thread."""


class EvaluationSet(NamedTuple):
    """The images that a checkpoint is scored on, and the settings that its result records."""

    split: Split
    sources: Sequence[Source]
    excluded_names: tuple[str, ...]
    tolerance: Tolerance | None
    encoding: Encoding | None
    sensor_range: SensorRange | None


def evaluate_checkpoint(
    checkpoint: Checkpoint,
    device: str = "auto",
    fuse: Sequence[Checkpoint] = (),
    *,
    precision: Precision = "auto",
    memory_budget: float = 1,
    shard: Shard | None = None,
    threshold: float | None = None,
) -> Result:
    """Score a model on its recipe's `data.report_split`, or on val if that split is empty.

    Reading, batched inference and scoring run concurrently. Images that the model was trained on
    are excluded, and listed in the result.

    Args:
        checkpoint: The model, with the recipe that names the data set.
        device: A torch device, or "auto" for a GPU if there is one.
        fuse: Models whose raw maps are averaged with the first model's before its head. Each
            predicts its own recipe's images of the same scenes.
        precision: The detectors' precision.
        memory_budget: The area of automatically sized tiles, as a fraction of the default.
        shard: This process's part of the images. If given, every rank must call this function.
        threshold: The probability at which the mask task binarizes. Defaults to the model's.

    Returns:
        The result for all images, on every rank.

    Raises:
        EdgekitError: If the data set cannot be read or has other classes, or the model was
            trained on all the images or on any of a user's own test images.
    """
    shard, checkpoints = shard or Shard(device), [checkpoint, *fuse]
    task = TASKS[checkpoint.config.task]
    ScoreSettings.create(task.name, threshold=threshold)  # Validate before any file is read.
    class_names = checkpoint.config.class_names
    thresholds: float | Sequence[float] | None = threshold
    if threshold is None and task.has_fixed_threshold:
        class_thresholds = checkpoint.config.get_class_thresholds(raw=True)
        thresholds = class_thresholds if class_names else class_thresholds[0]
    evaluation_sets = shard.compute_once(partial(_open_evaluation_sets, checkpoints))
    main_set = evaluation_sets[0]

    create_predictor = partial(
        Predictor, device=device, precision=precision, memory_budget=memory_budget
    )
    streams = [
        _predict_samples(
            create_predictor(model.without_head() if fuse else model),
            shard.select_items(evaluation_set.sources),
            shard.core_count,
        )
        for model, evaluation_set in zip(checkpoints, evaluation_sets, strict=True)
    ]
    all_names = [source.name for source in main_set.sources]
    names = shard.select_items(all_names)
    samples = _fuse_samples(checkpoint, names, streams) if fuse else streams[0]
    cases = (
        Case(name, partial(_read_case, sample, task.default_protocols))
        for name, sample in zip(names, samples, strict=True)
    )
    result = evaluate(
        cases,
        task.name,
        main_set.tolerance,
        threshold=thresholds,
        class_names=class_names,
        workers=shard.core_count,
        total=len(names) if shard.is_main else None,
        allow_empty=shard.group is not None,
    )
    return replace(
        merge_results(shard.all_gather(result), all_names),
        split=main_set.split,
        encoding=main_set.encoding,
        sensor_range=main_set.sensor_range,
        excluded_training_images=main_set.excluded_names,
    )


def _open_evaluation_sets(checkpoints: Sequence[Checkpoint]) -> list[EvaluationSet]:
    """Open each model's images. One that any of the models trained on is excluded for all."""
    evaluation_sets = list(map(open_evaluation_set, checkpoints))
    excluded = dict.fromkeys(name for subset in evaluation_sets for name in subset.excluded_names)
    evaluation_sets = [
        subset._replace(
            sources=[source for source in subset.sources if source.name not in excluded],
            excluded_names=tuple(excluded),
        )
        for subset in evaluation_sets
    ]
    name_lists = {tuple(source.name for source in subset.sources) for subset in evaluation_sets}
    outputs = {(model.config.task, model.config.class_names) for model in checkpoints}
    if len(name_lists) > 1 or len(outputs) > 1:
        raise EdgekitError(
            "Models can be fused only if they share a task and classes, and their recipes' data "
            "sets have test images of the same names."
        )
    return evaluation_sets


def open_evaluation_set(checkpoint: Checkpoint) -> EvaluationSet:
    """Select the images of the recipe's `data.report_split` that the model was not trained on."""
    if not checkpoint.recipe.get("data"):
        raise EdgekitError(
            "The checkpoint names no data set. Specify one: data.name=bsds500 data.root=DIRECTORY."
        )
    data, config = validate(DataConfig, checkpoint.recipe["data"], "`data`"), checkpoint.config
    recipe_data = RecipeData(
        data, config.task, config.seen, config.sensor_range, config.resolve_bands()
    )
    recipe_data.check_classes(config)
    split, sources, excluded_names = recipe_data.select_report_sources()
    log.info("Scoring %d images of %s's %s split.", len(sources), data.name, split)
    dataset = recipe_data.dataset
    if encoding := dataset.get_label_encoding():
        log.info("The labels are read as: %s.", encoding.describe())
    tolerance, sensor_range = resolve_tolerance(data, dataset), dataset.get_sensor_range()
    return EvaluationSet(split, sources, excluded_names, tolerance, encoding, sensor_range)


def _predict_samples(
    predictor: Predictor, sources: Sequence[Source], thread_count: int | None
) -> Iterator[_PredictedSample]:
    for prediction, ground_truth in predict_sources(predictor, sources, thread_count):
        yield prediction.upscale_maps, ground_truth


def predict_sources(
    predictor: Predictor, sources: Sequence[Source], thread_count: int | None = None
) -> Iterator[tuple[Prediction, GroundTruth]]:
    """Yield each source's prediction and labels in order, reading on `thread_count` threads."""
    pending_labels: deque[GroundTruth] = deque()

    def read_source(source: Source) -> tuple[Sample, PreprocessedImage]:
        sample = source.read()
        if (channel_count := sample.photo.shape[2]) != predictor.config.in_channels:
            raise EdgekitError(
                f"{source.name} has {channel_count} channels, but the model takes "
                f"{predictor.config.in_channels}. Score it on a data set with the same channels."
            )
        return sample, predictor.pipeline.preprocess(sample.photo)

    def read_images() -> Iterator[PreprocessedImage]:
        for sample, image in map_in_threads(read_source, sources, thread_count):
            pending_labels.append(GroundTruth(sample.labels, sample.ignore))
            yield image

    for prediction in predictor.pipeline.predict(read_images()):
        yield prediction, pending_labels.popleft()


def _fuse_samples(
    checkpoint: Checkpoint, names: Sequence[str], streams: Sequence[Iterator[_PredictedSample]]
) -> Iterator[_PredictedSample]:
    """Average the streams' raw maps, and apply the head of `checkpoint`."""
    import torch

    from edgekit.inference.backends.torch import TorchBackend

    backend = TorchBackend(checkpoint.build_model().requires_grad_(False))
    for name, *samples in zip(names, *streams, strict=True):
        raw_maps = [compute_maps().raw for compute_maps, _ in samples]
        if len({raw.shape for raw in raw_maps}) > 1:
            raise EdgekitError(f"The images named {name} differ in size, so they cannot be fused.")
        raw = np.mean(raw_maps, axis=0)
        crisp = backend.apply_head_tiled(torch.from_numpy(raw).reshape(1, -1, *raw.shape[-2:]))
        yield partial(Maps, raw, crisp.reshape(raw.shape).numpy()), samples[0][1]


def _read_case(sample: _PredictedSample, protocols: Sequence[str]) -> tuple:
    """Pair the first protocol with the raw map, and any second one with the crisp map."""
    compute_maps, ground_truth = sample
    maps: dict[str, Map] = dict(zip(protocols, map(quantize, compute_maps()), strict=False))
    return maps, *ground_truth
