"""Base classes of the data sets that are stored as files."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, override

from edgekit.config.bands import BandConfig, ColorBandCount, SensorRanges, parse_sensor_ranges
from edgekit.config.tasks import TASKS, TaskName
from edgekit.datasets.bands import BandOptions, ModelBands
from edgekit.datasets.base import Dataset, Source, Split
from edgekit.datasets.discovery import find_nested_path
from edgekit.datasets.leaks import Leak, find_leaks
from edgekit.datasets.pairing import Pair, ReadOptions
from edgekit.datasets.splits.assignment import hold_out_groups
from edgekit.datasets.splits.groups import GroupPattern, assign_groups
from edgekit.errors import EdgekitError
from edgekit.images import SensorRange
from edgekit.images.extra_files import parse_extra_bands
from edgekit.labels import ClassNames, Encoding, LabelReader, check_label_orientation

if TYPE_CHECKING:
    from edgekit.config.fingerprint import DatasetFingerprint

type SplitSources = Mapping[Split, Sequence[Source]]

_SENSOR_RANGE_SAMPLE_COUNT = 100


class FileDataset(Dataset):
    """A data set under a `root` directory.

    Attributes:
        download_location: Where to get the data set, for the error when it is missing.
        band_options: Which bands are read, and how they are scaled.
    """

    download_location: ClassVar[str | None] = None

    def __init__(self, task: TaskName, root: Path) -> None:
        super().__init__(task)
        self.root = root
        self.band_options = BandOptions(root)

    @abstractmethod
    def find_splits(self) -> SplitSources:
        """Return the splits as they are stored. A missing val split is then held out of train."""

    @abstractmethod
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        """Return the decoding settings for `pairs`, which are all pairs of the data set."""

    def hold_out_val(self, train: Sequence[Source]) -> tuple[Sequence[Source], Sequence[Source]]:
        """Divide `train` into the train and val splits of a data set that has no val split."""
        return hold_out_groups(train, "val")

    @override
    def sources(self, split: Split) -> Sequence[Source]:
        return self._readable_splits.get(split, [])

    @override
    def describe_empty_split(self, split: Split) -> str:
        return f"{self.root} has no {split} images."

    @override
    def get_label_encoding(self) -> Encoding | None:
        return self._read_options.reader.encoding

    @override
    def get_sensor_range(self) -> SensorRange | None:
        return self._read_options.sensor_range

    @override
    def get_band_config(self) -> BandConfig | None:
        return self._read_options.band_config

    def set_model_bands(self, bands: ModelBands) -> None:
        """Read the channels of an existing model instead of fitting them. Call it first."""
        self.band_options = replace(self.band_options, model_bands=bands)

    def require_path(self, *relative_paths: str) -> Path:
        """Return the first of `relative_paths` in the root or its wrapper directories, or raise."""
        if path := find_nested_path(self.root, relative_paths):
            return path
        raise EdgekitError(self.describe_missing_path(" or ".join(relative_paths)))

    def describe_missing_path(self, description: str) -> str:
        """Return an error message that says where `description` was searched for."""
        root = self.root.absolute()
        location = (
            f"{root} or its subdirectories" if root.is_dir() else f"{root}: no such directory"
        )
        download = self.download_location
        download_hint = f" Get the data set from {download} and unpack it." if download else ""
        return (
            f"Cannot find {description} in {location}.{download_hint} "
            "Set `data.root` to the data set's directory."
        )

    def select_bands(self, sources: Sequence[Source]) -> Sequence[Source]:
        """Return `sources` with the data set's band selection and extra files."""
        return self.band_options.apply_to_sources(sources)

    @cached_property
    def _stored_splits(self) -> SplitSources:
        splits = self.find_splits()
        if not any(splits.values()):
            raise EdgekitError(self.describe_missing_path("images"))
        return {split: self.select_bands(sources) for split, sources in splits.items()}

    @cached_property
    def _splits(self) -> SplitSources:
        splits = dict(self._stored_splits)
        if splits.get("train") and not splits.get("val"):
            splits["train"], splits["val"] = self.hold_out_val(splits["train"])
        return splits

    @cached_property
    def _read_options(self) -> ReadOptions:
        sources = (source for sources in self._splits.values() for source in sources)
        pairs = [source for source in sources if isinstance(source, Pair)]
        options = self.infer_read_options(pairs)
        train = [source for source in self._splits.get("train", ()) if isinstance(source, Pair)]
        sensor_range, band_config = self.band_options.resolve_scaling(
            sample_evenly(train or pairs, _SENSOR_RANGE_SAMPLE_COUNT), isinstance(self, UserDataset)
        )
        sensor_range = options.sensor_range or sensor_range
        return replace(options, sensor_range=sensor_range, band_config=band_config)

    @cached_property
    def _readable_splits(self) -> SplitSources:
        return {
            split: _replace_pair_fields(sources, options=self._read_options)
            for split, sources in self._splits.items()
        }


class UserDataset(FileDataset):
    """A user's own files, whose label encoding and sensor range are inferred from their contents.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        from_masks: Whether the labels are filled regions, from which lines are derived.
        encoding: The known parts of the label encoding. The rest is inferred.
        sensor_range: The (minimum, maximum) of all bands, or of each. By default, it is measured.
        bands: The image bands to read, counted from 1.
        extra_bands: The pattern of the files with further bands, or a list of such patterns.
        color_band_count: How many leading bands are colors: 3, 1 for gray, or 0.
        group_by: A name pattern with `<group>`. Images of one group stay in one split.
        detect_overlaps: Whether images that share part of their content form a group.
        class_names: The class name of each label value. Each class gets a map of its own.

    Raises:
        EdgekitError: If `sensor_range` is not increasing, or `group_by` is not a valid pattern.
    """

    tasks = TASKS

    def __init__(
        self,
        task: TaskName,
        root: Path,
        from_masks: bool = False,
        encoding: Encoding | None = None,
        sensor_range: SensorRanges | None = None,
        bands: tuple[int, ...] | None = None,
        group_by: str | None = None,
        detect_overlaps: bool = True,
        *,
        extra_bands: str | tuple[str, ...] | None = None,
        color_band_count: ColorBandCount | None = None,
        class_names: ClassNames | None = None,
    ) -> None:
        super().__init__(task, root)
        ranges = parse_sensor_ranges(sensor_range, "data.sensor_range")
        extra_patterns = parse_extra_bands(extra_bands)
        self.band_options = BandOptions(root, bands, extra_patterns, ranges, color_band_count)
        self.encoding = encoding or Encoding()
        if from_masks and not self.encoding.regions:
            self.encoding = replace(self.encoding, regions=TASKS[task].from_mask)
        if class_names:
            if self.encoding.class_names:
                raise EdgekitError("Set only one of `data.class_names` and the encoding's.")
            self.encoding = replace(self.encoding, class_names=class_names)
        self.class_names = tuple(self.encoding.values_by_class)
        self.group_pattern = None if group_by is None else GroupPattern(group_by)
        self.detect_overlaps = detect_overlaps
        self.is_val_drawn = False
        """Whether edgekit drew the val split. It is set when the sources are first listed."""
        self._model_fingerprint: DatasetFingerprint | None = None

    def set_model_defaults(
        self, fingerprint: "DatasetFingerprint | None", sensor_range: SensorRange | None
    ) -> None:
        """Adopt the settings of the model that will read the data. Call it before `sources`.

        Args:
            fingerprint: The model's recorded split, which a newly drawn split preserves.
            sensor_range: The model's sensor range, used unless the data set was given its own.
        """
        self._model_fingerprint = fingerprint
        self.band_options = replace(self.band_options, model_range=sensor_range)

    def suggest_new_split(self) -> str:
        """Return a sentence on how to replace a split that separates related images, or ""."""
        return ""

    @override
    def infer_read_options(self, pairs: Sequence[Pair]) -> ReadOptions:
        check_label_orientation(((pair.image, pair.labels) for pair in pairs), self.encoding)
        label_files = dict.fromkeys(file for pair in pairs for file in pair.labels)
        return ReadOptions(LabelReader(self.task, self.encoding).surveyed(label_files))

    @override
    def hold_out_val(self, train: Sequence[Source]) -> tuple[Sequence[Source], Sequence[Source]]:
        self.is_val_drawn = True
        test = self._stored_splits.get("test", ())
        groups = assign_groups(train, self.group_pattern, self.detect_overlaps, test)
        # `data.drop_leaks` can remove a group that is related to test from train, but not from val.
        leaks = self.find_leaks(train, {"test": test})
        leaked_groups = {groups[leak.training_index] for leak in leaks}
        # Adding images later must not move a training image into val.
        return hold_out_groups(
            train, "val", groups=groups, may_grow=True, reserved_groups=leaked_groups
        )

    def find_leaks(
        self, sources: Sequence[Source], held_out: Mapping[str, Sequence[Source]]
    ) -> list[Leak]:
        """Call `leaks.find_leaks` on this data set's sources, with its grouping options."""
        groups = None
        if self.group_pattern:
            groups = self.group_pattern.extract_groups([*sources, *chain(*held_out.values())])
        return find_leaks(sources, held_out, detect_overlaps=self.detect_overlaps, groups=groups)


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Return at most `max_count` of `items`, at a constant stride."""
    return items[:: max(math.ceil(len(items) / max_count), 1)]


def _replace_pair_fields(sources: Sequence[Source], **changes: object) -> list[Source]:
    return [
        replace(source, **changes) if isinstance(source, Pair) else source  # type: ignore[arg-type]
        for source in sources
    ]
