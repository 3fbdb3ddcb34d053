"""Detection of images that share content: tiles, crops, rotated copies and video frames."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import batched, chain

import numpy as np
from PIL import Image

from edgekit import images
from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.datasets.base import Source
from edgekit.datasets.splits.candidates import find_candidates
from edgekit.datasets.splits.disjoint_sets import DisjointSets
from edgekit.datasets.splits.duplicates import find_copies, orient_like
from edgekit.datasets.splits.features import (
    GrayImage,
    Keypoints,
    compute_working_size,
    downscale_image,
    extract_keypoints,
)
from edgekit.datasets.splits.verification import estimate_transform, verify_copy, verify_overlap
from edgekit.datasets.thumbnails import (
    READ_BATCH_SIZE,
    THUMBNAIL_SIZE,
    StoredImage,
    read_source_pixels,
)
from edgekit.errors import EdgekitError
from edgekit.io.rasters import open_plain_image

_CACHED_IMAGE_COUNT = 8192  # At most 210 MB. Others are decoded again if they are candidates.
_MAX_REJECTIONS_PER_IMAGE = 2  # Bounds the verification to a linear number of pairs.


def find_overlaps(items: Sequence[StoredImage | Source]) -> list[tuple[int, int]]:
    """Find the images that are copies of each other or share part of their content.

    Args:
        items: The images. One that cannot be read matches nothing.

    Returns:
        Index pairs whose connected components are the groups of related images. A pair whose
        images are already connected is not verified, and may be omitted.
    """

    @lru_cache(maxsize=_CACHED_IMAGE_COUNT)
    def load_image(index: int) -> GrayImage:
        return _load_working_image(items[index])

    thumbnails = np.zeros((len(items), THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)

    def analyze_image(index: int) -> Keypoints:
        image = load_image(index)
        thumbnails[index] = images.make_thumbnail(image, THUMBNAIL_SIZE)
        return extract_keypoints(image)

    batches = list(batched(range(len(items)), READ_BATCH_SIZE))
    results = map_in_threads(lambda indices: list(map(analyze_image, indices)), batches)
    keypoints = list(chain.from_iterable(track_progress(results, len(batches), "Comparing images")))
    counts = list(map(len, keypoints))
    all_keypoints = np.concatenate(keypoints)
    keypoints = np.split(all_keypoints, np.cumsum(counts)[:-1])  # Views, which free the copies.

    def is_copy(first: int, second: int) -> bool:
        oriented = orient_like(load_image(first), thumbnails[first], thumbnails[second])
        return verify_copy(oriented, load_image(second))

    def is_overlap(first: int, second: int) -> bool:
        transform = estimate_transform(keypoints[first], keypoints[second])
        return transform is not None and verify_overlap(
            load_image(first), load_image(second), transform
        )

    def compute_histogram_distance(pair: tuple[int, int]) -> int:
        first, second = (np.sort(thumbnails[index], axis=None).astype(np.int16) for index in pair)
        return int(np.abs(first - second).sum())

    groups = DisjointSets(len(items))
    # The closest thumbnails come first, so that similar images cannot exhaust the rejection limit.
    copy_candidates = sorted(find_copies(thumbnails), key=compute_histogram_distance)
    copies = _merge_verified(groups, copy_candidates, is_copy)
    return copies + _merge_verified(groups, find_candidates(all_keypoints, counts), is_overlap)


def _merge_verified(
    groups: DisjointSets, candidates: Iterable[tuple[int, int]], verify: Callable[[int, int], bool]
) -> list[tuple[int, int]]:
    """Merge the `candidates` that pass `verify` into `groups`, in order, and return them."""
    pairs = []
    rejection_counts: Counter[int] = Counter()
    for first, second in candidates:
        if groups.find_root(first) == groups.find_root(second):
            continue
        if min(rejection_counts[first], rejection_counts[second]) >= _MAX_REJECTIONS_PER_IMAGE:
            continue
        if verify(first, second):
            groups.merge(first, second)
            pairs.append((first, second))
        else:
            rejection_counts.update((first, second))
    return pairs


def _load_working_image(item: StoredImage | Source) -> GrayImage:
    """Read `item` in gray at its working size. An unreadable image yields a single black pixel."""
    try:
        if isinstance(item, StoredImage):
            return _read_working_image(item)
        return _convert_to_working_image(Image.fromarray(read_source_pixels(item)))
    except EdgekitError:
        return np.zeros((1, 1), np.uint8)


def _read_working_image(stored: StoredImage) -> GrayImage:
    with open_plain_image(stored.file) as image:
        if image and not stored.bands:
            return _convert_to_working_image(image)
    try:
        pixels = images.read_image(stored.file, bands=stored.bands)
    except images.BandSelectionError:  # Validation reports it, after the split has been saved.
        pixels = images.read_image(stored.file, bands=(1,))
    return _convert_to_working_image(Image.fromarray(pixels))


def _convert_to_working_image(image: Image.Image) -> GrayImage:
    size = compute_working_size(*image.size)
    image.draft("L", size)  # A JPEG decodes faster in gray and at a reduced size.
    return downscale_image(np.asarray(image.convert("L")), size)
