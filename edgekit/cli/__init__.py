"""The `edgekit` command. Subcommands import their dependencies lazily, so `--help` is fast."""

import io
import logging
import sys

import typer

from edgekit._utils.allocator import tune_allocator
from edgekit._utils.console import print_error
from edgekit._utils.lazy import tune_garbage_collector
from edgekit.cli import (
    calibrate,
    compare,
    data,
    evaluate,
    export,
    import_weights,
    listing,
    predict,
    profile,
    push,
    sweep,
    test,
    train,
)
from edgekit.errors import EdgekitError, explain_missing_packages

app = typer.Typer(
    help="Train, run and score detectors of edges, skeletons, masks and saliency.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("predict")(predict.run_command)
app.command("eval")(evaluate.run_command)
app.command("compare")(compare.run_command)
app.command("train")(train.run_command)
app.command("sweep")(sweep.run_command)
app.command("test")(test.run_command)
app.command("calibrate")(calibrate.calibrate_model)
app.command("data")(data.run_command)
app.command("profile")(profile.run_command)
app.command("import")(import_weights.run_command)
app.command("export")(export.run_command)
app.command("push")(push.push_model)
app.command("list")(listing.list_components)
app.command("info")(listing.show_model_info)


def main() -> None:
    """Run the command. Only this function configures the process; the library never does."""
    tune_allocator()
    tune_garbage_collector()
    if isinstance(sys.stdout, io.TextIOWrapper):  # File names need not be valid UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("edgekit")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        with explain_missing_packages():
            app()
    except (EdgekitError, OSError) as error:
        print_error(error)
        sys.exit(2)
