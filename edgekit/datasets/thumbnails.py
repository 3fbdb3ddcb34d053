"""Grayscale thumbnails of a data set's images, for duplicate detection."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit import images
from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.datasets.base import Source
from edgekit.errors import EdgekitError
from edgekit.images import ImageFile

THUMBNAIL_SIZE = 32
READ_BATCH_SIZE = 32
"""Images for each thread pool task. One small image is read faster than a task is scheduled."""

type Thumbnails = NDArray[np.uint8]
"""(N, THUMBNAIL_SIZE, THUMBNAIL_SIZE)."""
type ImageItem = Source | ImageFile
"""An image file, or a data set's source."""


class StoredImage(NamedTuple):
    """An image file and the bands that are read from it, counted from 1."""

    file: ImageFile
    bands: tuple[int, ...] | None = None


def get_stored_image(item: ImageItem) -> StoredImage | None:
    """Return the file that holds the image of `item`, or None for a source without one."""
    if isinstance(item, ImageFile):
        return StoredImage(item)
    if isinstance(file := getattr(item, "image", None), ImageFile):
        bands = getattr(item, "bands", None)  # The first three are the colors, or else the first.
        return StoredImage(file, bands and bands[: 3 if len(bands) >= 3 else 1])
    return None


def read_source_pixels(source: Source) -> NDArray[np.uint8]:
    """Read the image of `source` as RGB (H, W, 3), or else as its channels' mean (H, W)."""
    image = source.read().photo
    image = image if image.dtype == np.uint8 else images.quantize(image)
    is_rgb = image.shape[2:] == (len("RGB"),)
    return image if is_rgb else np.atleast_3d(image).mean(axis=2).round().astype(np.uint8)


def load_thumbnail(image: StoredImage) -> NDArray[np.uint8]:
    """Decode `image` to a thumbnail, which is kept in memory until the file changes.

    File validation, leak detection and the fingerprint all use it, and so share one decode.

    Raises:
        EdgekitError: If the file cannot be decoded to its end.
    """
    try:
        status = images.get_file_path(image.file).stat()
    except OSError as error:
        raise EdgekitError(f"Cannot read {image.file}: {error.strerror}.") from None
    return _read_thumbnail(image, status.st_mtime_ns, status.st_size)


def load_thumbnails(items: Sequence[ImageItem]) -> Thumbnails:
    """Load a thumbnail for each item. An unreadable one is black; `Source.problem` reports it."""
    thumbnails = np.zeros((len(items), THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)

    def load_batch(indices: Sequence[int]) -> None:
        for index in indices:
            with suppress(EdgekitError):
                thumbnails[index] = _load_item_thumbnail(items[index])

    batches = list(batched(range(len(items)), READ_BATCH_SIZE))
    list(track_progress(map_in_threads(load_batch, batches), len(batches), "Comparing images"))
    return thumbnails


def _load_item_thumbnail(item: ImageItem) -> NDArray[np.uint8]:
    if image := get_stored_image(item):
        return load_thumbnail(image)
    assert not isinstance(item, ImageFile)
    return images.make_thumbnail(read_source_pixels(item), THUMBNAIL_SIZE)


@lru_cache(maxsize=200_000)
def _read_thumbnail(image: StoredImage, *_file_signature: int) -> NDArray[np.uint8]:
    return images.read_thumbnail(image.file, THUMBNAIL_SIZE, image.bands)
