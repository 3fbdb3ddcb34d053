"""The interface between a frozen foundation model and the side transfer network."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F


class Features(NamedTuple):
    """The output of a `Foundation`.

    Attributes:
        early: (B, early_width, h, w), the output of the first transformer block.
        embedding: (B, embedding_width, h, w), the image embedding.
        extent: The (height, width) in image pixels that the maps span, including padding.
        prompt_embeddings: (B, prompt_count, prompt_width, 4h, 4w), the mask decoder's upscaled
            embedding for each prompt.
        outline_counts: (B, 1, H, W), the number of mask outlines at each pixel. Training only.
    """

    early: Tensor
    embedding: Tensor
    extent: tuple[int, int]
    prompt_embeddings: Tensor | None = None
    outline_counts: Tensor | None = None

    def resize_to_images(self, maps: Tensor, images: Tensor) -> Tensor:
        """Resize `maps` of any resolution to `extent`, and crop them to the size of `images`."""
        height, width = images.shape[-2:]
        return F.interpolate(maps, self.extent, mode="bilinear")[..., :height, :width]


class Foundation(nn.Module):
    """A frozen model that maps normalized images (B, C, H, W) to `Features`."""

    early_width: int
    embedding_width: int
    prompt_count: int = 0
    prompt_width: int = 0
    size_multiple: int = 1

    def fetch_weights(self) -> None:
        """Download the weights, unless they are available locally."""
