"""`edgekit compare --data`: score several models on several data sets, for one table."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgekit._utils.console import stderr_console, stdout_console
from edgekit.config.base import validate
from edgekit.config.recipe import DataConfig
from edgekit.config.tasks import TASKS
from edgekit.errors import EdgekitError, format_bullet_list, suggest_name
from edgekit.inference.benchmark import compute_inputs_digest, load_or_evaluate
from edgekit.io.result_directory import ResultDirectory
from edgekit.io.yaml import parse_yaml
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.sources import get_model_name
from edgekit.reports.benchmark import BENCHMARK_FILES, Benchmark
from edgekit.reports.outputs import open_result_directory


def compare_models(
    sources: Sequence[str],
    dataset_arguments: Sequence[str],
    output_directory: Path,
    *,
    names: Sequence[str] | None,
    protocol: str | None,
    device: str,
    cost: bool,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Print the table, and write it and each result, as `DATASET/MODEL/`, to `output_directory`.

    All models and data sets are opened before the first is scored, so that a mistake is reported
    at once. The arguments are those of the command.
    """
    checkpoints, datasets = _open_models(sources, names), _parse_datasets(dataset_arguments)
    protocols = _select_protocols(checkpoints, protocol)
    table_directory = ResultDirectory(output_directory, BENCHMARK_FILES, overwrite)
    table_directory.check()
    jobs = []
    for dataset_name, data in datasets.items():
        for model_name, checkpoint in checkpoints.items():
            path = output_directory.joinpath(*map(_to_directory_name, (dataset_name, model_name)))
            (directory := open_result_directory(path, overwrite)).check()
            arguments = checkpoint, data, compute_inputs_digest(checkpoint, data), directory
            jobs.append((dataset_name, model_name, arguments))

    results: dict[str, dict] = {name: {} for name in datasets}
    for dataset_name, model_name, arguments in jobs:
        results[dataset_name][model_name] = load_or_evaluate(*arguments, device)
    costs = {}
    if cost:
        from edgekit.inference.profiling import BSDS_SIZE, profile_checkpoint

        for name, checkpoint in checkpoints.items():
            costs[name] = profile_checkpoint(checkpoint, BSDS_SIZE, device)[
                "total"
            ].format_columns()

    benchmark = Benchmark(results, protocols, costs)
    if as_json:
        print(json.dumps(benchmark.as_json(), indent=2))
    else:
        stdout_console.print(benchmark.build_table())
    table_directory.write(benchmark.render_files())
    stderr_console.print(f"Wrote the table and the results to {output_directory}.")


def _open_models(sources: Sequence[str], names: Sequence[str] | None) -> dict[str, Checkpoint]:
    if names and len(names) != len(sources):
        raise EdgekitError(
            f"Pass --name once for each of the {len(sources)} models, got {len(names)} names."
        )
    names = names or [get_model_name(source) for source in sources]
    _require_distinct(names, "models", "Pass --name for each model, with distinct names.")
    return dict(zip(names, map(Checkpoint.open_with_split, sources), strict=True))


def _parse_datasets(arguments: Sequence[str]) -> dict[str, DataConfig]:
    """Parse each `NAME=ROOT`, `NAME` or YAML mapping, and return the data sets by column title."""
    configs = []
    for argument in arguments:
        name, _, root = argument.partition("=")
        section = {"name": name} | ({"root": root} if root else {})
        section = parse_yaml(argument, "--data") if argument.startswith("{") else section
        configs.append(validate(DataConfig, section, f"--data {argument}"))
    names = [config.name for config in configs]
    titles = [
        name if names.count(name) == 1 else f"{name} {Path(str(config.options.get('root'))).name}"
        for name, config in zip(names, configs, strict=True)
    ]
    _require_distinct(titles, "data sets", "Pass each once, in directories with distinct names.")
    return dict(zip(titles, configs, strict=True))


def _select_protocols(
    checkpoints: Mapping[str, Checkpoint], protocol: str | None
) -> dict[str, Sequence[str]]:
    """Return `protocol` for each model, or else the first protocol and, with a head, the last."""
    task_names = {checkpoint.config.task for checkpoint in checkpoints.values()}
    if len(task_names) > 1:
        lines = format_bullet_list(f"{name}: {x.config.task}" for name, x in checkpoints.items())
        raise EdgekitError(f"The models of one table must have the same task:{lines}")
    protocols = TASKS[task_names.pop()].default_protocols
    if protocol and protocol not in protocols:
        hint = suggest_name(protocol, protocols)
        raise EdgekitError(f"Models are not scored under the protocol {protocol!r}. {hint}")
    return {
        name: (protocol,) if protocol else protocols if checkpoint.config.head else protocols[:1]
        for name, checkpoint in checkpoints.items()
    }


def _to_directory_name(name: str) -> str:
    return re.sub(r"[^\w+-]", "_", name).lower() or "_"


def _require_distinct(names: Sequence[str], noun: str, advice: str) -> None:
    directory_names = [_to_directory_name(name) for name in names]
    if duplicate := next((x for x in directory_names if directory_names.count(x) > 1), None):
        raise EdgekitError(f"Several {noun} have the directory name {duplicate!r}. {advice}")
