"""Construction and validation of the data set that a recipe section names."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.config.base import ComponentConfig
from edgekit.config.tasks import TASKS, TaskName, get_task
from edgekit.config.tolerance import Tolerance
from edgekit.datasets.bands import ModelBands
from edgekit.datasets.base import SPLITS, Dataset, Source, Split
from edgekit.datasets.file_dataset import FileDataset, UserDataset
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import SensorRange
from edgekit.registry import DATASETS

if TYPE_CHECKING:
    from edgekit.config.fingerprint import DatasetFingerprint
    from edgekit.config.recipe import DataConfig


def open_dataset(
    section: ComponentConfig,
    task: TaskName,
    fingerprint: "DatasetFingerprint | None" = None,
    sensor_range: SensorRange | None = None,
    bands: ModelBands = "fit",
) -> Dataset:
    """Construct a registered data set. No file is read yet.

    Args:
        section: The data set's name and options.
        task: The task to read labels for.
        fingerprint: A model's record of its data. A user's data set without a split of its own
            keeps each image in the split that this records.
        sensor_range: The sensor range for a user's data set whose options give none.
        bands: The channels that a data set of files must produce.

    Raises:
        EdgekitError: If the name or an option is invalid, or there are no labels for `task`.
    """
    dataset_class = DATASETS.load(section.name)
    if not issubclass(dataset_class, Dataset):
        raise EdgekitError(f"The data set {section.name!r} is not a subclass of edgekit.Dataset.")
    if task not in dataset_class.tasks:
        raise EdgekitError(
            f"The data set {section.name!r} has no labels for the task {task!r}. "
            f"Set `task` to {' or '.join(dataset_class.tasks)}, or choose another data set."
        )
    dataset = section.build(DATASETS, task=task)
    if isinstance(dataset, FileDataset):
        dataset.set_model_bands(bands)
    if isinstance(dataset, UserDataset):
        dataset.set_model_defaults(fingerprint, sensor_range)
    return dataset


def get_validated_sources(dataset: Dataset, split: Split) -> Sequence[Source]:
    """Return the sources of `split` after `validate_sources`. An empty train split is an error."""
    sources = dataset.sources(split)
    if split == "train" and not sources:
        raise EdgekitError(dataset.describe_empty_split(split))
    return validate_sources(sources, split)


def validate_sources(sources: Sequence[Source], split: Split) -> Sequence[Source]:
    """Return `sources` if all are readable.

    Raises:
        EdgekitError: Lists the problems of all unreadable sources, and names `split`.
    """
    results = map_in_threads(lambda source: source.problem(), sources)
    if problems := list(filter(None, track_progress(results, len(sources), f"Checking {split}"))):
        raise EdgekitError(
            f"Fix or remove these files of the {split} split:{format_bullet_list(problems)}"
        )
    return sources


def resolve_tolerance(section: "DataConfig", dataset: Dataset) -> Tolerance | None:
    """Return the recipe's matching radius, or else the data set's. Mask tasks have no default."""
    return section.tolerance or (dataset.tolerance if TASKS[dataset.task].is_thin else None)


def list_split_names(dataset: Dataset) -> dict[Split, list[str]]:
    """Return the source names in each split. Saved as JSON, they are a valid `data.split_file`."""
    return {split: [source.name for source in dataset.sources(split)] for split in SPLITS}


def get_preset(task: str | None, dataset: str) -> tuple[TaskName, float | None]:
    """Return the task and the tolerance with which a registered data set is scored.

    Args:
        task: The task's name. By default, the data set's first task.
        dataset: The data set's registered name.

    Raises:
        EdgekitError: If a name is unknown, or the data set has no labels for `task`.
    """
    dataset_class = DATASETS.load(dataset)
    selected_task = get_task(task or next(iter(dataset_class.tasks)))
    if selected_task.name not in dataset_class.tasks:
        raise EdgekitError(
            f"The data set {dataset!r} has no {task} labels. "
            f"Choose the task {' or '.join(dataset_class.tasks)}."
        )
    tolerance = dataset_class.tolerance if selected_task.is_thin else None
    return selected_task.name, tolerance
