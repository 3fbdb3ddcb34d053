"""Application of a complete encoding to a layer."""

import numpy as np
from numpy.typing import NDArray

from edgekit.labels.encoding import Encoding
from edgekit.labels.layer import Layer, Mask
from edgekit.labels.statistics import find_unique_values
from edgekit.labels.votes import expand_votes


def decode_label_mask(
    layer: Layer, encoding: Encoding, ignore_mask: Mask | None, expects_lines: bool
) -> NDArray:
    """Decode the foreground of a layer.

    Args:
        layer: The raw values.
        encoding: An encoding with `kind` set.
        ignore_mask: The pixels to set to 0.
        expects_lines: Whether the labels are lines, in which case a uniform layer is empty.

    Returns:
        An array (annotators, H, W) with 0 for background. It is bool, or has a positive id per
        class or object.
    """
    foreground: NDArray
    if encoding.kind == "votes":
        levels = ~layer.gray_levels if encoding.invert else layer.gray_levels
        levels = levels if ignore_mask is None else levels * ~ignore_mask
        return expand_votes(levels, encoding.annotators)
    if encoding.kind == "binary":
        foreground = _threshold_layer(layer, encoding, ignore_mask, expects_lines)
    elif encoding.classes and encoding.invert:
        foreground = ~layer.find_pixels(encoding.class_values)
    else:
        if encoding.classes:
            selected = layer.find_pixels(encoding.class_values)
        else:
            selected = layer.values != (255 if encoding.invert else 0)
        foreground = selected * (_get_region_ids(layer, encoding).astype(np.int32) + 1)
    return (foreground if ignore_mask is None else foreground * ~ignore_mask)[None]


def _threshold_layer(
    layer: Layer, encoding: Encoding, ignore_mask: Mask | None, expects_lines: bool
) -> Mask:
    gray = layer.gray_levels
    counted = gray if ignore_mask is None or ignore_mask.all() else gray[~ignore_mask]
    levels = find_unique_values(counted)
    if len(levels) == 1 and expects_lines:
        return np.zeros(gray.shape, bool)  # A uniform image of any color has no lines.
    # A data set may mix files of 0 and 1 with files of 0 and 255.
    threshold = min(levels) if len(levels) == 2 else encoding.threshold
    if threshold is None:
        threshold = max(levels) // 2
    return gray <= threshold if encoding.invert else gray > threshold


def _get_region_ids(layer: Layer, encoding: Encoding) -> NDArray[np.integer]:
    """Map object ids to class ids, unless the encoding distinguishes instances."""
    if layer.form != "shapes" or encoding.kind == "instances":
        return layer.values
    class_ids = np.zeros(layer.values.max() + 1, np.int32)
    for class_id, object_ids in enumerate(layer.aliases.values(), 1):
        class_ids[[object_id for object_id in object_ids if object_id < len(class_ids)]] = class_id
    return class_ids[layer.values]
