"""The loss values since the loggers last wrote, and the check that they are finite."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from torch import Tensor

from edgekit.distributed.host_copy import AsyncHostCopy
from edgekit.errors import EdgekitError


class DivergenceError(EdgekitError):
    """A loss, a weight or a prediction is not finite."""

    @classmethod
    def at_step(cls, subject: str, step: int) -> "DivergenceError":
        """Create the error for `subject`, such as "The head loss"."""
        return cls(
            f"{subject} became NaN or infinite at step {step}, so training stopped. The saved "
            "checkpoints are intact. Try a lower `optimizer.lr`, or `trainer.gradient_clip_val=1`."
        )


class LossHistory:
    """Loss values by logging key. Those on a GPU arrive one step late, without a synchronization.

    All ranks hold the same values, so all raise `DivergenceError` at the same step.
    """

    def __init__(self, values: Mapping[str, Sequence[float]] | None = None) -> None:
        self._values = defaultdict(list, {key: [*items] for key, items in (values or {}).items()})
        self._in_flight: AsyncHostCopy[tuple[int, list[str]]] = AsyncHostCopy()

    def append(self, step: int, names: list[str], values: Tensor) -> None:
        """Add the 1-D tensor `values` of the losses `names`."""
        self._in_flight.put((step, names), values)
        self.receive(wait=False)

    def compute_means(self, clear: bool) -> dict[str, float]:
        """Return the mean of each loss. With `clear`, include the newest values, then reset."""
        self.receive(wait=clear)
        means = {key: fmean(values) for key, values in self._values.items()}
        if clear:
            self._values.clear()
        return means

    def to_dict(self) -> dict[str, list[float]]:
        """Return all values as the constructor takes them. This synchronizes the GPU."""
        self.receive(wait=True)
        return {key: [*values] for key, values in self._values.items()}

    def receive(self, wait: bool) -> None:
        """Read the values that have reached the host. With `wait`, also wait for the newest."""
        for (step, names), values in self._in_flight.take(wait):
            for name, value in zip(names, values, strict=True):
                if not math.isfinite(value):
                    raise DivergenceError.at_step(f"The {name} loss", step)
                self._values[f"loss/{name}"].append(value)
