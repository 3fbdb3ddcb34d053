"""A mask with a subpixel outline, and distances to that outline by ray casting."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgekit.errors import EdgekitError
from edgekit.geometry.curves import Points
from edgekit.geometry.linking import fill_holes
from edgekit.ops.jit import kernel, leaf_kernel

_RAY_STEP = 0.8  # Below 1, so that a ray cannot skip a background gap of one pixel.
# The offset keeps the first ray, which bounds the others, from following an axis-aligned line.
_RADIAL_DIRECTIONS = np.exp(2j * np.pi * (np.arange(12) + 0.5) / 12)
# Rasterization splits the background between two lines that meet at an acute angle into holes of
# up to this area in pixels, and thinning would turn each of them into a loop.
_MAX_HOLE_AREA = 4


class Rays(NamedTuple):
    """The result of casting rays.

    Attributes:
        distances: The distance to the outline or the image border. 0 from a background point.
        is_clipped: Whether the ray reached the image border.
    """

    distances: NDArray[np.float64]
    is_clipped: NDArray[np.bool_]


@dataclass(frozen=True)
class Foreground:
    """The region in which the bilinear interpolation of `levels` is at least `cutoff`.

    Attributes:
        levels: C-contiguous uint8 (H, W).
        cutoff: The gray level of the outline.
        mask: bool (H, W), equal to `levels >= cutoff`.
    """

    levels: NDArray[np.uint8]
    cutoff: float
    mask: NDArray[np.bool_]

    @classmethod
    def from_array(cls, mask: ArrayLike, threshold: float) -> Self:
        """Interpret `mask` and `threshold` as `extract_graph` describes, and fill tiny holes."""
        if not 0 < threshold <= 1:
            raise EdgekitError(f"`threshold` must be in (0, 1], got {threshold}.")
        values = np.asarray(mask)
        if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
            raise EdgekitError(
                f"`mask` must be a non-empty numeric array of shape (H, W), got {values.dtype} of "
                f"shape {values.shape}. For a color image, pass one channel: mask[..., 0]."
            )
        if values.dtype.kind == "f":
            if not 0 <= values.min() <= values.max() <= 1:
                raise EdgekitError(
                    f"A float `mask` must be in [0, 1], got values from {values.min():g} to "
                    f"{values.max():g}. Rescale it, or pass a bool array such as `mask > 0`."
                )
            levels = (values * np.float32(255) + np.float32(0.5)).astype(np.uint8, order="C")
        elif values.dtype == np.uint8 and values.max() >= 128:
            levels = np.array(values, order="C")
        else:
            binary = fill_holes(values.astype(bool, copy=False), _MAX_HOLE_AREA)
            return cls(binary.view(np.uint8), 0.5, binary)
        filled = fill_holes(thresholded := levels >= 255 * threshold, _MAX_HOLE_AREA)
        levels[filled != thresholded] = 255
        return cls(levels, 255.0 * threshold, filled)

    def add_pixels(self, pixels: NDArray[np.bool_]) -> Self:
        """Return the union of the foreground and `pixels` (H, W)."""
        mask, levels = fill_holes(self.mask | pixels, _MAX_HOLE_AREA), self.levels.copy()
        levels[pixels | (mask != self.mask)] = levels.max()
        return type(self)(levels, self.cutoff, mask)

    def cast_rays(self, origins: Points, directions: ArrayLike, limits: ArrayLike = np.inf) -> Rays:
        """Follow rays until they leave the foreground. The arguments are broadcast together.

        Args:
            origins: The start points.
            directions: Complex unit vectors.
            limits: The maximum distances.
        """
        shape = np.broadcast(origins, directions, limits).shape
        distances, is_clipped = _cast_rays(
            self.levels,
            self.cutoff,
            np.full(shape, origins, complex).ravel(),
            np.full(shape, directions, complex).ravel(),
            np.full(shape, limits, float).ravel(),
        )
        return Rays(distances.reshape(shape), is_clipped.reshape(shape))

    def measure_radii(self, centers: Points) -> NDArray[np.float64]:
        """Return the radius of the inscribed disc at each of `centers` (N,), from 12 rays."""
        return _measure_radii(self.levels, self.cutoff, centers)


@kernel
def _cast_rays(
    levels: NDArray[np.uint8], cutoff: float, origins: Points, directions: Points, limits: NDArray
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    distances, is_clipped = np.empty(len(origins)), np.empty(len(origins), np.bool_)
    for index in range(len(origins)):
        distances[index], is_clipped[index] = _cast_ray(
            levels, cutoff, origins[index], directions[index], limits[index]
        )
    return distances, is_clipped


@kernel
def _measure_radii(levels: NDArray[np.uint8], cutoff: float, centers: Points) -> NDArray:
    radii = np.empty(len(centers))
    for index, center in enumerate(centers):
        radius = np.inf
        for direction in _RADIAL_DIRECTIONS:
            radius = _cast_ray(levels, cutoff, center, direction, radius)[0]
        radii[index] = radius
    return radii


@leaf_kernel
def _cast_ray(
    levels: NDArray[np.uint8], cutoff: float, origin: complex, direction: complex, limit: float
) -> tuple[float, bool]:
    height, width = levels.shape
    x, y, dx, dy = origin.real, origin.imag, direction.real, direction.imag
    if not (limit > 0 and -0.5 <= x <= width - 0.5 and -0.5 <= y <= height - 0.5):
        return 0.0, False
    distance, inner = 0.0, _interpolate(levels, x, y)
    if inner < cutoff:
        return 0.0, False
    border_distance = min(
        (width - 0.5 - x if dx > 0 else x + 0.5) / abs(dx) if dx else np.inf,
        (height - 0.5 - y if dy > 0 else y + 0.5) / abs(dy) if dy else np.inf,
    )
    stop = min(limit, border_distance)
    while distance < stop:
        following = min(distance + _RAY_STEP, stop)
        outer = _interpolate(levels, x + following * dx, y + following * dy)
        if outer < cutoff:
            # The profile is not linear over a whole step, so it is bisected first.
            middle = (distance + following) / 2
            value = _interpolate(levels, x + middle * dx, y + middle * dy)
            if value < cutoff:
                following, outer = middle, value
            else:
                distance, inner = middle, value
            return distance + (following - distance) * (inner - cutoff) / (inner - outer), False
        distance, inner = following, outer
    return stop, border_distance < limit


@leaf_kernel
def _interpolate(levels: NDArray[np.uint8], x: float, y: float) -> float:
    height, width = levels.shape
    x, y = min(max(x, 0.0), width - 1.0), min(max(y, 0.0), height - 1.0)
    # Unsigned indices skip numba's wraparound check.
    left, top = np.uint32(x), np.uint32(y)
    right, bottom = np.uint32(min(left + 1, width - 1)), np.uint32(min(top + 1, height - 1))
    x_fraction, y_fraction = x - left, y - top
    upper = levels[top, left] * (1 - x_fraction) + levels[top, right] * x_fraction
    lower = levels[bottom, left] * (1 - x_fraction) + levels[bottom, right] * x_fraction
    return upper + (lower - upper) * y_fraction
