"""Discovery of a user's images, labels and masks by path patterns."""

import glob
import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

from edgekit import images, labels
from edgekit._utils.paths import parse_user_path
from edgekit.config.bands import ExtraFileLayout
from edgekit.datasets.base import Split
from edgekit.datasets.discovery import iterate_wrapper_levels
from edgekit.datasets.pairing import IncompletePair, Pair, pair_files
from edgekit.datasets.splits.names import IGNORE_HINT, apply_split_directories, infer_file_splits
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import ImageFile
from edgekit.images.extra_files import ExtraFileFinder
from edgekit.images.patterns import Match, find_matches
from edgekit.labels.files import get_container_path
from edgekit.labels.pairing import Key, assign_labels, assign_masks, index_by_key
from edgekit.labels.suggestions import suggest_layout

log = logging.getLogger(__name__)

type PairsBySplit = dict[Split | None, list[Pair | IncompletePair]]
"""Sources by the split that their paths indicate. None is for paths that indicate no split."""

_DEFAULT_IMAGE_PATTERNS = ("images", "<split>/images")


@dataclass(frozen=True)
class Layout:
    """The patterns that locate a data set's files.

    Attributes:
        base: The directory that the patterns are relative to.
        image_pattern: Matches the images.
        label_pattern: Matches the labels.
        mask_pattern: Matches the masks of valid pixels, if there are any.
        skips_unlabeled: Whether images without a label are left out. It is true if the user gave
            `label_pattern`, which then defines the set.
        extra_patterns: Match the files of extra bands, which are not images of their own.
    """

    base: Path
    image_pattern: str
    label_pattern: str
    mask_pattern: str | None
    skips_unlabeled: bool
    extra_patterns: tuple[str, ...] = ()

    @classmethod
    def find(
        cls,
        root: Path,
        image_pattern: str | None,
        label_pattern: str | None,
        mask_pattern: str | None,
    ) -> Self | None:
        """Find the shallowest directory, from `root` down, in which `image_pattern` matches.

        Returns:
            The layout with defaults for the patterns that are None, or None if nothing matches.

        Raises:
            EdgekitError: If the pattern matches in several directories of the same depth.
        """
        for directories in iterate_wrapper_levels(root):
            for pattern in [image_pattern] if image_pattern else _DEFAULT_IMAGE_PATTERNS:
                bases = [
                    base for base in directories if find_matches(base, pattern, images.SUFFIXES)
                ]
                if len(bases) > 1:
                    raise EdgekitError(
                        f"{root} contains more than one {pattern}. Set `data.root` to one of these "
                        f"directories, or read all with patterns such as 'data.images=*/{pattern}':"
                        f"{format_bullet_list(bases)}"
                    )
                if bases:
                    default = "<split>/labels" if pattern.startswith("<split>/") else "labels"
                    skips_unlabeled = bool(label_pattern)
                    return cls(
                        bases[0], pattern, label_pattern or default, mask_pattern, skips_unlabeled
                    )
        return None

    def find_pairs(
        self, ignore_split_names: bool = False, use_file_names: bool = True
    ) -> PairsBySplit:
        """Pair the files, and assign them to the splits that their paths indicate.

        Args:
            ignore_split_names: Whether to pool all files. A split directory then becomes part of
                the name.
            use_file_names: Whether file names may indicate the split, if no directory does.

        Returns:
            The sources, sorted by name. Either None is the only key, or it is not a key.

        Raises:
            EdgekitError: If no image has a label, or only some paths indicate a split.
        """
        image_matches, label_matches, mask_matches = self._match_files()
        image_files = index_by_key(image_matches)
        label_files = assign_labels(label_matches, image_files)
        if not label_files.keys() & image_files.keys():
            raise EdgekitError(self._describe_missing_labels(image_files, label_matches))
        if self.skips_unlabeled:
            image_files = _drop_unlabeled(image_files, label_files)
        mask_files = self._assign_masks(mask_matches, image_files)

        # Where the images share a directory, their labels' paths may still indicate the split.
        split_by_label = {match.path: match.split for match in label_matches}
        directories = self.base / self.image_pattern, self.base / self.label_pattern
        pairs_by_split: PairsBySplit = defaultdict(list)
        for key in sorted({*image_files, *label_files}, key=lambda key: (key[1], key[0] or "")):
            split, name = key
            if ignore_split_names and split:
                name = f"{split}/{name}"
            (pair,) = pair_files(
                {name: image_files[key]} if key in image_files else {},
                {name: label_files[key]} if key in label_files else {},
                directories,
            )
            if isinstance(pair, Pair):
                split = split or _get_label_split(pair, split_by_label)
                pair = self._attach_mask(pair, mask_files.get(key))
            pairs_by_split[None if ignore_split_names else split].append(pair)
        if not ignore_split_names and use_file_names and set(pairs_by_split) == {None}:
            pairs_by_split = _split_by_file_name(pairs_by_split[None])
        self._check_all_assigned(pairs_by_split)
        return dict(pairs_by_split)

    def _match_files(self) -> tuple[list[Match], list[Match], list[Match]]:
        """Match the three patterns. A file that matches several goes to the most specific one."""
        matches_by_role = [
            apply_split_directories(find_matches(self.base, pattern, suffixes), self.base, pattern)
            if pattern
            else []
            for pattern, suffixes in (
                (self.image_pattern, images.SUFFIXES),
                (self.label_pattern, labels.SUFFIXES),
                (self.mask_pattern, images.SUFFIXES),
            )
        ]
        best_matches: dict[Path, Match] = {}
        for match in sorted(chain(*matches_by_role), key=lambda match: len(match.name)):
            best_matches.setdefault(match.path, match)
        image_matches, label_matches, mask_matches = (
            [match for match in matches if best_matches[match.path] is match]
            for matches in matches_by_role
        )
        if self.extra_patterns:
            finder = ExtraFileFinder(ExtraFileLayout(patterns=self.extra_patterns), self.base, True)
            image_paths = set(finder.exclude_extra_files([match.path for match in image_matches]))
            image_matches = [match for match in image_matches if match.path in image_paths]
        if len(image_matches) == 1 and (self.base / parse_user_path(self.label_pattern)).is_file():
            # Two stacks that are given by their paths form a pair, whatever their names.
            label_matches = [match._replace(name=image_matches[0].name) for match in label_matches]
        return image_matches, label_matches, mask_matches

    def _assign_masks(
        self, mask_matches: Sequence[Match], image_files: Mapping[Key, ImageFile]
    ) -> dict[Key, ImageFile]:
        if not self.mask_pattern:
            return {}
        mask_files = assign_masks(mask_matches, image_files)
        if not mask_files.keys() & image_files.keys():
            raise EdgekitError(
                f"No file in {self.base / self.mask_pattern}, which is `data.mask`, has the name "
                f"of an image such as {next(iter(image_files.values()))}."
                f"{suggest_layout(self.base)}"
            )
        return mask_files

    def _attach_mask(self, pair: Pair, mask: ImageFile | None) -> Pair | IncompletePair:
        if not self.mask_pattern:
            return pair
        if mask:
            return replace(pair, mask=mask)
        location = self.base / self.mask_pattern
        return IncompletePair(pair.name, f"{pair.image} has no mask of that name in {location}.")

    def _check_all_assigned(self, pairs_by_split: PairsBySplit) -> None:
        if len(pairs_by_split) > 1 and (unassigned := pairs_by_split.get(None)):
            splits = " and ".join(filter(None, pairs_by_split))
            files = (pair.image if isinstance(pair, Pair) else pair.message for pair in unassigned)
            raise EdgekitError(
                f"{self.base} has directories named for the splits {splits}, but these files are "
                f"in none. Move them into train, val or test. {IGNORE_HINT}"
                f"{format_bullet_list(files)}"
            )

    def _describe_missing_labels(
        self, image_files: Mapping[Key, ImageFile], label_matches: Sequence[Match]
    ) -> str:
        location = self.base / self.label_pattern
        example = next(iter(image_files.values()), self.image_pattern)
        if not label_matches and (unsupported := self._find_unsupported_label()):
            return (
                f"{unsupported} has the suffix {unsupported.suffix!r}, a label format that is not "
                f"read. The supported formats are {labels.SUPPORTED_FORMATS}. Export the labels in "
                "one of them."
            )
        if label_matches:
            cause = f"No label in {location}, such as {label_matches[0].path}, has an image's name."
        elif self.skips_unlabeled or location.exists():
            cause = f"There are no labels in {location} for images such as {example}."
        else:
            cause = f"Cannot find the directory {location} for the labels of {example}."
        default_fix = " Set `data.labels` to their pattern, such as 'gt/<name>_lines.png'."
        return cause + (suggest_layout(self.base) or default_fix)

    def _find_unsupported_label(self) -> Path | None:
        """Return a file that the label pattern selects, if none of them has a supported suffix."""
        pattern = re.sub("<[^<>]*>", "*", parse_user_path(self.label_pattern).as_posix())
        names = chain.from_iterable(
            glob.iglob(variant, root_dir=self.base, recursive=True)  # noqa: PTH207 (may be absolute)
            for variant in (pattern, f"{pattern}/**")
        )
        files = sorted(filter(Path.is_file, (self.base / name for name in names)))
        is_supported = any(file.suffix.lower() in labels.SUFFIXES for file in files)
        return files[0] if files and not is_supported else None


def _drop_unlabeled(
    image_files: Mapping[Key, ImageFile], label_files: Mapping[Key, object]
) -> dict[Key, ImageFile]:
    if unlabeled := [file for key, file in image_files.items() if key not in label_files]:
        log.warning(
            "%d images have no label, and are left out:%s",
            len(unlabeled),
            format_bullet_list(unlabeled, 3),
        )
    return {key: file for key, file in image_files.items() if key in label_files}


def _get_label_split(pair: Pair, split_by_label: Mapping[Path, Split | None]) -> Split | None:
    splits = {split_by_label[get_container_path(file)] for file in pair.labels}
    if len(splits) > 1:
        raise EdgekitError(
            f"{pair.image} has labels in several splits. Keep those of one split:"
            f"{format_bullet_list(pair.labels)}"
        )
    return splits.pop()


def _split_by_file_name(pairs: Sequence[Pair | IncompletePair]) -> PairsBySplit:
    paths = [
        images.get_file_path(pair.image) if isinstance(pair, Pair) else Path(f"{pair.name}.png")
        for pair in pairs
    ]
    split_by_path = infer_file_splits(paths)
    pairs_by_split: PairsBySplit = defaultdict(list)
    for pair, path in zip(pairs, paths, strict=True):
        pairs_by_split[split_by_path.get(path)].append(pair)
    return pairs_by_split
