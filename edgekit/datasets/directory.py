"""Data sets that read a user's own directories."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, override

from pydantic import Field, PositiveInt

from edgekit.config.bands import ColorBandCount, SensorRanges
from edgekit.config.tasks import TaskName
from edgekit.datasets.base import SPLITS, Source, Split
from edgekit.datasets.file_dataset import SplitSources, UserDataset
from edgekit.datasets.layout import Layout
from edgekit.datasets.pairing import Pair
from edgekit.datasets.scene_windows import MIN_WINDOW_SIZE, WINDOW_NAME, divide_scenes
from edgekit.datasets.splits.assignment import draw_split
from edgekit.datasets.splits.files import (
    can_write_split,
    check_no_split_lists,
    list_split_files,
    read_split,
    resolve_listed_splits,
    write_split,
)
from edgekit.datasets.splits.fingerprint import find_recorded_splits
from edgekit.datasets.splits.groups import assign_groups
from edgekit.datasets.splits.names import IGNORE_HINT
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import find_images, format_page_name, list_pages
from edgekit.labels import ClassNames, Encoding
from edgekit.labels.suggestions import suggest_layout

log = logging.getLogger(__name__)


class DirectoryDataset(UserDataset):
    """Your own images and labels, in ROOT/images and ROOT/labels or wherever patterns match.

    Args:
        task: The task to read labels for.
        root: The data set's directory.
        from_masks: Whether the labels are filled regions, from which lines are derived.
        split_file: A JSON file with the names in each split, or a pattern of text lists such as
            `<split>.txt`. By default, ROOT/split.json is read, or written when a split is drawn.
        images: The pattern of the images under `root`.
        labels: The pattern of the labels.
        mask: The pattern of the masks, which are dark at the pixels to ignore.
        encoding: The known parts of the label encoding. The rest is inferred.
        sensor_range: The (minimum, maximum) of all bands, or of each. By default, it is measured.
        bands: The image bands to read, counted from 1.
        extra_bands: The pattern of the files with further bands, or a list of such patterns.
        color_band_count: How many leading bands are colors: 3, 1 for gray, or 0.
        class_names: The class name of each label value. Each class gets a map of its own.
        group_by: A name pattern with `<group>`. Images of one group stay in one split.
        detect_overlaps: Whether images that share part of their content form a group.
        ignore_split_names: Whether to pool all images, even if their paths indicate a split.
        window_size: If set, each image is divided into windows of this side, which are read
            separately. By default, only a large georeferenced scene is divided.
    """

    def __init__(
        self,
        task: TaskName,
        root: Path,
        from_masks: bool = False,
        split_file: Path | None = None,
        images: str | None = None,
        labels: str | None = None,
        mask: str | None = None,
        encoding: Encoding | None = None,
        sensor_range: SensorRanges | None = None,
        bands: tuple[PositiveInt, ...] | None = None,
        group_by: str | None = None,
        detect_overlaps: bool = True,
        ignore_split_names: bool = False,
        window_size: Annotated[int, Field(ge=MIN_WINDOW_SIZE)] | None = None,
        extra_bands: str | tuple[str, ...] | None = None,
        color_band_count: ColorBandCount | None = None,
        class_names: ClassNames | None = None,
    ) -> None:
        super().__init__(
            task,
            root,
            from_masks,
            encoding,
            sensor_range,
            bands,
            group_by,
            detect_overlaps,
            extra_bands=extra_bands,
            color_band_count=color_band_count,
            class_names=class_names,
        )
        self.image_pattern, self.label_pattern, self.mask_pattern = images, labels, mask
        self.split_file = split_file
        self.ignore_split_names = ignore_split_names
        self.window_size = window_size
        self._new_split_hint = ""

    @override
    def find_splits(self) -> SplitSources:
        layout = Layout.find(self.root, self.image_pattern, self.label_pattern, self.mask_pattern)
        if layout is None:
            message = self.describe_missing_path(self.image_pattern or "images")
            raise EdgekitError(f"{message}{suggest_layout(self.root)}")
        layout = replace(layout, extra_patterns=self.band_options.extra_patterns)
        pairs = layout.find_pairs(self.ignore_split_names, use_file_names=not self.split_file)
        pairs = {split: divide_scenes(pairs[split], self.window_size) for split in pairs}
        split_path = self._locate_split_file(layout.base)
        if None not in pairs:
            splits: SplitSources = {split: pairs[split] for split in SPLITS if split in pairs}
            self._check_split_file_agrees(split_path, splits)
            self._new_split_hint = (
                "To pool all images and draw a split that keeps related ones together, set "
                "`data.ignore_split_names=true`."
            )
            return splits
        self.is_val_drawn = not self.split_file
        action = "remove `data.split_file`" if self.split_file else f"delete {split_path}"
        self._new_split_hint = f"To draw a split that keeps related images together, {action}."
        sources = self.select_bands(pairs[None])
        split_by_name = self._assign_splits(layout.base, split_path, sources)
        return {
            split: [source for source in sources if split_by_name[source.name] == split]
            for split in SPLITS
        }

    @override
    def suggest_new_split(self) -> str:
        return self._new_split_hint

    @override
    def describe_empty_split(self, split: Split) -> str:
        message = super().describe_empty_split(split)
        if split == "train" and not self.ignore_split_names:
            return f"{message} The paths or lists put all images in val or test. {IGNORE_HINT}"
        return message

    def _locate_split_file(self, base: Path) -> Path:
        if not self.split_file:
            return base / "split.json"
        candidates = self.split_file, self.root / self.split_file, base / self.split_file
        return next(filter(list_split_files, candidates), self.split_file)

    def _assign_splits(self, base: Path, path: Path, sources: Sequence[Source]) -> dict[str, Split]:
        """Return each source's split from the split file, and draw those that it does not list."""
        entries_by_split = read_split(path) if self.split_file or path.exists() else {}
        if not (self.split_file or self.ignore_split_names):
            check_no_split_lists(base, sources)
        listed, unmatched_entries = resolve_listed_splits(path, entries_by_split, sources)
        unlisted_names = [source.name for source in sources if source.name not in listed]
        # An unmatched entry may be a deleted image. If there are new images too, a typo or a
        # rename is as likely, and the image could be drawn into another split.
        if unmatched_entries and (self.split_file or unlisted_names):
            fix = "Fix or remove these entries"
            if any(map(WINDOW_NAME.search, [*unmatched_entries, *unlisted_names])):
                fix = "If `data.window_size` has changed, restore it. Otherwise fix these entries"
            raise EdgekitError(
                f"{path} lists images that do not exist. {fix}:"
                f"{format_bullet_list(unmatched_entries)}"
            )
        if not unlisted_names:
            return listed

        groups = assign_groups(sources, self.group_pattern, self.detect_overlaps)
        group_by_name = dict(zip((source.name for source in sources), groups, strict=True))
        if self.split_file:
            examples = format_bullet_list(unlisted_names, 3)
            log.info("%s does not list %d images:%s", path, len(unlisted_names), examples)
            closed_splits = [split for split, entries in entries_by_split.items() if entries]
            return draw_split(group_by_name, listed, closed_splits=closed_splits)
        fingerprint = self._model_fingerprint
        if fingerprint and (recorded := find_recorded_splits(fingerprint, sources)):
            return draw_split(group_by_name, recorded | listed)
        is_saved = all(isinstance(source, Pair) for source in sources) and can_write_split(path)
        split_by_name = draw_split(group_by_name, listed, is_saved=is_saved)
        if is_saved:
            write_split(path, split_by_name)
        return split_by_name

    def _check_split_file_agrees(self, path: Path, splits: SplitSources) -> None:
        prefix = f"The paths under {self.root} already indicate a split"
        if self.split_file:
            raise EdgekitError(
                f"{prefix}. Remove `data.split_file`, or set `data.ignore_split_names=true`."
            )
        for split, entries in (read_split(path) if path.exists() else {}).items():
            # A run's split.json lists the val images that were held out of the train directory.
            stored_split = split if split == "test" or "val" in splits else "train"
            if resolve_listed_splits(path, {split: entries}, splits.get(stored_split, ()))[1]:
                raise EdgekitError(
                    f"{prefix}, and {path} disagrees with it. Delete that file, or set "
                    "`data.ignore_split_names=true` to use it."
                )


class UnlabeledImages(UserDataset):
    """Unlabeled images anywhere under ROOT, for a teacher to label. All are for training.

    Args:
        task: The task of the run.
        root: The directory to search recursively.
        sensor_range: The (minimum, maximum) of all bands, or of each. By default, it is measured.
        limit: The maximum number of images, taken in path order.
        bands: The image bands to read, counted from 1.
        extra_bands: The pattern of the files with further bands, or a list of such patterns.
        color_band_count: How many leading bands are colors: 3, 1 for gray, or 0.
    """

    def __init__(
        self,
        task: TaskName,
        root: Path,
        sensor_range: SensorRanges | None = None,
        limit: PositiveInt | None = None,
        bands: tuple[PositiveInt, ...] | None = None,
        extra_bands: str | tuple[str, ...] | None = None,
        color_band_count: ColorBandCount | None = None,
    ) -> None:
        super().__init__(
            task,
            root,
            sensor_range=sensor_range,
            bands=bands,
            extra_bands=extra_bands,
            color_band_count=color_band_count,
        )
        self._limit = limit

    @override
    def find_splits(self) -> SplitSources:
        sources = (
            Pair(format_page_name(path.relative_to(self.root).as_posix(), file), file)
            for path in self.band_options.exclude_extra_files(find_images(self.root))
            for file in list_pages(path)
        )
        return {"train": list(islice(sources, self._limit))}

    @override
    def hold_out_val(self, train: Sequence[Source]) -> tuple[Sequence[Source], Sequence[Source]]:
        return train, []  # Validation requires labels.

    @override
    def get_label_encoding(self) -> None:
        return None
