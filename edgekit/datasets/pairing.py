"""Sources that pair an image file with its label files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgekit import images
from edgekit.config.bands import BandConfig
from edgekit.datasets.base import Sample
from edgekit.datasets.thumbnails import get_stored_image, load_thumbnail
from edgekit.errors import EdgekitError
from edgekit.images import ImageFile, SensorRange
from edgekit.io.rasters import open_plain_image
from edgekit.labels import LabelFile, LabelReader

type Size = tuple[int, int]
"""(height, width) in pixels."""

_ASPECT_RATIO_TOLERANCE = 0.02


@dataclass(frozen=True)
class ReadOptions:
    """The decoding settings that all files of one data set share.

    Attributes:
        reader: Decodes the label files.
        sensor_range: The (minimum, maximum) that is scaled to 8 bits.
        resize_labels: Whether a label with its image's aspect ratio is resized to the image.
        band_config: The channels to read. If None, images are read as RGB with `sensor_range`.
    """

    reader: LabelReader
    sensor_range: SensorRange | None = None
    resize_labels: bool = False
    band_config: BandConfig | None = None

    def check_size(self, file: LabelFile, label_size: tuple[int, ...], image_size: Size) -> None:
        """Raise `EdgekitError` if the label or mask in `file` does not fit its image."""
        aspect_change = (label_size[0] * image_size[1]) / max(label_size[1] * image_size[0], 1)
        is_resizable = self.resize_labels and abs(aspect_change - 1) <= _ASPECT_RATIO_TOLERANCE
        if label_size == image_size or is_resizable:
            return
        is_transposed = label_size == image_size[::-1]
        orientation_hint = (
            " If it was drawn on the stored pixels of an image with an EXIF orientation, set "
            "`data.encoding.orientation=stored`."
        )
        raise EdgekitError(
            f"{file} is {label_size[0]}x{label_size[1]} but its image is "
            f"{image_size[0]}x{image_size[1]} (height x width). "
            f"Save the label at the image's size.{orientation_hint if is_transposed else ''}"
        )


@dataclass(frozen=True)
class Pair:
    """A source that reads an image file and its label files.

    Attributes:
        name: Unique within the split.
        image: The image file.
        labels: The label files. An unlabeled image has none.
        mask: An image that is dark at the pixels to ignore.
        bands: The image bands to read, counted from 1.
        options: Set by the data set after it has inspected all of its files.
        is_rescaled: Whether the files are a stored copy at another scale.
        extra_files: The files with the image's further bands.
    """

    name: str
    image: ImageFile
    labels: tuple[LabelFile, ...] = ()
    mask: ImageFile | None = None
    bands: tuple[int, ...] | None = None
    options: ReadOptions | None = None
    is_rescaled: bool = False
    extra_files: tuple[ImageFile, ...] = ()

    is_repeatable = True

    def read(self) -> Sample:
        """Decode the files. The image's invalid pixels (nodata, NaN) join `Sample.ignore`."""
        assert self.options
        image, valid = self._load_image()
        size = image.shape[:2]
        labels, ignore = np.zeros((0, *size), bool), None
        if self.labels:
            get_layers = self._read_layers(size).__getitem__
            labels, ignore = self.options.reader.read(
                self.labels, self.mask, get_layers, size, image=self.image
            )
        if valid is not None:
            labels, ignore = labels & valid, ~valid if ignore is None else ignore | ~valid
        return Sample(image, labels, ignore, is_rescaled=self.is_rescaled)

    def problem(self) -> str | None:
        """Return the first decoding error. Headers alone would not reveal a truncated file."""
        assert self.options
        try:
            size = images.read_image_size(self.image)
            if stored_image := get_stored_image(self):
                load_thumbnail(stored_image)
            with open_plain_image(self.image) as plain_image:
                has_band_choice = (
                    not plain_image or self.bands is not None or self.options.band_config
                )
            if has_band_choice:  # A thumbnail validates neither the bands nor the sensor range.
                self._load_image()
            self._read_layers(size)
            if self.mask:
                mask_size = self.options.reader.read_valid_region(self.mask, self.image).shape
                self.options.check_size(self.mask, mask_size, size)
        except EdgekitError as error:
            return str(error)
        return None

    def _load_image(self) -> images.LoadedImage:
        assert self.options
        if config := self.options.band_config:
            return images.load_channels((self.image, *self.extra_files), config, self.bands)
        return images.load_image(self.image, self.options.sensor_range, self.bands)

    def _read_layers(self, image_size: Size) -> dict[LabelFile, list]:
        assert self.options
        layers_by_file = {
            file: self.options.reader.read_layers(file, self.image) for file in self.labels
        }
        for file, layers in layers_by_file.items():
            for layer in layers:
                self.options.check_size(file, layer.values.shape, image_size)
        return layers_by_file


@dataclass(frozen=True)
class IncompletePair:
    """A source whose image, label or mask is missing.

    It stays in its split and fails validation, so that no image count changes silently.
    """

    name: str
    message: str

    def read(self) -> Sample:
        raise EdgekitError(self.message)

    def problem(self) -> str:
        return self.message


def pair_files(
    image_files: Mapping[str, ImageFile],
    label_files: Mapping[str, tuple[LabelFile, ...]],
    directories: tuple[Path, Path],
    names: Iterable[str] | None = None,
) -> list[Pair | IncompletePair]:
    """Pair each image with the labels of the same name.

    Args:
        image_files: Images by name.
        label_files: Labels by name.
        directories: The image directory and the label directory, for error messages.
        names: The names to pair. By default, those of all images and labels.

    Returns:
        One source for each name, sorted by name.
    """
    image_directory, label_directory = directories

    def make_pair(name: str) -> Pair | IncompletePair:
        if name in image_files and name in label_files:
            return Pair(name, image_files[name], label_files[name])
        if name in image_files:
            message = f"{image_files[name]} has no label of that name in {label_directory}."
        elif name in label_files:
            message = f"{label_files[name][0]} has no image of that name in {image_directory}."
        else:
            message = f"{name} is in the split's list, but not in {image_directory}."
        return IncompletePair(name, message)

    unique_names = {*image_files, *label_files} if names is None else set(names)
    return [make_pair(name) for name in sorted(unique_names)]
