"""The part of `DetectorModule` that callbacks use. The module itself imports this package."""

from typing import Protocol

from edgekit.config.tasks import Task
from edgekit.models.model import Model
from edgekit.training.evaluator import Validation


class ValidatedModule(Protocol):
    """A module with a model and the result of its latest validation."""

    model: Model
    task: Task
    validation: Validation | None

    def cancel_evaluation(self) -> None: ...
