"""Affine warping of images, the largest cost of a training crop."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit.ops.jit import kernel, leaf_kernel

_EVEN_BYTES = np.uint32(0x00FF00FF)
_ROUNDING = np.uint32(0x00800080)


def warp_image(image: NDArray, matrix: NDArray, size: tuple[int, int]) -> NDArray:
    """Apply an affine transform with bilinear interpolation, mirroring the image at its borders.

    8-bit RGB has a kernel of its own, which is several times as fast as `cv2.warpAffine` and within
    one gray level of it. Flips, quarter turns and integer shifts are exact.

    Args:
        image: (H, W) or (H, W, C), of any dtype that OpenCV supports.
        matrix: (2, 3). Pixel (x, y) moves to `matrix @ (x, y, 1)`.
        size: The width and height of the output.

    Returns:
        (height, width) or (height, width, C), with the dtype of `image`.
    """
    width, height = size
    shape = height, width, *image.shape[2:]
    is_rgb = image.dtype == np.uint8 and image.shape[2:] == (3,)
    if not (is_rgb and min(image.shape[:2]) > 1 and image.size < 2**31):
        return cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REFLECT).reshape(shape)
    output = np.empty(3 * height * width + 1, np.uint8)  # The last pixel is written as 4 bytes.
    # Copying a small image loads it into the cache faster than reading along rotated rows does.
    image = np.array(image, order="C", copy=image.size < 2 * output.size or None)
    source = _view_as_overlapping_words(image, "<u8")
    output_words = _view_as_overlapping_words(output, "<u4")
    inverse = np.asarray(cv2.invertAffineTransform(matrix), np.float64)
    _warp_rgb(source, len(image), image.shape[1], inverse, output_words, height, width)
    return output[:-1].reshape(shape)


def _view_as_overlapping_words(array: NDArray[np.uint8], dtype: str) -> NDArray:
    """Return a view whose element i is the word that starts at byte i."""
    return np.ndarray((array.size - np.dtype(dtype).itemsize + 1,), dtype, array, strides=(1,))


@kernel
def _warp_rgb(
    source: NDArray[np.uint64],
    source_height: int,
    source_width: int,
    inverse: NDArray[np.float64],
    output: NDArray[np.uint32],
    height: int,
    width: int,
) -> None:
    """Each stage is a separate loop over a row, so that the arithmetic ones vectorize."""
    columns, rows = np.empty(width, np.uint32), np.empty(width, np.uint32)
    x_weights, y_weights = np.empty(width, np.uint32), np.empty(width, np.uint32)
    top_pairs, bottom_pairs = np.empty(width, np.uint64), np.empty(width, np.uint64)
    offsets, pixels = np.empty(width, np.uint32), np.empty(width, np.uint32)
    row_bytes = np.uint32(3 * source_width)
    for y in range(height):
        x_start, y_start = inverse[0, 1] * y + inverse[0, 2], inverse[1, 1] * y + inverse[1, 2]
        _locate_samples(x_start, inverse[0, 0], source_width, columns, x_weights)
        _locate_samples(y_start, inverse[1, 0], source_height, rows, y_weights)
        for x in range(width):
            offsets[x] = rows[x] * row_bytes + columns[x] * np.uint32(3)
        for x in range(width):
            # A load holds two adjacent pixels. The lower one starts early to stay inside the image.
            top_pairs[x] = source[offsets[x]]
            bottom_pairs[x] = source[np.uint32(offsets[x] + row_bytes - np.uint32(2))]
        for x in range(width):
            upper = _interpolate_pair(top_pairs[x], x_weights[x])
            lower = _interpolate_pair(bottom_pairs[x] >> np.uint64(16), x_weights[x])
            pixels[x] = _interpolate_bytes(upper, lower, y_weights[x])
        for x in range(width):
            output[np.uint64(3 * (y * width + x))] = pixels[x]


@leaf_kernel
def _locate_samples(
    start: float, step: float, length: int, indices: NDArray[np.uint32], weights: NDArray[np.uint32]
) -> None:
    """For each coordinate `start + i * step`, write the lower index and the upper weight of 256."""
    # Everything is float32, since numba would widen integer arithmetic to 64 bits.
    zero, half, full_weight = np.float32(0), np.float32(0.5), np.float32(256)
    period, frequency = np.float32(2 * length), np.float32(0.5 / length)
    first, increment, max_index = np.float32(start + 0.5), np.float32(step), np.float32(length - 2)
    for i in range(len(indices)):
        position = first + increment * np.float32(np.int32(i))
        mirrored = max(abs(position - period * np.rint(position * frequency)) - half, zero)
        index = min(np.floor(mirrored), max_index)
        indices[i] = np.int32(index)
        weights[i] = np.int32(min((mirrored - index) * full_weight + half, full_weight))


@leaf_kernel
def _interpolate_pair(pair: np.uint64, weight: np.uint32) -> np.uint32:
    return _interpolate_bytes(np.uint32(pair), np.uint32(pair >> np.uint64(24)), weight)


@leaf_kernel
def _interpolate_bytes(low: np.uint32, high: np.uint32, weight: np.uint32) -> np.uint32:
    """Interpolate the bytes of two words, two at a time in 16-bit lanes. `weight` is 0 to 256."""
    low_weight = np.uint32(256 - weight)
    even = (low & _EVEN_BYTES) * low_weight + (high & _EVEN_BYTES) * weight + _ROUNDING
    odd = (low >> 8 & _EVEN_BYTES) * low_weight + (high >> 8 & _EVEN_BYTES) * weight + _ROUNDING
    return np.uint32(np.uint32(even) >> 8 & _EVEN_BYTES | np.uint32(odd) & ~_EVEN_BYTES)
