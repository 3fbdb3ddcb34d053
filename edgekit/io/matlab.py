"""Reading of MATLAB files up to version 7, with limits on their decompressed size."""

import io
import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from edgekit.errors import EdgekitError
from edgekit.io.image_files import MAX_PIXELS

MAX_MAT_BYTES = 2_000_000_000
"""A file that decompresses to more bytes is rejected from its headers."""

_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by the last bytes of a -v6 or -v7 header
_HEADER_BYTES, _TAG_BYTES = 128, 8
_COMPRESSED_TYPE = 15


def is_mat(path: Path) -> bool:
    """Return whether `path` has the suffix of a MATLAB file."""
    return path.suffix.lower() == ".mat"


def read_mat(path: Path) -> dict[str, NDArray]:
    """Read the variables of a MATLAB file, by name.

    Raises:
        EdgekitError: The file is corrupt, has version 7.3, or exceeds `MAX_MAT_BYTES`.
    """
    from scipy.io import loadmat

    try:
        if stream := _decompress_file(path):
            variables = loadmat(stream, spmatrix=False)
            variables = {name: value for name, value in variables.items() if name[:2] != "__"}
            for name, value in variables.items():
                _validate_sparse_arrays(name, value)
            return variables
    except Exception as error:  # SciPy raises many exception types for a corrupt file.
        raise EdgekitError(
            f"Cannot read {path} as a MATLAB file ({error}). Copy it again, or save it with -v7."
        ) from None
    raise EdgekitError(
        f"{path} exceeds the limit of {MAX_MAT_BYTES:,} bytes when decompressed. "
        "Save only one image's maps per file, as uint8 or logical."
    )


def read_mat_arrays(path: Path) -> dict[str, list[Any]]:
    """Read the dense and sparse arrays of a MATLAB file, including those in cells and structs.

    Returns:
        The arrays by dotted name, such as `groundTruth.Boundaries`, with one array per cell.
    """
    arrays = defaultdict(list)
    for variable, value in read_mat(path).items():
        for name, array in _iterate_arrays(variable, value):
            arrays[name].append(array)
    return dict(arrays)


def convert_to_dense_maps(arrays: Sequence[Any], path: Path, name: str) -> list[NDArray]:
    """Convert the `arrays` that `read_mat_arrays(path)` gives under `name` to dense (H, W) maps.

    Raises:
        EdgekitError: An array is not a numeric 2-D map, or the maps exceed the size limits.
    """
    if any(
        array.ndim != 2 or array.dtype.kind not in "buif" or 0 in array.shape for array in arrays
    ):
        raise EdgekitError(f"{path}: `{name}` must be a 2-D map, or a cell array of such maps.")
    sizes = [
        math.prod(array.shape) for array in arrays
    ]  # The file size does not bound sparse ones.
    if max(sizes) > MAX_PIXELS or sum(sizes) > MAX_MAT_BYTES:
        raise EdgekitError(
            f"{path}: `{name}` exceeds the limit of {MAX_PIXELS:,} pixels per map, or of "
            f"{MAX_MAT_BYTES:,} in total. Downscale it or split it into tiles."
        )
    return [
        np.ascontiguousarray(array.toarray() if _is_sparse(array) else array) for array in arrays
    ]


def _is_sparse(value: Any) -> bool:
    return hasattr(value, "toarray")


def _validate_sparse_arrays(name: str, value: Any) -> None:
    """Check the indices, which SciPy's native code would dereference without bounds checks."""
    for _, array in _iterate_arrays(name, value):
        if hasattr(array, "check_format"):
            array.check_format(full_check=True)


def _iterate_arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    value = value if _is_sparse(value) else np.asanyarray(value)
    if value.dtype.names:
        for field in value.dtype.names:
            yield from _iterate_arrays(f"{name}.{field}", value[field])
    elif value.dtype == object and value.ndim:
        for cell in value.flat:
            yield from _iterate_arrays(name, cell)
    else:
        yield name, value


def _decompress_file(path: Path) -> BinaryIO | None:
    """Return the file without compression, or None if its variables exceed `MAX_MAT_BYTES`.

    zlib-ng is several times as fast as SciPy's zlib, and `whosmat` does not inspect cell arrays.
    """
    if path.stat().st_size > MAX_MAT_BYTES:
        return None
    content = memoryview(path.read_bytes())
    byte_order = _BYTE_ORDERS.get(bytes(content[124:_HEADER_BYTES]))
    if byte_order is None:  # Version 4 has no compression, and `loadmat` rejects other versions.
        return io.BytesIO(content)
    tag, offset = struct.Struct(f"{byte_order}II"), _HEADER_BYTES
    elements: list[tuple[memoryview, int | None]] = []
    while offset < len(content):
        data_type, size = tag.unpack_from(content, offset)
        if not size:
            raise ValueError("a variable is empty")
        element = content[offset : offset + _TAG_BYTES + size]
        offset += _TAG_BYTES + size
        decompressed_size = None
        if data_type == _COMPRESSED_TYPE:
            inner_tag = zlib_ng.decompressobj().decompress(element[_TAG_BYTES:1024], _TAG_BYTES)
            decompressed_size = _TAG_BYTES + tag.unpack(inner_tag)[1]
        elements.append((element, decompressed_size))
    if sum(size or len(element) for element, size in elements) > MAX_MAT_BYTES:
        return None
    return io.BytesIO(b"".join([content[:_HEADER_BYTES], *starmap(_decompress_element, elements)]))


def _decompress_element(element: memoryview, size: int | None) -> bytes | memoryview:
    """Validate by length, because some writers do not terminate the zlib stream."""
    if size is None:
        return element
    decompressed = zlib_ng.decompressobj().decompress(element[_TAG_BYTES:], size + 1)
    if len(decompressed) != size:
        raise ValueError("the length of a variable differs from its header")
    return decompressed
