"""Per-layer statistics, from which the encoding of a data set is inferred."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgekit.images import Map
from edgekit.labels.encoding import Encoding, LabelValue
from edgekit.labels.files import LabelFile
from edgekit.labels.layer import Layer, Mask, format_value, merge_masks

_MAX_LINE_WIDTH = 8  # pixels
_MAX_RELATIVE_LINE_WIDTH = 0.01  # of the longer side; the larger of the two limits applies
_MIN_LINE_ASPECT_RATIO = 6  # length over width, which is pi for a disk
_SAMPLE_COUNT = 2000


@dataclass(frozen=True)
class LabelStatistics:
    """The statistics of one layer. Ignored pixels are excluded."""

    file: LabelFile
    form: str
    values: frozenset[int]
    class_names: frozenset[LabelValue]
    """The valid entries for `Encoding.classes`. For a raster, computed only if that is set."""
    levels: frozenset[int]
    """The values as gray levels."""
    most_common_value: int
    bright_fraction: float
    """The fraction of pixels that are nearer to the highest level than to the lowest."""
    bright_border_fraction: float
    """The same fraction among the outermost pixels."""
    zero_border_fraction: float
    """The fraction of the outermost pixels that have the value 0."""
    is_antialiased: bool
    """Whether the intermediate levels are the falloff of strokes, rather than classes."""
    is_filled: bool
    """Whether the foreground consists of regions, although lines are expected."""


def compute_label_statistics(
    file: LabelFile, layer: Layer, encoding: Encoding, expects_lines: bool
) -> LabelStatistics:
    """Compute the statistics of one `layer` of `file`, under the user's partial `encoding`."""
    values, gray = layer.values, layer.gray_levels
    unique_values = find_unique_values(values)
    class_names = frozenset(layer.aliases) if layer.form == "shapes" else frozenset()
    if encoding.classes and layer.form != "shapes":
        colors = (
            name for name, codes in layer.aliases.items() if unique_values.intersection(codes)
        )
        class_names = frozenset((*map(format_value, unique_values), *colors))
    ignored = merge_masks([layer.find_ignored_pixels(encoding), layer.find_crowd_pixels(encoding)])
    if ignored is not None and not ignored.all():
        values, gray = (
            np.where(ignored, _estimate_mode(array[~ignored]), array) for array in (values, gray)
        )
        unique_values = find_unique_values(values)
    levels = unique_values if gray is values else find_unique_values(gray)
    bright = gray > (min(levels) + max(levels)) // 2
    bright_fraction = float(np.count_nonzero(bright) / bright.size)
    is_on_white = bright_fraction > 0.5
    is_antialiased = layer.form != "shapes" and len(levels) > 2 and _has_falloff(gray, is_on_white)
    if len(unique_values) > 2:
        most_common_value = _estimate_mode(values)
    else:
        most_common_value = max(unique_values) if is_on_white else min(unique_values)

    is_filled = False
    if expects_lines and encoding.classes:
        selected = layer.find_pixels(encoding.class_values)
        is_filled = _is_filled(selected if ignored is None else selected & ~ignored)
    elif expects_lines:
        is_binary = is_antialiased or len(unique_values) <= 2
        is_filled = _is_filled(bright ^ is_on_white if is_binary else values != most_common_value)
    return LabelStatistics(
        file=file,
        form=layer.form,
        values=unique_values,
        class_names=class_names,
        levels=levels,
        most_common_value=most_common_value,
        bright_fraction=bright_fraction,
        bright_border_fraction=_get_border_pixels(bright).mean(),
        zero_border_fraction=(_get_border_pixels(values) == 0).mean(),
        is_antialiased=is_antialiased,
        is_filled=is_filled,
    )


def find_unique_values(values: NDArray[np.integer]) -> frozenset[int]:
    """Return the distinct `values`. For piecewise constant maps it is faster than `np.unique`."""
    minimum, maximum = values.min(), values.max()
    if int(maximum) - int(minimum) < 2 or not ((values != minimum) & (values != maximum)).any():
        return frozenset((int(minimum), int(maximum)))
    flat = values.ravel()
    return frozenset((int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()))


def _estimate_mode(values: NDArray[np.integer]) -> int:
    sample = values.ravel()[:: values.size // _SAMPLE_COUNT | 1]
    unique_values, counts = np.unique(sample, return_counts=True)
    return int(unique_values[counts.argmax()])


def _get_border_pixels(pixels: NDArray) -> NDArray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _has_falloff(gray: Map, is_on_white: bool) -> bool:
    """Return whether most pixels of intermediate strength have a stronger neighbor."""
    strength = ~gray if is_on_white else gray
    indices = np.flatnonzero((strength > strength.min()) & (strength < strength.max()))
    rows, columns = np.divmod(indices[:: len(indices) // _SAMPLE_COUNT + 1], strength.shape[1])
    padded = np.pad(strength, 1)
    neighbors = [padded[rows + y, columns + x] for y in range(3) for x in range(3)]
    return bool((np.max(neighbors, axis=0) > strength[rows, columns]).mean() > 0.5)


def _is_filled(foreground: Mask) -> bool:
    """Return whether the components are too wide, or too short for their width, to be lines."""
    perimeter = np.count_nonzero(foreground[1:] != foreground[:-1])
    perimeter += np.count_nonzero(foreground[:, 1:] != foreground[:, :-1])
    width = 2 * np.count_nonzero(foreground) / (perimeter or 1)
    if width < 2:
        return False
    if width > max(_MAX_LINE_WIDTH, _MAX_RELATIVE_LINE_WIDTH * max(foreground.shape)):
        return True
    import cv2

    component_count = (
        cv2.connectedComponents(np.ascontiguousarray(foreground).view(np.uint8))[0] - 1
    )
    return bool(perimeter / 2 / component_count < _MIN_LINE_ASPECT_RATIO * width)
