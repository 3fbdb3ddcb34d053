"""The number of usable CPU cores, given the CPU affinity and any cgroup quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

_CGROUPS, _PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTA_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]  # cgroup v2 and v1.


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask, limited by its CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        return limit_to_cpu_quota(len(os.sched_getaffinity(0)))
    return os.cpu_count() or 1


def limit_to_cpu_quota(thread_count: int) -> int:
    """Return `thread_count`, limited by the CPU quota.

    A container reports all cores of its host, but is throttled when it exceeds its quota.
    """
    return min([thread_count, *_read_cpu_quotas()])


@cache
def _read_cpu_quotas() -> list[int]:
    """Return the quotas of this process's cgroup and its ancestors, in cores, rounded up."""
    quotas = []
    for directory in _iterate_cgroup_directories():
        for file_names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # The file is missing, or the quota is "max".
                text = " ".join((directory / name).read_text() for name in file_names)
                quota, period = map(int, text.split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def _iterate_cgroup_directories() -> Iterator[Path]:
    with suppress(OSError):
        for line in _PROCESS_CGROUP_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                root, cgroup = _CGROUPS / ("cpu" if controllers else ""), PurePosixPath(f"./{path}")
                yield from (root / ancestor for ancestor in (cgroup, *cgroup.parents))
