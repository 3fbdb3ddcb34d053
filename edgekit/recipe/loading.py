"""Finding recipes, and resolving their `extends` key and overrides."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from importlib.metadata import EntryPoint
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from edgekit._utils.paths import parse_user_path
from edgekit.config.model import ModelConfig
from edgekit.config.recipe import DataConfig, Recipe
from edgekit.config.tasks import TASKS
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.files import read_text
from edgekit.io.yaml import MAX_BYTES, MAX_DEPTH, parse_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.migrations import restore_legacy_defaults
from edgekit.models.sources import is_available, pin_model
from edgekit.registry import RECIPE_DIRECTORIES, get_distribution_name

_COMPONENT_SECTIONS = ("detector", "loss", "data", "optimizer")
_YAML_INDICATORS = "#:&*!|>%@`"


class RecipeFile(NamedTuple):
    """An installed recipe: its path, and the name of the distribution that provides it."""

    path: Path
    origin: str


def find_recipe_directory(entry: EntryPoint) -> Path | None:
    """Return the directory of a registered recipe package without importing it, or None."""
    package, *subpackages = entry.module.split(".")
    spec = find_spec(package)
    roots = (spec and spec.submodule_search_locations) or []
    return next(filter(Path.is_dir, (Path(root, *subpackages) for root in roots)), None)


def list_recipe_files() -> dict[str, list[RecipeFile]]:
    """Return the installed recipes by name. Several files under one name are a conflict."""
    files = defaultdict(list)
    for entry in RECIPE_DIRECTORIES.list_entries():
        if directory := find_recipe_directory(entry):
            for path in directory.rglob("*.yaml"):
                name = path.relative_to(directory).with_suffix("").as_posix()
                files[name].append(RecipeFile(path, get_distribution_name(entry)))
    return dict(sorted(files.items()))


def resolve_recipe(name_or_path: str | Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Return a recipe's unvalidated data, with its parents and `KEY=VALUE` overrides applied."""
    return _apply_overrides(_read_recipe(_find_recipe(str(name_or_path), Path()), ()), overrides)


def load_recipe(
    name_or_path: str | Path,
    overrides: Iterable[str] = (),
    saved_recipe: Recipe | None = None,
    pinned_sources: Iterable[str] = (),
) -> Recipe:
    """Load and validate a recipe.

    The task, detector, head shape and `predict` section default to those of the `init` checkpoint.
    If the recipe names its detector, that file need not exist until training starts, so that an
    earlier stage can still write it. A remote `init` or teacher is pinned to its current revision.

    Args:
        name_or_path: The name of an installed recipe, or a YAML file.
        overrides: Strings such as "trainer.max_epochs=5".
        saved_recipe: The recipe of the run to resume. It supplies those defaults instead of
            `init`, which may have been replaced, and any defaults that have changed since. Its
            remote models keep their revisions.
        pinned_sources: Further remote models that keep their revisions.

    Raises:
        EdgekitError: If the recipe is missing or invalid, or does not match its `init`.
    """
    data = resolve_recipe(name_or_path, overrides)
    if saved_recipe:
        data = restore_legacy_defaults(data, saved_recipe.to_dict())
        pinned_sources = [*list_model_sources(saved_recipe.to_dict()), *pinned_sources]
    data = _pin_models(data, list(pinned_sources))
    detector, init = data.get("detector"), data.get("init")
    has_detector_name = isinstance(detector, dict) and "name" in detector
    if isinstance(init, str) and saved_recipe and saved_recipe.init == init:
        data = _fill_from_model(data, saved_recipe.to_model_config())
    elif isinstance(init, str) and (is_available(init) or not has_detector_name):
        data = _fill_from_model(data, Checkpoint.open(init).config)
    elif data.get("freeze_detector") and not init:
        raise EdgekitError(
            f"Recipe {name_or_path} trains the head on a frozen detector. "
            "Name that detector's checkpoint: init=CHECKPOINT."
        )
    return Recipe.from_dict(data, f"Recipe {name_or_path}")


def list_model_sources(data: dict[str, Any]) -> list[str]:
    """Return the `init` and the teacher that a recipe's unvalidated `data` names."""
    return [section[key] for section, key in _find_model_keys(data)]


def apply_model_overrides(
    checkpoint: Checkpoint, overrides: Iterable[str], *extra_sections: str
) -> Checkpoint:
    """Return `checkpoint` with `KEY=VALUE` overrides applied, and the same weights.

    Args:
        checkpoint: A trained model.
        overrides: Changes to the sections `detector` and `predict`.
        *extra_sections: Further sections that may change, such as "data".

    Raises:
        EdgekitError: If an override is invalid, or belongs to another section.
    """
    overrides, sections = list(overrides), ("detector", "predict", *extra_sections)
    for override in overrides:
        if not override.startswith(sections):
            raise EdgekitError(
                f"{override!r} cannot change a trained model. Only keys under "
                f"{', '.join(f'`{section}`' for section in sections)} can, as in "
                "`predict.scales=[0.5,1]`."
            )
    recipe = dict(checkpoint.recipe)
    config = _apply_overrides(checkpoint.config.to_dict() | {"data": recipe.get("data")}, overrides)
    recipe["data"] = config.pop("data")
    return Checkpoint(ModelConfig.from_dict(config, "The overrides"), checkpoint.weights, recipe)


def _find_model_keys(data: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    entries = (data, "init"), (data.get("distill"), "teacher")
    return [
        (section, key)
        for section, key in entries
        if isinstance(section, dict) and isinstance(section.get(key), str)
    ]


def _pin_models(data: dict[str, Any], pinned_sources: list[str]) -> dict[str, Any]:
    data = deepcopy(data)
    for section, key in _find_model_keys(data):
        section[key] = pin_model(section[key], [*pinned_sources, *list_model_sources(data)])
    return data


def _fill_from_model(data: dict[str, Any], init: ModelConfig) -> dict[str, Any]:
    defaults = init.to_dict()
    data = {"task": init.task, "detector": {}} | data
    if isinstance(detector := data["detector"], dict):
        if detector.get("name", init.detector.name) != init.detector.name:
            raise EdgekitError(
                f"{data['init']} holds a {init.detector.name!r} detector, but the recipe "
                f"names {detector['name']!r}. Use a checkpoint of the same detector."
            )
        data["detector"] = defaults["detector"] | detector
    if isinstance(predict := data.get("predict", {}), dict):
        data["predict"] = defaults["predict"] | predict
    matched = data.get("matched")
    if isinstance(matched, dict) and init.head and not init.head.layers.keys() & matched.keys():
        data["matched"] = init.head.layers | matched
    return data


def _find_recipe(name: str, base_directory: Path) -> Path:
    path = base_directory / parse_user_path(name)
    if path.suffix.lower() in (".yaml", ".yml"):
        return path
    installed = list_recipe_files()
    match installed.get(parse_user_path(name).as_posix(), []):
        case [recipe_file]:
            return recipe_file.path
        case [] if path.is_file():
            return path
        case []:
            hint = suggest_name(name, installed)
            raise EdgekitError(f"{name!r} is neither an installed recipe nor a file. {hint}")
        case conflicts:
            origins = " and ".join(recipe_file.origin for recipe_file in conflicts)
            raise EdgekitError(
                f"The recipe {name!r} is installed by {origins}. Uninstall one of them."
            )


def _read_recipe(path: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
    chain = (*descendants, path.resolve())
    if chain[-1] in descendants:
        raise EdgekitError(f"`extends` is circular: {' -> '.join(map(str, chain))}.")
    if len(chain) > MAX_DEPTH:
        raise EdgekitError(f"{chain[0]} extends more than the limit of {MAX_DEPTH} recipes.")
    data = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(data, dict):
        raise EdgekitError(f"{path} must contain a YAML mapping, such as `extends: quickstart`.")
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if not isinstance(parent, str):
        raise EdgekitError(f"{path}: `extends` takes one recipe's name or path, not {parent!r}.")
    return _extend_recipe(_read_recipe(_find_recipe(parent, path.parent), chain), data)


def _apply_overrides(data: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    # Merge all overrides first, so that `detector.size=tiny detector.name=pidinet` works in either
    # order.
    return _extend_recipe(data, parse_overrides(overrides))


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Merge strings such as "trainer.max_epochs=5" into one nested mapping.

    Raises:
        EdgekitError: If a string is not KEY=VALUE, or its value is invalid YAML.
    """
    changes: dict[str, Any] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
            raise EdgekitError(
                f"{override!r} is not KEY=VALUE. Write it like `trainer.max_epochs=5`."
            )
        value = _parse_override_value(key, text)
        for component in reversed(key.split(".")):
            value = {component: value}
        changes = _deep_merge(changes, value)
    return changes


def _parse_override_value(key: str, text: str) -> Any:
    if text.startswith(("[", "{", '"', "'")):
        return parse_yaml(text, key)
    if any(character in text for character in _YAML_INDICATORS) or text == "~":
        return text  # A path or a title, which YAML would truncate or misread.
    value = parse_yaml(text, key)
    return text if type(value) is int and str(value) != text else value  # Keep 007 and 2027_01.


def _extend_recipe(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Merge `child` over `parent`. A section whose `name` changes loses the parent's options.

    If `child` selects a task of filled regions, which has no head, `matched` is not inherited.
    """
    parent = dict(parent)
    if any(child.get("task") == name and not task.is_thin for name, task in TASKS.items()):
        parent.pop("matched", None)
    for section in _COMPONENT_SECTIONS:
        old, new = parent.get(section), child.get(section)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            continue
        if "name" in old and new.get("name", old["name"]) != old["name"]:
            retained_keys = DataConfig.loader_keys if section == "data" else ()
            parent[section] = {key: value for key, value in old.items() if key in retained_keys}
    data, new_data = parent.get("data"), child.get("data")
    if isinstance(data, dict) and isinstance(new_data, dict) and "class_names" in new_data:
        parent["data"] = data | {"class_names": None}  # It is an ordered list, so it is replaced.
    return _deep_merge(parent, child)


def _deep_merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _deep_merge(old.get(key), value) for key, value in new.items()}
    return new
