"""Alignment of labels with images that have an EXIF orientation."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.io.image_files import ImageFile
from edgekit.io.rasters import (
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
    read_image_size,
    read_orientation,
)
from edgekit.io.yolo import YoloLabel
from edgekit.labels.encoding import Encoding
from edgekit.labels.files import LabelFile, is_image_label
from edgekit.labels.layer import Layer


def check_label_orientation(
    pairs: Iterable[tuple[ImageFile, Sequence[LabelFile]]], encoding: Encoding
) -> None:
    """Require `encoding.orientation` if a label fits its image both with and without rotation.

    Some annotation tools apply the EXIF orientation and others do not. A label's size shows which
    only if the orientation swaps the height and width of a non-square image.

    Args:
        pairs: Each image with its label files. Unreadable files are skipped.
        encoding: The user's settings.

    Raises:
        EdgekitError: `encoding.orientation` is unset, and some labels are ambiguous.
    """
    if encoding.orientation:
        return
    ambiguous_images = []
    for image, labels in pairs:
        with suppress(EdgekitError):  # Data set validation reports unreadable files.
            orientation = read_orientation(image) if labels else 1
            if orientation != 1 and any(_is_ambiguous(file, image, orientation) for file in labels):
                ambiguous_images.append(f"{image} (orientation {orientation})")
    if ambiguous_images:
        raise EdgekitError(
            f"{len(ambiguous_images)} images have an EXIF orientation that rotates or mirrors "
            f"them, and their labels fit either way:{format_bullet_list(ambiguous_images, 5)}\n"
            "Choose how the labels are read:\n"
            "  data.encoding.orientation=displayed  drawn on the image as viewers show it\n"
            "  data.encoding.orientation=stored     drawn on the stored pixels, by a tool "
            "that ignores EXIF\n"
            "The contact sheet of `edgekit data` shows whether the choice is right."
        )


def apply_image_orientation(layers: list[Layer], label: LabelFile, image: ImageFile) -> list[Layer]:
    """Transform the `layers` of `label`, drawn on the stored pixels of `image`, for display."""
    orientation = read_orientation(image)
    if orientation == 1 or _has_orientation_tag(label):
        return layers
    return [
        replace(
            layer,
            class_masks={
                value: apply_orientation(mask, orientation)
                for value, mask in layer.class_masks.items()
            },
            **{
                name: apply_orientation(array, orientation)
                for name in ("values", "intensity", "invalid")
                if (array := getattr(layer, name)) is not None
            },  # type: ignore[arg-type]
        )
        for layer in layers
    ]


def _has_orientation_tag(label: LabelFile) -> bool:
    """A label's own tag is applied when it is decoded."""
    return isinstance(label, ImageFile) and is_image_label(label) and read_orientation(label) != 1


def _is_ambiguous(label: LabelFile, image: ImageFile, orientation: int) -> bool:
    is_labelme = isinstance(label, Path) and label.suffix.lower() == ".json"
    if is_labelme or _has_orientation_tag(label):  # LabelMe applies the orientation.
        return False
    if orientation not in TRANSPOSED_ORIENTATIONS or isinstance(label, YoloLabel):
        return True
    height, width = read_image_size(image)
    return height == width
