"""Measurement of a training set's bands: their number, and the range of each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import map_in_threads
from edgekit.config.band_values import RGB_CHANNELS, UINT8_RANGE, SensorRange
from edgekit.errors import EdgekitError
from edgekit.images.bands import Bands, BandSelectionError, select_bands
from edgekit.images.channels import BandSource
from edgekit.images.reading import load_raster
from edgekit.images.scaling import UINT16_RANGE, UNIT_RANGE, compute_value_range

if TYPE_CHECKING:
    from edgekit.config.bands import BandConfig, ColorBandCount

RANGE_MARGIN = 0.1
"""The fraction by which a measured range is extended at each end, for values of other images."""


class _BandExtent(NamedTuple):
    value_range: SensorRange
    is_uniform: bool
    is_uint8: bool


class _SourceExtent(NamedTuple):
    bands: list[_BandExtent]
    stored_band_count: int


def fit_band_config(
    examples: Iterable[Sequence[BandSource]],
    bands: Bands | None = None,
    color_count: "ColorBandCount | None" = None,
) -> "BandConfig":
    """Measure the channels of training examples.

    Args:
        examples: For each example, the image and then its extra files. Unreadable examples are
            skipped, since data set validation reports them.
        bands: The bands of the images, counted from 1. By default, all except alpha.
        color_count: As in `BandConfig`. By default, it is 3 if the image gives three channels or
            more, 1 if the image is grayscale, and otherwise 0.

    Returns:
        The config, with ranges that cover the valid pixels of all examples, without outliers.

    Raises:
        BandSelectionError: If `bands` does not fit an image, or `color_count` the channels.
        EdgekitError: If no example can be read.
    """
    from edgekit.config.bands import BandConfig  # `edgekit eval` starts faster without pydantic.

    errors: list[EdgekitError] = []

    def measure_example(sources: Sequence[BandSource]) -> list[_SourceExtent]:
        try:
            return [_measure_source(x, None if i else bands) for i, x in enumerate(sources)]
        except BandSelectionError:
            raise
        except EdgekitError as error:
            errors.append(error)
            return []

    measured = list(filter(None, map_in_threads(measure_example, examples)))
    if not measured:
        raise errors[0] if errors else EdgekitError("There is no image to measure the bands of.")
    counts: list[int] = []
    ranges: list[SensorRange] = []
    for extents in zip(*measured, strict=True):
        counts.append(count := _choose_band_count([len(extent.bands) for extent in extents]))
        complete = [extent.bands for extent in extents if len(extent.bands) == count]
        ranges += map(_merge_extents, zip(*complete, strict=True))

    stored_counts = {example[0].stored_band_count for example in measured}
    is_complete = stored_counts == {counts[0]} and list(bands or ()) == [*range(1, counts[0] + 1)]
    if color_count is None:
        is_gray = counts[0] == 1 and (bands is None or is_complete)
        color_count = 3 if counts[0] >= RGB_CHANNELS else 1 if is_gray else 0
    elif color_count > sum(counts):
        raise BandSelectionError(
            f"`data.color_band_count` is {color_count}, but there are only {sum(counts)} bands."
        )
    numbers = None if bands is None or is_complete else tuple(bands)
    return BandConfig(
        counts=tuple(counts), numbers=numbers, ranges=tuple(ranges), color_count=color_count
    )


def _measure_source(source: BandSource, bands: Bands | None) -> _SourceExtent:
    raster, name = load_raster(source, has_band_selection=True)
    values = select_bands(raster, name, bands, any_count=True).valid_values
    if not values.size:
        raise EdgekitError(f"{name} has no valid pixel: all are nodata, NaN or masked.")
    return _SourceExtent(list(map(_measure_band, np.moveaxis(values, -1, 0))), raster.band_count)


def _measure_band(values: NDArray) -> _BandExtent:
    if values.dtype == np.uint8:
        return _BandExtent(UINT8_RANGE, is_uniform=False, is_uint8=True)
    values = values.ravel()
    minimum, maximum = values.min(), values.max()
    # A file has one dtype, so 8-bit colors that are stored beside a 16-bit band are uint16.
    is_widened = values.dtype.kind == "u" and maximum <= UINT8_RANGE[1]
    value_range = UINT8_RANGE if is_widened else compute_value_range(values)
    return _BandExtent(value_range, bool(minimum == maximum), is_uint8=False)


def _choose_band_count(counts: Sequence[int]) -> int:
    """Return the most common count. Grayscale images among RGB ones are read as RGB."""
    return RGB_CHANNELS if set(counts) == {1, 3} else Counter(counts).most_common(1)[0][0]


def _merge_extents(extents: Sequence[_BandExtent]) -> SensorRange:
    # Uniform and uint8 bands do not indicate the sensor's range, so they are only a fallback.
    informative = [x for x in extents if not (x.is_uniform or x.is_uint8)]
    ranges = {extent.value_range for extent in informative or extents}
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    if (low, high) in (UINT8_RANGE, UINT16_RANGE, UNIT_RANGE):
        return low, high
    margin = RANGE_MARGIN * (high - low)
    return (low - margin if low < 0 else max(low - margin, 0)), high + margin
