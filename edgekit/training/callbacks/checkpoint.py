"""Saving a run so that it survives being killed at any time, and resuming it exactly."""

import logging
import signal
import time
from pathlib import Path
from typing import Any, override

import torch
from lightning import Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import TorchCheckpointIO

from edgekit.data.module import DataModule
from edgekit.distributed.host_copy import AsyncHostCopy, average_across_ranks
from edgekit.distributed.rank_group import RankGroup
from edgekit.distributed.signals import SignalExit
from edgekit.errors import EdgekitError
from edgekit.models.torch_files import read_training_state, write_torch_file
from edgekit.training.callbacks.protocols import ValidatedModule
from edgekit.training.lightning_internals import (
    PendingValidation,
    build_loop_state,
    dump_checkpoint,
)
from edgekit.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 600


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and loads them without unpickling code."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        write_torch_file(checkpoint, Path(path))

    @override
    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_training_state(Path(path))


class RunCheckpoint(callbacks.Checkpoint):
    """Writes `last.ckpt` and `best.ckpt`, restores the loop state, and saves on a signal."""

    def __init__(self, directory: RunDirectory, data: DataModule, group: RankGroup) -> None:
        self._directory, self._data, self._group = directory, data, group
        self._best: list[float] = []
        """For `best.ckpt`: whether it has the head, its ranking value, and its output's score."""
        self._save_time = time.monotonic()
        self._saved_step: int | None = None
        self._is_between_steps = self._was_stopping = False
        self._pending_validation: PendingValidation | None = None
        self._reduced_flags: AsyncHostCopy[None] = AsyncHostCopy()

    @property
    def state_key(self) -> str:
        return "Checkpointing"  # The key in stored checkpoints.

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]

    def on_train_start(self, trainer: Trainer, module: ValidatedModule) -> None:
        stopped_early = any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)
        if stopped_early and not self._pending_validation:
            trainer.should_stop = True  # The run had ended before it was resumed.
        self._group.signals.defer_exit()
        if trainer.global_step == 0:
            self._save(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: ValidatedModule) -> None:
        if self._pending_validation:
            trainer.should_stop = self._was_stopping
            self._pending_validation.run_validation()

    def on_train_batch_start(self, *_: Any) -> None:
        self._is_between_steps = False

    def on_train_batch_end(
        self, trainer: Trainer, module: ValidatedModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Gradients may be partly accumulated, or a validation may have to come first.
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and not _is_epoch_end(trainer):
            self._save_if_due(trainer)

    def on_validation_start(self, trainer: Trainer, module: ValidatedModule) -> None:
        """Save before averaged weights are swapped in, so that a signal can end the validation."""
        if not trainer.sanity_checking:
            self._save(trainer, validation_pending=True)
            self._group.signals.allow_exit()

    def on_validation_end(self, trainer: Trainer, module: ValidatedModule) -> None:
        self._group.signals.defer_exit()
        if not (trainer.sanity_checking or _is_epoch_end(trainer)):
            self._save(trainer, is_best=self._update_best(trainer, module))

    def on_train_epoch_end(self, trainer: Trainer, module: ValidatedModule) -> None:
        if self._pending_validation:
            self._pending_validation.finish_epoch()
            self._pending_validation = None
        is_val_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        if module.validation or (is_val_epoch and not trainer.enable_validation):
            self._save(trainer, is_best=self._update_best(trainer, module))
        self._save_if_due(trainer)

    def on_train_end(self, trainer: Trainer, module: ValidatedModule) -> None:
        if not self._best:  # It stopped before the first validation.
            self._save(trainer, is_best=self._update_best(trainer, module))
        elif self._saved_step != trainer.global_step:
            self._save(trainer)
        self._is_between_steps = False

    def on_exception(self, trainer: Trainer, module: ValidatedModule, error: BaseException) -> None:
        """Save after an error between steps, such as an unreadable image.

        The failing rank saves alone, since the others may be in the next step.
        """
        module.cancel_evaluation()  # Background scoring would delay the exit.
        if self._is_between_steps and isinstance(error, Exception):
            self._is_between_steps = False
            self._directory.save_training_state(self._dump_state(trainer))
            log.info("Saved at step %d. Continue with --resume.", trainer.global_step)

    def on_save_checkpoint(
        self, trainer: Trainer, module: ValidatedModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.update(global_batch=self._data.global_batch, epoch_steps=self._data.epoch_steps)

    def on_load_checkpoint(
        self, trainer: Trainer, module: ValidatedModule, checkpoint: dict[str, Any]
    ) -> None:
        data, step, path = self._data, checkpoint["global_step"], self._directory.last_checkpoint
        saved_batch = checkpoint["global_batch"]
        saved_steps = checkpoint.get("epoch_steps", data.epoch_steps)
        if (saved_batch, saved_steps) != (data.global_batch, data.epoch_steps):
            raise EdgekitError(
                f"{path} was trained with a global batch of {saved_batch} and epochs of "
                f"{saved_steps} steps, but these {trainer.world_size} processes give "
                f"{data.global_batch} and {data.epoch_steps}. Keep the product of "
                "`data.batch_size`, the devices and `trainer.accumulate_grad_batches` unchanged."
            )
        validation_pending = bool(checkpoint.get("owes_validation"))
        checkpoint["loops"] = build_loop_state(
            step, data.epoch_steps, trainer.accumulate_grad_batches, validation_pending
        )
        if validation_pending:
            self._pending_validation = PendingValidation(trainer, step)
            self._was_stopping = checkpoint["should_stop"]
        log.info("Resuming at step %d.", step)

    def _update_best(self, trainer: Trainer, module: ValidatedModule) -> bool:
        """Return whether the current model is the best. Without held-out data, the latest is."""
        has_head = module.model.is_crisp
        scores = list(module.validation.primary_scores.values()) if module.validation else [0.0]
        ranks_by_score = module.validation and self._data.selects_best_checkpoint
        ranking_value = scores[-1 if has_head else 0] if ranks_by_score else trainer.global_step
        candidate = [float(has_head), float(ranking_value), scores[-1]]
        # The head replaces the bare detector once it scores as well, or at the last step.
        head_is_worse = self._best and has_head > self._best[0] and scores[-1] < self._best[-1]
        is_last_step = trainer.global_step >= trainer.estimated_stepping_batches
        if candidate[:2] <= self._best[:2] or (head_is_worse and not is_last_step):
            return False
        self._best = candidate
        return True

    def _dump_state(self, trainer: Trainer) -> dict[str, Any]:
        state = dump_checkpoint(trainer)
        self._group.raise_if_failed()  # After the dump, which waits for the step's reductions.
        return state

    def _save(
        self, trainer: Trainer, is_best: bool = False, validation_pending: bool = False
    ) -> None:
        self._is_between_steps = False  # `on_exception` must not retry a save that fails.
        state = self._dump_state(trainer)
        if trainer.is_global_zero:
            state |= {"owes_validation": validation_pending, "should_stop": trainer.should_stop}
            self._directory.save_training_state(state, is_best)
        trainer.strategy.barrier()
        self._saved_step, self._save_time = trainer.global_step, time.monotonic()
        self._reduced_flags = AsyncHostCopy()

    def _save_if_due(self, trainer: Trainer) -> None:
        """Save if the interval has passed, or save and exit if any rank has received a signal."""
        self._is_between_steps = True
        received_signal = self._group.signals.received_signal
        has_elapsed = time.monotonic() - self._save_time > SAVE_INTERVAL_SECONDS
        is_due, should_exit = self._reduce_flags(trainer, has_elapsed, bool(received_signal))
        if is_due or should_exit:
            self._save(trainer)
        if should_exit:
            raise SignalExit(received_signal or signal.SIGTERM)

    def _reduce_flags(self, trainer: Trainer, *flags: bool) -> list[bool]:
        """Reduce `flags` across ranks with logical OR.

        On CUDA, return the previous step's result, to avoid a synchronization.
        """
        if trainer.world_size == 1:
            return list(flags)
        device = trainer.strategy.root_device
        values = torch.stack([torch.full((), float(flag), device=device) for flag in flags])
        self._reduced_flags.put(None, average_across_ranks(values))
        _, means = next(self._reduced_flags.take(), (None, [0.0] * len(flags)))
        return [mean > 0 for mean in means]


def _is_epoch_end(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.should_stop
