"""The validation after the last step of a run."""

from typing import Any, override

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint


class FinalValidation(Checkpoint):
    """Ends a run with a validation, regardless of `check_val_every_n_epoch`.

    Lightning calls `Checkpoint` subclasses last, so this follows any callback that stops the run.
    """

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.should_stop or trainer.global_step == trainer.estimated_stepping_batches:
            trainer.check_val_every_n_epoch, trainer.should_stop = 1, True
