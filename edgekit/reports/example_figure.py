"""A qualitative figure: one row for each image and one column for each method."""

import io
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from edgekit.images import RGB, Map, quantize
from edgekit.images.overlay import Overlay
from edgekit.labels import Labels
from edgekit.reports.image_grid import make_image_grid

_LEGEND_FONT_SIZE = 15
_LEGEND_ROW_HEIGHT = 22


def render_example_figure(
    images: Sequence[RGB],
    labels: Sequence[Labels],
    predictions: Mapping[str, Sequence[Map]],
    invert: bool,
    class_names: Sequence[str] = (),
) -> bytes:
    """Render each image beside its labels and each method's prediction.

    Args:
        images: uint8 (H, W, 3) images.
        labels: Each image's bool (A, H, W) labels, or an empty sequence to omit that column.
        predictions: Each image's uint8 (H, W) prediction, by method name.
        invert: Whether to draw labels and predictions dark on white.
        class_names: If given, labels and predictions have a leading axis of these classes. Each is
            drawn in its color of an overlay, which a legend names.

    Returns:
        The contents of a PNG file.
    """
    # The square root keeps a single annotator's pixels visible.
    vote_maps = [quantize(np.sqrt(image_labels.mean(axis=-3))) for image_labels in labels]
    columns = [*([("labels", vote_maps)] if labels else []), *predictions.items()]
    colors = np.array(Overlay().resolve_colors(len(class_names)))

    def render_panel(maps: Map) -> RGB | Map:
        if class_names:
            return _render_class_maps(maps, colors, background=255 if invert else 0)
        return 255 - maps if invert else maps

    rows = [
        [image, *(render_panel(maps[index]) for _, maps in columns)]
        for index, image in enumerate(images)
    ]
    buffer = io.BytesIO()
    grid = make_image_grid(rows, ["image", *(caption for caption, _ in columns)])
    if class_names:
        grid = np.vstack([grid, _render_legend(class_names, colors, grid.shape[1])])
    Image.fromarray(grid).save(buffer, "PNG")
    return buffer.getvalue()


def _render_class_maps(maps: Map, colors: NDArray, background: int) -> RGB:
    """Give each pixel of `maps` (K, H, W) the color of its strongest class, at that strength."""
    opacity = maps.max(axis=0)[..., None] / 255
    pixel_colors = colors[maps.argmax(axis=0)]
    return np.rint(background + opacity * (pixel_colors - background)).astype(np.uint8)


def _render_legend(class_names: Sequence[str], colors: NDArray, width: int) -> RGB:
    from matplotlib.font_manager import findfont

    font = ImageFont.truetype(findfont("DejaVu Sans"), _LEGEND_FONT_SIZE)  # The curves' font.
    entry_width = round(max(map(font.getlength, class_names))) + 2 * _LEGEND_ROW_HEIGHT
    column_count = max(width // entry_width, 1)
    row_count = math.ceil(len(class_names) / column_count)
    legend = Image.new("RGB", (width, row_count * _LEGEND_ROW_HEIGHT), "white")
    drawing = ImageDraw.Draw(legend)
    for index, (name, color) in enumerate(zip(class_names, colors.tolist(), strict=True)):
        row, column = divmod(index, column_count)
        left, top = column * entry_width, row * _LEGEND_ROW_HEIGHT
        drawing.rectangle((left + 4, top + 4, left + 17, top + 17), tuple(color))
        drawing.text((left + _LEGEND_ROW_HEIGHT, top + 2), name, "black", font)
    return np.array(legend)
