"""Detection of training images that are related to held-out images."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgekit.datasets.splits.duplicates import find_copies
from edgekit.datasets.splits.groups import link_equal_keys
from edgekit.datasets.splits.relations import IndexPair, find_related_pairs
from edgekit.datasets.thumbnails import ImageItem, load_thumbnails
from edgekit.images import ImageFile


class Leak(NamedTuple):
    """A training image and a held-out image of the same scene.

    Attributes:
        training_index: The index of `image` among the training images.
        image: The training image.
        split: The name of the held-out set.
        twin: The related image in that set.
    """

    training_index: int
    image: ImageItem
    split: str
    twin: ImageItem

    def __str__(self) -> str:
        return f"{_format_item(self.image)} is related to {_format_item(self.twin)} of {self.split}"


def find_leaks(
    training: Sequence[ImageItem],
    held_out: Mapping[str, Sequence[ImageItem]],
    *,
    detect_overlaps: bool = True,
    groups: Sequence[str] | None = None,
) -> list[Leak]:
    """Find the training images that are related to an image of a held-out set.

    Related images are copies (renamed, recompressed, resized, mirrored or rotated), crops,
    overlapping tiles and neighboring video frames. The relation is transitive: all tiles that
    overlaps connect to a held-out tile are reported.

    Args:
        training: Image files, or the sources of data sets.
        held_out: The same, by the name of each held-out set.
        detect_overlaps: If False, only copies of whole images are found.
        groups: A group name for each training image, then for each held-out image in order.
            Images with equal group names are related too.

    Returns:
        One leak for each affected training image and held-out set, in the order of `training`.
    """
    if not (training and any(held_out.values())):
        return []
    items = [*training, *(item for items in held_out.values() for item in items)]
    if detect_overlaps:
        pairs = find_related_pairs(items)
    else:
        references = np.concatenate([load_thumbnails(items) for items in held_out.values()])
        copies = find_copies(load_thumbnails(training), references)
        pairs = [(index, len(training) + reference_index) for index, reference_index in copies]
    neighbors = defaultdict(list)
    for first, second in (*pairs, *link_equal_keys(groups or ())):
        neighbors[first].append(second)
        neighbors[second].append(first)

    leaks, start = [], len(training)
    for split, split_items in held_out.items():
        origins = _find_nearest_origins(neighbors, range(start, start + len(split_items)))
        leaks += [
            Leak(index, items[index], split, items[origin])
            for index, origin in origins
            if index < len(training)
        ]
        start += len(split_items)
    return sorted(leaks, key=lambda leak: leak.training_index)


def _find_nearest_origins(
    neighbors: Mapping[int, Sequence[int]], origins: Iterable[int]
) -> list[IndexPair]:
    """Pair each node that `origins` reach with its nearest origin, by breadth-first search."""
    origin_by_node = {origin: origin for origin in origins}
    queue = deque(origin_by_node)
    while queue:
        node = queue.popleft()
        for neighbor in neighbors.get(node, ()):
            if neighbor not in origin_by_node:
                origin_by_node[neighbor] = origin_by_node[node]
                queue.append(neighbor)
    return list(origin_by_node.items())


def _format_item(item: ImageItem) -> str:
    return str(item if isinstance(item, ImageFile) else getattr(item, "image", item.name))
