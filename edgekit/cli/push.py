"""`edgekit push`: publish a model without its private data."""

from typing import Annotated

from typer import Argument, Option

from edgekit._utils.console import stderr_console
from edgekit.cli.arguments import ModelName


def push_model(
    model: ModelName,
    target: Annotated[str, Argument(help="hf://OWNER/NAME, or a local directory.")],
    public: Annotated[
        bool, Option("--public", help="Let anyone download it. A new repository is else private.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace a model or card that you wrote or edited.")
    ] = False,
) -> None:
    """Publish a model with a generated card, without paths or the names of training files."""
    from edgekit.models.publishing import publish_model
    from edgekit.models.remote.reference import is_reference

    location = publish_model(model, target, public, overwrite)
    note = f", which is {'public' if public else 'private'}" if is_reference(target) else ""
    stderr_console.print(f"Pushed the model and its card to {location}{note}.", soft_wrap=True)
