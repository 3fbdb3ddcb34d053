"""Conversion of whatever a model is called on to that model's input channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.paths import expand_path
from edgekit.config.band_values import SensorRange
from edgekit.config.bands import (
    BandConfig,
    ExtraFileLayout,
    SensorRanges,
    parse_sensor_ranges,
)
from edgekit.config.model import ModelConfig
from edgekit.errors import EdgekitError
from edgekit.images import (
    SUFFIXES,
    Bands,
    BandSelectionError,
    ImageFile,
    LoadedImage,
    Page,
    Raster,
    fit_band_config,
    load_channels,
    load_image,
)
from edgekit.images.bands import select_bands
from edgekit.images.channels import BandSource
from edgekit.images.extra_files import ExtraBands, ExtraFileFinder, parse_extra_bands
from edgekit.images.patterns import find_matches
from edgekit.images.reading import choose_value_range
from edgekit.inference.conversion import Input, is_tensor

if TYPE_CHECKING:
    from torch import Tensor

_MAX_UNSELECTED_CHANNELS = 4  # A tensor with more is probably channels-last.


@dataclass(frozen=True)
class InputReader:
    """Reads images as one model takes them. Its methods are thread-safe.

    Attributes:
        band_config: The model's channels, or None if it takes RGB.
        bands: The user's selection of bands, counted from 1.
        sensor_range: The range of a model that takes RGB. If None, each image has its own.
        finder: Locates the extra files of an image file.
        requires_extra_files: Whether a missing extra file is always an error. Otherwise, a file
            that has all channels needs none.
        checks_ranges: Whether an image whose values do not fit the ranges is rejected.
    """

    band_config: BandConfig | None = None
    bands: Bands | None = None
    sensor_range: SensorRange | None = None
    finder: ExtraFileFinder | None = None
    requires_extra_files: bool = False
    checks_ranges: bool = True

    @classmethod
    def from_config(
        cls,
        config: ModelConfig,
        bands: Bands | None = None,
        sensor_range: SensorRanges | None = None,
        extra_bands: ExtraBands | None = None,
    ) -> Self:
        """Create the reader of a model, with the options of `edgekit.load`.

        Raises:
            EdgekitError: If an option is invalid, or does not fit the model's channels.
        """
        ranges = parse_sensor_ranges(sensor_range, "sensor_range")
        patterns, band_config = parse_extra_bands(extra_bands), config.resolve_bands()
        file_count = len(band_config.counts) - 1 if band_config else 0
        if patterns and len(patterns) != file_count:
            raise EdgekitError(
                f"--extra-bands has {len(patterns)} pattern(s), but the model was trained with "
                f"{file_count}. To add bands to a model, fine-tune it with `data.extra_bands`."
            )
        if band_config is None:
            if len(ranges) > 1:
                raise EdgekitError(
                    f"The model takes RGB images with one `sensor_range`, got {len(ranges)} ranges."
                )
            return cls(None, bands, ranges[0] if ranges else config.sensor_range)
        finder = _create_finder(band_config.extra_files, patterns)
        # If training selected bands, an image's unselected ones must not replace a missing file.
        requires_extra_files = bool(patterns or (band_config.numbers and bands is None))
        return cls(band_config.with_ranges(ranges), bands, None, finder, requires_extra_files)

    def load(self, source: Input | Raster | tuple[Raster, ...]) -> LoadedImage:
        """Read an image, or a tuple of an image and the sources of its extra bands.

        Returns:
            The pixels (H, W, C) and the validity mask. The pixels are uint8 or float32 in [0, 1].

        Raises:
            EdgekitError: If the image cannot be read, or does not fit the channels or the ranges.
        """
        is_tuple = type(source) in (tuple, list)  # A Raster is a named tuple.
        sources: list = list(source) if is_tuple else [source]  # type: ignore[arg-type]
        if self.band_config is None:
            if len(sources) != 1:
                raise EdgekitError(
                    f"The model takes one image, got a {type(source).__name__} of {len(sources)}. "
                    "For several images, call `many`."
                )
            return self._load_rgb(sources[0])
        sources = [self._convert_tensor(x) if is_tensor(x) else x for x in sources]
        if self.finder and isinstance(source, str | Path | Page):
            file = source if isinstance(source, Page) else expand_path(source)
            return self.read_with_extra_files(
                file, lambda extra_files: self._load_channels([file, *extra_files])
            )
        return self._load_channels(sources)

    def read_with_extra_files[Result](
        self, file: ImageFile, read: Callable[[Sequence[ImageFile]], Result]
    ) -> Result:
        """Call `read` on the extra files of `file`, or on none if `file` has all channels itself.

        Args:
            file: The image.
            read: Raises a `BandSelectionError` if the files lack a channel.

        Raises:
            EdgekitError: If an extra file is missing, and is needed.
        """
        try:
            extra_files = self.finder.find_files(file) if self.finder else ()
        except EdgekitError as missing_file_error:
            if self.requires_extra_files:
                raise
            try:
                return read(())
            except BandSelectionError:
                raise missing_file_error from None
        return read(extra_files)

    def freeze_ranges(self, *sample: Raster) -> Self:
        """Return a reader for the windows of one scene, which scales all alike and rejects none.

        Args:
            *sample: Representative pixels of the scene, and then of each of its extra files.

        Raises:
            EdgekitError: If the sample does not fit the channels or the ranges.
        """
        self.load(sample)
        if self.band_config is None:
            selected = select_bands(sample[0], "The scene", self.bands)
            sensor_range = self.sensor_range
            if selected.valid_values.size:
                sensor_range = choose_value_range(selected, sensor_range, is_file=True)
            return replace(self, sensor_range=sensor_range, checks_ranges=False)
        ranges = self.band_config.ranges or fit_band_config([sample], self.bands).ranges
        return replace(self, band_config=self.band_config.with_ranges(ranges), checks_ranges=False)

    def _load_channels(self, sources: list[BandSource]) -> LoadedImage:
        assert self.band_config
        return load_channels(
            sources,
            self.band_config,
            self.bands,
            check_ranges=self.checks_ranges,
            check_contrast=True,
        )

    def _load_rgb(self, source: Input | Raster) -> LoadedImage:
        array = self._convert_tensor(source) if is_tensor(source) else None
        image = load_image(
            source if array is None else array,  # type: ignore[arg-type]
            self.sensor_range,
            self.bands,
            check_range=self.checks_ranges,
            check_contrast=True,
        )
        if array is None or self.sensor_range or self.bands or image.valid is not None:
            return image
        # A float tensor that needs no conversion keeps its precision, as it would in a module.
        is_unconverted = array.dtype == np.float32 and array.shape == image.pixels.shape
        return LoadedImage(array) if is_unconverted else image

    def _convert_tensor(self, tensor: "Tensor") -> NDArray:
        """Convert (H, W) or (C, H, W) to an array (H, W) or (H, W, C)."""
        config = self.band_config
        max_channels = max(config.channel_count if config else 0, _MAX_UNSELECTED_CHANNELS)
        has_selection = self.bands or (config and config.numbers)
        is_valid = tensor.ndim == 3 and (has_selection or 1 <= len(tensor) <= max_channels)
        if tensor.ndim != 2 and not is_valid:
            raise EdgekitError(
                f"The tensor has shape {tuple(tensor.shape)}. An image must be (height, width), or "
                f"(channels, height, width) with 1 to {max_channels} channels unless `bands` is "
                "set."
            )
        array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
        return np.moveaxis(array, 0, -1) if array.ndim == 3 else array


def _create_finder(
    stored_layout: ExtraFileLayout | None, patterns: tuple[str, ...]
) -> ExtraFileFinder | None:
    """The user's patterns are relative to the working directory, if they match files there."""
    if not patterns:
        return ExtraFileFinder(stored_layout) if stored_layout else None
    image_stem = stored_layout.image_stem if stored_layout else "<name>"
    has_matches = all(find_matches(Path.cwd(), pattern, SUFFIXES) for pattern in patterns)
    layout = ExtraFileLayout(patterns=patterns, image_stem=image_stem)
    return ExtraFileFinder(layout, Path.cwd() if has_matches else None)
