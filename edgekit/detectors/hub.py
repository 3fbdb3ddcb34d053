"""Frozen models from the Hugging Face Hub, cached per process instead of held by a detector.

They are outside every module tree, so they are excluded from checkpoints, optimizers, weight
averages and DDP buckets, and `train()` cannot reach them.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from edgekit.errors import EdgekitError
from edgekit.io.hub_files import HubFiles

_MODEL_LOCK = Lock()


class _Snapshot(NamedTuple):
    """A cache key that changes when one of a model's files is modified or replaced."""

    directory: Path
    file_stats: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class HubModel(HubFiles, ABC):
    """A frozen model that is downloaded on first use. Subclasses implement `read`."""

    @abstractmethod
    def read(self, directory: Path, device: torch.device) -> torch.nn.Module:
        """Build the network from the `files` in `directory`, for later use on `device`."""

    @contextmanager
    def acquire(self, device: torch.device) -> Iterator[Any]:
        """Yield the frozen network on `device`, to one thread at a time.

        The network is loaded on first use, and again if its files change. Autograd records its
        operations only for inputs that require a gradient, as in an edge-based image loss.

        Raises:
            EdgekitError: If the files are unavailable or cannot be read.
        """
        with _MODEL_LOCK:
            yield _load_network(self, self._get_snapshot(), device)

    def compute_digest(self) -> str:
        """Return a SHA-256 digest of the contents of `files`, cached while they are unchanged."""
        return _hash_files(self._get_snapshot(), self.files)

    def _get_snapshot(self) -> _Snapshot:
        directory = self.fetch()
        stats = [(directory / name).stat() for name in self.files]
        return _Snapshot(
            directory, tuple((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
        )


@lru_cache(maxsize=2)
def _load_network(model: HubModel, snapshot: _Snapshot, device: torch.device) -> torch.nn.Module:
    # The first use can be in validation or in a training step, so loading must neither create
    # inference tensors nor advance the random number generator.
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        try:
            return model.read(snapshot.directory, device).requires_grad_(False).to(device).eval()
        except EdgekitError:
            raise
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise model.make_error(f"cannot be read from {snapshot.directory}") from error


@lru_cache(maxsize=8)
def _hash_files(snapshot: _Snapshot, names: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with (snapshot.directory / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
