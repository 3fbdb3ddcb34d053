"""Interrupted runs: exact resuming, and the error to mix or overwrite work."""

import errno
import os
import shutil
import signal

import pytest
from lightning import Callback

from edgekit import EdgekitError
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.torch_files import read_training_state
from edgekit.training import train
from edgekit.training.run_directory import RunDirectory
from tests.miniatures import write_miniature
from tests.training.runs import (
    FaultInjector,
    assert_same_weights,
    load_weights,
    mirror_image,
    read_metric_rows,
    train_in_new_interpreter,
    train_in_subprocess,
    train_tiny,
)

STATEFUL_SETTINGS = [
    "trainer.weight_averaging=0.9",
    "trainer.accumulate_grad_batches=2",
    "data.batch_size=2",
    "data.augment={rotate: 30, colour: 0.5}",
]


def test_repeatedly_killed_run_matches_uninterrupted_run(tmp_path):
    expected_run, interrupted_run = tmp_path / "uninterrupted", tmp_path / "interrupted"
    assert train_in_new_interpreter(expected_run, *STATEFUL_SETTINGS).returncode == 0

    for fault, status, saved_step in [
        ("SIGKILL:4", -signal.SIGKILL, 3),  # before the head attaches
        ("SIGTERM:6", 128 + signal.SIGTERM, 7),  # in the middle of an epoch
        ("SIGINT:7", 128 + signal.SIGINT, 8),
        ("write:9", -signal.SIGKILL, 8),
        ("SIGKILL:10", -signal.SIGKILL, 9),
        ("", 0, 12),
    ]:
        process = train_in_subprocess(interrupted_run, *STATEFUL_SETTINGS, fault=fault)
        assert process.returncode == status, process.stderr
        assert read_training_state(interrupted_run / "last.ckpt")["global_step"] == saved_step

    for name in ("last.ckpt", "best.ckpt"):
        assert_same_weights(load_weights(expected_run / name), load_weights(interrupted_run / name))
    assert (expected_run / "scores.json").read_text() == (
        interrupted_run / "scores.json"
    ).read_text()
    assert str(read_metric_rows(expected_run, "val/crisp/ods")) == str(
        read_metric_rows(interrupted_run, "val/crisp/ods")
    )


@pytest.mark.parametrize(
    ("limit", "steps"), [([], [3, 9, 12]), (["trainer.max_steps=8"], [8])], ids=["epochs", "steps"]
)
def test_resumed_run_repeats_interrupted_validation(tmp_path, limit, steps):
    expected_run, interrupted_run = (
        train_tiny(tmp_path / "uninterrupted", *STATEFUL_SETTINGS, *limit).folder,
        tmp_path / "interrupted",
    )
    for step in steps:
        fault = FaultInjector(interrupted_run, f"validating:{step}")
        with pytest.raises(SystemExit, match="143"):
            train_tiny(interrupted_run, *STATEFUL_SETTINGS, *limit, resume=True, callbacks=[fault])
        assert read_training_state(interrupted_run / "last.ckpt")["global_step"] == step
    train_tiny(interrupted_run, *STATEFUL_SETTINGS, *limit, resume=True)

    for name in ("last.ckpt", "best.ckpt"):
        assert_same_weights(load_weights(expected_run / name), load_weights(interrupted_run / name))
    assert (expected_run / "scores.json").read_text() == (
        interrupted_run / "scores.json"
    ).read_text()
    assert str(read_metric_rows(expected_run, "step")) == str(
        read_metric_rows(interrupted_run, "step")
    )


def test_full_disk_leaves_last_checkpoint_intact(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class FillDisk(Callback):
        def on_save_checkpoint(self, trainer, *_):
            if trainer.global_step == 6:
                monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OSError, match="No space left"):
        train_tiny(tmp_path, callbacks=[FillDisk()])
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 3
    assert not list(tmp_path.glob("*.partial"))

    monkeypatch.undo()
    assert train_tiny(tmp_path, resume=True).result


def test_second_run_cannot_acquire_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("edgekit.training.lock.LEASE_SECONDS", 3.0)
    errors = []

    class StartSecondRun(Callback):
        def on_train_epoch_end(self, *_):
            with pytest.raises(EdgekitError, match="Another run is training") as error:
                train_tiny(tmp_path, "trainer.max_epochs=2", resume=True)
            errors.append(error)

    assert train_tiny(tmp_path, "trainer.max_epochs=2", callbacks=[StartSecondRun()]).result
    assert len(errors) == 2


def test_checkpoint_saved_during_startup_is_not_overwritten(tmp_path):
    directory = RunDirectory(tmp_path, resume=True)
    directory.last_checkpoint.write_bytes(b"from the run that was exiting")
    with pytest.raises(EdgekitError, match="Run the command again"):
        directory.acquire(None)
    directory.release()


@pytest.mark.filterwarnings("error::UserWarning")
def test_resuming_finished_run_changes_nothing_and_changed_recipe_is_refused(tmp_path):
    (tmp_path / "slurm-1.out").touch()
    first = train_tiny(tmp_path, "trainer.max_epochs=1", resume=True)
    saved_bytes = (tmp_path / "last.ckpt").read_bytes()
    resumed = train_tiny(tmp_path, "trainer.max_epochs=1", resume=True)
    assert resumed.result.as_json() == first.result.as_json()

    with pytest.raises(EdgekitError, match=r"optimizer\.lr was 0\.0\d+ and is now 0\.5"):
        train_tiny(tmp_path, "trainer.max_epochs=1", "optimizer.lr=0.5", resume=True)
    assert (tmp_path / "last.ckpt").read_bytes() == saved_bytes


def test_resuming_refuses_another_recipe_another_split_or_missing_last_checkpoint(tmp_path):
    train_tiny(tmp_path, "trainer.max_epochs=1")
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(recipe_path.read_text().replace("seed: 0", "seed: 1", 1))
    with pytest.raises(EdgekitError, match="seed was 0 and is now 1"):
        train(recipe_path, out=tmp_path, resume=True)

    (tmp_path / "split.json").write_text('{"train": ["another"]}')
    with pytest.raises(EdgekitError, match="images are no longer"):
        train_tiny(tmp_path, "trainer.max_epochs=1", resume=True)

    (tmp_path / "last.ckpt").unlink()
    with pytest.raises(EdgekitError, match="would overwrite"):
        train_tiny(tmp_path, "trainer.max_epochs=1", resume=True)


def test_run_saved_at_step_0_restarts_with_another_recipe(tmp_path):
    with pytest.raises(EdgekitError, match="NaN"):
        train_tiny(tmp_path, "optimizer.lr=1e30", resume=True)
    assert train_tiny(tmp_path, "trainer.max_epochs=1", resume=True).result


@pytest.mark.parametrize("limit", [[], ["trainer.max_steps=11"]])
@pytest.mark.parametrize("step", [3, 7])
def test_error_between_steps_saves_and_run_resumes_with_accumulation(tmp_path, limit, step):
    class FailBeforeStep(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == step:
                raise EdgekitError("The image is corrupt.")

    settings = ["matched=null", "optimizer={name: sgd, lr: 1e-5}", *limit]
    expected_run, interrupted_run = (
        train_tiny(tmp_path / "uninterrupted", *settings).folder,
        tmp_path / "interrupted",
    )
    with pytest.raises(EdgekitError, match="is corrupt"):
        train_tiny(interrupted_run, *settings, callbacks=[FailBeforeStep()])
    assert read_training_state(interrupted_run / "last.ckpt")["global_step"] == step

    smaller_batches = ["data.batch_size=2", "trainer.accumulate_grad_batches=2", "data.workers=1"]
    train_tiny(
        interrupted_run,
        *settings,
        *smaller_batches,
        "trainer.enable_progress_bar=false",
        resume=True,
    )
    assert_same_weights(
        load_weights(expected_run / "last.ckpt"), load_weights(interrupted_run / "last.ckpt"), 1e-6
    )
    rows = [
        read_metric_rows(run_directory, "val/crisp/ods")
        for run_directory in (expected_run, interrupted_run)
    ]
    assert [row["step"] for row in rows[0]] == [row["step"] for row in rows[1]]


@pytest.mark.parametrize("frozen", [[], ["freeze_detector=true"]])
def test_run_refuses_replaced_init_and_resumes_without_init(tmp_path, frozen):
    init, recipe = tmp_path / "init.ckpt", tmp_path / "tune.yaml"
    shutil.copy(train_tiny(tmp_path / "first", "trainer.max_steps=2").folder / "best.ckpt", init)
    recipe.write_text(f"init: {init}\ndata: {{name: shapes}}\nmatched: {{start: 0}}\n")
    expected_run = train_tiny(tmp_path / "uninterrupted", *frozen, recipe=recipe)
    out = tmp_path / "stopped"
    with pytest.raises(SystemExit):
        train_tiny(out, *frozen, recipe=recipe, callbacks=[FaultInjector(out, "SIGTERM:4")])
    Checkpoint.open("default").save(init)
    with pytest.raises(EdgekitError, match="content of the initial weights has changed"):
        train_tiny(out, *frozen, recipe=recipe, resume=True)
    init.unlink()
    resumed = train_tiny(out, *frozen, recipe=recipe, resume=True)
    assert_same_weights(
        load_weights(resumed.folder / "last.ckpt"), load_weights(expected_run.folder / "last.ckpt")
    )


@pytest.mark.parametrize(
    "name",
    ["recipe.yaml", "split.json", "scores.json", "scores.npz", "metrics.csv", "samples.png"],
)
def test_first_resume_does_not_replace_user_file(tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(EdgekitError, match=f"(?s)did not write.*{name}"):
        train_tiny(tmp_path, resume=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user data"}


def test_run_keeps_unrelated_files_and_user_edits(tmp_path):
    user_files = [tmp_path / "detector-maps/map.npy", tmp_path / ".notes.partial"]
    user_files[0].parent.mkdir()
    for path in user_files:
        path.write_text("user data")
    with pytest.raises(SystemExit):
        train_tiny(tmp_path, resume=True, callbacks=[FaultInjector(tmp_path, "SIGTERM:4")])
    user_files += [tmp_path / "recipe.yaml"]
    with user_files[-1].open("a") as file:
        file.write("# A comment by the user.\n")
    contents = [path.read_bytes() for path in user_files]

    best = (tmp_path / "best.ckpt").read_bytes()
    Checkpoint.open("default").save(tmp_path / "best.ckpt")
    with pytest.raises(EdgekitError, match=r"(?s)changed since.*best\.ckpt"):
        train_tiny(tmp_path, resume=True)
    (tmp_path / "best.ckpt").write_bytes(best)

    assert train_tiny(tmp_path, resume=True).result
    assert [path.read_bytes() for path in user_files] == contents


@pytest.mark.parametrize("changed_input", ["images", "labels", "teacher"])
def test_resuming_refuses_changed_content_under_same_names(tmp_path, changed_input):
    root, teacher = write_miniature("folder", tmp_path / "data")["root"], tmp_path / "teacher.ckpt"
    Checkpoint.open("default").save(teacher)
    settings = ["data.name=folder", f"data.root={root}", "data.crop=24", "trainer.max_steps=1"]
    settings += [f"distill.teacher={teacher}"] * (changed_input == "teacher")
    train("quickstart", settings, tmp_path / "run")

    if changed_input == "teacher":
        Checkpoint.open("fine").save(teacher)
    else:
        mirror_image(min((tmp_path / "data" / changed_input / "train").iterdir()))
    expected = "teacher" if changed_input == "teacher" else "images and labels"
    with pytest.raises(EdgekitError, match=f"content of the {expected} has changed"):
        train("quickstart", settings, tmp_path / "run", resume=True)


def test_validation_logged_before_interruption_is_logged_once(tmp_path):
    class FailAfterLogging(Callback):
        def on_validation_end(self, trainer, *_):
            if trainer.global_step == 6:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        train_tiny(tmp_path, callbacks=[FailAfterLogging()])
    assert [row["step"] for row in read_metric_rows(tmp_path, "val/crisp/ods")] == [3, 6]
    train_tiny(tmp_path, resume=True)
    assert [row["step"] for row in read_metric_rows(tmp_path, "val/crisp/ods")] == [3, 6, 9, 12]
