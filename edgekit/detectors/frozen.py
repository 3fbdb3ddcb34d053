"""A frozen DINOv2 (Oquab et al., 2023) as a feature extractor."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, override

import timm
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.config.band_values import RGB_CHANNELS
from edgekit.config.dinov2 import (
    BLOCK_COUNT,
    FEATURE_DEPTHS,
    MAX_TOKENS_PER_SIDE,
    MODEL_SPECS,
    PATCH_SIZE,
    PREFIX_TOKEN_COUNT,
)
from edgekit.detectors.adapters import BlockAdapters
from edgekit.detectors.hub import HubModel
from edgekit.detectors.normalization import IMAGENET_MEAN, IMAGENET_STD, Normalization, Renormalize
from edgekit.errors import EdgekitError, suggest_name
from edgekit.io.files import compute_cache_key, write_atomically

DEFAULT_ADAPTED_BLOCKS = BLOCK_COUNT // 4
AdapterRank = Annotated[int, Field(ge=0, le=256)]
AdaptedBlocks = Annotated[int, Field(ge=1, le=BLOCK_COUNT)]


class FrozenViT(nn.Module):
    """Multi-block DINOv2 features. The transformer's weights are not in this module's state dict.

    The output concatenates the layer-normalized tokens of `FEATURE_BLOCK_COUNT` blocks, because
    the last block alone localizes boundaries poorly.

    Args:
        name: The timm name of a supported DINOv2 model.
        patch: The number of input pixels per token along each axis. Images are resized to match.
        normalization: The normalization of the input images.
        weights: A directory with a copy of the weights, to use instead of the Hub.
        adapter_rank: The rank of the trainable updates to the last blocks, or 0 for none. They
            are the only entries of the state dict.
        adapted_blocks: The number of those blocks.

    Raises:
        EdgekitError: If `name` is not supported.
    """

    def __init__(
        self,
        name: str,
        patch: int,
        normalization: Normalization,
        weights: Path | None = None,
        adapter_rank: int = 0,
        adapted_blocks: int = DEFAULT_ADAPTED_BLOCKS,
    ) -> None:
        super().__init__()
        if name not in MODEL_SPECS:
            raise EdgekitError(
                f"detector.foundation={name!r} is not a supported frozen model. "
                f"{suggest_name(name, MODEL_SPECS)}"
            )
        self.name, self.width = name, MODEL_SPECS[name].width
        self.patch, self.tile = patch, MAX_TOKENS_PER_SIDE * patch
        # The transformer sees the first three channels, or else the first as gray.
        self._color_count = RGB_CHANNELS if len(normalization[0]) >= RGB_CHANNELS else 1
        mean, std = ([x[i % self._color_count] for i in range(RGB_CHANNELS)] for x in normalization)
        self.renormalise = Renormalize((mean, std), (IMAGENET_MEAN, IMAGENET_STD))
        # The directories are strings, because a custom operator cannot take a Path.
        self._weights_directory = None if weights is None else str(weights)
        self._cache_directory: str | None = None
        # Profiling finds the frozen parameters through this attribute.
        self.pretrained = _get_hub_model(name, self._weights_directory)
        self.adapters = nn.ModuleList(
            BlockAdapters(self.width, adapter_rank) for _ in range(adapted_blocks) if adapter_rank
        )

    def enable_cache(self, directory: Path) -> None:
        """Store the outputs of the blocks without adapters in `directory`, and reuse them."""
        self._cache_directory = str(directory)

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, C, H, W) to features (B, FEATURE_BLOCK_COUNT * width, h, w).

        The feature map has h = ceil(H / patch) rows and w = ceil(W / patch) columns.
        """
        # The operator has no backward pass, so inputs that require a gradient cause a graph break.
        use_operator = torch.compiler.is_compiling() and not images.requires_grad
        extract = _token_operator if use_operator else _extract_tokens_eagerly
        frozen_depth = BLOCK_COUNT - len(self.adapters)
        tokens = extract(
            self.renormalise(images[:, : self._color_count]),
            self.name,
            self.patch,
            frozen_depth,
            self._weights_directory,
            self._cache_directory,
        )
        outputs = dict(zip(_list_output_depths(frozen_depth), tokens.unbind(1), strict=True))
        if self.adapters:
            outputs |= self._run_adapted_blocks(outputs[frozen_depth], frozen_depth)
        features = [
            F.layer_norm(outputs[depth][:, PREFIX_TOKEN_COUNT:].to(images.dtype), [self.width])
            for depth in FEATURE_DEPTHS
        ]
        grid_size = _compute_grid_size(images, self.patch)
        return torch.cat(features, -1).unflatten(1, grid_size).permute(0, 3, 1, 2)

    @torch.compiler.disable
    def _run_adapted_blocks(self, tokens: Tensor, frozen_depth: int) -> dict[int, Tensor]:
        """Return the output (B, N, width) of each block after `frozen_depth`, by depth."""
        outputs, device = {}, tokens.device
        block_adapters: Any = self.adapters
        with self.pretrained.acquire(device) as vit, torch.autocast(device.type, enabled=False):
            tokens = tokens.to(vit.pos_embed.dtype)
            for index, adapters in enumerate(block_adapters, frozen_depth):
                with adapters.attach(vit.blocks[index]):
                    outputs[index + 1] = tokens = vit.blocks[index](tokens)
        return outputs


@dataclass(frozen=True)
class _Dinov2(HubModel):
    @override
    def read(self, directory: Path, device: torch.device) -> nn.Module:
        with torch.device("meta"):
            network: Any = timm.create_model(
                self.repository.partition("/")[2], dynamic_img_size=True
            )
        network.load_state_dict(load_file(directory / self.files[0]), assign=True)
        if not _has_native_bfloat16(device):
            return network
        if device.type == "cpu" and not torch.cpu._is_amx_tile_supported():
            for block in network.blocks:
                block.attn = _PerHeadAttention(block.attn)
        return network.bfloat16()


class _PerHeadAttention(nn.Module):
    """Unfused attention for CPUs without AMX, where torch's fused bfloat16 kernel is slow.

    The heads run sequentially, because the attention matrices of all heads together would be too
    large for the allocator to reuse.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj = attention.qkv, attention.proj
        self.num_heads, self.scale = attention.num_heads, attention.scale

    def forward(self, tokens: Tensor, **_: Any) -> Tensor:
        heads = self.qkv(tokens).unflatten(-1, (3, self.num_heads, -1)).permute(3, 2, 0, 1, 4)
        outputs = [((q * self.scale) @ k.mT).softmax(-1) @ v for q, k, v in heads]
        return self.proj(torch.cat(outputs, -1))


def _has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def _get_hub_model(name: str, weights_directory: str | None) -> _Dinov2:
    directory = None if weights_directory is None else Path(weights_directory)
    return _Dinov2(f"timm/{name}", MODEL_SPECS[name].revision, directory)


def _list_output_depths(frozen_depth: int) -> list[int]:
    """Return the depths up to `frozen_depth` whose outputs are features or the adapters' input."""
    return [*(depth for depth in FEATURE_DEPTHS if depth < frozen_depth), frozen_depth]


def _compute_grid_size(images: Tensor, patch: int) -> list[int]:
    return [(length + patch - 1) // patch for length in images.shape[-2:]]


def _extract_tokens(
    images: Tensor,
    name: str,
    patch: int,
    frozen_depth: int,
    weights_directory: str | None,
    cache_directory: str | None,
) -> Tensor:
    """Return the tokens (B, D, N, width) at D `_list_output_depths`, in the dtype of `images`."""
    model = _get_hub_model(name, weights_directory)
    compute: Callable[..., Tensor] = _compute_tokens
    if cache_directory is not None:
        compute = partial(_get_cached_tokens, directory=Path(cache_directory))
    # Batching is no faster on a CPU, and float32 attention would be stored for every image.
    batches = images.split(1) if images.is_cpu or cache_directory is not None else [images]
    tokens = [compute(model, batch, patch, frozen_depth) for batch in batches]
    return torch.cat(tokens).to(images.dtype)


_extract_tokens_eagerly = torch.compiler.disable(_extract_tokens)

# Loading, locking and caching cannot be traced, so a compiled graph calls an opaque operator.
_token_operator = torch.library.custom_op(
    "edgekit::frozen_vit_tokens",
    _extract_tokens,
    mutates_args=(),
    tags=(torch.Tag.cudagraph_unsafe,),
)


@_token_operator.register_fake
def _infer_token_shape(images: Tensor, name: str, patch: int, frozen_depth: int, *_: Any) -> Tensor:
    row_count, column_count = _compute_grid_size(images, patch)
    token_count = PREFIX_TOKEN_COUNT + row_count * column_count
    output_count = len(_list_output_depths(frozen_depth))
    return images.new_empty((images.shape[0], output_count, token_count, MODEL_SPECS[name].width))


def _compute_tokens(model: _Dinov2, images: Tensor, patch: int, frozen_depth: int) -> Tensor:
    size = [length * PATCH_SIZE for length in _compute_grid_size(images, patch)]
    output_depths, outputs = _list_output_depths(frozen_depth), []
    with model.acquire(images.device) as vit, torch.autocast(images.device.type, enabled=False):
        resized_images = F.interpolate(images, size, mode="bilinear").to(vit.pos_embed.dtype)
        # timm has no public method that stops after the embedding.
        tokens = vit._pos_embed(vit.patch_embed(resized_images))
        for start, stop in pairwise([0, *output_depths]):
            outputs.append(tokens := vit.blocks[start:stop](tokens))
    return torch.stack(outputs, 1)


def _get_cached_tokens(
    model: _Dinov2, image: Tensor, patch: int, frozen_depth: int, directory: Path
) -> Tensor:
    """Return the tokens of one image (1, 3, H, W). A missing or corrupt entry is recomputed."""
    is_bfloat16 = _has_native_bfloat16(image.device)
    settings = f"{model.compute_digest()} {patch} {frozen_depth} {is_bfloat16}"
    path = directory / f"{compute_cache_key(settings, image.float().numpy(force=True))}.safetensors"
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(path)["tokens"].to(image.device)
    tokens = _compute_tokens(model, image, patch, frozen_depth)
    with write_atomically(path) as file:
        file.write(save({"tokens": tokens}))
    return tokens
