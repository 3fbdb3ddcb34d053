"""Whole training runs in one process."""

import json
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from lightning import Callback

from edgekit import EdgekitError, load
from edgekit.images import read_image_size
from edgekit.labels import read_edges
from edgekit.metrics import BoundaryScore
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.torch_files import read_training_state
from edgekit.recipe import load_recipe
from edgekit.training import DataModule, train
from tests.commands import run_forked_edgekit
from tests.miniatures import write_miniature
from tests.training.runs import (
    TINY,
    assert_same_weights,
    load_weights,
    read_metric_rows,
    run_command,
    train_tiny,
)


def load_detector_weights(path):
    return {key: value for key, value in load_weights(path).items() if key.startswith("detector.")}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("run"), "trainer.log_every_n_steps=1").folder


def test_quickstart_learns_crisp_edges(tmp_path):
    process = run_forked_edgekit("train", "quickstart", cwd=tmp_path)
    scores = json.loads((tmp_path / "runs/quickstart/scores.json").read_text())
    assert scores["crisp"]["ods"] >= max(0.97, scores["standard"]["ods"] - 0.02)
    assert f"{scores['crisp']['ods']:.4f}" in process.stdout


def test_run_directory_holds_recipe_split_and_scores(run_directory):
    assert (
        load_recipe(run_directory / "recipe.yaml").to_dict()
        == Checkpoint.open(run_directory / "best.ckpt").recipe
    )
    assert json.loads((run_directory / "split.json").read_text())["val"]
    assert read_image_size(run_directory / "samples.png")[1] > 4 * 32
    saved, tested = (
        (run_directory / "scores.json").read_text(),
        run_command("test", run_directory / "best.ckpt", "--json"),
    )
    assert json.loads(saved) == json.loads(tested)
    assert json.loads(saved)["split"] == "test"


def test_head_attaches_at_half_of_steps_and_is_in_best_checkpoint(run_directory):
    assert ["loss/head" in row for row in read_metric_rows(run_directory, "lr")] == [False] * 6 + [
        True
    ] * 6
    assert Checkpoint.open(run_directory / "best.ckpt").build_model().is_crisp


def test_head_is_not_updated_before_attaching_with_max_steps(tmp_path):
    heads = []

    class RecordHeadWeights(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            heads.append(module.model.head.layers[0].weight.detach().clone())

    settings = ["trainer.max_epochs=null", "trainer.max_steps=8", "optimizer.weight_decay=0.1"]
    train_tiny(tmp_path, *settings, "matched.start=0.75", callbacks=[RecordHeadWeights()])
    assert [torch.equal(heads[0], head) for head in heads] == [True] * 6 + [False] * 2


def test_crispen_trains_only_head_and_test_equals_predict_then_eval(run_directory, tmp_path):
    root = write_miniature("bsds500", tmp_path / "bsds", "edge")["root"]
    settings = [f"init={run_directory / 'best.ckpt'}", f"data.root={root}", "data.crop=24"]
    crisp = train("bsds500/crispen", [*settings, "trainer.max_steps=4"], tmp_path / "run")
    model = crisp.folder / "best.ckpt"
    assert_same_weights(
        load_detector_weights(model), load_detector_weights(run_directory / "best.ckpt")
    )
    assert not (crisp.folder / "detector-maps").exists()

    images, labels = (next(tmp_path.rglob(f"{name}/test")) for name in ("images", "groundTruth"))
    tested = json.loads(run_command("test", model, "--json"))
    for protocol, flags in (("crisp", []), ("standard", ["--raw"])):
        run_command("predict", images, "--model", model, "--out", tmp_path / protocol, *flags)
        scored = run_command("eval", tmp_path / protocol, labels, "--protocol", protocol, "--json")
        assert json.loads(scored)[protocol] == tested[protocol]


def test_distill_loss_decreases_on_unlabeled_images(run_directory, tmp_path):
    root = write_miniature("photos", tmp_path / "photos", "edge")["root"]
    extra = f"data.extra=[{{name: photos, root: '{root}', repeat: 4}}]"
    student = train_tiny(
        tmp_path / "run", extra, f"distill.teacher={run_directory / 'best.ckpt'}", "seed=1"
    )
    losses = [row["loss/distill"] for row in read_metric_rows(student.folder, "lr")]
    assert losses[-1] < losses[0]
    assert (
        load_weights(student.folder / "last.ckpt").keys()
        == load_weights(run_directory / "last.ckpt").keys()
    )


@pytest.mark.parametrize("part", ["detector", "head"])
def test_nan_stops_run_and_reaches_no_checkpoint(tmp_path, part):
    class InjectNaN(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if trainer.global_step == 7:
                next(getattr(module.model, part).parameters()).data.fill_(torch.nan)

    with pytest.raises(EdgekitError, match=f"{part} loss became NaN or infinite at step 7"):
        train_tiny(tmp_path, callbacks=[InjectNaN()])
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 6
    for name in ("last.ckpt", "best.ckpt"):
        assert all(weight.isfinite().all() for weight in load_weights(tmp_path / name).values())


def test_run_directory_is_never_overwritten(run_directory, tmp_path, monkeypatch):
    contents = {path: path.read_bytes() for path in run_directory.iterdir()}
    with pytest.raises(EdgekitError, match="not empty"):
        train_tiny(run_directory)
    assert {path: path.read_bytes() for path in run_directory.iterdir()} == contents

    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/quickstart").mkdir(parents=True)
    assert train_tiny(None, "trainer.max_steps=1").folder.name == "quickstart-2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.max_epoch=3"], "Did you mean 'max_epochs'"),
        (["detector.name=pidnet"], "Did you mean 'pidinet'"),
        (["detector.sise=tiny"], "Did you mean 'size'"),
        (["data.batchsize=2"], "Did you mean 'batch_size'"),
        (["data={name: folder, root: nowhere}"], "nowhere"),
        (["task=saliency", "matched.start=0.5"], "filled regions"),
        (["trainer.max_epochs=null"], "max_steps"),
        (["freeze_detector=true"], "init=CHECKPOINT"),
        (["init=missing.ckpt"], "missing.ckpt"),
    ],
)
def test_invalid_recipe_raises_before_directory_is_created(tmp_path, overrides, message):
    with pytest.raises(EdgekitError, match=message):
        train("quickstart", overrides, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_enable_checkpointing_false_is_rejected(tmp_path):
    with pytest.raises(EdgekitError, match="enable_checkpointing=False"):
        train_tiny(tmp_path / "run", enable_checkpointing=False)
    assert not (tmp_path / "run").exists()


def test_logger_false_leaves_only_csv_log(tmp_path):
    train_tiny(tmp_path, "trainer.max_steps=1", "wandb.mode=offline", logger=False)
    assert not (tmp_path / "wandb").exists()
    assert [row["step"] for row in read_metric_rows(tmp_path, "val/crisp/ods")] == [1]


def test_unknown_recipe_exits_with_status_2():
    assert "Did you mean 'quickstart'?" in run_forked_edgekit("train", "quikstart", status=2).stderr


def test_init_must_match_recipe_detector(run_directory, tmp_path):
    init = f"init={run_directory / 'best.ckpt'}"
    with pytest.raises(EdgekitError, match="holds a 'pidinet' detector"):
        train_tiny(tmp_path, init, "detector.name=outline")
    with pytest.raises(EdgekitError, match="do not fit"):
        train_tiny(tmp_path, init, "detector.size=base")


def test_compile_wraps_detector_and_head(run_directory, tmp_path, monkeypatch):
    graphs = []

    def record_graph(graph, _):  # The default backend needs a C++ compiler on the CPU
        graphs.append(graph)
        return graph.forward

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile_(function, backend=record_graph))
    compiled = train_tiny(tmp_path, "trainer.compile=true")
    assert len(graphs) >= 2
    assert (
        load_weights(tmp_path / "last.ckpt").keys()
        == load_weights(run_directory / "last.ckpt").keys()
    )
    assert compiled.result.as_json()["crisp"]["ods"] == pytest.approx(
        json.loads((run_directory / "scores.json").read_text())["crisp"]["ods"], abs=0.02
    )


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
def test_training_on_gpu(tmp_path, precision):
    settings = ["trainer.accelerator=cuda", "trainer.devices=1", f"trainer.precision={precision}"]
    settings += ["data.augment.rotate=45", "trainer.max_epochs=30", "data.workers=2"]
    settings += ["trainer.check_val_every_n_epoch=15", "trainer.weight_averaging=0.9"]
    run = train("quickstart", [*TINY, *settings], tmp_path)
    assert run.result.as_json()["crisp"]["ods"] > 0.3


@pytest.mark.cuda
def test_gpu_step_synchronizes_only_for_target(tmp_path):
    class ForbidSynchronization(Callback):
        """Applies to one step before the head attaches, and to one after."""

        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (4, 10) else "default")

    def record_sync(event):
        if threading.current_thread() is threading.main_thread():
            caller = Path(sys._getframe(1).f_code.co_filename).name
            sync_callers.extend([caller] * bool(torch.cuda.get_sync_debug_mode()))
        synchronize(event)

    sync_callers, synchronize = [], torch.cuda.Event.synchronize
    with mock.patch.object(torch.cuda.Event, "synchronize", record_sync):
        settings = "trainer.accelerator=cuda", "trainer.devices=1"
        train_tiny(tmp_path, *settings, callbacks=[ForbidSynchronization()])
    # host_copy.py waits for the previous step's losses, which does not stall the GPU.
    assert [name for name in sync_callers if name != "host_copy.py"] == ["pending_target.py"]


def test_runs_share_teacher_maps_through_feature_cache(run_directory, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    distill_settings = [
        f"distill.teacher={run_directory / 'best.ckpt'}",
        f"trainer.feature_cache={cache}",
    ]
    first = train_tiny(tmp_path / "first", *distill_settings, "trainer.max_steps=2")
    write_times = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    assert len(write_times) == 12
    second = train_tiny(tmp_path / "second", *distill_settings, "trainer.max_steps=2")
    assert {path: path.stat().st_mtime_ns for path in cache.iterdir()} == write_times
    assert_same_weights(
        load_weights(first.folder / "best.ckpt"), load_weights(second.folder / "best.ckpt")
    )

    train_tiny(
        tmp_path / "third", *distill_settings, "trainer.max_steps=1", "distill.teacher=default"
    )
    assert len(list(cache.iterdir())) == 24


def test_teacher_predicts_at_scales_of_distill_section(run_directory, tmp_path):
    distill_settings = (
        f"distill={{teacher: {run_directory / 'best.ckpt'}, predict: {{scales: [1, 2]}}}}"
    )
    data = DataModule.from_recipe("quickstart", [*TINY, distill_settings])
    data.set_cache_directory(tmp_path)
    sample = data.train_dataloader().dataset.samples[0]
    single_scale, multi_scale = (
        load(run_directory / "best.ckpt", scales=scales) for scales in ([1], [1, 2])
    )
    assert sample.teacher_map == pytest.approx(multi_scale(sample.photo, raw=True), abs=1e-4)
    assert sample.teacher_map != pytest.approx(single_scale(sample.photo, raw=True), abs=1e-4)


def test_head_can_skip_rescaled_copies(tmp_path):
    options = [
        f"data.{key}={value}"
        for key, value in write_miniature("hed_bsds", tmp_path / "data").items()
    ]
    small = ["detector.size=tiny", "matched.start=0", "trainer.accumulate_grad_batches=1"]
    steps = ["trainer.max_epochs=1", "trainer.log_every_n_steps=1", "trainer.accelerator=cpu"]
    run = train("paper/matched-bsds500", [*options, *small, *steps], tmp_path / "run")
    losses = [row["loss/head"] for row in read_metric_rows(run.folder, "loss/head")]
    assert (losses.count(0), len(losses)) == (6, 13)  # 3 images in 4 copies, and a plain val image


def test_rgb_and_hha_models_are_fused_before_head(tmp_path):
    root = write_miniature("nyudv2", tmp_path / "data")["root"]
    data = ["data.name=nyudv2", f"data.root={root}", "data.crop=32", "trainer.max_steps=2"]
    rgb, hha = (
        train("quickstart", [*data, f"data.modality={name}"], tmp_path / name).folder / "best.ckpt"
        for name in ("rgb", "hha")
    )
    head, metric = Checkpoint.open(rgb).build_model().head, BoundaryScore("crisp", 0.011)
    for path in sorted(Path(root, "NYUD/test/Images").iterdir()):
        image_paths = {rgb: path, hha: path.parents[1] / "HHA" / path.name}
        raw = np.mean([load(model)(file, raw=True) for model, file in image_paths.items()], axis=0)
        crisp = head.predict(torch.from_numpy(raw)[None, None]).detach()
        metric.update(crisp, read_edges([Path(root, f"NYUD/groundTruth/{path.stem}.mat")])[None])
    fused = json.loads(run_command("test", rgb, "--fuse", hha, "--json"))
    assert fused["crisp"]["ods"] == pytest.approx(metric.compute()["ods"].item())
    assert fused["ac"] == pytest.approx(metric.compute()["ac"].item())


def test_init_trained_on_val_is_rejected_before_training_without_test_split(tmp_path):
    root = write_miniature("folder", tmp_path / "data")["root"]
    for directory in (tmp_path / "data").glob("*/test"):
        shutil.rmtree(directory)
    settings = ["data.name=folder", f"data.root={root}", "data.crop=24", "trainer.max_steps=1"]
    first = train("quickstart", [*settings, "data.train_on_val=true"], tmp_path / "first")
    assert first.result is None
    assert not (first.folder / "scores.json").exists()

    with pytest.raises(EdgekitError, match=r"`init` was trained on \d+ of the val images"):
        train("quickstart", [*settings, f"init={first.folder / 'best.ckpt'}"], tmp_path / "second")
    assert not (tmp_path / "second").exists()
