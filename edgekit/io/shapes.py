"""The types and the polygon rasterization that all vector annotation formats share."""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.config.class_names import normalize_class_name
from edgekit.errors import EdgekitError

type ClassName = int | str
type Polygon = NDArray[np.float64]
"""(N, 2) vertices as (x, y). The pixel at row 0 and column 0 spans (0, 0) to (1, 1)."""

MAX_ANNOTATION_BYTES = 1_000_000_000
MAX_COORDINATE = 1e6

_INTEGER_TOLERANCE = 0.05  # pixels; allows for rounding in normalized coordinates
_MAX_TIP_PIXELS = 3  # An acute corner of an ordinary polygon loses at most this many pixels.


class ShapeMap(NamedTuple):
    """The rasterized objects of one image."""

    ids: NDArray[np.int32]
    """(H, W): the object at each pixel, counted from 1, or 0 for background."""
    ids_by_class: dict[ClassName, tuple[int, ...]]
    crowd_ids: tuple[int, ...] = ()
    """The regions that contain several objects, which are not annotated individually."""


class ClassSelection(NamedTuple):
    """The classes that the user lists, which decide how bounding boxes are treated."""

    selected: tuple[ClassName, ...] = ()
    ignored: tuple[ClassName, ...] = ()

    def should_draw_box(self, class_name: ClassName, source: object) -> bool:
        """Return whether a box of this class is drawn as a rectangle, or else skipped.

        Raises:
            EdgekitError: No classes are selected. The message names `source`.
        """
        if normalize_class_name(str(class_name)) in map(str, (*self.selected, *self.ignored)):
            return True
        if self.selected:
            return False
        raise EdgekitError(
            f"{source} has a bounding box of class {class_name}, which does not give the object's "
            "outline. Export polygons or masks, or list the classes to read in "
            "data.encoding.classes, or for `edgekit eval` in --encoding classes=. Boxes of a "
            "listed class are then read as rectangles."
        )


@dataclass(frozen=True, eq=False)
class AnnotatedImage(ABC):
    """One image's entry in a file that annotates many images."""

    path: Path
    """The annotation file."""
    file_name: Path
    """The image, as the annotation file names it."""
    size: tuple[int, int]
    """(height, width)."""

    def __str__(self) -> str:
        return f"{self.path} (its entry for {self.file_name})"

    @property
    def subset(self) -> str | None:
        """The subset that distinguishes this image from others of the same name."""
        return None

    @abstractmethod
    def rasterize(self, selection: ClassSelection) -> ShapeMap:
        """Draw the objects, or raise an `EdgekitError` if one is invalid."""


def group_ids_by_class(names: Iterable[Iterable[ClassName]]) -> dict[ClassName, tuple[int, ...]]:
    """Invert `names`, which lists the class names of each object in the order of the ids."""
    ids_by_class = defaultdict(list)
    for object_id, object_names in enumerate(names, 1):
        for name in dict.fromkeys(map(normalize_class_name, object_names)):
            ids_by_class[name].append(object_id)
    return {name: tuple(ids) for name, ids in ids_by_class.items()}


def detect_traced_contours(polygons: Iterable[Polygon]) -> bool:
    """Detect polygons that were traced from a mask with thin lines, as by `cv2.findContours`.

    Their vertices are pixel indices, not pixel corners, so a line one pixel wide has no area. All
    their edges are horizontal, vertical or diagonal, and the contour reverses at a line's end.
    """
    has_reversal = False
    for polygon in polygons:
        vertices = np.rint(polygon)
        if np.abs(polygon - vertices).max() > _INTEGER_TOLERANCE:
            return False
        edges = np.roll(vertices, -1, axis=0) - vertices
        edges = edges[edges.any(axis=1)]
        dx, dy = np.abs(edges).T
        if ((dx != dy) & (dx > 0) & (dy > 0)).any():
            return False
        directions = np.sign(edges)
        has_reversal |= bool((directions == -np.roll(directions, 1, axis=0)).all(axis=1).any())
    return has_reversal


def fill_polygons(
    polygons: Sequence[Polygon], size: tuple[int, int], is_traced: bool = False
) -> NDArray[np.bool_]:
    """Rasterize one object as pycocotools does, but keep parts that are thinner than a pixel.

    Args:
        polygons: The parts of the object.
        size: The (height, width) of the result.
        is_traced: The result of `detect_traced_contours`. If True, boundary pixels are included.

    Returns:
        A bool mask (H, W).
    """
    import cv2
    from pycocotools import mask as coco_mask

    if is_traced or not polygons:
        mask = np.zeros(size, np.uint8)
        for polygon in polygons:
            cv2.fillPoly(mask, [np.rint(polygon).astype(np.int32)], 1)
        return mask.view(bool)
    # pycocotools would interpret a polygon of two vertices as a box.
    coordinates = [np.resize(polygon, max(polygon.size, 6)).tolist() for polygon in polygons]
    filled = decode_run_lengths(coco_mask.merge(coco_mask.frPyObjects(coordinates, *size)))
    for polygon in polygons:
        _draw_thin_parts(filled, polygon)
    return filled


def decode_run_lengths(run_lengths: Any) -> NDArray[np.bool_]:
    """Decode a compressed COCO run-length encoding to a bool mask (H, W)."""
    from pycocotools import mask as coco_mask

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return coco_mask.decode(run_lengths).view(bool)


def _draw_thin_parts(mask: NDArray[np.bool_], polygon: Polygon) -> None:
    """If filling lost a part of the polygon, add the boundary of its thin parts to `mask`."""
    import cv2

    vertices = np.floor(polygon + _INTEGER_TOLERANCE).astype(np.int32)
    origin = (vertices.min(axis=0) - 1).clip(0)
    right, bottom = (vertices.max(axis=0) + 2).clip(0)
    window = mask[origin[1] : bottom, origin[0] : right]
    if not window.size:
        return
    boundary = np.zeros(window.shape, np.uint8)
    cv2.polylines(boundary, [vertices - origin], True, 1)
    kernel = np.ones((3, 3), np.uint8)
    filled = window.astype(np.uint8, order="C")
    missing_count = np.count_nonzero(boundary > cv2.dilate(filled, kernel))
    if missing_count > _MAX_TIP_PIXELS or not filled.any():
        wide_parts = cv2.morphologyEx(filled, cv2.MORPH_OPEN, kernel)
        thin_boundary = (boundary > cv2.dilate(wide_parts, kernel)).view(np.uint8)
        window |= np.logical_and(boundary, cv2.dilate(thin_boundary, kernel))
