"""Selection of a raster's bands, and interpretation of its alpha band."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import EdgekitError
from edgekit.images.scaling import (
    UINT16_RANGE,
    UNIT_RANGE,
    is_16_bit,
    is_unit_range,
    scale_to_uint8,
)
from edgekit.io.rasters import Raster

type Bands = Sequence[int]
"""Band numbers, counted from 1."""


class BandSelectionError(EdgekitError):
    """An image needs a `bands` setting, or does not have the bands that the setting lists."""


class SelectedBands(NamedTuple):
    """The bands of an image that are in use, before scaling."""

    values: NDArray
    """(H, W, C) in the stored dtype. C is the number of selected bands."""
    alpha: NDArray[np.uint8] | None
    """(H, W): straight alpha."""
    valid: NDArray[np.bool_] | None
    """(H, W), or None if all pixels are valid."""

    @property
    def valid_values(self) -> NDArray:
        """The values of the valid pixels, (N, C) or (H, W, C)."""
        return self.values if self.valid is None else self.values[self.valid]


def select_bands(
    raster: Raster, source: object, bands: Bands | None = None, any_count: bool = False
) -> SelectedBands:
    """Separate a raster into color bands, alpha and a validity mask.

    Args:
        raster: The decoded image.
        source: The name to use in error messages.
        bands: The bands to use. By default all except alpha.
        any_count: Whether to accept other numbers of bands than those that convert to RGB: one,
            three, or the two channels of a microscopy stack.

    Raises:
        BandSelectionError: A band would be dropped and `bands` is None, or `bands` is invalid.
    """
    values = np.atleast_3d(raster.colors)
    band_count = values.shape[2]
    if bands is not None:
        _check_bands(bands, band_count, source, any_count)
    alpha = None if bands and band_count in bands else _extract_alpha(raster, values)
    if bands is not None:
        values = values[..., [band - 1 for band in bands]]
    elif alpha is not None:
        values = values[..., :-1]
    elif not (any_count or band_count in (1, 3) or (band_count == 2 and raster.is_composite)):
        example = "1,2,3" if band_count > 2 else "1"
        raise BandSelectionError(
            f"{source} has {band_count} bands, none of which is alpha, but one band (grayscale) "
            f"or three (red, green, blue) are read. Select them, counted from 1, as in --bands "
            f"{example} or --bands {band_count} for prediction, data.bands=[{example}] in a "
            "recipe, or `bands=` in Python."
        )
    valid = raster.find_valid_pixels(values)
    if alpha is not None and raster.alpha == "premultiplied":
        values = _convert_to_straight_alpha(values, alpha)
    return SelectedBands(values, alpha, valid)


def _check_bands(bands: Bands, band_count: int, source: object, any_count: bool) -> None:
    if not len(bands) or not all(isinstance(band, int | np.integer) for band in bands):
        raise BandSelectionError(f"`bands` must list integers, got {list(bands)}.")
    if not any_count and len(bands) not in (1, 3):
        raise BandSelectionError(
            f"`bands` must list one or three bands for a model that takes RGB, got {list(bands)}. "
            "To use other numbers of bands, fine-tune the model with `data.bands`."
        )
    if min(bands) < 1 or max(bands) > band_count:
        raise BandSelectionError(
            f"`bands` is {list(bands)}, but the bands of {source} are numbered 1 to {band_count}."
        )


def _extract_alpha(raster: Raster, values: NDArray) -> NDArray[np.uint8] | None:
    """Return the last band as uint8 if it is alpha."""
    if raster.alpha is None or values.shape[2] not in (2, 4):
        return None
    band = values[..., -1]
    if not (band.dtype == np.uint8 or is_16_bit(band) or is_unit_range(band)):
        return None
    alpha = scale_to_uint8(band, UINT16_RANGE if is_16_bit(band) else UNIT_RANGE)
    if raster.alpha == "unverified" and not _is_probably_alpha(alpha, values[..., :-1]):
        return None
    return alpha


def _is_probably_alpha(band: NDArray[np.uint8], color: NDArray) -> bool:
    """Alpha is 0 or 255 except at object borders, whereas depth and infrared are continuous."""
    opaque_count, transparent_count = (int(np.count_nonzero(band == level)) for level in (255, 0))
    partial_count = band.size - opaque_count - transparent_count
    is_binary = partial_count < min(2 * opaque_count, 0.2 * band.size)
    return bool(is_binary or (color == color[0, 0]).all())


def _convert_to_straight_alpha(values: NDArray, alpha: NDArray[np.uint8]) -> NDArray:
    straight = values * (np.float32(255) / np.maximum(alpha, 1))[..., None]
    if values.dtype.kind == "u":
        return np.rint(straight).clip(0, np.iinfo(values.dtype).max).astype(values.dtype)
    return straight.clip(0, 1) if is_unit_range(values) else straight
