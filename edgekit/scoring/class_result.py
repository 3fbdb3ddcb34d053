"""The result of several classes, each of which is scored alone."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from edgekit.scoring.result import EMPTY_LABELS_NOTE, Result
from edgekit.scoring.scorer import FloatArray, Rows
from edgekit.scoring.settings import ScoreSettings


class ClassResult(Result):
    """A result with `rows` of shape (images, K).

    Each score, operating point and curve is the mean over the classes that have a label pixel.
    """

    @cached_property
    def class_results(self) -> dict[str, Result]:
        """The result of each class, by name."""
        settings = self.settings
        return {
            name: Result(class_settings, self.names, rows)
            for name, class_settings, rows in zip(
                settings.class_names, settings.class_settings, self.rows.T, strict=True
            )
        }

    @cached_property
    def labeled_results(self) -> dict[str, Result]:
        """The `class_results` that the means cover. If no class has a label, they cover all."""
        results = self.class_results
        labeled = {name: x for name, x in results.items() if x.rows["label_pixels"].any()}
        return labeled or results

    @override
    def scores(self, protocol: str) -> dict[str, float]:
        return _average([result.scores(protocol) for result in self.labeled_results.values()])

    @override
    def compute_weighted_scores(
        self, protocol: str, weight_batches: Iterable[NDArray]
    ) -> Iterator[dict[str, float]]:
        batches, results = list(weight_batches), self.labeled_results.values()
        label_counts = np.array([result.rows["label_pixels"] for result in results]).T
        streams = [result.compute_weighted_scores(protocol, batches) for result in results]
        for has_labels, *scores in zip(np.vstack(batches) @ label_counts, *streams, strict=True):
            # A resample can lack a rare class, whose score is then undefined.
            yield _average([scores[index] for index in np.flatnonzero(has_labels)] or scores)

    @override
    def find_best_point(self, protocol: str) -> dict[str, float]:
        return _average([x.find_best_point(protocol) for x in self.labeled_results.values()])

    @override
    def find_operating_point(self, protocol: str) -> dict[str, float]:
        return _average([x.find_operating_point(protocol) for x in self.labeled_results.values()])

    @override
    def curve(self, protocol: str) -> tuple[FloatArray, FloatArray]:
        curves = np.array([result.curve(protocol) for result in self.labeled_results.values()])
        # Precision is 0 only by convention at a threshold where a class has no true positive.
        defined_counts = np.count_nonzero(curves[:, 0], axis=0).clip(1)
        return curves[:, 0].mean(axis=0), curves[:, 1].sum(axis=0) / defined_counts

    @override
    def describe_settings(self) -> str:
        count = len(self.class_results)
        return f"{count} class{'' if count == 1 else 'es'}, {super().describe_settings()}"

    @override
    def collect_notes(self) -> dict[str, list[str]]:
        names_by_note: dict[str, dict[str, None]] = {}
        for result in self.class_results.values():
            for note, names in result.collect_notes().items():
                names_by_note.setdefault(note, {}).update(dict.fromkeys(names))
        # Most images lack some class, so the note is for those that lack all.
        empty_indices = np.flatnonzero(~self.rows["label_pixels"].any(axis=1))
        names_by_note[EMPTY_LABELS_NOTE] = dict.fromkeys(self.names[i] for i in empty_indices)
        return {note: list(names) for note, names in names_by_note.items() if names}

    @override
    def as_json(self) -> dict[str, Any]:
        labeled, rows = self.labeled_results, self.rows
        data = super().as_json() | {
            "ignored_pixels": int(rows["ignored_pixels"].max(axis=1).sum()),
            "thinned_labels": int(rows["thick"].any(axis=1).sum()),
            "empty_labels": int((~rows["label_pixels"].any(axis=1)).sum()),
            "classes": {
                name: labeled[name].serialize_scores() if name in labeled else None
                for name in self.class_results
            },
        }
        if thresholds := self.settings.class_thresholds:
            data["class_thresholds"] = list(thresholds)
        return data


def create_result(
    settings: ScoreSettings, names: tuple[str, ...], rows: Rows, **metadata: Any
) -> Result:
    """Return a `ClassResult` if `settings` names classes, or else a `Result`."""
    return (ClassResult if settings.class_names else Result)(settings, names, rows, **metadata)


def merge_class_results(results: Sequence[Result], class_names: Sequence[str]) -> ClassResult:
    """Combine each class's result, all of which have the same settings and images."""
    settings = replace(results[0].settings, class_names=tuple(class_names))
    return ClassResult(settings, results[0].names, np.stack([x.rows for x in results], axis=1))


def _average(class_values: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {
        key: math.fsum(values[key] for values in class_values) / len(class_values)
        for key in class_values[0]
    }
