"""Conversion of a predictor's inputs and outputs. torch is imported only to create a tensor."""

import sys
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgekit.errors import EdgekitError, explain_missing_packages, suggest_name
from edgekit.images import ImageLike, quantize
from edgekit.io.image_files import ImageBuffer

if TYPE_CHECKING:
    from torch import Tensor

type Input = ImageLike | Tensor | tuple[ImageLike | Tensor, ...]
"""One image. A tuple holds the image, and then the sources of its extra bands."""
OutputType = Literal["array", "tensor", "pil"]


def is_tensor(value: object) -> TypeGuard["Tensor"]:
    """Return whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def copy_input(source: Input) -> Input:
    """Detach `source` from a buffer or file that its producer may reuse or close afterwards."""
    if type(source) in (tuple, list):
        return tuple(map(copy_input, source))  # type: ignore[arg-type]
    if is_tensor(source):
        return source.detach().clone()
    if isinstance(source, np.ndarray):
        return source.copy()
    return ImageBuffer.from_source(source) or source


def convert_image_output(pixels: NDArray, source: Input, output: OutputType | None) -> Any:
    """Like `convert_output`, for RGB `pixels` (..., H, W, 3). A tensor has its channels first."""
    if output == "pil":
        return Image.fromarray(pixels) if pixels.ndim == 3 else list(map(Image.fromarray, pixels))
    result = convert_output(pixels, source, output)
    return result.movedim(-1, -3) if is_tensor(result) else result


@explain_missing_packages()
def convert_output(maps: NDArray, source: Input, output: OutputType | None) -> Any:
    """Convert `maps` (..., H, W) to the type `output`.

    Args:
        maps: Probabilities or a bool mask.
        source: The input that the maps belong to. An output tensor is put on its device.
        output: None gives a tensor if `source` is a tensor, and otherwise an array.

    Returns:
        An array, a tensor or a PIL image. Several maps give a list of PIL images.

    Raises:
        EdgekitError: If `output` is unknown.
    """
    if output is not None and output not in get_args(OutputType):
        hint = suggest_name(output, get_args(OutputType))
        raise EdgekitError(f"Unknown output type {output!r}. {hint}")
    if output == "pil":
        images = [Image.fromarray(quantize(plane)) for plane in maps.reshape(-1, *maps.shape[-2:])]
        return images[0] if maps.ndim == 2 else images
    if output == "tensor" or (output is None and is_tensor(source)):
        import torch

        return torch.from_numpy(maps).to(source.device if is_tensor(source) else "cpu")
    return maps
