"""Search for paths below a data set's root, through the wrapper directories of archives."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.images import is_hidden

_MAX_WRAPPER_DEPTH = 3  # BSDS500's archive unpacks to BSR/BSDS500/data/.


def iterate_wrapper_levels(root: Path) -> Iterator[list[Path]]:
    """Yield the directories at depth 0, 1, 2 and 3 below `root`, as one list for each depth."""
    directories = [root] if root.is_dir() else []
    yield directories
    for _ in range(_MAX_WRAPPER_DEPTH):
        directories = [child for parent in directories for child in list_subdirectories(parent)]
        yield directories


def find_nested_path(root: Path, relative_paths: Sequence[str]) -> Path | None:
    """Find the shallowest of `relative_paths` in `root` or in its wrapper directories.

    Args:
        root: The directory to search.
        relative_paths: Alternatives, in order of preference.

    Returns:
        The first path that exists, or None.

    Raises:
        EdgekitError: If that path exists in several directories of the same depth.
    """
    for directories in iterate_wrapper_levels(root):
        for relative_path in relative_paths:
            candidates = (directory / relative_path for directory in directories)
            matches = list(filter(Path.exists, candidates))
            if len(matches) > 1:
                raise EdgekitError(
                    f"{root} contains more than one {relative_path}. Set `data.root` to a "
                    f"directory that contains only one of these:{format_bullet_list(matches)}"
                )
            if matches:
                return matches[0]
    return None


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the sorted non-hidden subdirectories, or none if `directory` cannot be listed."""
    _, names, _ = next(os.walk(directory), ("", [], []))
    return [directory / name for name in sorted(names) if not is_hidden(name)]
