"""A data set's band options: which bands it reads, from which files, and how they are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from edgekit.config.band_values import SensorRange
from edgekit.config.bands import BandConfig, ColorBandCount, ExtraFileLayout
from edgekit.datasets.base import Source
from edgekit.datasets.pairing import IncompletePair, Pair
from edgekit.datasets.scene_windows import check_same_grid
from edgekit.errors import EdgekitError
from edgekit.images import BandSelectionError, ImageFile, compute_sensor_range, fit_band_config
from edgekit.images.extra_files import ExtraFileFinder
from edgekit.io.image_files import SceneWindow, get_file_path

type ModelBands = BandConfig | Literal["fit"] | None
"""The channels that a data set must produce: a model's, None for RGB, or "fit" to measure them."""

BAND_OPTION_KEYS = frozenset({"bands", "extra_bands", "color_band_count", "modality"})
"""The options of a data set that can change its number of channels."""


@dataclass(frozen=True)
class BandOptions:
    """The recipe's band options, and the settings of the model that reads the data set.

    Attributes:
        root: The data set's directory.
        numbers: `data.bands`.
        extra_patterns: `data.extra_bands`.
        ranges: `data.sensor_range`, as no range, one for all bands, or one for each band.
        color_count: `data.color_band_count`.
        model_bands: The channels to produce.
        model_range: The sensor range of a model that takes RGB.
    """

    root: Path
    numbers: tuple[int, ...] | None = None
    extra_patterns: tuple[str, ...] = ()
    ranges: Sequence[SensorRange] = ()
    color_count: ColorBandCount | None = None
    model_bands: ModelBands = "fit"
    model_range: SensorRange | None = None

    def apply_to_sources(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Give each `Pair` the band selection and its extra files, or make it incomplete."""
        if self.numbers is None and not self.extra_patterns:
            return sources
        image_by_file: dict[ImageFile, ImageFile] = {}

        def update_pair(pair: Pair) -> Source:
            try:
                extra_files = self._finder.find_files(pair.image, pair.name)
                if extra_files and isinstance(pair.image, SceneWindow):
                    check_same_grid(pair.image.path, map(get_file_path, extra_files))
            except EdgekitError as error:
                return IncompletePair(pair.name, str(error))
            for file in extra_files:
                if (first_image := image_by_file.setdefault(file, pair.image)) != pair.image:
                    message = f"{file} matches both {first_image} and {pair.image}. Rename one."
                    return IncompletePair(pair.name, message)
            return replace(pair, bands=self.numbers, extra_files=extra_files)

        return [update_pair(source) if isinstance(source, Pair) else source for source in sources]

    def exclude_extra_files(self, paths: Sequence[Path]) -> Sequence[Path]:
        """Return `paths` without those that hold the extra bands of another one."""
        return self._finder.exclude_extra_files(paths) if self.extra_patterns else paths

    def resolve_scaling(
        self, pairs: Sequence[Pair], measure_rgb: bool = True
    ) -> tuple[SensorRange | None, BandConfig | None]:
        """Decide whether images are read as RGB with one range, or as bands with a range each.

        Args:
            pairs: A sample of the training images.
            measure_rgb: Whether images without band options may have more than 8 bits or 3 bands.

        Returns:
            The sensor range of RGB images and the band config, of which at most one is not None.

        Raises:
            EdgekitError: If the options do not fit the images or the model.
        """
        if isinstance(self.model_bands, BandConfig):
            return None, self.model_bands.with_ranges(self.ranges)
        needs_bands = bool(self.extra_patterns) or len(self.ranges) > 1
        if self.model_bands is None and needs_bands:
            raise EdgekitError(
                "The model takes RGB images with one range, so it cannot use `data.extra_bands`, "
                "or a `data.sensor_range` for each band. Remove the option."
            )
        has_options = needs_bands or self.numbers is not None or self.color_count is not None
        if self.model_bands is None or not has_options or not pairs:
            configured_range = self.ranges[0] if self.ranges else self.model_range
            if not measure_rgb or (configured_range and self.model_bands is None):
                return configured_range, None
            try:
                measured = compute_sensor_range((pair.image for pair in pairs), self.numbers)
                return configured_range or measured, None
            except BandSelectionError:
                if self.model_bands is None:
                    raise
        examples = [(pair.image, *pair.extra_files) for pair in pairs]
        config = fit_band_config(examples, self.numbers, self.color_count).with_ranges(self.ranges)
        if self.extra_patterns:
            layout = self._finder.describe_layout(pairs[0].image, pairs[0].name)
            config = config.model_copy(update={"extra_files": layout})
        return None, config

    @cached_property
    def _finder(self) -> ExtraFileFinder:
        layout = ExtraFileLayout(patterns=self.extra_patterns)
        return ExtraFileFinder(layout, self.root, search_parents=True)
