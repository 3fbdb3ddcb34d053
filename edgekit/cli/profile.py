"""`edgekit profile`: measure a model's cost."""

import json
import re
from dataclasses import asdict
from typing import Annotated

from typer import BadParameter, Option

from edgekit._utils.console import stdout_console
from edgekit.cli.arguments import AsJson, Device, ModelName, ModelOverrides


def run_command(
    model: ModelName,
    size: Annotated[str, Option(metavar="HxW", help="The image's size.")] = "321x481",
    device: Device = "auto",
    overrides: ModelOverrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's parameters, FLOPs, time and memory, for the detector and the head."""
    if not (sides := re.fullmatch(r"([1-9]\d{0,3})\s*[xX]\s*([1-9]\d{0,3})", size)):
        message = f"Expected HEIGHTxWIDTH with sides under 10000, such as 321x481, got {size!r}."
        raise BadParameter(message, param_hint="--size")

    from edgekit.inference.profiling import profile_checkpoint
    from edgekit.models.checkpoint import Checkpoint
    from edgekit.recipe import apply_model_overrides
    from edgekit.reports.tables import TextTable

    height, width = map(int, sides.groups())
    costs = profile_checkpoint(
        apply_model_overrides(Checkpoint.open(model), overrides or ()), (height, width), device
    )
    if as_json:
        costs_by_name = {name: asdict(cost) for name, cost in costs.items()}
        print(
            json.dumps(
                costs_by_name.pop("total") | costs_by_name | {"size": [height, width]}, indent=2
            )
        )
    else:
        rows = [[name, *cost.format_columns().values()] for name, cost in costs.items()]
        header = ["", *costs["total"].format_columns()]
        stdout_console.print(TextTable(f"One image of {height} x {width}", header, rows))
