"""The installed plugins, recipes and models, with their distributions and load errors."""

import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from edgekit.errors import EdgekitError
from edgekit.recipe.loading import find_recipe_directory, list_recipe_files
from edgekit.registry import (
    CALLBACKS,
    DATASETS,
    DETECTORS,
    DISTRIBUTION,
    LOGGERS,
    LOSSES,
    RECIPE_DIRECTORIES,
    TRANSFORMS,
    Registry,
    get_distribution_name,
    list_shipped_models,
)

_REGISTRIES = {
    "detectors": DETECTORS,
    "losses": LOSSES,
    "datasets": DATASETS,
    "callbacks": CALLBACKS,
    "loggers": LOGGERS,
    "transforms": TRANSFORMS,
}
_IMPORT_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class InventoryItem:
    """An installed component.

    Attributes:
        name: Its name in recipes and commands.
        origin: The distribution that provides it.
        error: The reason why it cannot be used, or None.
    """

    name: str
    origin: str
    error: str | None = None


class _PluginImportError(Exception):
    """Carries import errors past the cache, since a failure such as a timeout may be transient."""


def list_installed() -> dict[str, list[InventoryItem]]:
    """Return the installed components by category. Third-party ones are imported to test them."""
    entries = [
        (category, entry)
        for category, registry in _REGISTRIES.items()
        for entry in registry.list_entries()
    ]
    third_party = {
        f"{category}:{entry.name}": entry.module
        for category, entry in entries
        if get_distribution_name(entry) != DISTRIBUTION
    }
    import_errors = _check_plugins(third_party) if third_party else {}
    items: dict[str, list[InventoryItem]] = {category: [] for category in _REGISTRIES}
    for category, entry in entries:
        conflict = _describe_name_conflict(_REGISTRIES[category], entry.name)
        error = conflict or import_errors.get(f"{category}:{entry.name}") or None
        items[category].append(InventoryItem(entry.name, get_distribution_name(entry), error))
    models = [InventoryItem(name, DISTRIBUTION) for name in list_shipped_models()]
    return items | {"recipes": _list_recipes(), "models": models}


def _describe_name_conflict(registry: Registry, name: str) -> str | None:
    try:
        registry.get_entry(name)
    except EdgekitError as error:
        return str(error)
    return None


def _check_plugins(modules: Mapping[str, str]) -> dict[str, str]:
    """Return `_collect_import_errors` for plugins, given as the module of each `CATEGORY:NAME`.

    Most plugins import torch, which takes seconds. So a success is cached until a package is
    installed or removed, or a file of a plugin or of edgekit changes. A failure is checked again.
    """
    from edgekit.datasets.cache import load_or_compute

    def import_plugins() -> dict[str, str]:
        errors = _collect_import_errors(list(modules))
        if any(errors.values()):
            raise _PluginImportError(errors)
        return errors

    # Installing a package changes its parent directory. The subprocess omits the first entry.
    paths = [Path(entry) for entry in sys.path[0 if sys.flags.safe_path else 1 :]]
    for package in sorted({"edgekit", *(name.partition(".")[0] for name in modules.values())}):
        paths += _list_source_files(package)
    try:
        return load_or_compute("plugin-imports", paths, [sys.executable, modules], import_plugins)
    except _PluginImportError as error:
        return error.args[0]


def _list_source_files(package: str) -> list[Path]:
    """Return the files of a top-level package or module, without importing it."""
    if (spec := find_spec(package)) is None:
        return []
    directories = map(Path, spec.submodule_search_locations or ())
    paths = sorted(path for directory in directories for path in directory.rglob("*.py"))
    return paths or [Path(spec.origin or package)]


def _collect_import_errors(plugins: Sequence[str]) -> dict[str, str]:
    """Return the import error of each `CATEGORY:NAME`, or "" if it has none.

    A plugin may print, hang or crash, so all are imported in a subprocess. If that exits early, a
    new one continues with the next plugin. An exit is attributed to a plugin only if it was the
    first in its subprocess.
    """
    errors: list[str] = []
    while len(errors) < len(plugins):
        reported_errors, exit_reason = _import_in_subprocess(plugins[len(errors) :])
        errors += reported_errors or [exit_reason]
    return dict(zip(plugins, errors, strict=True))


def _import_in_subprocess(plugins: Sequence[str]) -> tuple[list[str], str]:
    """Run `_write_import_report` in a subprocess, and return its lines and its exit reason."""
    with TemporaryDirectory() as directory:
        (report_path := Path(directory, "report")).touch()
        try:
            status = subprocess.call(
                [sys.executable, "-P", "-m", __name__, str(report_path), *plugins],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_IMPORT_TIMEOUT_SECONDS,
            )
            exit_reason = f"Python exited with status {status} during its import."
        except subprocess.TimeoutExpired:
            exit_reason = f"Its import timed out after {_IMPORT_TIMEOUT_SECONDS} seconds."
        return report_path.read_text(encoding="utf-8").splitlines(), exit_reason


def _write_import_report(path: Path, plugins: Iterable[str]) -> None:
    """Import each plugin, and flush one line for it: its error, or an empty line."""
    with path.open("w", buffering=1, encoding="utf-8", errors="replace") as report:
        for plugin in plugins:
            category, _, name = plugin.partition(":")
            try:
                _REGISTRIES[category].load(name)
                report.write("\n")
            except EdgekitError as error:
                report.write(" ".join(str(error).split()) + "\n")


def _list_recipes() -> list[InventoryItem]:
    items = []
    for name, files in list_recipe_files().items():
        error = "Another package installs a recipe with this name." if len(files) > 1 else None
        items += [InventoryItem(name, file.origin, error) for file in files]
    for entry in RECIPE_DIRECTORIES.list_entries():
        if find_recipe_directory(entry) is None:
            error = f"The package directory {entry.module!r} does not exist."
            items.append(InventoryItem(entry.name, get_distribution_name(entry), error))
    return items


if __name__ == "__main__":
    _write_import_report(Path(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # Do not wait for torch's shutdown, or for a plugin's threads.
