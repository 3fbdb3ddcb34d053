"""Loading cached kernels without importing numba's compiler implementations.

Those imports include `scipy.linalg`, and take longer than a prediction. Cached machine code needs
only numba's runtime, unless it hashes strings. On a cache miss, the compiler imports them itself.

This is the only module that uses numba's private names. Its test fails if one of them changes.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.environment import _rebuild_env
from numba.core.runtime import rtsys


def enable_fast_loading[Dispatcher](dispatcher: Dispatcher) -> Dispatcher:
    """Make a function from `numba.njit(cache=True)` load its cached code faster, and return it."""
    if isinstance(cache := getattr(dispatcher, "_cache", None), FunctionCache):
        cache.__class__, cache._cache_file.__class__ = _KernelCache, _KernelCacheFile
    return dispatcher


class _KernelCache(FunctionCache):
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # In place of `target_context.refresh()`.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


class _KernelCacheFile(IndexDataCacheFile):
    def _load_data(self, name: str) -> Any:
        with Path(self._data_path(name)).open("rb") as file:
            return _KernelUnpickler(file).load()


class _KernelUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        value = super().find_class(module_name, name)
        return _rebuild_environment if value is _rebuild_env else value


def _rebuild_environment(module_name: str, *arguments: Any) -> Any:
    """Skip importing a callee's module for its globals, which only object mode reads."""
    return _rebuild_env(module_name if module_name in sys.modules else "builtins", *arguments)
