"""Any number of bands, from one source or several, as the input channels of a model."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit.config.band_values import RGB_CHANNELS, UINT8_RANGE, SensorRange
from edgekit.errors import EdgekitError
from edgekit.images.bands import Bands, BandSelectionError, SelectedBands, select_bands
from edgekit.images.reading import (
    ImageLike,
    LoadedImage,
    check_nominal_range,
    fill_invalid_pixels,
    load_raster,
)
from edgekit.images.scaling import (
    UINT16_RANGE,
    UNIT_RANGE,
    SensorRangeError,
    compute_value_range,
    describe_range_mismatch,
    is_unit_range,
    quantize,
    scale_bands,
)
from edgekit.io.rasters import Raster

if TYPE_CHECKING:
    from edgekit.config.bands import BandConfig

type BandSource = ImageLike | Raster
"""A `Raster` is a decoded image, or a window of a scene. Its values are always sensor values."""

_RANGE_CHECK_PIXELS = 2**13
# A range that ends above this value cannot describe sensor values that all lie in [0, 1].
_MAX_REFLECTANCE = 2
# Values below this fraction of their range's maximum are in another unit, such as m for mm.
_MIN_MAGNITUDE = 0.002


class _NamedBands(NamedTuple):
    bands: SelectedBands
    name: object
    is_array: bool


def load_channels(
    sources: Sequence[BandSource],
    config: "BandConfig",
    bands: Bands | None = None,
    *,
    check_ranges: bool = True,
    check_contrast: bool = False,
) -> LoadedImage:
    """Read the bands of an image and of its extra files, and scale each by its own range.

    Args:
        sources: The image, and then one source for each extra file of `config`. Alternatively, one
            source that has all channels. An array is (H, W) or (H, W, bands).
        config: The channels to produce.
        bands: The bands of the first source, counted from 1, instead of `config.numbers`.
        check_ranges: Whether to reject a band that lies mostly outside its range.
        check_contrast: Whether to also reject a band whose values are orders of magnitude too low.

    Returns:
        The pixels (H, W, C) and the validity mask. The pixels are uint8 if `config.is_8_bit`, and
        otherwise float32 in [0, 1]. A pixel is invalid if it is invalid in any source.

    Raises:
        BandSelectionError: If the sources do not have the bands of `config`.
        SensorRangeError: If a band's values or its bit depth do not fit its range.
        EdgekitError: If a source cannot be read, or the sources differ in size.
    """
    parts = list(_select_source_bands(sources, config, bands))
    size = parts[0].bands.values.shape[:2]
    masks = [part.bands.valid for part in parts if part.bands.valid is not None]
    valid = np.logical_and.reduce(masks) if masks else None
    pixels = np.zeros((*size, config.channel_count), np.uint8 if config.is_8_bit else np.float32)
    if valid is not None and not valid.any():
        return LoadedImage(pixels, valid)

    start = 0
    for part in parts:
        channels = slice(start, start := start + part.bands.values.shape[2])
        ranges = _choose_ranges(part, config.ranges[channels])
        if check_ranges and config.ranges:
            _check_bit_depth(part, config, channels)
            _check_ranges(part, ranges, config, channels.start, check_contrast)
        values = fill_invalid_pixels(part.bands.values, part.bands.valid)
        if not (config.is_8_bit and values.dtype == np.uint8 and part.bands.alpha is None):
            values = scale_bands(values, ranges)
            if part.bands.alpha is not None:  # Composite on white, as `load_image` does.
                values += (1 - values) * (~part.bands.alpha[..., None] / np.float32(255))
            values = quantize(values) if config.is_8_bit else values
        if len(parts) == 1:
            return LoadedImage(np.ascontiguousarray(values), valid)
        pixels[..., channels] = values
    return LoadedImage(pixels, valid)


def convert_to_display(pixels: NDArray) -> NDArray[np.uint8]:
    """Return uint8 RGB (H, W, 3) from the first three channels, or else from the first as gray.

    Args:
        pixels: (H, W, C), uint8 or floats in [0, 1].
    """
    is_color = pixels.shape[2] >= RGB_CHANNELS
    colors = pixels[..., :RGB_CHANNELS] if is_color else pixels[..., [0] * RGB_CHANNELS]
    return np.ascontiguousarray(colors if colors.dtype == np.uint8 else quantize(colors))


def _select_source_bands(
    sources: Sequence[BandSource], config: "BandConfig", bands: Bands | None
) -> Iterator[_NamedBands]:
    is_stacked = len(sources) == 1 < len(config.counts)
    if not is_stacked and len(sources) != len(config.counts):
        raise BandSelectionError(
            f"The model takes its bands from {len(config.counts)} source(s), got {len(sources)}. "
            f"Its channels are {config.describe()}."
        )
    counts = (config.channel_count,) if is_stacked else config.counts
    first: _NamedBands | None = None
    for source, count in zip(sources, counts, strict=True):
        raster, name = load_raster(source, has_band_selection=True)
        if first is None:
            numbers = bands if bands is not None or is_stacked else _get_numbers(raster, config)
            selected = _select_count(raster, name, numbers, count, is_stacked)
        else:
            selected = _select_count(raster, name, None, count, is_stacked)
        if selected.values.shape[2] != count:
            raise BandSelectionError(
                _describe_count_mismatch(name, selected, count, is_stacked, is_extra=bool(first))
            )
        part = _NamedBands(selected, name, isinstance(source, np.ndarray))
        first = first or part
        if (size := selected.values.shape[:2]) != (image_size := first.bands.values.shape[:2]):
            raise EdgekitError(
                f"{name} is {size[0]}x{size[1]} but its image is {image_size[0]}x{image_size[1]} "
                "(height x width). Resample the extra bands onto the image's pixel grid."
            )
        yield part


def _get_numbers(raster: Raster, config: "BandConfig") -> Bands | None:
    """Return the stored selection, unless `raster` can only be the result of that selection."""
    is_selected = config.numbers and len(config.numbers) == raster.band_count < max(config.numbers)
    return None if is_selected else config.numbers


def _select_count(
    raster: Raster, name: object, numbers: Bands | None, count: int, is_stacked: bool
) -> SelectedBands:
    """Select `numbers`, or else all bands, with gray and RGB converted where that is lossless."""
    if numbers is not None:
        return select_bands(raster, name, numbers, any_count=True)
    # An RGBA image must not pass for RGB with its extra band. Otherwise the count decides.
    if raster.band_count == count and not is_stacked:
        raster = raster._replace(alpha=None)
    selected = select_bands(raster, name, any_count=True)
    values = selected.values
    if (values.shape[2], count) == (1, RGB_CHANNELS) and not is_stacked:
        return selected._replace(values=values.repeat(count, axis=2))
    if (values.shape[2], count) == (RGB_CHANNELS, 1) and (values == values[..., :1]).all():
        return selected._replace(values=values[..., :1])
    return selected


def _describe_count_mismatch(
    name: object, selected: SelectedBands, count: int, is_stacked: bool, is_extra: bool
) -> str:
    shape = selected.values.shape
    message = f"{name} gives {shape[2]} band(s), but the model takes {count}."
    if is_extra:
        return f"{message} Save it with the bands of the training data's extra files."
    if is_stacked:
        return (
            f"{message} Name the files of the other bands, as in --extra-bands 'depth/<name>.png' "
            "for prediction or data.extra_bands in a recipe. In Python, pass a tuple such as "
            "(image, depth)."
        )
    if shape[0] == count:
        return f"{message} Its shape is {shape}, but an array must be (height, width, bands)."
    if shape[2] < count:
        return f"{message} Use an image that has the bands of the training images."
    example = ",".join(map(str, range(1, count + 1)))
    return (
        f"{message} Select them, counted from 1, as in --bands {example} for prediction, "
        f"data.bands=[{example}] in a recipe, or `bands=` in Python."
    )


def _choose_ranges(part: _NamedBands, stored_ranges: Sequence[SensorRange]) -> list[SensorRange]:
    """Return `stored_ranges`, except for bands that have been scaled already."""
    values, band_count = part.bands.values, part.bands.values.shape[2]
    if values.dtype == bool:
        return [UNIT_RANGE] * band_count
    if values.dtype == np.uint8:
        ranges = stored_ranges or [UINT8_RANGE] * band_count
        return [stored if _is_8_bit_range(stored) else UINT8_RANGE for stored in ranges]
    if stored_ranges and not (part.is_array and values.dtype.kind == "f"):
        return list(stored_ranges)

    values = part.bands.valid_values
    if not stored_ranges:
        if part.is_array:
            check_nominal_range(values, part.name)
        if part.is_array and is_unit_range(values):
            return [UNIT_RANGE] * band_count
        return [compute_value_range(values[..., index]) for index in range(band_count)]
    # One band alone may well lie below 1, as the depth of a close-up does in meters.
    max_plausible_high = _MAX_REFLECTANCE if band_count > 1 else UINT8_RANGE[1]
    if max(high for _, high in stored_ranges) > max_plausible_high and is_unit_range(values):
        return [UNIT_RANGE] * band_count
    return [
        UNIT_RANGE
        if stored in (UINT8_RANGE, UINT16_RANGE) and is_unit_range(values[..., index])
        else stored
        for index, stored in enumerate(stored_ranges)
    ]


def _is_8_bit_range(value_range: SensorRange) -> bool:
    return UNIT_RANGE[1] < value_range[1] <= UINT8_RANGE[1]


def _check_bit_depth(part: _NamedBands, config: "BandConfig", channels: slice) -> None:
    """Reject 8-bit values for a measured range of more bits, to which their relation is unknown."""
    if part.bands.values.dtype.kind not in "bu" or part.bands.values.itemsize > 1:
        return
    for index, (low, high) in enumerate(config.ranges[channels], channels.start):
        if not (_is_8_bit_range((low, high)) or (low, high) in (UNIT_RANGE, UINT16_RANGE)):
            raise SensorRangeError(
                f"Channel {index + 1}, from {part.name}, has 8 bits, but its range is {low:g} to "
                f"{high:g}. Use the sensor's original values. If 0 to 255 maps to that range, "
                f"give 0,255 as {_describe_range_options(config)}"
            )


def _describe_range_options(config: "BandConfig") -> str:
    current = ",".join(f"{low:g},{high:g}" for low, high in config.ranges)
    return (
        "the channel's range: --sensor-range for prediction, or data.sensor_range in a recipe. "
        f"The ranges are {current} now."
    )


def _check_ranges(
    part: _NamedBands,
    ranges: Sequence[SensorRange],
    config: "BandConfig",
    first_channel: int,
    check_contrast: bool,
) -> None:
    values = part.bands.values
    if values.dtype == np.uint8 and set(ranges) == {UINT8_RANGE}:
        return
    stride = int((values[..., 0].size / _RANGE_CHECK_PIXELS) ** 0.5) | 1
    sample = values[::stride, ::stride]
    if part.bands.valid is not None:
        sample = sample[part.bands.valid[::stride, ::stride]]
    for index, (low, high) in enumerate(ranges if sample.size else ()):
        band = sample[..., index].astype(np.float64)
        is_tiny = check_contrast and bool(abs(band).max() < _MIN_MAGNITUDE * high)
        if mismatch := describe_range_mismatch(band, (low, high), check_contrast=is_tiny):
            raise SensorRangeError(
                f"Channel {first_channel + index + 1}, from {part.name}, has {mismatch}. Convert "
                "it to the unit of the training images, or set "
                f"{_describe_range_options(config)}"
            )
