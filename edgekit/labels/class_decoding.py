"""Application of an encoding with `class_names` to a layer, which gives a map for each class."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.labels.class_edges import extract_mask_edges
from edgekit.labels.encoding import Encoding, LabelValue
from edgekit.labels.ignored_pixels import IgnoredPixels
from edgekit.labels.layer import Layer, Mask
from edgekit.labels.statistics import find_unique_values


def decode_class_maps(layer: Layer, encoding: Encoding) -> tuple[NDArray[np.bool_], Mask | None]:
    """Decode one annotator's layer, and derive the lines that `encoding.regions` names.

    Returns:
        The bool (K, H, W) maps in the order of `encoding.values_by_class`, and the ignore mask.
    """
    (filled_values,), ignore = IgnoredPixels(layer, encoding).fill_regions([layer.values])
    layer = replace(layer, values=filled_values)
    instance_ids = layer.values if layer.form == "shapes" and encoding.kind == "instances" else None
    if layer.class_masks:  # The values are then class numbers.
        instance_ids = None
    maps = np.array([_find_class(layer, values) for values in encoding.values_by_class.values()])
    for mask in maps:
        if encoding.regions == "outline":
            mask[:] = extract_mask_edges(mask, instance_ids, ignore)
        elif encoding.regions == "centre" and mask.any():
            from edgekit.labels.regions import extract_center_lines

            mask[:] = extract_center_lines(mask if instance_ids is None else instance_ids * mask)
    return maps, ignore


def split_panoptic_ids(layer: Layer, divisor: int, source: object) -> Layer:
    """Read each value as `class * divisor + instance`, or as a class if it is below `divisor`.

    Returns:
        A layer of objects, whose aliases are the classes.

    Raises:
        EdgekitError: The layer holds colors or shapes. The message names `source`.
    """
    if layer.form == "shapes" or layer.intensity is not None:
        raise EdgekitError(
            f"`instance_divisor` splits integer pixel values, but {source} has colors or shapes. "
            "Remove it from the encoding."
        )
    ids_by_class: dict[LabelValue, tuple[int, ...]] = {}
    for value in sorted(find_unique_values(layer.values)):
        class_value = value // divisor if value >= divisor else value
        ids_by_class[class_value] = (*ids_by_class.get(class_value, ()), value)
    return Layer(layer.values, "shapes", aliases=ids_by_class, invalid=layer.invalid)


def _find_class(layer: Layer, values: tuple[LabelValue, ...]) -> Mask:
    if not layer.class_masks:
        return layer.find_pixels(values)
    masks = [layer.class_masks[value] for value in values if value in layer.class_masks]
    return np.logical_or.reduce([np.zeros(layer.values.shape, bool), *masks])
