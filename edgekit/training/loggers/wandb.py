"""One W&B run for all ranks, preemptions and resumes of a training run."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, override

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from edgekit.config.recipe import WandbConfig
from edgekit.distributed.signals import SignalExit, SignalHandler
from edgekit.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

# An unattended login prompt, or a node without a network, must not block a job.
_TIMEOUT_SECONDS = {"login_timeout": 60, "init_timeout": 60, "finish_timeout": 600}
# By default, W&B stages artifacts and tables under the home directory.
_DIRECTORY_VARIABLES = {"WANDB_DATA_DIR": "data", "WANDB_CACHE_DIR": "cache"}


def _catch_errors(method: Callable[..., None]) -> Callable[..., None]:
    """Run `method` on rank 0 only, and turn the first W&B error into a warning."""

    @wraps(method)
    @rank_zero_only
    def wrapper(self: "RunWandbLogger", *args: Any, **kwargs: Any) -> None:
        if self._has_failed and self._run is None:
            return
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            # A scheduler's signal also ends W&B's service process, which is not worth a warning.
            if not (self._has_failed or self._signals.received_signal):
                log.warning("W&B failed: %s. Training continues, and writes metrics.csv.", error)
            self._has_failed = True

    return wrapper


class RunWandbLogger(WandbLogger):
    """A W&B logger whose errors never end training.

    Args:
        config: The recipe's `wandb` section. W&B's environment variables fill the unset keys.
        directory: The run directory, which holds W&B's files unless `WANDB_DIR` is set.
        run_id: The id of the W&B run to resume, or None.
        signals: The active signal handler.
    """

    def __init__(
        self,
        config: WandbConfig,
        directory: RunDirectory,
        run_id: str | None,
        signals: SignalHandler,
    ) -> None:
        options = {
            key: value for key, value in config.model_dump(exclude={"log_model"}).items() if value
        }
        options.setdefault("project", os.environ.get("WANDB_PROJECT") or "edgekit")
        self._root = Path(os.environ.get("WANDB_DIR") or directory.path).absolute()
        super().__init__(project=options["project"], save_dir=self._root)
        resume = "allow" if run_id else os.environ.get("WANDB_RESUME")
        self._options: dict[str, Any] = options | {
            "id": run_id,
            "resume": resume,
            "dir": self._root,
        }
        self._model_path = directory.best_checkpoint if config.log_model else None
        self._signals = signals
        self._run: Any = None
        self._has_failed = False
        self._added_variables: list[str] = []

    @property
    @override
    @rank_zero_experiment
    def experiment(self) -> Any:
        return self._run

    @property
    @override
    def version(self) -> str | None:
        return self._options["id"]

    @_catch_errors
    def start_run(self, recipe: dict[str, Any]) -> None:
        """Create or resume the W&B run, with `recipe` as its config."""
        import wandb

        for name, subdirectory in _DIRECTORY_VARIABLES.items():
            if name not in os.environ:
                os.environ[name] = str(self._root / "wandb" / subdirectory)
                self._added_variables.append(name)
        timeouts: dict[str, Any] = {
            key: seconds
            for key, seconds in _TIMEOUT_SECONDS.items()
            if key in wandb.Settings.model_fields and f"WANDB_{key.upper()}" not in os.environ
        }
        self._options |= {"config": recipe, "settings": wandb.Settings(**timeouts)}
        self._run = wandb.run or wandb.init(**self._options)
        self._options |= {"id": self._run.id, "resume": "allow"}
        # W&B's own step cannot decrease, but a run may resume from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    @override
    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: `start_run` has logged them."""

    @override
    @_catch_errors
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._run.log({**metrics, "step": None if step is None else step + 1})

    @_catch_errors
    def log_summary(self, **values: Any) -> None:
        """Set `values` in the run's summary."""
        self._run.summary.update(values)

    @_catch_errors
    def log_media(self, build_media: Callable[[], Mapping[str, Any]], step: int) -> None:
        """Log the result of `build_media`, whose W&B objects can also fail to be constructed."""
        self.log_metrics(build_media(), step)

    def finish_run(self, error: BaseException | None) -> None:
        """Mark the run as finished, as preempted for a `SignalExit`, or else as failed."""
        if isinstance(error, SignalExit):
            self._mark_preempted(128 + error.signal)
        else:
            self._mark_finished(succeeded=error is None)
        # A failed service would print a traceback at exit, and a running one keeps the variables.
        if self._has_failed or self._added_variables:
            _stop_service()
        for name in self._added_variables:
            del os.environ[name]

    @_catch_errors
    def _mark_finished(self, succeeded: bool) -> None:
        if succeeded and self._model_path and self._model_path.exists():
            self._run.log_artifact(self._model_path, f"model-{self._run.id}", "model", ["best"])
        self._run.finish(exit_code=0 if succeeded else 1)

    @_catch_errors
    def _mark_preempted(self, exit_code: int) -> None:
        import wandb

        try:
            self._run.mark_preempting()
            self._run.finish(exit_code)
        except Exception:  # The signal also ended W&B's service, so a new one must report this.
            _stop_service()
            self._run = wandb.init(**self._options)
            self._run.mark_preempting()
            self._run.finish(exit_code)


def _stop_service() -> None:
    import wandb

    with suppress(Exception):
        wandb.teardown()
