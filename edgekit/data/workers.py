"""Support for DataLoader workers. Each spawned worker imports this module, so it imports little."""

import pickle
import shutil
import signal
import sys
from itertools import accumulate
from typing import Any

import cv2
import numpy as np
import torch

from edgekit._utils.allocator import tune_allocator

_ALIGNMENT = 64
_SIGTERM_GRACE_SECONDS = 60


def disable_opencv_threads() -> None:
    """Run OpenCV on one thread. A worker that is forked with its pool active would deadlock."""
    cv2.setNumThreads(1)


def initialize_worker(worker_id: int) -> None:
    """Prepare a worker process, as the `worker_init_fn` of a DataLoader."""
    disable_opencv_threads()
    tune_allocator()  # A worker is edgekit's own process, and frees large arrays for every crop.
    # A signal reaches the whole process group, but a worker must run until the checkpoint is saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_SIGTERM_GRACE_SECONDS))


def has_shared_memory(byte_count: int) -> bool:
    """Return whether `byte_count` bytes of shared memory are free. Containers often have 64 MB."""
    return sys.platform != "linux" or byte_count <= shutil.disk_usage("/dev/shm").free


class SharedCache(dict):
    """A dict of arrays, or of objects that hold arrays, that all workers read from one copy.

    Forked workers share it through copy-on-write. For spawned workers, it moves to shared memory
    when it is first pickled. If /dev/shm is too small, as in many containers, they receive an
    empty cache.
    """

    _shared_state: tuple[bytes, torch.Tensor, list[slice]] | None = None

    def __reduce__(self) -> Any:
        if self._shared_state is None:
            buffers: list[pickle.PickleBuffer] = []
            pickled = pickle.dumps(dict(self), 5, buffer_callback=buffers.append)
            sizes = [buffer.raw().nbytes for buffer in buffers]
            *starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
            # Leave half of the free space for the batches, which also use shared memory.
            if not has_shared_memory(2 * total):
                return SharedCache, ()
            memory = torch.empty(total, dtype=torch.uint8).share_memory_()
            slices = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
            for buffer_slice, buffer in zip(slices, buffers, strict=True):
                memory.numpy()[buffer_slice] = np.frombuffer(buffer.raw(), np.uint8)
            self._shared_state = pickled, memory, slices
            self.update(_restore_cache(*self._shared_state))
        return _restore_cache, self._shared_state


def _restore_cache(pickled: bytes, memory: torch.Tensor, slices: list[slice]) -> SharedCache:
    buffers = [memory.numpy()[buffer_slice] for buffer_slice in slices]
    return SharedCache(pickle.loads(pickled, buffers=buffers))
