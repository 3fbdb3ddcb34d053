"""Loading of images as 8-bit RGB with a validity mask."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError
from edgekit.images.bands import Bands, BandSelectionError, SelectedBands, select_bands
from edgekit.images.scaling import (
    UNIT_RANGE,
    Map,
    SensorRange,
    check_sensor_range,
    compute_value_range,
    is_16_bit,
    is_unit_range,
    scale_to_uint8,
)
from edgekit.io.files import write_atomically
from edgekit.io.image_files import ImageBuffer, ImageFile, check_size
from edgekit.io.pillow import wrap_decoder_errors
from edgekit.io.rasters import Raster, convert_to_raster, open_plain_image, read_raster

type RGB = NDArray[np.uint8]
"""An image, (H, W, 3)."""
type ImageLike = str | os.PathLike[str] | ImageFile | bytes | BinaryIO | NDArray | Image.Image

_MAX_UNSELECTED_CHANNELS = 4  # An array with more is probably channels-first.


class LoadedImage(NamedTuple):
    """An image in the form that models take."""

    pixels: RGB
    """uint8 (H, W, 3). Each invalid pixel has the value of the nearest valid one."""
    valid: NDArray[np.bool_] | None = None
    """bool (H, W), False at nodata, NaN and masked pixels. None if all pixels are valid."""


def load_image(
    source: ImageLike | Raster,
    sensor_range: SensorRange | None = None,
    bands: Bands | None = None,
    *,
    check_range: bool = True,
    check_contrast: bool = False,
) -> LoadedImage:
    """Load an image as 8-bit RGB, in its displayed orientation and composited on white.

    Args:
        source: A path, a `Page`, a file's bytes, a binary file object, a PIL image, or an array of
            shape (H, W) or (H, W, C). Without `sensor_range`, an array must be bool, uint8, uint16,
            or float in [0, 1].
        sensor_range: The values that become 0 and 255, for data of more than 8 bits. By default,
            `compute_value_range` of the valid pixels.
        bands: One or three band numbers, counted from 1. Required if a band would be dropped.
        check_range: If False, `sensor_range` applies whatever the values are, as it must for the
            windows of a scene.
        check_contrast: Whether to reject an image that spans under 3% of `sensor_range`.

    Returns:
        The pixels and the validity mask. Invalid pixels are filled from their nearest valid
        neighbor, so that their border is not an edge.

    Raises:
        BandSelectionError: `bands` is required, or does not fit the image.
        SensorRangeError: The values do not fit `sensor_range`.
        EdgekitError: The source cannot be read, or has an unsupported type, shape or dtype.
    """
    is_file = not isinstance(source, np.ndarray | Image.Image)
    raster, name = load_raster(source, has_band_selection=bands is not None)
    selected = select_bands(raster, name, bands)
    if isinstance(source, np.ndarray) and not sensor_range:
        check_nominal_range(selected.valid_values, name)
    if selected.valid is not None and not selected.valid.any():
        return LoadedImage(np.zeros((*selected.valid.shape, 3), np.uint8), selected.valid)

    values = fill_invalid_pixels(selected.values, selected.valid)
    if values.dtype != np.uint8:
        value_range = choose_value_range(selected, sensor_range, is_file)
        if not check_range:
            value_range = sensor_range or value_range
        elif value_range is sensor_range:
            check_sensor_range(selected.valid_values, value_range, name, check_contrast)
        values = scale_to_uint8(values, value_range)
    return LoadedImage(convert_to_rgb(values, selected.alpha, background=255), selected.valid)


def read_image(
    source: ImageLike, sensor_range: SensorRange | None = None, bands: Bands | None = None
) -> RGB:
    """Return the pixels of `load_image`, uint8 (H, W, 3), without the validity mask."""
    return load_image(source, sensor_range, bands).pixels


def compute_sensor_range(
    files: Iterable[ImageFile], bands: Bands | None = None
) -> SensorRange | None:
    """Compute one range that covers the valid pixels of all `files`.

    Args:
        files: The images. Unreadable ones are skipped, since data set validation reports them.
        bands: The bands in use, as for `load_image`.

    Returns:
        The range, or None if all images are 8-bit or span the float range [0, 1].

    Raises:
        BandSelectionError: `bands` is required, or does not fit an image.
    """
    ranges: list[SensorRange] = []
    unit_ranges: list[SensorRange] = []
    for file in files:
        try:
            with open_plain_image(file) as plain_image:
                if plain_image:
                    continue
            values = select_bands(read_raster(file), file, bands).valid_values
        except BandSelectionError:
            raise
        except EdgekitError:
            continue
        # A uniform image carries no information about the sensor.
        if values.dtype != np.uint8 and values.size and values.min() != values.max():
            (unit_ranges if is_unit_range(values) else ranges).append(compute_value_range(values))
    if not ranges and all(value_range == UNIT_RANGE for value_range in unit_ranges):
        return None
    minima, maxima = zip(*(ranges or unit_ranges), strict=True)
    return float(min(minima)), float(max(maxima))


def read_thumbnail(file: ImageFile, side_length: int, bands: Bands | None = None) -> Map:
    """Read a file as `make_thumbnail` would reduce it, for comparing images by content.

    The whole file is decoded, so truncation is detected. The EXIF orientation may not be applied.

    Args:
        file: The image.
        side_length: The height and width of the thumbnail.
        bands: The bands in use. If the image requires a selection and none is given, the first
            band represents it.
    """
    with open_plain_image(file) as image:
        if image and bands is None:
            # A JPEG decodes faster in grayscale and at a fraction of its size.
            draft = image.draft("L", (3 * side_length, 3 * side_length))
            return _resize_to_thumbnail(image, side_length, draft[1] if draft else None)
    try:
        pixels = read_image(file, bands=bands)
    except BandSelectionError:
        pixels = read_image(file, bands=bands or (1,))
    return make_thumbnail(pixels, side_length)


def make_thumbnail(image: RGB, side_length: int) -> Map:
    """Convert `image` (H, W, 3) to grayscale and resize it to (side_length, side_length)."""
    return _resize_to_thumbnail(Image.fromarray(image), side_length, None)


def write_png(path: Path, pixels: RGB | Map) -> None:
    """Write uint8 `pixels`, (H, W) or (H, W, 3), to `path` atomically, with fast compression."""
    with write_atomically(path) as file:
        Image.fromarray(pixels).save(file, format="PNG", compress_level=1)


def check_nominal_range(values: NDArray, source: object) -> None:
    """Raise an `EdgekitError` unless `values` are bool, uint8, uint16, or floats in [0, 1]."""
    if not values.size:
        raise EdgekitError(f"{source} has no valid pixel: all are nan, infinite or masked.")
    if values.dtype == np.uint8 or is_16_bit(values):
        return
    if values.dtype.kind not in "fb":
        raise EdgekitError(
            f"{source} has dtype {values.dtype}, whose white level is unknown. "
            "Convert it to uint8, uint16, or float in [0, 1]."
        )
    if not is_unit_range(values):
        raise EdgekitError(
            f"{source} has float values from {values.min():g} to {values.max():g}. "
            "Scale them to [0, 1], or convert them to uint8."
        )


def convert_to_rgb(values: NDArray[np.uint8], alpha: Map | None, background: int) -> RGB:
    """Convert `values` (H, W, 1 to 3) to RGB, composited on the gray level `background`."""
    if values.shape[2] == 1:
        values = values.repeat(3, axis=2)
    elif values.shape[2] == 2:  # Two fluorescence channels are displayed as red and green.
        values = np.dstack([values, np.zeros_like(values[..., 0])])
    if alpha is None:
        return np.ascontiguousarray(values)
    foreground = Image.fromarray(values)
    canvas = Image.new("RGB", foreground.size, (background,) * 3)
    canvas.paste(foreground, mask=Image.fromarray(alpha))
    return np.array(canvas)


def load_raster(source: ImageLike | Raster, has_band_selection: bool) -> tuple[Raster, object]:
    """Return the raster, and the name of `source` for error messages."""
    if isinstance(source, Raster):
        return source, "The image"
    if isinstance(source, np.ndarray):
        _check_array(source, "The array", has_band_selection)
        valid_mask = None
        if hasattr(source, "mask"):  # a masked array, as rasterio returns
            valid_mask = ~np.atleast_3d(np.ma.getmaskarray(source)).any(axis=2)
        return Raster(np.asarray(source), alpha="unverified", valid_mask=valid_mask), "The array"
    if isinstance(source, Image.Image):
        with wrap_decoder_errors("the PIL image"):
            raster = convert_to_raster(source)
        _check_array(raster.pixels, "The PIL image", has_band_selection)
        return raster, "The PIL image"
    file = ImageBuffer.from_source(source) or source
    if isinstance(file, str | os.PathLike):
        file = expand_path(file)
    if not isinstance(file, ImageFile):
        raise EdgekitError(
            "An image must be a path, bytes, a binary file, a NumPy array or a PIL image, not a "
            f"{type(source).__name__}."
        )
    return read_raster(file), file


def _check_array(pixels: NDArray, name: str, has_band_selection: bool) -> None:
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    has_excess_channels = channel_count > _MAX_UNSELECTED_CHANNELS and not has_band_selection
    if pixels.ndim not in (2, 3) or has_excess_channels or not pixels.size:
        raise EdgekitError(
            f"{name} has shape {pixels.shape}. An image is (height, width) or (height, width, "
            "channels), with at least one pixel, and 1 to 4 channels unless `bands` selects some."
        )
    if pixels.dtype.kind not in "buif":
        raise EdgekitError(f"{name} has dtype {pixels.dtype}, but must hold real numbers.")
    check_size(name, pixels.shape[0] * pixels.shape[1])


def choose_value_range(
    selected: SelectedBands, sensor_range: SensorRange | None, is_file: bool
) -> SensorRange:
    """Return the range by which `load_image` scales `selected`, which has valid pixels."""
    values = selected.valid_values
    if is_unit_range(values):
        if sensor_range and sensor_range[0] >= 0 and sensor_range[1] <= 1:
            return sensor_range
        if sensor_range or not is_file:  # In memory, floats in [0, 1] are already normalized.
            return UNIT_RANGE
    return sensor_range or compute_value_range(values)


def fill_invalid_pixels(values: NDArray, valid: NDArray[np.bool_] | None) -> NDArray:
    """Give each invalid pixel of `values` (H, W, C) the value of the nearest valid one."""
    if valid is None:
        return values
    from scipy.ndimage import distance_transform_edt

    rows, columns = distance_transform_edt(~valid, return_distances=False, return_indices=True)
    return values[rows, columns]


def _resize_to_thumbnail(
    image: Image.Image, side_length: int, box: tuple[float, float, float, float] | None
) -> Map:
    gray = image if image.mode == "L" else image.convert("L")
    size = side_length, side_length
    return np.asarray(gray.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=3))
