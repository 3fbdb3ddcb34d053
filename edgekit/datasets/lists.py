"""List files that pair images with labels, as published with HED, PiDiNet and DexiNed."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, override

from pydantic import PositiveInt, TypeAdapter, ValidationError

from edgekit._utils.paths import parse_user_path
from edgekit.config.bands import ColorBandCount, SensorRanges
from edgekit.config.tasks import TaskName
from edgekit.datasets.base import Source, Split
from edgekit.datasets.file_dataset import SplitSources, UserDataset
from edgekit.datasets.pairing import IncompletePair, Pair
from edgekit.errors import EdgekitError
from edgekit.images import format_page_name, list_pages
from edgekit.io.files import read_text
from edgekit.labels import SUFFIXES, ClassNames, Encoding, attach_image

MAX_LIST_BYTES = 200_000_000
_MAX_ROW_LENGTH = 10_000

# A column ends at a file suffix, not at a space, so names may contain spaces and commas.
_SUFFIX_REGEX = "|".join(map(re.escape, sorted(SUFFIXES)))
_PATH_COLUMN = re.compile(rf"""["']?(.+?(?:{_SUFFIX_REGEX}))["']?(?:[\s,;|]+|$)""", re.IGNORECASE)
_SCALE_COLUMN = re.compile(r"""["']?[\d.]*["']?[\s,;|]*""")


class Row(NamedTuple):
    """One row of a list file.

    Attributes:
        location: For error messages, such as `train.lst, line 7`.
        paths: The image's path, followed by the label's if there is one.
    """

    location: str
    paths: tuple[Path, ...]


def read_rows(path: Path) -> list[Row]:
    """Read a text or JSON list. A final column of scales is dropped in favor of `data.augment`.

    Raises:
        EdgekitError: If the file is unreadable, too large or empty, or a row is malformed.
    """
    text = read_text(path, MAX_LIST_BYTES)
    is_json = re.match(r"""\s*\[\s*[\["\]]""", text)
    if not (rows := _parse_json_rows(path, text) if is_json else _parse_text_rows(path, text)):
        raise EdgekitError(f"{path} is an empty list. Put an image and its label on each row.")
    for location, paths in rows:
        if len(paths) > 2:
            count = "three" if len(paths) == 3 else len(paths)
            raise EdgekitError(
                f"{location}: the row has {count} paths, but a list has two columns, the image and "
                "its label. Keep only the label column to train on, as `awk '{print $1, $2}'` "
                "does. For several annotators, give each label a row of its own."
            )
    return rows


def _parse_text_rows(path: Path, text: str) -> list[Row]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return [
        _parse_text_row(f"{path}, line {line_number}", line)
        for line_number, line in lines
        if line.strip(",;") and not line.startswith("#")
    ]


def _parse_text_row(location: str, line: str) -> Row:
    paths, offset = [], 0
    while len(line) <= _MAX_ROW_LENGTH and (column := _PATH_COLUMN.match(line, offset)):
        paths.append(parse_user_path(column[1]))
        offset = column.end()
    if not paths or not _SCALE_COLUMN.fullmatch(line, offset):
        raise EdgekitError(
            f"{location}: expected an image path and a label path, got {line[:200]!r}. "
            "Fix the row, or begin it with # to skip it."
        )
    return Row(location, tuple(paths))


def _parse_json_rows(path: Path, text: str) -> list[Row]:
    try:
        entries = TypeAdapter(list[list[str] | str]).validate_json(text)
    except ValidationError as error:
        details = error.errors()[0]
        cause = f"entry {int(details['loc'][0]) + 1}" if details["loc"] else details["msg"]
        raise EdgekitError(f'{path} must be a JSON list of ["image", "label"] ({cause}).') from None
    return [
        Row(
            f"{path}, entry {entry_number}",
            tuple(map(parse_user_path, [entry] if isinstance(entry, str) else entry or [""])),
        )
        for entry_number, entry in enumerate(entries, 1)
    ]


class Pairs(UserDataset):
    """Images and labels named by list files, one for each split.

    Args:
        task: The task to read labels for.
        root: The directory that the lists' paths are relative to.
        train: The list of training images.
        val: The list of validation images.
        test: The list of test images.
        photo_root: The directory under `root` that the first column is relative to.
        label_root: The directory under `root` that the second column is relative to.
        from_masks: Whether the labels are filled regions, from which lines are derived.
        encoding: The known parts of the label encoding. The rest is inferred.
        sensor_range: The (minimum, maximum) of all bands, or of each. By default, it is measured.
        bands: The image bands to read, counted from 1.
        extra_bands: The pattern of the files with further bands, or a list of such patterns.
        color_band_count: How many leading bands are colors: 3, 1 for gray, or 0.
        class_names: The class name of each label value. Each class gets a map of its own.
        group_by: A name pattern with `<group>`. Images of one group stay in one split.
        detect_overlaps: Whether images that share part of their content form a group.

    Raises:
        EdgekitError: If no list is given.
    """

    def __init__(
        self,
        task: TaskName,
        root: Path,
        train: Path | None = None,
        val: Path | None = None,
        test: Path | None = None,
        photo_root: Path = Path(),
        label_root: Path = Path(),
        from_masks: bool = False,
        encoding: Encoding | None = None,
        sensor_range: SensorRanges | None = None,
        bands: tuple[PositiveInt, ...] | None = None,
        group_by: str | None = None,
        detect_overlaps: bool = True,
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
        list_paths: dict[Split, Path | None] = {"train": train, "val": val, "test": test}
        self.list_paths = {split: path for split, path in list_paths.items() if path}
        if not self.list_paths:
            raise EdgekitError(
                "The data set 'pairs' requires a list file. Set `data.train` or `data.test`."
            )
        self.image_root, self.label_root = root / photo_root, root / label_root

    @override
    def find_splits(self) -> SplitSources:
        return {
            split: self._read_sources(self._locate_list(path))
            for split, path in self.list_paths.items()
        }

    @override
    def describe_empty_split(self, split: Split) -> str:
        return f"There is no list of {split} images. Set `data.{split}` to a list file."

    def _locate_list(self, path: Path) -> Path:
        if existing_path := next(filter(Path.is_file, (self.root / path, path)), None):
            return existing_path
        return path if path.is_absolute() else self.require_path(str(path))

    def _read_sources(self, list_path: Path) -> Sequence[Source]:
        pairs: dict[str, Pair] = {}
        incomplete_pairs: list[Source] = []
        image_by_label: dict[Path, Path] = {}
        for location, paths in read_rows(list_path):
            if len(paths) < 2 or (paths[0] == paths[1] and self.image_root == self.label_root):
                raise EdgekitError(
                    f"{location} names no label. Use a list of pairs; "
                    "`edgekit predict` is for images without labels."
                )
            image = _resolve_listed_path(paths[0], (self.image_root, list_path.parent))
            label = _resolve_listed_path(paths[1], (self.label_root, list_path.parent))
            name = _make_source_name(image or paths[0], self.root)
            if not (image and label):
                path, root = (paths[1], self.label_root) if image else (paths[0], self.image_root)
                incomplete_pairs.append(
                    IncompletePair(name, f"{location}: {path} is not in {root}.")
                )
                continue
            first_image = image_by_label.setdefault(label, image)
            if first_image != image and first_image.stem == image.stem:
                raise EdgekitError(
                    f"{location}: {image} shares its label with {first_image}, and the label would "
                    "not fit a flipped or rotated copy. List each image once, and use "
                    "`data.augment` instead of stored copies."
                )
            _add_pairs(pairs, location, name, image, label)
        return [*pairs.values(), *incomplete_pairs]


def _add_pairs(pairs: dict[str, Pair], location: str, name: str, image: Path, label: Path) -> None:
    """Add each page of a row to `pairs`. A further label of an image is a further annotator."""
    image_pages, label_pages = list_pages(image), list_pages(label)
    if len(image_pages) != len(label_pages):
        raise EdgekitError(
            f"{location}: {image} has {len(image_pages)} pages, but its label has "
            f"{len(label_pages)}. Save a label page for each image page."
        )
    for image_page, label_page in zip(image_pages, label_pages, strict=True):
        page_name = format_page_name(name, image_page)
        existing = pairs.get(page_name, Pair(page_name, image_page))
        if existing.image != image_page:
            raise EdgekitError(
                f"{location}: {image_page} and {existing.image} share a name. Rename one."
            )
        label_files = tuple(dict.fromkeys((*existing.labels, attach_image(label_page, image_page))))
        pairs[page_name] = Pair(page_name, image_page, label_files)


def _resolve_listed_path(path: Path, bases: Sequence[Path]) -> Path | None:
    """Find `path` under `bases`. For another computer's absolute path, find its longest tail."""
    is_absolute = bool(PureWindowsPath(path).anchor)
    starts = range(len(path.parts) if is_absolute else 1)
    candidates = (base.joinpath(*path.parts[start:]) for start in starts for base in bases)
    return next(filter(os.path.isfile, candidates), None)


def _make_source_name(image: Path, root: Path) -> str:
    image, root = Path(os.path.normpath(image)), Path(os.path.normpath(root))
    relative_path = image.relative_to(root) if image.is_relative_to(root) else image
    directories = (
        part for part in relative_path.parts[:-1] if part not in (relative_path.anchor, "..")
    )
    return "/".join((*directories, relative_path.stem))
