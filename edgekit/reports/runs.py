"""The metadata of run and sweep directories that decides which results are seeds of one method."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgekit.errors import EdgekitError
from edgekit.io.files import read_text
from edgekit.io.yaml import parse_yaml
from edgekit.scoring.result import SCORES_FILE

SWEEP_FILE = "sweep.json"
"""The manifest in a sweep directory, which lists the run directories of each setting."""

_MAX_FILE_BYTES = 1 << 28
_DRAW_IN_SETTING_NAME = re.compile(r", data\.draw=\d+|^data\.draw=\d+, ")


@dataclass(frozen=True)
class RunMetadata:
    """What a training run records about its settings and its inputs.

    Attributes:
        recipe: The recipe without `seed`, `data.draw` and `wandb`. None if it is not a run.
        seed: The recipe's `seed`.
        draw: The index of the data set's random split. Multicue has three, and most sets one.
        inputs: Content digests, and the image names of the train and val splits, by description.
    """

    recipe: dict[str, Any] | None = None
    seed: int | None = None
    draw: str = "1"
    inputs: dict[str, Any] = field(default_factory=dict)

    def find_input_differences(self, other: "RunMetadata") -> list[str]:
        """Return the descriptions of the inputs that both runs record, with different values."""
        return [key for key, value in self.inputs.items() if other.inputs.get(key, value) != value]


def read_run_metadata(path: Path) -> RunMetadata:
    """Read the metadata beside a result, which is empty unless a training run wrote it.

    Args:
        path: A result directory, or the scores file in one.

    Raises:
        EdgekitError: The run's recipe, split or digests file is malformed.
    """
    directory = path.parent if path.name == SCORES_FILE else path
    recipe_path = directory / "recipe.yaml"
    if not recipe_path.is_file():
        return RunMetadata()
    recipe = parse_yaml(read_text(recipe_path, _MAX_FILE_BYTES), str(recipe_path))
    if not isinstance(recipe, dict) or "seed" not in recipe:
        return RunMetadata()
    seed = recipe.pop("seed")
    recipe.pop("wandb", None)
    draw = recipe["data"].pop("draw", 1) if isinstance(recipe.get("data"), dict) else 1
    inputs = _read_json_object(directory / "digests.json")
    # Runs from before digests.json record only the names of their images.
    split = _read_json_object(directory / "split.json")
    inputs |= {f"{name} image names": split[name] for name in ("train", "val") if name in split}
    return RunMetadata(recipe, seed, str(draw), inputs)


def list_sweep_runs(directory: Path) -> list[tuple[str, Path]]:
    """Return the setting name and the directory of each run of a sweep.

    `data.draw` is removed from the names, because the draws of a split form one method.

    Raises:
        EdgekitError: The manifest is corrupt, or a run has not finished.
    """
    manifest_path = directory / SWEEP_FILE
    try:
        runs = [
            (_DRAW_IN_SETTING_NAME.sub("", setting), directory / relative_path)
            for setting, relative_paths in _read_json_object(manifest_path)["settings"].items()
            for relative_path in relative_paths
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise EdgekitError(f"{manifest_path} is corrupt. Run the sweep command again.") from None
    if unfinished_paths := [path for _, path in runs if not (path / SCORES_FILE).exists()]:
        raise EdgekitError(
            f"{len(unfinished_paths)} of the sweep's {len(runs)} runs have not finished, such as "
            f"{unfinished_paths[0]}. Run the sweep command again, or pass the finished runs."
        )
    return runs


def _read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    if not path.is_file():
        return {}
    text = read_text(path, _MAX_FILE_BYTES)
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError) as error:
        raise EdgekitError(f"{path} is not a JSON object ({error}). Restore it.") from None
