"""The division of a scene into overlapping windows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from edgekit.config.model import ModelConfig
from edgekit.inference.backends.tiling import DEFAULT_STRIDE, Tiling
from edgekit.inference.pipeline import Pipeline
from edgekit.io.scenes.geotiff import BLOCK_SIDE
from edgekit.io.scenes.reading import Box

POSTPROCESSING_CONTEXT = 16
"""Non-maximum suppression and thinning depend on this many neighboring pixels."""

_WINDOW_SIDE = 3072
# A model with a wide margin gets larger windows, for cores of this size. With 2048, `default` would
# be a tenth faster, but come within 0.2 GB of 2 GB.
_CORE_SIDE = 1792
_MAX_WINDOW_VALUES = 80_000_000  # The limit of a window's pixels times its channels and maps.
_MAX_SCALE_DENOMINATOR = 4


class Window(NamedTuple):
    """A part of a scene.

    Attributes:
        core: The pixels that it outputs. The cores cover the scene once.
        box: The pixels that it reads: the core with a margin.
    """

    core: Box
    box: Box

    @property
    def core_in_box(self) -> Box:
        """`core`, relative to the start of `box`."""
        return offset_box(self.core, self.box)


def create_window(core: Box, margin: int, size: Sequence[int]) -> Window:
    """Add `margin` pixels on each side of `core`, within a scene of `size` (height, width)."""
    rows, columns = (
        slice(max(span.start - margin, 0), min(span.stop + margin, length))
        for span, length in zip(core, size, strict=True)
    )
    return Window(core, (rows, columns))


def offset_box(box: Box, reference: Box) -> Box:
    """Return `box` relative to the start of `reference`."""
    rows, columns = (
        slice(span.start - origin.start, span.stop - origin.start)
        for span, origin in zip(box, reference, strict=True)
    )
    return rows, columns


def plan_windows(pipeline: Pipeline, config: ModelConfig, size: Sequence[int]) -> list[Window]:
    """Divide a scene so that the maps of the cores equal those of the whole scene.

    Each margin covers the model's receptive field, and each window starts at a multiple of its
    stride. A window is at most one tile of the backend, which would otherwise add its own overlap.

    Args:
        pipeline: The model's pipeline. Its `tile` limits the side of a window.
        config: The model's configuration.
        size: The scene's (height, width).

    Returns:
        The windows in row-major order.
    """
    backend, channel_count = pipeline.backend, config.in_channels
    # A backend may report a tiling only for an image that needs one.
    huge_image = np.broadcast_to(np.uint8(0), (1, channel_count, 2**20, 2**20))
    if backend.window:
        tiling = Tiling(_WINDOW_SIDE, backend.window.size, backend.window.stride)
    else:
        default = Tiling(_WINDOW_SIDE, BLOCK_SIDE, DEFAULT_STRIDE)
        tiling = backend.get_detector_tiling(huge_image, pipeline.tile) or default
    head_context = sum(config.head.dilations) + 1 if config.head else 0

    fractions = (Fraction(x).limit_denominator(_MAX_SCALE_DENOMINATOR) for x in pipeline.scales)
    alignment = tiling.alignment * math.lcm(*(fraction.denominator for fraction in fractions))
    context = tiling.context / min(pipeline.scales) + head_context
    margin = math.ceil((context + POSTPROCESSING_CONTEXT) / alignment) * alignment
    max_side = math.isqrt(_MAX_WINDOW_VALUES // (channel_count + 3 * backend.num_classes))
    preferred_side = max(_WINDOW_SIDE, _CORE_SIDE + 2 * margin)
    side = pipeline.tile or min(preferred_side, tiling.side, max_side)
    unit = math.lcm(alignment, BLOCK_SIDE)
    if unit > _WINDOW_SIDE:  # Rewriting some of the output's blocks costs less.
        unit = alignment
    step = max((side - 2 * margin) // unit, math.ceil(margin / unit)) * unit

    def list_spans(length: int) -> list[slice]:
        # The last core also takes a remainder that its margin would read anyway.
        starts = [0] if length <= side else list(range(0, max(length - margin, 1), step))
        return list(map(slice, starts, [*starts[1:], length]))

    all_rows, all_columns = map(list_spans, size)
    return [
        create_window((rows, columns), margin, size) for rows in all_rows for columns in all_columns
    ]
