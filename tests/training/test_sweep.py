"""Planning and running sweeps."""

import json
import re
import sys
from pathlib import Path

import pytest

from edgekit import EdgekitError
from edgekit.recipe import list_recipe_files
from edgekit.recipe.loading import resolve_recipe
from edgekit.training import sweep, train
from tests.commands import run_forked_edgekit
from tests.miniatures import write_miniature
from tests.processes import ForkedPython
from tests.training.runs import ONE_THREAD, TINY, mirror_image, run_command
from tests.training.slurm import wait_until

SHORT = [*TINY, "trainer.max_steps=2", "matched=null"]


def test_grid_crosses_variants_values_and_seeds(tmp_path):
    sweep_section = "sweep={variants: {bare: {matched: null}, head: {}}, seeds: 2}"
    trials = sweep.plan_trials(
        "quickstart", [sweep_section, "wandb={}"], {"optimizer.lr": [0.1, 1e-5]}, None, tmp_path
    )
    combinations = {
        (trial.recipe.matched is None, trial.recipe.optimizer.lr, trial.recipe.seed)
        for trial in trials
    }
    assert len(combinations) == len({trial.directory for trial in trials}) == 8
    assert trials[1].setting == "bare, optimizer.lr=1e-05"
    assert {trial.recipe.wandb.group for trial in trials} == {tmp_path.name}


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"matched.alpa": [5]}, "Did you mean 'alpha'"),
        ({"matched.alpha": [5, 5]}, "would share"),
        ({"seed": range(2000)}, "over the limit"),
    ],
)
def test_invalid_grid_raises_during_planning(tmp_path, over, message):
    with pytest.raises(EdgekitError, match=message):
        sweep.plan_trials("quickstart", [], over, 1, tmp_path)


def test_array_tasks_partition_trials(monkeypatch):
    indices = []
    for task in 1, 2, 3:
        for key, value in {"ID": task, "MIN": 1, "MAX": 3, "COUNT": 3}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{key}", str(value))
        indices += sweep.select_array_trials(range(7))
    assert sorted(indices) == list(range(7))


def test_each_run_gets_one_visible_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert [
        environment["CUDA_VISIBLE_DEVICES"]
        for environment in sweep.build_job_environments(None, True)
    ] == ["4", "6"]
    assert "CUDA_VISIBLE_DEVICES" not in sweep.build_job_environments(None, False)[0]


def test_each_run_gets_one_mig_instance(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    environments = sweep.build_job_environments(None, True)
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in environments] == ["MIG-a", "MIG-b"]


def test_killed_run_is_reported_with_signal_name(tmp_path, monkeypatch):
    program = tmp_path / "killed.sh"
    program.write_text("#!/bin/sh\necho 'step 3/12'\nkill -KILL $$\n")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    with pytest.raises(EdgekitError, match=r"seed-0\.log: The run was killed by SIGKILL"):
        sweep.run_trials(sweep.plan_trials("quickstart", SHORT, {}, 1, tmp_path), [{}])


def test_run_saves_and_exits_when_sweep_is_killed(tmp_path):
    command = ["-m", "edgekit", "sweep", "quickstart", *SHORT]
    command += ["trainer.max_steps=5000", "trainer.max_epochs=null", "--out", tmp_path]
    run_directory = tmp_path / "quickstart/seed-0"
    with ForkedPython(*command, env=ONE_THREAD):
        wait_until((run_directory / "best.ckpt").exists)
    wait_until(lambda: "on SIGTERM" in run_directory.with_suffix(".log").read_text(), 60)
    assert not (run_directory / ".run.lock").exists()


def test_sweep_continues_after_failure_resumes_and_compares(tmp_path):
    def run_sweep(rates, status=0):
        options = "--over", f"optimizer.lr={rates}", "--seeds", 1, "--out", tmp_path
        return run_forked_edgekit("sweep", "quickstart", *SHORT, *options, status=status)

    assert re.search(r"(?s)1 of 2 runs failed.*NaN", run_sweep("[1e30, 0.01]", status=2).stderr)
    with pytest.raises(EdgekitError, match="have not finished"):
        run_command("compare", tmp_path)
    scores = tmp_path / "optimizer.lr=0.01/seed-0/scores.json"
    write_time = scores.stat().st_mtime_ns
    assert f"{json.loads(scores.read_text())['crisp']['ods']:.4f}" in run_sweep("[0.01]").stdout
    assert scores.stat().st_mtime_ns == write_time


@pytest.mark.parametrize(
    "name", [name for name in list_recipe_files() if resolve_recipe(name).get("sweep")]
)
def test_every_run_of_shipped_sweep_is_valid_recipe(name):
    frozen = ["init=default"] if resolve_recipe(name).get("freeze_detector") else []
    trials = sweep.plan_trials(name, frozen, {}, 1, Path("unused"))
    assert len({trial.recipe.model_dump_json() for trial in trials}) == len(trials) > 1


def test_sweep_refuses_more_seeds_on_other_data_and_rescores_other_test_images(tmp_path):
    root, out = write_miniature("folder", tmp_path / "data")["root"], tmp_path / "sweep"
    settings = ["data.name=folder", f"data.root={root}", "data.crop=24", "trainer.max_steps=1"]
    trials = sweep.plan_trials("quickstart", settings, {}, 2, out)
    train("quickstart", settings, trials[0].directory)
    assert sweep.list_unfinished_trials(trials) == trials[1:]

    with pytest.raises(EdgekitError, match="global batch was 8 and is now 2"):
        run_command("sweep", "quickstart", *settings, "data.batch_size=2", "--out", out)

    mirror_image(min((tmp_path / "data/labels/test").iterdir()))
    assert sweep.list_unfinished_trials(trials) == trials

    mirror_image(min((tmp_path / "data/labels/train").iterdir()))
    with pytest.raises(EdgekitError, match="seed-0: the content of the images and labels"):
        run_command("sweep", "quickstart", *settings, "--seeds", 2, "--out", out)
    assert not trials[1].directory.exists()


def test_sweep_does_not_replace_user_file(tmp_path):
    (tmp_path / "sweep.json").write_text('{"notes": 1}')
    with pytest.raises(EdgekitError, match=r"(?s)did not write.*sweep\.json"):
        run_command("sweep", "quickstart", *SHORT, "--out", tmp_path)
    assert (tmp_path / "sweep.json").read_text() == '{"notes": 1}'
