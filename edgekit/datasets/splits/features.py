"""Local image features that are invariant to translation, rotation, mirroring and contrast.

Keypoints are the local maxima of the Hessian determinant's magnitude on an image pyramid. The
descriptor of a keypoint is the signs of its patch's coefficients in a basis of circular harmonics.
Rotating the patch only shifts the phases of these coefficients, and mirroring conjugates them, so
one matrix product yields both the orientation and the normalized descriptor.

OpenCV's ORB and SIFT exceed the time budget of a few JPEG decodes, and their patches do not fit
into the overlap of small tiles.
"""

import math
from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

type GrayImage = NDArray[np.uint8]
"""(H, W)."""
type Keypoints = NDArray[np.void]
"""(K,), with the fields of `KEYPOINT_DTYPE`."""

KEYPOINT_DTYPE = np.dtype(
    [
        ("descriptor", np.uint64),
        ("position", np.complex64),  # x + iy in the working image.
        ("axis", np.complex64),  # The orientation, with the pyramid level's pixel size as length.
        ("is_mirrored", np.bool_),
    ]
)
_DESCRIPTOR_BITS = 64

_MAX_WORKING_SIZE = 160  # The square root of the working image's area, in pixels.
_LEVEL_RATIO = 2 ** (1 / 3)
_LEVEL_COUNT = 5
_ANTI_ALIASING_SIGMA = 0.45  # In output pixels. It matches the blur of the coarser pyramid levels.
_SMOOTHING_SIGMA = 1.0
_PATCH_RADIUS = 6
_SUPPRESSION_RADIUS_FRACTION = 1 / 36  # Of the working size, for about 300 keypoints at any size.
_EDGE_PENALTY = 1 / 30  # The weight of the squared trace, as in the Harris response.
_MIN_RESPONSE = 0.05
_MAX_KEYPOINT_COUNT = 600
_MAX_ANGULAR_ORDER = 6  # Higher orders alias on the pixel grid, and then vary with rotation.
_RADIAL_WEIGHT = 1.5  # The frequency of a radial degree relative to an angular order.
_CORRELATION_LENGTH = 4


def compute_working_size(width: int, height: int) -> tuple[int, int]:
    """Return the (width, height) at which an image is compared.

    The scale factor is a power of the pyramid's ratio, so that an image and a crop of it share
    pyramid levels exactly.
    """
    excess = math.sqrt(width * height) / _MAX_WORKING_SIZE
    scale = _LEVEL_RATIO ** -max(math.ceil(math.log(excess, _LEVEL_RATIO)), 0)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def downscale_image(image: GrayImage, size: tuple[int, int]) -> GrayImage:
    """Reduce `image` to `size` (width, height) with anti-aliasing, faster than `INTER_AREA`."""
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = np.asarray(cv2.pyrDown(image), np.uint8)
    if (ratio := image.shape[1] / size[0]) > 1:
        image = np.asarray(cv2.GaussianBlur(image, (5, 5), _ANTI_ALIASING_SIGMA * ratio), np.uint8)
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR), np.uint8)


def extract_keypoints(image: GrayImage) -> Keypoints:
    """Detect and describe the keypoints of an image at its working size. A blank one has none."""
    if min(image.shape) <= 2 * _PATCH_RADIUS + 2:
        return np.empty(0, KEYPOINT_DTYPE)
    pyramid, level_tops, level_sizes = _build_pyramid(image)
    response = _compute_response(pyramid)
    radius = max(round(math.sqrt(image.size) * _SUPPRESSION_RADIUS_FRACTION), 2)
    local_maxima = cv2.dilate(response, np.ones((2 * radius + 1,) * 2, np.uint8))
    is_peak = (response == local_maxima) & (response >= _MIN_RESPONSE)
    rows, columns = np.divmod(np.flatnonzero(is_peak), pyramid.shape[1])
    levels = np.searchsorted(level_tops, rows, side="right") - 1
    offsets = np.column_stack([columns, rows - level_tops[levels]])
    margins = np.minimum(offsets, level_sizes[levels] - 1 - offsets)
    selected = np.flatnonzero(np.minimum(margins[:, 0], margins[:, 1]) >= _PATCH_RADIUS)
    if not len(selected):
        return np.empty(0, KEYPOINT_DTYPE)
    if len(selected) > _MAX_KEYPOINT_COUNT:
        strengths = response[rows[selected], columns[selected]]
        selected = selected[np.argsort(-strengths, kind="stable")[:_MAX_KEYPOINT_COUNT]]
    rows, columns, levels = rows[selected], columns[selected], levels[selected]

    x, y = _refine_peaks(response, rows, columns)
    keypoints = _describe_patches(pyramid, x, y)
    x_scales, y_scales = (level_sizes[0] / level_sizes)[levels].T
    y = y - level_tops[levels]
    keypoints["position"] = (x + 0.5) * x_scales - 0.5 + 1j * ((y + 0.5) * y_scales - 0.5)
    keypoints["axis"] *= x_scales
    return keypoints


def _build_pyramid(image: GrayImage) -> tuple[NDArray, NDArray[np.intp], NDArray[np.intp]]:
    """Return all levels stacked in one smoothed array, their first rows, and (width, height)s."""
    scales = _LEVEL_RATIO ** -np.arange(_LEVEL_COUNT)
    sizes = np.rint(np.outer(scales, image.shape[::-1])).astype(np.intp)
    sizes = sizes[sizes.min(axis=1) > 2 * _PATCH_RADIUS + 2]
    tops = np.cumsum(sizes[:, 1]) - sizes[:, 1]
    pyramid = np.zeros((sizes[:, 1].sum(), image.shape[1]), np.float32)
    level: NDArray = image.astype(np.float32)
    for top, (width, height) in zip(tops.tolist(), sizes.tolist(), strict=True):
        level = cv2.resize(level, (width, height), interpolation=cv2.INTER_LINEAR)
        pyramid[top : top + height, :width] = level
    return cv2.GaussianBlur(pyramid, (5, 5), _SMOOTHING_SIGMA), tops, sizes


def _compute_response(pyramid: NDArray) -> NDArray:
    """Return a response that peaks at blobs and saddle points, and is negative along edges."""
    xx, yy, xy = (cv2.Sobel(pyramid, -1, dx, dy) for dx, dy in ((2, 0), (0, 2), (1, 1)))
    squared_trace = np.square(xx + yy)
    return cv2.scaleAdd(squared_trace, -_EDGE_PENALTY, cv2.absdiff(xx * yy, xy * xy))


def _refine_peaks(response: NDArray, rows: NDArray, columns: NDArray) -> tuple[NDArray, NDArray]:
    """Return the subpixel x and y of each peak, from a parabola along each axis."""
    values, indices = response.ravel(), rows * response.shape[1] + columns
    strides = np.array([[1], [response.shape[1]]])
    before, after = values[indices - strides], values[indices + strides]
    shifts = (after - before) / (2 * (2 * values[indices] - before - after) + 1e-6)
    return columns + shifts[0], rows + shifts[1]


def _describe_patches(pyramid: NDArray, x: NDArray, y: NDArray) -> Keypoints:
    (x_offsets, y_offsets), basis, angular_orders, bit_columns = _build_basis()
    patches = cv2.remap(
        pyramid,
        x.astype(np.float32)[:, None] + x_offsets,
        y.astype(np.float32)[:, None] + y_offsets,
        cv2.INTER_LINEAR,
    )
    coefficients = (patches @ basis).view(np.complex64)
    # The first coefficient is the patch's mean gradient, which defines the orientation.
    axes = coefficients[:, 0] / np.maximum(np.abs(coefficients[:, 0]), 1e-6)
    phases = np.vander(axes.conj(), _MAX_ANGULAR_ORDER + 1, increasing=True)
    coefficients *= phases.take(angular_orders, axis=1)
    is_mirrored = coefficients[:, 1].imag < 0
    bits = (coefficients.view(np.float32) > 0).take(bit_columns, axis=1)
    bits ^= is_mirrored[:, None] & (bit_columns % 2 == 1)  # Conjugation negates imaginary parts.

    keypoints = np.empty(len(x), KEYPOINT_DTYPE)
    keypoints["descriptor"] = np.packbits(bits).view("<u8")
    keypoints["axis"], keypoints["is_mirrored"] = axes, is_mirrored
    return keypoints


@cache
def _build_basis() -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Build the circular harmonics on a disc, in order of increasing spatial frequency.

    Returns:
        The sample offsets, (2, P); the basis, float32 (P, 2 N), with interleaved real and
        imaginary parts; the N angular orders; and the 64 columns whose signs are the descriptor.
    """
    axis = np.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1)
    offsets = (axis + 1j * axis[:, None]).ravel()
    offsets = offsets[np.abs(offsets) < _PATCH_RADIUS + 0.5]
    points = offsets / (_PATCH_RADIUS + 1)
    # Orthogonalizing under a model of natural images' covariance decorrelates the bits. Its large
    # constant term makes all later functions insensitive to brightness.
    distances = np.abs(offsets - offsets[:, None]) / _CORRELATION_LENGTH
    covariance_factor = np.linalg.cholesky((1 + distances) * np.exp(-distances) + 1e4).T
    functions: dict[tuple[int, int], NDArray] = {}
    for order in range(_MAX_ANGULAR_ORDER + 1):
        windows = (1 - np.abs(points[:, None]) ** 2) ** np.arange(1, 8)
        polynomials = windows * points[:, None] ** order
        triangle = np.linalg.qr(covariance_factor @ polynomials, mode="r")
        orthogonal = polynomials @ np.linalg.inv(triangle) * np.diag(triangle)
        functions |= {(order, degree): column for degree, column in enumerate(orthogonal.T)}

    # The first two fix the orientation and the mirroring, and (0, 0) is the brightness.
    keys = [(1, 0), (2, 0)]
    keys += sorted(
        functions.keys() - {*keys, (0, 0)}, key=lambda key: (key[0] + _RADIAL_WEIGHT * key[1], key)
    )
    bit_columns = [2] + [
        2 * index + part
        for index, (order, _) in enumerate(keys[2:], 2)
        for part in range(2 if order else 1)
    ]
    del bit_columns[_DESCRIPTOR_BITS:]
    del keys[bit_columns[-1] // 2 + 1 :]
    basis = np.column_stack([functions[key] for key in keys]).astype(np.complex64)
    angular_orders = np.array([order for order, _ in keys])
    xy_offsets = np.array([offsets.real, offsets.imag], np.float32)
    return xy_offsets, basis.view(np.float32), angular_orders, np.array(bit_columns)
