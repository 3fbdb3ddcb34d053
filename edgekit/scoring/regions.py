"""Scores of partitions: Rand error, variation of information, covering and object F1.

Each image is reduced to a row of additive terms, and every score is a ratio of their sums.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.scoring.scorer import FloatArray
from edgekit.scoring.validation import IgnoreMask

if TYPE_CHECKING:
    from edgekit.geometry.regions import RegionHierarchy

TERM_COUNT = 8
CANDIDATE_LEVELS = tuple(step / 100 for step in range(1, 100))
REGION_SCORE_TITLES = {
    "rand_error": "Rand error",
    "variation_of_information": "VI",
    "vi_split": "VI split",
    "vi_merge": "VI merge",
    "covering": "covering",
    "object_f1": "object F1",
}


class _Overlaps(NamedTuple):
    """A sparse contingency table: the pixel count of each pair of intersecting regions."""

    predicted_ids: NDArray[np.int64]
    label_ids: NDArray[np.int64]
    counts: FloatArray


def measure_partition(regions: NDArray, labels: NDArray, ignore: IgnoreMask = None) -> FloatArray:
    """Reduce one image to its terms.

    Args:
        regions: The predicted integer ids (H, W). 0 is an id like any other.
        labels: The integer ids of A annotators, (A, H, W) or (H, W). Pixels of id 0 are not scored.
        ignore: bool (H, W), True for further pixels that are not scored.

    Returns:
        (TERM_COUNT,), all 0 if no pixel is scored.

    Raises:
        EdgekitError: An array has another shape, or ids that are not nonnegative integers.
    """
    return _compute_terms(_tabulate_annotators(regions, labels, ignore))


def measure_hierarchy(
    hierarchy: "RegionHierarchy",
    labels: NDArray,
    ignore: IgnoreMask = None,
    levels: Sequence[float] = CANDIDATE_LEVELS,
) -> FloatArray:
    """Return `measure_partition` of the cut at each of `levels`, as (len(levels), TERM_COUNT)."""
    tables = _tabulate_annotators(hierarchy.basins, labels, ignore)
    # Levels between the same two merges have the same cut.
    merge_counts = np.searchsorted(hierarchy.levels, levels, "right")
    _, first_indices, row_indices = np.unique(merge_counts, return_index=True, return_inverse=True)
    rows = []
    for index in first_indices:
        region_ids = hierarchy.group_basins(levels[index]).astype(np.int64)
        merged_tables = [
            _count_overlaps(region_ids[basin_ids], label_ids, counts)
            for basin_ids, label_ids, counts in tables
        ]
        rows.append(_compute_terms(merged_tables))
    return np.array(rows)[row_indices]


def compute_region_scores(rows: FloatArray) -> dict[str, float]:
    """Score the terms (images, TERM_COUNT). The result does not depend on the order of the rows.

    Returns:
        The scores, keyed as in `REGION_SCORE_TITLES`. The Rand error and the variation of
        information, in bits, are means over each image's annotators and then over the images.
        Covering and object F1 are pooled over all annotators of all images.

    Raises:
        EdgekitError: No image has a scored pixel.
    """
    totals = [math.fsum(column) for column in rows.T]
    image_count, rand_error, split, merge, covered_area, area, match_count, region_count = totals
    if not image_count:
        raise EdgekitError(
            "There are no pixels to score: every pixel is ignored or has the label id 0."
        )
    return {
        "rand_error": rand_error / image_count,
        "variation_of_information": (split + merge) / image_count,
        "vi_split": split / image_count,
        "vi_merge": merge / image_count,
        "covering": covered_area / area,
        "object_f1": 2 * match_count / region_count,
    }


def find_best_level(rows: FloatArray) -> int:
    """Return the index of the level with the highest covering, in terms (images, levels, terms).

    Of equally good levels, the median is returned.
    """
    coverings = np.array(
        [compute_region_scores(terms)["covering"] for terms in rows.swapaxes(0, 1)]
    )
    best_indices = np.flatnonzero(coverings == coverings.max())
    return int(best_indices[len(best_indices) // 2])


def validate_partitions(regions: NDArray, labels: NDArray, ignore: IgnoreMask = None) -> None:
    """Raise an `EdgekitError` unless the arrays are valid arguments of `measure_partition`."""
    has_valid_shapes = labels.ndim in (2, 3) and labels.shape[-2:] == regions.shape
    if not (has_valid_shapes and labels.size):
        raise EdgekitError(
            "The prediction must have shape (H, W) and its labels (annotators, H, W) or (H, W), "
            f"got {regions.shape} and {labels.shape}. Save predictions at the size of the image."
        )
    if ignore is not None and ignore.shape != regions.shape:
        raise EdgekitError(
            f"The ignore mask must have the prediction's shape {regions.shape}, got {ignore.shape}."
        )
    for name, ids in ("prediction", regions), ("labels", labels):
        if ids.dtype.kind not in "ui" or (ids if ignore is None else ids * ~ignore).min() < 0:
            raise EdgekitError(
                f"The {name} must hold a nonnegative integer id for each region, got {ids.dtype} "
                f"from {ids.min()} to {ids.max()}. Convert a boundary map with `segment_regions`."
            )


def _tabulate_annotators(regions: NDArray, labels: NDArray, ignore: IgnoreMask) -> list[_Overlaps]:
    """Return the table of each annotator who has a scored pixel."""
    validate_partitions(regions, labels, ignore)
    # Regions are large, so runs of pixels with the same pair of ids are counted together.
    region_ids, tables = regions.ravel(), []
    is_region_change = region_ids[1:] != region_ids[:-1]
    for label in labels.reshape(-1, *regions.shape):
        label_ids = (label if ignore is None else label * ~ignore).ravel()
        changes = np.flatnonzero(is_region_change | (label_ids[1:] != label_ids[:-1]))
        bounds = np.concatenate([[0], changes + 1, [regions.size]])
        is_scored = label_ids[bounds[:-1]] != 0
        if is_scored.any():
            starts, lengths = bounds[:-1][is_scored], np.diff(bounds)[is_scored]
            run_regions = _compact_ids(region_ids[starts], regions.size)
            run_labels = _compact_ids(label_ids[starts], regions.size)
            tables.append(_count_overlaps(run_regions, run_labels, lengths))
    return tables


def _compact_ids(ids: NDArray, max_id: int) -> NDArray[np.int64]:
    """Renumber `ids` if any exceeds `max_id`, so that they can index an array."""
    return (np.unique(ids, return_inverse=True)[1] if ids.max() > max_id else ids).astype(np.int64)


def _count_overlaps(
    predicted_ids: NDArray[np.int64], label_ids: NDArray[np.int64], counts: NDArray
) -> _Overlaps:
    stride = label_ids.max() + 1
    keys = predicted_ids * stride + label_ids
    if keys.max() < 8 * len(keys):  # A dense table avoids the sort.
        totals = np.bincount(keys, counts)
        keys = np.flatnonzero(totals)
        totals = totals[keys]
    else:
        keys, inverse = np.unique(keys, return_inverse=True)
        totals = np.bincount(inverse, counts)
    return _Overlaps(keys // stride, keys % stride, totals.astype(np.float64))


def _compute_terms(tables: Sequence[_Overlaps]) -> FloatArray:
    if not tables:
        return np.zeros(TERM_COUNT)
    terms = np.sum([_compute_annotator_terms(table) for table in tables], axis=0)
    terms[:4] /= len(tables)
    return terms


def _compute_annotator_terms(table: _Overlaps) -> list[float]:
    predicted_ids, label_ids, counts = table
    predicted_areas, label_areas = (
        np.bincount(predicted_ids, counts),
        np.bincount(label_ids, counts),
    )
    area = counts.sum()
    # The adapted Rand error is 1 minus the F-measure of the pixel pairs that share a region.
    common_pairs, predicted_pairs, label_pairs = (
        (sizes * (sizes - 1)).sum() for sizes in (counts, predicted_areas, label_areas)
    )
    pair_count = predicted_pairs + label_pairs
    ious = counts / (predicted_areas[predicted_ids] + label_areas[label_ids] - counts)
    best_ious = np.zeros(len(label_areas))
    np.maximum.at(best_ious, label_ids, ious)
    return [
        1,
        1 - 2 * common_pairs / pair_count if pair_count else 0,
        (counts * np.log2(label_areas[label_ids] / counts)).sum() / area,
        (counts * np.log2(predicted_areas[predicted_ids] / counts)).sum() / area,
        (label_areas * best_ious).sum(),
        area,
        int(np.count_nonzero(ious > 0.5)),  # Above 0.5, a region has at most one match.
        int(np.count_nonzero(predicted_areas) + np.count_nonzero(label_areas)),
    ]
