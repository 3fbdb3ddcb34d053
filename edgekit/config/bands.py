"""The bands that a model takes: their files, their order and the range of each."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from edgekit.config.band_values import UINT8_RANGE, SensorRange
from edgekit.config.base import BaseConfig
from edgekit.errors import EdgekitError

type SensorRanges = Sequence[float] | Sequence[Sequence[float]]
"""One range, or one range for each channel: as pairs, or as a flat list."""

ColorBandCount = Literal[0, 1, 3]


class ExtraFileLayout(BaseConfig):
    """Where the files with the further bands of an image are, relative to that image.

    Attributes:
        patterns: One pattern for each file, as in `data.extra_bands`.
        image_stem: The stem of an image's file name, in terms of the patterns' `<name>`.
        image_directory: The directory that holds the images, below the one that the patterns are
            relative to. None accepts any directory.
    """

    patterns: tuple[str, ...]
    image_stem: str = "<name>"
    image_directory: str | None = None


class BandConfig(BaseConfig):
    """How the bands of an image and of its extra files become a model's input channels.

    Attributes:
        counts: The number of channels from the image, and then from each extra file.
        numbers: The bands of the image, counted from 1. None is all of them, except alpha.
        ranges: The range of each channel. If empty, each image is scaled by its own ranges.
        color_count: How many leading channels are colors: 3 for RGB, 1 for gray, or 0.
        extra_files: The layout of the training data's extra files, which prediction defaults to.
    """

    counts: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    numbers: tuple[PositiveInt, ...] | None = None
    ranges: tuple[tuple[float, float], ...] = ()
    color_count: ColorBandCount = 0
    extra_files: ExtraFileLayout | None = None

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.numbers is not None and len(self.numbers) != self.counts[0]:
            raise ValueError(f"`numbers` must have {self.counts[0]} entries, got {self.numbers}.")
        if len(self.ranges) not in (0, self.channel_count) or not _are_increasing(self.ranges):
            raise ValueError(f"`ranges` must be {self.channel_count} increasing pairs.")
        if self.color_count > self.channel_count:
            raise ValueError(f"`color_count` exceeds the {self.channel_count} channels.")
        return self

    @property
    def channel_count(self) -> int:
        """C, the number of input channels."""
        return sum(self.counts)

    @property
    def is_8_bit(self) -> bool:
        """Whether every channel has 8 bits, so that images stay uint8."""
        return set(self.ranges) == {UINT8_RANGE}

    def with_ranges(self, ranges: Sequence[SensorRange]) -> Self:
        """Return a copy with the user's ranges.

        Args:
            ranges: One range for each channel. A single range replaces those of the channels that
                have more than 8 bits, or all if there is no such channel. An empty list changes
                nothing.

        Raises:
            EdgekitError: If the number of ranges is neither of these.
        """
        if len(ranges) == 1:
            previous = self.ranges if self.ranges and not self.is_8_bit else ()
            ranges = [old if old == UINT8_RANGE else ranges[0] for old in previous] or (
                [ranges[0]] * self.channel_count
            )
        elif len(ranges) not in (0, self.channel_count):
            raise EdgekitError(
                f"`sensor_range` has {len(ranges)} ranges, but there are {self.channel_count} "
                "bands. Give one range for each band, or one for all."
            )
        return self.model_copy(update={"ranges": tuple(ranges) or self.ranges})

    def describe(self) -> str:
        """Return the source and the range of each channel.

        >>> BandConfig(counts=(2, 1), numbers=(4, 2), ranges=[(0, 9), (1, 5), (0, 255)]).describe()
        'band 4 (0 to 9), band 2 (1 to 5), band 1 of extra file 1 (0 to 255)'
        """
        names = [f"band {number}" for number in self.numbers or range(1, self.counts[0] + 1)]
        for file_number, count in enumerate(self.counts[1:], 1):
            names += [f"band {index + 1} of extra file {file_number}" for index in range(count)]
        ranges = [f" ({low:g} to {high:g})" for low, high in self.ranges] or [""] * len(names)
        return ", ".join(map(str.__add__, names, ranges))


def parse_sensor_ranges(values: SensorRanges | None, option: str) -> list[SensorRange]:
    """Convert a user's range, or list of ranges, to a list of pairs. None gives an empty list.

    Raises:
        EdgekitError: If a pair is incomplete, not finite or not increasing. It names `option`.

    >>> parse_sensor_ranges([0, 255, 500, 9000], "sensor_range")
    [(0.0, 255.0), (500.0, 9000.0)]
    """
    if values is None:
        return []
    try:
        array = np.array(values, float)
        pairs = array.reshape(-1, 2) if array.ndim == 1 else array
        ranges = [(low, high) for low, high in pairs.tolist()]
    except (TypeError, ValueError):
        ranges = []
    if not (ranges and _are_increasing(ranges)):
        raise EdgekitError(
            f"`{option}` must be [minimum, maximum] with minimum < maximum, or one such pair for "
            f"each band, got {values}."
        )
    return ranges


def _are_increasing(ranges: Sequence[SensorRange]) -> bool:
    return all(-math.inf < low < high < math.inf for low, high in ranges)
