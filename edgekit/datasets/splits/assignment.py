"""Deterministic split assignment by hashes of group names, identical on every machine."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from edgekit.datasets.base import SPLITS, Source, Split
from edgekit.datasets.splits.groups import get_base_name

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_GROUPS = 300


def hold_out_groups(
    sources: Sequence[Source],
    salt: str,
    fraction: float = HELD_OUT_FRACTION,
    *,
    groups: Sequence[str] | None = None,
    may_grow: bool = False,
    reserved_groups: Collection[str] = (),
) -> tuple[list[Source], list[Source]]:
    """Hold out a fraction of the groups of `sources`.

    Args:
        sources: The sources to divide.
        salt: Mixed into the hashes, so that different draws are independent.
        fraction: The fraction of the groups to hold out, in (0, 1).
        groups: The group name of each source. By default, its base name.
        may_grow: Whether sources may be added later. If so, the fraction is approximate, and no
            addition moves a remaining source into the held-out part.
        reserved_groups: Groups that are never held out.

    Returns:
        The remaining sources and the held-out sources, each in their original order.
    """
    groups = groups or [get_base_name(source.name) for source in sources]
    reserved = {*reserved_groups, *_find_majority(groups)}
    held_out_groups = _draw_groups(set(groups), salt, fraction, may_grow, reserved)
    remaining: list[Source] = []
    held_out: list[Source] = []
    for source, group in zip(sources, groups, strict=True):
        (held_out if group in held_out_groups else remaining).append(source)
    return remaining, held_out


def draw_split(
    group_by_name: Mapping[str, str],
    fixed_splits: Mapping[str, Split],
    *,
    closed_splits: Collection[Split] = (),
    is_saved: bool = False,
) -> dict[str, Split]:
    """Assign each source to train, val or test, in the ratio 8:1:1 of groups.

    Args:
        group_by_name: The group of each source, by the source's name.
        fixed_splits: Existing assignments. They are kept, and extend to the rest of their groups.
        closed_splits: Splits that no further group is drawn into.
        is_saved: Whether the result will be saved. It then need not be stable under additions,
            and meets the ratio exactly.

    Returns:
        The split of each name in `group_by_name`.
    """
    # If a group spans several splits, the last one wins, so its new members are not trained on.
    split_by_group: dict[str, Split] = {
        group_by_name[name]: split
        for split in SPLITS
        for name, fixed_split in fixed_splits.items()
        if fixed_split == split and name in group_by_name
    }
    unassigned = set(group_by_name.values()) - split_by_group.keys()
    group_counts = Counter(split_by_group.values())
    may_grow = bool(split_by_group) or not is_saved
    majority = _find_majority(group_by_name.values())
    for split in SPLITS[1:]:
        if split not in closed_splits and unassigned:
            drawn = _draw_groups(
                unassigned, split, HELD_OUT_FRACTION, may_grow, majority, group_counts[split]
            )
            split_by_group |= dict.fromkeys(drawn, split)
            unassigned -= drawn
    return {
        name: fixed_splits.get(name) or split_by_group.get(group, "train")
        for name, group in group_by_name.items()
    }


def _find_majority(groups: Iterable[str]) -> set[str]:
    """Return the group that has more than half of all sources, if any. Training needs it."""
    sizes = Counter(groups)
    total = sizes.total()
    return {group for group, size in sizes.items() if 2 * size > total}


def _draw_groups(
    groups: set[str],
    salt: str,
    fraction: float,
    may_grow: bool,
    reserved: set[str],
    existing_count: int = 0,
) -> set[str]:
    """Select the groups with the lowest hashes, except for those in `reserved`.

    With `may_grow`, the selection is the hashes below `fraction`, which no other group affects.
    A split with `existing_count` 0 gets at least one group, but never all of them.
    """
    hashes = {group: _hash_to_unit_interval(f"{salt}/{group}") for group in groups - reserved}
    if may_grow:
        count = sum(value < fraction for value in hashes.values())
    else:
        count = round(fraction * len(groups))
    if not existing_count:
        count = min(max(count, 1), len(groups) - 1)
    count = max(min(count, MAX_HELD_OUT_GROUPS - existing_count), 0)
    return set(sorted(hashes, key=hashes.__getitem__)[:count])


def _hash_to_unit_interval(text: str) -> float:
    return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:6]) / 2**48
