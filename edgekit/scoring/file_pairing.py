"""Pairing of prediction, label and mask files by name."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from edgekit import images
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile
from edgekit.images.patterns import Match, find_matches, is_pattern
from edgekit.io.class_directories import find_class_directories
from edgekit.labels import SUFFIXES, SUPPORTED_FORMATS, LabelFile
from edgekit.labels.pairing import assign_labels, assign_masks, index_by_key
from edgekit.labels.suggestions import suggest_pair_patterns
from edgekit.scoring.predictions import PREDICTION_SUFFIXES
from edgekit.scoring.result import PLOT_STEM, SCORES_FILE

_MULTI_IMAGE_LABEL_SUFFIXES = (".json", ".xml")

type FilePairs = dict[str, tuple[ImageFile, Sequence[LabelFile]]]


class Pairing(NamedTuple):
    """The prediction and label files of each image, by its name."""

    pairs: FilePairs
    label_files: list[LabelFile]
    """Unpaired files are included, because all labels together determine the encoding."""
    skipped_images: dict[str, list[str]]


def _find_files(path: Path, suffixes: frozenset[str]) -> list[Match]:
    if not path.exists() and not is_pattern(path):
        raise EdgekitError(f"{path} does not exist. Pass a directory, a file or a pattern.")
    return find_matches(Path(), path, suffixes)


def _is_report_plot(path: Path) -> bool:
    """Return whether `path` is the plot of an `eval --out` inside the prediction directory."""
    return path.stem == PLOT_STEM and path.with_name(SCORES_FILE).exists()


def find_predictions(path: Path) -> list[Match]:
    """Return the predictions in a directory or pattern, or raise an `EdgekitError` for none."""
    matches = _find_files(path, PREDICTION_SUFFIXES)
    if predictions := [match for match in matches if not _is_report_plot(match.path)]:
        return predictions
    raise EdgekitError(f"No predictions in {path}: it has no images, .npy or .mat files.")


def pair_files(prediction_path: Path, label_path: Path, subset: bool) -> Pairing:
    """Pair files by name. `pair_folders` describes the arguments and the errors."""
    prediction_matches = find_predictions(prediction_path)
    label_matches = _find_files(label_path, SUFFIXES)
    are_single_files = prediction_path.is_file() and label_path.is_file()
    if are_single_files and label_path.suffix.lower() not in _MULTI_IMAGE_LABEL_SUFFIXES:
        prediction_matches = [prediction_matches[0]._replace(name=label_path.stem)]
    predictions_by_key = index_by_key(prediction_matches)
    labels_by_key = assign_labels(label_matches, predictions_by_key)
    predictions = {"/".join(filter(None, key)): file for key, file in predictions_by_key.items()}
    labels = {"/".join(filter(None, key)): files for key, files in labels_by_key.items()}
    if not labels:
        raise EdgekitError(
            f"No labels in {label_path}: the supported formats are {SUPPORTED_FORMATS}."
        )
    if are_single_files and len(predictions) == len(labels) == 1:
        predictions = dict(zip(labels, predictions.values(), strict=True))
    return pair_names(predictions, labels, prediction_path, label_path, subset)


def pair_names(
    predictions: Mapping[str, ImageFile],
    labels: Mapping[str, Sequence[LabelFile]],
    prediction_path: Path,
    label_path: Path,
    subset: bool,
) -> Pairing:
    """Pair the files that were found in the two paths, by their keys. See `pair_files`."""
    paired_names = sorted(predictions.keys() & labels.keys())
    unpredicted_names = sorted(labels.keys() - predictions.keys())
    unlabeled_names = sorted(predictions.keys() - labels.keys())
    unpredicted_files = [labels[name][0] for name in unpredicted_names]
    unlabeled_files = [predictions[name] for name in unlabeled_names]
    class_directories = find_class_directories(prediction_path).values()
    if not paired_names and class_directories and prediction_path not in class_directories:
        raise EdgekitError(
            f"No prediction in {prediction_path} has a label's name. To score its class "
            "directories together, add --class-names, --dataset sbd or --dataset cityscapes."
        )
    if not paired_names:
        raise EdgekitError(
            f"No prediction has a label's name: {prediction_path} holds, for example, "
            f"{unlabeled_files[0]}. Files are paired by their relative path without the suffix, so "
            "pass the directory of one split, or patterns with <name>. Predictions are missing "
            f"for:{format_bullet_list(unpredicted_files, 5)}"
            f"{suggest_pair_patterns(prediction_path, label_path)}"
        )
    if unpredicted_names and not subset:
        raise EdgekitError(
            f"Predictions for {len(unpredicted_names)} of {len(labels)} labels are missing from "
            f"{prediction_path}. Add them, or pass --subset to score only the paired images:"
            f"{format_bullet_list(unpredicted_files)}"
        )
    if unlabeled_names and not subset:
        raise EdgekitError(
            f"Labels for {len(unlabeled_names)} of {len(predictions)} predictions are missing from "
            f"{label_path}. Add them (an empty label for an image without any structure), or pass "
            f"--subset to score only the paired images:{format_bullet_list(unlabeled_files)}"
        )
    return Pairing(
        {name: (predictions[name], labels[name]) for name in paired_names},
        [file for files in labels.values() for file in files],
        {"missing_prediction": unpredicted_names, "missing_label": unlabeled_names},
    )


def find_masks(mask_path: Path, names: Collection[str]) -> dict[str, ImageFile]:
    """Return the mask file of each image in `names`, or raise an `EdgekitError`."""
    matches = _find_files(mask_path, images.SUFFIXES)
    masks_by_key = assign_masks(matches, [(None, name) for name in names])
    masks = {name: file for (_, name), file in masks_by_key.items()}
    if missing_names := [name for name in names if name not in masks]:
        raise EdgekitError(
            f"{mask_path} has no mask for these images. Add them, or pass a pattern with <name>:"
            f"{format_bullet_list(missing_names)}"
        )
    return masks
