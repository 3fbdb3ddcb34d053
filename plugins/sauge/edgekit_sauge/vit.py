"""Vision transformers without a mask decoder: DINOv2, and a random one that needs no download."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit_sauge.features import Features, Foundation
from edgekit_sauge.hub import TransformersModel

STRIDE = 8
"""The number of image pixels per token along each axis, about the same as SAM's on BSDS500."""


class DINOv2(Foundation):
    """DINOv2 on images that are upsampled so that a token spans `STRIDE` pixels.

    The embedding concatenates four blocks, because the last alone localizes boundaries poorly.
    """

    FEATURE_BLOCK_COUNT = 4
    size_multiple = STRIDE

    def __init__(self, pretrained: TransformersModel) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.early_width = pretrained.width
        self.embedding_width = self.FEATURE_BLOCK_COUNT * pretrained.width

    @override
    def fetch_weights(self) -> None:
        self.pretrained.fetch()

    @torch.compiler.disable
    def forward(self, images: Tensor) -> Features:
        height, width = images.shape[-2:]
        grid_size = (height // STRIDE, width // STRIDE)
        with self.pretrained.acquire(images.device) as dino:
            input_size = [count * dino.config.patch_size for count in grid_size]
            resized = F.interpolate(images, input_size, mode="bilinear")
            block_outputs = dino(resized, output_hidden_states=True).hidden_states[1:]
        interval = len(block_outputs) // self.FEATURE_BLOCK_COUNT
        early, *deeper = (
            _to_feature_map(tokens[:, 1:], grid_size)
            for tokens in (block_outputs[0], *block_outputs[interval - 1 :: interval])
        )
        return Features(early, torch.cat(deeper, 1), (height, width))


class RandomViT(Foundation):
    """Two untrained, frozen blocks. They cannot be downloaded, so checkpoints include them."""

    early_width = embedding_width = 32
    size_multiple = STRIDE

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        width = self.early_width
        self.patches = nn.Conv2d(in_channels, width, STRIDE, stride=STRIDE)
        self.first, self.last = (
            nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Features:
        height, width = images.shape[-2:]
        grid_size = (height // STRIDE, width // STRIDE)
        tokens = self.first(self.patches(images).flatten(2).mT)
        early, embedding = (_to_feature_map(x, grid_size) for x in (tokens, self.last(tokens)))
        return Features(early, embedding, (height, width))


def _to_feature_map(tokens: Tensor, grid_size: tuple[int, int]) -> Tensor:
    """Reshape (B, h * w, C) to (B, C, h, w), normalized because blocks differ widely in scale."""
    return F.layer_norm(tokens, tokens.shape[-1:]).unflatten(1, grid_size).permute(0, 3, 1, 2)
