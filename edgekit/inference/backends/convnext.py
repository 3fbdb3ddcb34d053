"""The detector of `default` and its fine-tunes, Outline on ConvNeXt-Atto, as an 8-bit graph.

The dense layers use integers. The residual stream, the depthwise convolutions and the layers at
stride 2, which locate a line, stay in float32. A test compares the graph with the torch module.
"""

from collections.abc import Mapping
from itertools import product
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from edgekit.inference.backends import int8
from edgekit.inference.backends.graph_builder import Attribute, GraphBuilder
from edgekit.inference.backends.int8 import Affine, Quantization, Weights
from edgekit.inference.backends.onnx_network import OnnxNetwork, convert_to_float
from edgekit.inference.backends.tiling import Tiling

FLOAT_GRAPH_FILE = "default-small.onnx"
"""The shipped graph of the same network. Its index entry identifies the models that fit."""

TILING = Tiling(side=3600, context=672, alignment=32)
"""The context is the whole receptive field, because rounding amplifies the smallest difference.

The tiles are larger than the float graph's for the same memory, since the widest maps are uint8.
"""

_STAGE_DEPTHS = 2, 2, 6, 2
_SIZE_MULTIPLE, _MIN_SIDE = 16, 32
_IMAGE_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGE_STD = np.array([0.229, 0.224, 0.225], np.float32)
_BATCH_NORM_EPSILON = 1e-5
# The decoder's features are clipped this many standard deviations above their mean.
_MAX_DEVIATIONS = 16
_PADDING = 1, 1, 1, 1


class Int8Network(OnnxNetwork):
    """The detector, from images (B, 3, H, W) of any size to probabilities (B, 1, H, W)."""

    @classmethod
    def build(cls, weights: Mapping[str, Weights]) -> Self:
        """Quantize the detector's part of a state dict, given as finite float32 arrays."""
        graph = _OutlineBuilder(weights)
        images = graph.add_input("images", ["batch", 3, "height", "width"])
        probabilities = graph.add_node("Sigmoid", graph.add_decoder(graph.add_backbone(images)))
        return cls(graph.serialize([probabilities]), graph.external_data)

    @override
    def __call__(self, images: NDArray, thread_count: int) -> NDArray[np.float32]:
        """Normalize and pad as `Model.preprocess` does, run the graph, and crop its output."""
        height, width = size = images.shape[-2:]
        padding = [(0, max(-side % _SIZE_MULTIPLE, _MIN_SIDE - side)) for side in size]
        padded = np.pad(np.ascontiguousarray(images), [(0, 0), (0, 0), *padding], "symmetric")
        normalized = convert_to_float(padded)
        normalized -= _IMAGE_MEAN[:, None, None]
        normalized /= _IMAGE_STD[:, None, None]
        return np.ascontiguousarray(self._run(normalized, thread_count)[..., :height, :width])


class _OutlineBuilder(GraphBuilder):
    """ONNX Runtime merges the transposes into those that its blocked convolutions need anyway."""

    def __init__(self, weights: Mapping[str, Weights]) -> None:
        super().__init__()
        self._weights = {
            name.removeprefix("detector.").removeprefix("backbone.features."): value
            for name, value in weights.items()
        }

    def add_backbone(self, images: str) -> list[str]:
        """Return the features (B, C, h, w) at the strides 2 to 32."""
        detail = self._add_convolution(
            images, self._fold_batch_norm("detail"), strides=(2, 2), pads=_PADDING
        )
        levels = [self.add_node("Relu", detail)]
        patches = self._add_convolution(images, self._get_layer("stem_0"), strides=(4, 4))
        features = self.add_node(
            "LayerNormalization",
            self._move_channels_last(patches),
            *self._get_layer("stem_1"),
            epsilon=int8.LAYER_NORM_EPSILON,
        )
        for stage, depth in enumerate(_STAGE_DEPTHS):
            if stage == len(_STAGE_DEPTHS) - 1:  # As in `pad_partial_patches`.
                padding = np.array([0, 0, 0, 0, 0, 1, 1, 0])
                features = self.add_node("Pad", features, padding, mode="edge")
            if stage:
                features = self._add_downsampling(features, f"stages_{stage}.downsample")
            for index in range(depth):
                features = self._add_block(features, f"stages_{stage}.blocks.{index}")
            levels.append(self._move_channels_first(features))
        return levels

    def add_decoder(self, levels: list[str]) -> str:
        """Return the logits (B, 1, H, W)."""
        decoded = None
        for level in reversed(range(len(levels))):
            input_names = [f"lateral.{level}"]
            features = self._add_convolution(levels[level], self._fold_batch_norm(input_names[0]))
            if decoded is not None:
                input_names.append(f"top_down.{level}")
                coarse = self._add_convolution(decoded, self._fold_batch_norm(input_names[1]))
                scales = np.array([1, 1, 2, 2], np.float32)
                upsampled = self.add_node("Resize", coarse, "", scales, mode="linear")
                if level == len(levels) - 2:  # The size of the deepest level was rounded up.
                    size = self.add_node("Shape", features, start=2)
                    origin, axes = np.array([0, 0]), np.array([2, 3])
                    upsampled = self.add_node("Slice", upsampled, origin, size, axes)
                features = self.add_node("Add", features, upsampled)
            decoded = self._add_merge(features, level, input_names)
        assert decoded is not None
        return self._add_output_layer(decoded)

    def _add_downsampling(self, features: str, name: str) -> str:
        """Normalize, and apply the 2 x 2 convolution as a linear layer on concatenated pixels."""
        layer = self._get_layer(f"{name}.1").scale_inputs(*self._get_layer(f"{name}.0"))
        channel_count = layer.weight.shape[1]
        normalized = int8.add_normalization(self, features, channel_count)
        corners = [
            self.add_node(
                "Slice",
                normalized.name,
                np.array([row, column]),
                np.array([row - 1 or 2**31, column - 1 or 2**31]),
                np.array([1, 2]),
                np.array([2, 2]),
            )
            for row, column in product(range(2), repeat=2)
        ]
        patches = normalized._replace(name=self.add_node("Concat", *corners, axis=3))
        weight = layer.weight.transpose(0, 2, 3, 1)
        return int8.add_linear(self, patches, layer._replace(weight=weight))

    def _add_block(self, features: str, name: str) -> str:
        depthwise = self._get_layer(f"{name}.conv_dw")
        channel_count = len(depthwise.weight)
        mixed = self._add_convolution(
            self._move_channels_first(features), depthwise, group=channel_count, pads=(3, 3, 3, 3)
        )
        update = int8.add_mlp(
            self,
            int8.add_normalization(self, self._move_channels_last(mixed), channel_count),
            self._get_layer(f"{name}.mlp.fc1").scale_inputs(*self._get_layer(f"{name}.norm")),
            self._get_layer(f"{name}.mlp.fc2").scale_outputs(self._weights[f"{name}.gamma"]),
        )
        return self.add_node("Add", features, update)

    def _add_merge(self, features: str, level: int, input_names: list[str]) -> str:
        """Apply a ReLU, the level's 3 x 3 convolution, and another ReLU."""
        layer = self._fold_batch_norm(f"merge.{level}")
        if level == 0:
            merged = self._add_convolution(self.add_node("Relu", features), layer, pads=_PADDING)
            return self.add_node("Relu", merged)
        # Both ranges start at 0, so that rounding applies the ReLUs.
        input_range = self._estimate_range(input_names)
        inputs = int8.add_quantization(self, self._move_channels_last(features), input_range)
        output_range = self._estimate_range([f"merge.{level}"])
        outputs = int8.add_convolution(self, inputs, layer, output_range, pads=_PADDING)
        return self._move_channels_first(self.add_node("DequantizeLinear", *outputs))

    def _add_output_layer(self, features: str) -> str:
        """Compute 4 x 4 pixels in each step, because 16 output channels fill the SIMD lanes."""
        weight, bias = self._get_layer("pixels")
        kernels = np.zeros((2, 2, 2, 2, weight.shape[1], 4, 4), np.float32)
        for row, column in product(range(2), repeat=2):
            window = np.s_[row, :, column, :, :, row : row + 3, column : column + 3]
            kernels[window] = weight.reshape(2, 2, -1, 3, 3)
        layer = Affine(kernels.reshape(16, -1, 4, 4), np.tile(bias.reshape(2, 2), (2, 2)).ravel())
        blocks = self._add_convolution(features, layer, strides=(2, 2), pads=_PADDING)
        return self.add_node("DepthToSpace", blocks, blocksize=4)

    def _estimate_range(self, names: list[str]) -> Quantization:
        """Bound the positive part of the sum of these layers, from their batch normalizations."""
        deviations, means = np.array([self._get_layer(f"{name}.1") for name in names]).swapaxes(
            0, 1
        )
        max_values = means.sum(0) + _MAX_DEVIATIONS * np.linalg.norm(deviations, axis=0)
        return Quantization.from_range(0, float(max_values.max()))

    def _get_layer(self, name: str) -> Affine:
        return Affine(self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _fold_batch_norm(self, name: str) -> Affine:
        """Merge the convolution `name.0` and the batch normalization `name.1`."""
        scale, shift = self._get_layer(f"{name}.1")
        deviation: Weights = np.sqrt(self._weights[f"{name}.1.running_var"] + _BATCH_NORM_EPSILON)
        centered = Affine(
            self._weights[f"{name}.0.weight"], -self._weights[f"{name}.1.running_mean"]
        )
        return centered.scale_outputs(scale / deviation, shift)

    def _add_convolution(self, features: str, layer: Affine, **attributes: Attribute) -> str:
        return self.add_node("Conv", features, *layer, **attributes)

    def _move_channels_last(self, features: str) -> str:
        return self.add_node("Transpose", features, perm=(0, 2, 3, 1))

    def _move_channels_first(self, features: str) -> str:
        return self.add_node("Transpose", features, perm=(0, 3, 1, 2))
