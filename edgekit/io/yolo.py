"""YOLO segmentation labels: one text file per image, with one normalized polygon per line."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.io.image_files import ImageFile
from edgekit.io.shapes import (
    MAX_ANNOTATION_BYTES,
    ClassSelection,
    Polygon,
    ShapeMap,
    detect_traced_contours,
    fill_polygons,
    group_ids_by_class,
)

_FIRST_ROW = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:$|\d+(?:\.0*)?(?:[ \t]+-?[\d.][\d.eE+-]*){4})")
_MAX_OVERSHOOT = 0.5  # Annotation tools allow vertices slightly outside the image.
_BOX_CORNER_OFFSETS = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


@dataclass(frozen=True)
class YoloLabel:
    """A YOLO label file, with the image or map whose size its coordinates are relative to."""

    path: Path
    image: ImageFile

    def __str__(self) -> str:
        return str(self.path)


def is_yolo_file(path: Path) -> bool:
    """Return whether a text file is empty or starts with a YOLO row, unlike `classes.txt`."""
    try:
        with path.open("rb") as stream:
            return bool(_FIRST_ROW.match(stream.read(256)))
    except OSError:
        return False


def rasterize_yolo(path: Path, size: tuple[int, int], selection: ClassSelection) -> ShapeMap:
    """Draw the objects of a YOLO label file. An empty file has no objects.

    Args:
        path: A text file with rows of `class x1 y1 x2 y2 ...`, with coordinates in [0, 1].
        size: The (height, width) of the image.
        selection: Decides how rows of `class x y width height`, which are boxes, are treated.

    Raises:
        EdgekitError: A row is invalid, or is a box while no classes are selected.
    """
    objects: list[tuple[int, Polygon]] = []
    for line_number, line in enumerate(read_text(path, MAX_ANNOTATION_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        class_id, points = _parse_row(line, location)
        if len(points) == 2:
            if not selection.should_draw_box(class_id, f"{location},"):
                continue
            points = points[0] + points[1] * _BOX_CORNER_OFFSETS
        objects.append((class_id, points * size[::-1]))

    objects.sort(key=lambda item: -_compute_area(item[1]))  # Small objects must stay visible.
    is_traced = detect_traced_contours(polygon for _, polygon in objects)
    ids = np.zeros(size, np.int32)
    for object_id, (_, polygon) in enumerate(objects, 1):
        ids[fill_polygons([polygon], size, is_traced)] = object_id
    return ShapeMap(ids, group_ids_by_class((class_id,) for class_id, _ in objects))


def _parse_row(line: str, location: str) -> tuple[int, Polygon]:
    try:
        class_id, *coordinates = map(float, line.split())
    except ValueError:
        class_id, coordinates = -1.0, []
    if class_id < 0 or not class_id.is_integer() or len(coordinates) < 4 or len(coordinates) % 2:
        raise EdgekitError(
            f"{location}: expected a YOLO polygon, `class x1 y1 x2 y2 ...` separated by spaces, "
            f"but found {line.strip()[:80]!r}. Keypoints and confidence columns are not supported."
        )
    points = np.reshape(coordinates, (-1, 2))
    if not (is_inside := np.abs(points - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
        raise EdgekitError(
            f"{location}: YOLO coordinates are fractions from 0 to 1, but found "
            f"{points[~is_inside][0]:g}. Divide x by the image's width and y by its height."
        )
    return int(class_id), points


def _compute_area(polygon: Polygon) -> float:
    x, y = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
