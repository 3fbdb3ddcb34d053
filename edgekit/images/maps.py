"""Loading of prediction maps as 8-bit grayscale."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.errors import EdgekitError
from edgekit.images.bands import BandSelectionError, select_bands
from edgekit.images.reading import RGB, check_nominal_range, convert_to_rgb
from edgekit.images.scaling import UINT16_RANGE, UNIT_RANGE, Map, is_16_bit, scale_to_uint8
from edgekit.io.image_files import ImageFile
from edgekit.io.rasters import read_raster

_COLORMAPS = ("viridis", "jet", "turbo", "magma", "inferno", "plasma", "cividis", "hot", "coolwarm")
_MAX_COLORMAP_ERROR = 1  # per channel, from rounding instead of truncation
_MAX_TINT_ERROR = 40  # RGB distance, which allows for lossy compression


class LoadedMap(NamedTuple):
    """A prediction map."""

    pixels: Map
    """uint8 (H, W), 0 at invalid pixels."""
    valid: NDArray[np.bool_] | None = None
    """bool (H, W), False at nodata, NaN and masked pixels. None if all pixels are valid."""


def load_map(file: ImageFile) -> LoadedMap:
    """Load an image file as an 8-bit grayscale map, composited on black.

    The file may be 1-bit, 8-bit, 16-bit, or float in [0, 1]. A map in a single hue is converted to
    its luminance. A map rendered with a common Matplotlib colormap is converted back to its values.

    Raises:
        EdgekitError: The file cannot be read, has several bands or another value range, has no
            valid pixel, or uses an unknown colormap.
    """
    raster = read_raster(file)
    try:
        selected = select_bands(raster, file)
    except BandSelectionError:
        raise EdgekitError(
            f"{file} has {raster.pixels.shape[2]} bands, but a map has one. Save that band alone."
        ) from None
    check_nominal_range(selected.valid_values, file)
    values, alpha, valid = selected
    if valid is not None:
        values = np.where(valid[..., None], values, values.dtype.type(0))
    values = scale_to_uint8(values, UINT16_RANGE if is_16_bit(values) else UNIT_RANGE)
    if values.shape[2] == 1 and alpha is None:
        return LoadedMap(values[..., 0], valid)
    return LoadedMap(_convert_to_gray(convert_to_rgb(values, alpha, background=0), file), valid)


def read_map(file: ImageFile) -> Map:
    """Return the pixels of `load_map`, uint8 (H, W), without the validity mask."""
    return load_map(file).pixels


def _convert_to_gray(pixels: RGB, file: ImageFile) -> Map:
    red, green, blue = pixels.transpose(2, 0, 1)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return np.ascontiguousarray(red)
    codes = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    unique_codes = np.unique(codes)
    colors = unique_codes[:, None] >> np.array([16, 8, 0]) & 255
    if _is_single_hue(colors) or _is_single_hue(255 - colors):
        return np.array(Image.fromarray(pixels).convert("L"))
    for name in _COLORMAPS if len(colors) <= 256 else ():
        errors = np.abs(colors[:, None] - _get_colormap_table(name)).max(axis=2)
        if errors.min(axis=1).max() <= _MAX_COLORMAP_ERROR:
            return errors.argmin(axis=1).astype(np.uint8)[np.searchsorted(unique_codes, codes)]
    raise EdgekitError(
        f"{file} is in color, probably from a color map or an overlay, so its brightness is not "
        "the predicted value. Save the map in grayscale. Only lossless files in these Matplotlib "
        f"colormaps can be converted back: {', '.join(_COLORMAPS)}."
    )


def _is_single_hue(colors: NDArray[np.integer]) -> bool:
    """Return whether `colors` (N, 3) lie near one line through black."""
    direction = colors.sum(axis=0) / max(float(np.linalg.norm(colors.sum(axis=0))), 1)
    residuals = colors - np.outer(colors @ direction, direction)
    return bool(np.linalg.norm(residuals, axis=1).max() <= _MAX_TINT_ERROR)


@cache
def _get_colormap_table(name: str) -> NDArray[np.uint8]:
    from matplotlib import colormaps

    return colormaps[name](np.arange(256), bytes=True)[:, :3]
