"""The side transfer network, which maps frozen features to edges at three granularities."""

import torch
from torch import Tensor, nn

from edgekit_sauge.features import Features, Foundation
from edgekit_sauge.layers import (
    DetailBranch,
    FeatureFusionBlock,
    make_conv_block,
    make_spatial_gate,
    make_upsample_block,
    make_upsample_stage,
)


class SideTransferNetwork(nn.Module):
    """The trainable part of SAUGE.

    Args:
        foundation: The frozen model. Only its widths and its number of prompts are read.
        in_channels: The number of image channels.
        width: The number of channels of the fused features.
        side_width: The number of channels of the side features.
        detail_width: The number of channels of the image branch, or 0 to omit the branch.
    """

    def __init__(
        self,
        foundation: Foundation,
        in_channels: int,
        width: int,
        side_width: int,
        detail_width: int,
    ) -> None:
        super().__init__()
        embedding_width, early_width = foundation.embedding_width, foundation.early_width
        if detail_width:
            # A plain ViT lacks the neck of SAM's encoder, so this one is trained in its place.
            self.adapt_embedding = nn.Sequential(
                nn.Dropout2d(0.1),
                make_conv_block(embedding_width, 4 * width, 1),
                make_conv_block(4 * width, 4 * width),
                make_upsample_stage(4 * width, 2 * width),
                make_upsample_block(2 * width, width),
            )
        else:
            self.adapt_embedding = nn.Sequential(
                make_upsample_stage(embedding_width, embedding_width // 4),
                make_upsample_block(embedding_width // 4, width),
            )
        self.adapt_early = nn.Sequential(
            make_upsample_stage(early_width, early_width // 4),
            make_upsample_stage(early_width // 4, width),
        )
        if foundation.prompt_count:
            self.adapt_prompt = nn.Sequential(
                make_conv_block(foundation.prompt_width, 16), make_conv_block(16, 3)
            )
            self.adapt_prompts = nn.Sequential(
                make_conv_block(3 * foundation.prompt_count, 2 * width),
                make_conv_block(2 * width, width),
            )
        self.detail = DetailBranch(in_channels, detail_width, width) if detail_width else None
        # Depthwise kernels are fast only for multiples of 8 channels, which 2.66 does not yield.
        expansion = 2 if detail_width else 2.66
        self.fuses = nn.ModuleList(FeatureFusionBlock(width, expansion) for _ in range(2))
        self.gates = nn.ModuleList(make_spatial_gate(side_width) for _ in range(2))
        self.sides = nn.ModuleList(
            nn.Sequential(
                make_conv_block(width, 2 * side_width),
                make_conv_block(2 * side_width, side_width, 1),
            )
            for _ in range(3)
        )
        self.stacks = nn.ModuleList(
            nn.Conv2d(input_count * side_width, side_width, 1) for input_count in (2, 2, 3)
        )
        self.score = nn.Conv2d(side_width, 1, 1)

    def forward(self, features: Features, images: Tensor) -> list[Tensor]:
        """Return the coarse, medium, fine and fused float32 logits, each (B, 1, H, W)."""
        embedding = self.adapt_embedding(features.embedding)
        if self.detail is not None:
            image_features, embedding = self.detail(images, embedding)
        early = guide = self.adapt_early(features.early)
        if features.prompt_embeddings is not None:
            prompts = self.adapt_prompt(features.prompt_embeddings.flatten(0, 1))
            guide = self.adapt_prompts(prompts.reshape(len(images), -1, *prompts.shape[-2:]))

        first_side = self.sides[0](embedding)
        hidden = self.fuses[0](self.gates[0](first_side) * embedding, early)
        second_side = self.sides[1](hidden)
        hidden = self.fuses[1](self.gates[1](second_side) * hidden, guide)
        hidden = features.resize_to_images(hidden, images)
        if self.detail is not None:
            hidden = self.detail.refine_maps(hidden, image_features)
        third_side = self.sides[2](hidden)

        coarse = features.resize_to_images(first_side, images)
        second_side = features.resize_to_images(second_side, images)
        medium = self.stacks[0](torch.cat([coarse, second_side], 1))
        fine = self.stacks[1](torch.cat([medium, third_side], 1))
        fused = self.stacks[2](torch.cat([coarse, medium, fine], 1))
        return [self.score(maps).float() for maps in (coarse, medium, fine, fused)]
