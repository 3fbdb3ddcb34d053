"""Non-maximum suppression (NMS) along edge normals, as in Dollár and Zitnick's edges toolbox.

Every loop over a row is written so that LLVM vectorizes it. Published scores depend on comparisons
of nearly equal values, so the order of the floating-point operations must not change.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edgekit.ops.intrinsics import select_value
from edgekit.ops.jit import inline_kernel, kernel, leaf_kernel

FloatArray = NDArray[np.float32]
type _Weights = tuple[np.float32, ...]
"""A filter's taps. A tuple's length is a compile-time constant, so loops over it are unrolled."""

_ZERO, _ONE = np.float32(0), np.float32(1)
_SUPPRESSION_RATIO = np.float32(1.01)  # A neighbor suppresses a pixel only above this ratio.
_BORDER_FADE_WIDTH = 5
_SMOOTHING_WEIGHTS = tuple(np.array([1, 2, 1], np.float32) / 4)
_BLUR_WEIGHTS = tuple(np.array([1, 2, 3, 4, 5, 4, 3, 2, 1], np.float32) / 25)
_PADDING = len(_BLUR_WEIGHTS) // 2
_RING_ROWS = 4  # A ring buffer holds row y at the index y % _RING_ROWS.
_BLOCK_WIDTH = 16  # The pixels of a row that are skipped together if none exceeds `min_value`.


def suppress_non_maxima(
    edges: FloatArray | NDArray[np.uint8],
    *,
    radius: Literal[1, 2] = 1,
    smooth: bool = True,
    toolbox: bool = True,
    divisor: int = 1,
    min_value: float = 0,
) -> FloatArray:
    """Set to 0 each pixel that is not a local maximum along its edge normal.

    Args:
        edges: float32 or uint8 (H, W) edge map. It is not modified.
        radius: The distance in pixels, on each side of the edge, within which to compare values.
        smooth: Whether to apply a triangle filter of radius 1 first. The remaining pixels then
            have the filtered values.
        toolbox: Whether to reproduce two behaviors of the toolbox on which published scores depend:
            values fade to 0 at the border, and an exactly horizontal ridge is not suppressed.
        divisor: The number by which `edges` is divided first, such as 255 for gray levels.
        min_value: Pixels of at most this value may be left unsuppressed, which saves their time.

    Returns:
        float32 (H, W).

    Raises:
        ValueError: If `edges` is empty or not two-dimensional, or `radius` is not 1 or 2.

    >>> ridge = np.tile(np.float32([0, 0.25, 1, 0.25, 0]), (3, 1))
    >>> suppress_non_maxima(ridge, smooth=False, toolbox=False)[1].tolist()
    [0.0, 0.0, 1.0, 0.0, 0.0]
    """
    if edges.ndim != 2 or not edges.size:
        raise ValueError(f"edges must have a non-empty shape (H, W), got {edges.shape}.")
    if radius not in (1, 2):
        raise ValueError(f"radius must be 1 or 2, got {radius}.")
    dtype = np.uint8 if edges.dtype == np.uint8 else np.float32
    padded = _pad_image(np.require(edges, dtype, ["C", "W"]), np.float32(divisor))
    if smooth:
        _smooth_image(padded)
    maxima = _select_maxima(padded, int(radius), np.float32(not toolbox), np.float32(min_value))
    if toolbox:
        _fade_border(maxima)
    return maxima


@leaf_kernel
def _fade_border(edges: FloatArray) -> None:
    height, width = edges.shape
    fade_width = min(_BORDER_FADE_WIDTH, height // 2, width // 2)
    for distance in range(fade_width):
        factor = np.float32(distance) / np.float32(fade_width)
        for y in range(height):
            edges[y, distance] *= factor
            edges[y, width - 1 - distance] *= factor
    for distance in range(fade_width):
        factor = np.float32(distance) / np.float32(fade_width)
        for x in range(width):
            edges[distance, x] *= factor
            edges[height - 1 - distance, x] *= factor


@kernel
def _pad_image(image: NDArray, divisor: np.float32) -> FloatArray:
    """Compute `numpy.pad(image / divisor, _PADDING, "symmetric")`."""
    height, width = image.shape
    padded = np.empty((height + 2 * _PADDING, width + 2 * _PADDING), np.float32)
    for y in range(height):
        for x in range(width):
            padded[_PADDING + y, _PADDING + x] = np.float32(image[y, x]) / divisor
    _mirror_border(padded)
    return padded


@leaf_kernel
def _copy_row(source: FloatArray, destination: FloatArray) -> None:
    for x in range(len(source)):  # numba's slice assignment does not vectorize.
        destination[x] = source[x]


@leaf_kernel
def _mirror_border(padded: FloatArray) -> None:
    """Fill the padding with the mirror image of the pixels inside it."""
    height, width = padded.shape[0] - 2 * _PADDING, padded.shape[1] - 2 * _PADDING
    for offset in range(_PADDING):
        for x in -1 - offset, width + offset:
            source_column = _PADDING + _mirror_index(x, width)
            for y in range(_PADDING, _PADDING + height):
                padded[y, _PADDING + x] = padded[y, source_column]
    for offset in range(_PADDING):
        for y in -1 - offset, height + offset:
            _copy_row(padded[_PADDING + _mirror_index(y, height)], padded[_PADDING + y])


@kernel
def _mirror_index(index: int, size: int) -> int:
    if not 0 <= index < size:
        index %= 2 * size
    return min(index, 2 * size - 1 - index)


@kernel
def _smooth_image(padded: FloatArray) -> None:
    """Filter a padded image in place. Each row is stored after the next row has read it."""
    height, stride = len(padded) - 2 * _PADDING, padded.shape[1]
    rows, buffer = np.empty((2, stride - 2 * _PADDING), np.float32), np.empty(stride, np.float32)
    for y in range(height + 1):
        _filter_row(padded, y, _SMOOTHING_WEIGHTS, buffer, rows[y % 2])
        if y:
            _copy_row(rows[(y - 1) % 2], padded[_PADDING + y - 1, _PADDING:])
    _mirror_border(padded)


@leaf_kernel
def _filter_row(
    padded: FloatArray, y: int, weights: _Weights, buffer: FloatArray, output: FloatArray
) -> None:
    """Write row `y` of the image's separable convolution with `weights` to `output`."""
    stride, margin = padded.shape[1], _PADDING - len(weights) // 2
    _convolve_values(padded.reshape(-1)[(y + margin) * stride :], stride, weights, buffer)
    _convolve_values(buffer[margin:], 1, weights, output)


@inline_kernel
def _convolve_values(values: FloatArray, step: int, weights: _Weights, output: FloatArray) -> None:
    for x in range(len(output)):
        total = weights[0] * values[x]
        for tap in range(1, len(weights)):
            total += weights[tap] * values[np.uint64(x + tap * step)]
        output[x] = total


@leaf_kernel
def _compute_y_gradient(ring: FloatArray, y: int, height: int, gradient: FloatArray) -> None:
    """Write row `y` of `numpy.gradient(image, axis=0)` to `gradient`, from a ring buffer."""
    above, below = max(y - 1, 0), min(y + 1, height - 1)
    scale = np.float32(0.5 if below - above == 2 else 1)
    for x in range(len(gradient)):
        gradient[x] = (ring[below % _RING_ROWS, x] - ring[above % _RING_ROWS, x]) * scale


@leaf_kernel
def _compute_x_gradient(row: FloatArray, gradient: FloatArray) -> None:
    """Write `numpy.gradient(row)` to `gradient`."""
    last = len(row) - 1
    for x in range(last - 1):
        gradient[x + 1] = (row[x + 2] - row[x]) * np.float32(0.5)
    gradient[0] = row[min(1, last)] - row[0]
    gradient[last] = row[last] - row[max(last - 1, 0)]


@kernel
def _select_maxima(
    padded: FloatArray, radius: int, sign_of_zero: np.float32, min_value: np.float32
) -> FloatArray:
    """Keep the maxima of an image along the normals estimated from its blurred Hessian.

    The result overwrites `padded`, behind the rows that are still read. The page faults of a second
    array can take longer than the computation.
    """
    height, width = padded.shape[0] - 2 * _PADDING, padded.shape[1] - 2 * _PADDING
    maxima = padded.ravel()[: height * width].reshape(height, width)
    rings, rows = np.empty((2, _RING_ROWS, width), np.float32), np.empty((6, width), np.float32)
    blurred, dy, buffer = rings[0], rings[1], np.empty(padded.shape[1], np.float32)
    dx, dxx, dxy, dyy, cos, sin = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
    spans = np.empty((width // _BLOCK_WIDTH + 1, 2), np.int64)
    for y in range(-2, height):
        if y + 2 < height:
            _filter_row(padded, y + 2, _BLUR_WEIGHTS, buffer, blurred[(y + 2) % _RING_ROWS])
        if 0 <= y + 1 < height:
            _compute_y_gradient(blurred, y + 1, height, dy[(y + 1) % _RING_ROWS])
        if y < 0:
            continue
        _compute_x_gradient(blurred[y % _RING_ROWS], dx)
        _compute_x_gradient(dx, dxx)
        _compute_x_gradient(dy[y % _RING_ROWS], dxy)
        _compute_y_gradient(dy, y, height, dyy)
        row = maxima[y]
        _copy_row(padded[_PADDING + y, _PADDING : _PADDING + width], row)
        for index in range(_find_spans(row, min_value, spans)):
            start, stop = np.uint64(spans[index, 0]), np.uint64(spans[index, 1])
            for x in range(start, stop):
                cos[x], sin[x] = _compute_normal(dxx[x], dxy[x], dyy[x], sign_of_zero)
            _suppress_span(padded, y, start, stop, 1, cos, sin, row)
            if radius == 2:
                _suppress_span(padded, y, start, stop, 2, cos, sin, row)
    return maxima


@leaf_kernel
def _find_spans(row: FloatArray, min_value: np.float32, spans: NDArray[np.int64]) -> int:
    """Write the (start, stop) of each run of blocks above `min_value`, and return their count."""
    span_count, was_selected = 0, False
    for start in range(0, len(row), _BLOCK_WIDTH):
        stop = min(start + _BLOCK_WIDTH, len(row))
        is_selected = stop - start < _BLOCK_WIDTH  # A loop of fixed length is one vector operation.
        if not is_selected:
            for offset in range(_BLOCK_WIDTH):
                is_selected |= row[np.uint64(start + offset)] > min_value
        if is_selected:
            if not was_selected:
                spans[span_count, 0] = start
                span_count += 1
            spans[span_count - 1, 1] = stop
        was_selected = is_selected
    return span_count


@inline_kernel
def _compute_normal(
    dxx: np.float32, dxy: np.float32, dyy: np.float32, sign_of_zero: np.float32
) -> tuple[np.float32, np.float32]:
    """Return the cosine and sine of the toolbox's orientation, negated if the sine is below 0."""
    normal_x = dxx + np.float32(1e-5)
    normal_y = dyy * (_ONE if dxy < 0 else -_ONE if dxy > 0 else sign_of_zero)
    length = np.sqrt(normal_x * normal_x + normal_y * normal_y)
    cos = (-normal_x if normal_y < 0 else normal_x) / length
    return (cos, abs(normal_y) / length) if 0 < length < np.inf else (_ONE, _ZERO)


@inline_kernel
def _suppress_span(
    padded: FloatArray,
    y: int,
    start: np.uint64,
    stop: np.uint64,
    distance: int,
    cos: FloatArray,
    sin: FloatArray,
    row: FloatArray,
) -> None:
    """Zero the pixels of `row[start:stop]` that a sample at `distance` along the normal exceeds."""
    forward_row = min(y, max(len(padded) - 2 * _PADDING - 2, 0))  # Samples are clamped above it.
    for x in range(start, stop):
        dy, dx = np.float32(distance) * sin[x], np.float32(distance) * cos[x]
        forward = _sample_image(padded, y, np.int64(x), dy, dx, forward_row, distance)
        backward = _sample_image(padded, y, np.int64(x), -dy, -dx, y - distance, distance)
        value = row[x]
        limit = value * _SUPPRESSION_RATIO
        row[x] = value if (limit >= forward) & (limit >= backward) else _ZERO


@inline_kernel
def _sample_image(
    padded: FloatArray,
    y: int,
    x: np.int64,
    dy: np.float32,
    dx: np.float32,
    first_row: int,
    radius: int,
) -> np.float32:
    """Interpolate bilinearly at (y + dy, x + dx), clamped to the image.

    The point must lie in the rows from `first_row` to `first_row + radius`, and within `radius`
    columns of `x`. Selecting its four corners from that window vectorizes, unlike indexing them.
    """
    top, y_fraction = _locate_sample(y, dy, padded.shape[0] - 2 * _PADDING)
    left, x_fraction = _locate_sample(x, dx, padded.shape[1] - 2 * _PADDING)
    column_offset = left - np.float32(np.int32(x))
    upper = lower = _ZERO
    for row in range(radius + 1):
        values = padded[np.uint64(_PADDING + first_row + row)]
        west = values[np.uint64(_PADDING + x - radius)]
        east = values[np.uint64(_PADDING + x - radius + 1)]
        for column in range(1 - radius, radius + 1):
            is_reached = np.float32(column) <= column_offset
            west = select_value(is_reached, values[np.uint64(_PADDING + x + column)], west)
            if column < radius:  # Otherwise `x_fraction` is 0.
                east = select_value(is_reached, values[np.uint64(_PADDING + x + column + 1)], east)
        value = west + x_fraction * (east - west)
        upper = select_value(row == 0 or np.float32(first_row + row) <= top, value, upper)
        lower = select_value(row <= 1 or np.float32(first_row + row - 1) <= top, value, lower)
    return upper + y_fraction * (lower - upper)


@inline_kernel
def _locate_sample(
    index: int | np.int64, offset: np.float32, size: int
) -> tuple[np.float32, np.float32]:
    """Clamp `index + offset` to an axis of `size`, and split it into a pixel and a fraction."""
    position = max(min(np.float32(np.int32(index)) + offset, np.float32(size - 1.001)), _ZERO)
    pixel = min(np.floor(position), np.float32(max(size - 2, 0)))
    return pixel, position - pixel
