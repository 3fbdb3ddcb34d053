"""A model's maps for one image, and their transfer from the input resolution to the image's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.geometry.curves import Curves, Indices, extract_ridges
from edgekit.geometry.snapping import snap_curves
from edgekit.inference.backends.base import Probabilities
from edgekit.inference.preprocessing import resize_image

_MIN_RIDGE_PROBABILITY = 0.01  # Weaker ridges are not redrawn.
_SMOOTHING_PASSES = 6  # Enough to remove the pixel grid's steps, and few enough to keep corners.


class Maps(NamedTuple):
    """Probabilities at the image's size: (H, W), or (K, H, W) for several classes.

    Attributes:
        raw: The detector's output.
        crisp: The head's output. Without a head it is the same array as `raw`.
    """

    raw: Probabilities
    crisp: Probabilities


@dataclass(frozen=True)
class PreprocessedImage:
    """An image, and its copy at the network's input resolution.

    Attributes:
        image: uint8 (H, W, C).
        resized_image: uint8 (h, w, C). At native resolution it is the same array as `image`.
        snap_to_edges: Whether the model's lines are boundaries, which lie on the image's edges.
        valid: bool (H, W), False where the image has no data. None if all pixels are valid.
        float_image: `resized_image` as float32 in [0, 1], if it has more than 8 bits.
    """

    image: NDArray[np.uint8]
    resized_image: NDArray[np.uint8]
    snap_to_edges: bool
    valid: NDArray[np.bool_] | None = None
    float_image: NDArray[np.float32] | None = None

    @property
    def size(self) -> tuple[int, ...]:
        """The image's (H, W)."""
        return self.image.shape[:2]

    @property
    def is_native(self) -> bool:
        """Whether the network runs at the image's resolution."""
        return self.resized_image.shape == self.image.shape

    @property
    def network_input(self) -> NDArray:
        """The array (h, w, C) that the backend receives."""
        return self.resized_image if self.float_image is None else self.float_image

    def locate_curves(self, curves: Curves) -> Curves:
        """Transfer curves from `resized_image` to sub-pixel positions in `image`."""
        resized, passes = self.resized_image, _SMOOTHING_PASSES
        curves = curves.smooth_points(passes)
        if not self.snap_to_edges:
            return curves.rescale(resized.shape, self.size)
        # Snapping restores the bends that smoothing shrank. One pass leaves traces of the grid.
        curves = snap_curves(curves, resized, passes).smooth_points(passes)
        curves = snap_curves(curves, resized, passes)
        if self.is_native:
            return curves
        spacing = max(self.size[0] / len(resized) / 6, 1)
        return snap_curves(curves.rescale(resized.shape, self.size), self.image, passes, spacing)

    def redraw_ridges(self, edges: Probabilities) -> tuple[Indices, Indices]:
        """Redraw the ridges of a thin map (h, w) at the image's resolution.

        Returns:
            The flat indices of the lines' pixels in (H, W), and those of their values in `edges`.
        """
        ridges = self.locate_curves(extract_ridges(edges, _MIN_RIDGE_PROBABILITY))
        targets, sources = ridges.rasterize(self.size)
        descending = np.argsort(-edges.ravel()[sources], kind="stable")
        targets, strongest = np.unique(targets[descending], return_index=True)
        return targets, sources[descending[strongest]]

    def upscale_map(self, probabilities: Probabilities, is_thin: bool) -> Probabilities:
        """Bring a map (h, w) to (H, W). A thin map is redrawn, since resampling would widen it."""
        if not is_thin or probabilities.shape == self.size:
            return resize_image(probabilities, self.size, Image.Resampling.BILINEAR)
        targets, sources = self.redraw_ridges(probabilities)
        upscaled = np.zeros(self.size, np.float32)
        upscaled.ravel()[targets] = probabilities.ravel()[sources]
        return upscaled

    def mask_map(self, values: NDArray) -> NDArray:
        """Return `values` (..., H, W) with zeros at invalid pixels."""
        return values if self.valid is None else values * self.valid

    def mask_curves(self, curves: Curves) -> Curves:
        """Unlink the points of `curves`, in image coordinates, that would draw invalid pixels."""
        if self.valid is None:
            return curves
        targets, sources = curves.rasterize(self.size)
        is_invalid = np.isin(curves.pixels, sources[~self.valid.ravel()[targets]])
        return replace(curves, links=curves.links[:, ~is_invalid[curves.links].any(axis=0)])


@dataclass(frozen=True)
class Prediction:
    """A model's output at its input resolution: (h, w), or (K, h, w) for several classes.

    Invalid pixels are masked only in the final outputs. A mask applied before thinning or
    outlining would turn its border into a line.

    Attributes:
        source: The image that was predicted.
        raw: The detector's probabilities.
        crisp: The head's probabilities. Without a head it is the same array as `raw`.
    """

    source: PreprocessedImage
    raw: Probabilities
    crisp: Probabilities

    def select_class(self, index: int) -> "Prediction":
        """Return the single-class prediction of class `index`, which shares these arrays."""
        if self.raw.ndim == 2:
            return self
        raw = self.raw[index]
        return Prediction(self.source, raw, raw if self.crisp is self.raw else self.crisp[index])

    def upscale_maps(self) -> Maps:
        """Return both maps at the image's size, with zeros at invalid pixels."""

        def upscale(maps: Probabilities, is_thin: bool) -> Probabilities:
            upscaled = apply_per_class(lambda plane: self.source.upscale_map(plane, is_thin), maps)
            return self.source.mask_map(upscaled)

        raw = upscale(self.raw, is_thin=False)
        return Maps(raw, raw if self.crisp is self.raw else upscale(self.crisp, is_thin=True))


def apply_per_class(function: Callable[[Probabilities], NDArray], maps: Probabilities) -> NDArray:
    """Apply `function` to a map (H, W), or to each map of (K, H, W) and stack the results."""
    return function(maps) if maps.ndim == 2 else np.stack([function(plane) for plane in maps])
