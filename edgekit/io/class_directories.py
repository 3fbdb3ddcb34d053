"""The layout of predictions with several classes: `class_001/NAME.png`, and a list of the classes.

The directory names are those of the semantic edge toolboxes, which count classes from 1.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgekit.config.class_names import normalize_class_name
from edgekit.errors import EdgekitError
from edgekit.io.files import read_text

CLASS_LIST_FILE = "classes.json"

type ValuesByClass = Mapping[str, Sequence[int | str]]
"""The label values of each class, in the order of the directories. They may be unknown."""

_DIRECTORY_PATTERN = re.compile(r"class_(\d{3})", re.ASCII)
_MAX_LIST_BYTES = 10_000_000


def format_class_directory(class_index: int) -> str:
    """Return the directory name of a class, whose index counts from 0."""
    return f"class_{class_index + 1:03}"


def find_class_directories(root: Path) -> dict[int, Path]:
    """Return the class directories in `root`, or else `root` if it is one, by class index."""
    for paths in sorted(root.glob("class_*/")), [root]:
        matches = ((_DIRECTORY_PATTERN.fullmatch(path.name), path) for path in paths)
        if directories := {int(match[1]) - 1: path for match, path in matches if match}:
            return directories
    return {}


def build_class_records(values_by_class: ValuesByClass) -> list[dict[str, Any]]:
    """Return the `classes` entry of `CLASS_LIST_FILE`."""
    return [
        {"directory": format_class_directory(index), "name": name, "values": list(values)}
        for index, (name, values) in enumerate(values_by_class.items())
    ]


def read_class_list(root: Path) -> ValuesByClass:
    """Return the classes that `edgekit predict` listed in `root`, or none if it wrote no list.

    Raises:
        EdgekitError: The list is corrupt.
    """
    path = root / CLASS_LIST_FILE
    if not (path.is_file() and find_class_directories(root)):
        return {}
    text = read_text(path, _MAX_LIST_BYTES)
    try:
        records = json.loads(text)["classes"]
        return {
            _parse_entry(record["name"]): list(map(_parse_entry, record["values"]))
            for record in records
        }
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise EdgekitError(
            f"{path} is not a class list of `edgekit predict` ({type(error).__name__}: {error}). "
            "Predict again, or delete it and pass --class-names."
        ) from None


def _parse_entry(entry: object) -> str:
    if isinstance(entry, float) and entry.is_integer():
        entry = int(entry)
    if not isinstance(entry, int | str):
        raise TypeError(f"{entry!r} is neither text nor an integer")
    return normalize_class_name(str(entry))
