"""The raw values of one label map, before an encoding is applied."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from edgekit.images import Map
from edgekit.labels.encoding import Encoding, LabelValue

type Mask = NDArray[np.bool_]
"""(H, W)."""

COLOR_FLAG = 1 << 24
"""Added to 0xRRGGBB, to distinguish a color code from a numeric value."""


@dataclass(frozen=True)
class Layer:
    """One map of a label file, which is usually the work of one annotator."""

    values: NDArray[np.integer]
    """(H, W): gray levels, palette indices, color codes or object ids."""
    form: Literal["grayscale", "categorical", "shapes"] = "grayscale"
    """Only grayscale values can be quantities, such as votes."""
    intensity: Map | None = None
    """(H, W): the brightness of each pixel, if `values` are color codes."""
    aliases: Mapping[LabelValue, tuple[int, ...]] = field(default_factory=dict)
    """The values that each class name or palette color denotes."""
    invalid: Mask | None = None
    """The pixels that the file declares as nodata."""
    crowd_ids: tuple[int, ...] = ()
    """The ids of regions whose objects are not annotated individually."""
    class_masks: Mapping[LabelValue, Mask] = field(default_factory=dict)
    """The map of each class, if the file has one for each. Unlike `values`, they may overlap."""

    @property
    def gray_levels(self) -> Map:
        """The layer as uint8 (H, W). 16-bit values are scaled so that nonzero stays nonzero."""
        if self.intensity is not None:
            return self.intensity
        if self.values.dtype == np.uint8:
            return self.values  # type: ignore[return-value]
        values = self.values.clip(0, min(65535, np.iinfo(self.values.dtype).max))
        return (values if values.max() <= 255 else np.ceil(values / 257)).astype(np.uint8)

    def find_pixels(self, label_values: Iterable[LabelValue]) -> Mask:
        """Return the mask of the pixels that have any of `label_values`."""
        return np.isin(self.values, self._get_codes(label_values))

    def find_ignored_pixels(self, encoding: Encoding) -> Mask | None:
        """Return the mask of nodata pixels and of those with a value in `encoding.ignore`."""
        ignored = self.find_pixels(encoding.ignore_values) if encoding.ignore else None
        return merge_masks([ignored, self.invalid])

    def find_crowd_pixels(self, encoding: Encoding) -> Mask | None:
        """Return the mask of the crowd regions of the classes that `encoding` selects."""
        crowd_ids = set(self.crowd_ids)
        if crowd_ids and encoding.classes:
            crowd_ids &= set(self._get_codes(encoding.class_values))
        return np.isin(self.values, list(crowd_ids)) if crowd_ids else None

    def _get_codes(self, label_values: Iterable[LabelValue]) -> list[int]:
        codes: list[int] = []
        for value in label_values:
            if value in self.aliases or self.form == "shapes":
                codes += self.aliases.get(value) or self.aliases.get(str(value), ())
            elif isinstance(value, int):
                codes.append(value)
            elif re.fullmatch("#[0-9a-f]{6}", value) and not self.aliases:
                codes.append(int(encode_colors(np.frombuffer(bytes.fromhex(value[1:]), np.uint8))))
        return codes


def encode_colors(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Convert RGB `pixels` (..., 3) to one code each. The code of a gray is its level."""
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    is_gray = (red == green) & (red == blue)
    return np.where(is_gray, red, COLOR_FLAG | red << 16 | green << 8 | blue)


def format_value(code: int) -> LabelValue:
    """Convert a value of a layer to the form used in settings: a number or "#rrggbb"."""
    return f"#{code - COLOR_FLAG:06x}" if code >= COLOR_FLAG else code


def merge_masks(masks: Iterable[Mask | None]) -> Mask | None:
    """Return the union of `masks`, or None if it is empty."""
    nonempty = [mask for mask in masks if mask is not None and mask.any()]
    return np.logical_or.reduce(nonempty) if nonempty else None
