"""The step at which the head starts to train, on which its learning rate schedule depends."""

from abc import ABC, abstractmethod

from lightning import Callback, Trainer


class HeadSchedule(Callback, ABC):
    """A callback that attaches the head. `AttachHead` implements it."""

    @abstractmethod
    def get_start_step(self, trainer: Trainer) -> int:
        """Return the first step that trains the head."""


def get_head_start_step(trainer: Trainer) -> int | None:
    """Return the start step of the trainer's `HeadSchedule`, or None if it has none."""
    schedules = (callback for callback in trainer.callbacks if isinstance(callback, HeadSchedule))
    return next((schedule.get_start_step(trainer) for schedule in schedules), None)
