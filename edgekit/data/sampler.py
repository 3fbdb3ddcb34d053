"""The crops of each training step.

Their order and augmentation are a function of the seed and of a crop's position in the run. A run
can therefore resume at any step, and a global batch does not depend on the number of ranks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, DistributedSampler, Sampler

from edgekit.data.samples import SampleDataset
from edgekit.datasets import Sample


def derive_seed(*keys: int) -> int:
    """Hash non-negative integers to a 64-bit seed."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0])


@dataclass(frozen=True)
class CropDataset(Dataset):
    """Augmented crops by position in the run. Epoch e starts at position `e * len(self)`.

    Attributes:
        samples: The samples to crop.
        epoch_indices: The indices into `samples` that make up one epoch.
        augment: A function from a sample and a seed to a crop.
        seed: The seed of the run.
        global_batch: The number of crops in an optimizer step, over all ranks.
        views: If set, each sample has only this many distinct crops.
    """

    samples: SampleDataset
    epoch_indices: Sequence[int] | NDArray
    augment: Callable[[Sample, int], Sample]
    seed: int
    global_batch: int
    views: int | None = None

    def __len__(self) -> int:
        """Round an epoch up to whole steps. Its first samples fill the last step."""
        return math.ceil(len(self.epoch_indices) / self.global_batch) * self.global_batch

    def __getitem__(self, position: int) -> Sample:
        epoch, offset = divmod(position, len(self))
        permutation = _shuffle_epoch(self.seed, epoch, len(self.epoch_indices))
        index = int(self.epoch_indices[permutation[offset % len(permutation)]])
        seed = derive_seed(self.seed, epoch, offset)
        if self.views:
            seed = derive_seed(index, seed % self.views)
        return self.augment(self.samples.read(index, seed), seed)


class CropSampler(DistributedSampler):
    """One rank's positions for the remainder of an epoch.

    It subclasses `DistributedSampler` so that Lightning does not replace it.

    Args:
        crops: The data set to sample.
        batch_size: The batch size of one rank.
        world_size: The number of ranks.
        rank: The rank of this process.
        get_progress: Returns the current epoch, and the number of its completed steps.
    """

    def __init__(
        self,
        crops: CropDataset,
        batch_size: int,
        world_size: int,
        rank: int,
        get_progress: Callable[[], tuple[int, int]],
    ) -> None:
        super().__init__(crops, world_size, rank)
        self._crops, self._batch_size, self._get_progress = crops, batch_size, get_progress

    def __iter__(self) -> Iterator[int]:
        epoch, completed_steps = self._get_progress()
        length = len(self._crops)
        positions = epoch * length + np.arange(completed_steps * self._crops.global_batch, length)
        batches = positions.reshape(-1, self.num_replicas, self._batch_size)
        return iter(batches[:, self.rank].ravel().tolist())


class EpochSampler(Sampler[int]):
    """The next epoch's positions on each iteration, for a loader that has no Trainer."""

    def __init__(self, crops: CropDataset) -> None:
        self._length, self._epoch = len(crops), 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        start, self._epoch = self._epoch * self._length, self._epoch + 1
        yield from range(start, start + self._length)


@lru_cache(maxsize=1)
def _shuffle_epoch(seed: int, epoch: int, sample_count: int) -> NDArray[np.int64]:
    return np.random.default_rng((seed, epoch)).permutation(sample_count)
