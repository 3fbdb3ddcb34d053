"""The graphs that are built when a model is loaded, compared with NumPy and with torch."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from scipy.special import ndtr
from skimage import data

from edgekit import EdgekitError
from edgekit.detectors import hub as frozen_hub
from edgekit.inference.backends import dinov2, int8
from edgekit.inference.backends.graph_builder import GraphBuilder
from edgekit.inference.backends.onnx import OnnxBackend, create_onnx_backend
from edgekit.inference.backends.onnx_network import OnnxNetwork
from edgekit.inference.backends.torch import compute_tiling
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import apply_model_overrides
from tests.inference.toys import to_tensor

SAMPLE_IMAGE = data.astronaut()[::3, ::3]


def run_layer(add_layer, inputs):
    graph = GraphBuilder()
    output = add_layer(graph, graph.add_input("images", inputs.shape))
    return OnnxNetwork(graph.serialize([output]), graph.external_data)(inputs, 1)


def make_layer(rng, *shape):
    weight = rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
    return int8.Affine(weight, rng.standard_normal(shape[0], np.float32))


def compute_rms(values):
    return np.sqrt(np.mean(np.square(np.asarray(values))))


def test_onnx_package_reads_built_graph():
    graph = GraphBuilder()
    constant = np.arange(-3, 3).reshape(2, 3).T
    padded = graph.add_node("Pad", graph.add_input("images", ["batch", 300]), constant, mode="edge")
    output = graph.add_node("some.domain.Other", padded, "", axis=-1, epsilon=0.25, pads=(1, 2**40))
    proto = onnx.load_from_string(graph.serialize([output])).graph
    assert [(node.domain, node.op_type) for node in proto.node] == [
        ("", "Pad"),
        ("some.domain", "Other"),
    ]
    attributes = [attribute for node in proto.node for attribute in node.attribute]
    assert {item.name: onnx.helper.get_attribute_value(item) for item in attributes} == {
        "mode": b"edge",
        "axis": -1,
        "epsilon": 0.25,
        "pads": [1, 2**40],
    }
    assert np.array_equal(onnx.numpy_helper.to_array(proto.initializer[0]), constant)
    axes = proto.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", 300]


@pytest.mark.parametrize("sign", [1, -1])
def test_largest_products_do_not_saturate(sign):
    layer = int8.Affine(np.full((16, 64, 1, 1), sign, np.float32), np.zeros(16, np.float32))
    unit_range = int8.Quantization(np.float32(1 / 255), np.uint8(0))

    def add_layers(graph, inputs):
        levels = int8.add_quantization(graph, inputs, unit_range)
        convolved = int8.add_convolution(
            graph, levels, layer, int8.Quantization.from_range(-99, 99)
        )
        outputs = (
            graph.add_node("DequantizeLinear", *convolved),
            int8.add_linear(graph, levels, layer),
        )
        return graph.add_node("Concat", *outputs, axis=0)

    actual = run_layer(add_layers, np.ones((1, 5, 7, 64), np.float32))
    np.testing.assert_allclose(actual, 64 * sign, atol=0.4)


@pytest.mark.parametrize("seed", range(3))
def test_mlp_approximates_float_mlp(seed):
    rng = np.random.default_rng(seed)
    first, second = make_layer(rng, 96, 24, 1, 1), make_layer(rng, 24, 96, 1, 1)
    first.weight[0] = 0  # Weight decay leaves such filters.
    inputs = rng.standard_normal((2, 5, 7, 24), np.float32)
    normalized = (inputs - inputs.mean(-1, keepdims=True)) / inputs.std(-1, keepdims=True)
    hidden = normalized @ first.weight[..., 0, 0].T + first.bias
    expected = hidden * ndtr(hidden) @ second.weight[..., 0, 0].T + second.bias
    actual = run_layer(
        lambda graph, x: int8.add_mlp(graph, int8.add_normalization(graph, x, 24), first, second),
        inputs,
    )
    assert compute_rms(actual - expected) < 0.06 * compute_rms(expected - second.bias)


@pytest.fixture(scope="module")
def default_checkpoint():
    return Checkpoint.open("default").without_head()


@pytest.mark.parametrize("weight_noise", [0, 0.1], ids=["shipped", "fine-tuned"])
@torch.no_grad()
def test_int8_default_is_close_to_torch(default_checkpoint, weight_noise):
    rng = np.random.default_rng(0)
    weights = {
        name: value * rng.normal(1, weight_noise, value.shape) if "weight" in name else value
        for name, value in default_checkpoint.weights.items()
    }
    checkpoint = replace(default_checkpoint, weights=weights)
    predictor, model = Predictor(checkpoint, "cpu"), checkpoint.build_model()
    for pixels in SAMPLE_IMAGE[:1, :1], SAMPLE_IMAGE[40:49, :70], SAMPLE_IMAGE[:141]:
        expected = model(to_tensor(pixels.copy()))[0, 0].numpy()
        assert compute_rms(predictor(pixels) - expected) < 0.025
    assert 1e-4 < compute_rms(predictor(pixels) - expected) < 0.12 * expected.std()
    exact = Predictor(checkpoint, "cpu", precision="float32")(pixels)
    np.testing.assert_allclose(exact, expected, atol=1e-4)


def test_int8_result_is_independent_of_batch_threads_and_pickling(default_checkpoint):
    backend = create_onnx_backend(default_checkpoint, allow_int8=True)
    images = [
        SAMPLE_IMAGE[:75, :90],
        SAMPLE_IMAGE[80:155, 50:140] // 8,
        255 - SAMPLE_IMAGE[:75, :90],
    ]
    expected = np.concatenate([backend.submit([image], [1], None, 1)()[0] for image in images])
    actual = pickle.loads(pickle.dumps(backend)).submit(images, [1], None, 2)()[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_int8_does_not_hide_nan_weights(default_checkpoint):
    name = next(name for name in default_checkpoint.weights if name.endswith("fc1.weight"))
    weights = {**default_checkpoint.weights, name: default_checkpoint.weights[name] * np.nan}
    with pytest.raises(EdgekitError, match="NaN"):
        Predictor(replace(default_checkpoint, weights=weights), "cpu")(SAMPLE_IMAGE)


@pytest.mark.parametrize("name", ["large", "saliency", "skeleton"])
@torch.no_grad()
def test_transformer_graph_matches_torch(name, hub, monkeypatch):
    monkeypatch.setattr("edgekit.detectors.frozen._has_native_bfloat16", lambda device: False)
    monkeypatch.setattr(frozen_hub, "_load_network", cache(frozen_hub._load_network.__wrapped__))
    checkpoint = Checkpoint.open(name).without_head()
    hub(f"timm/{checkpoint.config.detector.options['foundation']}")
    if name == "skeleton":  # One graph serves any patch size and any adapters.
        overrides = ["detector.patch=9", "detector.adapter_rank=2", "detector.adapted_blocks=4"]
        weights = {k: v for k, v in checkpoint.weights.items() if dinov2.ADAPTER_PREFIX not in k}
        checkpoint = replace(apply_model_overrides(checkpoint, overrides), weights=weights)
    model = checkpoint.build_model()
    if name == "skeleton":
        for key, weight in model.named_parameters():
            if key.startswith(dinov2.ADAPTER_PREFIX):
                weight.normal_(0, 0.05)
        checkpoint = replace(checkpoint, weights=model.state_dict())
    images = torch.cat(
        [to_tensor(image[:150:4, ::3].copy()) for image in (SAMPLE_IMAGE, 255 - SAMPLE_IMAGE)]
    )
    images = images[: 1 if name == "large" else 2]
    expected = model(images).numpy()
    assert expected.std() > 0.01
    backend = create_onnx_backend(checkpoint)
    assert isinstance(backend, OnnxBackend), "Run `make graphs`."
    np.testing.assert_allclose(backend.detect(images.numpy()), expected, atol=5e-4)
    assert backend.get_detector_tiling(images, None) == compute_tiling(model, model.detector.tile)
    if name == "skeleton":
        backend = create_onnx_backend(checkpoint, allow_int8=True)
        actual = backend.detect(images.numpy())
        assert 0 < compute_rms(actual - expected) < 0.02
        np.testing.assert_allclose(backend.detect(images[1:].numpy()), actual[1:], atol=1e-5)


def test_unreadable_transformer_weights_are_reported(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    overrides = [f"detector.weights={tmp_path}"]
    with pytest.raises(EdgekitError, match=f"cannot be read from {tmp_path}"):
        create_onnx_backend(apply_model_overrides(Checkpoint.open("skeleton"), overrides))
