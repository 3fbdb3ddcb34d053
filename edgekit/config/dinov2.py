"""The frozen DINOv2 models, as the torch module and the ONNX graph both need them."""

from typing import NamedTuple

FEATURE_BLOCK_COUNT = 4
"""The number of evenly spaced transformer blocks whose outputs are concatenated."""

BLOCK_COUNT = 12
FEATURE_DEPTHS = tuple(range(0, BLOCK_COUNT + 1, BLOCK_COUNT // FEATURE_BLOCK_COUNT))[1:]
PREFIX_TOKEN_COUNT = 5  # The class token and four registers.
PATCH_SIZE = 14
MAX_TOKENS_PER_SIDE = 64  # In larger tiles, attention dominates the run time.


class ModelSpec(NamedTuple):
    """The number of channels of a model, and its pinned commit on the Hub."""

    width: int
    revision: str


MODEL_SPECS = {
    "vit_small_patch14_reg4_dinov2.lvd142m": ModelSpec(
        384, "c04b5193082a8d5b0c4856c7937384a48136c5de"
    ),
    "vit_base_patch14_reg4_dinov2.lvd142m": ModelSpec(
        768, "3b06466a5548c52b8b98822e1390987695fcbf82"
    ),
}
