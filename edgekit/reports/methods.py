"""The rows of a comparison: methods, each with one stored result for each seed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from edgekit.errors import EdgekitError
from edgekit.reports import toolbox
from edgekit.reports.runs import SWEEP_FILE as SWEEP_FILE
from edgekit.reports.runs import RunMetadata, list_sweep_runs, read_run_metadata
from edgekit.reports.stored_results import (
    ProtocolSummary,
    StoredResult,
    read_stored_result,
    summarize_result,
)
from edgekit.scoring.bootstrap import compute_bootstrap_scores
from edgekit.scoring.result import SCORES_FILE, Result
from edgekit.scoring.scorer import FloatArray


@dataclass(frozen=True)
class Method:
    """The results of one recipe over its seeds and split draws, or one result of any other kind.

    Attributes:
        paths: The path of each result.
        stored_results: Each result.
        runs: Each result's training metadata.
        fixed_protocol: In a table of mixed protocols, the one that replaces any requested protocol.
    """

    paths: list[Path] = field(default_factory=list)
    stored_results: list[StoredResult] = field(default_factory=list)
    runs: list[RunMetadata] = field(default_factory=list)
    fixed_protocol: str | None = None

    @classmethod
    def from_result(cls, result: Result) -> Self:
        """Return a method with one result that is in memory."""
        return cls([Path()], [summarize_result(result)], [RunMetadata()])

    @cached_property
    def results(self) -> list[Result]:
        """Each seed's per-image counts. It is empty if any seed has none."""
        results = [stored.result for stored in self.stored_results if stored.result]
        return results if len(results) == len(self.stored_results) else []

    @property
    def excluded_training_images(self) -> list[str]:
        """The images that any seed did not score because it trained on them."""
        return sorted(
            {name for stored in self.stored_results for name in stored.excluded_training_images}
        )

    @property
    def included_training_images(self) -> list[str]:
        """The images that any seed scored although it trained on them."""
        return sorted(
            {name for stored in self.stored_results for name in stored.included_training_images}
        )

    def get_seed_scores(self, protocol: str) -> dict[str, list[float]]:
        """Return the value for each seed of every score that all seeds have."""
        seed_scores = [summary.scores for summary in self._get_summaries(protocol)]
        return {
            key: [scores[key] for scores in seed_scores]
            for key in seed_scores[0]
            if all(key in scores for scores in seed_scores)
        }

    def compute_mean_summary(self, protocol: str) -> ProtocolSummary:
        """Return the scores, best point and curve, averaged over the seeds."""
        summaries = self._get_summaries(protocol)
        seed_scores = self.get_seed_scores(protocol)
        scores = {key: float(np.mean(values)) for key, values in seed_scores.items()}
        recall, precision = np.mean([summary.best_point for summary in summaries], axis=0)
        curves = np.array([summary.curve for summary in summaries[: len(self.results) or 1]])
        # Precision is 0 only by convention at a threshold where a seed predicts no pixel.
        curves = curves[:, :, (curves[:, 0] > 0).all(axis=0)]
        class_scores = {
            name: float(np.mean([summary.class_scores[name] for summary in summaries]))
            for name in summaries[0].class_scores
        }
        return ProtocolSummary(
            scores, (recall, precision), tuple(curves.mean(axis=0)), class_scores
        )

    def compute_standard_deviations(self, protocol: str) -> dict[str, float]:
        """Return each score's sample standard deviation over the seeds, if there are several."""
        return {
            key: float(np.std(values, ddof=1))
            for key, values in self.get_seed_scores(protocol).items()
            if len(values) > 1
        }

    def compute_bootstrap_means(self, protocol: str) -> dict[str, FloatArray]:
        """Return each score's mean over the seeds, on each resample of the images."""
        protocol = self.fixed_protocol or protocol
        samples = [compute_bootstrap_scores(result, protocol) for result in self.results]
        return {key: np.mean([sample[key] for sample in samples], axis=0) for key in samples[0]}

    def _get_summaries(self, protocol: str) -> list[ProtocolSummary]:
        return [stored.summaries[self.fixed_protocol or protocol] for stored in self.stored_results]


def read_methods(
    paths: Sequence[Path], names: Sequence[str] | None, toolbox_protocols: tuple[str, ...]
) -> dict[str, Method]:
    """Read results, and group the runs whose recipes differ only in `seed` and `data.draw`.

    Args:
        paths: Results. A sweep directory or a directory of published curves holds several.
        names: A name for each path. Runs with different names are not grouped, and the name of a
            directory with several results is a prefix of theirs.
        toolbox_protocols: The protocols to assume for toolbox files.

    Returns:
        The methods by name, in the order of `paths`.

    Raises:
        EdgekitError: A result cannot be read, the paths or names are not distinct, or runs of one
            recipe were trained on different data.
    """
    if not paths:
        raise EdgekitError("There are no results to compare. Pass at least one directory.")
    if names and len(names) != len(paths):
        raise EdgekitError(
            f"Pass --name once for each of the {len(paths)} results, got {len(names)} names."
        )
    default_names = _find_unique_suffixes(paths)
    for path, default_name in zip(paths, default_names, strict=True):
        if not names and default_names.count(default_name) > 1:
            raise EdgekitError(f"{path} is listed more than once. Pass each result once.")

    methods: dict[str, Method] = {}
    requested_names: dict[str, str | None] = {}
    for index, input_path in enumerate(paths):
        requested_name = names[index] if names else None
        for name, path in _list_results(input_path, requested_name, default_names[index]):
            run = read_run_metadata(path)
            candidates = (
                method for key, method in methods.items() if requested_names[key] == requested_name
            )
            method = next((method for method in candidates if _is_new_seed(run, method)), None)
            if method is None:
                if requested_name and name in methods and path == input_path:
                    raise EdgekitError(
                        f"--name {name} is also given to {path}, which is not another seed of "
                        f"{methods[name].paths[0]}. Give it a different name."
                    )
                while name in methods:
                    name += "'"
                method = methods[name] = Method()
                requested_names[name] = requested_name
            _validate_same_inputs(run, path, method)
            method.paths.append(path)
            method.runs.append(run)
            method.stored_results.append(read_stored_result(path, toolbox_protocols))
    return methods


def _is_new_seed(run: RunMetadata, method: Method) -> bool:
    """Return whether `run` has the recipe of `method`, with a seed or draw that it lacks."""
    return run.recipe is not None and all(
        run.recipe == other.recipe and (run.seed, run.draw) != (other.seed, other.draw)
        for other in method.runs
    )


def _validate_same_inputs(run: RunMetadata, path: Path, method: Method) -> None:
    for other, other_path in zip(method.runs, method.paths, strict=True):
        if other.draw == run.draw and (differences := run.find_input_differences(other)):
            raise EdgekitError(
                f"{other_path} and {path} have the same recipe but different data "
                f"({', '.join(differences)}), so they cannot be averaged as seeds of one method. "
                "Train them on the same data, or pass each run with its own --name."
            )


def _list_results(
    path: Path, requested_name: str | None, default_name: str
) -> list[tuple[str, Path]]:
    """Return the name and path of each result that `path` holds."""
    members: list[tuple[str, Path]] = []
    if (path / SWEEP_FILE).is_file():
        members = list_sweep_runs(path)
    elif path.is_dir() and not (path / SCORES_FILE).exists():
        members = list(toolbox.find_published_summaries(path).items())
    if not members:
        return [(requested_name or default_name, path)]
    prefix = f"{requested_name}: " if requested_name else ""
    return [(prefix + name, member_path) for name, member_path in members]


def _find_unique_suffixes(paths: Sequence[Path]) -> list[str]:
    """Return the fewest trailing path components that distinguish the paths."""
    # `Path.resolve` would replace the name of a symbolic link.
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    components = [
        (path.parent if path.name == SCORES_FILE else path).parts for path in absolute_paths
    ]
    for depth in range(1, max(map(len, components)) + 1):
        suffixes = ["/".join(parts[-depth:]) for parts in components]
        if len(set(suffixes)) == len(set(components)):
            break
    return suffixes
