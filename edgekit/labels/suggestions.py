"""Inference of the file patterns that fit a directory, for use in error messages."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product, takewhile
from pathlib import Path

from edgekit import images
from edgekit.errors import EdgekitError
from edgekit.images.patterns import SPLIT_WORDS, parse_split_name
from edgekit.io.annotation_files import list_entries
from edgekit.io.image_files import get_full_suffix, get_unsupported_format
from edgekit.io.shapes import AnnotatedImage
from edgekit.io.yolo import is_yolo_file
from edgekit.labels.files import is_image_label
from edgekit.labels.pairing import SUFFIXES

_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?![a-z])", re.IGNORECASE)
_SPLIT_PREFIX = re.compile(rf"^({'|'.join(SPLIT_WORDS)})", re.IGNORECASE)
_POSTFIX = re.compile(r"[-_. ][^-_. ]*[a-z][^-_. ]*$", re.IGNORECASE)
_MASK_WORD = re.compile(r"(?<![a-z])(masks?|fov|roi)(?![a-z])", re.IGNORECASE)
_MAX_GROUP_COUNT = 200
_THUMBNAIL_SIDE_LENGTH = 32


@dataclass(frozen=True)
class FileGroup:
    """Files whose paths differ only in `<name>` and `<split>`."""

    pattern: str
    names: frozenset[str]
    example: Path
    file_count: int
    is_photograph: bool = False


def suggest_layout(root: Path) -> str:
    """Propose `data.images`, `data.labels` and `data.mask` patterns for the files under `root`.

    Returns:
        Lines to append to an error message, or "" if there is nothing to propose.
    """
    paths = _find_candidate_files(root)
    layouts = []
    for has_prefixes in (False, True):
        groups = _group_files(root, paths, has_prefixes)
        photographs = [group for group in groups if group.is_photograph]
        for image_group in photographs:
            if label_groups := [group for group in groups if _is_label_group(group, image_group)]:
                total_count = sum(group.file_count for group in photographs)
                layouts.append((image_group, label_groups, total_count))
                break
    if layouts:
        return _format_layout(
            *max(layouts, key=lambda layout: (layout[0].file_count, len(layout[1])))
        )
    if unsupported := next(filter(get_unsupported_format, paths), None):
        return (
            f"\n{get_unsupported_format(unsupported)} files ({get_full_suffix(unsupported)}), such "
            f"as {unsupported}, are not supported. Convert them to PNG or TIFF."
        )
    return ""


def suggest_pair_patterns(map_directory: Path, label_directory: Path) -> str:
    """Propose patterns for the two arguments of `edgekit eval`.

    Returns:
        Lines to append to an error message, or "" if no patterns fit.
    """
    map_paths, label_paths = map(_find_candidate_files, (map_directory, label_directory))
    for has_prefixes in (False, True):
        for maps, labels in product(
            _group_files(map_directory, map_paths, has_prefixes),
            _group_files(label_directory, label_paths, has_prefixes),
        ):
            if maps.names & labels.names:
                patterns = f"'{map_directory / maps.pattern}' '{label_directory / labels.pattern}'"
                return f"\nThese patterns fit:\n  {patterns}"
    return ""


def _format_layout(image_group: FileGroup, groups: list[FileGroup], total_count: int) -> str:
    mask = next(filter(_is_field_of_view_mask, groups), None) if len(groups) > 1 else None
    labels, *alternatives = (group.pattern for group in groups if group is not mask)
    text = "\nThese patterns fit the files:\n"
    text += f"  'data.images={image_group.pattern}' 'data.labels={labels}'"
    if mask:
        text += f" 'data.mask={mask.pattern}'"
    if alternatives:
        quoted = " or ".join(f"'{pattern}'" for pattern in alternatives[:3])
        text += f"\nThese fit too, as `data.labels` or `data.mask`: {quoted}"
    if image_group.file_count < total_count:
        text += (
            f"\nThey match only {image_group.file_count} of the {total_count} images. To use all, "
            "list them in a file for data.name=pairs."
        )
    return text


def _find_candidate_files(root: Path) -> list[Path]:
    paths = images.find_files(root, SUFFIXES)
    return [path for path in paths if path.suffix.lower() != ".txt" or is_yolo_file(path)]


def _group_files(root: Path, paths: Sequence[Path], has_prefixes: bool) -> list[FileGroup]:
    """Group `paths`, largest group first. With `has_prefixes`, `img_07` has the name `07`."""
    files: dict[tuple[str, str], dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        directory = "/".join(map(_replace_split_name, path.parent.relative_to(root).parts))
        files[directory, path.suffix][_SPLIT_WORD.sub("<split>", path.stem)].append(path)
    groups = [
        group
        for (directory, suffix), paths_by_stem in files.items()
        for group in _group_by_postfix(directory, suffix, paths_by_stem, has_prefixes)
    ]
    groups.sort(key=lambda group: -len(group.names))
    groups = [
        replace(group, is_photograph=_is_photograph(group.example))
        for group in groups[:_MAX_GROUP_COUNT]
    ]
    return sorted(_merge_groups(groups), key=lambda group: -len(group.names))


def _replace_split_name(directory_name: str) -> str:
    if parse_split_name(directory_name):
        return "<split>"
    return _SPLIT_PREFIX.sub("<split>", _SPLIT_WORD.sub("<split>", directory_name))


def _group_by_postfix(
    directory: str, suffix: str, paths_by_stem: dict[str, list[Path]], has_prefixes: bool
) -> Iterator[FileGroup]:
    """Separate the images and labels in one directory, such as `a.png` and `a_mask.png`."""
    postfixes = {stem: "".join(_POSTFIX.findall(stem)) for stem in paths_by_stem}
    counts = Counter(postfixes.values())
    stems_by_postfix = defaultdict(list)
    for stem, postfix in postfixes.items():
        is_common = counts[postfix] > max(len(paths_by_stem) / 8, 1)
        stems_by_postfix[postfix if is_common else ""].append(stem)
    for stems in stems_by_postfix.values():
        prefix = _find_common_prefix(stems).rstrip("0123456789") if has_prefixes else ""
        common_end = _find_common_prefix([stem[len(prefix) :][::-1] for stem in stems])[::-1]
        postfix = "".join(re.findall(r"[-_. ].*", common_end))
        # A number before a word, as in `_000019_camera`, is common only within one directory.
        postfix = re.sub(r"^(?:[-_. ]\d+)+(?=[-_. ]\D)", "", postfix)
        names = frozenset(stem[len(prefix) : len(stem) - len(postfix)] for stem in stems)
        file_name, example = f"{prefix}<name>{postfix}{suffix}", paths_by_stem[stems[0]][0]
        is_per_split = len(stems) <= len(set(SPLIT_WORDS.values()))
        if suffix.lower() in (".json", ".xml") and is_per_split:
            entries = _try_list_entries(example)
            if entries != [example]:  # It annotates many images, or none.
                file_name = stems[0] + suffix
                names = frozenset(
                    entry.file_name.stem for entry in entries if isinstance(entry, AnnotatedImage)
                )
        file_count = sum(len(paths_by_stem[stem]) for stem in stems)
        yield FileGroup(Path(directory, file_name).as_posix(), names, example, file_count)


def _find_common_prefix(stems: list[str]) -> str:
    """Return the common prefix of `stems`, or "" if it is a whole stem."""
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*stems, strict=False))
    prefix = "".join(letters[0] for letters in columns)
    return prefix if prefix not in stems else ""


def _merge_groups(groups: list[FileGroup]) -> list[FileGroup]:
    """Merge the directories of annotators, classes or scenes into patterns with `*`."""
    for first, second in combinations(groups, 2):
        if pattern := _merge_patterns(first, second):
            merged = replace(
                first,
                pattern=pattern,
                names=first.names | second.names,
                file_count=first.file_count + second.file_count,
            )
            others = [group for group in groups if group is not first and group is not second]
            return _merge_groups([merged, *others])
    return groups


def _merge_patterns(first: FileGroup, second: FileGroup) -> str | None:
    """Generalize two patterns by replacing the differing words, or else components, with `*`."""
    if first.is_photograph != second.is_photograph:
        return None
    has_same_file_name = first.pattern.rpartition("/")[2] == second.pattern.rpartition("/")[2]
    for separators in (r"([-_./])", r"(/)"):
        first_tokens, second_tokens = (
            re.split(separators, group.pattern) for group in (first, second)
        )
        if len(first_tokens) != len(second_tokens):
            continue
        pairs = list(zip(first_tokens, second_tokens, strict=True))
        differing = [token for pair in pairs if pair[0] != pair[1] for token in pair]
        if any("<" in token for token in differing):
            continue
        are_numbered = separators != "(/)" and all(
            re.search(r"[\d*]", token) for token in differing
        )
        are_subsets = len(differing) == 2 and has_same_file_name and not first.names & second.names
        if are_numbered or are_subsets:
            return "".join(left if left == right else "*" for left, right in pairs)
    return None


def _is_label_group(group: FileGroup, image_group: FileGroup) -> bool:
    if group.is_photograph:
        return False
    if "<name>" not in group.pattern:  # A COCO or CVAT file, which lists whole stems.
        return bool(group.names)
    return len(group.names & image_group.names) > len(group.names) / 2


def _try_list_entries(path: Path) -> list[Path | AnnotatedImage]:
    try:
        return list_entries(path)
    except EdgekitError:
        return []


def _is_photograph(path: Path) -> bool:
    """Unlike a label, a photograph has many levels, and adjacent pixels often differ."""
    if not is_image_label(path):
        return False
    try:
        gray = images.read_image(images.list_pages(path)[0])[..., 1]
    except images.BandSelectionError:
        return True
    except EdgekitError:
        return False
    differs_from_neighbor = gray[:, 1:] != gray[:, :-1]
    return bool(differs_from_neighbor.mean() > 0.25 and len(set(gray[::3, ::3].flat)) > 32)


def _is_field_of_view_mask(group: FileGroup) -> bool:
    """A field-of-view mask is named as one, and is mostly foreground."""
    if not (_MASK_WORD.search(group.pattern) and is_image_label(group.example)):
        return False
    try:
        gray = images.read_thumbnail(images.list_pages(group.example)[0], _THUMBNAIL_SIDE_LENGTH)
    except EdgekitError:
        return False
    return bool((gray > gray.max() // 2).mean() > 0.5)
