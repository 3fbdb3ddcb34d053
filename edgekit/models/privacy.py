"""Finding and removing the paths and file names in a checkpoint's metadata."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from edgekit.registry import list_shipped_models

# POSIX, home-relative, drive and UNC paths, also after the prefix of a file URL or a timm model.
_ABSOLUTE_PATH = re.compile(r"(file:|local-dir:)?([/\\]|~$|~[^/\\]*[/\\]|[A-Za-z]:[/\\])")
_RELATIVE_PATH = re.compile(r"[/\\*<]|\.[A-Za-z]\w*$")
_LOCAL_PREFIXES = "file:", "local-dir:"
_IMPORTED_FILE = re.compile(r" \(imported from .*\)", re.DOTALL)

_DATA_PATH_KEYS = {"images", "labels", "mask", "split_file", "group_by", "extra_bands", "ignore"}
_DATA_PATH_KEYS |= {"train", "val", "test", "test_labels", "photos", "photo_root", "label_root"}
_DATA_TEXT_KEYS = {"name", "class_names", "encoding", "augment"}
_PRIVATE_RECIPE_KEYS = {"wandb", "sweep", "imported_from"}
_PRIVATE_TRAINER_KEYS = {"feature_cache", "callbacks", "loggers"}


def find_absolute_paths(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the value of each absolute path in nested plain data.

    >>> list(find_absolute_paths({"data": {"extra": [{"root": "~/scans"}], "crop": 64}}))
    [('data.extra.0.root', '~/scans')]
    """
    if isinstance(data, dict | list):
        for name, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from find_absolute_paths(value, f"{key}.{name}" if key else str(name))
    elif _is_absolute_path(data):
        yield key, data


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data of a `ModelConfig` without paths, file names and the names of images."""
    return dict(config) | {
        "detector": _redact_detector(config["detector"]),
        "trained_on": [
            _IMPORTED_FILE.sub("", description)
            for description in _replace_absolute_paths(config["trained_on"], "trained_on")
        ],
        "bands": config["bands"] and config["bands"] | {"extra_files": None},
        "seen": config["seen"] and config["seen"] | {"split": {}},
    }


def redact_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe's data without paths, file names, remote models and logging settings.

    No component of a path is kept, relative or absolute, because any may name a person or a
    project. The `root` of a data set becomes `data/NAME`, and its file patterns are removed.

    >>> redact_recipe({"init": "runs/acme", "data": {"name": "folder", "root": "acme"}})
    {'init': 'data/init', 'data': {'name': 'folder', 'root': 'data/folder'}}
    """
    recipe = _redact_model_source(_omit_keys(recipe, _PRIVATE_RECIPE_KEYS), "init")
    section_redactors: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
        "data": _redact_data_section,
        "detector": _redact_detector,
        "distill": _redact_distill_section,
        "trainer": partial(_omit_keys, keys=_PRIVATE_TRAINER_KEYS),
    }
    for key, redact_section in section_redactors.items():
        if isinstance(recipe.get(key), dict):
            recipe[key] = redact_section(recipe[key])
    return _replace_absolute_paths(recipe)


def _redact_data_section(section: dict[str, Any]) -> dict[str, Any]:
    redacted: dict[str, Any] = {}
    for key, value in section.items():
        if key == "root" and value:
            redacted[key] = f"data/{section.get('name', key)}"
        elif key in ("extra", "held_out"):
            redacted[key] = list(map(_redact_data_section, value))
        elif key in _DATA_TEXT_KEYS or not _has_path(value, key in _DATA_PATH_KEYS):
            redacted[key] = value
    return redacted


def _has_path(value: Any, is_path_option: bool) -> bool:
    """Return whether a data set's option has a path. A plugin's are recognized by their form."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_path(item, is_path_option) for item in items)
    return isinstance(value, str) and (is_path_option or bool(_RELATIVE_PATH.search(value)))


def _redact_detector(detector: dict[str, Any]) -> dict[str, Any]:
    """Replace local weights by a missing path, since the default weights may differ from them."""
    return {
        key: f"data/{key}"
        if isinstance(value, str) and (key == "weights" or value.startswith(_LOCAL_PREFIXES))
        else _replace_absolute_paths(value, key)
        for key, value in detector.items()
    }


def _redact_distill_section(section: dict[str, Any]) -> dict[str, Any]:
    detector = _redact_detector(section.get("detector") or {})
    return _redact_model_source(section, "teacher") | {"detector": detector}


def _redact_model_source(section: dict[str, Any], key: str) -> dict[str, Any]:
    is_private = section.get(key) and section[key] not in list_shipped_models()
    return section | {key: f"data/{key}"} if is_private else section


def _omit_keys(section: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}


def _replace_absolute_paths(data: Any, key: str = "path") -> Any:
    """Return a copy of nested plain data, with `data/KEY` in place of each absolute path."""
    if isinstance(data, dict):
        return {name: _replace_absolute_paths(value, name) for name, value in data.items()}
    if isinstance(data, list):
        return [_replace_absolute_paths(value, key) for value in data]
    return f"data/{key}" if _is_absolute_path(data) else data


def _is_absolute_path(value: Any) -> bool:
    return isinstance(value, str) and _ABSOLUTE_PATH.match(value) is not None
