"""Opening images with Pillow under edgekit's pixel limit instead of Pillow's.

Pillow's limit, `Image.MAX_IMAGE_PIXELS`, is process-wide and lower than the resolution of current
phone cameras. It cannot be set per call. It is therefore raised only while an image that exceeds
it is open, and restored afterwards. Smaller images never change it.
"""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError

from edgekit.errors import EdgekitError
from edgekit.io.image_files import (
    MAX_PIXELS,
    SIGNATURE_LENGTH,
    CorruptFileError,
    check_size,
    detect_format,
)

_PLUGIN_PREFIXES = {"WEBP": "WebP"}  # The others are the capitalized format name.
_AVIF_LIMIT_DIVISOR = 2  # Pillow's AVIF decoder accepts half of MAX_IMAGE_PIXELS.
_DECODER_ERRORS = OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError, struct.error
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class _PixelLimitOverride:
    """A reference-counted override of `Image.MAX_IMAGE_PIXELS`, shared by all threads."""

    _RAISED_LIMIT = _AVIF_LIMIT_DIVISOR * MAX_PIXELS

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._host_limit: int | None = None
        if hasattr(os, "register_at_fork"):  # A child must not inherit the lock while it is held.
            release = self._lock.release
            os.register_at_fork(
                before=self._lock.acquire, after_in_parent=release, after_in_child=release
            )

    @contextmanager
    def raise_for_size(self, pixel_count: int) -> Iterator[None]:
        """Make Pillow accept `pixel_count` pixels inside the block."""
        with self._lock:
            if not self._reference_count:
                self._host_limit = Image.MAX_IMAGE_PIXELS
            is_needed = self._host_limit is not None and pixel_count > self._host_limit
            if is_needed:
                self._reference_count += 1
                Image.MAX_IMAGE_PIXELS = self._RAISED_LIMIT
        try:
            yield
        finally:
            if is_needed:
                with self._lock:
                    self._reference_count -= 1
                    if not self._reference_count and Image.MAX_IMAGE_PIXELS == self._RAISED_LIMIT:
                        Image.MAX_IMAGE_PIXELS = self._host_limit


_pixel_limit = _PixelLimitOverride()


@contextmanager
def open_image(stream: BinaryIO, source: object, pixel_count: int = 0) -> Iterator[Image.Image]:
    """Open an image of up to `MAX_PIXELS` pixels. Decode it inside the block.

    Args:
        stream: A seekable binary file. The caller closes it.
        source: The name to use in error messages.
        pixel_count: The size of a TIFF, which Pillow checks while it parses the header.

    Raises:
        EdgekitError: The image exceeds `MAX_PIXELS`, or its header is corrupt.
        UnidentifiedImageError: The content has the signature of no supported format.
    """
    stream.seek(0)
    image_format = detect_format(stream.read(SIGNATURE_LENGTH))
    if image_format is None:
        raise UnidentifiedImageError("unknown image format")
    if image_format == "JPEG":
        pixel_count = _read_jpeg_pixel_count(stream)
    check_size(source, pixel_count)
    with ExitStack() as stack:
        stack.enter_context(_pixel_limit.raise_for_size(pixel_count))
        try:
            image = _parse_header(stream, source, image_format)
        except Image.DecompressionBombError:
            stack.enter_context(_pixel_limit.raise_for_size(MAX_PIXELS))
            image = _parse_header(stream, source, image_format)
        pixel_count = image.width * image.height
        check_size(source, pixel_count)
        factor = _AVIF_LIMIT_DIVISOR if image_format == "AVIF" else 1
        stack.enter_context(_pixel_limit.raise_for_size(factor * pixel_count))
        yield image


@contextmanager
def wrap_decoder_errors(source: object) -> Iterator[None]:
    """Convert the exceptions of file access and of Pillow to an `EdgekitError` naming `source`."""
    try:
        yield
    except EdgekitError:
        raise
    except Image.DecompressionBombError:
        check_size(source, MAX_PIXELS + 1)
    except _DECODER_ERRORS as error:
        if reason := getattr(error, "strerror", None):
            raise EdgekitError(f"Cannot read {source}: {reason}.") from None
        raise CorruptFileError.from_reason(source, error) from None


def _parse_header(stream: BinaryIO, source: object, image_format: str) -> Image.Image:
    """Call the format's plugin directly, because `Image.open` applies Pillow's limit."""
    import_module(f"PIL.{_PLUGIN_PREFIXES.get(image_format, image_format.title())}ImagePlugin")
    create_image, _ = Image.OPEN[image_format]
    stream.seek(0)
    try:
        return create_image(stream, "")
    except (SyntaxError, IndexError, TypeError, struct.error) as error:
        raise EdgekitError(
            f"Cannot read {source}: it is cut off, or an unsupported variant of {image_format} "
            f"({error}). Copy it again, or save it as PNG or TIFF."
        ) from None


def _read_jpeg_pixel_count(stream: BinaryIO) -> int:
    """Read the size from the frame header before Pillow warns about it. Return 0 if not found."""
    stream.seek(2)
    while len(segment := stream.read(9)) == 9 and segment[0] == 0xFF:
        marker, length, height, width = struct.unpack(">xBHxHH", segment)
        if marker in _JPEG_FRAME_MARKERS:
            return height * width
        stream.seek(length + 2 - len(segment), os.SEEK_CUR)
    return 0
