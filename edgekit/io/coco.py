"""COCO instance annotations: polygons and run-length encodings."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from edgekit._utils.paths import parse_user_path
from edgekit.errors import EdgekitError
from edgekit.io.image_files import check_size
from edgekit.io.json_records import Coordinate, Record
from edgekit.io.shapes import (
    AnnotatedImage,
    ClassSelection,
    Polygon,
    ShapeMap,
    detect_traced_contours,
    fill_polygons,
    group_ids_by_class,
)

_MAX_COUNT_CHARACTERS = 7  # 35 bits, which hold any run in an image within the size limit


class _RunLengths(Record):
    size: tuple[PositiveInt, PositiveInt]
    counts: list[NonNegativeInt] | Annotated[str, Field(pattern="^[0-o]*[0-O]$")]


class _Annotation(Record):
    image_id: str
    category_id: int = 1
    iscrowd: bool | None = None
    segmentation: list[list[Coordinate]] | _RunLengths = Field(default_factory=list)

    def get_polygons(self) -> list[Polygon]:
        parts = self.segmentation if isinstance(self.segmentation, list) else []
        return [np.reshape(part[: len(part) // 2 * 2], (-1, 2)) for part in parts if len(part) > 1]


class _ImageRecord(Record):
    id: str
    file_name: str
    height: PositiveInt
    width: PositiveInt


class _Category(Record):
    id: int
    name: str


class _Document(Record):
    images: list[_ImageRecord]
    annotations: list[_Annotation]
    categories: list[_Category] = Field(default_factory=list)


@dataclass(frozen=True, eq=False)
class CocoImage(AnnotatedImage):
    """The annotations of one image in a COCO file."""

    annotations: list[_Annotation]
    category_names: dict[int, str]
    has_traced_contours: bool

    @override
    def rasterize(self, selection: ClassSelection) -> ShapeMap:
        check_size(self, math.prod(self.size))
        # Crowds are drawn first, then objects by decreasing area, so that small ones stay visible.
        objects = [
            (annotation, np.flatnonzero(self._decode_mask(annotation).T))
            for annotation in self.annotations
        ]
        objects.sort(key=lambda item: (not item[0].iscrowd, -len(item[1])))
        column_major_ids = np.zeros(math.prod(self.size), np.int32)
        for object_id, (_, indices) in enumerate(objects, 1):
            column_major_ids[indices] = object_id
        categories = [annotation.category_id for annotation, _ in objects]
        return ShapeMap(
            np.ascontiguousarray(column_major_ids.reshape(self.size, order="F")),
            group_ids_by_class(
                (category, self.category_names.get(category, category)) for category in categories
            ),
            tuple(index for index, (annotation, _) in enumerate(objects, 1) if annotation.iscrowd),
        )

    def _decode_mask(self, annotation: _Annotation) -> NDArray[np.bool_]:
        segmentation = annotation.segmentation
        if not segmentation:
            raise EdgekitError(
                f"{self} has an object with no `segmentation`. A bounding box does not give the "
                "object's outline. Export polygons or masks."
            )
        if isinstance(segmentation, list):
            return fill_polygons(annotation.get_polygons(), self.size, self.has_traced_contours)
        counts = segmentation.counts
        counts = _decompress_counts(counts) if isinstance(counts, str) else counts
        height, width = self.size
        if segmentation.size != self.size or sum(counts) != height * width or min(counts) < 0:
            raise EdgekitError(
                f"{self} has run lengths that do not fit its size of {height}x{width} "
                "(height x width). Export it again."
            )
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(self.size, order="F")


def parse_coco(data: Any, path: Path) -> list[CocoImage]:
    """Convert `data`, the parsed JSON of the file `path`, to an entry per image.

    Raises:
        EdgekitError: The data does not match the schema, or annotates an unlisted image.
    """
    document = _Document.from_json_data(data, path, "COCO")
    category_names = {category.id: category.name for category in document.categories}
    annotations_by_image = defaultdict(list)
    for annotation in document.annotations:
        annotations_by_image[annotation.image_id].append(annotation)
    if unknown_ids := annotations_by_image.keys() - {image.id for image in document.images}:
        raise EdgekitError(
            f"{path} has annotations with image_id {min(unknown_ids)}, which is not in `images`."
        )
    has_traced_contours = detect_traced_contours(
        polygon for annotation in document.annotations for polygon in annotation.get_polygons()
    )
    return [
        CocoImage(
            path,
            parse_user_path(image.file_name),
            (image.height, image.width),
            annotations_by_image[image.id],
            category_names,
            has_traced_contours,
        )
        for image in document.images
    ]


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's string of signed 5-bit groups, each count relative to the second previous.

    pycocotools does not expose the counts, and leaves pixels uninitialized if their sum is too low.
    """
    counts: list[int] = []
    value = length = 0
    for character in text.encode():
        group = character - ord("0")
        value |= (group & 0x1F) << 5 * length
        length += 1
        if length > _MAX_COUNT_CHARACTERS:
            return [-1]
        if group & 0x20:  # continuation bit
            continue
        if group & 0x10:  # sign bit
            value -= 1 << 5 * length
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        value = length = 0
    return counts
