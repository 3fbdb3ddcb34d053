"""`edgekit test`: score a checkpoint on a data set."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from edgekit._utils.allocator import tune_allocator
from edgekit._utils.console import stderr_console, stdout_console
from edgekit._utils.lazy import pause_garbage_collection
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import AsJson, Device, ModelName, Overrides, OverwriteResults
from edgekit.cli.inference_arguments import DeviceCount, PrecisionName
from edgekit.errors import EdgekitError

if TYPE_CHECKING:
    from edgekit.inference.backends.factory import Precision
    from edgekit.inference.sharding import Shard
    from edgekit.scoring.result import Result


def run_command(
    checkpoint: ModelName,
    overrides: Overrides = None,
    fuse: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECKPOINT",
            help="Average this model's raw maps with the first model's, before its head. Each "
            "model reads its own recipe's images, as in RGB-HHA. May be repeated.",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="For masks: binarize at this probability, not at the model's threshold."),
    ] = None,
    device: Device = "auto",
    device_count: DeviceCount = None,
    precision: PrecisionName = "auto",
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--out", help="Write scores, tables, the curve and a report to this directory."
        ),
    ] = None,
    overwrite: OverwriteResults = False,
    as_json: AsJson = False,
) -> None:
    """Score a checkpoint on its recipe's data set, or on the one that data.name= selects."""
    with pause_garbage_collection():
        from edgekit.inference.sharding import run_sharded
        from edgekit.reports.tables import build_score_table

    if output_directory:
        from edgekit.models.sources import get_model_name
        from edgekit.reports import outputs

        output_directory = expand_path(output_directory)
    elif overwrite:
        raise EdgekitError("--overwrite has no effect without --out. Add --out, or omit it.")

    def check_and_score(shard: "Shard") -> "Result | None":
        if output_directory and shard.is_main:
            outputs.open_result_directory(output_directory, overwrite).check()
        return _score_shard(
            [checkpoint, *(fuse or ())], overrides or (), precision, threshold, shard
        )

    if (result := run_sharded(check_and_score, device, device_count)) is None:
        return
    if as_json:
        print(json.dumps(result.as_json(), indent=2))
    else:
        stdout_console.print(build_score_table(result))
    if output_directory:
        outputs.write_result(output_directory, result, (), get_model_name(checkpoint), overwrite)
        stderr_console.print(f"Wrote {output_directory / outputs.REPORT_FILE}")


def _score_shard(
    names: Sequence[str],
    overrides: Sequence[str],
    precision: "Precision",
    threshold: float | None,
    shard: "Shard",
) -> "Result | None":
    """Score this rank's images. On rank 0, return the result for all images."""
    if not shard.is_main:  # A worker process does not run `main`.
        tune_allocator()
    with pause_garbage_collection():
        from edgekit.inference.evaluation import evaluate_checkpoint
        from edgekit.models.checkpoint import Checkpoint
        from edgekit.recipe import apply_model_overrides

        stored = list(map(Checkpoint.open_with_split, names))
    checkpoint, *fuse = (apply_model_overrides(x, overrides, "data", "task") for x in stored)
    result = evaluate_checkpoint(
        checkpoint, shard.device, fuse, precision=precision, shard=shard, threshold=threshold
    )
    return result if shard.is_main else None
