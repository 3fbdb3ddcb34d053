"""The resolution at which a model runs, which determines how fine the detected structures are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.errors import EdgekitError
from edgekit.images import quantize

type DetailLevel = float | Literal["native"]

DEFAULT_DETAIL = 1.5
"""Up to this multiple of its working size, a model still detects outlines, and finer ones too."""


@dataclass(frozen=True)
class Detail:
    """The rule that gives the network's input size for an image.

    Attributes:
        working_size: As in `ModelConfig`. If None, each image's own size takes its place.
        level: A factor on the working size, or "native". None means `DEFAULT_DETAIL`.
    """

    working_size: int | None = None
    level: DetailLevel | None = None

    def __post_init__(self) -> None:
        is_factor = isinstance(self.level, int | float) and 0 < self.level < math.inf
        if not (is_factor or self.level in (None, "native")):
            raise EdgekitError(
                f"`detail` must be 'native' or a factor above 0, got {self.level!r}. For example, "
                "2 detects structures of half the size."
            )

    def compute_input_size(self, size: Sequence[int]) -> tuple[int, int]:
        """Return the network's (height, width) for an image of `size`. It is never larger.

        >>> [Detail(400, level).compute_input_size((3000, 4000)) for level in (None, 2, "native")]
        [(520, 693), (693, 924), (3000, 4000)]
        """
        height, width = size
        if self.level == "native":
            return height, width
        image_size = (height * width) ** 0.5
        working_size = self.working_size or image_size
        scale = min((self.level or DEFAULT_DETAIL) * working_size / image_size, 1)
        return max(round(height * scale), 1), max(round(width * scale), 1)


def resize_image(pixels: NDArray, size: Sequence[int], resampling: Image.Resampling) -> NDArray:
    """Resize an image (H, W, C), or a map (H, W), to `size` (height, width).

    An image is uint8 or float32 in [0, 1]. One that has this size is returned as it is.
    """
    if pixels.shape[:2] == tuple(size):
        return pixels
    is_float = pixels.dtype == np.float32
    # Pillow has no float color mode, and would treat a second or fourth channel as alpha.
    if pixels.ndim == 3 and (is_float or pixels.shape[2] != 3):
        resized = np.dstack([resize_image(x, size, resampling) for x in np.moveaxis(pixels, 2, 0)])
        return resized.clip(0, 1) if is_float else resized
    return np.array(Image.fromarray(pixels).resize((size[1], size[0]), resampling))


def convert_to_uint8(pixels: NDArray) -> NDArray[np.uint8]:
    """Quantize floats in [0, 1]. A uint8 array is returned as it is."""
    return pixels if pixels.dtype == np.uint8 else np.ascontiguousarray(quantize(pixels))
