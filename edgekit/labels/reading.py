"""The label reader that `train`, `test`, `eval` and `data` share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit._utils.parallel import map_in_threads
from edgekit.config.tasks import TASKS, TaskName
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile, read_raster
from edgekit.labels.class_decoding import decode_class_maps, split_panoptic_ids
from edgekit.labels.class_layers import detect_class_layers, merge_class_layers
from edgekit.labels.decoding import decode_label_mask
from edgekit.labels.encoding import AmbiguousEncodingError, Encoding
from edgekit.labels.encoding_inference import infer_encoding, is_majority
from edgekit.labels.files import LabelFile, read_layers
from edgekit.labels.ignored_pixels import IgnoredPixels
from edgekit.labels.layer import Layer, Mask, merge_masks
from edgekit.labels.orientation import apply_image_orientation
from edgekit.labels.raster_layers import convert_to_layers
from edgekit.labels.statistics import LabelStatistics, compute_label_statistics
from edgekit.labels.width import Labels

type LayerSource = Callable[[LabelFile], list[Layer]]
"""A replacement for `LabelReader.read_layers`, such as a cache."""


class GroundTruth(NamedTuple):
    """The labels of one image."""

    labels: Labels
    """bool (annotators, H, W), or (K, annotators, H, W) for K > 1 classes."""
    ignore: Mask | None = None
    """bool (H, W): the pixels excluded from every loss and score. `labels` is False there."""


class _FileSummary(NamedTuple):
    statistics: list[LabelStatistics]
    has_class_layers: bool | None


@dataclass(frozen=True)
class LabelReader:
    """Reads the label files of one data set under one encoding."""

    task: TaskName
    encoding: Encoding
    drops_thin_parts: bool = False
    """Whether center lines come from the smoothed regions only, as for the benchmarks' masks."""

    def surveyed(
        self,
        files: Iterable[LabelFile],
        layers: LayerSource | None = None,
        workers: int | None = None,
    ) -> "LabelReader":
        """Return a reader whose encoding is completed from the statistics of `files`.

        Args:
            files: The label files of the data set. Unreadable ones are skipped.
            layers: Reads a file's layers. By default, `self.read_layers`.
            workers: The number of threads. By default, one per core.

        Raises:
            AmbiguousEncodingError: The files have several possible interpretations.
            EdgekitError: No file can be read, or a selected class occurs in none.
        """

        def summarize_file(file: LabelFile) -> _FileSummary | EdgekitError:
            try:
                file_layers = (layers or self.read_layers)(file)
            except EdgekitError as error:
                return error
            statistics = [
                compute_label_statistics(file, layer, self.encoding, self._expects_lines)
                for layer in file_layers
            ]
            return _FileSummary(statistics, detect_class_layers(file_layers))

        results = list(map_in_threads(summarize_file, files, workers))
        summaries = [result for result in results if isinstance(result, _FileSummary)]
        errors = [result for result in results if isinstance(result, EdgekitError)]
        statistics = [layer for summary in summaries for layer in summary.statistics]
        # If only empty labels are readable, the errors are the cause to report.
        if errors and all(len(layer.values) == 1 for layer in statistics):
            raise errors[0]
        if not self.encoding.layers:
            _check_layers_are_annotators(summaries)
        return replace(self, encoding=infer_encoding(statistics, self.encoding, TASKS[self.task]))

    def read_layers(self, file: LabelFile, image: ImageFile | None = None) -> list[Layer]:
        """Read the raw values of `file`, as one layer per annotator.

        Args:
            file: The label.
            image: The labeled image, whose EXIF orientation applies if `encoding.orientation` is
                "stored".

        Raises:
            EdgekitError: The file cannot be read, or is not a label.
        """
        variables = TASKS["saliency" if self.encoding.regions else self.task].mat_variables
        layers = read_layers(file, variables, self.encoding)
        if self.encoding.layers == "classes" and layers[0].form == "grayscale":
            layers = [merge_class_layers(layers, self.encoding, file)]
        elif divisor := self.encoding.instance_divisor:
            layers = [split_panoptic_ids(layer, divisor, file) for layer in layers]
        return self._apply_orientation(layers, file, image)

    def read_valid_region(self, mask: ImageFile, image: ImageFile | None = None) -> Mask:
        """Read a field-of-view mask as bool (H, W), True where it is bright.

        `image` is the masked image, as for `read_layers`.
        """
        layers = self._apply_orientation(convert_to_layers(read_raster(mask), mask), mask, image)
        if len(layers) > 1:
            raise EdgekitError(f"{mask} has {len(layers)} bands, but a mask must have one.")
        gray = layers[0].gray_levels
        return gray > gray.max() // 2

    def read(
        self,
        files: Sequence[LabelFile],
        mask: ImageFile | None = None,
        layers: LayerSource | None = None,
        size: tuple[int, int] | None = None,
        image: ImageFile | None = None,
    ) -> GroundTruth:
        """Read the labels of one image.

        Args:
            files: Its label files.
            mask: A field-of-view mask, whose dark pixels are ignored.
            layers: Reads a file's layers. By default, `self.read_layers` for `image`.
            size: The (height, width) to which regions are resized before lines are derived.
            image: The labeled image. Required if `encoding.orientation` is "stored".

        Returns:
            One map per annotator. For a task without lines, a single map (1, H, W) of the pixels
            that at least half of the annotators labeled. With several `encoding.class_names`, each
            class has such maps.

        Raises:
            EdgekitError: A file cannot be read, or the files differ in size.
        """
        if self.encoding.orientation == "stored" and image is None:
            raise EdgekitError(
                "The encoding orientation=stored needs the EXIF tags of the images, which scoring "
                "a directory of maps does not read. Use `edgekit test`, or rotate the labels."
            )
        read_file = layers or partial(self.read_layers, image=image)
        file_layers = [(file, layer) for file in files for layer in read_file(file)]
        arrays: list[tuple[LabelFile, NDArray]] = [
            (file, layer.values) for file, layer in file_layers
        ]
        outside = None
        if mask:
            outside = ~self.read_valid_region(mask, image)
            arrays.append((mask, outside))
        check_equal_sizes(arrays)
        if self.encoding.class_names:
            return self._decode_classes([layer for _, layer in file_layers], outside)

        decoded = [self._decode_layer(layer) for _, layer in file_layers]
        maps = [annotator_map for layer_maps, _ in decoded for annotator_map in layer_maps]
        ignore = merge_masks([*(ignore_mask for _, ignore_mask in decoded), outside])
        if size and maps[0].shape != size:
            maps = [_resize_mask(annotator_map, size) for annotator_map in maps]
            ignore = None if ignore is None else _resize_mask(ignore, size)
        labels = self._convert_to_labels(self._merge_instance_files(maps, files))
        return GroundTruth(labels if ignore is None else labels & ~ignore, ignore)

    @property
    def _expects_lines(self) -> bool:
        return TASKS[self.task].is_thin and not self.encoding.regions

    def _apply_orientation(
        self, layers: list[Layer], file: LabelFile, image: ImageFile | None
    ) -> list[Layer]:
        if image is None or self.encoding.orientation != "stored":
            return layers
        return apply_image_orientation(layers, file, image)

    def _decode_classes(self, layers: Sequence[Layer], outside: Mask | None) -> GroundTruth:
        decoded = [decode_class_maps(layer, self.encoding) for layer in layers]
        labels = np.stack([maps for maps, _ in decoded], axis=1)
        if not TASKS[self.task].is_thin and len(layers) > 1:
            labels = labels.mean(axis=1, keepdims=True) >= 0.5
        ignore = merge_masks([*(ignore_mask for _, ignore_mask in decoded), outside])
        labels = labels if ignore is None else labels & ~ignore
        return GroundTruth(labels if len(labels) > 1 else labels[0], ignore)

    def _decode_layer(self, layer: Layer) -> tuple[Sequence[NDArray], Mask | None]:
        """Return the foreground map of each annotator in `layer`, and the ignore mask."""
        ignored_pixels = IgnoredPixels(layer, self.encoding)
        maps = decode_label_mask(layer, self.encoding, ignored_pixels.mask, self._expects_lines)
        return ignored_pixels.fill_regions(list(maps))

    def _merge_instance_files(
        self, maps: list[NDArray], files: Sequence[LabelFile]
    ) -> list[NDArray]:
        """Merge the maps if the data set has one file per object, rather than per annotator."""
        if self._expects_lines or len(files) < 2 or self.encoding.kind == "votes":
            return maps
        coverage = np.count_nonzero(maps, axis=0)
        if self.encoding.kind == "instances" and all(len(np.unique(mask)) <= 2 for mask in maps):
            instance_ids = np.zeros(maps[0].shape, np.int32)
            for instance_id, mask in enumerate(maps, 1):
                instance_ids[mask > 0] = instance_id
            if (coverage > 1).sum() <= np.count_nonzero(instance_ids) / 4:
                return [instance_ids]
        elif sum(map(np.any, maps)) > 1 and coverage.max() == 1:
            raise AmbiguousEncodingError.from_choices(
                f"{files[0]} and {files[1]} label the same image but do not overlap, so they are "
                "unlikely to be two annotators' masks. If they are, keep only one of them.",
                {"kind=instances": "each file is one object"},
            )
        return maps

    def _convert_to_labels(self, maps: list[NDArray]) -> Labels:
        labels = np.array(
            [self._extract_lines(regions) for regions in maps] if self.encoding.regions else maps,
            bool,
            order="C",
        )
        if TASKS[self.task].is_thin or len(labels) == 1:
            return labels
        return labels.mean(axis=0, keepdims=True) >= 0.5

    def _extract_lines(self, region_ids: NDArray) -> Mask:
        from edgekit.labels import regions  # OpenCV and SciPy are slow to import.

        if self.encoding.regions == "outline":
            return regions.extract_outline(region_ids)
        if self.drops_thin_parts:
            return regions.extract_skeleton(region_ids > 0)
        has_instances = self.encoding.kind == "instances"
        return regions.extract_center_lines(region_ids if has_instances else region_ids > 0)


def read_labels(
    files: Sequence[LabelFile], task: TaskName, encoding: Encoding | None = None
) -> Labels:
    """Read one image's labels, with the encoding inferred from these files alone.

    For several images, use one `LabelReader.surveyed`, so that all share an encoding.

    Args:
        files: The image's label files.
        task: The name of the task.
        encoding: Settings that override the inference.

    Returns:
        A bool array (annotators, H, W).
    """
    reader = LabelReader(task, encoding or Encoding())
    get_layers = {file: reader.read_layers(file) for file in files}.__getitem__
    return reader.surveyed(files, get_layers, workers=1).read(files, layers=get_layers).labels


read_edges = partial(read_labels, task="edge")
read_skeleton = partial(read_labels, task="skeleton")
read_mask = partial(read_labels, task="saliency")


def _check_layers_are_annotators(summaries: Sequence[_FileSummary]) -> None:
    informative = [summary for summary in summaries if summary.has_class_layers is not None]
    if is_majority(bool(summary.has_class_layers) for summary in informative):
        example = next(summary.statistics for summary in informative if summary.has_class_layers)
        raise AmbiguousEncodingError.from_choices(
            f"{example[0].file} has {len(example)} maps (cells or bands) that are mostly empty or "
            "do not coincide, so they are unlikely to be annotators.",
            {
                "layers=classes": "each map is a class or object; `classes` selects some, from 1",
                "layers=annotators": "each map is one annotator's complete label",
            },
        )


def check_equal_sizes(arrays: Sequence[tuple[LabelFile, NDArray]]) -> None:
    """Raise an `EdgekitError` unless the (H, W) arrays of these files have one size."""
    if len({array.shape for _, array in arrays}) > 1:
        sizes = dict.fromkeys(
            f"{file} is {array.shape[0]}x{array.shape[1]}" for file, array in arrays
        )
        raise EdgekitError(
            f"The labels of one image differ in size (height x width):{format_bullet_list(sizes)}"
        )


def _resize_mask(mask: NDArray, size: tuple[int, int]) -> Mask:
    gray = Image.fromarray(mask > 0).convert("L")
    return np.array(gray.resize(size[::-1], Image.Resampling.BILINEAR)) >= 128
