"""Runs and exports that earlier releases stored in checkpoint formats 1 and 2."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback
from PIL import Image

import edgekit
from edgekit.images import quantize
from edgekit.io.yaml import parse_yaml
from edgekit.models import migrations
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.model import Model
from edgekit.models.torch_files import read_training_state
from edgekit.recipe import Recipe, load_recipe
from tests.inference.toys import make_checkpoint, make_image, randomize_weights, to_tensor
from tests.training.runs import (
    assert_same_weights,
    load_weights,
    read_metric_rows,
    run_command,
    train_tiny,
)

EXPECTED_MARGINS = {"format-1": 0, "format-2": 2}


@pytest.fixture(params=list(EXPECTED_MARGINS))
def stored_directory(shared_data, request):
    return shared_data.parent / request.param


def assert_predicts_expected_map(model_path, stored_directory):
    (expected_path,) = (stored_directory / "expected").iterdir()
    actual = quantize(edgekit.load(model_path)(stored_directory / expected_path.name))
    assert abs(actual - np.asarray(Image.open(expected_path), int)).max() <= 1


def read_saved_recipe(run_directory):
    return Recipe.from_dict(read_training_state(run_directory / "last.ckpt")["recipe"])


def test_stored_model_predicts_within_one_gray_level(stored_directory):
    assert_predicts_expected_map(stored_directory / "finished/best.ckpt", stored_directory)
    config = Checkpoint.open(stored_directory / "finished/best.ckpt").config
    assert (config.in_channels, config.num_classes) == (3, 1)


def test_stored_export_predicts_within_one_gray_level(shared_data):
    pytest.importorskip("onnxruntime")
    stored_directory = shared_data.parent / "format-2"
    assert_predicts_expected_map(stored_directory / "model.onnx", stored_directory)


def test_stored_scores_are_compared_and_reproduced(stored_directory):
    run_directory = stored_directory / "finished"
    expected = json.loads((run_directory / "scores.json").read_text())["crisp"]["ods"]
    assert f"{expected:.4f}" in run_command("compare", run_directory)
    scores = json.loads(run_command("test", run_directory / "best.ckpt", "--json"))
    assert scores["crisp"]["ods"] == pytest.approx(expected, abs=1e-3)


def test_stored_model_initializes_run(stored_directory, tmp_path):
    init = stored_directory / "finished/best.ckpt"
    run = train_tiny(tmp_path, f"init={init}", "trainer.max_steps=2")
    (stored_dataset,) = edgekit.load(init).trained_on
    assert stored_dataset.startswith("shapes")
    assert edgekit.load(run.folder / "best.ckpt").trained_on[1:] == (stored_dataset,)


def test_stopped_run_resumes_to_score_of_finished_run(stored_directory, tmp_path):
    run_directory = tmp_path / "run"
    shutil.copytree(stored_directory / "stopped", run_directory, copy_function=shutil.copyfile)
    run_directory.chmod(0o755)
    run_command("train", run_directory / "recipe.yaml", "--out", run_directory, "--resume")

    actual = read_metric_rows(run_directory, "val/crisp/ods")
    expected = read_metric_rows(stored_directory / "finished", "val/crisp/ods")
    assert [row["step"] for row in actual] == [row["step"] for row in expected] == [16, 32, 48, 60]
    assert actual[-1]["val/crisp/ods"] == pytest.approx(expected[-1]["val/crisp/ods"], abs=0.01)
    head = Checkpoint.open(run_directory / "last.ckpt").config.head
    assert head.margin == EXPECTED_MARGINS[stored_directory.name]


def test_keys_missing_from_stored_recipe_get_values_of_release(stored_directory):
    """This fails if a default changes without an entry in `migrations._LEGACY_DEFAULTS`."""
    recipe = read_saved_recipe(stored_directory / "stopped")
    matched, data, augment = recipe.matched, recipe.data, recipe.data.augment
    assert matched.margin == EXPECTED_MARGINS[stored_directory.name]
    assert (matched.separable, matched.beta, matched.schedule) == (False, None, "own")
    assert (matched.distance, matched.skip_rescaled) == ("manhattan", False)
    assert (augment.rim, augment.label_offset, augment.ignore_border) == (0, (0, 0), 0)
    assert (data.drop_leaks, recipe.optimizer.fused) == (False, False)
    assert data.whole_scenes is (False if stored_directory.name == "format-1" else None)


def test_resuming_restores_former_default_unless_recipe_states_key(shared_data):
    run_directory = shared_data.parent / "format-1/stopped"
    saved_recipe = read_saved_recipe(run_directory)
    assert "margin" not in parse_yaml((run_directory / "recipe.yaml").read_text(), "")["matched"]
    assert load_recipe(run_directory / "recipe.yaml", (), saved_recipe) == saved_recipe
    assert load_recipe("quickstart", (), saved_recipe).matched.margin == 0
    assert load_recipe("quickstart", ["matched.margin=2"], saved_recipe).matched.margin == 2
    assert load_recipe("quickstart", ["matched=null"], saved_recipe).matched is None
    assert load_recipe("quickstart").matched.margin == 2


@pytest.mark.parametrize(
    ("version", "name", "expected_options"),
    [
        (2, "tracing", {"boundary": 4.0, "texture": 0.1, "radius": 3}),
        (2, "dice", {"texture": 0.1}),
        (3, "tracing", {"texture": 0.1}),
    ],
)
def test_tracing_loss_of_format_2_keeps_defaults(version, name, expected_options):
    record = {"edgekit_format": version, "recipe": {"loss": {"name": name, "texture": 0.1}}}
    loss = migrations.migrate_checkpoint(record)["recipe"]["loss"]
    assert loss == {"name": name, **expected_options}


def test_optimizer_state_of_format_1_gains_group_for_loss():
    module = torch.nn.ModuleDict({"model": torch.nn.Linear(2, 2), "loss": torch.nn.PReLU()})
    optimizer = torch.optim.SGD(module["model"].parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    checkpoint = {
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [scheduler.state_dict()],
    }
    for _ in range(2):  # The migration is idempotent.
        migrations.migrate_optimizer_state(checkpoint, module, module["loss"], 0.5)
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    assert [group["params"] for group in groups] == [[0, 1], [2]]
    assert checkpoint["lr_schedulers"][0]["base_lrs"] == [0.1, 0.5]


def test_split_of_format_1_is_read_from_run_directory(tmp_path):
    (tmp_path / "split.json").write_text('{"train": ["a", "b"], "test": ["c"]}')
    config = make_checkpoint().config
    checkpoint = Checkpoint(config, {}, {"data": {"name": "folder"}}).with_run_split(tmp_path)
    assert checkpoint.config.seen.split == {"train": ("a", "b"), "test": ("c",)}
    benchmark = Checkpoint(config, {}, {"data": {"name": "bsds500"}})
    assert benchmark.with_run_split(tmp_path).config.seen is None


@pytest.mark.parametrize(
    ("record", "message"),
    [(None, "lacks edgekit's metadata"), ({"format": migrations.EXPORT_FORMAT + 1}, "Upgrade")],
)
def test_export_without_supported_metadata_is_rejected(record, message):
    with pytest.raises(edgekit.EdgekitError, match=message):
        migrations.migrate_export(record, Path("model.onnx"))


def convert_to_format_1(state):
    """Convert the `last.ckpt` of a run with weight averaging to format 1."""
    del state["state_dict"]["_extra_state"], state["current_model_state"]["_extra_state"]
    average = {name.removeprefix("model."): value for name, value in state["state_dict"].items()}
    combined_state = state["current_model_state"] | {f"average.{k}": v for k, v in average.items()}
    keys = ("epoch", "global_step", "pytorch-lightning_version", "recipe", "global_batch")
    return {key: state[key] for key in (*keys, "optimizer_states", "lr_schedulers")} | {
        "edgekit_format": 1,
        "weights": average,
        "state_dict": combined_state,
        "callbacks": {"Checkpointing": {"best": [0.0, 0.0]}},
    }


def test_weight_average_of_format_1_resumes_exactly(tmp_path):
    class InterruptAtStep8(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 8:
                raise InterruptedError

    averaging, last = "trainer.weight_averaging=0.9", tmp_path / "old/last.ckpt"
    uninterrupted = train_tiny(tmp_path / "uninterrupted", averaging).folder
    with pytest.raises(InterruptedError):
        train_tiny(last.parent, averaging, callbacks=[InterruptAtStep8()])
    torch.save(convert_to_format_1(read_training_state(last)), last)
    train_tiny(last.parent, averaging, resume=True)
    assert_same_weights(load_weights(last), load_weights(uninterrupted / "last.ckpt"))


@torch.no_grad()
def test_outline_of_format_1_keeps_layers_and_normalization(tmp_path):
    """A new model uses the ViT's mean of 0.5, and one of format 1 keeps the backbone's."""
    detector = {"name": "outline", "foundation": "vit_tiny_patch16_224.augreg_in21k", "patch": 16}
    model = randomize_weights(
        Model.from_config(Recipe.from_dict({"detector": detector}).to_model_config())
    )
    images, renormalise = to_tensor(make_image(32, 32)), model.detector.foundation.renormalise
    torch.testing.assert_close(renormalise(model.preprocess(images)), 2 * images - 1)

    stored_weights = {
        name.replace("lateral", "sideways").replace("top_down", "upward"): value
        for name, value in model.state_dict().items()
        if "renormalise" not in name
    }
    contents = {"edgekit_format": 1, "recipe": {"detector": detector}, "weights": stored_weights}
    torch.save(contents, tmp_path / "old.ckpt")
    model.detector.foundation.renormalise = torch.nn.Identity()
    assert torch.equal(Checkpoint.open(tmp_path / "old.ckpt").build_model()(images), model(images))
