"""The type of a decoded image, which all decoders return."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Raster(NamedTuple):
    """A decoded image, in its displayed orientation."""

    pixels: NDArray
    """(H, W) gray levels or palette indices, or (H, W, C) with any number of bands."""
    palette: NDArray[np.uint8] | None = None
    """(256, 3) RGB or (256, 4) RGBA."""
    format: str | None = None
    """Pillow's name of the file format."""
    is_lossy: bool = False
    alpha: Literal["straight", "premultiplied", "unverified"] | None = None
    """The type of the last band, if it is alpha. An "unverified" one may be depth or infrared."""
    nodata: float | None = None
    """The value that marks missing pixels."""
    valid_mask: NDArray[np.bool_] | None = None
    """(H, W): the file's mask band, True at valid pixels."""
    is_composite: bool = False
    """Whether the bands are the channels of a microscopy stack."""

    @property
    def colors(self) -> NDArray:
        """The pixels with the palette applied."""
        return self.pixels if self.palette is None else self.palette.take(self.pixels, axis=0)

    @property
    def band_count(self) -> int:
        """The number of bands of `colors`, including alpha."""
        return (
            self.palette.shape[1]
            if self.palette is not None
            else np.atleast_3d(self.pixels).shape[2]
        )

    @property
    def has_data(self) -> bool:
        """Whether any pixel is valid in any band."""
        masks = map(self.find_valid_pixels, np.moveaxis(np.atleast_3d(self.pixels), 2, 0))
        return any(mask is None or mask.any() for mask in masks)

    def find_valid_pixels(self, values: NDArray) -> NDArray[np.bool_] | None:
        """Combine the mask band, the nodata value and non-finite values into one mask.

        Args:
            values: The bands in use, (H, W) or (H, W, C).

        Returns:
            A bool array (H, W) that is True at valid pixels, or None if all are valid.
        """
        masks = [] if self.valid_mask is None else [self.valid_mask]
        values = np.atleast_3d(values)
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            masks.append(is_finite.all(axis=2))
        if self.nodata is not None:
            if self.palette is not None:
                values = np.atleast_3d(self.pixels)
            matches = _match_nodata(values, self.nodata)
            # In 8-bit color, 0 or 255 in a single band is an ordinary saturated color.
            masks.append(~(matches.all(axis=2) if values.itemsize == 1 else matches.any(axis=2)))
        valid = np.logical_and.reduce(masks) if masks else None
        return None if valid is None or valid.all() else valid


def _match_nodata(values: NDArray, nodata: float) -> NDArray[np.bool_]:
    if values.dtype.kind != "f":
        return values == nodata
    # The tag is text, and some writers round it, as in -3.40282e+38 for the lowest float32.
    margin = abs(nodata) * 1e-5 if 1e30 < abs(nodata) < np.inf else 0
    with np.errstate(over="ignore"):
        return (values >= nodata - margin) & (values <= nodata + margin)
