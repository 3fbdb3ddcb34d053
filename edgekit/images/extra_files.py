"""Finding the files that hold further bands of an image, such as its depth map."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from edgekit._utils.paths import parse_user_path
from edgekit.config.bands import ExtraFileLayout
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images.patterns import Match, find_matches, is_unanchored, parse_split_name
from edgekit.io.image_files import SUFFIXES, ImageFile, Page, get_file_path

type ExtraBands = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One pattern such as `depth/<name>.png`, or one for each extra file."""

_index_lock = threading.Lock()
# A listing is reused for this multiple of the time that it took, even if a file is missing from it.
_INDEX_LIFETIME_FACTOR = 10


class _Index(NamedTuple):
    matches_by_name: dict[str, list[Match]]
    expiry_time: float


class _Location(NamedTuple):
    base: Path
    match: Match


def parse_extra_bands(patterns: ExtraBands | None) -> tuple[str, ...]:
    """Return the user's pattern or patterns as a tuple, which is empty for None."""
    if isinstance(patterns, str | os.PathLike):
        return (os.fspath(patterns),)
    return tuple(os.fspath(pattern) for pattern in patterns or ())


class ExtraFileFinder:
    """Matches images with their extra files by name. Directory listings are cached.

    Args:
        layout: The patterns.
        root: The directory that the patterns are relative to. If it is None, or if
            `search_parents` is set, they may also be relative to a parent of the image. Without
            a root, a pattern such as `**/<name>.png` is relative only to the images' directory, or
            to the parent of `layout.image_directory`, and never to the file system's root.
        search_parents: Whether the image's parents below `root` are tried first, nearest first.
    """

    def __init__(
        self, layout: ExtraFileLayout, root: Path | None = None, search_parents: bool = False
    ) -> None:
        self.layout, self._root = layout, root and _make_absolute(root)
        self._searches_parents = search_parents or root is None
        self._indices: dict[tuple[Path, str], _Index] = {}

    def find_files(self, image: ImageFile, name: str | None = None) -> tuple[ImageFile, ...]:
        """Return the extra files of `image`, in the patterns' order. A page gets the same page.

        Args:
            image: The image.
            name: Its name in a data set, if that is not the stem of its file name.

        Raises:
            EdgekitError: If a pattern matches no file with the image's name, or several.
        """
        path = _make_absolute(get_file_path(image))
        paths = [self._locate(path, name, pattern).match.path for pattern in self.layout.patterns]
        return tuple(replace(image, path=x) if isinstance(image, Page) else x for x in paths)

    def describe_layout(self, image: ImageFile, name: str) -> ExtraFileLayout | None:
        """Return the layout that `image` shows, for other images. None if a pattern is absolute."""
        if any(parse_user_path(pattern).is_absolute() for pattern in self.layout.patterns):
            return None
        path = _make_absolute(get_file_path(image))
        base, match = self._locate(path, name, self.layout.patterns[0])
        stem = path.stem.replace(match.name.rpartition("/")[2], "<name>", 1)
        return ExtraFileLayout(
            patterns=self.layout.patterns,
            image_stem=stem if "<name>" in stem else "<name>",
            image_directory=_get_top_directory(path, base),
        )

    def find_extra_paths(self, files: Sequence[ImageFile]) -> set[Path]:
        """Return the absolute paths of the extra files, for those of `files` that have them."""
        extra_paths: set[Path] = set()
        for file in files:
            with suppress(EdgekitError):  # It is an extra file, or is reported when it is read.
                extra_paths.update(map(get_file_path, self.find_files(file)))
        return extra_paths

    def exclude_extra_files[File: ImageFile](self, files: Sequence[File]) -> list[File]:
        """Return `files` without those that hold the extra bands of another one."""
        extra_paths = self.find_extra_paths(files)
        return [file for file in files if _make_absolute(get_file_path(file)) not in extra_paths]

    def _locate(self, path: Path, name: str | None, pattern: str) -> _Location:
        # The second pass finds files that were written after the directory was listed.
        for allow_expired, base in product((True, False), self._iterate_bases(path, pattern)):
            index = self._get_index(base, pattern, allow_expired)
            for candidate_name in self._iterate_names(path, name):
                if matches := _select_closest(index.get(candidate_name, ()), path):
                    if len(matches) == 1:
                        return _Location(base, matches[0])
                    raise EdgekitError(
                        f"The extra bands {pattern} match several files for {path}. Use a more "
                        f"specific pattern:{format_bullet_list(match.path for match in matches)}"
                    )
        location = f" in {self._root}" if self._root else ", as the training images had"
        raise EdgekitError(
            f"{path} has no file of extra bands that matches {pattern}{location}. Add that file, "
            "or set the pattern with --extra-bands for prediction, or data.extra_bands in a recipe."
        )

    def _iterate_bases(self, path: Path, pattern: str) -> Iterator[Path]:
        directory = self.layout.image_directory
        # Such a pattern would search a distant parent recursively, and match unrelated files.
        is_restricted = self._root is None and is_unanchored(pattern)
        for parent in path.parents if self._searches_parents else ():
            if self._root and (parent == self._root or not parent.is_relative_to(self._root)):
                break
            # Beside another directory of images, a file of the same name shows another scene.
            is_expected = _get_top_directory(path, parent) in (directory, "")
            if is_restricted and (not is_expected or parent == parent.parent):
                continue
            if directory is None or is_expected:
                yield parent
        if self._root:
            yield self._root

    def _iterate_names(self, path: Path, name: str | None) -> Iterator[str]:
        """Yield the image's possible names, from the one with the most directories."""
        prefix, _, suffix = self.layout.image_stem.partition("<name>")
        stems = [path.stem.removeprefix(prefix).removesuffix(suffix), path.stem]
        for start in range(1, len(path.parts)):
            for stem in [*stems, name.rpartition("/")[2]] if name else stems:
                yield "/".join((*path.parts[start:-1], stem))

    def _get_index(self, base: Path, pattern: str, allow_expired: bool) -> dict[str, list[Match]]:
        with _index_lock:
            index, start_time = self._indices.get((base, pattern)), time.monotonic()
            if index is None or (not allow_expired and start_time > index.expiry_time):
                matches = defaultdict(list)
                for match in find_matches(base, pattern, SUFFIXES):
                    matches[match.name].append(match._replace(path=_make_absolute(match.path)))
                lifetime = _INDEX_LIFETIME_FACTOR * (time.monotonic() - start_time)
                index = self._indices[base, pattern] = _Index(matches, start_time + lifetime)
            return index.matches_by_name


def _make_absolute(path: Path) -> Path:
    """Normalize `path` without resolving links, which may lead out of the data set's layout."""
    return Path(os.path.normpath(path.absolute()))


def _get_top_directory(path: Path, base: Path) -> str:
    """Return the first directory from `base` to `path` that is not a split's, or ""."""
    directories = path.parent.relative_to(base).parts if path.is_relative_to(base) else ()
    return next((name for name in directories if not parse_split_name(name)), "")


def _select_closest(matches: Sequence[Match], image: Path) -> list[Match]:
    """Return the matches in the image's split that share the most directory names with it."""
    if not matches:
        return []
    splits = {None, *map(parse_split_name, image.parent.parts)}
    if len(splits) == 1:
        splits |= {match.split for match in matches}
    shared_counts = {
        match: len({*match.path.parent.parts} & {*image.parent.parts})
        for match in matches
        if match.path != image and match.split in splits
    }
    max_count = max(shared_counts.values(), default=0)
    return [match for match, count in shared_counts.items() if count == max_count]
