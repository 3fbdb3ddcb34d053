"""Recognition of the split that a directory name or a file name indicates."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from edgekit._utils.paths import parse_user_path
from edgekit.datasets.base import Split
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images.patterns import Match, find_split_words

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# As in DUTS-TR and imagesTs. They have other meanings too, so they count only as a pair.
_SPLIT_BY_ABBREVIATION: dict[str, Split] = {"tr": "train", "te": "test", "ts": "test"}

IGNORE_HINT = "If these names do not mean splits, set `data.ignore_split_names=true`."


def infer_split(name: str) -> Split | None:
    """Return the split that a word of `name` indicates, or None if there is none or a conflict.

    >>> [infer_split(name) for name in ("train_set", "val2017", "MyTestData", "train_val")]
    ['train', 'val', 'test', 'train']
    >>> [infer_split(name) for name in ("latest", "valves", "train_test")]
    [None, None, None]
    """
    splits = find_split_words(name)
    if "holdout" in _split_words(name):
        splits.add("test")
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


def infer_splits(names: Collection[str]) -> dict[str, Split]:
    """Return the split of each of `names` that indicates one, in full or abbreviated."""
    splits = {name: split for name in names if (split := infer_split(name))}
    abbreviated = {
        name: _SPLIT_BY_ABBREVIATION[word]
        for name in names
        for word in _split_words(name)
        if word in _SPLIT_BY_ABBREVIATION
    }
    return abbreviated | splits if len(set(abbreviated.values())) > 1 else splits


def apply_split_directories(matches: Sequence[Match], base: Path, pattern: str) -> list[Match]:
    """Give each match the split that its outermost split directory indicates.

    That directory is removed from the name, so `test_set/a` becomes `a`. It is kept if several
    directories indicate the same split, since it may then be all that distinguishes two names.

    Args:
        matches: The files that `pattern` matches under `base`.
        base: The directory that `pattern` is relative to.
        pattern: Directories that it spells out, as in `train/image`, select files and are skipped.
    """
    literal_parts = set(parse_user_path(pattern).parts)
    directories_by_match = [
        []
        if match.split
        else [part for part in match.path.parts[len(base.parts) : -1] if part not in literal_parts]
        for match in matches
    ]
    split_by_directory = infer_splits({name for names in directories_by_match for name in names})
    split_directories = [
        next((name for name in names if name in split_by_directory), None)
        for names in directories_by_match
    ]
    directories_by_split = defaultdict(set)
    for directory in filter(None, split_directories):
        directories_by_split[split_by_directory[directory]].add(directory)

    def apply_split(match: Match, directory: str | None) -> Match:
        if directory is None:
            return match
        split, parts = split_by_directory[directory], match.name.split("/")
        if directory in parts[:-1] and len(directories_by_split[split]) == 1:
            parts.remove(directory)
        return match._replace(name="/".join(parts), split=split)

    return list(map(apply_split, matches, split_directories))


def infer_file_splits(paths: Iterable[Path]) -> dict[Path, Split]:
    """Return the splits that file names such as `train_1.png` and `test_1.png` indicate.

    Returns:
        A split for every path, or an empty dict if the names do not divide the files.

    Raises:
        EdgekitError: If some names indicate a held-out split, but others indicate no split.
    """
    paths = list(dict.fromkeys(paths))
    split_by_stem = infer_splits({path.stem for path in paths})
    splits = {path: split_by_stem[path.stem] for path in paths if path.stem in split_by_stem}
    has_several_splits = len(set(splits.values())) > 1
    if len(splits) == len(paths):
        return splits if has_several_splits else {}
    held_out = [path for path, split in splits.items() if split != "train"]
    if has_several_splits or len(held_out) > 1:
        example = next(path for path in paths if path not in splits)
        raise EdgekitError(
            f"The names of some images indicate a held-out split, but others such as {example} "
            "indicate none. Move the images into train, val and test directories, or list them in "
            f"`data.split_file`. {IGNORE_HINT}{format_bullet_list(held_out, 5)}"
        )
    return {}


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
