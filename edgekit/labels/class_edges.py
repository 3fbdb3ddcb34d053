"""Semantic edges: the borders of each class and of its instances, as the benchmarks define them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.labels.layer import Mask

type _Offset = tuple[int, int]

_MAX_RADIUS = 2

# Each entry holds the (row, column) offsets of two pixels within the radius of each other, followed
# by those of the pixels that are adjacent to both.
_RADIUS_1_PAIRS: tuple[tuple[_Offset, ...], ...] = (((0, 0), (0, 1)), ((0, 0), (1, 0)))
_RADIUS_2_PAIRS: tuple[tuple[_Offset, ...], ...] = (
    *_RADIUS_1_PAIRS,
    ((0, 0), (0, 2), (0, 1)),
    ((0, 0), (2, 0), (1, 0)),
    ((0, 0), (1, 1), (0, 1), (1, 0)),
    ((0, 1), (1, 0), (0, 0), (1, 1)),
)


def extract_class_edges(
    class_ids: NDArray[np.integer],
    values: Sequence[int],
    instance_ids: NDArray[np.integer] | None = None,
    ignore: Mask | None = None,
    *,
    thin: bool = True,
) -> NDArray[np.bool_]:
    """Derive an edge map for each class from a class mask. A pixel can be an edge of two classes.

    Args:
        class_ids: The class of each pixel, (H, W).
        values: The K values of `class_ids` to derive maps for.
        instance_ids: The object of each pixel, (H, W), with 0 for none. If given, the borders
            between objects of one class are edges too.
        ignore: bool (H, W). The borders with these pixels are not edges.
        thin: Whether to take the pixels within 1 of a border and thin them to lines. Otherwise the
            result has the pixels within 2 of a border, which are the labels of the raw protocol.

    Returns:
        bool (K, H, W).

    Raises:
        EdgekitError: The arrays are not all of one shape (H, W).

    >>> extract_class_edges(np.array([[1, 1, 1, 0, 0, 0]]), [1], thin=False).astype(int).tolist()
    [[[0, 1, 1, 1, 1, 0]]]
    """
    shapes = [array.shape for array in (class_ids, instance_ids, ignore) if array is not None]
    if class_ids.ndim != 2 or len(set(shapes)) > 1:
        raise EdgekitError(
            f"class_ids, instance_ids and ignore must have one shape (H, W), got {shapes}."
        )
    edges = np.zeros((len(values), *class_ids.shape), bool)
    for class_edges, value in zip(edges, values, strict=True):
        class_edges[:] = extract_mask_edges(class_ids == value, instance_ids, ignore, thin=thin)
    return edges


def extract_mask_edges(
    mask: Mask, instance_ids: NDArray[np.integer] | None, ignore: Mask | None, *, thin: bool = True
) -> Mask:
    """Return the bool (H, W) edges of one class's `mask`. See `extract_class_edges`."""
    edges = np.zeros(mask.shape, bool)
    if not mask.any():
        return edges
    window = _find_mask_window(mask)
    mask = mask[window]
    is_counted = np.ones(mask.shape, bool) if ignore is None else ~ignore[window]
    pairs = _RADIUS_1_PAIRS if thin else _RADIUS_2_PAIRS
    _mark_borders(edges[window], mask & is_counted, is_counted, pairs)
    if instance_ids is not None:
        _mark_borders(edges[window], instance_ids[window] * mask, is_counted, pairs)
    if thin:
        from edgekit.ops import thinning  # numba is slow to import.

        edges[window] = thinning.thin(edges[window])
    return edges


def _find_mask_window(mask: Mask) -> tuple[slice, ...]:
    """Return the bounding box of a non-empty `mask`, enlarged to contain all of its edges."""
    occupied = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return tuple(
        slice(max(indices[0] - _MAX_RADIUS, 0), indices[-1] + 1 + _MAX_RADIUS)
        for indices in occupied
    )


def _mark_borders(
    edges: Mask, region_ids: NDArray, is_counted: Mask, pairs: Sequence[Sequence[_Offset]]
) -> None:
    """Set `edges` wherever a region's pixel is paired with a counted pixel outside the region."""
    height, width = edges.shape
    is_inside = region_ids != 0
    for offsets in pairs:
        row_count = max(height - max(row for row, _ in offsets), 0)
        column_count = max(width - max(column for _, column in offsets), 0)
        windows = [np.s_[y : y + row_count, x : x + column_count] for y, x in offsets]
        first, second = windows[:2]
        is_border = (is_inside[first] & is_counted[second]) | (
            is_inside[second] & is_counted[first]
        )
        is_border &= region_ids[first] != region_ids[second]
        for window in windows:
            edges[window] |= is_border
