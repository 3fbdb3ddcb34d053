"""Base classes of published data sets, declared by the directories that their archives contain."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import ClassVar, Literal, override

from edgekit import images, labels
from edgekit.config.tasks import TASKS, TaskName
from edgekit.datasets.base import Source, Split
from edgekit.datasets.discovery import find_nested_path
from edgekit.datasets.file_dataset import FileDataset, SplitSources, sample_evenly
from edgekit.datasets.pairing import IncompletePair, Pair, ReadOptions, pair_files
from edgekit.errors import EdgekitError
from edgekit.labels import Encoding, LabelFile, LabelReader

log = logging.getLogger(__name__)

_ENCODING_SAMPLE_COUNT = 16


class PublishedDataset(FileDataset):
    """A benchmark with an image directory and a label directory for each subset of its archive.

    Attributes:
        subsets: The archive's name for each split. It fills the `{}` in the directory templates.
        image_directories: The image directory's template for each known distribution.
        label_directories: The same for the label directory.
        image_suffixes: The file suffixes of images.
        label_suffixes: The file suffixes of labels.
        duplicate_names: Training images that occur twice under different names. They are never
            drawn for val.
    """

    whole_scenes = True
    subsets: tuple[tuple[Split, str], ...] = (("train", "train"), ("test", "test"))
    image_directories: tuple[str, ...]
    label_directories: tuple[str, ...]
    image_suffixes = images.SUFFIXES
    label_suffixes = images.SUFFIXES | {".mat"}
    duplicate_names: frozenset[str] = frozenset()

    @override
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        # The mask benchmarks define one encoding. That of line labels varies by distribution.
        if not all(TASKS[task].is_thin for task in self.tasks):
            mask_encoding = Encoding(
                "binary", invert=False, threshold=128, regions=TASKS[self.task].from_mask
            )
            return ReadOptions(LabelReader(self.task, mask_encoding, drops_thin_parts=True))
        label_files = [pair.labels[0] for pair in sample_evenly(pairs, _ENCODING_SAMPLE_COUNT)]
        return ReadOptions(LabelReader(self.task, Encoding()).surveyed(label_files))

    @override
    def find_splits(self) -> SplitSources:
        # Users often unpack only the subset that they need.
        available = [(split, subset) for split, subset in self.subsets if self.has_subset(subset)]
        return {split: self.find_pairs(subset) for split, subset in available or self.subsets}

    @override
    def hold_out_val(self, train: Sequence[Source]) -> tuple[Sequence[Source], Sequence[Source]]:
        duplicates = [source for source in train if source.name in self.duplicate_names]
        unique = [source for source in train if source.name not in self.duplicate_names]
        remaining, val = super().hold_out_val(unique)
        return [*remaining, *duplicates], val

    def has_subset(self, subset: str) -> bool:
        """Return whether `subset` is on disk."""
        directories = [template.format(subset) for template in self.image_directories]
        return bool(find_nested_path(self.root, directories))

    def find_pairs(self, subset: str = "") -> Sequence[Source]:
        """Return the sources of `subset`, sorted by name."""
        directories = self.get_image_directory(subset), self.get_label_directory(subset)
        return self.find_pairs_in(*directories, subset)

    def find_pairs_in(
        self, image_directory: Path, label_directory: Path, subset: str = ""
    ) -> list[Pair | IncompletePair]:
        """Pair the files of two directories, restricted to the names of `subset`."""
        image_files = labels.index_files_by_name(image_directory, self.image_suffixes)
        label_files = self.find_labels(label_directory, image_files, subset)
        names = self.select_names(subset, image_files, label_files)
        return pair_files(image_files, label_files, (image_directory, label_directory), names)

    def find_labels(
        self, directory: Path, image_names: Collection[str], subset: str
    ) -> dict[str, tuple[LabelFile, ...]]:
        """Return the label files in `directory`, by image name."""
        return labels.find_labels(directory, image_names, self.label_suffixes)

    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        """Return the names that belong to `subset`. Each must have both an image and a label."""
        return {*image_names, *label_names}

    def get_image_directory(self, subset: str) -> Path:
        """Return the directory of the images of `subset`, or raise `EdgekitError`."""
        return self._require_directory(self.image_directories, subset)

    def get_label_directory(self, subset: str) -> Path:
        """Return the directory of the labels of `subset`, or raise `EdgekitError`."""
        return self._require_directory(self.label_directories, subset)

    def _require_directory(self, templates: Sequence[str], subset: str) -> Path:
        directory = self.require_path(*(template.format(subset) for template in templates))
        nested = directory / directory.name  # An archive unpacked into a directory of its name.
        return nested if nested.is_dir() else directory


class SeparateTestLabelsDataset(PublishedDataset):
    """A benchmark whose test labels are a separate download. Without them, it has no test split.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        test_labels: The directory of the test labels, if they are not under `root`.
    """

    test_labels_location: ClassVar[str]

    def __init__(self, task: TaskName, root: Path, test_labels: Path | None = None) -> None:
        super().__init__(task, root)
        self.test_labels = test_labels

    @override
    def find_pairs(self, subset: str = "") -> Sequence[Source]:
        if subset != "test":
            return super().find_pairs(subset)
        image_directory = self.get_image_directory(subset)
        if self.test_labels and not self.test_labels.is_dir():
            raise EdgekitError(f"`data.test_labels` must be a directory, got {self.test_labels}.")
        candidates = ("groundTruth/test", "test/GT", "groundTruth")
        nested_directory = find_nested_path(self.test_labels or self.root, candidates)
        if label_directory := nested_directory or self.test_labels:
            return self.find_pairs_in(image_directory, label_directory, subset)
        log.warning("%s", self.describe_empty_split("test"))
        return []

    @override
    def select_names(
        self, subset: str, image_names: Collection[str], label_names: Collection[str]
    ) -> Iterable[str]:
        if subset == "test":
            return image_names
        return super().select_names(subset, image_names, label_names)

    @override
    def describe_empty_split(self, split: Split) -> str:
        if split != "test" or not self.has_subset("test"):
            return super().describe_empty_split(split)
        return (
            f"{self.root} has test images but no test labels, so there is no test split. "
            f"Get {self.test_labels_location}, and set `data.test_labels` to their directory."
        )


class SingleSplitDataset(PublishedDataset):
    """A benchmark that consists of a test split only.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        use_for: "train" uses all images for training and validation instead.
    """

    def __init__(
        self, task: TaskName, root: Path, use_for: Literal["test", "train"] = "test"
    ) -> None:
        super().__init__(task, root)
        self.use_for = use_for

    @override
    def find_splits(self) -> SplitSources:
        return {self.use_for: self.find_pairs()}

    @override
    def describe_empty_split(self, split: Split) -> str:
        name = type(self).__name__
        if self.use_for == "train":
            return f"With `use_for: train`, {name} has no {split} images. Test on another data set."
        return (
            f"All of {name} is for testing. To train on it and test on another data set, "
            "set `data.use_for=train`."
        )
