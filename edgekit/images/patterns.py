"""File matching by patterns such as `<split>/images/<name>_*.tif`."""

import os
import re
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from edgekit._utils.paths import parse_user_path
from edgekit.config.splits import Split
from edgekit.errors import EdgekitError
from edgekit.io.image_files import find_files, is_hidden, select_files

SPLIT_WORDS: dict[str, Split] = {
    "training": "train",
    "train": "train",
    "validation": "val",
    "valid": "val",
    "val": "val",
    "testing": "test",
    "test": "test",
}

_SPLIT_GROUP = f"(?P<split>{'|'.join(SPLIT_WORDS)})"
_SPLIT_SUFFIX = r"(?:[-_. ]?(?:data[-_ ]?set|data|set|split))?(?:[-_. ]?\d+)?"
_SPLIT_NAME = re.compile(_SPLIT_GROUP + _SPLIT_SUFFIX, re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_COMPOUND_WORD = re.compile(
    f"(?:{'|'.join(SPLIT_WORDS)})+(?:dataset|data|set|split|images?|imgs?)?"
)
_TOKEN = re.compile(r"(<[^<>]*>|\*+|\?)")


class Match(NamedTuple):
    """A file that matches a pattern."""

    path: Path
    name: str
    split: Split | None = None
    has_explicit_name: bool = False
    """Whether `<name>` captured the name. Otherwise it is the path relative to a directory."""
    has_trailing_wildcard: bool = False
    """Whether `*` follows `<name>`, so that the actual name may be a prefix of `name`."""


def parse_split_name(name: str) -> Split | None:
    """Return the split that a directory name denotes as a whole, or None.

    >>> [parse_split_name(name) for name in ("Training", "test_set", "val2017", "train_labels")]
    ['train', 'test', 'val', None]
    """
    match = _SPLIT_NAME.fullmatch(name)
    return SPLIT_WORDS[match["split"].lower()] if match else None


def find_split_words(name: str) -> set[Split]:
    """Return the splits that any word of `name` denotes.

    >>> [sorted(find_split_words(name)) for name in ("myTestImages", "trainval", "contest")]
    [['test'], ['train', 'val'], []]
    """
    return {
        SPLIT_WORDS[split_word]
        for word in map(str.lower, _WORD.findall(name))
        if _COMPOUND_WORD.fullmatch(word)
        for split_word in re.findall(_SPLIT_GROUP, word)
    }


def is_pattern(text: str | os.PathLike[str]) -> bool:
    """Return whether `text` contains a placeholder or a wildcard."""
    return bool(_TOKEN.search(os.fspath(text)))


def is_unanchored(pattern: str) -> bool:
    """Return whether `pattern` can match any directory, and so searches its whole root.

    >>> [is_unanchored(text) for text in ("**/a", "*/<name>", "depth/**", "<name>_d.png")]
    [True, True, False, False]
    """
    path = parse_user_path(pattern)
    prefix = "".join(takewhile(lambda part: part != "**", path.parts))
    return not re.sub(r"<name>|[*?.]", "", prefix)


def find_matches(root: Path, pattern: str | Path, suffixes: frozenset[str]) -> list[Match]:
    """Find the files that match `pattern`, and the files under the directories that match it.

    Args:
        root: The directory to which a relative pattern refers.
        pattern: A case-insensitive path. `*` and `?` match within a component, and `**` matches
            any number of directories. `<name>` captures the name. `<split>` matches a key of
            `SPLIT_WORDS` or, as a whole component, any name that `parse_split_name` accepts.
        suffixes: The file types to select, as for `select_files`.

    Returns:
        The matches, sorted by path.

    Raises:
        EdgekitError: The pattern has an unknown placeholder.
    """
    parts = parse_user_path(pattern).parts
    unknown = set(re.findall("<[^<>]*>", str(pattern))) - {"<name>", "<split>"}
    if unknown and not (root / pattern).exists():
        raise EdgekitError(
            f"The pattern {pattern} has the placeholder {min(unknown)}. Use <name> or <split>."
        )
    has_wildcard = any(re.search(r"<name>[-_. ]?\*", part) for part in parts)
    matches, file_matches = {}, {}
    for path, name, split in _expand_pattern(root, parts, None, None):
        if not path.is_dir():
            file_matches[path] = Match(path, name or path.stem, split, bool(name), has_wildcard)
            continue
        for file in find_files(path, suffixes):
            relative_name = "/".join((*file.parts[len(path.parts) : -1], file.stem))
            matches[file] = Match(file, name or relative_name, split, bool(name))
    matches |= {path: file_matches[path] for path in select_files(file_matches, suffixes)}
    return sorted(matches.values(), key=lambda match: match.path)


def _expand_pattern(
    parent: Path, parts: tuple[str, ...], name: str | None, split: Split | None
) -> Iterator[tuple[Path, str | None, Split | None]]:
    """Yield the paths under `parent` that match `parts`, with the captured name and split."""
    if not parts:
        yield parent, name, split
        return
    part, remaining_parts = parts[0], parts[1:]
    if os.path.exists(parent / part):  # noqa: PTH110 (unlike Path.exists, it never raises)
        yield from _expand_pattern(parent / part, remaining_parts, name, split)
        return
    if part == "**":
        yield from _expand_pattern(parent, remaining_parts, name, split)
    _, directories, files = next(os.walk(parent), ("", [], []))
    for entry in directories if remaining_parts else directories + files:
        if is_hidden(entry):
            continue
        if part == "**":
            if not (parent / entry).is_symlink():
                yield from _expand_pattern(parent / entry, parts, name, split)
        elif match := _compile_component(part).fullmatch(entry):
            groups = match.groupdict()
            entry_name = groups.get("name", name)
            entry_split = SPLIT_WORDS[groups["split"].lower()] if "split" in groups else split
            if split in (None, entry_split) and name in (None, entry_name):
                yield from _expand_pattern(parent / entry, remaining_parts, entry_name, entry_split)


@cache
def _compile_component(part: str) -> re.Pattern[str]:
    if part == "<split>":
        return _SPLIT_NAME
    groups = {"<name>": "(?P<name>.+)", "<split>": _SPLIT_GROUP}
    expressions = []
    for token in _TOKEN.split(part):
        if token in ("<name>", "<split>"):  # A repeated placeholder becomes a backreference.
            expressions.append(groups.pop(token, f"(?P={token[1:-1]})"))
        elif token.startswith("*") or token == "?":
            expressions.append("." if token == "?" else ".*")
        else:
            expressions.append(re.escape(token))
    return re.compile("".join(expressions), re.IGNORECASE)
