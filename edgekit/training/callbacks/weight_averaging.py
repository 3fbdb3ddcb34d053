"""An exponential moving average of the weights."""

from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from edgekit.training.head_schedule import get_head_start_step
from edgekit.training.lightning_internals import get_average_module


class MovingAverage(WeightAveraging):
    """An exponential moving average whose decay ramps up from 0, so initial weights fade quickly.

    The ramp restarts when the head attaches, to discard the head's untrained weights.

    Args:
        decay: The final decay per step, in (0, 1).
    """

    def __init__(self, decay: float) -> None:
        super().__init__()
        self._decay = decay

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._restart_step = get_head_start_step(trainer) or 0
        self._averaged_steps = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        """Update the average. torch's `AveragedModel` would synchronize to read its step count."""
        average = get_average_module(self)
        if average is None or trainer.global_step <= self._averaged_steps:
            return
        self._averaged_steps, step = trainer.global_step, trainer.global_step - 1
        ramp_step = step - self._restart_step if step >= self._restart_step else step
        update = get_ema_multi_avg_fn(min(self._decay, ramp_step / (ramp_step + 9)))
        update(_list_float_tensors(average), _list_float_tensors(module), step)


def _list_float_tensors(module: nn.Module) -> list[Tensor]:
    tensors = (*module.parameters(), *module.buffers())
    return [tensor for tensor in tensors if torch.is_floating_point(tensor)]
