"""Inter-annotator agreement: each annotator scored as a detector against the others."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from edgekit._utils.parallel import map_in_threads
from edgekit.config.tasks import TASKS
from edgekit.labels import Labels, prepare_labels
from edgekit.scoring.counts import count_matches
from edgekit.scoring.curves import OperatingPoint, find_best_point
from edgekit.scoring.settings import ScoreSettings


def compute_annotator_agreement(
    labels_by_image: Iterable[Labels], settings: ScoreSettings
) -> OperatingPoint | None:
    """Score every annotator against the other annotators of the same image.

    Args:
        labels_by_image: Each image's bool (A, H, W) labels.
        settings: The task and the tolerance.

    Returns:
        The recall, precision and F-measure of the summed counts. None if the task has no
        tolerance, or if no image has two annotators.
    """
    tolerance = settings.tolerance
    if tolerance is None:
        return None

    def count_leave_one_out(labels: Labels) -> list[NDArray]:
        labels = prepare_labels(labels, TASKS[settings.task])[0]
        if len(labels) < 2:
            return []
        return [
            count_matches(
                label * np.uint8(255),
                np.delete(labels, index, axis=0),
                tolerance=tolerance,
                thresholds=1,
                thin=True,
            )
            for index, label in enumerate(labels)
        ]

    counts = [
        annotator_counts
        for image_counts in map_in_threads(count_leave_one_out, labels_by_image)
        for annotator_counts in image_counts
    ]
    return find_best_point(np.sum(counts, axis=0)) if counts else None
