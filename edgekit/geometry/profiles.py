"""Classification of labeled lines by the image's intensity profile across them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from edgekit.config.model import LineProfile
from edgekit.geometry.curves import extract_curves
from edgekit.geometry.snapping import sample_bilinear
from edgekit.ops.thinning import thin

_RADII = 2, 4, 8, 16, 32  # The distances, in pixels, at which both sides of a line are sampled.
_SMOOTHING_PASSES = 24  # Averaging along a line suppresses texture.
# The contrast ratio is below 0.8 on BSDS500, BIPED and UDED, and above 2 on CrackForest and DRIVE.
_MIN_RIDGE_RATIO = 1.25
_MAX_CROP_SIDE = 768  # Bounds the cost of a large image.


def classify_line_profile(
    samples: Iterable[tuple[NDArray[np.uint8], NDArray[np.bool_]]],
) -> LineProfile | None:
    """Decide whether labels follow steps between regions, or ridges such as cracks and vessels.

    On a ridge, the center differs from the mean of both sides by more than the sides differ from
    each other. On a step, even a misplaced center differs by at most half as much.

    Args:
        samples: Pairs of an image, uint8 (H, W, C), and its labeled lines, bool (H, W).

    Returns:
        "step" or "ridge", or None if no line has any contrast.
    """
    contrasts = np.zeros((2, len(_RADII)))
    for image, lines in samples:
        if lines.any():
            contrasts += _sum_contrasts(*_crop_to_lines(image, lines))
    if not contrasts.any():
        return None
    step_contrasts, ridge_contrasts = contrasts
    # At a large radius, both sides of a small object's outline are background, so the step at
    # the smallest radius must be exceeded too.
    is_ridge = ridge_contrasts > _MIN_RIDGE_RATIO * np.maximum(step_contrasts, step_contrasts[0])
    return "ridge" if is_ridge.any() else "step"


def _crop_to_lines(image: NDArray, lines: NDArray) -> tuple[NDArray, NDArray]:
    """Crop both arrays around the median line pixel."""
    pixels = np.flatnonzero(lines)
    center = np.divmod(pixels[len(pixels) // 2], lines.shape[1])
    max_starts = np.subtract(lines.shape, _MAX_CROP_SIDE)
    starts = np.minimum(np.subtract(center, _MAX_CROP_SIDE // 2), max_starts).clip(0)
    window = tuple(slice(start, start + _MAX_CROP_SIDE) for start in starts)
    return np.ascontiguousarray(image[window]), lines[window]


def _sum_contrasts(image: NDArray[np.uint8], lines: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the (2, radii) step and ridge contrasts, summed over the points of the lines."""
    curves = extract_curves(thin(lines)).smooth_points(_SMOOTHING_PASSES // 4)
    normals, centers = curves.compute_normals(), sample_bilinear(image, curves.points)
    contrasts = np.empty((2, len(_RADII)))
    for index, radius in enumerate(_RADII):
        left, right = (
            sample_bilinear(image, curves.points + offset * normals) for offset in (-radius, radius)
        )
        # The product with the normal does not depend on the normal's arbitrary sign.
        differences = (right - left) * normals, centers - (left + right) / 2
        for row, difference in enumerate(differences):
            smoothed = curves.smooth_values(difference.T, _SMOOTHING_PASSES)
            contrasts[row, index] = np.linalg.norm(smoothed, axis=1).sum()
    return contrasts
