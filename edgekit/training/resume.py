"""The saved state of a run, and the conditions under which it may resume."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from edgekit.config.recipe import WandbConfig
from edgekit.errors import EdgekitError
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.torch_files import read_training_state
from edgekit.recipe import Recipe

# These do not affect the weights while the global batch is unchanged, which is checked separately.
_KEYS_THAT_MAY_CHANGE = {
    *(f"data.{key}" for key in ("workers", "batch_size")),
    *(f"trainer.{key}" for key in ("accumulate_grad_batches", "devices", "num_nodes")),
    *(f"trainer.{key}" for key in ("enable_progress_bar", "log_every_n_steps", "loggers")),
    "trainer.feature_cache",
    *(f"wandb.{key}" for key in WandbConfig.model_fields),
}


class SavedRun:
    """The contents of a run's `last.ckpt`, without the optimizer state.

    Attributes:
        step: The number of completed steps.
        wandb_id: The id of its W&B run, or None.
        digests: The digests of its data and weights. Older runs have none.
    """

    def __init__(self, path: Path) -> None:
        self._origin = str(path)
        self._state: dict[str, Any] = read_training_state(path) | {"optimizer_states": None}
        if "global_batch" not in self._state:
            raise EdgekitError(
                f"{path} was not saved by `edgekit train`, so no run can resume from it. Start a "
                f"new run in another --out with init={path}."
            )
        self.step: int = self._state["global_step"]
        self.wandb_id: str | None = self._state.get("wandb_id")
        self.digests: dict[str, str] = self._state.get("content_digests", {})

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe with which the run began."""
        return Recipe.from_dict(self._state["recipe"], self._origin)

    def load_model(self) -> Checkpoint:
        """Return the saved model."""
        return Checkpoint.from_training_state(self._state, self._origin)

    def list_recipe_changes(self, recipe: Recipe) -> list[str]:
        """Describe each key of `recipe` that differs from the saved one and affects training."""
        saved, current = self.recipe.to_dict(), recipe.to_dict()
        for data in saved, current:  # A detector option may be explicit or left at its default.
            data["detector"] = self._state["model"]["detector"] | data["detector"]
        return list(describe_recipe_changes(saved, current))


def describe_recipe_changes(saved: Any, current: Any, key: str = "") -> Iterator[str]:
    """Describe each difference between two recipes, given as dicts, that affects training."""
    if isinstance(saved, dict) and isinstance(current, dict):
        for name in saved | current:
            child_key = f"{key}.{name}".lstrip(".")
            yield from describe_recipe_changes(saved.get(name), current.get(name), child_key)
    elif saved != current and key not in _KEYS_THAT_MAY_CHANGE:
        yield f"{key} was {saved!r} and is now {current!r}"
