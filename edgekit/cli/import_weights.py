"""`edgekit import`: convert another project's weights to an edgekit checkpoint."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit._utils.console import stdout_console
from edgekit._utils.paths import expand_path
from edgekit.errors import EdgekitError

_SETTABLE_KEYS = "detector", "predict", "task", "in_channels", "class_names", "working_size"


def run_command(
    detector: Annotated[str, Argument(help="A detector from `edgekit list`.")],
    file: Annotated[Path, Argument(help="A state dict, in a torch or safetensors file.")],
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    overrides: Annotated[
        list[str] | None,
        Argument(
            metavar="[KEY=VALUE]...",
            help="The settings that the weights were trained with: detector.encoder=resnet18. "
            f"The keys are {', '.join(_SETTABLE_KEYS)}.",
        ),
    ] = None,
    key: Annotated[
        str | None, Option(help="The entry of FILE to import, if it has several state dicts.")
    ] = None,
    schedule: Annotated[
        str | None, Option(help="For PiDiNet: the same as detector.schedule=, carv4 or baseline.")
    ] = None,
    trained_on: Annotated[
        list[str] | None,
        Option(help="The training data, if FILE is not an official checkpoint."),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(min=0.001, max=1, help="The best threshold, if FILE is not an official checkpoint."),
    ] = None,
) -> None:
    """Convert the weights of any installed detector to an edgekit checkpoint."""
    from edgekit.config.model import ModelConfig
    from edgekit.io.ownership import is_owned, write_owned_files
    from edgekit.models.importing import import_checkpoint
    from edgekit.recipe.loading import parse_overrides

    overrides = [*([f"detector.schedule={schedule}"] if schedule else []), *(overrides or ())]
    settings = parse_overrides(overrides)
    if unknown_keys := [name for name in settings if name not in _SETTABLE_KEYS]:
        raise EdgekitError(
            f"An import cannot set {unknown_keys[0]!r}. The keys are {', '.join(_SETTABLE_KEYS)}."
        )
    options = settings.get("detector", {})
    if not isinstance(options, dict) or options.get("name", detector) != detector:
        raise EdgekitError(
            f"The detector is already {detector!r}. Set only its options, as detector.KEY=VALUE."
        )
    settings |= {"detector": options | {"name": detector}}
    settings |= {"trained_on": trained_on or (), "threshold": threshold}

    file, out = expand_path(file), expand_path(out)
    checkpoint = import_checkpoint(file, ModelConfig.from_dict(settings, "The overrides"), key)
    # A trained checkpoint cannot be recreated by a command, so it is kept even if it is owned.
    if is_owned(out) and not _is_imported(out):
        raise EdgekitError(f"{out} exists and is not an earlier import. Choose another --out.")
    write_owned_files({out: checkpoint.to_bytes()}, advice="Choose another --out")
    config = checkpoint.config
    stdout_console.print(f"Wrote {config.detector.describe()} to {out}", soft_wrap=True)
    stdout_console.print(f"Training data: {'; '.join(config.trained_on)}", soft_wrap=True)


def _is_imported(path: Path) -> bool:
    from edgekit.models.checkpoint import Checkpoint

    try:
        return "imported_from" in Checkpoint.open(path.resolve()).recipe
    except EdgekitError:
        return False
