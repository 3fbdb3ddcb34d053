"""Rendering a prediction as an 8-bit image: its map, its lines, or an overlay on the input."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgekit.config.tasks import TASKS
from edgekit.images import RGB, quantize
from edgekit.images.overlay import Overlay
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction


def render_map(
    prediction: Prediction, postprocessor: PostProcessor, lines: bool = False
) -> NDArray[np.uint8]:
    """Return the map, or the connected `lines`, from 0 to 255: (H, W), or (K, H, W)."""
    if lines:
        return postprocessor.compute_lines(prediction) * np.uint8(255)
    return quantize(postprocessor.compute_map(prediction))


def render_overlay(
    prediction: Prediction, postprocessor: PostProcessor, overlay: Overlay, lines: bool = False
) -> RGB:
    """Draw a prediction on its image. Filled regions are tinted and outlined.

    Args:
        prediction: The prediction.
        postprocessor: The output options.
        overlay: The colors and the line width.
        lines: Draw the connected lines. Otherwise the map is drawn, opaque from the model's
            threshold on, because most of a model's lines have a probability far below 1.

    Returns:
        uint8 (H, W, 3).
    """
    config, image = postprocessor.config, prediction.source.image
    thresholds = config.get_class_thresholds(postprocessor.raw)
    if not TASKS[config.task].is_thin:
        has_threshold = postprocessor.threshold is not None
        binarizer = postprocessor if has_threshold else replace(postprocessor, threshold=thresholds)
        mask = binarizer.compute_map(prediction) > 0
        outline = postprocessor.compute_lines(prediction) if lines else _find_outline(mask)
        return overlay.draw(image, outline * np.uint8(255), mask)
    opacity = render_map(prediction, postprocessor, lines)
    if not lines:
        tables = quantize(
            np.minimum(np.arange(256) / (255 * np.array(thresholds)[:, None]), 1) ** 2
        )
        planes = opacity.reshape(len(tables), *opacity.shape[-2:])
        opacity = np.reshape(list(map(np.take, tables, planes)), opacity.shape)
    return overlay.draw(image, opacity)


def _find_outline(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels of `mask` (..., H, W) that have a background pixel as a 4-neighbor."""
    padded = np.pad(mask, [(0, 0)] * (mask.ndim - 2) + [(1, 1)] * 2, mode="edge")
    is_interior = padded[..., :-2, 1:-1] & padded[..., 2:, 1:-1]
    return mask & ~(is_interior & padded[..., 1:-1, :-2] & padded[..., 1:-1, 2:])
