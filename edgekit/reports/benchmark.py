"""One table of several models on several data sets, with confidence intervals and costs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.reports.comparability import validate_comparable
from edgekit.reports.methods import Method
from edgekit.reports.tables import TextTable
from edgekit.scoring.bootstrap import CONFIDENCE_LEVEL, compute_bootstrap_scores
from edgekit.scoring.result import Result, to_json_number
from edgekit.scoring.scorer import SCORE_TITLES

BENCHMARK_FILES = "benchmark.md", "benchmark.tex", "benchmark.json"


class Estimate(NamedTuple):
    """A score with the bounds of its confidence interval over the images."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Benchmark:
    """The primary score of each model on each data set.

    Attributes:
        results: The results by data set name and model name. All have the same task.
        protocols: For each model name, the protocols that get a row.
        costs: Additional text columns, by model name and column title.
    """

    results: Mapping[str, Mapping[str, Result]]
    protocols: Mapping[str, Sequence[str]]
    costs: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @cached_property
    def shared_results(self) -> dict[str, dict[str, Result]]:
        """`results`, restricted to the images of each data set that no model was trained on."""
        return {name: _select_shared_images(name, x) for name, x in self.results.items()}

    @cached_property
    def estimates(self) -> dict[tuple[str, str], dict[str, Estimate]]:
        """The estimates by model name and protocol, and then by data set name."""
        return {
            (model_name, protocol): {
                dataset_name: _estimate_score(results[model_name], protocol)
                for dataset_name, results in self.shared_results.items()
            }
            for model_name, protocols in self.protocols.items()
            for protocol in protocols
        }

    def build_table(self) -> TextTable:
        """Build the table, with the best score on each data set in bold."""
        cost_titles = list(next(iter(self.costs.values()), ()))
        rows = [
            [
                model_name,
                protocol,
                *(f"{x.value:.3f} ± {(x.high - x.low) / 2:.3f}" for x in estimates.values()),
                *(self.costs[model_name][title] for title in cost_titles),
            ]
            for (model_name, protocol), estimates in self.estimates.items()
        ]
        values = np.array([[x.value for x in row.values()] for row in self.estimates.values()])
        best_cells = np.argwhere(values == values.max(axis=0)).tolist()
        examples = self._get_example_results()
        metric = next(iter(examples.values())).settings.primary_metric
        image_counts = "; ".join(f"{name}: {_describe_images(x)}" for name, x in examples.items())
        caption = (
            f"{SCORE_TITLES.get(metric, metric)} ± half of its {CONFIDENCE_LEVEL:.0%} interval "
            f"over the images ({image_counts})"
        )
        header = ["", "protocol", *self.results, *cost_titles]
        return TextTable(caption, header, rows, frozenset((y, x + 2) for y, x in best_cells))

    def as_json(self) -> dict[str, Any]:
        """Return the `scores` by model, protocol and data set, with the images and the costs."""
        scores: dict[str, Any] = {name: {} for name in self.protocols}
        for (model_name, protocol), estimates in self.estimates.items():
            scores[model_name][protocol] = {
                name: {key: to_json_number(value) for key, value in estimate._asdict().items()}
                for name, estimate in estimates.items()
            }
        examples = self._get_example_results()
        datasets = {
            name: {
                "split": result.split,
                "images": len(result.names),
                "excluded_training_images": list(result.excluded_training_images),
            }
            for name, result in examples.items()
        }
        metric = next(iter(examples.values())).settings.primary_metric
        return {"metric": metric, "datasets": datasets, "scores": scores, "costs": self.costs}

    def render_files(self) -> dict[str, str]:
        """Return the contents of `BENCHMARK_FILES`, by name."""
        table, json_text = self.build_table(), f"{json.dumps(self.as_json(), indent=2)}\n"
        contents = table.to_markdown(), table.to_latex(), json_text
        return dict(zip(BENCHMARK_FILES, contents, strict=True))

    def _get_example_results(self) -> dict[str, Result]:
        return {name: next(iter(x.values())) for name, x in self.shared_results.items()}


def _select_shared_images(dataset_name: str, results: Mapping[str, Result]) -> dict[str, Result]:
    excluded = {name for result in results.values() for name in result.excluded_training_images}
    shared_results, methods = {}, {}
    for model_name, result in results.items():
        if not (indices := [i for i, name in enumerate(result.names) if name not in excluded]):
            raise EdgekitError(
                f"Every image of {dataset_name} is a training image of one of the models. Omit "
                "this data set, or those models."
            )
        shared_results[model_name] = replace(
            result,
            names=tuple(result.names[index] for index in indices),
            rows=result.rows[indices],
            excluded_training_images=tuple(sorted(excluded)),
        )
        methods[f"{model_name} on {dataset_name}"] = Method.from_result(shared_results[model_name])
    validate_comparable(methods)  # A model's stored split or label encoding may differ.
    return shared_results


def _estimate_score(result: Result, protocol: str) -> Estimate:
    metric, tail = result.settings.primary_metric, (1 - CONFIDENCE_LEVEL) / 2
    bounds = np.quantile(compute_bootstrap_scores(result, protocol)[metric], [tail, 1 - tail])
    return Estimate(float(result.scores(protocol)[metric]), *bounds.tolist())


def _describe_images(result: Result) -> str:
    excluded_count = len(result.excluded_training_images)
    suffix = f", without {excluded_count} that a model trained on" if excluded_count else ""
    return f"{len(result.names)} {result.split}{suffix}"
