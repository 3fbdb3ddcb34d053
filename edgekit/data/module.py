"""A recipe's data for Lightning: augmented crops for training, and whole images for scoring."""

import logging
import math
import shutil
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

from edgekit._utils.paths import expand_path
from edgekit.config.bands import BandConfig
from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.model import LineProfile
from edgekit.config.recipe import Recipe
from edgekit.config.tasks import TASKS
from edgekit.config.tolerance import Tolerance
from edgekit.data.augmentation import Augmenter
from edgekit.data.collation import PackedBatch
from edgekit.data.sampler import CropDataset, CropSampler, EpochSampler
from edgekit.data.samples import SampleDataset
from edgekit.data.teacher_maps import TeacherMapCache
from edgekit.data.workers import disable_opencv_threads, has_shared_memory, initialize_worker
from edgekit.datasets import Source
from edgekit.datasets.bands import ModelBands
from edgekit.datasets.factory import (
    get_validated_sources,
    list_split_names,
    resolve_tolerance,
    validate_sources,
)
from edgekit.datasets.recipe_data import RecipeData
from edgekit.distributed.cluster import count_cores_per_process
from edgekit.errors import EdgekitError
from edgekit.geometry.profiles import classify_line_profile
from edgekit.images import SensorRange
from edgekit.inference.preprocessing import convert_to_uint8
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.sources import is_available
from edgekit.recipe import load_recipe
from edgekit.recipe.checkpoints import load_initial_checkpoint, load_teacher

log = logging.getLogger(__name__)

_EXACT_AUGMENT_KEYS = {"flip", "quarter_turns", "label_offset", "ignore_border", "views"}

_SIZE_SAMPLE_COUNT = 25  # The number of images from which the median size is estimated.
_PROFILE_SAMPLE_COUNT = 8  # The number of images on which the labels' profile is measured.
_MAX_AUTO_WORKERS = 8
_EVALUATION_SHARED_BYTES = 3 * 2**30  # Three images of the largest size that can be read.


class _Topology(NamedTuple):
    """Where a loader runs. The defaults apply to a loader that has no Trainer."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    world_size: int = 1
    accumulation_steps: int = 1


class DataModule(LightningDataModule):
    """The `data` section of a recipe. Each split is validated and read on first use.

    Args:
        recipe: A recipe that has a `data` section.
        start: The checkpoint of the recipe's `init`, if it is already open.
        cap_tolerance: Whether to cap the default tolerance on a user's large images.

    Raises:
        EdgekitError: If the recipe has no `data` section, or names an invalid data set.
    """

    trainer: Trainer

    def __init__(
        self, recipe: Recipe, *, start: Checkpoint | None = None, cap_tolerance: bool = True
    ) -> None:
        super().__init__()
        if recipe.data is None:
            raise EdgekitError(
                "The recipe has no `data` section. Name a data set: "
                "data.name=folder data.root=DIRECTORY."
            )
        self._base_recipe, self.settings, self.task = recipe, recipe.data, TASKS[recipe.task]
        self._start, self._caps_tolerance = start, cap_tolerance
        # A frozen detector cannot adapt to other channels or ranges.
        is_frozen = recipe.freeze_detector and (start or is_available(recipe.init or ""))
        frozen = self._initial_checkpoint if is_frozen else None
        bands: ModelBands = frozen.config.resolve_bands() if frozen else "fit"
        sensor_range = frozen.config.sensor_range if frozen else None
        self._data = RecipeData(self.settings, recipe.task, sensor_range=sensor_range, bands=bands)
        self.dataset = self._data.dataset
        self._cache_directory: Path | None = None
        self._temporary_directory: Path | None = None
        self._resumed_step: int | None = None
        augment = self.settings.augment
        if recipe.freeze_detector:  # A resampled map differs from the detector's own output.
            augment = type(augment)(**augment.model_dump(include=_EXACT_AUGMENT_KEYS))
        self._augmenter = Augmenter(self.settings.crop, augment, self.task.is_thin)

    @classmethod
    def from_recipe(cls, name_or_path: str | Path, overrides: Iterable[str] = ()) -> Self:
        """Create the data module of a recipe.

        Args:
            name_or_path: The name of an installed recipe, or a YAML file.
            overrides: `KEY=VALUE` strings.

        Raises:
            EdgekitError: If the recipe is invalid, or has no `data` section.
        """
        return cls(load_recipe(name_or_path, overrides))

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe, with `data.tolerance` capped if the user's images are large."""
        if not (self._caps_tolerance and (tolerance := self._data.compute_capped_tolerance())):
            return self._base_recipe
        log.info("The images are large, so `data.tolerance` is %s.", tolerance)
        data = self.settings.model_copy(update={"tolerance": tolerance})
        return self._base_recipe.model_copy(update={"data": data})

    @property
    def tolerance(self) -> Tolerance | None:
        """The matching radius of the scores, or None for the task's default."""
        return resolve_tolerance(self.recipe.data or self.settings, self.dataset)

    def check(self) -> None:
        """Validate all splits, so that a run does not fail after it has trained.

        Raises:
            EdgekitError: If a file is unreadable, a required split is empty, a held-out image is in
                the training data of this run, of `init` or of the teacher, or the teacher or a
                frozen detector has other classes.
        """
        _ = self._data.training_sets
        for note in self._data.list_notes():
            log.info("%s", note)
        augment = self.settings.augment.model_dump(exclude_defaults=True)
        if self.recipe.freeze_detector and (skipped_keys := augment.keys() - _EXACT_AUGMENT_KEYS):
            log.info(
                "The frozen detector's maps are computed once, so `data.augment` omits: %s.",
                ", ".join(sorted(skipped_keys)),
            )
        if not self._val_sources:
            raise EdgekitError(self.dataset.describe_empty_split("val"))
        if not get_validated_sources(self.dataset, "test") and self.settings.report_split == "test":
            reason = self.dataset.describe_empty_split("test")
            log.info("%s The run will end with scores on val.", reason)
        teacher = self._teacher if self.recipe.distill else None
        if self._teacher:
            model_name = "The frozen `init`" if self.recipe.freeze_detector else "The teacher"
            self._data.check_classes(self._teacher.config, model_name)
        for model_name, model in ("`init`", self._initial_checkpoint), ("The teacher", teacher):
            if model:
                self._data.check_training_overlap(model.config.seen, "test", model_name)
                self._data.check_training_overlap(model.config.seen, "val", model_name)

    @property
    def fingerprint(self) -> DatasetFingerprint:
        """The names and hashes of each split's images, with the teacher's training images."""
        return self._data.fingerprint.merge_training_hashes(
            self._teacher.config.seen if self._teacher else None
        )

    @cached_property
    def content_digests(self) -> dict[str, str]:
        """Digests of the train and val data, and of any teacher's weights, by description."""
        digests = {"images and labels": self._data.compute_content_digest()}
        if self.recipe.distill and self._teacher:
            digests["teacher"] = self._teacher.compute_digest()
        return digests

    @cached_property
    def test_digest(self) -> str:
        """A digest of the test images and labels."""
        return self._data.compute_content_digest(("test",))

    @property
    def sensor_range(self) -> SensorRange | None:
        """The range from which images of more than 8 bits are scaled."""
        return self.dataset.get_sensor_range()

    @property
    def band_config(self) -> BandConfig | None:
        """The source and the range of each channel, or None for RGB images."""
        return self.dataset.get_band_config()

    @cached_property
    def in_channels(self) -> int | None:
        """The number of image channels, or None for one channel that any model can broadcast.

        Raises:
            EdgekitError: If the training images are unusable, or its sets differ in channels.
        """
        counts = [sources[0].read().photo.shape[2] for sources in self._data.training_sets]
        if len(set(counts)) > 1:
            raise EdgekitError(
                f"The main data set and those of `data.extra` have {counts} channels. Give all the "
                "same bands."
            )
        return counts[0] if counts[0] > 1 or self.band_config else None

    @cached_property
    def split_names(self) -> dict[Any, list[str]]:
        """The names of each split's images."""
        return list_split_names(self.dataset)

    @property
    def trained_on(self) -> tuple[str, ...]:
        """A description of each training set, followed by those of the teacher."""
        sections = self.settings, *self.settings.extra
        splits = ["train and val" if self.settings.train_on_val else "train"]
        splits += ["train"] * len(self.settings.extra)
        training_sets = zip(sections, splits, self._data.training_sets, strict=True)
        descriptions = (
            f"{section.name}: {split}, {len(sources):,} images"
            for section, split, sources in training_sets
        )
        return (*descriptions, *(self._teacher.config.trained_on if self._teacher else ()))

    @cached_property
    def working_size(self) -> int | None:
        """The square root of the median training image's area, if the images are whole scenes."""
        whole_scenes = self.settings.whole_scenes
        if not (self.dataset.whole_scenes if whole_scenes is None else whole_scenes):
            return None
        sources = self._data.training_sets[0]
        stride = math.ceil(len(sources) / _SIZE_SAMPLE_COUNT)
        sizes = [source.read().photo.shape[:2] for source in sources[::stride]]
        return round(math.sqrt(np.median(np.prod(sizes, axis=1))))

    @cached_property
    def line_profile(self) -> LineProfile | None:
        """Whether edge labels follow steps or ridges. Without labels, it is the teacher's."""
        if not (self.task.is_thin and self.task.is_boundary):
            return None
        sources = self._data.training_sets[0]
        stride = math.ceil(len(sources) / _PROFILE_SAMPLE_COUNT)
        samples = (source.read() for source in sources[::stride])
        profile = classify_line_profile(
            (
                convert_to_uint8(sample.photo),
                sample.labels.any(axis=tuple(range(sample.labels.ndim - 2))),
            )
            for sample in samples
        )
        return profile or (self._teacher.config.line_profile if self._teacher else None)

    @property
    def holds_out_val(self) -> bool:
        """Whether the validation images are excluded from training."""
        return self.settings.train_on_val is not True

    @property
    def has_report_images(self) -> bool:
        """Whether any held-out image remains for the final scores."""
        return self._data.has_report_images

    @property
    def selects_best_checkpoint(self) -> bool:
        """Whether validation ranks the checkpoints. Otherwise the latest one is kept."""
        return self.holds_out_val and not self._data.is_val_too_small

    @property
    def global_batch(self) -> int:
        """The number of crops in an optimizer step, over all ranks."""
        topology = self._topology
        return self.settings.batch_size * topology.world_size * topology.accumulation_steps

    @property
    def epoch_steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        accumulation_steps = self.trainer.accumulate_grad_batches
        limit = self.trainer.limit_train_batches
        batch_count = math.ceil(len(self._epoch_indices) / self.global_batch) * accumulation_steps
        batch_count = (
            min(batch_count, limit) if isinstance(limit, int) else int(batch_count * limit)
        )
        return max(math.ceil(batch_count / accumulation_steps), 1)

    def set_cache_directory(self, directory: Path) -> None:
        """Store teacher maps in `directory` instead of a temporary one.

        The recipe's `trainer.feature_cache` takes precedence.
        """
        self._cache_directory = directory

    def setup(self, stage: str) -> None:
        self._resumed_step = None

    def teardown(self, stage: str) -> None:
        if self._temporary_directory:
            self.trainer.strategy.barrier()
            shutil.rmtree(self._temporary_directory, ignore_errors=True)
            self._temporary_directory = None

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.trainer.global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_step = state_dict["step"]

    def train_dataloader(self) -> DataLoader:
        settings, topology = self.settings, self._topology
        if band_config := self.band_config:
            self._augmenter.color_count = band_config.color_count
        crops = CropDataset(
            self._add_teacher_maps(self._train_samples),
            self._epoch_indices,
            self._augmenter,
            self.recipe.seed,
            self.global_batch,
            settings.augment.views,
        )
        sampler: Sampler | None
        if not self.trainer:
            sampler = EpochSampler(crops)
        elif self.trainer.overfit_batches:  # type: ignore[attr-defined]
            sampler = None  # Every epoch repeats the crops of the first.
        else:
            sampler = CropSampler(
                crops, settings.batch_size, topology.world_size, topology.rank, self._get_progress
            )
        return self._build_loader(
            crops,
            self._count_workers(),
            batch_size=settings.batch_size,
            sampler=sampler,
            pin_memory=topology.device.type == "cuda",
        )

    def val_dataloader(self) -> DataLoader:
        samples = self._val_samples
        if self.recipe.freeze_detector:
            samples = self._add_teacher_maps(samples)
        return self._build_evaluation_loader(samples)

    def test_dataloader(self) -> DataLoader:
        return self._build_evaluation_loader(self._test_samples)

    def predict_dataloader(self) -> DataLoader:
        return self._build_loader(self._test_samples, 0)

    def _build_evaluation_loader(self, samples: SampleDataset) -> DataLoader:
        """Pad the split so that every rank has an image. The evaluator skips the duplicates."""
        topology = self._topology
        sampler: Sampler | None = None
        if self.trainer:
            sampler = DistributedSampler(samples, topology.world_size, topology.rank, shuffle=False)
        # A worker overlaps reading with inference, but sends whole images through shared memory.
        # They are not pinned, since torch never frees pinned memory.
        has_worker = not samples.is_fully_cached and has_shared_memory(_EVALUATION_SHARED_BYTES)
        return self._build_loader(samples, min(self._count_workers(), has_worker), sampler=sampler)

    def _build_loader(self, dataset: Dataset, worker_count: int, **options: Any) -> DataLoader:
        if worker_count:
            disable_opencv_threads()
        return DataLoader(
            dataset,
            collate_fn=PackedBatch.from_samples,
            num_workers=int(worker_count),
            persistent_workers=worker_count > 0,
            worker_init_fn=initialize_worker,
            **options,
        )

    def _count_workers(self) -> int:
        if self.settings.workers != "auto":
            return self.settings.workers
        if self._topology.device.type != "cuda":
            return 0  # On a CPU, the network uses every core.
        core_count = count_cores_per_process(self.trainer.num_devices)
        return min(max(core_count - 1, 1), _MAX_AUTO_WORKERS)

    @property
    def _topology(self) -> _Topology:
        if not (trainer := self.trainer):
            return _Topology()
        device, accumulation_steps = trainer.strategy.root_device, trainer.accumulate_grad_batches
        return _Topology(device, trainer.global_rank, trainer.world_size, accumulation_steps)

    def _get_progress(self) -> tuple[int, int]:
        # Lightning may start the loader before it has restored its own counters.
        if self._resumed_step is not None and self.trainer.global_step <= self._resumed_step:
            return divmod(self._resumed_step, self.epoch_steps)
        return self.trainer.current_epoch, 0

    @cached_property
    def _val_sources(self) -> Sequence[Source]:
        return validate_sources(self._data.sources("val"), "val")[: self.settings.val_images]

    @cached_property
    def _epoch_indices(self) -> np.ndarray:
        set_repeats = [section.repeat for section in (self.settings, *self.settings.extra)]
        sample_repeats = np.repeat(set_repeats, list(map(len, self._data.training_sets)))
        return np.repeat(np.arange(len(sample_repeats)), sample_repeats)

    @cached_property
    def _train_samples(self) -> SampleDataset:
        training_sets = self._data.training_sets
        return SampleDataset([source for sources in training_sets for source in sources], self.task)

    @cached_property
    def _val_samples(self) -> SampleDataset:
        return SampleDataset(self._val_sources, self.task)

    @cached_property
    def _test_samples(self) -> SampleDataset:
        if sources := get_validated_sources(self.dataset, "test"):
            return SampleDataset(sources, self.task, cache=False)
        raise EdgekitError(self.dataset.describe_empty_split("test"))

    @cached_property
    def _initial_checkpoint(self) -> Checkpoint | None:
        return self._start or load_initial_checkpoint(self._base_recipe)

    @cached_property
    def _teacher(self) -> Checkpoint | None:
        """The model whose maps are cached: the teacher, or the frozen detector."""
        if self.recipe.freeze_detector:
            return self._initial_checkpoint
        return load_teacher(self.recipe.distill) if self.recipe.distill else None

    def _add_teacher_maps(self, samples: SampleDataset) -> SampleDataset:
        if self._teacher:
            cache = TeacherMapCache(
                self._teacher, self._resolve_cache_directory(), self.band_config
            )
            device, rank, world_size, _ = self._topology
            is_target = bool(self.recipe.distill)
            samples.add_teacher_maps(cache, device, rank, world_size, mask_ignored=is_target)
            if self.trainer:
                self.trainer.strategy.barrier()
        return samples

    def _resolve_cache_directory(self) -> Path:
        if feature_cache := self.recipe.trainer.feature_cache:
            return expand_path(feature_cache)
        if directory := self._cache_directory or self._temporary_directory:
            return directory
        directory = Path(f"teacher-maps-{uuid4().hex[:8]}")
        if trainer := self.trainer:
            directory = Path(trainer.default_root_dir, trainer.strategy.broadcast(directory))
        self._temporary_directory = directory
        return directory
