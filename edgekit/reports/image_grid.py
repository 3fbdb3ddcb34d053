"""Layout of images and maps in a grid."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from edgekit.images import RGB, Map

_PADDING = 4
_CAPTION_HEIGHT = 22
_MIN_PANEL_SIZE, _MAX_PANEL_SIZE = 256, 1280


def make_image_grid(rows: Sequence[Sequence[RGB | Map]], captions: Sequence[str] = ()) -> RGB:
    """Arrange images in a grid on a white background.

    Args:
        rows: uint8 (H, W, 3) images or (H, W) maps of any sizes, by row and column.
        captions: The text above each column.

    Returns:
        uint8 (H, W, 3).
    """
    panels = [[_make_panel(pixels) for pixels in row] for row in rows]
    column_width = max(panel.width for row in panels for panel in row) + _PADDING
    row_heights = [max(panel.height for panel in row) + _PADDING for row in panels]
    top = _CAPTION_HEIGHT if captions else _PADDING
    size = column_width * max(map(len, panels)) + _PADDING, top + sum(row_heights)
    grid = Image.new("RGB", size, "white")
    for column, caption in enumerate(captions):
        position = _PADDING + column * column_width, 2
        ImageDraw.Draw(grid).text(position, caption, "black", font_size=15)
    for row, row_height in zip(panels, row_heights, strict=True):
        for column, panel in enumerate(row):
            grid.paste(panel, (_PADDING + column * column_width, top))
        top += row_height
    return np.array(grid)


def _make_panel(pixels: RGB | Map) -> Image.Image:
    """Upscale a small image by an integer factor, keeping pixels square; downscale a large one."""
    image = Image.fromarray(pixels).convert("RGB")
    factor = max(_MIN_PANEL_SIZE // max(image.size), 1)
    image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
    image.thumbnail((_MAX_PANEL_SIZE, _MAX_PANEL_SIZE))
    return image
