"""The boundary benchmark's four match counts, for one image at every threshold."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import get_stop_flag
from edgekit.config.tolerance import Tolerance, compute_radius
from edgekit.errors import EdgekitError
from edgekit.images import Map
from edgekit.labels import Labels
from edgekit.ops.matching.assignment import UNMATCHED
from edgekit.ops.matching.cardinality import count_pairs
from edgekit.ops.matching.label_index import COST_UNIT
from edgekit.ops.matching.levels import (
    LevelChanges,
    compute_level_changes,
    count_pixels,
    count_union_pixels,
)
from edgekit.ops.matching.neighbors import (
    IntArray,
    Neighborhood,
    Nodes,
    find_label_nodes,
    make_neighborhood,
)
from edgekit.ops.matching.sweep import match_levels
from edgekit.ops.matching.tiles import TileGrid, make_tile_grid
from edgekit.scoring.curves import make_thresholds
from edgekit.scoring.validation import validate_inputs

_CACHED_SHAPE_COUNT = 4
_MAX_MIN_COST_RADIUS = 12
"""Above this radius in pixels, `compute_match_masks` uses any maximum matching for one annotator,
because the minimum-cost one can take minutes."""


def count_matches(
    prediction: NDArray[np.uint8],
    labels: NDArray[np.bool_],
    *,
    tolerance: Tolerance,
    thresholds: int,
    thin: bool,
    drop_isolated: bool = False,
) -> NDArray[np.int64]:
    """Match the thresholded prediction with each annotator's labels, at every threshold.

    Pairs are one to one and at most `tolerance` apart. The matching has maximum cardinality and,
    among those, minimum total distance. Ties are broken deterministically.

    Args:
        prediction: uint8 (H, W).
        labels: bool (A, H, W).
        tolerance: The matching radius, as a fraction of the diagonal or in pixels, such as "2px".
        thresholds: T, the number of thresholds.
        thin: Whether to thin the prediction after thresholding.
        drop_isolated: Whether to remove predicted pixels that have no predicted neighbor.

    Returns:
        int64 (T, 4), by ascending threshold: the toolbox's cntR, sumR, cntP and sumP. They are
        the matched label pixels and all label pixels, summed over annotators, then the predicted
        pixels that match any annotator and all predicted pixels.

    Raises:
        EdgekitError: An array has the wrong dtype or shape, or `tolerance` is invalid.

    >>> prediction = np.uint8([[0, 255, 0, 0, 100]])
    >>> labels = np.array([[[1, 0, 0, 0, 0]]], bool)
    >>> count_matches(prediction, labels, tolerance=0.2, thresholds=2, thin=False).tolist()
    [[1, 1, 1, 2], [1, 1, 1, 1]]
    """
    labels = np.require(labels, bool, ["C", "W"])
    validate_inputs(prediction, labels)
    neighborhood = make_tolerance_neighborhood(prediction.shape, tolerance)
    # Matching proceeds by descending threshold. Thresholds with one gray level share their counts.
    min_gray_levels = find_min_gray_levels(thresholds)
    negated_levels, level_indices = np.unique(-min_gray_levels, return_inverse=True)
    changes = compute_level_changes(
        prediction, -negated_levels, neighborhood, thin=thin, drop_isolated=drop_isolated
    )

    label_indices = [find_label_nodes(label, neighborhood) for label in labels]
    matched_labels, matched_predictions = _count_matched_pixels(
        changes, label_indices, prediction.shape, tolerance
    )
    label_count = np.full_like(matched_labels, sum(len(indices) - 1 for indices in label_indices))
    prediction_count = count_pixels(changes)
    counts = np.column_stack([matched_labels, label_count, matched_predictions, prediction_count])
    return counts[level_indices]


def find_min_gray_levels(thresholds: int) -> IntArray:
    """Return the lowest gray level that reaches each of the ascending thresholds, as (T,)."""
    return np.searchsorted(np.arange(256) / 255, make_thresholds(thresholds))


def _count_matched_pixels(
    changes: LevelChanges, label_indices: list[Nodes], shape: tuple[int, ...], tolerance: Tolerance
) -> tuple[IntArray, IntArray]:
    """Return the numbers of matched label pixels and of matched predicted pixels, by level."""
    if all(len(label_nodes) == 1 for label_nodes in label_indices):  # There is no label.
        return (np.zeros(len(changes.added_starts) - 1, np.int64),) * 2
    if len(label_indices) == 1:  # Both counts equal the cardinality, so distances are unused.
        pair_counts, _ = _match_without_costs(changes, label_indices[0], shape, tolerance)
        return pair_counts, pair_counts
    neighborhood = make_tolerance_neighborhood(shape, tolerance)
    matched = [sweep.matched_pixels for sweep in match_levels(changes, label_indices, neighborhood)]
    pair_counts = np.sum([*map(count_pixels, matched)], axis=0)
    return pair_counts, count_union_pixels(matched, neighborhood.node_count)


def _match_without_costs(
    changes: LevelChanges, label_nodes: Nodes, shape: tuple[int, ...], tolerance: Tolerance
) -> tuple[IntArray, Nodes]:
    neighborhood = make_tolerance_neighborhood(shape, tolerance)
    grid = _make_tolerance_grid(shape, tolerance)
    with get_stop_flag() as stop_flag:
        return count_pairs(changes, label_nodes, neighborhood, grid, stop_flag)


@lru_cache(_CACHED_SHAPE_COUNT)
def _make_tolerance_grid(shape: tuple[int, ...], tolerance: Tolerance) -> TileGrid:
    return make_tile_grid(make_tolerance_neighborhood(shape, tolerance))


@lru_cache(_CACHED_SHAPE_COUNT)
def make_tolerance_neighborhood(shape: tuple[int, ...], tolerance: Tolerance) -> Neighborhood:
    """Build the neighborhood within which pixels of an image of `shape` (H, W) can match.

    Distances are rounded to 1/100 of a pixel, as in the reference implementation.

    Raises:
        EdgekitError: `tolerance` is negative or not finite.
    """
    radius = compute_radius(tolerance, float(np.hypot(shape[0], shape[1])))
    if not 0 <= radius < np.inf:
        raise EdgekitError(f"tolerance must be finite and not negative, got {tolerance}.")
    return make_neighborhood(shape, radius, np.hypot, COST_UNIT)


def compute_match_masks(
    binary_map: Map, labels: Labels, *, tolerance: Tolerance, thin: bool, drop_isolated: bool
) -> NDArray[np.bool_]:
    """Match one thresholded prediction, for visualization.

    Args:
        binary_map: uint8 (H, W) with the values 0 and 1.
        labels: bool (A, H, W).
        tolerance: The matching radius.
        thin: Whether to thin `binary_map` first.
        drop_isolated: Whether to remove predicted pixels that have no predicted neighbor.

    Returns:
        bool (3, H, W): the true positives, the false negatives and the false positives.
    """
    neighborhood = make_tolerance_neighborhood(binary_map.shape, tolerance)
    changes = compute_level_changes(
        binary_map, np.ones(1, np.int64), neighborhood, thin=thin, drop_isolated=drop_isolated
    )
    masks = np.zeros((3, neighborhood.node_count), bool)
    true_positives, false_negatives, false_positives = masks
    labels = np.require(labels, bool, ["C", "W"])
    annotators = [find_label_nodes(label, neighborhood) for label in labels]
    if len(labels) == 1 and neighborhood.row_radius > _MAX_MIN_COST_RADIUS:
        partners = [_match_without_costs(changes, annotators[0], binary_map.shape, tolerance)[1]]
    else:
        partners = [sweep.partners for sweep in match_levels(changes, annotators, neighborhood)]
    for indices, matches in zip(annotators, partners, strict=True):
        true_positives[matches[1:]] = True
        false_negatives[indices[matches == UNMATCHED]] = True
    false_positives[changes.added] = True
    false_positives &= ~true_positives
    padded_masks = masks[:, 1:].reshape(3, -1, neighborhood.stride)
    height, width = binary_map.shape
    top, left = neighborhood.row_radius, neighborhood.column_radius
    return padded_masks[:, top : top + height, left : left + width]
