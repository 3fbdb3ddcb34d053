"""Geometric and photometric verification that two images show the same scene."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.splits.candidates import are_consistent, make_matches
from edgekit.datasets.splits.features import GrayImage, Keypoints

type Transform = NDArray[np.float64]
"""An affine matrix, (2, 3), that maps (x, y, 1) in one image to (x, y) in another."""

_MAX_HAMMING_DISTANCE = 18
_AMBIGUITY_PENALTY = 1  # In bits, for each further match of either keypoint.
_MAX_MATCH_COUNT = 96
_MAX_SEED_COUNT = 32  # The best matches, each of which is tried as the hypothesis.
_MIN_INLIER_COUNT = 4
_INLIER_THRESHOLD = 2.0  # In pixels.
_MAX_SCALE_RATIO = 4

_BLOCK_SIZE = 8
_MIN_OVERLAP_FRACTION = 0.15
# Contrast is the RMS of the band-passed block, in gray levels.
_MIN_CONTRAST = 1.0
_MIN_FAINT_CONTRAST = 0.5
_MIN_CORRELATION = 0.8
_MAX_CORNER_COHERENCE = 0.7  # Of the structure tensor: 1 for a straight edge, 0 if isotropic.
# Alternatives of (matching corner blocks, matching fraction of the textured blocks). The first
# allows for moving objects, and the second for a small overlap.
_SAME_SCENE_THRESHOLDS = ((20, 0.6), (8, 0.9))
# A moving camera adds parallax. It also displaces the match, which a fixed overlay never does.
_MOVING_CAMERA_THRESHOLDS = ((30, 0.35),)
_MIN_CAMERA_DISPLACEMENT = 2  # In pixels.
_MIN_SAME_PIXELS_BLOCK_COUNT = 8
_MIN_SAME_PIXELS_FRACTION = 0.7  # Of the blocks with at least faint contrast.
_MAX_MEAN_DIFFERENCE = 1.2  # In gray levels, between the block means of recompressed copies.
_TRANSLATION_TOLERANCE = 0.04
_MIN_CORNERS_FOR_ROTATION = 4


class _Blocks(NamedTuple):
    """Statistics of two aligned images, with one element for each block inside their overlap."""

    contrast: NDArray  # The higher of the two images'.
    is_correlated: NDArray[np.bool_]
    is_corner: NDArray[np.bool_]
    mean_difference: NDArray


def estimate_transform(first: Keypoints, second: Keypoints) -> Transform | None:
    """Fit a similarity transform, possibly mirrored, from one image's keypoints to another's.

    Returns:
        The transform that RANSAC fits to the largest consistent set of matches, or None if too few
        matches support it.
    """
    descriptors = (np.ascontiguousarray(points["descriptor"]) for points in (first, second))
    distances = np.bitwise_count(np.bitwise_xor.outer(*descriptors)).ravel()
    nearest = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
    if len(nearest) < _MIN_INLIER_COUNT:
        return None
    rows, columns = np.divmod(nearest, len(second))
    # Keypoints along an arc or in a periodic pattern match many others, and would outvote the rest.
    ambiguities = np.bincount(rows)[rows] + np.bincount(columns)[columns]
    costs = distances[nearest] + _AMBIGUITY_PENALTY * ambiguities
    best = np.argsort(costs, kind="stable")[:_MAX_MATCH_COUNT]
    matches = make_matches(first.take(rows[best]), second.take(columns[best]))
    consistency = are_consistent(matches.select(np.s_[:_MAX_SEED_COUNT, None]), matches)
    seed = consistency.sum(axis=1).argmax()
    consistency[seed, seed] = True
    matches = matches.select(consistency[seed])
    if len(matches.sources) < _MIN_INLIER_COUNT:
        return None
    transform, inliers = cv2.estimateAffinePartial2D(
        matches.sources.view(np.float32).reshape(-1, 2),
        matches.targets.view(np.float32).reshape(-1, 2),
        ransacReprojThreshold=_INLIER_THRESHOLD,
        maxIters=100,
        refineIters=2,
    )
    if transform is None or np.count_nonzero(inliers) < _MIN_INLIER_COUNT:
        return None
    if not 1 / _MAX_SCALE_RATIO < _get_scale(transform) < _MAX_SCALE_RATIO:
        return None
    return transform * np.array([1.0, -1 if matches.is_mirrored[0] else 1, 1])


def verify_overlap(first: GrayImage, second: GrayImage, transform: Transform) -> bool:
    """Test whether the two images show the same scene where `transform` aligns them.

    Unrelated images can have consistent keypoints too, along a straight edge, a logo or a circular
    field of view. So much of the textured overlap must correlate, including many corners. Fewer
    corners suffice if the gray levels are equal too, and a translation then requires none.
    """
    if (blocks := _compare_blocks(first, second, transform)) is None:
        return False
    height, width = first.shape
    displacements = (transform - np.eye(2, 3)) @ [[0, width], [0, height], [1, 1]]
    has_moved = np.abs(displacements).max() > _MIN_CAMERA_DISPLACEMENT
    if _is_same_scene(blocks) or (has_moved and _is_same_scene(blocks, _MOVING_CAMERA_THRESHOLDS)):
        return True
    is_translation = np.abs(transform[:, :2] - np.eye(2)).max() < _TRANSLATION_TOLERANCE
    is_constrained = is_translation or _count_matching_corners(blocks) >= _MIN_CORNERS_FOR_ROTATION
    return bool(is_constrained and _has_same_pixels(blocks, _MIN_SAME_PIXELS_BLOCK_COUNT))


def verify_copy(first: GrayImage, second: GrayImage) -> bool:
    """Test whether two equally oriented images with matching thumbnails agree in their detail.

    One strong edge can dominate both thumbnails, as the field of view's does in retina tiles.
    """
    if min(*first.shape, *second.shape) < 2 * _BLOCK_SIZE:
        return True  # The thumbnails already contain all detail.
    smaller, larger = sorted((first, second), key=np.size)
    resized = cv2.resize(larger, smaller.shape[::-1], interpolation=cv2.INTER_AREA)
    blocks = _compare_blocks(np.asarray(resized, np.uint8), smaller, np.eye(2, 3))
    return blocks is not None and (_is_same_scene(blocks) or _has_same_pixels(blocks, 0))


def _count_matching_corners(blocks: _Blocks) -> int:
    is_textured = blocks.contrast > _MIN_CONTRAST
    return int(np.count_nonzero(is_textured & blocks.is_correlated & blocks.is_corner))


def _is_same_scene(
    blocks: _Blocks, thresholds: Sequence[tuple[int, float]] = _SAME_SCENE_THRESHOLDS
) -> bool:
    is_matching = blocks.is_correlated[blocks.contrast > _MIN_CONTRAST]
    corner_count = _count_matching_corners(blocks)
    return any(
        corner_count >= min_count and is_matching.mean() >= min_fraction
        for min_count, min_fraction in thresholds
    )


def _has_same_pixels(blocks: _Blocks, min_count: int) -> bool:
    is_textured = blocks.contrast > _MIN_FAINT_CONTRAST
    textured_count = np.count_nonzero(is_textured)
    min_matching_count = max(min_count, _MIN_SAME_PIXELS_FRACTION * textured_count)
    return bool(
        np.count_nonzero(blocks.is_correlated[is_textured]) >= min_matching_count
        and blocks.mean_difference[is_textured].sum() <= _MAX_MEAN_DIFFERENCE * textured_count
    )


def _compare_blocks(first: GrayImage, second: GrayImage, transform: Transform) -> _Blocks | None:
    """Compare the images at the lower of their resolutions. Return None for a small overlap."""
    if _get_scale(transform) > 1:
        first, second = second, first
        transform = np.asarray(cv2.invertAffineTransform(transform), np.float64)
    scale = _get_scale(transform)
    grid_size = second.shape[1] // _BLOCK_SIZE, second.shape[0] // _BLOCK_SIZE
    size = width, height = grid_size[0] * _BLOCK_SIZE, grid_size[1] * _BLOCK_SIZE
    coverage = cv2.warpAffine(np.full_like(first, 255), transform, size, flags=cv2.INTER_NEAREST)
    smaller_area = min(first.size * scale**2, width * height)
    if np.count_nonzero(coverage) < _MIN_OVERLAP_FRACTION * smaller_area:
        return None
    is_inside = cv2.resize(coverage, grid_size, interpolation=cv2.INTER_AREA) > 250

    def average_blocks(values: NDArray) -> NDArray:
        return cv2.resize(values, grid_size, interpolation=cv2.INTER_AREA)[is_inside]

    source: NDArray = first.astype(np.float32)
    if scale < 0.9:  # Anti-aliasing.
        source = cv2.GaussianBlur(source, (0, 0), 0.5 * (scale**-2 - 1) ** 0.5)
    warped = cv2.warpAffine(source, transform, size, borderMode=cv2.BORDER_REPLICATE)
    target = second[:height, :width].astype(np.float32)
    # The black corners of a rotated copy would otherwise add edges along the overlap's border.
    np.copyto(target, warped, where=cv2.erode(coverage, np.ones((3, 3), np.uint8)) == 0)
    mean_difference = np.abs(average_blocks(warped - target))
    warped, target = _filter_band(warped), _filter_band(target)
    warped_power, target_power = average_blocks(warped * warped), average_blocks(target * target)
    min_covariance = _MIN_CORRELATION * np.sqrt(warped_power * target_power) + 1e-3
    dx, dy = cv2.Sobel(warped, -1, 1, 0), cv2.Sobel(warped, -1, 0, 1)
    xx, yy, xy = average_blocks(dx * dx), average_blocks(dy * dy), average_blocks(dx * dy)
    return _Blocks(
        contrast=np.sqrt(np.maximum(warped_power, target_power)),
        is_correlated=average_blocks(warped * target) > min_covariance,
        is_corner=np.hypot(xx - yy, 2 * xy) < _MAX_CORNER_COHERENCE * (xx + yy),
        mean_difference=mean_difference,
    )


def _filter_band(image: NDArray) -> NDArray:
    """Remove both compression noise and shading."""
    smooth = cv2.GaussianBlur(image, (5, 5), 1)
    return smooth - cv2.GaussianBlur(smooth, (9, 9), 2)


def _get_scale(transform: NDArray) -> float:
    return float(np.hypot(*transform[0, :2]))
