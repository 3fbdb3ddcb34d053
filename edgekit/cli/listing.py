"""`edgekit list` and `edgekit info`: the installed components, and the metadata of a model."""

import json
from dataclasses import asdict

from rich.table import Table

from edgekit._utils.console import stdout_console
from edgekit.cli.arguments import AsJson, ModelName

_MAX_LISTED_NAMES = 10


def list_components(as_json: AsJson = False) -> None:
    """List the installed detectors, data sets, recipes, models and plugins, with their packages."""
    from edgekit.inventory import list_installed

    installed = list_installed()
    if as_json:
        print(json.dumps({key: list(map(asdict, items)) for key, items in installed.items()}))
        return
    for category, items in installed.items():
        table = Table(box=None, header_style="bold")
        for title in (category.capitalize(), "From", ""):
            table.add_column(title, no_wrap=bool(title), overflow="fold")
        for item in items:
            table.add_row(item.name, item.origin, item.error, style="red" if item.error else None)
        stdout_console.print(table, "")


def show_model_info(
    model: ModelName,
    as_json: AsJson = False,
) -> None:
    """Show a model's config and training data, and the paths and file names that it contains."""
    from edgekit.io.yaml import dump_yaml
    from edgekit.models.checkpoint import Checkpoint

    checkpoint = Checkpoint.open(model)
    info = checkpoint.config.to_dict()
    info["absolute_paths"] = checkpoint.find_absolute_paths()
    if as_json:
        print(json.dumps(info))
        return
    if fingerprint := info.pop("seen"):
        splits = fingerprint["split"]
        info["encoding"] = fingerprint["encoding"]
        info["split"] = {split: len(names) for split, names in splits.items()}
        info["file_names"] = {split: _truncate_names(names) for split, names in splits.items()}
    print(dump_yaml(info), end="")


def _truncate_names(names: list[str]) -> list[str]:
    if (excess_count := len(names) - _MAX_LISTED_NAMES) <= 0:
        return names
    return [*names[:_MAX_LISTED_NAMES], f"and {excess_count} more, which --json lists"]
