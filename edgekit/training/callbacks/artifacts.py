"""Opening and closing the outputs of a run: its directory, its loggers and its final scores."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from edgekit.data.module import DataModule
from edgekit.distributed.signals import SignalExit, SignalHandler
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.inference.backends.base import TRAINING_MEMORY_BUDGET
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.sources import is_local_model
from edgekit.recipe.loading import list_model_sources
from edgekit.registry import LOGGERS, list_shipped_models
from edgekit.scoring.result import Result
from edgekit.training.digests import (
    TEST_DIGEST_KEY,
    compute_training_digests,
    describe_content_changes,
)
from edgekit.training.head_schedule import get_head_start_step
from edgekit.training.loggers.csv import RunCSVLogger
from edgekit.training.loggers.wandb import RunWandbLogger
from edgekit.training.plugins import build_plugin
from edgekit.training.resume import SavedRun
from edgekit.training.run_directory import RunDirectory

log = logging.getLogger(__name__)


class RunArtifactsCallback(Callback):
    """Acquires the directory and creates the loggers in `setup`, once the ranks can communicate.

    As a context manager, it closes both when the run ends.

    Args:
        directory: The run directory.
        user_loggers: Loggers to use beside the recipe's, or None to write only `metrics.csv`.
        signals: The active signal handler.
    """

    def __init__(
        self, directory: RunDirectory, user_loggers: Sequence[Logger] | None, signals: SignalHandler
    ) -> None:
        self.directory, self._user_loggers, self._signals = directory, user_loggers, signals
        self.resumed_run: SavedRun | None = None
        self._wandb_logger: RunWandbLogger | None = None
        self._wandb_id: str | None = None
        self._digests: dict[str, str] = {}
        self._saved_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        self._signals.defer_exit()
        self.directory.release()
        if isinstance(error, SignalExit):
            outcome = f"Saved at step {self._saved_step}" if self._saved_step else "Stopped"
            log.info("%s on %s. Continue with --resume.", outcome, error.signal.name)
        if self._wandb_logger:
            self._wandb_logger.finish_run(error)

    def prepare_run(self, data: DataModule, saved_run: SavedRun | None) -> None:
        """Validate the loggers and set `resumed_run`, before anything is written.

        A saved run that has trained nothing starts again if its inputs have changed.

        Raises:
            EdgekitError: If the recipe or the data of a run that has trained have changed.
        """
        self._data, directory = data, self.directory
        self._build_recipe_loggers()
        # A run that has trained no longer reads `init`, which may have been deleted, or replaced
        # by an upgrade if it is a shipped model.
        init = data.recipe.init
        is_user_file = bool(init and init not in list_shipped_models() and is_local_model(init))
        include_init = is_user_file or not (saved_run and saved_run.step)
        self._digests = compute_training_digests(data, include_init)
        if not saved_run:
            return
        changes = saved_run.list_recipe_changes(data.recipe)
        if not changes and directory.has_other_split(data.split_names):
            changes = [f"the data set's images are no longer those in {directory.split}"]
        changes = changes or describe_content_changes(saved_run.digests, self._digests)
        if not changes:
            self.resumed_run, self._digests = saved_run, saved_run.digests | self._digests
            self._saved_step, self._wandb_id = saved_run.step, saved_run.wandb_id
        elif saved_run.step or directory.best_checkpoint.exists():
            raise EdgekitError(
                f"The run in {directory.path} cannot resume, because its recipe or data has "
                f"changed. Undo the change, or choose another --out:{format_bullet_list(changes)}"
            )

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        directory, recipe = self.directory, self._data.recipe
        if trainer.is_global_zero:
            token = directory.acquire(self.resumed_run)
            trainer.strategy.broadcast((directory.path, token))
        else:
            directory.attach(*trainer.strategy.broadcast((directory.path, None)))
        sources = list_model_sources(recipe.to_dict())
        if (main_sources := trainer.strategy.broadcast(sources)) != sources:
            raise EdgekitError(
                f"Rank {trainer.global_rank} resolved the recipe's models to {sources}, but rank 0 "
                f"to {main_sources}. Start the run again, with fixed revisions."
            )
        log.info("Training into %s on %s.", directory.path, trainer.strategy.root_device)
        self._data.set_cache_directory(directory.map_cache)
        loggers: list[Logger] = [RunCSVLogger(directory.metrics, self._saved_step)]
        if self._user_loggers is not None:
            loggers += [*self._build_recipe_loggers(), *self._user_loggers]
            if config := recipe.wandb:
                self._wandb_logger = RunWandbLogger(
                    config, directory, self._wandb_id, self._signals
                )
                loggers.append(self._wandb_logger)
        trainer.loggers = loggers

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.is_global_zero:  # Only now has the checkpoint passed all checks.
            self.directory.save_inputs(self._data.recipe, self._data.split_names)
        if logger := self._wandb_logger:
            logger.start_run(self._data.recipe.to_dict())
            logger.log_summary(head_step=get_head_start_step(trainer))
            self._wandb_id = trainer.strategy.broadcast(logger.version)  # Any rank may save.

    def on_save_checkpoint(self, trainer: Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(wandb_id=self._wandb_id, content_digests=self._digests)
        self._saved_step = trainer.global_step

    def write_final_scores(self, device: torch.device) -> Result | None:
        """Score `best.ckpt` on `device`, and write `scores.json`, if any image is held out."""
        self.directory.remove_map_cache()
        checkpoint = Checkpoint.open(self.directory.best_checkpoint)
        if not self._data.has_report_images:
            log.info("The run has no final scores, because it trained on all images of val.")
            return None
        result = evaluate_checkpoint(checkpoint, str(device), memory_budget=TRAINING_MEMORY_BUDGET)
        digests = self._digests | {TEST_DIGEST_KEY: self._data.test_digest}
        self.directory.save_scores(result, digests)
        if self._wandb_logger:
            self._wandb_logger.log_summary(scores=result.as_json())
        return result

    def _build_recipe_loggers(self) -> list[Logger]:
        configs, save_dir = self._data.recipe.trainer.loggers, str(self.directory.path)
        return [build_plugin(config, LOGGERS, Logger, save_dir=save_dir) for config in configs]
