"""The shipped graphs, compared with the torch modules that they were generated from."""

import inspect
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import edgekit
from edgekit import EdgekitError
from edgekit.inference import devices
from edgekit.inference.backends.onnx import OnnxBackend
from edgekit.inference.backends.shipped_graphs import GRAPH_DIRECTORY, list_shipped_graphs
from edgekit.inference.backends.torch import TorchBackend, compute_tiling
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.recipe import Recipe
from edgekit.registry import DETECTORS
from tests.inference.toys import (
    TINY_PIDINET,
    make_checkpoint,
    make_image,
    predict_maps,
    randomize_weights,
    to_tensor,
)

assert_close = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
STALE_MESSAGE = "The graph no longer matches its module: run `make graphs`."
# test_int8.py covers those that are completed with a transformer.
COMPLETE_GRAPHS = [graph for graph in list_shipped_graphs() if not graph.has_transformer]


def make_graph_checkpoint(graph):
    is_head = graph.name == "matched"
    detector = TINY_PIDINET if is_head else {"name": graph.name, **graph.changes}
    recipe = Recipe.from_dict({"detector": detector, "matched": graph.changes if is_head else None})
    return Checkpoint(
        recipe.to_model_config(),
        randomize_weights(Model.from_config(recipe.to_model_config())).state_dict(),
    )


def make_crisp_checkpoint():
    return make_graph_checkpoint(list_shipped_graphs()[-1])


@pytest.mark.parametrize("graph", COMPLETE_GRAPHS, ids=lambda graph: graph.file)
@torch.no_grad()
def test_shipped_graph_matches_torch_module(graph):
    checkpoint = make_graph_checkpoint(graph)
    predictor, model = Predictor(checkpoint, "cpu", precision="float32"), checkpoint.build_model()
    assert isinstance(predictor.backend, OnnxBackend), STALE_MESSAGE
    images = [
        make_image(*size, seed) for seed, size in enumerate([(1, 1), (9, 70), *[(67, 131)] * 3])
    ]
    for pixels, (raw, crisp) in zip(images, predictor.predict_maps(images), strict=True):
        assert_close(raw, model.predict_raw(to_tensor(pixels))[0, 0], err_msg=STALE_MESSAGE)
        assert_close(crisp, model(to_tensor(pixels))[0, 0], err_msg=STALE_MESSAGE)
    assert np.ptp(crisp) > 0.005  # A constant map would make the comparison trivial.

    if model.head:
        assert graph.tiling[1] == model.head.context, STALE_MESSAGE
    else:
        assert tuple(graph.tiling) == compute_tiling(model), STALE_MESSAGE
        parameters = inspect.signature(DETECTORS.load(graph.name)).parameters
        defaults = json.loads(json.dumps({name: p.default for name, p in parameters.items()}))
        shape_defaults = {"in_channels": 3, "num_classes": 1}
        assert shape_defaults | graph.defaults == shape_defaults | defaults, STALE_MESSAGE


def test_shipped_graphs_contain_no_weights_or_paths():
    for graph in list_shipped_graphs():
        contents = (GRAPH_DIRECTORY / graph.file).read_bytes()
        assert len(contents) < 100_000
        assert b".py" not in contents


@torch.no_grad()
def test_tiled_output_equals_torch():
    checkpoint, pixels = make_crisp_checkpoint(), make_image(392, 704)
    expected = checkpoint.build_model()(to_tensor(pixels))[0, 0]
    assert_close(Predictor(checkpoint, "cpu", tile=300)(pixels), expected)


@pytest.mark.parametrize(
    "recipe_keys", [{"task": "saliency"}, {"predict": {"scales": [0.6, 1, 1.5]}}]
)
@pytest.mark.parametrize("size", [(45, 70), (90, 900)])
def test_scales_and_downscaling_agree_with_torch(recipe_keys, size):
    checkpoint, pixels = make_checkpoint(head=False, **recipe_keys), make_image(*size)
    predictor = Predictor(checkpoint, "cpu")
    assert isinstance(predictor.backend, OnnxBackend)
    expected = predict_maps(
        checkpoint.build_model(), to_tensor(pixels), checkpoint.config.predict.scales
    )[1]
    assert_close(predictor(pixels), expected[0, 0], atol=1e-3)


@pytest.mark.parametrize(
    "recipe_keys",
    [
        {
            "detector": TINY_PIDINET | {"schedule": "baseline"}
        },  # The same weights, with other kernels.
        {"detector": {"name": "outline", "context": 64}},
        {"head": True},
    ],
)
def test_model_without_shipped_graph_uses_torch(recipe_keys, tmp_path):
    checkpoint = make_checkpoint(**{"head": False} | recipe_keys)
    checkpoint.save(path := tmp_path / "model.ckpt")
    predictor = edgekit.load(path, device="cpu")
    assert isinstance(predictor.backend, TorchBackend)
    assert np.array_equal(predictor(make_image()), Predictor(checkpoint, "cpu")(make_image()))


@pytest.mark.parametrize(
    "change",
    [
        {"detector.fusion.bias": torch.zeros(2)},
        {"detector.fusion.bias": [0.0]},
        {"detector.spare": torch.zeros(1)},
        {"spare": torch.zeros(1)},
    ],
)
def test_mismatched_weights_are_rejected(change, tmp_path):
    checkpoint = make_crisp_checkpoint()
    replace(checkpoint, weights=checkpoint.weights | change).save(path := tmp_path / "model.ckpt")
    with pytest.raises(EdgekitError, match="do not fit pidinet"):
        edgekit.load(path, device="cpu")


@pytest.mark.parametrize("name", ["detector.stages.1.1.depthwise.weight", "head.layers.0.weight"])
def test_nan_weights_are_rejected(name):
    checkpoint = make_crisp_checkpoint()
    checkpoint.weights[name].fill_(torch.nan)
    with pytest.raises(EdgekitError, match="NaN"):
        Predictor(checkpoint, "cpu")(make_image())


def test_predictor_is_picklable():
    predictor = Predictor(make_crisp_checkpoint(), "cpu")
    assert np.array_equal(
        pickle.loads(pickle.dumps(predictor))(make_image()), predictor(make_image())
    )


FORK_SCRIPT = """
import os, sys, numpy, edgekit
from edgekit._utils import parallel
parallel.count_compute_threads = lambda: 2
model, image = edgekit.load(device="cpu"), numpy.arange(2000, dtype="uint8").reshape(40, 50)
expected = model(image)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
import signal; signal.alarm(60)
assert (model(image) == expected).all()
model = edgekit.load(device="cpu")
assert (model(image) == expected).all()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_forked_child_can_use_and_replace_inherited_model():
    assert subprocess.run([sys.executable, "-c", FORK_SCRIPT]).returncode == 0


PREDICT_SCRIPT = """
import sys
from edgekit.cli import app
app(["predict", "image.png", "--out", "edges", "--device", "cpu"], standalone_mode=False)
print(*{"torch", "timm", "numba"} & set(sys.modules))
"""


def test_default_model_imports_no_torch_and_starts_no_telemetry(tmp_path):
    Image.fromarray(make_image()).save(tmp_path / "image.png")
    (home := tmp_path / "home").mkdir()
    # ONNX Runtime's telemetry would store an identifier in the home directory.
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    heavy_imports = subprocess.check_output(
        [sys.executable, "-c", PREDICT_SCRIPT], cwd=tmp_path, env=environment
    )
    assert heavy_imports.split() == []
    assert (tmp_path / "edges/image.png").exists()
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "expected"), [(["null", "nvme0"], False), (["nvidiactl"], True), (["kfd"], True)]
)
def test_torch_is_queried_if_gpu_device_file_exists(files, expected, tmp_path, monkeypatch):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    assert devices._may_have_gpu()  # torch is already imported.
    monkeypatch.delitem(sys.modules, "torch")
    assert devices._may_have_gpu() == expected


def test_prediction_falls_back_to_torch_without_onnx_runtime(monkeypatch):
    expected = edgekit.load(device="cpu", precision="float32")(make_image())
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    predictor = edgekit.load(device="cpu")
    assert isinstance(predictor.backend, TorchBackend)
    assert_close(predictor(make_image()), expected)
