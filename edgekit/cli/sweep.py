"""`edgekit sweep`: a grid of runs."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import Overrides, RecipeName
from edgekit.errors import EdgekitError


def run_command(
    recipe: RecipeName,
    out: Annotated[Path, Option(help="The sweep's directory. The same command resumes it.")],
    overrides: Overrides = None,
    over: Annotated[
        list[str] | None,
        Option(metavar="KEY=[A,B]", help="A recipe key and its values. Repeat it for a grid."),
    ] = None,
    seeds: Annotated[int | None, Option(min=1, help="The number of runs of each setting.")] = None,
    jobs: Annotated[
        int | None,
        Option(min=1, help="The number of concurrent runs.", show_default="one for each GPU, or 1"),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the run directories without training.")
    ] = False,
) -> None:
    """Train a recipe over a grid of settings and seeds, and compare the results."""
    from edgekit.reports.comparison import compare
    from edgekit.training import sweep

    out = expand_path(out)
    trials = sweep.plan_trials(
        recipe, overrides or (), dict(map(_parse_axis, over or ())), seeds, out
    )
    if dry_run:
        print(*(trial.directory for trial in trials), sep="\n")
        return
    unfinished_trials = sweep.list_unfinished_trials(trials)
    sweep.write_sweep_file(trials, out)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    shard = sweep.select_array_trials(trials)
    pending_trials = [trial for trial in shard if trial in unfinished_trials]
    stderr_console.print(f"{len(pending_trials)} of {len(shard)} runs are to be trained.")
    use_gpus = trials[0].recipe.trainer.accelerator != "cpu"
    sweep.run_trials(pending_trials, sweep.build_job_environments(jobs, use_gpus))
    if len(shard) == len(trials):
        try:
            for table in compare([out]).build_tables():
                stdout_console.print(table, "")
        except EdgekitError as error:  # The runs of a sweep over data sets are not comparable.
            stderr_console.print(str(error))


def _parse_axis(text: str) -> tuple[str, list[Any]]:
    from edgekit.io.yaml import parse_yaml

    key, _, value_text = text.partition("=")
    values = parse_yaml(value_text if value_text.startswith("[") else f"[{value_text}]", "--over")
    if not (key and values):
        raise EdgekitError(
            f"--over must be KEY=[VALUES], as in matched.alpha=[5,25], got {text!r}."
        )
    return key, values
