"""The validated options of graph extraction."""

import math
import re
from dataclasses import dataclass
from typing import Self

from edgekit.errors import EdgekitError

_PIXEL_SIZE_PATTERN = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\W\d_]+)?\s*")


@dataclass(frozen=True)
class GraphOptions:
    """The options that `extract_graph` describes.

    Attributes:
        pixel_size: The side length of a pixel, in `unit`.
        unit: The name of the unit, or "" if the user gave none.
        max_gap: The maximum length of a closed gap, in `unit`.
        min_branch_length: The minimum length of a branch that has an endpoint, in `unit`.
    """

    pixel_size: float = 1.0
    unit: str = "px"
    max_gap: float = 0
    min_branch_length: float = 0

    def __post_init__(self) -> None:
        if not 0 < self.pixel_size < math.inf:
            raise EdgekitError(f"`pixel_size` must be finite and above 0, got {self.pixel_size:g}.")
        for name in "max_gap", "min_branch_length":
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise EdgekitError(f"`{name}` must be finite and at least 0, got {value:g}.")

    @classmethod
    def parse(
        cls, pixel_size: float | str = 1.0, max_gap: float = 0, min_branch_length: float = 0
    ) -> Self:
        """Create options from a `pixel_size` that may include a unit. The number 1 means pixels.

        Raises:
            EdgekitError: If `pixel_size` is malformed, or a value is out of range.

        >>> GraphOptions.parse("0.2 mm")
        GraphOptions(pixel_size=0.2, unit='mm', max_gap=0, min_branch_length=0)
        """
        unit = None
        if isinstance(pixel_size, str):
            if not (match := _PIXEL_SIZE_PATTERN.fullmatch(pixel_size)):
                raise EdgekitError(
                    "`pixel_size` must be a positive number with an optional unit, such as 0.2mm, "
                    f"got {pixel_size!r}."
                )
            pixel_size, unit = match.groups()
        size = float(pixel_size)
        return cls(size, unit or ("px" if size == 1 else ""), max_gap, min_branch_length)

    @property
    def max_gap_pixels(self) -> float:
        """`max_gap` in pixels."""
        return self.max_gap / self.pixel_size
