"""Construction of the scorer that a task names."""

from pkgutil import resolve_name

from edgekit.config.tasks import Task
from edgekit.config.tolerance import Tolerance
from edgekit.scoring.scorer import Scorer

SCORERS = {
    "boundary": "edgekit.scoring.boundary:BoundaryScorer",
    "saliency": "edgekit.scoring.saliency:SaliencyScorer",
    "mask": "edgekit.scoring.mask:MaskScorer",
}
"""The scorer classes, by the key in `Task.scorer`. Each is imported on first use."""


def build_scorer(
    task: Task,
    protocol: str,
    tolerance: Tolerance | None,
    thresholds: int | None,
    threshold: float | None = None,
) -> Scorer:
    """Build the scorer of one of a task's protocols.

    Args:
        task: The task, which names the scorer class and its options under each protocol.
        protocol: A key of `task.protocols`.
        tolerance: The matching radius, or None for a task without one.
        thresholds: The number of thresholds, or None for a task that uses all gray levels.
        threshold: The binarization threshold, for a task with `has_fixed_threshold`.
    """
    options = {**task.protocols[protocol], **({"threshold": threshold} if threshold else {})}
    scorer_class: type[Scorer] = resolve_name(SCORERS[task.scorer])
    return scorer_class(protocol, tolerance, thresholds, **options)
