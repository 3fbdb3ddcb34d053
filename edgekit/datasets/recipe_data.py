"""All data sets of a recipe, checked for leaks between their splits."""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from edgekit.config.fingerprint import DatasetFingerprint
from edgekit.config.tasks import TASKS, TaskName
from edgekit.config.tolerance import Tolerance, cap_tolerance
from edgekit.datasets.bands import ModelBands
from edgekit.datasets.base import SPLITS, Dataset, Source, Split
from edgekit.datasets.benchmarks.base import PublishedDataset
from edgekit.datasets.digest import compute_sources_digest
from edgekit.datasets.factory import get_preset, list_split_names, open_dataset, validate_sources
from edgekit.datasets.file_dataset import FileDataset, UserDataset
from edgekit.datasets.leaks import Leak, find_leaks
from edgekit.datasets.pairing import Pair
from edgekit.datasets.splits.fingerprint import encode_hashes, find_trained_sources
from edgekit.datasets.splits.scene_overlaps import record_windows
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import SensorRange, read_image_size

if TYPE_CHECKING:
    from edgekit.config.model import ModelConfig
    from edgekit.config.recipe import DataConfig

log = logging.getLogger(__name__)

MIN_VAL_IMAGES_FOR_SELECTION = 5
"""On fewer drawn val images, the variance of the score would decide the best checkpoint."""


class TrainingSet(NamedTuple):
    """The training sources of one data set, before leaks are dropped."""

    name: str
    dataset: Dataset
    sources: Sequence[Source]


class ReportSources(NamedTuple):
    """The sources that a model is scored on, and the names excluded because it trained on them."""

    split: Split
    sources: Sequence[Source]
    excluded_names: tuple[str, ...]


class RecipeData:
    """A recipe's main data set and its extra training sets. Files are read on first use.

    Args:
        data: The recipe's `data` section.
        task: The task to read labels for.
        fingerprint: The data record of a trained model that is to be scored.
        sensor_range: That model's sensor range. `data.sensor_range` takes precedence.
        bands: That model's channels. By default, they are fitted to the training images.

    Attributes:
        dataset: The main data set, which provides the val and test splits.
    """

    def __init__(
        self,
        data: "DataConfig",
        task: TaskName,
        fingerprint: DatasetFingerprint | None = None,
        sensor_range: SensorRange | None = None,
        bands: ModelBands = "fit",
    ) -> None:
        self._config, self._task, self._model_fingerprint = data, task, fingerprint
        self.dataset = open_dataset(data, task, fingerprint, sensor_range, bands)

    def sources(self, split: Split) -> Sequence[Source]:
        """Return the sources of `split` after `extra` and `train_on_val`, without validation."""
        if split == "train":
            return [source for subset in self._unfiltered_sets for source in subset.sources]
        return self.dataset.sources(split)[self._config.moved_val_count if split == "val" else 0 :]

    @cached_property
    def training_sets(self) -> list[Sequence[Source]]:
        """The validated, leak-free training sources of the main data set, then of each extra one.

        Raises:
            EdgekitError: If a set is empty, a file is unreadable, all labels are blank, or there
                is a leak that may not be dropped.
        """
        for subset in self._unfiltered_sets:
            if not subset.sources:
                raise EdgekitError(subset.dataset.describe_empty_split("train"))
        validate_sources(self.sources("train"), "train")
        main_labels = (source.read().labels for source in self._unfiltered_sets[0].sources)
        if self.dataset.get_label_encoding() and not any(labels.any() for labels in main_labels):
            raise EdgekitError(
                "Every training label is blank or ignored. Run `edgekit data` to inspect them."
            )
        if problems := list(self.list_leak_problems()):
            raise EdgekitError("\n".join(problems))
        filtered_sets: list[Sequence[Source]] = []
        for subset, leaks in zip(self._unfiltered_sets, self._training_leaks, strict=True):
            dropped = {leak.training_index for leak in leaks}
            sources = [source for i, source in enumerate(subset.sources) if i not in dropped]
            if not sources:
                raise EdgekitError(
                    f"Every training image of {subset.name} is also held out, or related to a "
                    f"held-out image.{self._suggest_leak_fixes()}"
                )
            filtered_sets.append(sources)
        return filtered_sets

    @cached_property
    def fingerprint(self) -> DatasetFingerprint:
        """The fingerprint to store in a model that is trained on this data."""
        hashed_splits = () if self.dataset.is_generated else SPLITS
        sources_by_split = {split: self.sources(split) for split in hashed_splits}
        sources_by_split["train"] = [
            source
            for subset, sources in zip(self._unfiltered_sets, self.training_sets, strict=True)
            if not subset.dataset.is_generated
            for source in sources
        ]
        encoding = self.dataset.get_label_encoding()
        return DatasetFingerprint(
            encoding=encoding.to_dict() if encoding else None,
            split={split: tuple(names) for split, names in list_split_names(self.dataset).items()},
            hashes={split: encode_hashes(sources) for split, sources in sources_by_split.items()},
            windows={
                split: boxes
                for split, sources in sources_by_split.items()
                if (boxes := record_windows(sources))
            },
        )

    def compute_content_digest(self, splits: Sequence[Split] = ("train", "val")) -> str:
        """Compute a SHA-256 digest of the images, labels and masks of `splits`.

        It is independent of the files' location and timestamps. While the files are unchanged, a
        repeated call reads none of them.

        Args:
            splits: The splits to cover. "train" includes the extra data sets.

        Returns:
            64 hexadecimal digits.
        """
        digests: list[str] = []
        for split in splits:
            if split == "train":
                datasets = [subset.dataset for subset in self._unfiltered_sets]
                digests += map(compute_sources_digest, datasets, self.training_sets)
            else:
                digests.append(compute_sources_digest(self.dataset, self.sources(split)))
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def compute_capped_tolerance(self) -> Tolerance | None:
        """Return the task's tolerance with a pixel cap, if a user's images are large, or None."""
        default = TASKS[self._task].tolerance
        if not (default and isinstance(self.dataset, UserDataset)) or self._config.tolerance:
            return None
        diagonals = [0.0]
        for source in (*self.sources("val"), *self.sources("test")):
            with suppress(EdgekitError):  # Validation reports it with the split's other problems.
                if isinstance(source, Pair):
                    diagonals.append(math.hypot(*read_image_size(source.image)))
        tolerance = cap_tolerance(default, max(diagonals))
        return None if tolerance == default else tolerance

    @property
    def is_val_too_small(self) -> bool:
        """Whether the val split was drawn, and is too small to select a checkpoint."""
        is_drawn = isinstance(self.dataset, UserDataset) and self.dataset.is_val_drawn
        return is_drawn and len(self.dataset.sources("val")) < MIN_VAL_IMAGES_FOR_SELECTION

    @property
    def report_split(self) -> Split:
        """The split of the final scores: `data.report_split`, or val if that split is empty."""
        return self._config.report_split if self.sources(self._config.report_split) else "val"

    @property
    def has_report_images(self) -> bool:
        """Whether `report_split` has images that the recipe itself does not train on."""
        return bool(self._held_out[self.report_split])

    def list_notes(self) -> Iterator[str]:
        """Yield messages for the user on how the data is read and what is left out."""
        for subset, leaks in zip(self._unfiltered_sets, self._training_leaks, strict=True):
            qualifier = f" of {subset.name}" if len(self._unfiltered_sets) > 1 else ""
            if encoding := subset.dataset.get_label_encoding():
                yield f"The labels{qualifier} are read as: {encoding.describe()}."
            if sensor_range := subset.dataset.get_sensor_range():
                minimum, maximum = sensor_range
                yield f"In the images{qualifier}, {minimum:g} is black and {maximum:g} is white."
            if band_config := subset.dataset.get_band_config():
                yield f"The channels{qualifier} are {band_config.describe()}."
            if leaks and self._may_drop_leaks(subset):
                count = len({leak.training_index for leak in leaks})
                yield (
                    f"Not trained on, since they are related to held-out images ({count}):"
                    f"{format_bullet_list(leaks, 3)}"
                )
        if self.is_val_too_small and (val := self.dataset.sources("val")):
            yield (
                f"The val split ({len(val)}) is too small to select a checkpoint, so the last "
                "model is kept."
            )

    def list_leak_problems(self) -> Iterator[str]:
        """Yield an error message for each kind of leak that prevents training."""
        training_leaks = [
            leak
            for subset, leaks in zip(self._unfiltered_sets, self._training_leaks, strict=True)
            if not self._may_drop_leaks(subset)
            for leak in leaks
        ]
        if training_leaks:
            yield (
                "These training images show a scene that is also held out, which inflates scores. "
                "Keep related images in one split, or set `data.drop_leaks=true` to train without "
                f"them.{self._suggest_leak_fixes()}{format_bullet_list(training_leaks)}"
            )
        if val_leaks := self._main_leaks[1]:
            yield (
                "These images show a scene that is in both val and test, so test data would select "
                "the checkpoint. Keep related images in one split."
                f"{self._suggest_leak_fixes()}{format_bullet_list(val_leaks)}"
            )

    def find_trained_names(self, fingerprint: DatasetFingerprint | None, split: Split) -> list[str]:
        """Find the images of a held-out split that a model was trained on.

        These are copies of its training images, windows that share pixels with them, and for a
        user's data set also the images that are related to its training images there. Under
        `train_on_val: true`, all of val counts.

        Args:
            fingerprint: The model's record of its data, or None if it has none.
            split: "val" or "test".

        Returns:
            Source names, in the split's order.
        """
        sources = self.sources(split)
        if not self._held_out[split]:
            return [source.name for source in sources]
        if not (fingerprint and fingerprint.hashes) or self.dataset.is_generated:
            return []
        names = {source.name for source in find_trained_sources(fingerprint, sources)}
        if isinstance(self.dataset, UserDataset) and self._main_leaks[0]:
            trained = find_trained_sources(fingerprint, self._main_set.sources)
            leaks = self._find_leaks_in_main_set(sources, {"train": trained})
            names |= {sources[leak.training_index].name for leak in leaks}
        return [source.name for source in sources if source.name in names]

    def select_report_sources(self) -> ReportSources:
        """Select the validated sources to score the constructor's model on.

        Images that the model was trained on are excluded.

        Raises:
            EdgekitError: If there is no image to score, a file is unreadable, or the model was
                trained on a test image of a user's own data set.
        """
        split = self.report_split
        if not (sources := validate_sources(self.sources(split), split)):
            raise EdgekitError(self.dataset.describe_empty_split(self._config.report_split))
        if not self.has_report_images:
            raise EdgekitError(
                "With `data.train_on_val=true`, the model was trained on all val images, so they "
                "cannot be scored. Score it on a test split, or on another data set."
            )
        excluded_names = self.check_training_overlap(self._model_fingerprint, split, "The model")
        excluded = set(excluded_names)
        remaining = [source for source in sources if source.name not in excluded]
        return ReportSources(split, remaining, excluded_names)

    def check_classes(self, config: "ModelConfig", model_name: str = "The model") -> None:
        """Require the data set's classes to be the model's, unless one of them has no names.

        Raises:
            EdgekitError: If their numbers, names or orders differ. It starts with `model_name`.
        """
        expected, actual = config.class_names, self.dataset.class_names
        if not (actual or isinstance(self.dataset, FileDataset)):
            return  # Only the shape of its labels gives its number of classes.
        is_unnamed = not (expected and actual) or expected == tuple(map(str, range(len(expected))))
        if config.num_classes != (len(actual) or 1) or not (is_unnamed or expected == actual):
            raise EdgekitError(
                f"{model_name} has {_describe_classes(expected)}, but the data set has "
                f"{_describe_classes(actual)}. Set `data.class_names` to the label value of each "
                "of the model's classes, in its order, or choose another data set."
            )

    def check_training_overlap(
        self, fingerprint: DatasetFingerprint | None, split: Split, model_name: str
    ) -> tuple[str, ...]:
        """Check that `split` can still be scored, given the images that a model was trained on.

        Args:
            fingerprint: The model's record of its data, or None if it has none.
            split: "val" or "test".
            model_name: The subject of the messages, such as "The teacher".

        Returns:
            The names of the images to exclude from the scores. They are also logged.

        Raises:
            EdgekitError: If the model was trained on a test image of a data set other than a
                published benchmark, or on all images of `report_split`.
        """
        if not (self._held_out[split] and (names := self.find_trained_names(fingerprint, split))):
            return ()
        summary = f"{model_name} was trained on {len(names)} of the {split} images"
        if fingerprint and fingerprint.windows:
            summary += " (check that `data.window_size` is that of its run)"
        if split == "test" and not isinstance(self.dataset, PublishedDataset):
            raise EdgekitError(
                f"{summary}, or on related images, which would inflate the scores. Move them out "
                "of the test split, or set `data.split_file` to the split.json of that model's "
                f"run:{format_bullet_list(names)}"
            )
        if split != self.report_split:
            consequence = "so its scores on that split are inflated"
        elif len(names) < len(self.sources(split)):
            consequence = "so they are excluded from the final scores"
        else:
            other_split = split == "val" and bool(self.sources("test"))
            fix = (
                "Set `data.report_split=test`" if other_split else "Add a test split of new images"
            )
            raise EdgekitError(
                f"{summary}, which is all of them, so none can be scored. {fix}, or use another "
                f"data set or model:{format_bullet_list(names, 5)}"
            )
        log.warning("%s, %s:%s", summary, consequence, format_bullet_list(names, 5))
        return tuple(names)

    def _suggest_leak_fixes(self) -> str:
        if not isinstance(self.dataset, UserDataset):
            return ""
        fixes = [self.dataset.suggest_new_split()]
        if self.dataset.detect_overlaps:
            fixes.append(
                "If they are separate samples in front of one background, set "
                "`data.detect_overlaps=false`."
            )
        return "".join(f" {fix}" for fix in fixes if fix)

    def _may_drop_leaks(self, subset: TrainingSet) -> bool:
        """Published benchmarks contain duplicates that their users cannot fix."""
        datasets = self.dataset, subset.dataset
        are_published = all(isinstance(dataset, PublishedDataset) for dataset in datasets)
        return self._config.drop_leaks or are_published

    @cached_property
    def _main_set(self) -> TrainingSet:
        config, dataset = self._config, self.dataset
        val = (
            dataset.sources("val")[: config.moved_val_count or None] if config.train_on_val else ()
        )
        return TrainingSet(config.name, dataset, [*dataset.sources("train"), *val])

    @cached_property
    def _unfiltered_sets(self) -> list[TrainingSet]:
        subsets = [self._main_set]
        for section in self._config.extra:
            # A model has one range for each channel, so the main data set's is the default.
            scaling = self.dataset.get_sensor_range(), self.dataset.get_band_config()
            dataset = open_dataset(section, self._task, None, *scaling)
            if dataset.get_label_encoding() and dataset.class_names != self.dataset.class_names:
                raise EdgekitError(
                    f"The extra data set {section.name!r} has the classes "
                    f"{list(dataset.class_names)}, but the main one has "
                    f"{list(self.dataset.class_names)}. Give both the same `class_names`."
                )
            subsets.append(TrainingSet(section.name, dataset, dataset.sources("train")))
        return subsets

    @cached_property
    def _held_out(self) -> dict[str, Sequence[Source]]:
        val = () if self._config.train_on_val is True else self.sources("val")
        return {"val": val, "test": self.sources("test")}

    @cached_property
    def _external_held_out(self) -> dict[str, Sequence[Source]]:
        """The test splits of `data.held_out`. Only training requires them to be on disk."""
        held_out = {}
        for section in self._config.held_out:
            dataset = open_dataset(section, get_preset(None, section.name)[0])
            held_out[f"{section.name}'s test"] = dataset.sources("test")
        return held_out

    @cached_property
    def _main_leaks(self) -> tuple[list[Leak], list[Leak]]:
        """The main data set's leaks from train into val or test, and those from val into test."""
        if self.dataset.is_generated:
            return [], []
        train = self._main_set.sources
        val = () if isinstance(self.dataset, PublishedDataset) else self._held_out["val"]
        leaks = self._find_leaks_in_main_set([*train, *val], self._held_out)
        return (
            [leak for leak in leaks if leak.training_index < len(train)],
            [leak for leak in leaks if leak.training_index >= len(train) and leak.split == "test"],
        )

    def _find_leaks_in_main_set(
        self, sources: Sequence[Source], others: dict[str, Sequence[Source]]
    ) -> list[Leak]:
        dataset = self.dataset
        if isinstance(dataset, UserDataset):
            return dataset.find_leaks(sources, others)
        # A benchmark's official split defines its scores, so only whole copies count as leaks.
        detect_overlaps = dataset.detect_overlaps and not isinstance(dataset, PublishedDataset)
        return find_leaks(sources, others, detect_overlaps=detect_overlaps)

    @cached_property
    def _training_leaks(self) -> list[list[Leak]]:
        """The leaks of each of `_unfiltered_sets`."""
        leaks_by_set = []
        for subset in self._unfiltered_sets:
            is_main = subset is self._main_set
            leaks = list(self._main_leaks[0]) if is_main else []
            if not subset.dataset.is_generated:
                held_out = ({} if is_main else self._held_out) | self._external_held_out
                detect_overlaps = self.dataset.detect_overlaps and subset.dataset.detect_overlaps
                leaks += find_leaks(subset.sources, held_out, detect_overlaps=detect_overlaps)
            leaks_by_set.append(leaks)
        return leaks_by_set


def _describe_classes(class_names: Sequence[str]) -> str:
    return f"the classes {', '.join(class_names)}" if class_names else "one unnamed class"
