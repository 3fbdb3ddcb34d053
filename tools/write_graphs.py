"""Write edgekit/models/graphs/ from the torch modules. Run it after changing one of them.

With --only-new it keeps the graphs whose index entries are unchanged, which is enough after
shipping a model with other options.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import accumulate, chain, product, starmap
from typing import Any

import onnx
import onnxscript.optimizer
import torch
import typer
from torch import Tensor, nn

from edgekit.config.dinov2 import FEATURE_BLOCK_COUNT
from edgekit.config.matched import DEFAULT_MATCHED, HeadConfig, MatchEDConfig
from edgekit.detectors.frozen import FrozenViT
from edgekit.inference.backends import dinov2
from edgekit.inference.backends.folding import convert_to_block_convolutions
from edgekit.inference.backends.shipped_graphs import (
    GRAPH_DIRECTORY,
    GRAPH_INDEX_PATH,
    HEAD_GRAPH_NAME,
    WEIGHTS_FILE,
    Graph,
    hash_weight_layout,
    list_shipped_graphs,
)
from edgekit.inference.backends.tiling import CPU_HEAD_TILE_SIDE
from edgekit.inference.backends.torch import compute_tiling
from edgekit.inference.export import export_graph
from edgekit.matched import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe.loading import resolve_recipe
from edgekit.registry import DETECTORS

TRANSFORMER_MODELS = "large", "saliency", "skeleton"
SHIPPED_HEADS = "default/crisp", "default/fine"
TRAINED_HEADS = "bsds500/pidinet", "bsds500/crispen"
FORMAT_1_HEAD = HeadConfig(widths=(16,) * 5, dilations=(1, 2, 4, 2, 1))
"""The head of the format 1 default model, and of the models fine-tuned from it."""


def iterate_detectors() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the file stem, name and options of the shipped models and the official PiDiNets."""
    yield "outline", "outline", {}
    options = {**resolve_recipe("default/small")["detector"]}
    yield "default-small", options.pop("name"), options
    for model_name in TRANSFORMER_MODELS:
        config = Checkpoint.open(model_name).config
        options = {**config.detector.options, "adapter_rank": 0}
        takes_task = "task" in signature(DETECTORS.load(config.detector.name)).parameters
        yield (
            model_name,
            config.detector.name,
            options | ({"task": config.task} if takes_task else {}),
        )
    # "small" is omitted: ONNX Runtime is slower than torch unless channels are a multiple of 4.
    for size, light in product(("base", "tiny"), (False, True)):
        yield f"pidinet-{size}{'-light' * light}", "pidinet", {"size": size, "light": light}


def iterate_heads() -> Iterator[HeadConfig]:
    """Yield the head shapes. Those of format 1 are also yielded with its margin of 0."""

    def get_head_shape(recipe: str) -> HeadConfig:
        return MatchEDConfig(**resolve_recipe(recipe)["matched"]).shape

    yield from map(get_head_shape, SHIPPED_HEADS)
    format_1_shapes = *map(get_head_shape, TRAINED_HEADS), FORMAT_1_HEAD
    for shape, margin in product(format_1_shapes, (DEFAULT_MATCHED.margin, 0)):
        yield shape.model_copy(update={"margin": margin})


class _Head(nn.Module):
    def __init__(self, head: MatchEDHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, raw: Tensor) -> Tensor:
        return self.head.predict(raw)


class _TransformerStub(nn.Module):
    """Replaces a `FrozenViT`. It records its input, and returns given features."""

    features: Tensor
    images: Tensor

    def __init__(self, transformer: FrozenViT) -> None:
        super().__init__()
        self.renormalise = transformer.renormalise

    def forward(self, images: Tensor) -> Tensor:
        self.images = self.renormalise(images)
        return self.features


class _WithoutTransformer(nn.Module):
    """A model that takes its transformer's output as an input, and also returns its input."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        foundation: Any = model.detector.foundation
        self.feature_channels = FEATURE_BLOCK_COUNT * foundation.transformer.width
        foundation.transformer = _TransformerStub(foundation.transformer)

    def forward(self, images: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        stub = self.model.get_submodule("detector.foundation.transformer")
        vars(stub)["features"] = features
        probabilities = self.model(images)
        del vars(stub)["features"]
        return probabilities, vars(stub).pop("images")


type GraphPlan = tuple[Graph, Callable[[], onnx.ModelProto], dict[str, Tensor]]
"""An index entry, the function that traces its network, and that network's weights."""


def plan_detector(stem: str, name: str, options: dict[str, Any]) -> GraphPlan:
    detector_class = DETECTORS.load(name)
    model = Model(detector_class(**options)).eval().requires_grad_(False)
    weights, tiling = model.state_dict(), compute_tiling(model, model.detector.tile)
    defaults = detector_class().get_init_arguments()
    graph = Graph(f"{stem}.onnx", name, defaults, options, hash_weight_layout(weights), tiling)
    if graph.has_transformer:
        return graph, partial(trace_without_transformer, model), weights
    return graph, partial(trace_network, model, channels=3), weights


def plan_head(shape: HeadConfig) -> GraphPlan:
    options = shape.to_dict()
    network = _Head(MatchEDHead(**options))
    layers = "-".join(f"{w}d{d}" for w, d in zip(shape.widths, shape.dilations, strict=True))
    stem = f"head-{layers}-m{shape.margin}" + "-separable" * shape.separable
    weights = network.state_dict()
    tiling = CPU_HEAD_TILE_SIDE, network.head.context, 1
    graph = Graph(f"{stem}.onnx", HEAD_GRAPH_NAME, {}, options, hash_weight_layout(weights), tiling)
    return graph, partial(trace_network, network, channels=1), weights


def trace_network(network: nn.Module, channels: int, **other_inputs: Tensor) -> onnx.ModelProto:
    convert_to_block_convolutions(network)
    example = torch.zeros(2, channels, 107, 173)
    return export_graph(network, example, optimize=False, other_inputs=other_inputs)


def trace_without_transformer(model: Model) -> onnx.ModelProto:
    network = _WithoutTransformer(model)
    features = torch.zeros(2, network.feature_channels, 11, 19)
    proto = trace_network(network, channels=3, features=features)
    graph = onnxscript.ir.from_proto(proto)
    graph.graph.inputs[1].name = dinov2.OUTPUT_NAME
    graph.graph.outputs[1].name = dinov2.INPUT_NAME
    for name, weight in list(graph.graph.initializers.items()):
        weight.name = name.removeprefix("model.")
    return onnxscript.ir.to_proto(graph)


def write_graph(file_name: str, proto: onnx.ModelProto, weights: dict[str, Tensor]) -> None:
    """Save the graph with offsets into the packed weights in place of its initializers."""
    names = sorted(weights)
    starts = accumulate((4 * weights[name].numel() for name in names), initial=0)
    offsets = dict(zip(names, starts, strict=False))

    # As inputs, the weights keep their names and are not folded into one another.
    initializers = [tensor for tensor in proto.graph.initializer if tensor.name in offsets]
    for weight in initializers:
        proto.graph.initializer.remove(weight)
        value = onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        proto.graph.input.append(value)
    proto = onnxscript.optimizer.optimize(proto)

    # The values before and after a transformer become inner values, which its nodes connect.
    del proto.graph.input[1:], proto.graph.output[1:], proto.graph.value_info[:]
    used_names = {name for node in proto.graph.node for name in node.input}
    for weight in filter(lambda tensor: tensor.name in used_names, initializers):
        onnx.external_data_helper.set_external_data(
            weight, WEIGHTS_FILE, offsets[weight.name], len(weight.raw_data)
        )
        weight.ClearField("raw_data")
        proto.graph.initializer.append(weight)
    for message in proto.graph, *proto.graph.node, *proto.graph.initializer, *proto.graph.input:
        message.ClearField("metadata_props")
    (GRAPH_DIRECTORY / file_name).write_bytes(proto.SerializeToString())


def main(only_new: bool = False) -> None:
    old_lines = {json.dumps(graph._asdict()) for graph in list_shipped_graphs() if only_new}
    plans = chain(starmap(plan_detector, iterate_detectors()), map(plan_head, iterate_heads()))
    lines: dict[str, str] = {}
    for graph, trace, weights in plans:
        line = json.dumps(graph._asdict())
        if graph.file not in lines and line not in old_lines:
            write_graph(graph.file, trace(), weights)
        lines[graph.file] = line
    GRAPH_INDEX_PATH.write_text("[\n" + ",\n".join(lines.values()) + "\n]\n")
    for path in GRAPH_DIRECTORY.glob("*.onnx"):
        if path.name not in lines:
            path.unlink()


if __name__ == "__main__":
    typer.run(main)
