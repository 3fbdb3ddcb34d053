"""Frames of GIF, WebP, AVIF and PNG animations, decoded in blocks.

A frame depends on all earlier ones, so decoding each one separately would take quadratic time.
"""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from PIL import Image

from edgekit.errors import EdgekitError
from edgekit.io.image_files import Page
from edgekit.io.pillow import open_image
from edgekit.io.raster import Raster

_BLOCK_PIXELS = 32_000_000  # At most 128 MB.
_decoding_lock = threading.Lock()  # Threads that need the same block decode it once.

type _FileVersion = tuple[int, int]


def read_frame(page: Page, convert: Callable[[Image.Image], Raster]) -> Raster:
    """Return a frame of an animation, and cache the frames around it.

    Args:
        page: The frame.
        convert: Decodes the current frame of an open image.

    Raises:
        EdgekitError: The file has too few frames, or exceeds the pixel limit.
    """
    stat = page.path.stat()
    version = stat.st_mtime_ns, stat.st_size
    with _decoding_lock:
        frame_count, block_length = _read_layout(page.path, version)
        if page.index >= frame_count:
            raise EdgekitError(f"Cannot read {page}: the file has {frame_count} pages.")
        start = page.index - page.index % block_length
        indices = range(start, min(start + block_length, frame_count))
        raster = _decode_frames(page.path, version, indices, convert)[page.index - start]
    return raster._replace(pixels=raster.pixels.copy())


@lru_cache(maxsize=64)
def _read_layout(path: Path, _version: _FileVersion) -> tuple[int, int]:
    """Return the numbers of frames in the file and in a block."""
    with path.open("rb") as stream, open_image(stream, path) as image:
        return getattr(image, "n_frames", 1), max(_BLOCK_PIXELS // (image.width * image.height), 1)


@lru_cache(maxsize=3)  # For example, of the images, the labels and the masks.
def _decode_frames(
    path: Path, _version: _FileVersion, indices: range, convert: Callable[[Image.Image], Raster]
) -> list[Raster]:
    rasters = []
    with path.open("rb") as stream, open_image(stream, path) as image:
        for index in indices:
            image.seek(index)
            rasters.append(convert(image))
    return rasters
