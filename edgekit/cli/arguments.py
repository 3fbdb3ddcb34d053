"""Arguments and options that several commands share."""

from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(help="A name from `edgekit list`, or a YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys to change: data.root=~/BSR."),
]
ModelOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Change a recipe key under `detector` or `predict`."
    ),
]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps. auto prefers a GPU.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only one JSON object.")]
OverwriteResults = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that you created or edited.")
]
MODEL_HELP = "A shipped model's name, a checkpoint, a run's directory, an hf:// or wandb:// name"
ModelName = Annotated[str, typer.Argument(help=f"{MODEL_HELP}.")]
