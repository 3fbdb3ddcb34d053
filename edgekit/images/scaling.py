"""Scaling of sensor values to [0, 1] or to 8 bits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgekit.config.band_values import SensorRange as SensorRange
from edgekit.errors import EdgekitError

type Map = NDArray[np.uint8]
"""A grayscale map, (H, W), with high values at the detected structure."""

UINT16_RANGE = (0, 65535)
UNIT_RANGE = (0, 1)

_OUTLIER_FRACTION = 0.001  # the maximum fraction of dead or hot pixels
_MAX_SAMPLE_COUNT = 1 << 18  # enough for accurate quantiles
_CLIPPING_MARGIN = 0.05  # as a fraction of the sensor range
_MIN_CONTRAST = 0.03  # as a fraction of the sensor range: about 8 gray levels


class SensorRangeError(EdgekitError):
    """Scaling an image by the sensor range would leave it almost uniform."""


def quantize(probabilities: NDArray[np.floating]) -> Map:
    """Convert values in [0, 1] to the uint8 map that is written and scored. Halves round up."""
    scaled = np.multiply(probabilities, 255, dtype=np.float32)
    scaled += 0.5
    return scaled.astype(np.uint8)


def is_unit_range(pixels: NDArray) -> bool:
    """Return whether `pixels` are bool, or floats in [0, 1] without NaN."""
    return pixels.dtype.kind in "fb" and bool(pixels.min() >= 0 and pixels.max() <= 1)


def is_16_bit(pixels: NDArray) -> bool:
    """Return whether `pixels` are uint16, in either byte order."""
    return pixels.dtype.kind == "u" and pixels.itemsize == 2


def compute_value_range(pixels: NDArray) -> SensorRange:
    """Choose the range by which to scale an image.

    It is the nominal range of the dtype, [0, 1] for floats, if the values span at least a quarter
    of it or were converted from 8 bits. Otherwise it is the range of the values, without outliers.

    Args:
        pixels: Values of any shape. Non-finite values are excluded.

    >>> compute_value_range(np.uint16([[300, 800]]))
    (300.0, 800.0)
    >>> compute_value_range(np.uint16([[300, 60000]]))
    (0, 65535)
    """
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
    if not values.size or values.dtype == bool:
        return UNIT_RANGE
    minimum, maximum = float(values.min()), float(values.max())
    sample = _sample_values(values)
    low, high = _compute_quantiles(sample)
    if is_16_bit(values):
        is_from_8_bits = not (sample % 257).any()
        if high - low >= 2**14 or minimum == maximum or is_from_8_bits:
            return UINT16_RANGE
    elif values.dtype.kind == "f" and minimum >= 0 and maximum <= 1:
        is_from_8_bits = np.abs(sample * 255 - np.rint(sample * 255)).max() < 1e-3
        if high - low >= 0.25 or minimum == maximum or is_from_8_bits:
            return UNIT_RANGE
    elif minimum >= 0 and maximum <= 255 and not (sample % 1).any():
        return 0, 255
    if low == high:
        return minimum, maximum if maximum > minimum else minimum + 1
    return max(minimum, 2 * low - high), min(maximum, 2 * high - low)


def scale_bands(pixels: NDArray, ranges: Sequence[SensorRange]) -> NDArray[np.float32]:
    """Scale each band of finite `pixels` (..., C) from its range to [0, 1], and clip.

    >>> scale_bands(np.uint16([[100, 100], [300, 900]]), [(0, 400), (100, 500)]).tolist()
    [[0.25, 0.0], [0.75, 1.0]]
    """
    # The offset is subtracted at the input's precision, which may exceed that of float32.
    lows, highs = np.array(ranges, np.float64).T
    scaled = np.empty(pixels.shape, np.float32)
    with np.errstate(over="ignore"):
        np.subtract(pixels, lows.astype(np.result_type(pixels, np.float32)), out=scaled)
        scaled /= (highs - lows).astype(np.float32)
    return scaled.clip(0, 1, out=scaled)


def scale_to_uint8(pixels: NDArray, value_range: SensorRange) -> NDArray[np.uint8]:
    """Scale finite `pixels` linearly from `value_range` to [0, 255], and clip. uint8 is kept."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = value_range
    with np.errstate(over="ignore"):
        scaled = ((pixels.astype(np.float32) - low) / (high - low)).clip(0, 1)
    if (low, high) in (UNIT_RANGE, UINT16_RANGE):
        return quantize(scaled)
    return (scaled * 255 + 1e-3).astype(np.uint8)  # Truncate, as common 8-bit exports do.


def check_sensor_range(
    values: NDArray, sensor_range: SensorRange, source: object, check_contrast: bool
) -> None:
    """Check that scaling by `sensor_range` preserves the content of an image.

    Args:
        values: The valid values of the image, in any shape.
        sensor_range: The range to scale by.
        source: The name to use in the error message.
        check_contrast: Whether to also reject values that span under 3% of the range.

    Raises:
        SensorRangeError: Most values saturate, nearly all are below the range, or the contrast is
            too low. Clipping a dark background is normal, as in a CT window.
    """
    if mismatch := describe_range_mismatch(values, sensor_range, check_contrast):
        low, high = _compute_quantiles(_sample_values(values.ravel()))
        raise SensorRangeError(
            f"{source} has {mismatch}. Set the range for these images, as in --sensor-range "
            f"{low:g},{high:g} for prediction, or data.sensor_range=[{low:g},{high:g}] in a recipe."
        )


def describe_range_mismatch(
    values: NDArray, sensor_range: SensorRange, check_contrast: bool
) -> str | None:
    """Return the cause for which `check_sensor_range` rejects `values`, or None."""
    sample = _sample_values(values.ravel())
    low, high = _compute_quantiles(sample)
    if low == high:  # A uniform image has no content to lose.
        return None
    minimum, maximum = sensor_range
    margin = _CLIPPING_MARGIN * (maximum - minimum)
    if (sample > maximum + margin).mean() > 0.5 or (sample < minimum).mean() > 0.99:
        problem = "mostly outside"
    elif check_contrast and high - low < _MIN_CONTRAST * (maximum - minimum):
        problem = f"which is under {_MIN_CONTRAST:.0%} of"
    else:
        return None
    return (
        f"values from {low:g} to {high:g}, {problem} the sensor range of {minimum:g} to "
        f"{maximum:g}, so scaling would leave it almost uniform"
    )


def _sample_values(values: NDArray) -> NDArray:
    return values[:: values.size // _MAX_SAMPLE_COUNT | 1].astype(np.float64)


def _compute_quantiles(sample: NDArray) -> list[float]:
    return np.quantile(sample, (_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION)).tolist()
