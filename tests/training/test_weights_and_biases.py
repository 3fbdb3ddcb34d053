"""Logging through the real W&B client, offline."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from lightning import Callback
from packaging.version import Version

from edgekit.io.yaml import parse_yaml
from edgekit.recipe import load_recipe
from edgekit.training.evaluator import EXAMPLE_COLUMNS
from tests.training.runs import FaultInjector, train_tiny

WANDB = "wandb={project: edges, mode: offline, log_model: true}"


@pytest.fixture(autouse=True)
def isolate_wandb(tmp_path, monkeypatch):
    for name in "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    wandb.teardown()


def read_records(directory):
    """Return every offline record under `directory`, by type."""
    if Version(wandb.__version__) < Version("0.32"):
        pytest.skip("this wandb cannot print its records")
    records = {}
    for file in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
        for line in subprocess.check_output(command, text=True).splitlines():
            record = json.loads(line)
            records.setdefault(record["type"], []).append(record.get(record["type"]))
    return records


def test_resumed_run_is_one_wandb_run_inside_run_directory(tmp_path):
    class Interrupt(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7:
                raise InterruptedError

    out = tmp_path / "run"
    with pytest.raises(InterruptedError):
        train_tiny(out, WANDB, callbacks=[Interrupt()])
    run = train_tiny(out, WANDB, resume=True)
    assert not [path for path in tmp_path.glob("home/**/*") if path.is_file()]
    assert "WANDB_DATA_DIR" not in os.environ
    records = read_records(out)

    first, resumed = records["run"]
    assert first["run_id"] == resumed["run_id"]
    assert first["project"] == "edges"
    assert load_recipe(out / "recipe.yaml").to_dict().items() <= first["config"]["update"].items()

    rows = [record["item"] for record in records["history"]]
    assert [row["step"] for row in rows if "val/crisp/ods" in row] == [3, 6, 9, 12]
    assert [row["step"] for row in rows if "loss/head" in row] == [9, 12]
    summary = {key: value for entry in records["summary"] for key, value in entry["update"].items()}
    assert summary["head_step"] == 6
    assert summary["scores"]["crisp"]["ods"] == run.result.as_json()["crisp"]["ods"]

    def read_table(name):
        return json.loads(next(out.glob(f"wandb/offline-*/files/media/table/{name}_*")).read_text())

    assert read_table("samples")["columns"] == list(EXAMPLE_COLUMNS)
    assert read_table("pr/crisp")["columns"] == ["recall", "precision"]
    assert len(read_table("pr/crisp")["data"]) == 99
    (model,) = (entry for entry in records["artifact"] if entry["type"] == "model")
    assert model["manifest"]["contents"][0]["path"] == "best.ckpt"
    assert list(out.glob("wandb/data/artifacts/staging/*"))


@pytest.mark.parametrize("failing_function", ["wandb.init", "wandb.Run.log"])
def test_wandb_error_does_not_stop_training(tmp_path, monkeypatch, caplog, failing_function):
    def raise_network_error(*_, **__):
        raise wandb.errors.CommError("no route")

    monkeypatch.setattr(failing_function, raise_network_error)
    assert train_tiny(tmp_path / "run", WANDB).result
    assert caplog.text.count("W&B failed") == 1
    assert "val/crisp/ods" in (tmp_path / "run/metrics.csv").read_text()


@pytest.mark.parametrize("reaches_service", [False, True])
def test_sigterm_marks_run_as_preempted_and_environment_settings_apply(
    tmp_path, monkeypatch, caplog, reaches_service
):
    class TerminateService(Callback):
        def on_before_backward(self, trainer, *_):
            if reaches_service and trainer.global_step == 1:
                service = wandb.setup()._connection._proc._process
                service.send_signal(signal.SIGTERM)
                service.wait()

    for name, value in {"PROJECT": "lab", "TAGS": "a,b", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    out, settings = tmp_path / "run", ["wandb={}", "trainer.max_epochs=1"]
    settings.append("trainer.log_every_n_steps=1")
    with pytest.raises(SystemExit, match="143"):
        train_tiny(out, *settings, callbacks=[FaultInjector(out, "SIGTERM:1"), TerminateService()])
    assert "W&B failed" not in caplog.text
    assert "preempting" in read_records(tmp_path)

    train_tiny(out, *settings, resume=True)
    runs = read_records(tmp_path)["run"]
    assert len({run["run_id"] for run in runs}) == 1
    assert all((run["project"], run["tags"]) == ("lab", ["a", "b"]) for run in runs)


def test_example_sweep_sets_valid_recipe_keys():
    sweep = parse_yaml((Path(__file__).parents[2] / "examples/sweep.yaml").read_text(), "sweep")
    _, _, name, *fixed, _ = sweep["command"]
    sampled = {
        key: entry.get("max") or entry["values"][0] for key, entry in sweep["parameters"].items()
    }
    recipe = load_recipe(name, [*fixed, *(f"{key}={value}" for key, value in sampled.items())])
    assert (recipe.optimizer.lr, recipe.matched.alpha, recipe.matched.start) == (0.03, 10, 0.25)
    assert recipe.wandb is not None
