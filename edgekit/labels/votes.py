"""Vote maps, whose gray levels give the number or fraction of annotators who labeled a pixel."""

import numpy as np
from numpy.typing import ArrayLike

from edgekit.images import Map
from edgekit.labels.encoding import MAX_ANNOTATORS
from edgekit.labels.width import Labels


def infer_annotator_count(levels: ArrayLike) -> int | None:
    """Return the smallest N for which all `levels` are rounded multiples of 255 / N, or None.

    >>> infer_annotator_count([0, 85, 170, 255]), infer_annotator_count([0, 5, 255])
    (3, None)
    """
    for annotator_count in range(1, MAX_ANNOTATORS + 1):
        votes = np.divide(levels, 255 / annotator_count)
        if np.all(np.abs(votes - np.round(votes)) <= 2 * annotator_count / 255):
            return annotator_count
    return None


def expand_votes(gray_levels: Map, annotator_count: int | None) -> Labels:
    """Convert a vote map to nested maps, so that a pixel with N votes is set in the first N.

    Args:
        gray_levels: (H, W) vote counts, or fractions of 255.
        annotator_count: The number of annotators, or None to infer it from this map.

    Returns:
        A bool array (annotators, H, W).
    """
    votes: np.ndarray = gray_levels
    if gray_levels.max() > (annotator_count or 1):  # The levels are fractions, not counts.
        if annotator_count is None:
            levels = np.flatnonzero(np.bincount(gray_levels[gray_levels > 0]))
            annotator_count = infer_annotator_count(levels) or MAX_ANNOTATORS
        votes = (gray_levels.astype(np.uint16) * annotator_count + 127) // 255
    return votes > np.arange(annotator_count or 1, dtype=np.uint8)[:, None, None]
