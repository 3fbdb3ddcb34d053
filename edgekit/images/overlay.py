"""Drawing lines and regions on an image, so that they are visible on any background."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from edgekit.errors import EdgekitError
from edgekit.images.channels import convert_to_display

type Color = str | Sequence[int]
"""A CSS color such as "cyan" or "#00ffff", or red, green and blue from 0 to 255."""
type _RGBColor = tuple[int, ...]

DEFAULT_COLOR = (255, 32, 32)
MAX_LINE_WIDTH = 100

_PIXELS_PER_LINE_WIDTH = 1000  # A line of the default width survives downscaling to a screen.
_FILL_OPACITY = 0.4
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # As a step in hue, it separates any number of classes.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
# The halo is opaque up to the first distance between two colors, and absent from the second on.
_HALO_COLOR_DISTANCES = (60, 120)


@dataclass(frozen=True)
class Overlay:
    """The appearance of lines on an image.

    Where the image resembles a line's color, the line gets a black or white halo.

    Attributes:
        color: One color, or a sequence with one for each class. By default the first class is red,
            and each further class has another hue.
        width: The lines' width in pixels. By default, a thousandth of the image's longer side.
    """

    color: Color | Sequence[Color] | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        self._parse_colors()
        width = self.width
        if width is not None and not (isinstance(width, Integral) and 1 <= width <= MAX_LINE_WIDTH):
            raise EdgekitError(
                f"`width` must be an integer from 1 to {MAX_LINE_WIDTH} pixels, got {width!r}."
            )

    def resolve_colors(self, class_count: int) -> list[_RGBColor]:
        """Return the RGB color of each class.

        Raises:
            EdgekitError: If `color` has several colors, but not `class_count` of them.
        """
        colors = self._parse_colors()
        if not colors:
            return [DEFAULT_COLOR, *map(_generate_color, range(1, class_count))]
        if len(colors) not in (1, class_count):
            raise EdgekitError(
                f"`color` has {len(colors)} colors, but the model has {class_count} output maps. "
                "Give one color, or one for each class."
            )
        return colors * class_count if len(colors) == 1 else colors

    def draw(
        self,
        image: NDArray[np.uint8],
        opacity: NDArray[np.uint8],
        fill_mask: NDArray[np.bool_] | None = None,
    ) -> NDArray[np.uint8]:
        """Draw on a copy of `image`.

        Args:
            image: (H, W, C). With fewer than three bands the first is shown in gray, and with more
                the first three are shown.
            opacity: The lines, from 0 to 255: (H, W), or (K, H, W) for K classes.
            fill_mask: The regions to tint, with the shape of `opacity`.

        Returns:
            uint8 RGB (H, W, 3).
        """
        size = image.shape[:2]
        canvas = convert_to_display(image).copy()
        pixels, planes = canvas.reshape(-1, 3), opacity.reshape(-1, *size)
        colors = self.resolve_colors(len(planes))
        width = self.width or max(round(max(size) / _PIXELS_PER_LINE_WIDTH), 1)
        if fill_mask is not None:
            for mask, color in zip(fill_mask.reshape(len(planes), -1), colors, strict=True):
                _blend_pixels(pixels, np.flatnonzero(mask), color, _FILL_OPACITY)
        layers = [
            (plane, color) for plane, color in zip(planes, colors, strict=True) if plane.any()
        ]
        # All halos come first, so that none covers the line of another class.
        for plane, color in layers:
            _draw_halo(pixels, _dilate(plane, width + 2 * max(width // 3, 1)), color)
        for plane, color in layers:
            indices, alpha = _select_visible_pixels(_dilate(plane, width))
            _blend_pixels(pixels, indices, color, alpha)
        return canvas

    def _parse_colors(self) -> list[_RGBColor]:
        if self.color is None:
            return []
        colors = self.color
        is_sequence = isinstance(colors, list | tuple | np.ndarray) and len(colors) > 0
        if is_sequence and isinstance(colors[0], str | list | tuple | np.ndarray):
            return list(map(_parse_color, colors))
        return [_parse_color(colors)]


def _parse_color(color: object) -> _RGBColor:
    try:
        if isinstance(color, str):
            is_triple = "," in color and "(" not in color  # As typed on the command line.
            values = np.array(ImageColor.getrgb(f"rgb({color})" if is_triple else color.strip()))
        else:
            values = np.asarray(color)
        if values.shape == (3,) and values.dtype.kind in "iu" and (values >> 8 == 0).all():
            return tuple(values.tolist())
    except ValueError:
        pass
    raise EdgekitError(
        "`color` must be a name such as 'cyan', a code such as '#00ffff', or three integers from 0 "
        f"to 255, got {color!r:.80}."
    )


def _generate_color(class_index: int) -> _RGBColor:
    hue = class_index * _GOLDEN_RATIO % 1
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.875, 1))


def _dilate(plane: NDArray[np.uint8], diameter: int) -> NDArray[np.uint8]:
    if diameter == 1:
        return plane
    import cv2

    offsets = np.arange(diameter) - (diameter - 1) / 2
    disk = np.hypot(offsets[:, None], offsets) <= diameter / 2
    return np.asarray(cv2.dilate(plane, disk.view(np.uint8)), np.uint8)


def _select_visible_pixels(plane: NDArray[np.uint8]) -> tuple[NDArray[np.intp], NDArray]:
    """Return the flat indices (N,) of the nonzero pixels, and their opacity (N, 1) in [0, 1]."""
    indices = np.flatnonzero(plane > 0)
    return indices, plane.take(indices)[:, None] / np.float32(255)


def _draw_halo(pixels: NDArray[np.uint8], plane: NDArray[np.uint8], color: _RGBColor) -> None:
    indices, alpha = _select_visible_pixels(plane)
    differences = pixels.take(indices, axis=0) - np.array(color, np.float32)
    distances = np.sqrt(np.einsum("ij,ij->i", differences, differences))
    is_similar = distances < _HALO_COLOR_DISTANCES[1]
    similarity = np.interp(distances[is_similar], _HALO_COLOR_DISTANCES, (1, 0))[:, None]
    halo_color = (0,) * 3 if _LUMA_WEIGHTS @ color > 127 else (255,) * 3
    _blend_pixels(pixels, indices[is_similar], halo_color, alpha[is_similar] * similarity)


def _blend_pixels(
    pixels: NDArray[np.uint8], indices: NDArray[np.intp], color: _RGBColor, alpha: NDArray | float
) -> None:
    """Blend `color` into the rows `indices` of `pixels` (N, 3), in place."""
    background = pixels.take(indices, axis=0)
    pixels[indices] = background + alpha * (np.array(color, np.float32) - background) + 0.5
