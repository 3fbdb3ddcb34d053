"""Saving and reading model files."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from edgekit import Detector, EdgekitError, load
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.migrations import CHECKPOINT_FORMAT
from edgekit.models.model import Model
from tests.inference.toys import make_checkpoint, make_image


def make_training_state():
    saved = make_checkpoint()
    weights = {f"model.{name}": value for name, value in saved.weights.items()}
    return {
        "edgekit_format": CHECKPOINT_FORMAT,
        "model": saved.config.to_dict(),
        "state_dict": weights,
    }


@pytest.fixture
def path(tmp_path):
    make_checkpoint().save(tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


def test_save_and_open_round_trip(path):
    opened, saved = Checkpoint.open(path), make_checkpoint()
    assert opened.config == saved.config
    torch.testing.assert_close(opened.build_model().state_dict(), saved.weights)
    assert opened.build_model().is_crisp


@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.999])
def test_truncated_file_is_rejected(path, fraction):
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(EdgekitError, match=r"model\.ckpt is truncated"):
        load(path)


def test_corrupt_weights_fail_checksum(path):
    contents = bytearray(path.read_bytes())
    largest = max(make_checkpoint().weights.values(), key=torch.numel)
    contents[contents.index(largest.numpy().tobytes()) + 2] ^= 0xFF
    path.write_bytes(contents)
    with pytest.raises(EdgekitError, match=r"model\.ckpt is truncated or corrupt"):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["state_dict"], "not an edgekit checkpoint"),
        (lambda state: torch.zeros(3), "not an edgekit checkpoint"),
        (lambda state: state | {"state_dict": [1]}, "not an edgekit checkpoint"),
        (lambda state: state | {"edgekit_format": torch.ones(2)}, "not an edgekit checkpoint"),
        (lambda state: {"edgekit_format": CHECKPOINT_FORMAT + 1}, "newer.*Upgrade"),
        (lambda state: state | {"model": 3}, r"model\.ckpt.*mapping"),
        (lambda state: state | {"model": {"detector": {"name": "os.system"}}}, "No detector"),
        (lambda state: state | {"model": {"detector": {"name": "pidinet"}}}, "do not fit pidinet"),
        (lambda state: state | {"state_dict": {}}, "do not fit pidinet"),
    ],
)
def test_invalid_contents_are_rejected_with_cause(path, change, message):
    torch.save(change(make_training_state()), path)
    with pytest.raises(EdgekitError, match=message):
        load(path)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    "save", [torch.save, lambda data, path: path.write_bytes(pickle.dumps(data))]
)
def test_pickled_code_is_not_executed(path, save):
    marker_path = path.with_name("ran")

    class FileCreator:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    save(make_training_state() | {"extra": FileCreator()}, path)
    with pytest.raises(EdgekitError, match="Python objects"):
        load(path)
    assert not marker_path.exists()


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(EdgekitError, match=r"gone\.ckpt is neither"):
        load(tmp_path / "gone.ckpt")


def test_nan_weights_raise_on_prediction(path):
    checkpoint = make_checkpoint()
    checkpoint.weights["head.layers.0.weight"].fill_(torch.nan)
    checkpoint.save(path)
    with pytest.raises(EdgekitError, match="NaN"):
        load(path)(make_image())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.crop=64", "Only keys under"),
        ("detector.sise=tiny", "Did you mean 'size'"),
        ("detector.size=small", "do not fit"),
        ("predict", "not KEY=VALUE"),
    ],
)
def test_invalid_overrides_are_rejected(path, override, message):
    with pytest.raises(EdgekitError, match=message):
        load(path, overrides=[override])


def test_file_is_safetensors_with_explicit_defaults(path):
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(make_checkpoint().weights))
    with safetensors.safe_open(path, "np") as file:
        record = json.loads(file.metadata()["edgekit"])
    assert record["edgekit_format"] == 3
    assert record["model"]["detector"]["schedule"] == "carv4"
    assert record["model"]["package"] == "edgekit-vision"


def test_invalid_stored_recipe_does_not_affect_prediction(path):
    expected = load(path)(make_image())
    replace(make_checkpoint(), recipe={"trainer": {"from_the_future": 1}, "loss": 3}).save(path)
    assert (load(path)(make_image()) == expected).all()


def test_missing_plugin_error_names_package(path):
    saved = make_checkpoint()
    changes = {
        "detector": saved.config.detector.model_copy(update={"name": "x"}),
        "package": "x-net",
    }
    replace(saved, config=saved.config.model_copy(update=changes)).save(path)
    with pytest.raises(EdgekitError, match="Install x-net"):
        load(path)


class DetectorWithExtraState(Detector):
    def __init__(self, width: int = 2, activation=torch.nn.ReLU, limit: int = None):  # noqa: RUF013
        super().__init__()
        self.layer, self.metadata = torch.nn.Conv2d(3, width, 1), {}
        self.register_buffer("bfloat16_buffer", torch.rand(3).bfloat16())

    def forward(self, images):
        return self.layer(images)[:, :1]

    def get_extra_state(self):
        return self.metadata

    def set_extra_state(self, state):
        self.metadata = state


def test_unregistered_class_round_trips_with_extra_state(path):
    model = Model(DetectorWithExtraState(5))
    model.detector.metadata = {"seen": [1, 2]}
    Checkpoint(model.get_config(), model.state_dict()).save(path)
    detector = Checkpoint.open(path).build_model().detector
    assert (detector.layer.out_channels, detector.metadata) == (5, {"seen": [1, 2]})
    assert torch.equal(detector.bfloat16_buffer, model.detector.bfloat16_buffer)

    with pytest.raises(EdgekitError, match="'activation' is a Python object"):
        Model(DetectorWithExtraState(activation=torch.nn.GELU)).get_config()


def test_module_named_by_checkpoint_is_not_imported(path):
    torch.save(make_training_state() | {"model": {"detector": {"name": "this:Zen"}}}, path)
    with pytest.raises(EdgekitError, match="no package registers"):
        load(path)


def test_digest_depends_only_on_weights(path):
    checkpoint = make_checkpoint()
    digest = checkpoint.compute_digest()
    torch.save(make_training_state(), lightning_path := path.with_name("last.ckpt"))
    channels_last = checkpoint.build_model().to(memory_format=torch.channels_last).state_dict()
    assert Checkpoint.open(path).compute_digest() == digest
    assert Checkpoint.open(lightning_path).compute_digest() == digest
    assert replace(checkpoint, weights=channels_last).compute_digest() == digest
    assert checkpoint.with_config(threshold=0.3).compute_digest() == digest

    zeros = torch.zeros(4)
    variants = [
        {"a": zeros},
        {"b": zeros},
        {"a": zeros + 1},
        {"a": zeros.int()},
        {"a": zeros[None]},
    ]
    assert len({replace(checkpoint, weights=weights).compute_digest() for weights in variants}) == 5
