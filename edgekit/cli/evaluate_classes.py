"""The files that `edgekit eval` pairs: one map for each image, or one for each class too."""

from pathlib import Path
from typing import Any

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError
from edgekit.labels import Encoding
from edgekit.scoring.evaluation import CaseList
from edgekit.scoring.folders import pair_folders
from edgekit.scoring.settings import ScoreSettings


def list_cases(
    predictions: Path,
    labels: Path,
    settings: ScoreSettings,
    dataset: str | None,
    encoding: Encoding,
    mask: Path | None,
    **options: Any,
) -> CaseList:
    """Pair the files as a semantic benchmark, or else as `pair_folders` does.

    Args:
        predictions, labels, encoding, mask: As in `pair_folders`.
        settings: The task, protocols and tolerance.
        dataset: The registered name of the data set, if any.
        **options: `subset`, `resize`, `invert` and `nodata`.

    Raises:
        EdgekitError: The files cannot be paired, or an option does not apply to them.
    """
    if dataset:
        from edgekit.datasets.benchmarks.semantic import SemanticBenchmark
        from edgekit.registry import DATASETS
        from edgekit.scoring.class_pairing import pair_benchmark_directories

        if issubclass(dataset_class := DATASETS.load(dataset), SemanticBenchmark):
            if mask or encoding != Encoding():
                raise EdgekitError(
                    f"--dataset {dataset} defines the classes and the ignored pixels. Omit "
                    "--class-names, --encoding and --mask."
                )
            benchmark = dataset_class(settings.task, expand_path(labels))
            return pair_benchmark_directories(predictions, benchmark, settings, **options)
    if settings.keeps_labels:
        raise EdgekitError(
            f"The protocol {settings.protocols[0]} needs the labels of a semantic edge benchmark. "
            "Add --dataset sbd or --dataset cityscapes."
        )
    return pair_folders(predictions, labels, settings.task, encoding=encoding, mask=mask, **options)
