"""`edgekit calibrate`: choose the level of a model's closed regions, and store it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgekit._utils.console import stderr_console
from edgekit._utils.paths import expand_path
from edgekit.cli.arguments import AsJson, Device, ModelName, Overrides, OverwriteResults
from edgekit.errors import EdgekitError


def calibrate_model(
    model: ModelName,
    overrides: Overrides = None,
    output_path: Annotated[
        Path | None, Option("--out", help="Write a copy of the model with the level to this file.")
    ] = None,
    device: Device = "auto",
    overwrite: OverwriteResults = False,
    as_json: AsJson = False,
) -> None:
    """Choose the level of a model's closed regions on its validation images."""
    from edgekit.cli.evaluate_regions import print_region_result
    from edgekit.inference.calibration import choose_region_level
    from edgekit.io.files import check_writable
    from edgekit.io.ownership import check_replaceable, write_owned_files
    from edgekit.models.checkpoint import Checkpoint
    from edgekit.recipe import apply_model_overrides

    if output_path:
        output_path = expand_path(output_path)
        if output_path.is_dir():
            raise EdgekitError(f"--out {output_path} is a directory. Name a file, like model.ckpt.")
        check_writable(output_path.parent)
        check_replaceable([output_path], overwrite)
    elif overwrite:
        raise EdgekitError("--overwrite has no effect without --out. Add --out, or omit it.")
    stored = Checkpoint.open_with_split(model)
    checkpoint = apply_model_overrides(stored, overrides or (), "data")
    result = choose_region_level(checkpoint, device)
    print_region_result(result, as_json)
    if output_path:
        # The level depends on the overridden settings, but the recipe must stay the training's.
        config = checkpoint.with_config(region_level=result.level).config
        contents = Checkpoint(config, stored.weights, stored.recipe).to_bytes()
        write_owned_files({output_path: contents}, overwrite)
        stderr_console.print(f"Wrote {output_path}")
