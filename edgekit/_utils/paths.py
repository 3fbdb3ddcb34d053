"""Parsing of user-supplied paths."""

import os
from pathlib import Path, PureWindowsPath


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a name such as `~1.jpg`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def parse_user_path(text: str | os.PathLike[str]) -> Path:
    """Parse a path from a recipe or a list file, which may contain `~` and backslashes."""
    path = os.fspath(text)
    return expand_path(PureWindowsPath(path).as_posix() if "\\" in path else path)
