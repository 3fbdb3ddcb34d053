"""Pairing of a directory of predictions for each class with class labels."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile
from edgekit.io.class_directories import (
    CLASS_LIST_FILE,
    find_class_directories,
    format_class_directory,
    read_class_list,
)
from edgekit.labels import Encoding, GroundTruth, LabelReader
from edgekit.labels.encoding import format_value_list
from edgekit.scoring.evaluation import Case, CaseList
from edgekit.scoring.file_pairing import find_masks, find_predictions, pair_files, pair_names
from edgekit.scoring.prediction_reader import PredictionReader
from edgekit.scoring.predictions import LoadedPrediction, load_prediction
from edgekit.scoring.settings import ScoreSettings

if TYPE_CHECKING:
    from edgekit.datasets.benchmarks.semantic import SemanticBenchmark

log = logging.getLogger(__name__)


class ClassDirectory(NamedTuple):
    """The predictions of one class."""

    label_index: int
    """The class's index in the labels."""
    path: Path


def pair_class_directories(
    root: Path,
    label_path: Path,
    mask_path: Path | None,
    prediction_reader: PredictionReader,
    label_reader: LabelReader,
    subset: bool,
) -> CaseList:
    """Implement `pair_folders` for the class directories in `root`.

    The classes are those of `label_reader.encoding`, or else those that `edgekit predict` listed.
    """
    encoding = label_reader.encoding
    if not encoding.class_names:
        class_list = read_class_list(root)
        if not (class_list and all(class_list.values())):
            raise EdgekitError(
                f"{root} does not record the label value of each class. Pass them, as in "
                "--class-names 1:road,2:river."
            )
        pairs = tuple((value, name) for name, values in class_list.items() for value in values)
        encoding = replace(encoding, class_names=pairs)
    directories = select_class_directories(root, list(encoding.values_by_class))
    pairings = [pair_files(path, label_path, subset) for _, path in directories.values()]
    first_pairs = pairings[0].pairs
    masks = find_masks(mask_path, first_pairs) if mask_path else {}
    label_reader = replace(label_reader, encoding=encoding).surveyed(pairings[0].label_files)
    log.info("The labels are read as: %s.", label_reader.encoding.describe())
    reader = _ClassReader(
        directories,
        [{name: file for name, (file, _) in pairing.pairs.items()} for pairing in pairings],
        lambda name: label_reader.read(first_pairs[name][1], masks.get(name)),
        prediction_reader,
    )
    return reader.list_cases(label_reader.encoding, [x.skipped_images for x in pairings])


def pair_benchmark_directories(
    predictions: Path | str,
    benchmark: "SemanticBenchmark",
    settings: ScoreSettings,
    *,
    subset: bool = False,
    resize: bool = False,
    invert: bool | None = None,
    nodata: str | None = None,
) -> CaseList:
    """Pair class directories with the labels of SBD or Cityscapes. No image is read.

    Args:
        predictions: The directory that holds `class_001`, `class_002` and so on.
        benchmark: The data set. Its subset that has the most predicted images is scored.
        settings: The protocols and the tolerance, which determine the labels.
        subset, resize, invert, nodata: As in `pair_folders`.

    Raises:
        EdgekitError: The files cannot be paired, or other classes were predicted.
    """
    assert settings.tolerance is not None
    directories = select_class_directories(expand_path(predictions), benchmark.class_names)
    files = [_index_predictions(path, benchmark) for _, path in directories.values()]
    mask_files = max(benchmark.find_mask_files().values(), key=lambda x: len(x.keys() & files[0]))
    pairings = [
        pair_names(class_files, mask_files, directory.path, benchmark.root, subset)
        for class_files, directory in zip(files, directories.values(), strict=True)
    ]
    read_labels = partial(
        benchmark.read_ground_truth, protocol=settings.protocols[0], tolerance=settings.tolerance
    )
    reader = _ClassReader(
        directories,
        [{name: file for name, (file, _) in pairing.pairs.items()} for pairing in pairings],
        lambda name: read_labels(mask_files[name]),
        PredictionReader(True, resize, invert, nodata),
        benchmark.halved_size,
        settings.protocols,
    )
    return reader.list_cases(benchmark.encoding, [pairing.skipped_images for pairing in pairings])


@dataclass(frozen=True)
class _ClassReader:
    """Reads an image's labels once, with the prediction of each class."""

    directories: Mapping[str, ClassDirectory]
    files_by_class: Sequence[Mapping[str, ImageFile]]
    read_labels: Callable[[str], GroundTruth]
    prediction_reader: PredictionReader
    halved_size: tuple[int, int] | None = None
    protocols: Sequence[str] = ()

    def list_cases(
        self, encoding: Encoding, skipped: Sequence[Mapping[str, list[str]]]
    ) -> CaseList:
        """Return a case for each image that every class has. `skipped` has an entry per class."""
        names = sorted(set.intersection(*map(set, self.files_by_class)))
        cases = (Case(name, partial(self.read, name), encoding) for name in names)
        skipped_images = {
            reason: sorted({name for entry in skipped for name in entry[reason]})
            for reason in skipped[0]
        }
        self._check_scale(names)
        return CaseList(cases, skipped_images, tuple(self.directories))

    def read(self, name: str) -> tuple[Any, NDArray[np.bool_], NDArray[np.bool_] | None]:
        labels, ignore = self.read_labels(name)
        indices = [directory.label_index for directory in self.directories.values()]
        labels = labels.reshape(-1, *labels.shape[-3:])[indices]
        class_ignore_masks: Any = [ignore] * len(indices)
        if ignore is not None and ignore.ndim == 3:
            class_ignore_masks = ignore[indices]
        files = [class_files[name] for class_files in self.files_by_class]
        loaded = list(map(load_prediction, files))

        def prepare_maps(predictions: Sequence[LoadedPrediction]) -> tuple[NDArray, Any]:
            reader = self.prediction_reader
            prepared = map(reader.prepare, files, predictions, labels, class_ignore_masks)
            maps, masks = zip(*prepared, strict=True)
            for arguments in zip(files, maps, labels, masks, strict=True):
                reader.check_polarity(*arguments)
            if all(mask is masks[0] for mask in masks):
                return np.array(maps), masks[0]
            no_pixels = np.zeros(maps[0].shape, bool)
            return np.array(maps), np.array([no_pixels if x is None else x for x in masks])

        if any(prediction.pixels.shape != self.halved_size for prediction in loaded):
            maps, ignore = prepare_maps(loaded)
            return maps, labels, ignore
        maps_by_protocol = {}
        for protocol in self.protocols:
            halved = [_halve_prediction(x, is_crisp=protocol == "crisp") for x in loaded]
            maps_by_protocol[protocol], ignore = prepare_maps(halved)
        return maps_by_protocol, labels, ignore

    def _check_scale(self, names: Sequence[str]) -> None:
        """Read maps until one exceeds 1, since the map of an absent class may rightly be faint."""
        unscaled_files = []
        for file in (files[name] for name in names for files in self.files_by_class):
            if (maximum := load_prediction(file).pixels.max()) > 1:
                return
            if maximum == 1:
                unscaled_files.append(file)
        if unscaled_files:
            raise EdgekitError(
                "The predictions have only the gray levels 0 and 1, of 255. Multiply them by 255 "
                f"before saving:{format_bullet_list(unscaled_files)}"
            )


def _halve_prediction(prediction: LoadedPrediction, is_crisp: bool) -> LoadedPrediction:
    """Take every second pixel, as the toolbox does. That would drop half of a crisp map's lines."""
    pixels, valid = prediction
    halved = pixels[1::2, 1::2]
    if is_crisp:
        halved = np.maximum.reduce([halved, pixels[::2, ::2], pixels[::2, 1::2], pixels[1::2, ::2]])
    return LoadedPrediction(halved, None if valid is None else valid[1::2, 1::2])


def _index_predictions(directory: Path, benchmark: "SemanticBenchmark") -> dict[str, ImageFile]:
    files: dict[str, ImageFile] = {}
    for file in (match.path for match in find_predictions(directory)):
        name = benchmark.get_sample_name(file)
        if files.setdefault(name, file) != file:
            raise EdgekitError(f"{files[name]} and {file} both predict {name}. Remove one.")
    return files


def select_class_directories(root: Path, class_names: Sequence[str]) -> dict[str, ClassDirectory]:
    """Return the directory of each of `class_names` that has predictions."""
    paths = find_class_directories(root)
    if not paths and len(class_names) == 1:
        return {class_names[0]: ClassDirectory(0, root)}
    if not paths:
        raise EdgekitError(
            f"{root} has no directory for any class. Save each class's predictions in "
            f"{format_class_directory(0)} to {format_class_directory(len(class_names) - 1)}."
        )
    predicted_names = list(read_class_list(root))
    if predicted_names and (unknown_names := set(class_names) - set(predicted_names)):
        raise EdgekitError(
            f"{root / CLASS_LIST_FILE} lists the classes {format_value_list(predicted_names)}, so "
            f"{format_value_list(unknown_names)} cannot be scored. Use the names in that file."
        )
    indices = {name: index for index, name in enumerate(predicted_names or class_names)}
    extra_paths = [path for index, path in paths.items() if not 0 <= index < len(class_names)]
    if extra_paths and not predicted_names:
        raise EdgekitError(
            f"There are {len(class_names)} classes, counted from 1, so these directories belong "
            f"to none:{format_bullet_list(extra_paths)}"
        )
    directories = {
        name: ClassDirectory(label_index, paths[indices[name]])
        for label_index, name in enumerate(class_names)
        if indices[name] in paths
    }
    if not directories:
        raise EdgekitError(f"{root} has no directory for {format_value_list(class_names)}.")
    if len(directories) < len(class_names):
        log.warning(
            "Only %d of the %d classes have a directory in %s, so the mean covers only %s.",
            *(len(directories), len(class_names), root, format_value_list(directories)),
        )
    return directories
