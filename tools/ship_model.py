"""Convert a run's checkpoint into a model file inside the package.

usage: python tools/ship_model.py runs/default-crisp/best.ckpt default
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from edgekit.config.model import ModelConfig
from edgekit.models.checkpoint import Checkpoint

MODEL_DIRECTORY = Path(__file__).parents[1] / "edgekit" / "models"
MAX_BYTES = 10_000_000


def prepare_for_shipping(checkpoint: Checkpoint) -> Checkpoint:
    """Return a copy in half precision and without private data.

    `data.report_split` is removed: the run may have reported on val, but `edgekit test` should
    score the shipped model on test.
    """
    checkpoint = checkpoint.without_private_data()
    (checkpoint.recipe.get("data") or {}).pop("report_split", None)
    state_dict = checkpoint.build_model().state_dict()
    return replace(checkpoint, weights={key: _to_half(value) for key, value in state_dict.items()})


def _to_half(weight: torch.Tensor) -> torch.Tensor:
    """Convert a floating-point tensor to float16, unless a value would overflow."""
    is_representable = weight.is_floating_point() and weight.half().isfinite().all()
    return weight.half() if is_representable else weight


def main(
    source: str,
    name: str,
    trained_on: Annotated[
        list[str] | None,
        typer.Option(help="The training data, for format 1, which recorded only the last stage's."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The threshold, for a model that trained on its validation images."),
    ] = None,
    raw_threshold: Annotated[
        float | None, typer.Option(help="The threshold of the raw map, for such a model.")
    ] = None,
    working_size: Annotated[
        int | None, typer.Option(help="The working size, for a run that stored none.")
    ] = None,
) -> None:
    checkpoint = prepare_for_shipping(Checkpoint.open(source))
    options = {
        "trained_on": trained_on,
        "threshold": threshold,
        "raw_threshold": raw_threshold,
        "working_size": working_size,
    }
    overrides = {key: value for key, value in options.items() if value}
    config = ModelConfig.from_dict(checkpoint.config.to_dict() | overrides, "The options")
    if config.threshold is None:
        raise SystemExit(
            f"{source} has no threshold. Pass --threshold, chosen with `edgekit test` on data "
            "outside any test split."
        )
    if (size := sum(weight.nbytes for weight in checkpoint.weights.values())) > MAX_BYTES:
        raise SystemExit(f"The weights have {size:,} bytes, over the limit of {MAX_BYTES:,}.")
    replace(checkpoint, config=config).save(MODEL_DIRECTORY / f"{name}.ckpt")


if __name__ == "__main__":
    typer.run(main)
