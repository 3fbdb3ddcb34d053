"""End-to-end training on a user's directory, with masks, a sensor range and a drawn split."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import torch

import edgekit
from edgekit import EdgekitError
from edgekit.images import read_image
from edgekit.models.checkpoint import Checkpoint
from edgekit.training import DataModule, train
from tests.miniatures import make_texture, save_image
from tests.training.runs import assert_same_weights, load_weights, read_metric_rows, run_command

VALID_REGION = np.broadcast_to(np.arange(48) < 30, (48, 48))
FAST_OVERRIDES = [
    "data.crop=48",
    "data.batch_size=4",
    "trainer.max_steps=4",
    "trainer.accelerator=cpu",
]


def make_sensor_image(number):
    return make_texture(number).astype(np.uint16) * (2 + number % 3) + 500


def write_dataset(root, ignored_diagonal=0):
    (root / "images").mkdir(parents=True)
    for number in range(12):
        tifffile.imwrite(root / f"images/{number}.tif", make_sensor_image(number))
        lines = np.where(VALID_REGION, np.eye(48, k=number), np.eye(48, k=ignored_diagonal)).astype(
            bool
        )
        save_image(root / f"labels/{number}.png", lines)
    save_image(root / "fov.png", VALID_REGION)
    return [
        "data.name=folder",
        f"data.root={root}",
        "data.mask=fov.png",
        "data.tolerance=2px",
        *FAST_OVERRIDES,
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    return train("quickstart", write_dataset(root / "data"), root / "run")


def test_ignored_labels_affect_neither_weights_nor_scores(run, tmp_path):
    other = train(
        "quickstart", write_dataset(tmp_path / "data", ignored_diagonal=7), tmp_path / "run"
    )
    assert_same_weights(
        load_weights(run.folder / "best.ckpt"), load_weights(other.folder / "best.ckpt")
    )
    assert other.result.as_json() == run.result.as_json()
    assert run.result.as_json()["ignored_pixels"] == (~VALID_REGION).sum()


def test_validation_score_matches_test_command(run):
    scores = json.loads(
        run_command("test", run.folder / "best.ckpt", "data.report_split=val", "--json")
    )
    last = read_metric_rows(run.folder, "val/crisp/ods")[-1]
    assert scores["crisp"]["ods"] == pytest.approx(last["val/crisp/ods"], abs=0.01)


def test_checkpoint_and_scores_record_encoding_range_and_split(run):
    config = Checkpoint.open(run.folder / "best.ckpt").config
    scores = json.loads((run.folder / "scores.json").read_text())
    split = json.loads((run.folder / "split.json").read_text())
    assert config.seen.encoding == scores["encoding"] == {"kind": "binary", "invert": False}
    assert list(config.sensor_range) == scores["sensor_range"] == [500, 1520]
    assert {key: list(names) for key, names in config.seen.split.items()} == split
    model = edgekit.load(run.folder / "best.ckpt")
    assert np.array_equal(
        model.read(make_sensor_image(0)), read_image(make_sensor_image(0), (500, 1520))
    )
    assert model.read(make_sensor_image(0)).max() == 127


def test_single_val_image_keeps_last_checkpoint_as_best(run):
    assert_same_weights(
        load_weights(run.folder / "best.ckpt"), load_weights(run.folder / "last.ckpt")
    )


def test_fingerprint_restores_split_of_renamed_images(run, tmp_path):
    root = shutil.copytree(run.folder.parent / "data", tmp_path / "data")
    (root / "split.json").unlink()
    for path in root.glob("*/*"):
        path.rename(path.with_stem(f"new-{path.stem}"))
    arguments = "test", run.folder / "best.ckpt", f"data.root={root}", "--json"
    assert json.loads(run_command(*arguments))["crisp"] == run.result.as_json()["crisp"]

    names = [f"new-{number}" for number in range(12)]
    (root / "split.json").write_text(
        json.dumps({"train": names[:5], "val": names[5:6], "test": names[6:]})
    )
    with pytest.raises(EdgekitError, match="The model was trained on"):
        run_command(*arguments)
    for override in f"init={run.folder}/best.ckpt", f"distill.teacher={run.folder}/best.ckpt":
        data = DataModule.from_recipe(
            "quickstart", ["data.name=folder", f"data.root={root}", override]
        )
        with pytest.raises(EdgekitError, match=r"was trained on \d of the test images"):
            data.check()


def test_teacher_maps_are_nan_at_ignored_pixels(run, tmp_path):
    class RecordIgnoredFraction(edgekit.training.AttachHead):
        def on_train_batch_start(self, trainer, module, batch, index):
            super().on_train_batch_start(trainer, module, batch, index)
            ignored_fractions.append(batch["teacher_maps"].isnan().float().mean())

    ignored_fractions = []
    overrides = [*write_dataset(tmp_path / "data"), f"distill.teacher={run.folder}/best.ckpt"]
    student_run = train(
        "quickstart", overrides, tmp_path / "run", callbacks=[RecordIgnoredFraction()]
    )
    assert torch.stack(ignored_fractions).min() > 0.3
    assert all(
        row["loss/distill"] > 0 for row in read_metric_rows(student_run.folder, "loss/distill")
    )


def test_truncated_test_image_blocks_training_but_removal_allows_resume(tmp_path):
    overrides = write_dataset(tmp_path / "again")
    (tmp_path / "again/split.json").write_text(
        json.dumps({"train": list(range(8)), "val": [8, 9], "test": [10, 11]})
    )
    train("quickstart", overrides, tmp_path / "first")
    truncated = tmp_path / "again/images/11.tif"
    truncated.write_bytes(truncated.read_bytes()[:-200])
    with pytest.raises(EdgekitError, match=r"11\.tif: it is cut off"):
        train("quickstart", overrides, tmp_path / "second")
    assert not (tmp_path / "second").exists()
    truncated.unlink()
    (tmp_path / "again/labels/11.png").unlink()
    assert train("quickstart", overrides, tmp_path / "first", resume=True).result.names == ("10",)


def test_unsupported_crf_raises_before_training(tmp_path):
    with pytest.raises(EdgekitError, match="for saliency only"):
        train("quickstart", ["predict.crf=true"], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def write_wide_dataset(root, width):
    for number in range(6):
        save_image(
            root / f"images/{number}.png",
            np.kron(make_texture(number), np.ones((1, width // 48), np.uint8)),
        )
        save_image(root / f"labels/{number}.png", np.eye(48, width, k=number, dtype=bool))
    return ["data.name=folder", f"data.root={root}", *FAST_OVERRIDES, "trainer.max_steps=1"]


def test_tolerance_is_capped_for_large_images_unless_set(tmp_path, caplog):
    caplog.set_level("INFO", "edgekit")
    overrides = write_wide_dataset(tmp_path / "data", 2400)
    run = train("quickstart", overrides, tmp_path / "run")
    assert run.result.tolerance_pixels == [11, 11]
    assert "0.0075 up to 11px" in caplog.text
    assert "tolerance: 0.0075 up to 11px" in (run.folder / "recipe.yaml").read_text()
    resumed = train("quickstart", overrides, run.folder, resume=True)
    assert resumed.result.settings == run.result.settings

    assert (
        DataModule.from_recipe("quickstart", [*overrides, "data.tolerance=0.0075"]).tolerance
        == 0.0075
    )
    assert (
        DataModule.from_recipe("quickstart", write_wide_dataset(tmp_path / "small", 1440)).tolerance
        is None
    )


def test_resume_keeps_uncapped_tolerance(tmp_path, monkeypatch):
    overrides = write_wide_dataset(tmp_path / "data", 2400)
    with monkeypatch.context() as patch:
        patch.setattr("edgekit.config.tolerance.USER_DATA_MAX_RADIUS", 1000)
        train("quickstart", overrides, tmp_path / "run")
    run = train("quickstart", overrides, tmp_path / "run", resume=True)
    assert run.result.settings.tolerance == 0.0075


def test_latin_1_file_names_round_trip_through_run(tmp_path):
    overrides = write_dataset(tmp_path / "data")
    for path in (tmp_path / "data").glob("*/*"):
        path.rename(path.with_stem(os.fsdecode(b"caf\xe9") + path.stem))
    run = train("quickstart", overrides, tmp_path / "run")
    resumed = train("quickstart", overrides, run.folder, resume=True)
    (test_name,) = json.loads((tmp_path / "data/split.json").read_text())["test"]
    assert os.fsencode(test_name).startswith(b"caf\xe9")
    assert resumed.result.names == run.result.names == (test_name,)


def test_final_val_scores_exclude_images_trained_on_by_init(run, tmp_path):
    root = shutil.copytree(run.folder.parent / "data", tmp_path / "data")
    original = json.loads((root / "split.json").read_text())
    trained_name, *train_names = original["train"]
    split = {"train": train_names + original["test"], "val": [trained_name, *original["val"]]}
    (root / "split.json").write_text(json.dumps(split))
    overrides = ["data.name=folder", f"data.root={root}", f"init={run.folder}/best.ckpt"]
    result = train("quickstart", [*overrides, *FAST_OVERRIDES], tmp_path / "run").result
    assert (result.split, list(result.names)) == ("val", original["val"])
    assert result.as_json()["excluded_training_images"] == [trained_name]
