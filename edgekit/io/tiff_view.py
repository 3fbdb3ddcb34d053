"""Constant-time access to any page of a TIFF.

The pages of a TIFF form a linked list of image file directories (IFDs), and decoders follow it from
the first page. Opening a stack once for each page would therefore take quadratic time.
"""

import io
import struct
from collections.abc import Buffer
from typing import BinaryIO, cast, override

_BIGTIFF_VERSION = b"+"


def view_from_ifd(stream: BinaryIO, offset: int) -> BinaryIO:
    """Return a read-only view of the TIFF in `stream` whose first page is the IFD at `offset`.

    Args:
        stream: A seekable binary file, whose position the view shares. The caller closes it.
        offset: The byte offset of an IFD, or 0 to return `stream` itself.
    """
    return cast(BinaryIO, _PatchedStream(stream, offset)) if offset else stream


class _PatchedStream(io.RawIOBase):
    """A TIFF with another offset of the first IFD in its header."""

    def __init__(self, stream: BinaryIO, offset: int) -> None:
        stream.seek(0)
        signature = stream.read(8)
        byte_order = "<" if signature.startswith(b"II") else ">"
        if _BIGTIFF_VERSION in signature[:4]:
            self._header = signature + struct.pack(f"{byte_order}Q", offset)
        else:
            self._header = signature[:4] + struct.pack(f"{byte_order}I", offset)
        self._stream = stream
        stream.seek(0)

    @override
    def readinto(self, buffer: Buffer) -> int:
        patch, target = self._header[self._stream.tell() :], memoryview(buffer).cast("B")
        byte_count = self._stream.readinto(target)  # type: ignore[attr-defined]
        target[: len(patch)] = patch[: len(target)]
        return int(byte_count)

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    @override
    def fileno(self) -> int:
        """Return the unpatched file, which libtiff reads at an explicit IFD offset."""
        return self._stream.fileno()

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True
