"""Opt-in tuning of glibc's allocator, so that freed arrays are reused.

By default glibc unmaps each large block when it is freed, and the page faults of the next one can
take as long as the computation. The settings apply to the whole process, so every other function
here does nothing until `tune_allocator` has been called.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_MIB = 2**20
_DEFAULT_MAX_BLOCK_MIB = 64
_max_block_mib = 0  # 0 while the allocator is not tuned.


def tune_allocator() -> None:
    """Make glibc reuse freed blocks of up to 64 MiB, for the rest of this process.

    This can halve a network's time on a CPU, and retains a few hundred MiB of freed memory.
    Training on a CPU then raises the limit to 1 GiB. The `edgekit` command calls this function;
    the library never does.

    It does nothing with another C library, or if the environment tunes the allocator through
    `MALLOC_*_THRESHOLD_` or `GLIBC_TUNABLES`.
    """
    global _max_block_mib
    if _max_block_mib or _is_tuned_by_environment() or platform.libc_ver()[0] != "glibc":
        return
    _max_block_mib = _DEFAULT_MAX_BLOCK_MIB
    _set_thresholds(_max_block_mib)


def is_allocator_tuned() -> bool:
    """Return whether `tune_allocator` is in effect. Spawned processes do not inherit it."""
    return _max_block_mib > 0


def keep_freed_memory(max_block_mib: int = _DEFAULT_MAX_BLOCK_MIB) -> None:
    """Raise the size limit of reused blocks to `max_block_mib`, if the allocator is tuned."""
    global _max_block_mib
    if 0 < _max_block_mib < max_block_mib:
        _max_block_mib = max_block_mib
        _set_thresholds(max_block_mib)


def release_freed_memory() -> None:
    """Return retained blocks to the system, if the allocator is tuned.

    Each thread has its own arena, so the blocks that finished threads retain would accumulate.
    """
    if _max_block_mib:
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def limit_retained_memory() -> Iterator[None]:
    """Lower the limit while a large image, whose blocks would fragment the heap, is processed."""
    if not _max_block_mib:
        yield
        return
    _set_thresholds(_DEFAULT_MAX_BLOCK_MIB)
    release_freed_memory()
    try:
        yield
    finally:
        release_freed_memory()
        _set_thresholds(_max_block_mib)


def _is_tuned_by_environment() -> bool:
    has_threshold = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    return has_threshold or "malloc" in os.environ.get("GLIBC_TUNABLES", "")


def _set_thresholds(max_block_mib: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # The maximum that glibc before 2.35 accepts.
    mallopt(_M_MMAP_THRESHOLD, max_block_mib * _MIB)
    mallopt(_M_TRIM_THRESHOLD, min(4 * max_block_mib * _MIB, 2**31 - 1))
    mallopt(_M_TOP_PAD, 64 * _MIB)  # Otherwise a thread's heaps are unmapped when they are empty.
