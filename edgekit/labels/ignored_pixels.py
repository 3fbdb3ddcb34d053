"""The pixels of a layer that are excluded from losses and scores, and their effect on outlines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgekit.labels.encoding import Encoding
from edgekit.labels.layer import Layer, Mask, merge_masks


class IgnoredPixels:
    """The nodata pixels, ignored values and crowd regions of `layer` under `encoding`.

    Attributes:
        mask: Their union, bool (H, W), or None if it is empty.
    """

    def __init__(self, layer: Layer, encoding: Encoding) -> None:
        ignored_values = layer.find_ignored_pixels(encoding)
        crowd = layer.find_crowd_pixels(encoding)
        self.mask = merge_masks([ignored_values, crowd])
        self._pixels_to_fill = ignored_values if encoding.regions == "outline" else None
        self._permanent_masks = layer.invalid, crowd

    def fill_regions(self, maps: Sequence[NDArray]) -> tuple[Sequence[NDArray], Mask | None]:
        """Apply `fill_ignored_pixels` to the (H, W) `maps` if the encoding derives outlines.

        Returns:
            The maps, and the pixels that remain ignored.
        """
        if self._pixels_to_fill is None:
            return maps, self.mask
        from edgekit.labels.regions import fill_ignored_pixels  # OpenCV and SciPy import slowly.

        filled_maps, masks = zip(
            *(fill_ignored_pixels(regions, self._pixels_to_fill) for regions in maps), strict=True
        )
        return filled_maps, merge_masks([np.logical_and.reduce(masks), *self._permanent_masks])
