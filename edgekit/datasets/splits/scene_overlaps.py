"""The pixels of each scene that a model's splits contain, whatever the size of its windows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edgekit.datasets.base import Source, Split
from edgekit.datasets.pairing import Pair
from edgekit.errors import EdgekitError, explain_missing_packages
from edgekit.images import read_image_size
from edgekit.io.image_files import SceneWindow
from edgekit.io.scene_files import detect_driver

if TYPE_CHECKING:
    from edgekit.config.fingerprint import DatasetFingerprint, SceneBoxes

_DIGEST_LENGTH = 16


def record_windows(sources: Sequence[Source]) -> "SceneBoxes":
    """Return the boxes of the windows among `sources`, as `DatasetFingerprint` stores them."""
    boxes = defaultdict(list)
    for source in sources:
        if isinstance(source, Pair) and isinstance(window := source.image, SceneWindow):
            boxes[_compute_scene_key(window.path)].append(_get_box(window))
    return {key: tuple(scene_boxes) for key, scene_boxes in boxes.items()}


def find_overlapping_splits(
    fingerprint: "DatasetFingerprint", sources: Sequence[Source]
) -> Iterator[tuple[int, Split]]:
    """Yield the index of each source with each split that has a window with any of its pixels."""
    boxes_by_scene = defaultdict(list)
    for split, scene_boxes in fingerprint.windows.items():
        for key, boxes in scene_boxes.items():
            boxes_by_scene[key].append((split, np.reshape(boxes, (-1, 4))))
    pixel_counts = {key.partition("-")[0] for key in boxes_by_scene}
    for index, source in enumerate(sources if boxes_by_scene else ()):
        image = source.image if isinstance(source, Pair) else None
        if isinstance(image, SceneWindow):
            path, box = image.path, _get_box(image)
        elif isinstance(image, Path) and str(pixel_count := _count_pixels(image)) in pixel_counts:
            path, box = image, (0, 0, pixel_count, pixel_count)
        else:
            continue
        for split, corners in boxes_by_scene.get(_compute_scene_key(path), ()):
            if ((corners[:, :2] < box[2:]) & (corners[:, 2:] > box[:2])).all(axis=1).any():
                yield index, split


def _get_box(window: SceneWindow) -> tuple[int, int, int, int]:
    return window.rows.start, window.columns.start, window.rows.stop, window.columns.stop


def _count_pixels(path: Path) -> int:
    """Return 0 for a file that cannot have been read by windows."""
    try:
        return math.prod(read_image_size(path)) if detect_driver(path) else 0
    except EdgekitError:  # Validation reports it with the other unreadable files.
        return 0


def _compute_scene_key(path: Path) -> str:
    status = path.stat()
    return _hash_scene(path.absolute(), status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=100_000)
def _hash_scene(path: Path, *_file_signature: int) -> str:
    """Hash a sample of the pixels, which renaming, retiling or adding overviews does not change."""
    with explain_missing_packages():
        from edgekit.io.scenes.reading import Scene

    try:
        with Scene(path) as scene:
            digest = hashlib.sha256(scene.read_sample().pixels.tobytes()).hexdigest()
            return f"{math.prod(scene.size)}-{digest[:_DIGEST_LENGTH]}"
    except EdgekitError:  # Validation reports it with the other unreadable files.
        return ""
