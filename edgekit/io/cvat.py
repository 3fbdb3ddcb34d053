"""CVAT annotations in the XML format "CVAT for images 1.1"."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import override
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from numpy.typing import NDArray

from edgekit._utils.paths import parse_user_path
from edgekit.errors import EdgekitError
from edgekit.io.image_files import check_size
from edgekit.io.shapes import (
    MAX_COORDINATE,
    AnnotatedImage,
    ClassSelection,
    Polygon,
    ShapeMap,
    fill_polygons,
    group_ids_by_class,
)

_BACKGROUND_LABEL = "background"
_LINE_TAGS = ("polyline", "points")
_REGION_TAGS = ("polygon", "mask", "ellipse", "box")
_ELLIPSE_VERTEX_COUNT = 360


@dataclass(frozen=True, eq=False)
class CvatImage(AnnotatedImage):
    """The annotations of one image in a CVAT file."""

    element: Element
    has_ambiguous_name: bool

    @property
    @override
    def subset(self) -> str | None:
        return self.element.get("subset") if self.has_ambiguous_name else None

    @override
    def rasterize(self, selection: ClassSelection) -> ShapeMap:
        check_size(self, math.prod(self.size))
        shapes = [shape for shape in self.element if self._is_drawn(shape, selection)]
        ids = np.zeros(self.size, np.int32)
        object_ids: dict[tuple[str, object], int] = {}
        try:
            shapes.sort(key=_get_drawing_order)
            for index, shape in enumerate(shapes):
                label, group = shape.attrib["label"], shape.get("group_id", "0")
                key = label, index if group == "0" else group
                object_id = object_ids.setdefault(key, len(object_ids) + 1)
                ids[_draw_shape(shape, self.size)] = 0 if label == _BACKGROUND_LABEL else object_id
        except (KeyError, ValueError) as error:
            reason = f"no attribute {error}" if isinstance(error, KeyError) else error
            raise EdgekitError(
                f"{self} has an invalid shape ({reason}). Export it again."
            ) from None
        return ShapeMap(ids, group_ids_by_class((label,) for label, _ in object_ids))

    def _is_drawn(self, shape: Element, selection: ClassSelection) -> bool:
        label = shape.get("label", "")
        if shape.tag == "box":
            return selection.should_draw_box(label, self)
        if shape.tag in (*_LINE_TAGS, *_REGION_TAGS):
            return True
        is_unselected = selection.selected and label not in map(str, selection.selected)
        if shape.tag == "tag" or is_unselected:  # A tag classifies the image and has no geometry.
            return False
        raise EdgekitError(
            f"{self} has a <{shape.tag}> of class {label}, which is not supported. List the other "
            "classes in data.encoding.classes, or for `edgekit eval` in --encoding classes=."
        )


def parse_cvat(root: Element, path: Path) -> list[CvatImage]:
    """Convert `root`, the `<annotations>` element of the file `path`, to an entry per image.

    Raises:
        EdgekitError: The file has video tracks, or an image without a name or a valid size.
    """
    if root.find("track") is not None:
        raise EdgekitError(
            f'{path} has tracks, in the format "CVAT for video", which is not supported. Export '
            'the task as "CVAT for images 1.1".'
        )
    elements = root.findall("image")
    name_counts = Counter(element.get("name") for element in elements)
    images = []
    for number, element in enumerate(elements, 1):
        name, height, width = (element.get(key, "").strip() for key in ("name", "height", "width"))
        if not (name and all(text.isdecimal() and int(text[:12]) for text in (height, width))):
            raise EdgekitError(
                f"{path}: <image> number {number} needs a `name` and a positive integer `height` "
                f"and `width`, but has {name!r}, {height!r} and {width!r}. Export it again."
            )
        is_ambiguous = name_counts[name] > 1
        file_name = Path(element.get("subset", "") if is_ambiguous else "", parse_user_path(name))
        size = int(height[:12]), int(width[:12])
        images.append(CvatImage(path, file_name, size, element, is_ambiguous))
    return images


def _get_drawing_order(shape: Element) -> tuple[bool, bool, int]:
    """Order boxes first and lines last, so that a region never hides a line."""
    return shape.tag != "box", shape.tag in _LINE_TAGS, int(shape.get("z_order", "0"))


def _draw_shape(shape: Element, size: tuple[int, int]) -> NDArray[np.bool_]:
    if shape.tag == "mask":
        return _decode_mask(shape, size)
    vertices = _get_vertices(shape)
    if not (np.abs(vertices) <= MAX_COORDINATE).all():
        raise ValueError(f"a coordinate of a <{shape.tag}> is not within {MAX_COORDINATE:,.0f}")
    if shape.tag in _REGION_TAGS:
        return fill_polygons([vertices], size)
    # CVAT clips to the image's far borders, which lie just outside the last row and column.
    pixels = (np.floor(vertices) - (vertices == size[::-1])).astype(np.int32)
    is_line = shape.tag == "polyline" and len(pixels) > 1
    mask = np.zeros(size, np.uint8)
    cv2.polylines(mask, [pixels] if is_line else list(pixels[:, None].repeat(2, axis=1)), False, 1)
    return mask.view(bool)


def _get_vertices(shape: Element) -> Polygon:
    if shape.tag == "box":
        left, top, right, bottom = (
            float(shape.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")
        )
        vertices = np.array([(left, top), (right, top), (right, bottom), (left, bottom)])
    elif shape.tag == "ellipse":
        x, y, x_radius, y_radius = (float(shape.attrib[key]) for key in ("cx", "cy", "rx", "ry"))
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
        vertices = np.column_stack([x + x_radius * np.cos(angles), y + y_radius * np.sin(angles)])
    else:
        pairs = (point.split(",") for point in shape.attrib["points"].strip("; ").split(";"))
        return np.array([(float(x), float(y)) for x, y in pairs])
    angle = math.radians(float(shape.get("rotation", "0")))  # clockwise, around the center
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    center = vertices.mean(axis=0)
    return (vertices - center) @ rotation + center


def _decode_mask(shape: Element, size: tuple[int, int]) -> NDArray[np.bool_]:
    """Decode the row-major run lengths, which cover the mask's bounding box."""
    keys = "left", "top", "width", "height"
    left, top, width, height = (int(shape.attrib[key]) for key in keys)
    counts = [int(count) for count in shape.attrib["rle"].split(",")]
    is_inside = 0 <= left < size[1] and 0 <= top < size[0]
    is_bounded = 0 < width <= size[1] + 1 and 0 < height <= size[0] + 1
    if not (is_inside and is_bounded) or min(counts) < 0 or sum(counts) != width * height:
        raise ValueError("the run lengths of a <mask> do not fit its box or the image")
    patch = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
    mask = np.zeros(size, bool)
    window = mask[top : top + height, left : left + width]
    window[:] = patch[: window.shape[0], : window.shape[1]]
    return mask
