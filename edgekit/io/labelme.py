"""LabelMe annotations, which have one JSON file per image."""

import base64
import io
import math
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import Field, PositiveInt

from edgekit.errors import EdgekitError
from edgekit.io.image_files import check_size
from edgekit.io.json_records import Coordinate, Record
from edgekit.io.pillow import open_image, wrap_decoder_errors
from edgekit.io.shapes import ShapeMap, group_ids_by_class

_BACKGROUND_LABEL = "_background_"


class _Shape(Record):
    label: str
    points: Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=1)]
    shape_type: (
        Literal["polygon", "rectangle", "oriented_rectangle", "circle", "mask"]
        | Literal["line", "linestrip", "point", "points"]
        | None
    ) = None
    group_id: int | None = None
    mask: str | None = None


class _Document(Record):
    shapes: list[_Shape]
    imageHeight: PositiveInt | None = None
    imageWidth: PositiveInt | None = None
    imageData: str | None = None


def rasterize_labelme(data: Any, path: Path) -> ShapeMap:
    """Draw the shapes in `data`, the parsed JSON of the file `path`.

    Shapes with the same label and `group_id` form one object. Lines are one pixel wide.

    Raises:
        EdgekitError: The data does not match the schema, or has no usable image size.
    """
    document = _Document.from_json_data(data, path, "LabelMe")
    if document.imageWidth and document.imageHeight:
        size = document.imageWidth, document.imageHeight
    elif document.imageData:
        with wrap_decoder_errors(path), _open_embedded_image(document.imageData, path) as image:
            size = image.size
    else:
        raise EdgekitError(f"{path} has no `imageHeight` and `imageWidth`. Save it again.")
    check_size(path, math.prod(size))
    canvas = Image.new("I", size)
    object_ids: dict[tuple[str, object], int] = {}
    for index, shape in enumerate(document.shapes):
        group = ("ungrouped", index) if shape.group_id is None else shape.group_id
        object_id = object_ids.setdefault((shape.label, group), len(object_ids) + 1)
        with wrap_decoder_errors(path):
            _draw_shape(canvas, shape, 0 if shape.label == _BACKGROUND_LABEL else object_id, path)
    return ShapeMap(np.array(canvas), group_ids_by_class((label,) for label, _ in object_ids))


def _draw_shape(canvas: Image.Image, shape: _Shape, object_id: int, path: Path) -> None:
    draw, points = ImageDraw.Draw(canvas), shape.points
    x, y = points[0]
    if shape.shape_type == "mask" and shape.mask:
        with _open_embedded_image(shape.mask, path) as image:
            mask = image.convert("L").point(lambda level: 255 * (level > 0))
        canvas.paste(object_id, (int(x), int(y)), mask.convert("1"))
    elif shape.shape_type in ("point", "points") or len(points) == 1:
        draw.point(points, object_id)
    elif shape.shape_type in ("line", "linestrip"):
        draw.line(points, object_id)
    elif shape.shape_type == "rectangle":
        corners = np.array(points)
        draw.rectangle([*corners.min(axis=0), *corners.max(axis=0)], object_id)
    elif shape.shape_type == "circle":
        radius = math.dist(points[0], points[-1])
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], object_id)
    else:
        draw.polygon(points, object_id, object_id)


def _open_embedded_image(base64_text: str, path: Path) -> AbstractContextManager[Image.Image]:
    return open_image(io.BytesIO(base64.b64decode(base64_text)), path)
