"""`edgekit train`."""

from pathlib import Path
from typing import Annotated

import typer

from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.lazy import pause_garbage_collection
from edgekit.cli.arguments import Overrides, RecipeName


def run_command(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run directory.", show_default="runs/RECIPE")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out, or start it there.")
    ] = False,
) -> None:
    """Train a detector from a recipe, and score it."""
    with pause_garbage_collection():
        from edgekit.reports.tables import build_score_table
        from edgekit.training import train

    run = train(recipe, overrides or (), out, resume)
    if run.result:
        stdout_console.print(build_score_table(run.result))
        stderr_console.print(
            f"The model is {run.folder / 'best.ckpt'}. Its example maps are in samples.png."
        )
