"""Exported files in other runtimes, and loaded by edgekit."""

import subprocess
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from skimage import data

import edgekit
from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.inference.export import export_checkpoint
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from tests.inference.toys import make_checkpoint, make_image
from tests.scenes import (
    compute_rms_distance,
    find_pixel_coordinates,
    make_disc_distance,
    render_scene,
)

IMAGE = data.astronaut()[60:157, 150:280]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    for name, options in ("dynamic", []), ("fixed", ["--shape", "2x97x130"]):
        app(
            ["export", "default", "--out", f"{directory}/{name}.onnx", *options],
            standalone_mode=False,
        )
    return {name: directory / f"{name}.onnx" for name in ("dynamic", "fixed")}


def test_metadata_describes_input_task_and_threshold(exports):
    session = onnxruntime.InferenceSession(exports["fixed"])
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["task"], float(metadata["threshold"])) == ("edge", edgekit.load().threshold)
    assert (metadata["working_size"], metadata["edgekit_version"]) == ("393", edgekit.__version__)
    assert metadata["input"].startswith("RGB")
    assert session.get_inputs()[0].shape == [2, 3, 97, 130]


@pytest.mark.parametrize("shape_mode", ["fixed", "dynamic"])
def test_opencv_agrees_with_onnx_runtime(exports, shape_mode):
    if shape_mode == "dynamic" and cv2.__version__.startswith("4."):
        pytest.skip("OpenCV 4 needs a fixed shape")
    blob = cv2.dnn.blobFromImages([IMAGE, IMAGE[::-1].copy()], 1 / 255)
    network = cv2.dnn.readNetFromONNX(str(exports[shape_mode]))
    network.setInput(blob)
    (expected,) = onnxruntime.InferenceSession(exports[shape_mode]).run(None, {"images": blob})
    np.testing.assert_allclose(network.forward(), expected, atol=1e-3)
    assert expected.max() > 0.5


@pytest.mark.parametrize("shape_mode", ["fixed", "dynamic"])
def test_loaded_export_matches_checkpoint(exports, shape_mode):
    model, reference = edgekit.load(exports[shape_mode]), edgekit.load(precision="float32")
    assert model.threshold == reference.threshold
    for edges in model.many([IMAGE] * 3, nms=True):
        np.testing.assert_allclose(edges, reference(IMAGE), atol=1e-3)
    for size in (70, 80), (150, 200), (1000, 1000):
        edge = make_disc_distance(size[1] / 2, size[0] / 2, size[0] / 3)
        lines = model.lines(render_scene(edge, size))
        assert lines.sum() > 1.8 * size[0]
        assert compute_rms_distance(edge, find_pixel_coordinates(lines)) < 1.2


def test_tiled_export_equals_untiled_checkpoint(exports):
    wide_image = np.tile(IMAGE, (1, 9, 1))
    tiled = edgekit.load(exports["dynamic"], tile=256)(wide_image)
    np.testing.assert_allclose(tiled, edgekit.load(precision="float32")(wide_image), atol=1e-3)


def test_loading_export_does_not_import_torch(exports):
    code = f"""import sys, numpy, edgekit
assert edgekit.load({str(exports["dynamic"])!r}).lines(numpy.tri(64, dtype=bool)).any()
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fixed_shape_saliency_export_resizes_input(tmp_path):
    checkpoint = make_checkpoint(task="saliency", head=False)
    export_checkpoint(checkpoint, path := tmp_path / "model.onnx", shape=(24, 31))
    np.testing.assert_allclose(
        edgekit.load(path)(make_image()), Predictor(checkpoint)(make_image()), atol=1e-3
    )
    assert edgekit.load(path)(make_image(90, 50)).shape == (90, 50)


def test_unsupported_operations_are_rejected(exports, tmp_path):
    path, stripped = exports["dynamic"], onnx.load(exports["dynamic"])
    del stripped.metadata_props[:]
    onnx.save(stripped, tmp_path / "bare.onnx")
    (tmp_path / "truncated.onnx").write_bytes(path.read_bytes()[:9999])
    for operation, message in [
        (lambda: edgekit.load(path)(IMAGE, raw=True), "with --raw"),
        (lambda: Checkpoint.open(path), "can only predict"),
        (lambda: edgekit.load(path).module(), "no torch module"),
        (lambda: edgekit.load(path, scales=[2]), "Export it again"),
        (lambda: edgekit.load(exports["fixed"], tile=128), "--tile 128 cannot apply"),
        (lambda: edgekit.load(path, device="cuda"), "on the CPU"),
        (lambda: edgekit.load(tmp_path / "bare.onnx"), "edgekit export"),
        (lambda: edgekit.load(tmp_path / "truncated.onnx"), "damaged"),
        (
            lambda: export_checkpoint(make_checkpoint(), tmp_path / "a.onnx", shape=[0, 5]),
            "height and a width",
        ),
    ]:
        with pytest.raises(EdgekitError, match=message):
            operation()
