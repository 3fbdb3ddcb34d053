"""`edgekit train`."""

import json
import logging

import pytest
from lightning import Callback
from scipy.ndimage import binary_dilation

from edgekit.images import read_map
from tests.miniatures import save_image, write_miniature
from tests.training.runs import read_metric_rows, run_command, train_tiny


def test_best_checkpoint_has_highest_val_score(tmp_path):
    class DegradeModel(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 12:
                module.model.detector.fusion.bias.data.fill_(-100)

    train_tiny(tmp_path, "matched=null", callbacks=[DegradeModel()])
    scores = [row["val/standard/ods"] for row in read_metric_rows(tmp_path, "val/standard/ods")]
    tested = json.loads(
        run_command("test", tmp_path / "best.ckpt", "data.report_split=val", "--json")
    )
    assert tested["standard"]["ods"] == pytest.approx(max(scores), abs=0.002)
    assert max(scores) > scores[-1] + 0.01


def test_thinning_of_thick_labels_is_logged(tmp_path, caplog):
    root = write_miniature("folder", tmp_path / "mine")["root"]
    for path in (tmp_path / "mine/labels/train").iterdir():
        save_image(path, binary_dilation(read_map(path)))
    settings = "data.name=folder", f"data.root={root}", "data.crop=24", "trainer.max_steps=1"
    with caplog.at_level(logging.INFO, "edgekit"):
        run_command("train", "quickstart", *settings, "--out", tmp_path / "run")
    assert "4 images are thick, and are thinned" in caplog.text
