"""Segment Anything, prompted with a grid of points."""

from typing import Any, override

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import masks_to_boxes, nms

from edgekit_sauge.features import Features, Foundation
from edgekit_sauge.hub import TransformersModel

MIN_PREDICTED_IOU = 0.88
MIN_STABILITY = 0.95
MAX_BOX_OVERLAP = 0.7


class SegmentAnything(Foundation):
    """SAM's image encoder and mask decoder, with `grid_size` x `grid_size` point prompts."""

    embedding_width = 256
    prompt_width = 32

    def __init__(self, pretrained: TransformersModel, grid_size: int) -> None:
        super().__init__()
        self.pretrained = pretrained
        self.early_width = pretrained.width
        self.grid_size = grid_size
        self.prompt_count = grid_size * grid_size

    @override
    def fetch_weights(self) -> None:
        self.pretrained.fetch()

    @torch.compiler.disable
    def forward(self, images: Tensor) -> Features:
        height, width = images.shape[-2:]
        side_length = max(height, width)
        with self.pretrained.acquire(images.device) as sam:
            input_size = sam.config.vision_config.image_size
            squares = F.pad(images, (0, side_length - width, 0, side_length - height))
            squares = F.interpolate(squares, input_size, mode="bilinear", antialias=True)
            centers = (torch.arange(self.grid_size, device=images.device) + 0.5) / self.grid_size
            points = torch.cartesian_prod(centers * width, centers * height)
            points = points * input_size / side_length
            # Images are processed sequentially, because the mask decoder needs gigabytes for each.
            outputs = [_segment_image(sam, image, points) for image in squares]
        early, embedding, prompt_embeddings, masks, scores = map(
            torch.cat, zip(*outputs, strict=True)
        )
        features = Features(early, embedding, (side_length, side_length), prompt_embeddings)
        if not self.training:
            return features
        outline_counts = [
            count_outlines(features.resize_to_images(logits[None], images)[0], image_scores)
            for logits, image_scores in zip(masks.float(), scores.float(), strict=True)
        ]
        return features._replace(outline_counts=torch.stack(outline_counts)[:, None])


def _segment_image(sam: Any, image: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    """Return the first block's output, the image and prompt embeddings, the masks and the IoUs."""
    encoded = sam.vision_encoder(image[None], output_hidden_states=True)
    upscaled: list[Tensor] = []
    with sam.mask_decoder.upscale_conv2.register_forward_hook(
        lambda _layer, _inputs, output: upscaled.append(F.gelu(output))
    ):
        decoded = sam(
            image_embeddings=encoded.last_hidden_state, input_points=points[None, :, None]
        )
    return (
        encoded.hidden_states[1].permute(0, 3, 1, 2),
        encoded.last_hidden_state,
        upscaled[0][None],
        decoded.pred_masks.flatten(1, 2),
        decoded.iou_scores.flatten(1, 2),
    )


def count_outlines(logits: Tensor, scores: Tensor) -> Tensor:
    """Count the outlines of confident, stable and non-duplicate masks at each pixel.

    Args:
        logits: (N, H, W), the logits of N masks.
        scores: (N,), their predicted IoUs.

    Returns:
        float32 (H, W).
    """
    stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2)).clamp_min(1)
    is_accepted = (scores > MIN_PREDICTED_IOU) & (stability >= MIN_STABILITY)
    masks = logits[is_accepted] > 0
    masks = masks[nms(masks_to_boxes(masks), scores[is_accepted], MAX_BOX_OVERLAP)]
    sobel = logits.new_tensor([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    padded = F.pad(masks[:, None].float(), (1, 1, 1, 1), mode="replicate")
    gradients = F.conv2d(padded, torch.stack([sobel, sobel.T])[:, None])
    return (gradients.abs() > 0.5).any(1).sum(0).float()
