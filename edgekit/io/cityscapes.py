"""Cityscapes' polygon files, drawn as its own tools draw the class and instance masks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from pydantic import AfterValidator, Field, PositiveInt

from edgekit.config.class_names import normalize_class_name
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.annotation_files import parse_json
from edgekit.io.image_files import check_size
from edgekit.io.json_records import Coordinate, Record

_GROUP_SUFFIX = "group"
_UNDRAWN_LABEL = "license plate"
_UNSCORED_LABELS = (
    *("unlabeled", "ego vehicle", "static", "dynamic", "ground", "parking", "rail track"),
    *("guard rail", "bridge", "tunnel", "caravan", "trailer"),
)


class _Object(Record):
    label: Annotated[str, AfterValidator(normalize_class_name)]
    polygon: list[tuple[Coordinate, Coordinate]]
    deleted: bool = False


class _Annotation(Record):
    height: PositiveInt = Field(alias="imgHeight")
    width: PositiveInt = Field(alias="imgWidth")
    objects: list[_Object]


def rasterize_polygons(
    path: Path, ids_by_label: Mapping[str, int], first_instance_class: int, size: tuple[int, ...]
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Draw a `*_polygons.json` file at its own size, and resize it to the nearest pixels.

    Args:
        path: The file.
        ids_by_label: The class id of each label. Cityscapes' other labels get the id 0.
        first_instance_class: The lowest id of the classes whose objects are instances.
        size: The (height, width) of the result.

    Returns:
        The class ids, and the instance ids with 0 for none.

    Raises:
        EdgekitError: The file cannot be read, is not a Cityscapes annotation, or has a label
            that Cityscapes does not define.
    """
    annotation = _Annotation.from_json_data(parse_json(path), path, "Cityscapes")
    check_size(path, annotation.height * annotation.width)
    canvas = Image.new("I", (annotation.width, annotation.height))
    drawing, class_ids, instance_ids = ImageDraw.Draw(canvas), [0], [0]
    valid_labels = {*ids_by_label, *_UNSCORED_LABELS}
    for shape in annotation.objects:
        if shape.deleted or shape.label == _UNDRAWN_LABEL or len(shape.polygon) < 2:
            continue
        if shape.label.removesuffix(_GROUP_SUFFIX) not in valid_labels:
            raise EdgekitError(
                f"{path} has the label {shape.label!r}, which Cityscapes does not define. "
                f"{suggest_name(shape.label, valid_labels)}"
            )
        object_id, class_id = len(class_ids), ids_by_label.get(shape.label, 0)
        is_instance = class_id >= first_instance_class
        group_class_id = ids_by_label.get(shape.label.removesuffix(_GROUP_SUFFIX), 0)
        # A "polegroup" is a class of its own, whereas a "cargroup" is cars without instances.
        class_ids.append(group_class_id if group_class_id >= first_instance_class else class_id)
        instance_ids.append(object_id if is_instance else 0)
        drawing.polygon(shape.polygon, fill=object_id)
    object_ids = np.asarray(canvas.resize((size[1], size[0]), Image.Resampling.NEAREST))
    return np.array(class_ids, np.uint8)[object_ids], np.array(instance_ids, np.int32)[object_ids]
