"""Training, testing, predicting and exporting a model with several classes."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import edgekit
from edgekit.batch import Batch
from edgekit.cli import app
from edgekit.detectors.pidinet import PiDiNet
from edgekit.errors import EdgekitError
from edgekit.geometry import segment_regions
from edgekit.inference.calibration import choose_region_level
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import apply_model_overrides, load_recipe
from edgekit.training import DataModule, DetectorModule, train
from edgekit.training.initialization import adapt_class_weights
from edgekit.training.objective import MAX_HEAD_CLASSES, _select_head_classes
from tests.miniatures import make_texture, save_image

CLASS_NAMES = ("dark", "bright", "absent")
FREEZE_OVERRIDES = "freeze_detector=true", "matched.start=0"


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for seed, split in enumerate(["train"] * 3 + ["val"] * 2 + ["test"] * 2):
        texture = make_texture(seed, 160)[:40, :48]
        class_ids = np.uint8([5, 0, 2])[np.digitize(texture, np.quantile(texture, [0.3, 0.7]))]
        image = np.uint8([128, 0, 230, 0, 0, 20])[class_ids]
        save_image(root / f"images/{split}/{seed}.png", np.dstack([image] * 3))
        save_image(root / f"labels/{split}/{seed}.png", class_ids)
    return root


@pytest.fixture(scope="module", params=["edge", "mask"])
def run(request, data_root, tmp_path_factory):
    overrides = [
        f"task={request.param}",
        f"data.root={data_root}",
        "data.class_names={5: dark, 2: bright, 9: absent}",
        "data={from_masks: true, crop: 32, batch_size: 2, repeat: 2, detect_overlaps: false}",
        "trainer={max_steps: 3, accelerator: cpu}",
    ]
    return train("default/finetune", overrides, tmp_path_factory.mktemp("run"))


def test_run_stores_and_logs_each_class(run):
    model = edgekit.load(run.folder / "best.ckpt")
    assert model.class_names == CLASS_NAMES
    dark, bright, absent = model.config.class_thresholds
    assert absent is None
    assert model.threshold == pytest.approx((dark, bright, (dark + bright) / 2))
    scores = json.loads((run.folder / "scores.json").read_text())
    assert [name for name, entry in scores["classes"].items() if entry] == ["dark", "bright"]
    columns = next(csv.reader((run.folder / "metrics.csv").read_text().splitlines()))
    assert f"val/standard/{run.result.settings.primary_metric}/bright" in columns


def test_predict_then_eval_equals_test(run, data_root, tmp_path):
    checkpoint, task = run.folder / "best.ckpt", run.result.settings.task
    run_command("predict", data_root / "images/test", "--model", checkpoint, "--out", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *("class_001", "class_002", "class_003", "classes.json")
    ]
    options = ["--protocol", "crisp", "--encoding", "regions=outline"] if task == "edge" else []
    output = run_command(
        "eval", tmp_path, data_root / "labels/test", "--task", task, "--json", *options
    )
    expected = evaluate_checkpoint(Checkpoint.open(checkpoint), threshold=None if options else 0.5)
    for name in CLASS_NAMES[:2]:
        actual_scores = json.loads(output)["classes"][name]
        expected_scores = expected.as_json()["classes"][name]
        assert actual_scores.get("crisp", actual_scores) == pytest.approx(
            expected_scores.get("crisp", expected_scores), abs=1e-3
        )


@pytest.mark.parametrize("run", ["edge"], indirect=True)
def test_regions_and_examples_use_all_classes(run, data_root, tmp_path):
    image, checkpoint = data_root / "images/test/5.png", run.folder / "best.ckpt"
    level = choose_region_level(Checkpoint.open(checkpoint)).level
    model = edgekit.load(checkpoint)
    expected = segment_regions(model(image, raw=True).max(axis=0), level)
    np.testing.assert_array_equal(model.segment_regions(image, level), expected)
    run_command(
        "predict", image, "--model", checkpoint, "--out", tmp_path, "--regions", "--level", level
    )
    np.testing.assert_array_equal(Image.open(tmp_path / "5.png"), expected)
    options = "--images", image.parent, "--labels", data_root / "labels/test"
    run_command("compare", run.folder, "--show", 5, *options, "--out", tmp_path / "paper")
    assert Image.open(tmp_path / "paper/examples.png").width == 3 * (5 * 48 + 4) + 4


def test_outputs_use_threshold_of_each_class(run, data_root, tmp_path):
    image = data_root / "images/test/5.png"
    stored = Checkpoint.open(run.folder / "best.ckpt")
    stored.with_config(class_thresholds=(0.01, 1.0, 0.1)).save(path := tmp_path / "model.ckpt")
    model = edgekit.load(path)
    expected = np.round(model(image) * 255) / 255 >= np.reshape([0.01, 1.0, 0.1], (3, 1, 1))
    np.testing.assert_array_equal(model(image, threshold=model.threshold), expected)
    for option in "--binary", "--format=json", "--format=csv", "--overlay":
        run_command("predict", image, "--model", path, "--out", tmp_path / "out", option)
    written = [np.array(Image.open(path)) for path in sorted(tmp_path.glob("out/class_*/5.png"))]
    np.testing.assert_array_equal(written, expected * 255)
    assert Image.open(tmp_path / "out/5.png").mode == "RGB"

    polylines, graphs = model.trace(image), model.extract_graph(image)
    assert tuple(polylines) == tuple(graphs) == CLASS_NAMES
    assert not polylines["bright"]
    document = json.loads((tmp_path / "out/class_001/5.json").read_text())
    assert len(document["polylines"]) == len(polylines["dark"])
    with pytest.raises(EdgekitError, match="2 values"):
        model(image, threshold=[0.5, 0.5])


def test_other_classes_are_rejected(run, data_root, tmp_path):
    stored = Checkpoint.open(run.folder / "best.ckpt")
    overrides = ["data.class_names={2: bright, 5: dark}"]
    with pytest.raises(EdgekitError, match="data set has the classes bright, dark"):
        evaluate_checkpoint(apply_model_overrides(stored, overrides, "data"))
    arguments = "predict", data_root / "images/test/5.png", "--out", tmp_path / "out", "--model"
    run_command(*arguments, run.folder / "best.ckpt")
    stored.with_config(class_names=("a", "b", "c")).save(tmp_path / "other.ckpt")
    with pytest.raises(EdgekitError, match="would be mixed"):
        run_command(*arguments, tmp_path / "other.ckpt")


@pytest.fixture
def model_path(tmp_path):
    """A model with two classes, whose training images had 12 bits."""
    module = DetectorModule(PiDiNet("tiny", num_classes=2), class_names=CLASS_NAMES[:2])
    module.metadata.sensor_range = 0, 4095
    module.save(tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize("overrides", [["distill.teacher={}"], ["init={}", *FREEZE_OVERRIDES]])
def test_cached_maps_must_have_order_of_data_classes(model_path, data_root, overrides):
    def check_data(class_names):
        data = f"data={{name: folder, root: {data_root}, from_masks: true, detect_overlaps: false}}"
        settings = [override.format(model_path) for override in overrides]
        DataModule.from_recipe("quickstart", [*settings, data, class_names]).check()

    check_data("data.class_names={5: dark, 2: bright}")
    with pytest.raises(EdgekitError, match="dark, bright, but the data set has the classes bright"):
        check_data("data.class_names={2: bright, 5: dark}")


def test_frozen_detector_sets_sensor_range(model_path, data_root):
    data = f"data={{name: folder, root: {data_root}, class_names: {{5: dark, 2: bright}}}}"
    overrides = [f"init={model_path}", *FREEZE_OVERRIDES, data, "data.from_masks=true"]
    assert DataModule.from_recipe("quickstart", overrides).sensor_range == (0, 4095)


def test_recipe_with_classes_round_trips_for_resuming(run):
    recipe = load_recipe(run.folder / "recipe.yaml")
    module = DetectorModule.from_recipe(recipe)
    module.load_state_dict(torch.load(run.folder / "last.ckpt")["state_dict"])
    assert module.get_config().class_names == CLASS_NAMES
    assert len(module.get_config().class_thresholds) == 3
    assert recipe.to_dict()["data"] == Checkpoint.open(run.folder / "last.ckpt").recipe["data"]


def test_every_class_starts_with_output_of_single_class_model():
    source, detector = PiDiNet("tiny").eval(), PiDiNet("tiny", num_classes=3).eval()
    for parameter in source.fusion.parameters():
        torch.nn.init.normal_(parameter)
    detector.load_state_dict(adapt_class_weights(source, detector))
    images = torch.rand(1, 3, 16, 16)
    torch.testing.assert_close(detector(images), source(images).expand(-1, 3, -1, -1))


def test_head_trains_on_per_class_labels():
    labels = torch.zeros(2, 9, 1, 4, 9, dtype=torch.bool)
    for image_index, class_index in (0, 1), (0, 8), (1, 5):
        labels[image_index, class_index, :, :, class_index] = True
    batch = Batch(torch.zeros(2, 3, 4, 9), labels, torch.ones(2, dtype=int), labels[:, 0] | True)
    raw, selected = _select_head_classes(labels[:, :, 0].float(), batch.pack_labels(), 0)
    assert raw.shape[1] == MAX_HEAD_CLASSES
    assert raw.sum() == labels.sum()
    for index in range(2):
        np.testing.assert_array_equal(selected.unpack_image(index)[0][:, 0], raw[index])


def test_head_classes_depend_only_on_step_and_crop():
    labels = torch.rand(4, 9, 1, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.3

    def select_classes(crops, step):
        batch = Batch(crops[:, 0], crops, torch.ones(len(crops), dtype=int), crops[:, 0] | True)
        class_indices = torch.arange(9).view(1, 9, 1, 1).expand(len(crops), 9, 8, 8)
        return _select_head_classes(class_indices, batch.pack_labels(), step)[0][..., 0, 0]

    expected = select_classes(labels, 5)
    assert torch.equal(torch.cat([select_classes(x, 5) for x in labels.split(2)]), expected)
    assert len(expected.unique(dim=0)) == len(labels)
    assert len(torch.cat([select_classes(labels[:1], step) for step in range(20)]).unique()) == 9


def test_frozen_detector_reports_omitted_augmentation(model_path, data_root, caplog):
    data = f"data={{name: folder, root: {data_root}, class_names: {{5: dark, 2: bright}}}}"
    overrides = [f"init={model_path}", *FREEZE_OVERRIDES, data, "data.from_masks=true"]
    overrides += ["data={crop: 32, batch_size: 2, workers: 0, detect_overlaps: false}"]
    overrides += ["data.augment={rotate: 30, colour: 0.2}", "detector.light=false"]
    with caplog.at_level("INFO", "edgekit"):
        DataModule.from_recipe("quickstart", overrides).check()
    assert "`data.augment` omits: colour, rotate." in caplog.text
