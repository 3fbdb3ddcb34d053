"""Canny's edge detector (Canny, 1986), with the results of all thresholds in one graded map."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Sigma = Annotated[float, Field(gt=0, le=32)]
LowRatio = Annotated[float, Field(gt=0, le=1)]

_GRADIENT_UNIT = 8192  # OpenCV takes int16 gradients, and sums their squares as int32.
_STRIP_PIXELS = 2**18
_MIN_ROWS_PER_MARGIN = 8
_MIN_SPARSE_FRACTION = 1 / 400
"""While more than this fraction of the pixels changes, dilating the whole map is faster."""


@dataclass(frozen=True)
class CannyFilter:
    """Gaussian smoothing, the gradient, non-maximum suppression and hysteresis.

    A pixel's value is the largest high threshold at which hysteresis keeps it. Binarizing the map
    at t therefore gives Canny's edges for the thresholds `low_ratio * t` and t. The unit is the
    gradient magnitude of a step from black to white.

    Attributes:
        sigma: The standard deviation of the Gaussian, in pixels.
        low_ratio: The low threshold as a fraction of the high one.
    """

    sigma: Sigma = 2.0
    low_ratio: LowRatio = 0.4

    def __call__(self, images: NDArray) -> NDArray[np.float32]:
        """Map `images` (B, C, H, W), uint8 or floats in [0, 1], to maps (B, 1, H, W) in [0, 1]."""
        levels = np.stack([self._compute_gray_levels(image) for image in images])
        return np.divide(levels[:, None], 255, dtype=np.float32)

    def _compute_gray_levels(self, image: NDArray) -> NDArray[np.uint8]:
        """Filter strips of rows, whose intermediate maps stay in the processor's cache."""
        height, width = image.shape[1:]
        margin = _compute_radius(self.sigma) + 2  # Sobel's operator and NMS add one row each.
        row_count = max(_STRIP_PIXELS // width, _MIN_ROWS_PER_MARGIN * margin)
        seeds, limits = np.empty((2, height, width), np.uint8)
        for top in range(0, height, row_count):
            start, rows = max(top - margin, 0), slice(top, top + row_count)
            strips = self._find_maxima(image[:, start : rows.stop + margin])
            seeds[rows], limits[rows] = (strip[top - start :][:row_count] for strip in strips)
        return reconstruct_by_dilation(seeds, limits)

    def _find_maxima(self, image: NDArray) -> list[NDArray]:
        """Return the highest high and low thresholds that each local maximum passes, as uint8."""
        import cv2

        gradient_x, gradient_y, magnitude = _compute_gradient(image, self.sigma)
        dx, dy = (
            (gradient * _GRADIENT_UNIT).astype(np.int16) for gradient in (gradient_x, gradient_y)
        )
        min_magnitude = _GRADIENT_UNIT * self.low_ratio / 255
        # With equal thresholds, OpenCV applies only its non-maximum suppression.
        maxima = cv2.Canny(dx, dy, min_magnitude, min_magnitude, L2gradient=True)
        return [
            cv2.convertScaleAbs(magnitude, alpha=255 / ratio) & maxima
            for ratio in (1, self.low_ratio)
        ]


def reconstruct_by_dilation(
    seeds: NDArray[np.uint8], limits: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    """Propagate each value of `seeds` (H, W) to its 8-connected pixels, capped by `limits`.

    This is scikit-image's `reconstruction`, which is several times slower on thin lines. A pixel
    changes at most 255 times, so the time is linear in the number of pixels.
    """
    import cv2

    levels: NDArray = np.pad(seeds, 1)
    limits = np.pad(limits, 1)
    while True:
        previous_levels, levels = levels, cv2.min(cv2.dilate(levels, np.ones((3, 3))), limits)
        is_changed = levels != previous_levels
        if np.count_nonzero(is_changed) <= _MIN_SPARSE_FRACTION * levels.size:
            break
    flat_levels, flat_limits, frontier = levels.ravel(), limits.ravel(), np.flatnonzero(is_changed)
    offsets = np.add.outer(np.arange(-1, 2) * levels.shape[1], np.arange(-1, 2)).ravel()
    while frontier.size:
        neighbors = offsets[:, None] + frontier
        candidates = np.minimum(flat_levels.take(frontier), flat_limits.take(neighbors))
        is_higher = candidates > flat_levels.take(neighbors)
        neighbors = neighbors[is_higher]
        np.maximum.at(flat_levels, neighbors, candidates[is_higher])
        neighbors.sort()  # This is several times faster than `np.unique`, which hashes.
        frontier = neighbors[np.diff(neighbors, prepend=-1) > 0]
    return levels[1:-1, 1:-1].astype(np.uint8, copy=False)


def _compute_radius(sigma: float) -> int:
    return math.ceil(4 * sigma)


def _compute_gradient(image: NDArray, sigma: float) -> tuple[NDArray, NDArray, NDArray]:
    """Return x, y and the magnitude, each (H, W), of the steepest channel of `image` (C, H, W)."""
    import cv2

    radius = _compute_radius(sigma)
    gaussian = cv2.getGaussianKernel(2 * radius + 1, sigma).ravel()
    step_response = gaussian[radius] + gaussian[radius + 1]
    max_value = 255 if image.dtype == np.uint8 else 1
    scale, border = 1 / (4 * step_response * max_value), cv2.BORDER_REFLECT

    def compute_channel_gradient(channel: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        channel = np.ascontiguousarray(channel, np.float32)
        smoothed = cv2.sepFilter2D(channel, -1, gaussian, gaussian, borderType=border)
        x, y = (
            cv2.Sobel(smoothed, -1, *orders, scale=scale, borderType=border)
            for orders in ((1, 0), (0, 1))
        )
        return x, y, cv2.magnitude(x, y)

    gradients = map(compute_channel_gradient, image)
    steepest = next(gradients)
    for gradient in gradients:
        is_steeper = (gradient[2] > steepest[2]).view(np.uint8)
        for source, destination in zip(gradient, steepest, strict=True):
            cv2.copyTo(source, is_steeper, destination)
    return steepest
