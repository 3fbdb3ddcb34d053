"""A signature with a checksum at the end of a file, for outputs that are written as a stream."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from edgekit.io.files import stage_file

_TRAILER = b'"software":"edgekit predict","checksum":"crc32:%b"}\n'
_TRAILER_PATTERN = re.compile(_TRAILER % b"([0-9a-f]{8})")
_TRAILER_LENGTH = len(_TRAILER % bytes(8))
_CHUNK_BYTES = 2**20


@contextmanager
def write_with_trailer(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. That file then gets its trailer, and replaces `path`.

    The trailer consists of the last members of a JSON object. A TIFF reader ignores it.
    """
    with stage_file(path) as partial_path:
        yield partial_path
        with partial_path.open("r+b") as file:
            file.write(_TRAILER % _compute_checksum(file, partial_path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)


def has_trailer(path: Path, verify: bool = False) -> bool:
    """Return whether the file ends with a trailer, and with `verify`, whether it is unmodified."""
    try:
        with path.open("rb") as file:
            content_length = file.seek(-_TRAILER_LENGTH, os.SEEK_END)
            if not (match := _TRAILER_PATTERN.fullmatch(file.read())):
                return False
            return not verify or match[1] == _compute_checksum(file, content_length)
    except OSError:
        return False


def _compute_checksum(file: BinaryIO, length: int) -> bytes:
    """Return the CRC-32 of the first `length` bytes, and leave the file's position after them."""
    file.seek(0)
    checksum = 0
    for start in range(0, length, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, length - start)), checksum)
    return b"%08x" % checksum
