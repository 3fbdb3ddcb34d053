"""Statistics and problems of a whole data set, as `edgekit data` reports them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgekit.datasets.base import Source, Split
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.labels import line_width, thin_if_thick

_MIN_INVERTED_BORDER_FRACTION = 0.75


@dataclass(frozen=True)
class SampleStatistics:
    """Summary of one sample.

    Attributes:
        name: The source's name.
        size: (height, width) in pixels.
        annotator_count: 0 for an unlabeled image.
        labeled_fraction: The fraction of labeled pixels, averaged over the annotators.
        ignored_fraction: The fraction of ignored pixels.
        line_width: In pixels, or 0 for masks and blank labels.
        is_thick: Whether the lines are thinned before matching.
        covers_border: Whether a mask covers the border more than the interior, as an inverted one
            does.
    """

    name: str
    size: tuple[int, int]
    annotator_count: int
    labeled_fraction: float
    ignored_fraction: float
    line_width: float
    is_thick: bool
    covers_border: bool


def merge_classes(labels: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the union of all classes: (K, A, H, W) or (A, H, W) -> (A, H, W)."""
    return labels if labels.ndim == 3 else np.logical_or.reduce(labels)


def compute_sample_statistics(source: Source, is_thin: bool) -> SampleStatistics | str:
    """Read `source` and summarize it, with all classes merged.

    Args:
        source: The sample to read.
        is_thin: Whether the labels are lines, rather than masks.

    Returns:
        The statistics, or the error message if the sample cannot be read.
    """
    try:
        sample = source.read()
    except EdgekitError as error:
        return str(error)
    labels = merge_classes(sample.labels)
    has_labels = bool(labels.any())
    return SampleStatistics(
        name=source.name,
        size=sample.photo.shape[:2],
        annotator_count=len(labels),
        labeled_fraction=np.count_nonzero(labels) / max(labels.size, 1),
        ignored_fraction=0 if sample.ignore is None else float(sample.ignore.mean()),
        line_width=line_width(labels) if has_labels and is_thin else 0.0,
        is_thick=is_thin and thin_if_thick(labels)[1],
        covers_border=has_labels and not is_thin and _covers_border(labels),
    )


def _covers_border(labels: NDArray[np.bool_]) -> bool:
    mask = labels[0]
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() > max(_MIN_INVERTED_BORDER_FRACTION, labels.mean()))


@dataclass(frozen=True)
class DataReport:
    """The result of `compute_sample_statistics` for each source, by split."""

    results: Mapping[Split, Sequence[SampleStatistics | str]]

    def get_statistics(self, *splits: Split) -> list[SampleStatistics]:
        """Return the statistics of the readable samples in `splits`, by default in all splits."""
        results = (result for split in splits or self.results for result in self.results[split])
        return [result for result in results if isinstance(result, SampleStatistics)]

    def list_problems(self) -> Iterator[str]:
        """Yield a message for each problem that prevents training."""
        for split, results in self.results.items():
            if errors := [result for result in results if isinstance(result, str)]:
                yield f"Fix or remove these files of the {split} split:{format_bullet_list(errors)}"
        annotated = [sample for sample in self.get_statistics() if sample.annotator_count]
        if annotated and not any(sample.labeled_fraction for sample in annotated):
            yield "Every label is blank. Draw the target structures in white on black."

    def list_notes(self) -> Iterator[str]:
        """Yield a message for each unusual property that does not prevent training."""
        samples = self.get_statistics()
        names_by_title = {
            "Masks that cover most of the image border": [
                sample.name for sample in samples if sample.covers_border
            ],
            "Thick labels, which are thinned for matching": [
                sample.name for sample in samples if sample.is_thick
            ],
            "Blank labels": [
                sample.name
                for sample in samples
                if sample.annotator_count and not sample.labeled_fraction
            ],
        }
        for title, names in names_by_title.items():
            if names:
                yield f"{title} ({len(names)}):{format_bullet_list(names, 5)}"
