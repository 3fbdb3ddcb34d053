"""Recognizing video files and truncated containers, without importing PyAV."""

import os
from pathlib import Path
from typing import BinaryIO

from edgekit.io.image_files import ImageFile

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv", ".mxf"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".y4m", ".h264", ".h265", ".hevc"}
)
"""The suffixes of clips. The container format is chosen by content."""

OUTPUT_SUFFIX = ".mp4"

_TYPESCRIPT_SUFFIXES = (".ts", ".mts")
_TRANSPORT_STREAM_HEADER_LENGTH = 1024
_MATROSKA_SIGNATURE, _MATROSKA_SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP4_BOX_TYPES = frozenset(b"ftyp moov moof mdat free skip wide uuid meta sidx styp".split())
_UNKNOWN_RIFF_SIZE = 2**32 - 1


def is_clip(file: ImageFile) -> bool:
    """Return whether `file` has the suffix of a clip, and is not TypeScript source."""
    if not isinstance(file, Path) or file.suffix.lower() not in VIDEO_SUFFIXES:
        return False
    if file.suffix.lower() not in _TYPESCRIPT_SUFFIXES or not file.is_file():
        return True
    try:
        with file.open("rb") as stream:
            return b"\0" in stream.read(_TRANSPORT_STREAM_HEADER_LENGTH)
    except OSError:  # It is reported when the clip is read.
        return True


def read_declared_size(stream: BinaryIO) -> int:
    """Return the file size that an AVI, Matroska or MP4 file declares, or 0 if there is none.

    FFmpeg reads a truncated file of these formats up to its end without an error.
    """
    stream.seek(0)
    signature = stream.read(4)
    if signature == b"RIFF":
        size = int.from_bytes(stream.read(4), "little")
        return 0 if size == _UNKNOWN_RIFF_SIZE else size + 8
    if signature == _MATROSKA_SIGNATURE:
        stream.seek(_read_element_size(stream) % 2**16, os.SEEK_CUR)  # The header is far shorter.
        if stream.read(4) == _MATROSKA_SEGMENT_ID and (size := _read_element_size(stream)):
            return stream.tell() + size
        return 0
    return _find_last_box_end(stream)


def _find_last_box_end(stream: BinaryIO) -> int:
    """Follow the top-level boxes of an MP4 or MOV file, up to any trailer that a camera added."""
    file_size, end = stream.seek(0, os.SEEK_END), 0
    while end < file_size:
        stream.seek(end)
        header = stream.read(16)
        size = int.from_bytes(header[:4])
        size = int.from_bytes(header[8:]) if size == 1 else size
        if header[4:8] not in _MP4_BOX_TYPES or size < 8:  # Size 0 extends to the end of the file.
            break
        end += size
    return end


def _read_element_size(stream: BinaryIO) -> int:
    """Read a variable-length integer of EBML. Return 0 for "unknown", as in a live recording."""
    first_byte = stream.read(1)
    length = 9 - int.from_bytes(first_byte).bit_length()
    value_mask = 2 ** (7 * length) - 1
    value = int.from_bytes(first_byte + stream.read(length - 1)) & value_mask
    return 0 if value == value_mask else value
