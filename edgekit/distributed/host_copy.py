"""Reading a step's scalars on the host without stalling the GPU."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed


def average_across_ranks(values: Tensor) -> Tensor:
    """Return the mean of `values` over all ranks.

    Lightning's own reduction starts with a barrier, which synchronizes the GPU.
    """
    if not (distributed.is_available() and distributed.is_initialized()):
        return values
    distributed.all_reduce(values := values.clone())
    return values / distributed.get_world_size()


class AsyncHostCopy[Tag]:
    """A queue of small tensors that are being copied to the host.

    A CUDA tensor is read one step late, when the GPU already has the next step queued.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[Tag, Tensor, Any]] = deque()

    def put(self, tag: Tag, values: Tensor) -> None:
        """Start copying the 1-D tensor `values`. `take` returns it with `tag`."""
        host_values, event = values.to("cpu", non_blocking=values.is_cuda), None
        if values.is_cuda:
            event = torch.cuda.current_stream(values.device).record_event()
        self._queue.append((tag, host_values, event))

    def take(self, wait: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """Remove and yield the entries in order.

        Args:
            wait: Whether to include the newest CUDA entry, which synchronizes the GPU.
        """
        while self._queue:
            if (event := self._queue[0][2]) is not None:
                if len(self._queue) == 1 and not wait:
                    return
                event.synchronize()
            tag, values, _ = self._queue.popleft()
            yield tag, values.tolist()
