"""The parts of `edgekit compare` that read labels, images or models: --labels, --show, --cost."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.paths import expand_path
from edgekit.config.tasks import TaskName
from edgekit.errors import EdgekitError, suggest_name
from edgekit.images import SUFFIXES, Map, quantize, read_image
from edgekit.labels import Encoding, LabelReader, Labels, find_labels, index_files_by_name
from edgekit.models.file_names import BEST_FILE
from edgekit.reports.comparison import Comparison
from edgekit.reports.example_figure import render_example_figure
from edgekit.scoring.agreement import compute_annotator_agreement
from edgekit.scoring.class_pairing import select_class_directories
from edgekit.scoring.curves import OperatingPoint
from edgekit.scoring.predictions import PREDICTION_SUFFIXES, read_prediction


class LabelSet:
    """The labels of a comparison's images, decoded with the encoding that they were scored with.

    Raises:
        EdgekitError: `directory` has no labels, or their encoding is ambiguous.
    """

    def __init__(
        self, directory: Path, comparison: Comparison, image_directory: Path | None = None
    ) -> None:
        self._directory, self._settings = expand_path(directory), comparison.settings
        results = [result for method in comparison.methods.values() for result in method.results]
        encoding = results[0].encoding if results else None
        if encoding and encoding.class_names:
            _reject_benchmark_labels(encoding, self._settings.task, self._directory)
        self._scored_names = results[0].names if results else ()
        names: Collection[str] = self._scored_names
        if image_directory:  # YOLO labels take their size from the image.
            image_files = index_files_by_name(expand_path(image_directory), SUFFIXES)
            names = image_files if image_files.keys() >= set(names) else names
        self._files = find_labels(self._directory, names)
        if not self._files:
            raise EdgekitError(f"There are no labels in {self._directory}.")
        self._reader = LabelReader(self._settings.task, encoding or Encoding()).surveyed(
            file for files in self._files.values() for file in files
        )

    def read(self, name: str) -> Labels:
        """Return the bool labels of the image `name`: (A, H, W), or (K, A, H, W) with classes."""
        labels = self._reader.read(_get_by_name(self._files, name, self._directory)).labels
        label_classes = list(self._reader.encoding.values_by_class)
        return _select_classes(labels, label_classes, self._settings.class_names)

    def compute_agreement(self) -> OperatingPoint | None:
        """Return the annotator agreement on the scored images, or None if it is undefined."""
        if self._settings.class_names:
            return None
        names = self._scored_names or self._files
        return compute_annotator_agreement(map(self.read, names), self._settings)


def measure_costs(comparison: Comparison) -> dict[str, dict[str, str]]:
    """Profile each method that is a run, and return its table cells by column title.

    Raises:
        EdgekitError: No method is a run.
    """
    if not (checkpoint_paths := _find_checkpoints(comparison)):
        raise EdgekitError(
            "--cost profiles the best.ckpt of a run directory, but no result has one. Omit --cost."
        )
    from edgekit.inference.profiling import BSDS_SIZE, profile_checkpoint
    from edgekit.models.checkpoint import Checkpoint

    return {
        name: profile_checkpoint(Checkpoint.open(path), BSDS_SIZE)["total"].format_columns()
        for name, path in checkpoint_paths.items()
    }


def render_examples(
    comparison: Comparison,
    image_names: Sequence[str],
    image_directory: Path,
    prediction_directories: Sequence[Path],
    labels: LabelSet | None,
) -> bytes:
    """Render the figure of `--show`, as the contents of a PNG file.

    Args:
        comparison: The methods. The predictions of a run are computed with its best checkpoint.
        image_names: The images to show.
        image_directory: The directory that holds them.
        prediction_directories: The stored predictions of each method that is not a run, in order.
        labels: The labels, or None to omit their column.

    Raises:
        EdgekitError: An image is missing, or the number of prediction directories is wrong.
    """
    checkpoint_paths = _find_checkpoints(comparison)
    stored_methods = [name for name in comparison.methods if name not in checkpoint_paths]
    if len(prediction_directories) != len(stored_methods):
        if not stored_methods:
            raise EdgekitError("Every result is a run that predicts its own maps. Omit --maps.")
        raise EdgekitError(
            f"--show requires --maps for each of {', '.join(stored_methods)}, "
            f"got {len(prediction_directories)}."
        )
    directories_by_method = dict(zip(stored_methods, prediction_directories, strict=True))
    image_files = index_files_by_name(expand_path(image_directory), SUFFIXES)
    images = [read_image(_get_by_name(image_files, name, image_directory)) for name in image_names]

    class_names = comparison.settings.class_names

    def get_predictions(method_name: str) -> list[Map]:
        if method_name in checkpoint_paths:
            from edgekit.inference.loading import load

            model = load(checkpoint_paths[method_name])
            all_maps = map(quantize, model.many(images))
            return [_select_classes(maps, model.class_names, class_names) for maps in all_maps]
        root = directories_by_method[method_name]
        if not class_names:
            return _read_predictions(root, image_names)
        encoding = comparison.methods[method_name].results[0].encoding
        all_names = list(encoding.values_by_class) if encoding else class_names
        directories = select_class_directories(expand_path(root), all_names or class_names)
        paths = [_get_by_name(directories, name, root).path for name in class_names]
        maps_by_class = [_read_predictions(path, image_names) for path in paths]
        return [np.stack(maps) for maps in zip(*maps_by_class, strict=True)]

    return render_example_figure(
        images,
        [labels.read(name) for name in image_names] if labels else [],
        {name: get_predictions(name) for name in comparison.methods},
        invert=comparison.settings.is_thin,
        class_names=class_names,
    )


def _reject_benchmark_labels(encoding: Encoding, task: TaskName, directory: Path) -> None:
    """A semantic benchmark derives its labels from several files, which `LabelReader` cannot."""
    from edgekit.datasets.benchmarks.cityscapes import Cityscapes
    from edgekit.datasets.benchmarks.sbd import SBD

    for benchmark in SBD, Cityscapes:
        if encoding == benchmark(task, directory).encoding:
            raise EdgekitError(
                f"--labels reads your own label files, but these results are scored on "
                f"{benchmark.__name__}. Omit it."
            )


def _select_classes(
    maps: NDArray[Any], source_names: Sequence[str], class_names: Sequence[str]
) -> NDArray[Any]:
    """Select the scored `class_names` from `maps` (K, ...), whose classes are `source_names`."""
    if len(source_names) < 2:
        return maps[None] if class_names else maps
    return maps[[list(source_names).index(name) for name in class_names]]


def _read_predictions(directory: Path, image_names: Sequence[str]) -> list[Map]:
    files = index_files_by_name(expand_path(directory), PREDICTION_SUFFIXES)
    return [read_prediction(_get_by_name(files, name, directory)) for name in image_names]


def _find_checkpoints(comparison: Comparison) -> dict[str, Path]:
    """Return the first seed's best checkpoint, for each method that is a run."""
    paths = {name: method.paths[0] / BEST_FILE for name, method in comparison.methods.items()}
    return {name: path for name, path in paths.items() if path.is_file()}


def _get_by_name[Value](values: Mapping[str, Value], name: str, directory: Path) -> Value:
    if name not in values:
        hint = suggest_name(name, values)
        raise EdgekitError(f"{directory} has no file named {name!r}. {hint:.200}")
    return values[name]
