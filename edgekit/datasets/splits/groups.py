"""Groups of related images, which a split must not separate."""

import re
from collections import Counter
from collections.abc import Sequence

from edgekit import images
from edgekit._utils.paths import parse_user_path
from edgekit.datasets.base import SPLITS, Source
from edgekit.datasets.pairing import Pair
from edgekit.datasets.splits.disjoint_sets import DisjointSets
from edgekit.datasets.splits.relations import IndexPair, find_related_pairs
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.io.image_files import SceneWindow
from edgekit.labels.pairing import normalize_name

_MIN_GROUP_COUNT = len(SPLITS)
# `<group>` is lazy: where a name is ambiguous, the coarser grouping is the one that cannot leak.
_REGEX_BY_TOKEN = {"<group>": "([^/]+?)", "*": "[^/]*", "?": "[^/]"}


class GroupPattern:
    """The `data.group_by` pattern, which extracts a group name from the end of a source's name.

    Args:
        pattern: Contains `<group>` once. `*` and `?` match within one path component.

    Raises:
        EdgekitError: If `pattern` has no `<group>`, or any further placeholder.
    """

    def __init__(self, pattern: str) -> None:
        if re.findall("<[^<>]*>", pattern) != ["<group>"]:
            raise EdgekitError(
                "`data.group_by` must contain <group> once and no other placeholder, as in "
                f"'<group>_y*_x*' or '<group>/*', got {pattern!r}."
            )
        self.pattern = pattern
        path = parse_user_path(normalize_name(pattern))
        if path.suffix.lower() in images.SUFFIXES:  # Source names have no suffix.
            path = path.with_suffix("")
        tokens = re.split(r"(<group>|\*|\?)", re.sub(r"\*+", "*", path.as_posix()))
        regex = "".join(_REGEX_BY_TOKEN.get(token) or re.escape(token) for token in tokens)
        self._regex = re.compile(f"(?:.*/)?{regex}", re.IGNORECASE)

    def extract_groups(self, sources: Sequence[Source]) -> list[str]:
        """Return the group name of each source.

        Raises:
            EdgekitError: If the name of a source does not match the pattern.
        """
        matches = [self._regex.fullmatch(normalize_name(source.name)) for source in sources]
        unmatched = [
            source.name for source, match in zip(sources, matches, strict=True) if not match
        ]
        if unmatched:
            raise EdgekitError(
                f"`data.group_by` is {self.pattern!r}, which does not match {len(unmatched)} image "
                f"names. Change the pattern or rename them:{format_bullet_list(unmatched, 5)}"
            )
        return [match[1] for match in matches if match]


def get_base_name(name: str) -> str:
    """Return the last component of `name`, which the copies `rot90/a` and `flip/a` share."""
    return name.rpartition("/")[2]


def assign_groups(
    sources: Sequence[Source],
    pattern: GroupPattern | None = None,
    detect_overlaps: bool = True,
    other_sources: Sequence[Source] = (),
) -> list[str]:
    """Assign each source to a group, by image content and by name.

    Without `pattern`, names group either by base name (`flipped/a`, `rotated/a`) or by directory
    (`scene7/left`, `scene7/right`), whichever yields more groups. The pages of a stack, and the
    images of a directory whose contents are mostly related, form one group if that leaves a group
    for each split.

    Args:
        sources: The sources to group.
        pattern: Groups by name, instead of the rules above.
        detect_overlaps: Whether partly overlapping images are related, or only copies.
        other_sources: The rest of the data set. Including it makes this the same comparison as
            the leak check's, which is then computed once.

    Returns:
        The group name of each source.

    Raises:
        EdgekitError: If several sources all form one group, so that none can be held out.
    """
    all_sources = [*sources, *other_sources]
    components = DisjointSets(len(all_sources), find_related_pairs(all_sources, detect_overlaps))
    roots = [components.find_root(index) for index in range(len(sources))]
    if pattern:
        groups = _merge_keys(pattern.extract_groups(sources), roots)
    else:
        groups = _infer_groups(sources, roots)
    if len(sources) > 1 and len(set(groups)) == 1:
        by_name = (
            f", or are in one group of `data.group_by`, {pattern.pattern!r}" if pattern else ""
        )
        raise EdgekitError(
            f"All {len(sources)} images, such as {sources[0].name} and {sources[1].name}, are "
            f"copies or overlapping views of one scene{by_name}, so none can be held out. Add "
            "other scenes, or put regions that do not overlap into train and val directories. "
            "If they are separate samples in front of one background, set "
            "`data.detect_overlaps=false`."
        )
    return groups


def link_equal_keys(keys: Sequence[object]) -> list[IndexPair]:
    """Return pairs that link each index to the first index with an equal key."""
    first_indices: dict[object, int] = {}
    pairs = ((first_indices.setdefault(key, index), index) for index, key in enumerate(keys))
    return [(first, index) for first, index in pairs if first != index]


def _infer_groups(sources: Sequence[Source], roots: Sequence[int]) -> list[str]:
    names = [source.name for source in sources]
    stack_names = list(map(_get_stack_name, sources))
    for units in (_collapse_scene_directories(stack_names, roots), stack_names, names):
        base_names = list(map(get_base_name, units))
        directories = [unit.rpartition("/")[0] for unit in units]
        groupings = (_merge_keys(keys, roots) for keys in (base_names, directories))
        groups = max(groupings, key=lambda grouping: len(set(grouping)))
        if len(set(groups)) >= _MIN_GROUP_COUNT:
            return groups
    return _merge_keys(names, roots)


def _get_stack_name(source: Source) -> str:
    if isinstance(source, Pair) and isinstance(source.image, SceneWindow):
        return source.name.rpartition("_y")[0]
    is_page = isinstance(source, Pair) and isinstance(source.image, images.Page)
    return source.name.rpartition("_page")[0] if is_page else source.name


def _collapse_scene_directories(names: Sequence[str], roots: Sequence[int]) -> list[str]:
    """Replace a name by its directory if over half of that directory's images are related.

    Such a directory holds one scan or video, including the blank tiles and blurred frames that
    content cannot link. If that applies to most images, it applies to every directory.
    """
    directories = [name.rpartition("/")[0] for name in names]
    directory_sizes = Counter(directories)
    scene_directories = {
        directory
        for (directory, _), count in Counter(zip(directories, roots, strict=True)).items()
        if directory and count > max(directory_sizes[directory] / 2, 1)
    }
    if sum(directory_sizes[directory] for directory in scene_directories) > len(names) / 2:
        scene_directories = set(filter(None, directories))
    return [
        directory if directory in scene_directories else name
        for name, directory in zip(names, directories, strict=True)
    ]


def _merge_keys(keys: Sequence[str], roots: Sequence[int]) -> list[str]:
    """Replace each key by the smallest key that equal keys and equal roots connect it to."""
    components = DisjointSets(len(keys), [*link_equal_keys(keys), *link_equal_keys(roots)])
    merged_roots = [components.find_root(index) for index in range(len(keys))]
    smallest_keys = dict(sorted(zip(merged_roots, keys, strict=True), reverse=True))
    return [smallest_keys[root] for root in merged_roots]
