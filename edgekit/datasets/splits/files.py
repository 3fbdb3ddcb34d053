"""Split files: JSON with a list of names for each split, or one text list for each split."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from edgekit import images
from edgekit._utils.paths import parse_user_path
from edgekit.datasets.base import SPLITS, Source, Split
from edgekit.datasets.discovery import iterate_wrapper_levels
from edgekit.datasets.pairing import Pair
from edgekit.datasets.splits.names import infer_split
from edgekit.errors import EdgekitError, suggest_name
from edgekit.images.patterns import SPLIT_WORDS
from edgekit.io.files import read_text
from edgekit.io.ownership import is_owned, write_owned_files
from edgekit.labels import SUFFIXES
from edgekit.labels.pairing import normalize_name

log = logging.getLogger(__name__)

_MAX_SPLIT_FILE_BYTES = 200_000_000
_PLACEHOLDER = "<split>"
_TEXT_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
_IMAGE_SUFFIX_REGEX = "|".join(map(re.escape, sorted(images.SUFFIXES)))
# The first column ends at an image suffix, so a name may contain spaces and commas.
_FIRST_COLUMN = re.compile(rf""".+?(?:{_IMAGE_SUFFIX_REGEX})(?=["'\s,;|]|$)""", re.IGNORECASE)


def list_split_files(path: Path) -> list[tuple[Split | None, Path]]:
    """Return the existing files that `path` names, with the split that fills its `<split>`."""
    if _PLACEHOLDER not in str(path):
        return [(None, path)] if path.exists() else []
    candidates = (
        (split, Path(str(path).replace(_PLACEHOLDER, spelling)))
        for word, split in SPLIT_WORDS.items()
        for spelling in (word, word.title())
    )
    return [(split, file) for split, file in candidates if file.is_file()]


def read_split(path: Path) -> dict[Split, list[str]]:
    """Read a JSON split file, or the text lists that a path with `<split>` names.

    Returns:
        The entries of each split that is present.

    Raises:
        EdgekitError: If the file is missing, too large or malformed.
    """
    if _PLACEHOLDER not in str(path):
        return _read_json_split(path)
    entries: dict[Split, list[str]] = defaultdict(list)
    for split, file in list_split_files(path):
        assert split
        entries[split] += _read_text_list(file)
    if not entries:
        raise EdgekitError(f"`data.split_file` is {path}, which matches no file.")
    return dict(entries)


def can_write_split(path: Path) -> bool:
    """Return whether `path` is writable, and either absent or unchanged since edgekit wrote it."""
    return os.access(path.parent, os.W_OK) and (not os.path.lexists(path) or is_owned(path))


def write_split(path: Path, split_by_name: Mapping[str, Split]) -> None:
    """Save `split_by_name` as a JSON split file. `can_write_split(path)` must be true."""
    names_by_split = {
        split: sorted(name for name in split_by_name if split_by_name[name] == split)
        for split in SPLITS
    }
    content = json.dumps(names_by_split, indent=1).encode()
    write_owned_files({path: content}, advice="Run the command again")
    log.info("The images have no split directories. Their split is saved in %s.", path)


def resolve_listed_splits(
    path: Path, entries_by_split: Mapping[Split, Sequence[str]], sources: Sequence[Source]
) -> tuple[dict[str, Split], list[str]]:
    """Match the entries of a split file to sources.

    Args:
        path: The split file, for error messages.
        entries_by_split: Its contents. An entry is a source's name or the end of its image's path,
            with or without a suffix.
        sources: The sources to match.

    Returns:
        The split of each listed source by name, and the entries that match no source.

    Raises:
        EdgekitError: If a source is listed in two splits.
    """
    names_by_name = {normalize_name(source.name): [source.name] for source in sources}
    names_by_path_tail = defaultdict(list)
    for source in sources:
        if isinstance(source, Pair):
            parts = images.get_file_path(source.image).absolute().with_suffix("").parts
            for start in range(len(parts)):
                tail = normalize_name(Path(*parts[start:]).as_posix())
                names_by_path_tail[tail].append(source.name)
    split_by_name: dict[str, Split] = {}
    unmatched_entries = []
    for split, entries in entries_by_split.items():
        for entry in entries:
            spellings = _list_spellings(entry)
            lookups = (
                index.get(spelling)
                for index in (names_by_name, names_by_path_tail)
                for spelling in spellings
            )
            if not (names := next(filter(None, lookups), [])):
                unmatched_entries.append(entry)
            for name in names:
                if split_by_name.setdefault(name, split) != split:
                    raise EdgekitError(
                        f"{path} lists {name!r} in both {split_by_name[name]} and {split}. "
                        "Remove one of the entries."
                    )
    return split_by_name, unmatched_entries


def check_no_split_lists(root: Path, sources: Sequence[Source]) -> None:
    """Refuse to draw a split if a text file such as `test.txt` under `root` already defines one.

    Raises:
        EdgekitError: Names the file, and the options that use or ignore it.
    """
    base_names = {normalize_name(source.name.rpartition("/")[2]) for source in sources}
    base_names |= {  # A list names the file of a scene's windows, or of a stack's pages.
        normalize_name(images.get_file_path(source.image).stem)
        for source in sources
        if isinstance(source, Pair)
    }
    for path in _iterate_text_files(root):
        if path.stem in base_names or infer_split(path.stem) not in ("val", "test"):
            continue
        try:
            entries = _read_text_list(path)
        except EdgekitError:
            continue
        if not any(
            _list_spellings(entry)[-1].rpartition("/")[2] in base_names for entry in entries
        ):
            continue
        pattern = re.sub("|".join(SPLIT_WORDS), _PLACEHOLDER, path.name, count=1, flags=re.I)
        relative_pattern = path.with_name(pattern).relative_to(root).as_posix()
        raise EdgekitError(
            f"{path} lists {infer_split(path.stem)} images, which a newly drawn split would train "
            f"on. Set 'data.split_file={relative_pattern}' to use the lists, or "
            "`data.ignore_split_names=true` to draw a new split."
        )


def _iterate_text_files(root: Path) -> Iterator[Path]:
    for directory in chain.from_iterable(iterate_wrapper_levels(root)):
        _, _, names = next(os.walk(directory), ("", [], []))
        for name in sorted(names):
            if name.lower().endswith(_TEXT_LIST_SUFFIXES) and not images.is_hidden(name):
                yield directory / name


def _list_spellings(entry: str) -> list[str]:
    """Return `entry` verbatim, as a normalized path, without its suffix, and without a root."""
    path = parse_user_path(entry.strip())
    stem_path = path.with_suffix("") if path.suffix.lower() in SUFFIXES else path
    stem = stem_path.as_posix()
    return [normalize_name(text) for text in (entry, path.as_posix(), stem, stem.lstrip("/"))]


def _read_text_list(path: Path) -> list[str]:
    lines = (line.strip(" \t\"',;") for line in read_text(path, _MAX_SPLIT_FILE_BYTES).split("\n"))
    return [
        column[0] if (column := _FIRST_COLUMN.match(line)) else line
        for line in lines
        if line and not line.startswith("#")
    ]


def _read_json_split(path: Path) -> dict[Split, list[str]]:
    def make_error(reason: object) -> EdgekitError:
        return EdgekitError(
            f"{path} must be a JSON object with lists of names under train, val and test "
            f"({reason}). Fix it, or delete it to draw the split again. For text lists, set "
            "`data.split_file` to a pattern such as '<split>.txt'."
        )

    text = read_text(path, _MAX_SPLIT_FILE_BYTES)
    try:
        # Unlike pydantic's parser, `json` accepts the surrogate escapes of non-UTF-8 file names.
        # The hook keeps repeated keys, and numeric names keep their spelling.
        items = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise make_error(error) from None
    if not isinstance(items, tuple):
        raise make_error("the top level is not an object")
    entries_by_split: dict[Split, list[str]] = {}
    for key, entries in items:
        if (split := SPLIT_WORDS.get(key.strip().lower())) is None:
            raise EdgekitError(f"{path} has a split named {key!r}. {suggest_name(key, SPLITS)}")
        if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
            raise make_error(f"{key!r} is not a list of names")
        entries_by_split.setdefault(split, []).extend(entries)
    return entries_by_split
