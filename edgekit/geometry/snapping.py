"""Subpixel alignment of curves with the step edges of an image.

A network's lines inherit the localization errors of its training labels, so the final positions
come from the image. Like `curves`, this module uses only NumPy.
"""

import numpy as np
from numpy.typing import NDArray

from edgekit.geometry.curves import Curves, Points, fit_parabola_peak

# Offsets are along a curve's normal, in units of `spacing`.
_PROFILE_OFFSETS = np.arange(-9.0, 10.0)  # The positions at which the image is sampled.
_CANDIDATE_SHIFTS = np.arange(-2.5, 2.6, 0.25)  # The positions at which the gradient is computed.
_SIGMAS = np.array([1.0, 1.8, 3.0])  # A blurred edge needs a wider filter to suppress noise.
_SHIFT_PRIOR = np.exp(-(_CANDIDATE_SHIFTS**2) / (2 * 2.0**2))  # Prefers the nearer of two edges.
_WEAK_GRADIENT = 2.0  # The gradient, in gray levels per pixel, that halves a shift's weight.
_STEP_TEST_OFFSETS = np.array([-4, 0, 4])
_WIDE_SMOOTHING_PASSES = 48
_CHUNK_SIZE = 4096  # The number of points whose profiles fit in the CPU cache.


def _make_gradient_filter(sigma: float) -> NDArray[np.float32]:
    """Return a derivative-of-Gaussian filter for each candidate shift, as (shifts, offsets).

    It is scale-normalized, so it responds most to an edge blurred by `sigma` (Lindeberg, 1998).
    """
    offsets = _PROFILE_OFFSETS - _CANDIDATE_SHIFTS[:, None]
    gaussian = np.exp(-(offsets**2) / (2 * sigma**2))
    offsets -= (gaussian * offsets).sum(1, keepdims=True) / gaussian.sum(1, keepdims=True)
    normalizer = (gaussian * offsets**2).sum(1, keepdims=True)
    return (sigma**0.5 * gaussian * offsets / normalizer).astype(np.float32)


_GRADIENT_FILTERS = np.stack([_make_gradient_filter(sigma) for sigma in _SIGMAS])


def snap_curves(
    curves: Curves, image: NDArray[np.uint8], passes: int, spacing: float = 1
) -> Curves:
    """Move each point along its normal to the maximum gradient of a nearby step edge.

    Points do not move where the image has no step edge, as along a crack or an illusory contour.

    Args:
        curves: Curves in the coordinates of `image`.
        image: uint8 (H, W, C).
        passes: The number of smoothing iterations for the displacements along each curve.
        spacing: The distance between samples, in pixels. The search extends `2.5 * spacing` to
            each side.

    Returns:
        The curves with updated points.
    """
    normals = curves.compute_normals() * spacing
    gradients = np.empty((len(_SIGMAS), len(_CANDIDATE_SHIFTS), len(normals)), np.float32)
    for start in range(0, len(normals), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        positions = curves.points[chunk] + _PROFILE_OFFSETS[:, None] * normals[chunk]
        gradients[..., chunk] = _compute_gradients(sample_bilinear(image, positions))
    # A narrow filter's maximum is often noise, so the response at shift 0 counts as well.
    responses = gradients.max(axis=1) + gradients[:, len(_CANDIDATE_SHIFTS) // 2]
    scale_indices = np.argmax(
        [curves.smooth_values(response, _WIDE_SMOOTHING_PASSES) for response in responses], axis=0
    )
    shifts, weights = _locate_steps(gradients[scale_indices, :, np.arange(len(normals))].T)
    has_normal = curves.degrees <= 2  # The normal is undefined at a junction.
    weights *= _compute_step_scores(curves, image, normals) * has_normal
    displacements = curves.smooth_values(weights * shifts * normals, passes)
    displacements /= np.maximum(curves.smooth_values(weights, passes), 0.2)
    sigmas = curves.smooth_values(_SIGMAS[scale_indices], passes)
    return _smooth_blurred_edges(curves.with_points(curves.points + displacements), sigmas)


def _compute_step_scores(curves: Curves, image: NDArray[np.uint8], normals: Points) -> NDArray:
    """Score each point from 0 on a ridge, such as a vessel or crack, to 1 on a step edge."""
    positions = curves.points + _STEP_TEST_OFFSETS[:, None] * normals
    left, center, right = sample_bilinear(image, positions).swapaxes(0, 1)
    step_contrast, ridge_contrast = (
        curves.smooth_values(np.linalg.norm(difference, axis=0), _WIDE_SMOOTHING_PASSES)
        for difference in (right - left, center - (left + right) / 2)
    )
    return (2 * (step_contrast / np.maximum(ridge_contrast, 1e-6) - 1)).clip(0, 1)


def _smooth_blurred_edges(curves: Curves, sigmas: NDArray) -> Curves:
    """Smooth in proportion to `sigmas`: a blurred edge is the noisiest and has no sharp corners."""
    rate = (sigmas - _SIGMAS[0]) / np.ptp(_SIGMAS) * (curves.degrees == 2)
    points = curves.smooth_values(curves.points, _WIDE_SMOOTHING_PASSES, rate)
    # Adding the smoothed residual (Tukey's twicing) compensates for the shrinkage of bends.
    residuals = curves.smooth_values(curves.points - points, _WIDE_SMOOTHING_PASSES, rate)
    return curves.with_points(points + residuals)


def _compute_gradients(profiles: NDArray[np.float32]) -> NDArray[np.float32]:
    """Map `profiles` (C, offsets, N) to gradients (sigmas, shifts, N) along each color axis."""
    # einsum avoids BLAS, whose spinning threads would compete with the network's for the cores.
    color_axes = np.einsum("a,can->cn", _GRADIENT_FILTERS[0].sum(axis=0), profiles)
    color_axes /= np.maximum(np.linalg.norm(color_axes, axis=0), 1e-6)
    return np.einsum("bsa,an->bsn", _GRADIENT_FILTERS, (profiles * color_axes[:, None]).sum(axis=0))


def _locate_steps(gradients: NDArray[np.float32]) -> tuple[NDArray, NDArray]:
    """Map `gradients` (shifts, N) to each point's subpixel shift and its weight in [0, 1]."""
    columns = np.arange(gradients.shape[1])
    peaks = (gradients * _SHIFT_PRIOR[:, None])[1:-1].argmax(axis=0) + 1
    for _ in range(3):  # Ascend the unweighted gradient, so that the prior adds no bias.
        steps = np.sign(gradients[peaks + 1, columns] - gradients[peaks - 1, columns])
        steps = steps.astype(np.int64)
        steps *= gradients[peaks + steps, columns] > gradients[peaks, columns]
        peaks = (peaks + steps).clip(1, len(_CANDIDATE_SHIFTS) - 2)
    previous, peak, following = (gradients[peaks + offset, columns] for offset in (-1, 0, 1))
    shift_spacing = _CANDIDATE_SHIFTS[1] - _CANDIDATE_SHIFTS[0]
    shifts = _CANDIDATE_SHIFTS[peaks] + fit_parabola_peak(previous, peak, following) * shift_spacing
    # The gradient of a step edge has one sign, whereas that of a ridge sums to 0.
    monotonicity = gradients.sum(axis=0) / np.maximum(abs(gradients).sum(axis=0), 1e-6)
    return shifts, (2 * monotonicity - 1).clip(0, 1) * peak**2 / (peak**2 + _WEAK_GRADIENT**2)


def sample_bilinear(image: NDArray[np.uint8], positions: Points) -> NDArray[np.float32]:
    """Sample `image` (H, W, C) with replicate padding, as (C, *positions.shape)."""
    height, width = image.shape[:2]
    x, y = positions.real.clip(0, width - 1), positions.imag.clip(0, height - 1)
    left, top = x.astype(np.int64), y.astype(np.int64)
    x_fractions, y_fractions = (x - left).astype(np.float32), (y - top).astype(np.float32)
    top_left, x_strides = top * width + left, left < width - 1
    pixels = image.reshape(height * width, -1)

    def interpolate_row(left_indices: NDArray) -> NDArray[np.float32]:
        left_values, right_values = (
            np.moveaxis(pixels.take(indices, axis=0), -1, 0).astype(np.float32, order="C")
            for indices in (left_indices, left_indices + x_strides)
        )
        return left_values + x_fractions * (right_values - left_values)

    upper = interpolate_row(top_left)
    return upper + y_fractions * (interpolate_row(top_left + width * (top < height - 1)) - upper)
