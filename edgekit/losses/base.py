"""The loss protocol, and the sum of a loss over a detector's side outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from edgekit.batch import Batch


class Loss(Protocol):
    """A callable loss. The typed keyword arguments of its constructor are its recipe options."""

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        """Compute the loss for one class.

        Args:
            logits: float32 (B, 1, H, W).
            batch: A single-class batch of B items.

        Returns:
            A scalar of any magnitude. It must be finite for crops without a labeled pixel.
        """


class MultiOutputLoss(ABC):
    """A loss that takes all side outputs at once, to compute its targets only once per step.

    Attributes:
        takes_all_classes: Whether `compute_losses` also takes logits (B, K, H, W) with their batch.
    """

    takes_all_classes: ClassVar[bool] = False

    @abstractmethod
    def compute_losses(self, outputs: Sequence[Tensor], batch: Batch) -> list[Tensor]:
        """Return one scalar for each logit map (B, 1, H, W). The last map is the prediction."""

    def __call__(self, logits: Tensor, batch: Batch) -> Tensor:
        return self.compute_losses([logits], batch)[0]


def compute_total_loss(loss: Loss, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
    """Sum a loss over side outputs. A single-class loss is averaged over the classes.

    Args:
        loss: The loss to apply to each output.
        outputs: float32 logit maps (B, K, H, W). The last one is the prediction.
        batch: A batch of B images with labels for K classes.

    Returns:
        A scalar.
    """
    # `compute_losses` would bypass a subclass's own `__call__`.
    if isinstance(loss, MultiOutputLoss) and type(loss).__call__ is MultiOutputLoss.__call__:
        if batch.labels.ndim == 4 or loss.takes_all_classes:
            return torch.stack(loss.compute_losses(outputs, batch)).sum()
    elif batch.labels.ndim == 4:
        return torch.stack([loss(logits, batch) for logits in outputs]).sum()
    # Each class is scored alone, so a ranking or an overlap must not pool the classes either.
    outputs_by_class = zip(*(logits.split(1, dim=1) for logits in outputs), strict=True)
    class_losses = [
        compute_total_loss(loss, class_outputs, batch.select_class(index))
        for index, class_outputs in enumerate(outputs_by_class)
    ]
    return torch.stack(class_losses).mean()
