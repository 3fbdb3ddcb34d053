"""A new task is one entry and its scorer."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

import edgekit
from edgekit.config.tasks import TASKS, Task
from edgekit.images import write_png
from edgekit.scoring.factory import SCORERS
from edgekit.scoring.saliency import SaliencyScorer
from edgekit.training import train
from tests.training.runs import read_metric_rows, run_command


@dataclass(frozen=True)
class OverlapScorer(SaliencyScorer):
    """The toy task's metric: the best intersection over union on the curve."""

    def scores(self, totals):
        _, recall, precision = self.curve(totals)
        product = recall * precision
        return {"iou": float((product / (recall + precision - product + 1e-12)).max())}


@pytest.fixture(autouse=True)
def _register_shadow_task(monkeypatch):
    task = Task(
        name="shadow",
        is_thin=False,
        scorer="overlap",
        protocols={"plain": {"stretch": False}},
        default_protocols=("plain",),
        primary_metric="iou",
    )
    monkeypatch.setitem(TASKS, "shadow", task)
    monkeypatch.setitem(SCORERS, "overlap", f"{__name__}:OverlapScorer")


def test_custom_task_trains_predicts_scores_and_compares(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in ("train", 8), ("val", 3), ("test", 3):
        for index in range(count):
            mask = np.kron(rng.random((4, 4)) < 0.3, np.ones((8, 8), bool))
            mask[8:16, 8:16] = True
            image = rng.integers(150, 255, (32, 32, 3)) - 140 * mask[..., None]
            write_png(tmp_path / f"data/images/{split}/{split}{index}.png", image.astype(np.uint8))
            write_png(tmp_path / f"data/labels/{split}/{split}{index}.png", mask * np.uint8(255))

    data = [f"data={{name: folder, root: '{tmp_path / 'data'}', crop: 32}}"]
    settings = ["task=shadow", "matched=null", "trainer.max_epochs=30"]
    run = train("quickstart", [*data, *settings], tmp_path / "run", check_val_every_n_epoch=15)
    score = run.result.as_json()["iou"]
    assert score > 0.95
    assert read_metric_rows(run.folder, "val/plain/iou")
    assert edgekit.load(run.folder / "best.ckpt").trace(image.astype(np.uint8))

    maps, model = tmp_path / "maps", run.folder / "best.ckpt"
    run_command("predict", tmp_path / "data/images/test", "--model", model, "--out", maps)
    labels, out = tmp_path / "data/labels/test", tmp_path / "scored"
    output = run_command("eval", maps, labels, "--task", "shadow", "--out", out, "--json")
    assert json.loads(output)["iou"] == score
    assert f"{score:.4f}" in run_command("compare", run.folder, out)
