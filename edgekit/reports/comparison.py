"""A comparison of several results, as tables and as JSON."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError, format_bullet_list, suggest_name
from edgekit.reports.comparability import (
    IncomparableResultsError,
    find_shared_protocols,
    index_stored_results,
    validate_comparable,
)
from edgekit.reports.methods import Method, read_methods
from edgekit.reports.tables import TextTable, build_named_score_table, format_score
from edgekit.scoring.bootstrap import CONFIDENCE_LEVEL, Difference, estimate_difference
from edgekit.scoring.curves import OperatingPoint
from edgekit.scoring.result import to_json_number
from edgekit.scoring.scorer import SCORE_TITLES, UNRANKED_SCORES
from edgekit.scoring.settings import ScoreSettings

log = logging.getLogger(__name__)

_MIN_BOOTSTRAP_IMAGES = 20
_MIXED_PROTOCOL = "mixed"


@dataclass(frozen=True)
class Comparison:
    """Methods that were scored on the same data with the same settings.

    Attributes:
        methods: The rows, by name.
        protocols: The protocols, each of which gets its own tables.
        annotator_agreement: The annotators' score against each other, if it was computed.
        costs: Additional text columns, by method name and column title.
        baseline: The method that differences refer to. Defaults to the first with per-image counts.
    """

    methods: Mapping[str, Method]
    protocols: tuple[str, ...]
    annotator_agreement: OperatingPoint | None = None
    costs: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    baseline: str | None = None

    def merge_protocols(self) -> Self:
        """Return a comparison with one table, which has a row for each method and protocol."""
        methods, costs = {}, {}
        for name, protocol in product(self.methods, self.protocols):
            row_name = f"{name}, {protocol}"
            methods[row_name] = replace(self.methods[name], fixed_protocol=protocol)
            if name in self.costs:
                costs[row_name] = self.costs[name]
        return replace(self, methods=methods, protocols=(_MIXED_PROTOCOL,), costs=costs)

    @property
    def settings(self) -> ScoreSettings:
        """The shared settings. Toolbox files alone are assumed to have the edge task's defaults."""
        stored_results = index_stored_results(self.methods).values()
        recorded_settings = (stored.settings for stored in stored_results if stored.settings)
        return next(recorded_settings, None) or ScoreSettings.create("edge")

    @cached_property
    def methods_with_counts(self) -> dict[str, Method]:
        """The methods that have per-image counts, with the baseline first."""
        methods = {name: method for name, method in self.methods.items() if method.results}
        if self.baseline is None:
            return methods
        if self.baseline not in methods:
            raise EdgekitError(
                f"No row with per-image counts is named {self.baseline!r}. "
                f"{suggest_name(self.baseline, methods)}"
            )
        return {self.baseline: methods[self.baseline]} | methods

    @cached_property
    def differences(self) -> dict[str, dict[str, dict[str, Difference]]]:
        """The differences from the baseline, by protocol, method name and score."""
        return {protocol: self._compute_differences(protocol) for protocol in self.protocols}

    def _compute_differences(self, protocol: str) -> dict[str, dict[str, Difference]]:
        if len(self.methods_with_counts) < 2:
            return {}
        (_, baseline), *other_methods = self.methods_with_counts.items()
        if len(baseline.results[0].rows) < 2:
            return {}
        baseline_scores = baseline.get_seed_scores(protocol)
        baseline_means = baseline.compute_bootstrap_means(protocol)
        # In a mixed table the baseline can lack AC, which only the final protocol has.
        keys = baseline_scores.keys() - UNRANKED_SCORES
        differences = {}
        for name, method in other_methods:
            means = method.compute_bootstrap_means(protocol)
            differences[name] = {
                key: estimate_difference(
                    scores, baseline_scores[key], means[key] - baseline_means[key]
                )
                for key, scores in method.get_seed_scores(protocol).items()
                if key in keys
            }
        return differences

    def format_title(self, protocol: str) -> str:
        """Return the protocol's name, followed by the shared settings if they are recorded."""
        title = f"{protocol.capitalize()} protocol{'s' if protocol == _MIXED_PROTOCOL else ''}"
        if baseline := next(iter(self.methods_with_counts.values()), None):
            return f"{title}: {baseline.results[0].describe_settings()}"
        return title

    def format_method_name(self, name: str) -> str:
        """Return a method's display name, which is flagged if it scored its training images."""
        return f"{name} (NOT CLEAN)" if self.methods[name].included_training_images else name

    def build_tables(self) -> list[TextTable]:
        """Build each protocol's score table, followed by those of its classes and differences."""
        tables = []
        for protocol in self.protocols:
            tables.append(self._build_score_table(protocol))
            if self.settings.class_names:
                tables.append(self._build_class_table(protocol))
            if self.differences[protocol]:
                tables.append(self._build_difference_table(protocol))
        return tables

    def _build_score_table(self, protocol: str) -> TextTable:
        has_seeds = any(len(method.paths) > 1 for method in self.methods.values())
        scores, deviations, extra_columns = {}, {}, {}
        for name, method in self.methods.items():
            row_name = self.format_method_name(name)
            scores[row_name] = method.compute_mean_summary(protocol).scores
            deviations[row_name] = method.compute_standard_deviations(protocol)
            columns = {"seeds": str(len(method.paths))} if has_seeds else {}
            if self.settings.threshold:
                columns["threshold"] = ", ".join(f"{x:.3g}" for x in _list_thresholds(method))
            if method.excluded_training_images:
                columns["training images excluded"] = str(len(method.excluded_training_images))
            if method.included_training_images:
                columns["training images scored"] = str(len(method.included_training_images))
            extra_columns[row_name] = columns | dict(self.costs.get(name, {}))
        caption = self.format_title(protocol)
        if self.annotator_agreement:
            caption += f". Annotators reach F {format_score(self.annotator_agreement.f)}"
        return build_named_score_table(
            caption, scores, highlight_best=True, deviations=deviations, extra_columns=extra_columns
        )

    def _build_class_table(self, protocol: str) -> TextTable:
        scores = {
            self.format_method_name(name): method.compute_mean_summary(protocol).class_scores
            for name, method in self.methods.items()
        }
        rows: list[list[str]] = []
        bold_cells: set[tuple[int, int]] = set()
        for class_name in self.settings.class_names:
            values = [round(x.get(class_name, math.nan), 4) for x in scores.values()]
            if len(values) > 1:
                bold_cells |= {(len(rows), i) for i, x in enumerate(values, 1) if x == max(values)}
            rows.append([class_name, *map(format_score, values)])
        caption = f"{SCORE_TITLES.get(self.settings.primary_metric, 'The score')} of each class"
        return TextTable(caption, ["", *scores], rows, frozenset(bold_cells))

    def _build_difference_table(self, protocol: str) -> TextTable:
        rows: list[list[str]] = []
        bold_cells: set[tuple[int, int]] = set()
        baseline_name, baseline = next(iter(self.methods_with_counts.items()))
        for name, differences in self.differences[protocol].items():
            has_seeds = len(self.methods[name].paths) > 1 or len(baseline.paths) > 1
            for key, difference in differences.items():
                if math.isnan(difference.low):
                    continue
                if difference.is_significant:
                    bold_cells.add((len(rows), 2))
                value, low, high = (format_score(number, signed=True) for number in difference)
                rows.append(
                    [
                        self.format_method_name(name),
                        SCORE_TITLES.get(key, key),
                        value,
                        f"{low} to {high}",
                        "images, seeds" if has_seeds else "images",
                        "yes" if difference.is_significant else "no",
                    ]
                )
        header = [
            "",
            "score",
            "difference",
            f"{CONFIDENCE_LEVEL:.0%} interval",
            "over",
            "excludes 0",
        ]
        caption = f"Differences from {self.format_method_name(baseline_name)}"
        return TextTable(caption, header, rows, frozenset(bold_cells))

    def as_json(self) -> dict[str, Any]:
        """Return the mean scores and their `differences` from the baseline, by protocol and row."""
        data: dict[str, Any] = {"baseline": next(iter(self.methods_with_counts), None)}
        for protocol in self.protocols:
            data[protocol] = {name: self._serialize_row(name, protocol) for name in self.methods}
        if point := self.annotator_agreement:
            data["human"] = {"recall": point.recall, "precision": point.precision, "f": point.f}
        if self.costs:
            data["costs"] = self.costs
        return data

    def _serialize_row(self, name: str, protocol: str) -> dict[str, Any]:
        method, differences = self.methods[name], self.differences[protocol].get(name, {})
        summary = method.compute_mean_summary(protocol)
        row = _to_json_numbers(summary.scores) | {
            "seeds": len(method.paths),
            "std": _to_json_numbers(method.compute_standard_deviations(protocol)),
            "differences": {
                key: _to_json_numbers(difference._asdict())
                for key, difference in differences.items()
            },
        }
        if summary.class_scores:
            row["classes"] = _to_json_numbers(summary.class_scores)
        if thresholds := _list_thresholds(method):
            row["thresholds"] = thresholds
        if method.excluded_training_images:
            row["excluded_training_images"] = method.excluded_training_images
        if method.included_training_images:
            row |= {"clean": False, "included_training_images": method.included_training_images}
        return row


def compare(
    paths: Sequence[Path | str], protocol: str | None = None, names: Sequence[str] | None = None
) -> Comparison:
    """Read stored results and check that they are comparable.

    Args:
        paths: Result, run or sweep directories, scores files, or toolbox files.
        protocol: The protocol to compare under. Defaults to all that the results share.
        names: A name for each path. Defaults to the shortest distinct path suffixes.

    Raises:
        EdgekitError: A result cannot be read, or the results differ in task, protocol, tolerance,
            thresholds, images or labels.
    """
    # The toolbox thins every map, and does not record whether NMS was applied beforehand.
    toolbox_protocols = (protocol,) if protocol else ("standard", "suppressed")
    methods = read_methods([expand_path(path) for path in paths], names, toolbox_protocols)
    validate_comparable(methods)
    stored_results = index_stored_results(methods)
    comparison = Comparison(methods, find_shared_protocols(stored_results, protocol))

    if toolbox_names := [name for name, stored in stored_results.items() if not stored.settings]:
        task = comparison.settings.task
        if not comparison.settings.is_thin:
            tasks = {name: "edge" if name in toolbox_names else task for name in stored_results}
            raise IncomparableResultsError.from_values("tasks", tasks)
        ScoreSettings.create(task, toolbox_protocols)  # Reject an unknown protocol.
        log.warning(
            "Toolbox files record no protocol, tolerance or image names, so those cannot be "
            "checked for:%s",
            format_bullet_list(toolbox_names, 5),
        )
    image_counts = [len(method.results[0].rows) for method in methods.values() if method.results]
    if len(image_counts) > 1 and image_counts[0] < _MIN_BOOTSTRAP_IMAGES:
        log.warning(
            "With fewer than %d images, bootstrap intervals are too narrow.", _MIN_BOOTSTRAP_IMAGES
        )
    return comparison


def _list_thresholds(method: Method) -> list[float]:
    """Return the distinct fixed thresholds of a method's seeds, if its task has any."""
    all_settings = [stored.settings for stored in method.stored_results if stored.settings]
    return sorted({settings.threshold for settings in all_settings if settings.threshold})


def _to_json_numbers(numbers: Mapping[str, float]) -> dict[str, Any]:
    return {key: to_json_number(value) for key, value in numbers.items()}
