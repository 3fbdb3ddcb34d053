"""Measurement of line width, and thinning of thick lines to the one pixel that matching needs."""

import numpy as np
from numpy.typing import NDArray

from edgekit.config.tasks import Task

type Labels = NDArray[np.bool_]
"""(annotators, H, W)."""

MAX_THIN_WIDTH = 1.5
"""Lines with a greater mean width, in pixels, are thinned. BIPED's and UDED's reach 1.1."""


def line_width(labels: Labels) -> float:
    """Compute the mean line width of `labels` (annotators, H, W) in pixels, or 0 if empty."""
    return float(np.count_nonzero(labels) / (np.count_nonzero(_thin_labels(labels)) or 1))


def thin_if_thick(labels: Labels) -> tuple[Labels, bool]:
    """Thin each annotator's map whose mean line width exceeds `MAX_THIN_WIDTH`.

    Returns:
        The labels (annotators, H, W), and whether any map was thinned. The input is not modified.
    """
    is_thick = np.array([_is_thick(lines) for lines in labels], bool)
    if not is_thick.any():
        return labels, False
    labels = labels.copy()
    labels[is_thick] = _thin_labels(labels[is_thick])
    return labels, True


def prepare_labels(labels: Labels, task: Task) -> tuple[Labels, bool]:
    """Convert `labels` (annotators, H, W) to those that `task` trains on and scores against.

    Returns:
        The labels, and whether any map had thick lines.
    """
    if not task.is_thin:
        return labels, False
    labels, was_thick = thin_if_thick(labels)
    return _thin_labels(labels) if task.always_thin_labels else labels, was_thick


def _thin_labels(labels: Labels) -> Labels:
    from edgekit.ops.thinning import thin  # numba is slow to import.

    return np.array([thin(lines) for lines in labels], bool).reshape(labels.shape)


def _is_thick(lines: NDArray[np.bool_]) -> bool:
    # Thick lines contain many 2 x 2 blocks. Counting those first avoids thinning thin labels.
    vertical_pairs = lines[1:] & lines[:-1]
    block_count = np.count_nonzero(vertical_pairs[:, 1:] & vertical_pairs[:, :-1])
    if block_count <= 0.1 * np.count_nonzero(lines):
        return False
    return line_width(lines[None]) > MAX_THIN_WIDTH
