"""The mask task, from `default/finetune` to the scores."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

import edgekit
from edgekit.config.base import ComponentConfig
from edgekit.config.tasks import TASKS
from edgekit.data.module import DataModule
from edgekit.images import write_png
from edgekit.recipe import load_recipe
from edgekit.registry import LOSSES
from edgekit.training import DetectorModule, train
from tests.training.runs import TINY, run_command


def generate_crack(rng):
    """Return an RGB image (64, 64, 3) with a dark polyline, and the polyline's mask."""
    mask = np.zeros((64, 64), np.uint8)
    cv2.polylines(mask, [rng.integers(0, 64, (3, 2), np.int32)], False, 1, int(rng.integers(3, 7)))
    return (rng.integers(150, 220, (64, 64, 3)) - 120 * mask[..., None]).astype(np.uint8), mask


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("cracks"), np.random.default_rng(0)
    for split, count in ("train", 10), ("val", 3), ("test", 3):
        for index in range(count):
            image, mask = generate_crack(rng)
            write_png(root / f"images/{split}/{split}{index}.png", image)
            write_png(root / f"labels/{split}/{split}{index}.png", 255 * mask)
    return root


@pytest.fixture(scope="module")
def run_directory(data_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mask") / "run"
    overrides = ["task=mask", f"data.root={data_root}", "data.crop=64", "optimizer.lr=5e-3"]
    train("default/finetune", [*overrides, "trainer.max_steps=40"], directory, accelerator="cpu")
    return directory


def read_test_masks(directory):
    return np.array([Image.open(directory / f"test{index}.png") for index in range(3)]) > 0


def test_labels_are_not_thinned(data_root):
    data = DataModule.from_recipe("default/finetune", ["task=mask", f"data.root={data_root}"])
    actual = [source.read().labels[0] for source in data.dataset.sources("test")]
    np.testing.assert_array_equal(actual, read_test_masks(data_root / "labels/test"))


def test_scores_use_stored_threshold(run_directory, data_root, tmp_path):
    checkpoint = run_directory / "best.ckpt"
    config = edgekit.load(checkpoint).config
    scores = json.loads((run_directory / "scores.json").read_text())
    assert config.head is None
    assert scores["threshold"] == config.threshold
    assert scores["dice"] > 0.8

    images = data_root / "images/test"
    run_command("predict", images, "--model", checkpoint, "--out", tmp_path, "--binary")
    labels, masks = read_test_masks(data_root / "labels/test"), read_test_masks(tmp_path)
    assert scores["dice"] == pytest.approx(f1_score(labels.ravel(), masks.ravel()))


def test_test_command_equals_eval_at_same_threshold(run_directory, data_root, tmp_path):
    checkpoint, options = run_directory / "best.ckpt", ("--threshold", 0.3, "--json")
    run_command("predict", data_root / "images/test", "--model", checkpoint, "--out", tmp_path)
    labels = data_root / "labels/test"
    expected = json.loads(run_command("eval", tmp_path, labels, "--task", "mask", *options))
    actual = json.loads(run_command("test", checkpoint, *options))
    for key in "threshold", "dice", "iou", "cl_dice", "auc", "component_error":
        assert actual[key] == expected[key]


def test_image_has_same_mask_inside_mosaic(run_directory):
    model, rng = edgekit.load(run_directory / "best.ckpt"), np.random.default_rng(1)
    image = np.hstack([generate_crack(rng)[0] for _ in range(2)])
    expected = model(image) >= 0.5
    actual = model(np.tile(image, (1, 12, 1)))[:, 640:768] >= 0.5
    assert f1_score(expected.ravel(), actual.ravel()) > 0.95


def test_requested_head_is_rejected():
    assert load_recipe("quickstart", ["task=mask"]).matched is None
    with pytest.raises(edgekit.EdgekitError, match="matched=null"):
        DetectorModule.from_recipe("quickstart", ["task=mask", "matched.start=0"])


@pytest.mark.parametrize(
    "recipe",
    ["quickstart", "quickstart/gearnet-edge", "quickstart/ranked", "default/finetune"],
)
def test_detectors_default_to_task_loss(recipe):
    module = DetectorModule.from_recipe(recipe, ["task=mask"], pretrained=False)
    expected = ComponentConfig(name=TASKS["mask"].loss).build(LOSSES)
    assert module.model.detector.default_loss("mask") == expected


@pytest.mark.parametrize("loss", ["cl_dice", "skeleton_recall"])
def test_losses_train_by_name(loss, tmp_path):
    overrides = [*TINY, "task=mask", f"loss.name={loss}", "trainer.max_epochs=1"]
    assert 0 <= train("quickstart", overrides, tmp_path).result.as_json()["auc"] <= 1
