import sys

import cv2
import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

import edgekit
from edgekit import EdgekitError
from edgekit.cli import app
from edgekit.inference.export import export_checkpoint, to_onnx
from edgekit.inference.predictor import Predictor
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import apply_model_overrides
from edgekit.registry import get_class_path
from tests.inference.toys import (
    TINY_PIDINET,
    StridedDetector,
    build_model_with_head,
    make_checkpoint,
    make_image,
)

SWIN = {"name": "ranked", "width": 8, "window": 64, "overlap": 8}


def make_small_checkpoint(**options):
    """For tests of the pipeline around the detector, whose layers dominate an export's time."""
    return make_checkpoint({"name": get_class_path(StridedDetector)}, **options)


def assert_graph_matches(path, predictor, sizes, raw=False):
    session = onnxruntime.InferenceSession(
        path.read_bytes()
    )  # From bytes, so it has no external data.
    for index, size in enumerate(sizes):
        images = np.stack([make_image(*size, seed) for seed in range(1 + index % 3)])
        (actual,) = session.run(None, {"images": images.transpose(0, 3, 1, 2) / np.float32(255)})
        expected = np.stack(list(predictor.many(images, raw=raw)))[:, None]
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)
    if not cv2.__version__.startswith("4."):  # OpenCV 4 needs a fixed shape.
        network = cv2.dnn.readNetFromONNX(str(path))
        network.setInput(cv2.dnn.blobFromImages(list(images), 1 / 255))
        np.testing.assert_allclose(network.forward(), expected, atol=1e-3, rtol=0)
    assert np.ptp(expected) > 0.02  # A constant map would make the comparison trivial.


@pytest.mark.parametrize(
    "detector", [TINY_PIDINET | {"light": False}, {"name": "outline"}, {"name": "gearnet"}, SWIN]
)
def test_built_in_detectors_export_with_dynamic_size(detector, tmp_path):
    checkpoint = make_checkpoint(detector)
    export_checkpoint(checkpoint, path := tmp_path / "model.onnx")
    assert_graph_matches(path, Predictor(checkpoint), [(1, 1), (9, 70), (64, 32), (67, 131)])


def test_saliency_export_includes_downscaling_and_scales(tmp_path):
    checkpoint = make_small_checkpoint(head=False, task="saliency", predict={"scales": [0.5, 1]})
    export_checkpoint(checkpoint, path := tmp_path / "model.onnx")
    assert_graph_matches(path, Predictor(checkpoint), [(1, 1), (67, 131), (700, 333), (170, 1501)])


def test_export_command_applies_raw_and_overrides(tmp_path):
    make_small_checkpoint().save(model := tmp_path / "model.ckpt")
    path, scales = tmp_path / "new" / "model.onnx", "predict.scales=[1,1.5]"
    arguments = ["export", str(model), "--out", str(path), "--raw", "--set", scales]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert_graph_matches(
        path,
        Predictor(apply_model_overrides(make_small_checkpoint(), [scales])),
        [(33, 20)],
        raw=True,
    )

    with pytest.raises(EdgekitError, match=r"ends in \.onnx"):
        app(["export", str(model), "--out", str(model)], standalone_mode=False)


class BranchingDetector(StridedDetector):
    def forward(self, images):
        return super().forward(images) * (1 if images.shape[-2] > 50 else -1)


class UnexportableDetector(StridedDetector):
    exportable = False


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (UnexportableDetector, "exportable = False"),
        (BranchingDetector, "does not match torch|dynamic size"),
    ],
)
def test_unexportable_detector_is_rejected(detector, message):
    with pytest.raises(EdgekitError, match=message):
        to_onnx(build_model_with_head(detector()))


def test_export_with_crf_is_rejected(tmp_path):
    with pytest.raises(EdgekitError, match=r"predict\.crf=false"):
        export_checkpoint(
            make_checkpoint(head=False, task="saliency", predict={"crf": True}), tmp_path / "a.onnx"
        )


def test_export_replaces_only_unmodified_export(tmp_path):
    make_small_checkpoint(head=False).save(model := tmp_path / "model.ckpt")
    (path := tmp_path / "model.onnx").write_bytes(b"the user's file")
    arguments = ["export", str(model), "--out", str(path), "--shape", "8x8"]
    with pytest.raises(EdgekitError, match="--overwrite"):
        app(arguments, standalone_mode=False)
    assert path.read_bytes() == b"the user's file"

    app([*arguments, "--overwrite"], standalone_mode=False)
    app([*arguments[:-1], "16x8"], standalone_mode=False)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [1, 3, 16, 8]
    path.write_bytes(edited := path.read_bytes() + b"edit")
    with pytest.raises(EdgekitError, match="--overwrite"):
        app(arguments, standalone_mode=False)
    assert path.read_bytes() == edited


def test_export_contains_no_paths_or_file_names(tmp_path):
    model = build_model_with_head(StridedDetector())
    config = model.get_config(
        seen={"split": {"train": ["private_patient"]}},
        trained_on=["unknown data (imported from private_weights.pth)"],
    )
    checkpoint = Checkpoint(config, model.state_dict(), {"data": {"root": "/private/images"}})
    export_checkpoint(checkpoint, path := tmp_path / "model.onnx")
    for text in b"private", b".py", b"site-packages", bytes(tmp_path):
        assert text not in path.read_bytes()
    assert edgekit.load(path).trained_on == ("unknown data",)


def test_without_onnx_runtime_export_warns_and_load_fails(tmp_path, monkeypatch, caplog):
    model, path = build_model_with_head(StridedDetector()), tmp_path / "model.onnx"
    checkpoint = Checkpoint(model.get_config(), model.state_dict())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        export_checkpoint(checkpoint, path)
        with pytest.raises(EdgekitError, match="requires the package onnxruntime"):
            edgekit.load(path)
    assert "was not verified" in caplog.text
    assert_graph_matches(path, Predictor(checkpoint), [(33, 47)])
