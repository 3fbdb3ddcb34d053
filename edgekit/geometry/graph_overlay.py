"""Drawing of centerlines and their widths on an image."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from edgekit.errors import EdgekitError

# From narrow to wide. Saturated colors are distinct from both dark and bright gray backgrounds.
_COLOR_STOPS = np.array([(40, 90, 255), (0, 210, 220), (90, 220, 40), (255, 210, 0), (255, 40, 30)])
_LINE_COLOR = (255, 32, 32)  # For lines without widths.
_NODE_COLOR = (255, 0, 255)
_MIN_CENTERLINE_WIDTH = 4  # In pixels. The centerline would hide the color of a narrower line.


class GraphOverlay:
    """An RGB image on which the parts of a graph are drawn. Coordinates and widths are in pixels.

    Args:
        image: The background, as `Graph.draw_overlay` describes.
        size: Its expected (height, width).
        max_width: The width at the upper end of the color scale.
    """

    def __init__(self, image: ArrayLike | None, size: tuple[int, int], max_width: float) -> None:
        pixels = np.atleast_3d(np.zeros(size, np.uint8) if image is None else np.asarray(image))
        if pixels.shape not in [(*size, channel_count) for channel_count in (1, 3, 4)]:
            raise EdgekitError(
                f"`image` must have the graph's size {size} and 1, 3 or 4 channels, got shape "
                f"{pixels.shape}."
            )
        if pixels.dtype != np.uint8:
            pixels = np.nan_to_num(pixels.astype(np.float32)).clip(0)
            pixels = (pixels * (255 / max(pixels.max(), 1))).round().astype(np.uint8)
        self.image = Image.fromarray(np.broadcast_to(pixels[..., :3], (*size, 3)))
        self._draw, self._max_width = ImageDraw.Draw(self.image), max_width

    def draw_line(self, points: NDArray[np.float64], widths: NDArray[np.float64] | None) -> None:
        """Draw a line through `points` (N, 2), with `widths` (N,) or else one pixel wide."""
        centerline = points.round().ravel().tolist()
        if widths is None:
            self._draw.line(centerline, _LINE_COLOR)
            return
        tangents = np.gradient(points, axis=0)
        angles = np.arctan2(tangents[:, 1], tangents[:, 0])
        # Pillow includes a polygon's outline, which adds one pixel to its width.
        offsets = np.stack([-np.sin(angles), np.cos(angles)], 1) * (widths[:, None] - 1) / 2
        left, right = (points + offsets).round(), (points - offsets).round()
        polygons = np.hstack([left[:-1], left[1:], right[1:], right[:-1]]).tolist()
        colors = _compute_colors(widths[1:] / self._max_width).tolist()
        for polygon, color in zip(polygons, colors, strict=True):
            self._draw.polygon(polygon, tuple(color))
        if widths.mean() >= _MIN_CENTERLINE_WIDTH:
            self._draw.line(centerline, "black")

    def draw_node(self, center: Sequence[float]) -> None:
        """Mark the point `center` (x, y)."""
        self._draw.circle([round(value) for value in center], 1, _NODE_COLOR)

    def draw_legend(self, pixel_size: float, unit: str) -> None:
        """Draw the color scale in the lower left corner, unless the image is too small."""
        font_size = max(min(self.image.size) // 40, 10)
        margin, bar_width, bar_height = font_size // 2, 10 * font_size, font_size // 2
        top = self.image.height - font_size - bar_height - 3 * margin
        if self.image.width < 1.5 * bar_width or top < 0.75 * self.image.height:
            return
        self._draw.rectangle((0, top, bar_width + 2 * margin, self.image.height), "black")
        bar = _compute_colors(np.linspace(0, 1, bar_width))
        self.image.paste(Image.fromarray(np.tile(bar, (bar_height, 1, 1))), (margin, top + margin))
        # Pillow's default font has no micro sign.
        unit = unicodedata.normalize("NFKC", unit).replace("\N{GREEK SMALL LETTER MU}", "u")
        font, baseline = ImageFont.load_default(font_size), self.image.height - margin
        label = f"{self._max_width * pixel_size:.3g} {unit}".strip()
        self._draw.text((margin, baseline), "width 0", "white", font, "ls")
        self._draw.text((margin + bar_width, baseline), label, "white", font, "rs")


def _compute_colors(fractions: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Map `fractions` (N,) in [0, 1] to colors (N, 3)."""
    stops = np.linspace(0, 1, len(_COLOR_STOPS))
    channels = [np.interp(fractions, stops, channel) for channel in _COLOR_STOPS.T]
    return np.stack(channels, axis=1).round().astype(np.uint8)
