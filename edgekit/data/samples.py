"""The samples of a split: read, thinned, cached, and combined with their teacher maps."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from edgekit._utils.parallel import map_in_threads
from edgekit.config.tasks import Task
from edgekit.data.teacher_maps import TeacherMapCache
from edgekit.data.workers import SharedCache
from edgekit.datasets import Sample, Source
from edgekit.errors import EdgekitError
from edgekit.labels import prepare_labels

log = logging.getLogger(__name__)

MEMORY_BUDGET = 2 * 2**30
"""The bytes of decoded samples to cache for a split. Further samples are read for every crop."""


class SampleDataset(Dataset):
    """Samples by index, with thick labels thinned if the task detects lines.

    Args:
        sources: The unread samples.
        task: The task that determines how labels are prepared.
        cache: Whether to read repeatable sources now and keep them, up to `MEMORY_BUDGET`.
    """

    def __init__(self, sources: Sequence[Source], task: Task, cache: bool = True) -> None:
        self.sources = sources
        self._task = task
        self._teacher_maps: TeacherMapCache | None = None
        self._teacher_map_paths: dict[int, Path] = {}
        self._masks_teacher_maps = False
        self._cache: dict[int, Sample] = SharedCache()
        if cache:
            self._fill_cache()

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Sample:
        return self.read(index, seed=index)

    @property
    def is_fully_cached(self) -> bool:
        """Whether every sample is in memory."""
        return len(self._cache) == len(self)

    def read(self, index: int, seed: int) -> Sample:
        """Read sample `index`.

        Args:
            index: The index into `sources`.
            seed: The seed of Python's and NumPy's global generators, for a source that augments.
        """
        if not self._is_repeatable(index):
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
        sample = self._cache.get(index) or self._read_source(index)[0]
        if not self._teacher_maps:
            return sample
        if index not in self._teacher_map_paths:  # Computing a path hashes every pixel.
            self._teacher_map_paths[index] = self._teacher_maps.get_path(sample.photo)
        teacher_map = np.load(self._teacher_map_paths[index])
        if self._masks_teacher_maps and sample.ignore is not None:
            teacher_map[..., sample.ignore] = np.nan
        return replace(sample, teacher_map=teacher_map)

    def add_teacher_maps(
        self,
        cache: TeacherMapCache,
        device: torch.device,
        rank: int,
        world_size: int,
        *,
        mask_ignored: bool,
    ) -> None:
        """Compute this rank's shard of the teacher maps, and return maps with every sample.

        Args:
            cache: The teacher and the directory of its maps.
            device: The device to run the teacher on.
            rank: The rank of this process. All ranks must finish before any reads a sample.
            world_size: The number of ranks.
            mask_ignored: Whether the maps are NaN at ignored pixels, as a loss target must be.

        Raises:
            EdgekitError: If a source returns a different image on each read.
        """
        indices = range(rank, len(self), world_size)
        cache.compute_missing(self._iterate_constant_images(indices), len(indices), device)
        self._teacher_maps, self._teacher_map_paths = cache, {}
        self._masks_teacher_maps = mask_ignored

    def _fill_cache(self) -> None:
        indices = [index for index in range(len(self)) if self._is_repeatable(index)]
        byte_count = thinned_count = 0
        results = map_in_threads(self._read_source, indices)
        for index, (sample, was_thinned) in zip(indices, results, strict=True):
            self._cache[index] = sample
            thinned_count += was_thinned
            byte_count += sample.photo.nbytes + sample.labels.nbytes
            if byte_count > MEMORY_BUDGET:
                break
        if thinned_count:
            log.info(
                "The labels of %d images are thick, and are thinned for matching.", thinned_count
            )

    def _iterate_constant_images(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        for index in indices:
            source = self.sources[index]
            image = (self._cache.get(index) or self._read_source(index)[0]).photo
            if not (self._is_repeatable(index) or np.array_equal(image, source.read().photo)):
                raise EdgekitError(
                    f"{source.name} changes from one `read` to the next, but `distill` and "
                    "`freeze_detector` compute its map once. Move the augmentation to "
                    "`data.augment`."
                )
            yield image

    def _is_repeatable(self, index: int) -> bool:
        # The attribute is optional in the `Source` protocol.
        return getattr(self.sources[index], "is_repeatable", False)

    def _read_source(self, index: int) -> tuple[Sample, bool]:
        """Return the sample with its labels prepared, and whether they were thinned."""
        sample = self.sources[index].read()
        shape = sample.labels.shape
        labels, was_thinned = prepare_labels(sample.labels.reshape(-1, *shape[-2:]), self._task)
        return replace(sample, labels=labels.reshape(shape)), was_thinned
