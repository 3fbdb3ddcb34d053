"""Scoring of a set of images on a thread pool."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgekit._utils.console import track_progress
from edgekit._utils.parallel import map_in_threads
from edgekit.config.tasks import TaskName
from edgekit.config.tolerance import Tolerance
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.labels import Encoding, Labels
from edgekit.scoring.class_result import ClassResult, create_result
from edgekit.scoring.result import SKIP_REASONS, Result
from edgekit.scoring.scorer import Rows
from edgekit.scoring.settings import Predictions, ScoreSettings
from edgekit.scoring.validation import IgnoreMask

log = logging.getLogger(__name__)


class Case(NamedTuple):
    """One image to score. It is read lazily, so memory does not grow with the number of images.

    Attributes:
        name: The image's name in reports.
        read: Returns the uint8 (H, W) predictions, the bool (A, H, W) labels and, optionally, a
            bool (H, W) ignore mask. It is called on a worker thread. With classes, the predictions
            are (K, H, W) and the labels (K, A, H, W).
        encoding: How the label files are decoded. It is stored with the scores.
    """

    name: str
    read: Callable[[], tuple[Predictions, Labels] | tuple[Predictions, Labels, IgnoreMask]]
    encoding: Encoding | None = None


class CaseList(list[Case]):
    """Cases, with the names of the images that have none, by a key of `SKIP_REASONS`.

    `workers` is the number of threads with which `evaluate` scores them by default, if it is set.
    """

    def __init__(
        self,
        cases: Iterable[Case],
        skipped_images: Mapping[str, Sequence[str]],
        class_names: Sequence[str] = (),
        workers: int | None = None,
    ) -> None:
        super().__init__(cases)
        self.skipped_images, self.class_names = skipped_images, class_names
        self.workers = workers


def evaluate(
    cases: Iterable[Case],
    task: TaskName = "edge",
    tolerance: Tolerance | None = None,
    *,
    protocols: Sequence[str] | None = None,
    thresholds: int | None = None,
    threshold: float | Sequence[float] | None = None,
    class_names: Sequence[str] = (),
    workers: int | None = None,
    total: int | None = None,
    allow_empty: bool = False,
) -> Result:
    """Score every case.

    Args:
        cases: The images, for example from `pair_folders`.
        task: "edge", "skeleton", "saliency" or "mask".
        tolerance: A fraction of the diagonal, or pixels such as "2px". Defaults to the task's.
        protocols: The protocols to score under. Defaults to the task's.
        thresholds: The number of thresholds. Defaults to the task's.
        threshold: The probability at which the mask task binarizes, or one for each class.
            Defaults to 0.5.
        class_names: The classes of the cases' arrays. Defaults to those of a `CaseList`.
        workers: The number of threads. Defaults to that of a `CaseList`, or one for each core.
        total: The number of cases. If set, a progress bar is shown in a terminal.
        allow_empty: Whether the result may have no images, as a shard for `merge_results` may.

    Returns:
        The result, which does not depend on `workers`. With classes, it is a `ClassResult`.

    Raises:
        EdgekitError: A setting is invalid, there are no images, or some cases cannot be scored.
            The message lists all such cases.
    """
    if isinstance(cases, CaseList):
        class_names, workers = class_names or cases.class_names, workers or cases.workers
    settings = ScoreSettings.create(task, protocols, tolerance, thresholds, threshold, class_names)
    errors: list[str] = []

    def measure_case(case: Case) -> tuple[Case, Rows | EdgekitError | None]:
        try:
            if errors:  # The evaluation has already failed, so only validate the remaining cases.
                for arrays in settings.split_classes(*case.read()):
                    settings.prepare(*arrays)
                return case, None
            return case, settings.measure(*case.read())
        except EdgekitError as error:
            return case, error

    empty_shape = (0, len(class_names)) if class_names else (0,)
    names, ignored_names, rows = [], [], [np.zeros(empty_shape, settings.dtype)]
    case_count, encoding = 0, None
    outcomes = map_in_threads(measure_case, cases, workers)
    for case, outcome in track_progress(outcomes, total, "Scoring") if total else outcomes:
        case_count, encoding = case_count + 1, case.encoding
        if isinstance(outcome, EdgekitError):
            errors.append(f"{case.name}: {outcome}")
        elif outcome is not None and len(outcome):
            names.append(case.name)
            rows.append(outcome)
        elif outcome is not None:
            ignored_names.append(case.name)
    if errors:
        raise EdgekitError(
            f"No scores were computed, because {len(errors)} of {case_count} images have errors:"
            f"{format_bullet_list(errors)}"
        )
    if not names and not allow_empty:
        cause = f" All pixels of all {case_count} images are ignored." if case_count else ""
        raise EdgekitError(f"There are no images to score.{cause}")

    skipped_images = dict(cases.skipped_images) if isinstance(cases, CaseList) else {}
    skipped_images["all_pixels_ignored"] = ignored_names
    result = create_result(
        settings,
        tuple(names),
        np.concatenate(rows),
        encoding=encoding,
        skipped_images={reason: tuple(value) for reason, value in skipped_images.items() if value},
    )
    _log_notes(result)
    return result


def _log_notes(result: Result) -> None:
    if isinstance(result, ClassResult):
        labeled_results = result.labeled_results
        if unlabeled := [name for name in result.class_results if name not in labeled_results]:
            bullet_list = format_bullet_list(unlabeled, 5)
            log.warning("These classes have no label, so the mean excludes them:%s", bullet_list)
    for reason, skipped_names in result.skipped_images.items():
        bullet_list = format_bullet_list(skipped_names, 5)
        log.warning("Skipped images %s:%s", SKIP_REASONS[reason], bullet_list)
    for note, names in result.collect_notes().items():
        bullet_list = format_bullet_list(names, 5)
        log.warning("%s, in %d of %d images:%s", note, len(names), len(result.names), bullet_list)
