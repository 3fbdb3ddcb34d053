"""Computing a batch's MatchED target in host threads, while the device runs other work."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgekit._utils.cores import count_usable_cores
from edgekit.batch import PackedLabels
from edgekit.config.matched import Distance
from edgekit.errors import EdgekitError


class PendingTarget:
    """A MatchED target whose computation starts on construction, without blocking the caller.

    Only the probabilities are copied to the host, and only the matched indices are copied back.
    `matching_target` describes the matching and its settings.

    Args:
        probabilities: (B, K, H, W) in [0, 1], on any device.
        labels: The labels of the same B images and K classes.

    Attributes:
        wait_seconds: How long `wait` blocked after the probabilities had reached the host.
    """

    def __init__(
        self,
        probabilities: Tensor,
        labels: PackedLabels,
        alpha: float,
        max_distance: int,
        min_confidence: float,
        distance: Distance,
    ) -> None:
        # Prediction imports this package for the head, and must not import numba.
        from edgekit.ops.matching.target import match_target_indices

        self._shape, self._device = probabilities.shape, probabilities.device
        self._labels = labels
        self._match = partial(
            match_target_indices,
            alpha=alpha,
            max_distance=max_distance,
            min_confidence=min_confidence,
            distance=distance,
        )
        self.wait_seconds = 0.0

        dtype = torch.promote_types(probabilities.dtype, torch.float32)
        confidence = probabilities.detach().to(dtype).contiguous()
        # A non-blocking copy from CUDA goes to pinned memory, which is several times faster.
        self._confidence = confidence.to("cpu", non_blocking=confidence.is_cuda).numpy()
        self._copy_event = None
        if confidence.is_cuda:
            # Threads sleep on a blocking event. On a default one, each would occupy a core.
            self._copy_event = torch.cuda.Event(blocking=True)
            self._copy_event.record(torch.cuda.current_stream(self._device))
        # A task takes all annotators of a map, since one takes less time than waking a thread.
        # For the same reason, a single map is matched by `wait`, in the caller's thread.
        map_count = self._shape[0] * self._shape[1]
        map_tasks = map if map_count == 1 else _get_thread_pool(os.getpid()).map
        self._results = map_tasks(self._match_map, range(map_count))

    def wait(self) -> Tensor:
        """Wait for the matching, and build the target on the device of the probabilities, once.

        Returns:
            float32 (B, K, H, W): the fraction of annotators who are matched to each pixel.

        Raises:
            EdgekitError: If a probability is NaN or outside [0, 1].
        """
        self._wait_for_copy()
        start_time = time.perf_counter()
        try:
            indices = list(self._results)
        except ValueError:
            _check_range(self._confidence)
            raise
        self.wait_seconds = time.perf_counter() - start_time
        if self._device.type == "cpu":
            return self._build_host_target(indices)

        counts = torch.zeros(math.prod(self._shape), dtype=torch.float32, device=self._device)
        device_indices = self._copy_to_device(np.concatenate(indices))
        counts.index_add_(0, device_indices, counts.new_ones(len(device_indices)))
        annotators = self._copy_to_device(np.array(self._labels.annotators, np.float32).clip(1))
        return counts.view(self._shape).div_(annotators.view(-1, 1, 1, 1))

    def _build_host_target(self, indices_by_map: list[NDArray[np.integer]]) -> Tensor:
        """Write only the matched pixels. For one crop, torch's overhead rivals the matching."""
        target = np.zeros(self._confidence.size, np.float32)
        for map_index, indices in enumerate(indices_by_map):
            np.add.at(target, indices, np.float32(1))
            if (annotator_count := self._labels.annotators[map_index // self._shape[1]]) > 1:
                target[indices] /= np.float32(annotator_count)
        return torch.from_numpy(target.reshape(self._shape))

    def _wait_for_copy(self) -> None:
        if self._copy_event is not None:
            self._copy_event.synchronize()

    def _match_map(self, map_index: int) -> NDArray[np.integer]:
        """Return the matched pixels of one map, as flat indices into the whole batch."""
        self._wait_for_copy()
        image_index, class_index = divmod(map_index, self._shape[1])
        confidence, labels = self._confidence[image_index, class_index], self._labels
        packed_labels = labels.labels[image_index, class_index, : labels.annotators[image_index]]
        indices = self._match(confidence, packed_labels, labels.valid[image_index])
        offset = map_index * confidence.size
        return np.add(
            indices, offset, dtype=np.int32 if self._confidence.size < 2**31 else np.int64
        )

    def _copy_to_device(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of the process `process_id`, since threads do not survive a fork."""
    return ThreadPoolExecutor(count_usable_cores(), thread_name_prefix="matching")


def _check_range(probabilities: NDArray[np.floating]) -> None:
    minimum, maximum = probabilities.min(), probabilities.max()
    if math.isnan(minimum):
        raise EdgekitError(
            "probabilities contains NaN. If training diverged, lower the learning rate."
        ) from None
    if minimum < 0 or maximum > 1:
        raise EdgekitError(
            f"probabilities must be in [0, 1], got {minimum:g} to {maximum:g}. "
            "Apply a sigmoid to logits, and divide 8-bit maps by 255."
        ) from None
