"""Validation and conversion of predictions and labels. The kernels do not check their input."""

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.images import Map, quantize
from edgekit.labels import Labels

type IgnoreMask = NDArray[np.bool_] | None
"""bool (H, W), True for the pixels that are excluded from every score. None excludes no pixel."""

# Resampling can exceed [0, 1] by rounding errors that are too small to change the 8-bit map.
_RANGE_TOLERANCE = 0.4 / 255

# Gray levels that decide whether a prediction is inverted.
_DARK_MAP_MAX_MEAN = 96
_BRIGHT_BACKGROUND_MIN_MEAN = 160
_MIN_CONTRAST = 4


def to_uint8_map(probabilities: NDArray) -> Map:
    """Quantize probabilities to the 8-bit map that is scored.

    Args:
        probabilities: An array of any shape with values in [0, 1].

    Returns:
        A new uint8 array of the same shape.

    Raises:
        EdgekitError: The array is empty, or contains NaN or a value outside [0, 1].
    """
    if not probabilities.size:
        raise EdgekitError(f"The prediction has no pixels: its shape is {probabilities.shape}.")
    minimum, maximum = float(probabilities.min()), float(probabilities.max())
    if np.isnan(minimum):
        raise EdgekitError(
            f"The prediction has {np.isnan(probabilities).sum():,} NaN values in pixels that are "
            "not ignored. Replace them, or mark them in the ignore mask."
        )
    if minimum < -_RANGE_TOLERANCE or maximum > 1 + _RANGE_TOLERANCE:
        raise EdgekitError(
            f"Prediction values must be in [0, 1], got {minimum:g} to {maximum:g}. "
            "Apply a sigmoid to logits, or divide gray levels by 255."
        )
    return quantize(probabilities)


def to_label_masks(target: NDArray) -> Labels:
    """Convert a binary target to boolean label masks.

    Args:
        target: (A, H, W) or (H, W). It is bool, or has the values 0 and 1, or 0 and 255.

    Returns:
        A new bool (A, H, W) array, with A = 1 for an (H, W) target.

    Raises:
        EdgekitError: The target is not binary.
    """
    labels = target != 0
    if target.dtype != np.bool_:
        nonzero_values = target[labels]
        if not ((nonzero_values == 1).all() or (nonzero_values == 255).all()):
            raise EdgekitError(
                f"Targets must be binary, got values from {target.min():g} to {target.max():g}. "
                "Pass one mask for each annotator, or threshold a soft mask."
            )
    return labels[None] if labels.ndim == 2 else labels


def validate_inputs(prediction: Map, labels: Labels, ignore: IgnoreMask = None) -> None:
    """Check the types and shapes of one image's arrays.

    Args:
        prediction: uint8 (H, W), not empty.
        labels: bool (A, H, W), with A >= 1 annotators.
        ignore: bool (H, W), or None.

    Raises:
        EdgekitError: An array has another dtype or shape.
    """
    if prediction.dtype != np.uint8 or prediction.ndim != 2 or not prediction.size:
        raise EdgekitError(
            "A prediction must be uint8 of shape (H, W), "
            f"got {prediction.dtype} {prediction.shape}."
        )
    if labels.dtype != np.bool_ or labels.ndim != 3 or not len(labels):
        raise EdgekitError(
            f"Labels must be bool of shape (annotators, H, W), got {labels.dtype} {labels.shape}."
        )
    if prediction.shape != labels.shape[1:]:
        sizes = ["x".join(map(str, array.shape[-2:])) for array in (prediction, labels)]
        raise EdgekitError(
            f"The prediction is {sizes[0]} but its label is {sizes[1]} (height x width). "
            "Save predictions at the size of the input image."
        )
    if ignore is not None and (ignore.dtype != np.bool_ or ignore.shape != prediction.shape):
        raise EdgekitError(
            f"The ignore mask must be bool of the prediction's shape {prediction.shape}, "
            f"got {ignore.dtype} {ignore.shape}."
        )


def is_inverted(prediction: Map, labels: Labels, ignore: IgnoreMask = None) -> bool:
    """Return whether `prediction` has a bright background and is darker on the labeled pixels."""
    subsample = prediction[::4, ::4]
    if ignore is not None:
        subsample = subsample[~ignore[::4, ::4]]
    if not subsample.size or subsample.mean() < _DARK_MAP_MAX_MEAN:  # Fast path for typical maps.
        return False
    foreground = labels.any(axis=0)
    background = ~foreground
    if ignore is not None:
        foreground, background = foreground & ~ignore, background & ~ignore
    if not (foreground.any() and background.any()):
        return False
    background_mean = prediction[background].mean()
    return bool(
        background_mean > _BRIGHT_BACKGROUND_MIN_MEAN
        and prediction[foreground].mean() < background_mean - _MIN_CONTRAST
    )
