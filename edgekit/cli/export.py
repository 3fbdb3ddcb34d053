"""`edgekit export`: write a model as one ONNX file."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgekit._utils.console import stderr_console
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import ModelName, ModelOverrides
from edgekit.cli.inference_arguments import parse_numbers
from edgekit.errors import EdgekitError


def run_command(
    model: ModelName,
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    raw: Annotated[bool, Option("--raw", help="Omit the head.")] = False,
    shape: Annotated[
        str | None,
        Option(metavar="[Bx]HxW", help="Fix the input's height, width and batch size (1)."),
    ] = None,
    overrides: ModelOverrides = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace a file that you wrote or edited.")
    ] = False,
) -> None:
    """Export to ONNX, from images (B, C, H, W) in [0, 1] to probabilities (B, K, H, W)."""
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise EdgekitError(f"--out must be a file that ends in .onnx, got {out}.")
    sizes = parse_numbers(shape and shape.lower().replace("x", ","), int, "--shape", "480x640")

    from edgekit.inference.export import export_checkpoint
    from edgekit.models.checkpoint import Checkpoint
    from edgekit.recipe import apply_model_overrides

    checkpoint = apply_model_overrides(Checkpoint.open(model), overrides or ())
    export_checkpoint(checkpoint, expand_path(out), raw=raw, shape=sizes, overwrite=overwrite)
    stderr_console.print(f"Wrote {out}")
