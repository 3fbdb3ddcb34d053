"""Every use of Lightning's private names, each for a behavior that no public hook provides.

`tests/training/test_lightning_internals.py` fails when Lightning changes one of them.
"""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from edgekit.training.sync_batchnorm import TimmSyncBatchNorm

log = logging.getLogger(__name__)


def allow_unused_parameters(trainer: Trainer) -> None:
    """Set `find_unused_parameters` on the trainer's DDP strategy, if it has one.

    The head has no gradient until it attaches, which DDP rejects by default. Call this in a
    `setup` hook, before the strategy wraps the model.
    """
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy._ddp_kwargs["find_unused_parameters"] = True


def use_timm_sync_batchnorm(trainer: Trainer) -> None:
    """Make `Trainer(sync_batchnorm=True)` use `TimmSyncBatchNorm`. Call this in a `setup` hook."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and type(strategy._layer_sync) is TorchSyncBatchNorm:
        strategy._layer_sync = TimmSyncBatchNorm()


def get_average_module(callback: WeightAveraging) -> nn.Module | None:
    """Return the module that holds the callback's averaged weights, or None before `setup`."""
    return None if callback._average_model is None else callback._average_model.module


def spawns_processes(trainer: Trainer) -> bool:
    """Return whether the trainer's strategy starts processes with `multiprocessing`."""
    return isinstance(trainer.strategy, DDPStrategy) and trainer.strategy._start_method != "popen"


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """Return the training state. `Trainer.save_checkpoint` would need all ranks to take part."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def disable_sigterm_handling(trainer: Trainer) -> None:
    """Turn off Lightning's SIGTERM handling, which `RunCheckpoint` replaces.

    Lightning's signal handler starts a collective at an arbitrary point of a step, and its loop
    synchronizes with the GPU before each batch to read the flag of rank 0.
    """
    for owner, method_name in (
        (trainer._signal_connector, "register_signal_handlers"),
        (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor"),
    ):
        if not hasattr(owner, method_name):
            log.warning("This Lightning has no %s, so SIGTERM may not save the run.", method_name)
        setattr(owner, method_name, lambda: None)


def shut_down_train_loader(trainer: Trainer) -> None:
    """Stop the loader's workers, which Lightning leaves running after an error in a validation."""
    trainer.fit_loop.teardown()


def iterate_validation_batches(trainer: Trainer, loader: Any) -> Iterator[Any]:
    """Yield the batches of `loader` as a validation receives them, without calling callbacks."""
    limit, length = trainer.limit_val_batches, sized_len(loader)
    batch_count = limit if isinstance(limit, int) else length and int(limit * length)
    for batch in itertools.islice(loader, batch_count):
        # The transfer hooks of a module or DataModule may depend on the trainer's stage.
        stage, trainer.validating = trainer.state.stage, True
        try:
            host_batch = trainer.lightning_module._on_before_batch_transfer(batch)
            device_batch = trainer.strategy.batch_to_device(host_batch)
        finally:
            trainer.state.stage = stage
        yield device_batch


def build_loop_state(
    step: int, epoch_steps: int, batches_per_step: int, validation_pending: bool
) -> dict[str, Any]:
    """Build a checkpoint's `loops` entry from the step, so that the batch size may have changed.

    Args:
        step: The number of completed optimizer steps.
        epoch_steps: The number of optimizer steps in an epoch.
        batches_per_step: The trainer's `accumulate_grad_batches`.
        validation_pending: Whether the validation after `step` is unfinished. An epoch ends with
            its validation, so the run then resumes in the epoch of that step.
    """

    def build_progress(total: int, current: int, *stages: str) -> dict[str, Any]:
        stages = ("ready", "completed", *stages)
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    epoch = (step - validation_pending) // epoch_steps
    step_in_epoch = step - epoch * epoch_steps
    is_last_batch = step_in_epoch == epoch_steps
    batch_counts = step * batches_per_step, step_in_epoch * batches_per_step
    batches = build_progress(*batch_counts, "started", "processed")
    epochs = build_progress(epoch, epoch, "started", "processed")
    # Lightning reads this as saved in `on_train_batch_end`, and in `on_train_epoch_start`. It then
    # counts that batch as completed, and calls the hooks that begin an epoch.
    for scope in "total", "current":
        batches[scope]["completed"] -= not is_last_batch
        epochs[scope]["ready"] += 1
    optimizer = {
        "step": build_progress(step, step_in_epoch),
        "zero_grad": build_progress(step, step_in_epoch, "started"),
    }
    fit_loop = {
        "state_dict": {},
        "epoch_progress": epochs,
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": batches | {"is_last_batch": is_last_batch},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
    }
    return {"fit_loop": fit_loop}


class PendingValidation:
    """Repeats the validation that was running when a checkpoint was saved.

    Lightning would skip it, and skips the whole fit loop if `step` has reached `max_steps`.
    Construct this in `on_load_checkpoint`.
    """

    def __init__(self, trainer: Trainer, step: int) -> None:
        self._trainer, self._epoch_loop = trainer, trainer.fit_loop.epoch_loop
        self._max_steps = trainer.max_steps
        if step == self._max_steps:
            self._epoch_loop.max_steps += 1

    def run_validation(self) -> None:
        """Run the fit loop's validation. Call this in `on_train_epoch_start`."""
        self._epoch_loop.max_steps = self._max_steps
        self._trainer.validating = True
        self._epoch_loop.val_loop.run()
        self._trainer.training = True

    def finish_epoch(self) -> None:
        """Update what Lightning updates after a batch, since this epoch may have run none."""
        self._epoch_loop._batches_that_stepped = self._trainer.global_step
        self._epoch_loop.on_iteration_done()
