"""Pairs of images whose contents are related, cached while their files are unchanged."""

from collections import defaultdict
from collections.abc import Sequence

from edgekit.datasets.base import Source
from edgekit.datasets.cache import load_or_compute
from edgekit.datasets.splits.duplicates import find_copies
from edgekit.datasets.thumbnails import ImageItem, StoredImage, get_stored_image, load_thumbnails
from edgekit.images import ImageFile, Page, get_file_path

type IndexPair = tuple[int, int]

# Part of the cache key. Increment it when a change affects the results of `find_overlaps`.
_ALGORITHM_VERSION = 2


def find_related_pairs(items: Sequence[ImageItem], detect_overlaps: bool = True) -> list[IndexPair]:
    """Find the images that show the same scene.

    The result is independent of the order of `items` and of repetitions, so drawing a split and
    checking it for leaks agree, and share one cache entry.

    Args:
        items: Image files, or the sources of data sets. An unreadable image matches no other file.
        detect_overlaps: If False, only copies of whole images are found.

    Returns:
        Pairs of indices into `items`, whose connected components are the groups of related images.
    """
    if not detect_overlaps or len(items) < 2:
        return find_copies(load_thumbnails(items))
    indices_by_file: dict[StoredImage, list[int]] = defaultdict(list)
    in_memory_sources: dict[int, Source] = {}
    for index, item in enumerate(items):
        if stored_image := get_stored_image(item):
            indices_by_file[stored_image].append(index)
        elif not isinstance(item, ImageFile):
            in_memory_sources[index] = item
    stored_images = sorted(indices_by_file, key=_get_sort_key)

    def compute_pairs() -> list[IndexPair]:
        from edgekit.datasets.splits.overlaps import find_overlaps  # It imports OpenCV.

        return find_overlaps([*stored_images, *in_memory_sources.values()])

    if in_memory_sources:
        pairs = compute_pairs()
    else:
        paths = [get_file_path(image.file) for image in stored_images]
        settings = _ALGORITHM_VERSION, [_get_sort_key(image)[1:] for image in stored_images]
        pairs = load_or_compute("overlaps", paths, settings, compute_pairs)
    item_indices = [*(indices_by_file[image][0] for image in stored_images), *in_memory_sources]
    repetitions = [(first, index) for first, *rest in indices_by_file.values() for index in rest]
    return repetitions + [(item_indices[first], item_indices[second]) for first, second in pairs]


def _get_sort_key(image: StoredImage) -> tuple[str, int, tuple[int, ...]]:
    page_index = image.file.index if isinstance(image.file, Page) else -1
    return str(get_file_path(image.file)), page_index, image.bands or ()
