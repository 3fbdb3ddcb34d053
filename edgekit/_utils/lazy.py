"""Helpers that reduce start-up and exit time."""

import atexit
import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from edgekit.errors import explain_missing_packages

_is_collector_tuned = False


def make_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Create a module-level `__getattr__` that imports attributes on first use.

    Args:
        package: The name of the module that gets the function.
        modules: For each attribute, the absolute name of the module that defines it.
    """

    @explain_missing_packages()
    def get_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return get_attribute


def tune_garbage_collector() -> None:
    """Make imports and the exit faster. This changes the whole process, so only `main` calls it."""
    global _is_collector_tuned
    _is_collector_tuned = True
    gc.set_threshold(100_000)  # With the default, collections take a fifth of the import time.
    atexit.register(_prepare_fast_exit)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector during imports, and then freeze their long-lived objects.

    This does nothing unless `tune_garbage_collector` was called.
    """
    if not _is_collector_tuned:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _prepare_fast_exit() -> None:
    """Skip the garbage collection at interpreter shutdown, which is slow after importing torch.

    nanobind, which Triton uses, would report the uncollected objects as leaks on file descriptor
    2, after any error message. So that descriptor is redirected to the null device, and Python's
    own `sys.stderr` continues on a duplicate.
    """
    gc.freeze()
    if "torch" in sys.modules and sys.stderr is not None:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
