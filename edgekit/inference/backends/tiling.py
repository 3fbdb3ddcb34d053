"""Running a network on overlapping tiles of an image, for tensors and arrays."""

import math
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_STRIDE = 32
"""The stride assumed for a detector that pools without declaring a `size_multiple`."""
MIN_AUTO_TILE_SIDE = 1024
"""Automatically sized tiles are at least this large, so a smaller image is never tiled."""
CPU_HEAD_TILE_SIDE = 384
"""The head's tile side on a CPU. Feature maps of this size stay in the processor's cache."""


class Tiling(NamedTuple):
    """How to split an image.

    Attributes:
        side: A tile has at most `side ** 2` pixels.
        context: The overlap on each side of a tile, in pixels.
        alignment: Tiles start at multiples of this.
    """

    side: int
    context: int
    alignment: int = 1


class Span(NamedTuple):
    """One tile's extent along one axis: the pixels that it reads, and those that it writes."""

    input: slice
    output: slice

    @property
    def output_in_tile(self) -> slice:
        """`output`, relative to the start of `input`."""
        return slice(self.output.start - self.input.start, self.output.stop - self.input.start)


def fits_in_tile(images: "Tensor | NDArray", tile: int) -> bool:
    """Return whether `images` (..., H, W), with short sides padded, have at most `tile`² pixels."""
    return math.prod(max(side, DEFAULT_STRIDE) for side in images.shape[-2:]) <= tile**2


def compute_spans(length: int, tile: int, context: int, alignment: int = 1) -> list[Span]:
    """Split an axis into overlapping spans of nearly equal length.

    Args:
        length: The length of the axis.
        tile: The maximum input length. It is exceeded if the output would otherwise be shorter
            than the overlap.
        context: The minimum distance by which a span's input extends beyond its output.
        alignment: Each input starts at a multiple of this.

    Returns:
        Spans whose outputs cover the axis exactly once.

    >>> spans = compute_spans(100, tile=64, context=5, alignment=8)
    >>> [(span.input.start, span.input.stop) for span in spans]
    [(0, 64), (48, 100)]
    """
    margin = _round_up(context, alignment)
    max_step = max(tile // alignment * alignment - 2 * margin, margin, alignment)
    inner_length = max(length - 2 * margin, 1)
    step = _round_up(inner_length / math.ceil(inner_length / max_step), alignment)
    starts = range(0, inner_length, step)
    bounds = [0, *(start + margin for start in starts[1:]), length]
    return [
        Span(slice(start, min(output_stop + margin, length)), slice(output_start, output_stop))
        for start, output_start, output_stop in zip(starts, bounds, bounds[1:], strict=False)
    ]


def run_tiled[Array: (Tensor, NDArray)](
    network: Callable[[Array], Array], images: Array, output: Array, tiling: Tiling
) -> Array:
    """Run `network` on each tile of `images` (B, C, H, W), and fill `output` (B, K, H, W).

    The result is exact if the network's receptive field has a radius of at most `tiling.context`.
    """
    height, width = images.shape[-2:]
    side, context, alignment = tiling
    row_spans = compute_spans(height, side, context, alignment)
    # Tiles that are shorter than `side` can be wider for the same area, which reduces the overlap.
    tile_height = max(row_spans[0].input.stop, side // 8)
    column_spans = compute_spans(width, side**2 // tile_height, context, alignment)
    for rows, columns in product(row_spans, column_spans):
        maps = network(images[..., rows.input, columns.input])
        cropped = maps[..., rows.output_in_tile, columns.output_in_tile]
        output[..., rows.output, columns.output] = cropped
    return output


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
