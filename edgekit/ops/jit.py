"""Decorators that compile kernels with numba."""

import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba

from edgekit._utils.kernel_cache import enable_fast_loading

type StopFlag = bytearray
"""A single byte, which another thread sets to make a long-running kernel return early."""

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORTED_MODULE = re.compile(rb"^from edgekit\.([\w.]+) import ", re.MULTILINE)


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile `function` as a serial kernel that releases the GIL and is cached on disk.

    Kernels do not check array bounds, so callers must validate their arguments. For parallelism,
    call kernels from threads: numba's own thread pool is not safe across a DataLoader's fork.

    Args:
        function: A function in the subset of Python that numba supports.
        **options: Additional options for `numba.njit`.

    Returns:
        The kernel, which is compiled on its first call.
    """
    # numba names its cache files after `__qualname__`, and checks only the kernel's own file.
    # Without the checksum, it would load code compiled against other versions of the kernels that
    # this one calls, or fail to unpickle an index that refers to a renamed type.
    function.__qualname__ += f"_{_compute_source_checksum(Path(function.__code__.co_filename)):08x}"
    compile_function = partial(numba.njit, nogil=True, error_model="numpy", **options)
    try:
        return cast(Function, enable_fast_loading(compile_function(cache=True)(function)))
    except RuntimeError:  # Neither the package directory nor the user's cache is writable.
        return cast(Function, compile_function()(function))


def leaf_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `kernel`, but without reference counting.

    In a short kernel, reference counting can cost more than the computation. `function` must not
    allocate arrays.
    """
    return kernel(function, _nrt=False)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `leaf_kernel`, and make LLVM inline it into every calling kernel.

    The caller's constant arguments then fix the length of its loops, which lets them vectorize.
    """
    return kernel(function, _nrt=False, forceinline=True)


@cache
def _compute_source_checksum(path: Path) -> int:
    """Return the checksum of a source file and of the kernel modules that it imports, recursively.

    Those are the modules in `ops` and in the file's own directory.
    """
    source = path.read_bytes() if path.is_file() else b""
    checksum = zlib.crc32(source)
    for module in _IMPORTED_MODULE.findall(source):
        imported_path = _PACKAGE_DIRECTORY.joinpath(*module.decode().split(".")).with_suffix(".py")
        if module.startswith(b"ops.") or imported_path.parent == path.parent:
            checksum = zlib.crc32(_compute_source_checksum(imported_path).to_bytes(4), checksum)
    return checksum
