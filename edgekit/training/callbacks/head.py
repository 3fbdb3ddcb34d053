"""The callback that starts training the MatchED head. It works under any Trainer."""

import math
from typing import Any, Protocol, runtime_checkable

from lightning import LightningModule, Trainer

from edgekit.config.matched import DEFAULT_MATCHED, MatchEDConfig
from edgekit.errors import EdgekitError
from edgekit.matched.head import MatchEDHead
from edgekit.training.head_schedule import HeadSchedule
from edgekit.training.lightning_internals import allow_unused_parameters


@runtime_checkable
class _HasMatchEDConfig(Protocol):
    matched: MatchEDConfig


class AttachHead(HeadSchedule):
    """Sets `attached` on each `MatchEDHead` of a module once a fraction of the run has passed.

    The run may be bounded by epochs or by steps. The head must exist from step 0, since DDP does
    not synchronize parameters that are created later.

    Args:
        start: The fraction, in [0, 1). It defaults to the module's `matched.start`, or to 0.5.

    Raises:
        EdgekitError: If `start` is out of range.
    """

    def __init__(self, start: float | None = None) -> None:
        if start is not None and not 0 <= start < 1:
            raise EdgekitError(f"`start` must be a fraction of the run in [0, 1), got {start}.")
        self.start = start

    def get_start_step(self, trainer: Trainer) -> int:
        """Return the first step that trains the head.

        Raises:
            EdgekitError: If the step depends on the length of the run, and that is unknown.
        """
        module = trainer.lightning_module
        matched = module.matched if isinstance(module, _HasMatchEDConfig) else None
        if not isinstance(matched, MatchEDConfig):
            matched = DEFAULT_MATCHED
        start = matched.start if self.start is None else self.start
        if not start:
            return 0
        total_steps = trainer.estimated_stepping_batches
        if total_steps < 0 or math.isinf(total_steps):
            raise EdgekitError(
                "AttachHead needs the length of the run. Set `max_steps`, or set `max_epochs` with "
                "a DataLoader that has a length."
            )
        return int(round(start * total_steps, 6))

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        allow_unused_parameters(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._heads = [child for child in module.modules() if isinstance(child, MatchEDHead)]
        if not self._heads:
            raise EdgekitError(f"{type(module).__name__} has no MatchEDHead to attach.")
        self._start_step = self.get_start_step(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        for head in self._heads:
            head.attached = trainer.global_step >= self._start_step
