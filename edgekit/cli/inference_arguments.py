"""The options and parsers that `predict`, `test` and `export` share."""

from collections.abc import Callable
from typing import Annotated, Literal

from typer import BadParameter, Option

DeviceCount = Annotated[
    int | None,
    Option(
        "--devices",
        min=1,
        help="Divide the images among this many GPUs, or CPU processes. Under torchrun or srun, "
        "the launcher's processes are used.",
    ),
]
PrecisionName = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    Option(
        "--precision",
        help="The detector's precision. auto is float32, or on the CPU 8-bit integers where they "
        "are faster. Half precision requires a GPU.",
    ),
]


def parse_numbers[Number](
    text: str | None, convert: Callable[[str], Number], option: str, example: str
) -> list[Number] | None:
    """Parse the comma-separated value of `option`, or return None if it was not given.

    Raises:
        BadParameter: If `convert` rejects an item. The message shows `example`.
    """
    if text is None:
        return None
    try:
        return [convert(item) for item in text.strip("[]").split(",")]
    except ValueError:
        message = f"Expected numbers such as {example}, got {text!r}."
        raise BadParameter(message, param_hint=option) from None
