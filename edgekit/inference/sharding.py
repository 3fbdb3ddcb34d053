"""Dividing a set of images among several devices, with one process for each device."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from edgekit.distributed import cluster
from edgekit.errors import EdgekitError
from edgekit.inference.devices import choose_device

if TYPE_CHECKING:
    from edgekit.distributed import RankGroup


@dataclass(frozen=True)
class Shard:
    """One process's part of a job.

    Attributes:
        device: The device of this process.
        group: The ranks of the job, or None if this is its only process.
        core_count: The number of CPU cores for this process, or None for all.
    """

    device: str
    group: "RankGroup | None" = None
    core_count: int | None = None

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which reports the results."""
        return self.group is None or self.group.rank == 0

    def select_items[Item](self, items: Sequence[Item]) -> list[Item]:
        """Return this rank's items. Each item belongs to exactly one rank."""
        return list(items)[self.group.rank :: self.group.world_size] if self.group else list(items)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the picklable `value` of each rank. Every rank must call this."""
        return self.group.all_gather(value) if self.group else [value]

    def compute_once[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its picklable result on every rank."""
        return self.all_gather(function() if self.is_main else None)[0]  # type: ignore[return-value]


def run_sharded[Result](
    function: Callable[[Shard], Result], device: str = "auto", device_count: int | None = None
) -> Result:
    """Call `function` once for each device, and return the result of this process's call.

    Under torchrun or srun, the launcher's processes are the ranks. Otherwise this process is rank 0
    and starts the others. With one device, torch is not imported.

    Args:
        function: Processes a shard. It must be picklable.
        device: "auto", "cpu" or "cuda". With one device, any torch device.
        device_count: The number of processes on each node. None means 1, or the launcher's.

    Raises:
        EdgekitError: If the devices are not available, or with the first failure of any rank.
    """
    is_launched = cluster.is_externally_launched()
    if not is_launched and device_count in (None, 1):
        return function(Shard(device))
    from edgekit.distributed import run_on_ranks

    if not is_launched:  # Fail before starting any process.
        _choose_rank_device(device, (device_count or 1) - 1, is_launched)
    run_rank = partial(_run_rank, function, device, device_count, is_launched)
    return run_on_ranks(run_rank, device_count or 1)


def _run_rank[Result](
    function: Callable[[Shard], Result],
    device: str,
    device_count: int | None,
    is_launched: bool,
    group: "RankGroup",
) -> Result:
    import torch

    local_count = group.all_gather(hostname := socket.gethostname()).count(hostname)
    if device_count not in (None, local_count, group.world_size):
        raise EdgekitError(
            f"--devices is {device_count}, but the launcher started {local_count} processes on "
            "this node. Omit --devices to use the launcher's processes."
        )
    device = _choose_rank_device(device, group.local_rank, is_launched)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)  # Otherwise each rank also creates a context on GPU 0.
    core_count, thread_count = cluster.count_cores_per_process(local_count), torch.get_num_threads()
    torch.set_num_threads(min(core_count, thread_count))
    try:
        return function(Shard(device, group, core_count))
    finally:
        torch.set_num_threads(thread_count)


def _choose_rank_device(device: str, local_rank: int, is_launched: bool) -> str:
    import torch

    if ":" in device:
        raise EdgekitError(
            f"--device {device} names one device, but several processes run. Use --device "
            f"{device.partition(':')[0]}, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if (device := choose_device(device)) == "cpu":
        return device
    gpu_count = torch.accelerator.device_count()
    if is_launched and gpu_count == 1:  # A scheduler may bind each task to its own GPU.
        return f"{device}:0"
    if local_rank >= gpu_count:
        raise EdgekitError(
            f"Each process needs a GPU, but only {gpu_count} of {local_rank + 1} are visible. "
            "Lower --devices, or use --device cpu."
        )
    return f"{device}:{local_rank}"
