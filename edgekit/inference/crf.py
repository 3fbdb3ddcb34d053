"""The fully connected CRF that aligns a saliency map with the image's colors.

The model is that of Hou et al., "Deeply Supervised Salient Object Detection with Short
Connections" (2017), solved as in Krähenbühl and Koltun (2011).
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.config.tasks import TASKS, TaskName
from edgekit.errors import EdgekitError
from edgekit.images import quantize
from edgekit.inference.preprocessing import resize_image

MAX_CRF_PIXELS = 2_000_000
"""Larger images are refined at this size, because the solver needs hundreds of bytes per pixel."""


def require_crf(task: TaskName) -> None:
    """Raise an `EdgekitError` unless the CRF applies to `task`."""
    if TASKS[task].is_thin:
        raise EdgekitError(
            f"The CRF is for saliency only: it smooths regions, so it would erase the lines of "
            f"this {task} model. Set predict.crf=false."
        )


def refine_saliency(image: NDArray[np.uint8], saliency: NDArray[np.float32]) -> NDArray[np.float32]:
    """Run one mean-field iteration of the CRF.

    Args:
        image: uint8 (H, W, C).
        saliency: float32 (H, W) in [0, 1].

    Returns:
        The marginal probability of the salient label, float32 (H, W) in multiples of 1/255.
    """
    scale = min((MAX_CRF_PIXELS / saliency.size) ** 0.5, 1)
    size = [max(int(side_length * scale), 1) for side_length in saliency.shape]
    bilinear = Image.Resampling.BILINEAR
    marginal = _compute_marginal(
        resize_image(image, size, bilinear), resize_image(saliency, size, bilinear)
    )
    marginal = resize_image(marginal, saliency.shape, bilinear)
    return np.divide(np.floor(marginal * 255), 255, dtype=np.float32)


def _compute_marginal(image: NDArray[np.uint8], saliency: NDArray[np.float32]) -> NDArray:
    # Imported here, so that a prediction without the CRF loads neither SciPy nor numba.
    from scipy.special import expit

    from edgekit.ops.lattice import Lattice

    probabilities = quantize(saliency).ravel() / np.float32(255)
    logits = _compute_unary_energy(1 - probabilities) - _compute_unary_energy(probabilities)
    margin = np.tanh(logits / 2)  # P(salient) - P(background)
    positions = np.indices(saliency.shape, np.float32)[::-1].reshape(2, -1).T
    appearance = np.hstack([positions / 60, image.reshape(saliency.size, -1) / np.float32(5)])
    for weight, features in (3, positions / 3), (5, appearance):
        gaussian_filter = Lattice(features)
        normalization = gaussian_filter(np.ones_like(margin)) ** -0.5
        logits += weight * normalization * gaussian_filter(normalization * margin)
    return expit(logits).reshape(saliency.shape)


def _compute_unary_energy(probabilities: NDArray) -> NDArray:
    return -np.log(probabilities + 1e-8) * (1 + np.exp(-probabilities)) / 1.05
