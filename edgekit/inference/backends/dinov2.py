"""A frozen DINOv2 as nodes that complete a shipped graph. A test compares it with `FrozenViT`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open

from edgekit.config.dinov2 import (
    BLOCK_COUNT,
    FEATURE_DEPTHS,
    MODEL_SPECS,
    PATCH_SIZE,
    PREFIX_TOKEN_COUNT,
)
from edgekit.inference.backends import int8
from edgekit.inference.backends.graph_builder import GraphBuilder
from edgekit.inference.backends.int8 import Affine, Weights

INPUT_NAME, OUTPUT_NAME = "transformer_input", "transformer_output"
"""The values that a shipped graph provides and expects: those of `FrozenViT`, after normalizing."""

ADAPTER_PREFIX = "detector.foundation.transformer.adapters."

_HEAD_WIDTH = 64
_GELU_ZERO_POINT = 16  # GELU is at least -0.17, so most levels go to positive values.
_MIN_CHANNEL_SCALE = 1e-12
# The input and output sizes of a block's linear layers, as multiples of its width.
_LAYER_SHAPES = {"qkv": (1, 3), "proj": (1, 1), "fc1": (1, 4), "fc2": (4, 1)}


class TransformerSettings(BaseModel, defer_build=True):
    """The options of a detector that configure its `FrozenViT`."""

    foundation: str
    patch: int = Field(ge=4, le=16)
    weights: Path | None
    adapter_rank: int
    adapted_blocks: int = Field(ge=1, le=BLOCK_COUNT)

    @classmethod
    def parse(cls, options: Mapping[str, Any], adapters: Mapping[str, Any]) -> Self | None:
        """Return the settings, or None if they are invalid or do not describe `adapters`.

        Building the torch module then reports the cause.
        """
        try:
            settings = cls(**options)
        except ValidationError:
            return None
        shapes = {name: tuple(getattr(value, "shape", ())) for name, value in adapters.items()}
        return settings if shapes == settings._list_adapter_shapes() else None

    def _list_adapter_shapes(self) -> dict[str, tuple[int, int]]:
        width, rank, shapes = MODEL_SPECS[self.foundation].width, self.adapter_rank, {}
        for index in range(self.adapted_blocks if rank else 0):
            for layer, (input_factor, output_factor) in _LAYER_SHAPES.items():
                shapes[f"{ADAPTER_PREFIX}{index}.{layer}.down"] = rank, input_factor * width
                shapes[f"{ADAPTER_PREFIX}{index}.{layer}.up"] = output_factor * width, rank
        return shapes


def build_transformer(
    settings: TransformerSettings, adapters: Mapping[str, Weights], use_int8: bool
) -> GraphBuilder:
    """Build the nodes from `INPUT_NAME` (B, 3, H, W) to `OUTPUT_NAME` (B, 4 * width, h, w).

    Args:
        settings: The transformer. Its weights are downloaded if they are not cached.
        adapters: The low-rank updates, which are merged into the weights.
        use_int8: Whether the linear layers use 8-bit integers. Attention uses float32.

    Raises:
        EdgekitError: If the weights are unavailable or cannot be read.
    """
    from edgekit.io.hub_files import HubFiles  # Importing the Hub's client is slow.

    revision = MODEL_SPECS[settings.foundation].revision
    files = HubFiles(f"timm/{settings.foundation}", revision, settings.weights)
    directory = files.fetch()
    try:
        with safe_open(directory / files.files[0], "np") as file:
            graph = _TransformerBuilder(file, settings, adapters, use_int8)
            graph.rename_value(graph.add_features(INPUT_NAME), OUTPUT_NAME)
    except (OSError, TypeError, ValueError, SafetensorError) as error:
        raise files.make_error(f"cannot be read from {directory}") from error
    return graph


class _TransformerBuilder(GraphBuilder):
    """Reads one tensor at a time, so that the float32 weights are never all in memory for int8."""

    def __init__(
        self,
        file: Any,
        settings: TransformerSettings,
        adapters: Mapping[str, Weights],
        use_int8: bool,
    ) -> None:
        super().__init__()
        self._file, self._settings, self._adapters = file, settings, adapters
        self._use_int8, self._width = use_int8, MODEL_SPECS[settings.foundation].width

    def add_features(self, images: str) -> str:
        """Return the concatenated, normalized outputs of the blocks at `FEATURE_DEPTHS`."""
        patch = np.int64(self._settings.patch)
        padded_size = self.add_node("Add", self.add_node("Shape", images, start=2), patch - 1)
        grid_size = self.add_node("Div", padded_size, patch)
        tokens, outputs = self._add_embedding(images, grid_size), []
        ones = np.ones(self._width, np.float32)
        for index in range(BLOCK_COUNT):
            tokens = self._add_block(tokens, index)
            if index + 1 in FEATURE_DEPTHS:
                outputs.append(self.add_node("LayerNormalization", tokens, ones))
        bounds = np.array([PREFIX_TOKEN_COUNT]), np.array([2**62]), np.array([1])
        features = self.add_node("Slice", self.add_node("Concat", *outputs, axis=2), *bounds)
        shape = self.add_node("Concat", np.array([0, 0]), grid_size, axis=0)
        return self.add_node("Reshape", self.add_node("Transpose", features, perm=(0, 2, 1)), shape)

    def _add_embedding(self, images: str, grid_size: str) -> str:
        """Return the prefix tokens, followed by one token for each patch: (B, N, width)."""
        size = self.add_node("Mul", grid_size, np.int64(PATCH_SIZE))
        resized = self.add_node("Resize", images, "", "", size, mode="linear", axes=(2, 3))
        projection = self._read_layer("patch_embed.proj")
        patches = self.add_node("Conv", resized, *projection, strides=(PATCH_SIZE, PATCH_SIZE))
        positions = self._read("pos_embed").reshape(-1, self._width)
        side = math.isqrt(len(positions))
        resized_positions = self.add_node(
            "Resize",
            *(positions.T.reshape(1, self._width, side, side), "", "", grid_size),
            mode="cubic",
            axes=(2, 3),
            antialias=1,
            cubic_coeff_a=-0.5,
            exclude_outside=1,
        )
        grid = self.add_node("Add", patches, resized_positions)
        flattened = self.add_node("Reshape", grid, np.array([0, 0, -1]))
        prefix = np.concatenate([self._read("cls_token"), self._read("reg_token")], 1)
        batch_size = self.add_node("Shape", images, end=1)
        shape = self.add_node("Concat", batch_size, np.array([1, 1]), axis=0)
        tokens = self.add_node("Transpose", flattened, perm=(0, 2, 1))
        return self.add_node("Concat", self.add_node("Expand", prefix, shape), tokens, axis=1)

    def _add_block(self, tokens: str, index: int) -> str:
        def read_linear(name: str) -> Affine:
            layer = self._read_layer(f"blocks.{index}.{name}")
            adapter_index = index - BLOCK_COUNT + self._settings.adapted_blocks
            key = f"{ADAPTER_PREFIX}{adapter_index}.{name.partition('.')[2]}"
            if f"{key}.up" not in self._adapters:
                return layer
            update = self._adapters[f"{key}.up"] @ self._adapters[f"{key}.down"]
            return layer._replace(weight=layer.weight + update)

        def read_input_layer(name: str, norm_name: str) -> Affine:
            return read_linear(name).scale_inputs(*self._read_layer(f"blocks.{index}.{norm_name}"))

        def read_output_layer(name: str, scale_name: str) -> Affine:
            return read_linear(name).scale_outputs(self._read(f"blocks.{index}.{scale_name}.gamma"))

        projections = self._add_normalized_linear(tokens, read_input_layer("attn.qkv", "norm1"))
        queries_keys_values = (
            self.add_node("Slice", projections, *np.array([[start], [start + self._width], [2]]))
            for start in range(0, 3 * self._width, self._width)
        )
        attended = self.add_node(
            "com.microsoft.MultiHeadAttention",
            *queries_keys_values,
            num_heads=self._width // _HEAD_WIDTH,
        )
        update = self._add_linear(attended, read_output_layer("attn.proj", "ls1"))
        tokens = self.add_node("Add", tokens, update)
        hidden = self._add_normalized_linear(tokens, read_input_layer("mlp.fc1", "norm2"))
        activated = self.add_node("com.microsoft.Gelu", hidden)
        update = self._add_linear(activated, read_output_layer("mlp.fc2", "ls2"), _GELU_ZERO_POINT)
        return self.add_node("Add", tokens, update)

    def _add_normalized_linear(self, tokens: str, layer: Affine) -> str:
        """Normalize `tokens`, and apply `layer`.

        A few channels have much larger values and much smaller weights than the others. Moving the
        square root of each channel's weight norm into the normalization balances the two.
        """
        squared_norms = np.einsum("oc,oc->c", layer.weight, layer.weight)
        scales = (squared_norms**0.25).clip(min=_MIN_CHANNEL_SCALE)
        normalized = self.add_node(
            "LayerNormalization", tokens, scales, epsilon=int8.LAYER_NORM_EPSILON
        )
        return self._add_linear(normalized, layer._replace(weight=layer.weight / scales))

    def _add_linear(self, tokens: str, layer: Affine, zero_point: int = 128) -> str:
        if self._use_int8:
            return int8.add_linear_per_token(self, tokens, layer, zero_point)
        return self.add_node("Add", self.add_node("MatMul", tokens, layer.weight.T), layer.bias)

    def _read_layer(self, name: str) -> Affine:
        return Affine(self._read(f"{name}.weight"), self._read(f"{name}.bias"))

    def _read(self, name: str) -> Weights:
        return self._file.get_tensor(name).astype(np.float32, copy=False)
