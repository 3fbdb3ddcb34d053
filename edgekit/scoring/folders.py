"""Pairing of a directory of predictions with a directory of labels."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from edgekit._utils.paths import expand_path
from edgekit.config.tasks import TaskName, get_task
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile, Map
from edgekit.io.class_directories import read_class_list
from edgekit.labels import Encoding, LabelReader, Labels
from edgekit.labels.cache import LayerCache
from edgekit.scoring.class_pairing import pair_class_directories
from edgekit.scoring.evaluation import Case, CaseList
from edgekit.scoring.file_pairing import FilePairs, find_masks, pair_files
from edgekit.scoring.prediction_reader import PredictionReader
from edgekit.scoring.predictions import load_prediction
from edgekit.scoring.validation import IgnoreMask, is_inverted

log = logging.getLogger(__name__)

_SAMPLE_SIZE = 5
_MAX_TINY_PIXELS = 100 * 100


def pair_folders(
    predictions: Path | str,
    labels: Path | str,
    task: TaskName = "edge",
    *,
    subset: bool = False,
    resize: bool = False,
    invert: bool | None = None,
    encoding: Encoding | Mapping[str, Any] | None = None,
    mask: Path | str | None = None,
    nodata: str | None = None,
) -> CaseList:
    """Pair prediction files with label files by name, for `evaluate`.

    If `encoding.class_names` or the list that `edgekit predict` wrote names classes, `predictions`
    holds the directories `class_001`, `class_002` and so on, and each class is scored separately.

    Args:
        predictions: A directory, a pattern with `<name>`, or one file.
        labels: A directory, a pattern with `<name>`, or one file.
        task: The task, which determines how labels are decoded.
        subset: Skip labels without a prediction and predictions without a label, and record them
            in the result. Otherwise either is an error.
        resize: Resize each prediction to its label's size, by bilinear interpolation.
        invert: Whether the predictions are dark on white. It is required if any appears to be.
        encoding: The label encoding, or the keys of it that cannot be inferred.
        mask: A directory, pattern or file of masks. Pixels outside an image's mask are ignored.
        nodata: How to treat a prediction's NaN or nodata pixels that are not already ignored:
            "ignore" excludes them and "zero" scores them as 0. It is required if there are any.

    Returns:
        One case for each pair, sorted by name. Files are read when a case is scored.

    Raises:
        EdgekitError: The files cannot be paired, the label encoding is ambiguous, a class was not
            predicted, or the predictions were saved inverted or with only the gray levels 0 and 1.
    """
    prediction_reader = PredictionReader(get_task(task).is_thin, resize, invert, nodata)
    if not isinstance(encoding, Encoding):
        encoding = Encoding.from_dict(encoding or {})
    prediction_path, label_path = expand_path(predictions), expand_path(labels)
    mask_path = expand_path(mask) if mask else None
    label_reader = LabelReader(get_task(task).name, encoding)
    if encoding.class_names or read_class_list(prediction_path):
        return pair_class_directories(
            prediction_path, label_path, mask_path, prediction_reader, label_reader, subset
        )
    pairing = pair_files(prediction_path, label_path, subset)
    masks = find_masks(mask_path, pairing.pairs) if mask_path else {}
    layer_cache = LayerCache(label_reader.read_layers)
    workers = 1 if _has_tiny_predictions(pairing.pairs) else None
    label_reader = label_reader.surveyed(pairing.label_files, layer_cache, workers)
    log.info("The labels are read as: %s.", label_reader.encoding.describe())

    reader = _PairReader(pairing.pairs, masks, label_reader, layer_cache, prediction_reader)
    _validate_prediction_sample(reader)
    cases = (
        Case(name, partial(reader.read_validated, name), label_reader.encoding)
        for name in pairing.pairs
    )
    return CaseList(cases, pairing.skipped_images, workers=workers)


@dataclass(frozen=True)
class _PairReader:
    """Reads a prediction with its labels, under the options of `pair_folders`."""

    pairs: FilePairs
    masks: Mapping[str, ImageFile]
    label_reader: LabelReader
    layer_cache: LayerCache
    prediction_reader: PredictionReader

    def read(self, name: str) -> tuple[Map, Labels, IgnoreMask]:
        prediction_file, label_files = self.pairs[name]
        loaded = load_prediction(prediction_file)
        labels, ignore = self.label_reader.read(label_files, self.masks.get(name), self.layer_cache)
        prediction, ignore = self.prediction_reader.prepare(prediction_file, loaded, labels, ignore)
        return prediction, labels, ignore

    def read_validated(self, name: str) -> tuple[Map, Labels, IgnoreMask]:
        arrays = self.read(name)
        self.prediction_reader.check_polarity(self.pairs[name][0], *arrays)
        return arrays


def _sample_names(pairs: FilePairs) -> list[str]:
    return list(pairs)[:: math.ceil(len(pairs) / _SAMPLE_SIZE)]


def _has_tiny_predictions(pairs: FilePairs) -> bool:
    """Return whether the maps are so small that threads would mostly contend for the GIL."""
    try:
        sizes = (load_prediction(pairs[name][0]).pixels.size for name in _sample_names(pairs))
        return all(size <= _MAX_TINY_PIXELS for size in sizes)
    except EdgekitError:  # `evaluate` reports it, together with all other errors.
        return False


def _validate_prediction_sample(reader: _PairReader) -> None:
    """Reject a directory early if most of a sample of its predictions were saved incorrectly."""
    sample_size, unscaled_files, inverted_files = 0, [], []
    for name in _sample_names(reader.pairs):
        try:
            prediction, labels, ignore = reader.read(name)
        except EdgekitError:  # `evaluate` reports it, together with all other errors.
            continue
        minimum, maximum = prediction.min(), prediction.max()
        if minimum == maximum:  # A constant prediction reveals neither scale nor polarity.
            continue
        sample_size += 1
        if (minimum, maximum) == (0, 1):
            unscaled_files.append(reader.pairs[name][0])
        if reader.prediction_reader.invert is not False and is_inverted(prediction, labels, ignore):
            inverted_files.append(reader.pairs[name][0])
    if len(unscaled_files) > sample_size / 2:
        raise EdgekitError(
            "The predictions have only the gray levels 0 and 1, of 255. Multiply them by 255 "
            f"before saving. Examples:{format_bullet_list(unscaled_files)}"
        )
    if len(inverted_files) > sample_size / 2:
        raise EdgekitError(
            f"Each of these predictions {reader.prediction_reader.describe_inversion()}"
            f"{format_bullet_list(inverted_files)}"
        )
