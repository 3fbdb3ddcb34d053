"""Lookup of plugins by name, through entry points."""

import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points, version
from pathlib import Path
from typing import Any

from edgekit.errors import EdgekitError, MissingPackageError, explain_missing_packages, suggest_name

DISTRIBUTION = "edgekit-vision"
__version__ = version(DISTRIBUTION)


@dataclass(frozen=True)
class Registry:
    """One entry-point group. A plugin is imported only when it is requested by name.

    Attributes:
        noun: The term for an entry in error messages, such as "detector".
        group: The name of the entry-point group.
    """

    component_name: str
    group: str

    def list_entries(self) -> tuple[EntryPoint, ...]:
        """Return the installed entry points, sorted by name."""
        return _list_entry_points(self.group)

    def get_entry(self, name: str) -> EntryPoint:
        """Return the entry point called `name`.

        Raises:
            EdgekitError: If no package, or more than one, registers the name.
        """
        matches = [entry for entry in self.list_entries() if entry.name == name]
        if not matches:
            hint = suggest_name(name, {entry.name for entry in self.list_entries()})
            raise EdgekitError(
                f"No {self.component_name} is named {name!r}. {hint} See `edgekit list`."
            )
        if len(matches) > 1:
            conflicts = " and ".join(
                f"{get_distribution_name(entry)} ({entry.value})" for entry in matches
            )
            raise EdgekitError(
                f"The {self.component_name} {name!r} is registered by {conflicts}. "
                "Uninstall one of them."
            )
        return matches[0]

    def find_entry(self, plugin_class: type) -> EntryPoint | None:
        """Return the entry point of `plugin_class`, or None. No further module is imported.

        If the class has several names, one that no other package registers is preferred.
        """
        names = [entry.name for entry in self.list_entries()]
        imported = (entry for entry in self.list_entries() if entry.module in sys.modules)
        matches = (entry for entry in imported if _try_load(entry) is plugin_class)
        return min(matches, key=lambda entry: names.count(entry.name), default=None)

    def load(self, name: str) -> Any:
        """Import and return the class registered as `name`.

        Raises:
            EdgekitError: If the name is unknown or ambiguous, the import fails, or the entry
                point is not a class.
        """
        entry = self.get_entry(name)
        description = f"The {self.component_name} {name!r} from {get_distribution_name(entry)}"
        try:
            with explain_missing_packages():
                plugin_class = entry.load()
        except MissingPackageError:
            raise
        except (Exception, SystemExit) as error:  # A plugin's import can raise anything.
            raise EdgekitError(
                f"{description} failed to load: {type(error).__name__}: {error}. Repair or "
                "uninstall that package."
            ) from error
        if not inspect.isclass(plugin_class):
            raise EdgekitError(f"{description} is not a class: {entry.value}.")
        return plugin_class


DETECTORS = Registry("detector", "edgekit.detectors")
LOSSES = Registry("loss", "edgekit.losses")
DATASETS = Registry("data set", "edgekit.datasets")
CALLBACKS = Registry("callback", "edgekit.callbacks")
LOGGERS = Registry("logger", "edgekit.loggers")
TRANSFORMS = Registry("transform", "edgekit.transforms")
RECIPE_DIRECTORIES = Registry("recipe directory", "edgekit.recipes")


def list_shipped_models() -> dict[str, Path]:
    """Return the path of each model file in the package, by the model's name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / "models").glob("*.ckpt"))}


def get_distribution_name(entry: EntryPoint) -> str:
    """Return the name of the distribution that registers `entry`."""
    return entry.dist.name if entry.dist else "unknown"


def get_class_path(cls: type) -> str:
    """Return "module:QualifiedName" for `cls`."""
    return f"{cls.__module__}:{cls.__qualname__}"


@cache
def _list_entry_points(group: str) -> tuple[EntryPoint, ...]:
    return tuple(sorted(entry_points(group=group), key=lambda entry: entry.name))


def _try_load(entry: EntryPoint) -> Any:
    with suppress(AttributeError):
        return entry.load()
