"""The thresholds and the working size that training stores."""

import numpy as np
import pytest
import torch

import edgekit
from edgekit.config.tasks import TASKS
from edgekit.data.conversion import to_batch
from edgekit.images import quantize, write_png
from edgekit.ops.nms import suppress_non_maxima
from edgekit.training import DataModule, train
from edgekit.training.evaluator import Evaluator
from tests.training.runs import train_tiny


@pytest.mark.parametrize(
    ("task", "is_crisp"),
    [("edge", True), ("skeleton", True), ("skeleton", False), ("saliency", False)],
)
def test_threshold_applies_to_unnormalized_faint_map(task, is_crisp):
    label, noise = torch.zeros(2, 1, 1, 40, 40)
    label[..., 8:32, 10 : 11 if TASKS[task].is_thin else 20] = noise[..., 8:32, 30] = 1
    raw, crisp = 0.3 * label + 0.2 * noise, 0.1 * label + 0.05 * noise
    maps = raw, crisp if is_crisp else raw
    evaluator = Evaluator(TASKS[task], None, (), lambda *_: maps, None, torch.device("cpu"))
    evaluator.update(to_batch({"images": torch.zeros(1, 3, 40, 40), "labels": label}, 3, 1))
    stored = evaluator.compute(is_crisp).thresholds

    raw, crisp = raw[0, 0].numpy(), crisp[0, 0].numpy()
    thinned = suppress_non_maxima(raw) if TASKS[task].is_thin else raw
    maps = {"threshold": crisp, "raw_threshold": thinned} if is_crisp else {"threshold": thinned}
    assert stored.keys() == maps.keys()
    for key, edges in maps.items():
        assert np.array_equal(quantize(edges)[20] / 255 >= stored[key], label[0, 0, 20])


def test_working_size_is_stored_only_for_whole_scenes(tmp_path, shared_data):
    bsds = DataModule.from_recipe("bsds500/pidinet", [f"data.root={shared_data / 'bsds500'}"])
    assert bsds.working_size == edgekit.load().config.working_size == round((321 * 481) ** 0.5)

    short_run = "trainer.max_epochs=2", "trainer.limit_train_batches=1"
    scenes = (
        train_tiny(tmp_path / "scenes", *short_run, "data.whole_scenes=true").folder / "best.ckpt"
    )
    assert edgekit.load(scenes).config.working_size == 32
    tiles = train_tiny(tmp_path / "tiles", *short_run, f"init={scenes}").folder / "best.ckpt"
    assert edgekit.load(tiles).config.working_size is None


def test_line_profile_is_measured_on_training_labels(tmp_path):
    rows = np.indices((32, 32))[0]
    for index, split in enumerate(["train", "train", "train", "val", "test"]):
        image = np.random.default_rng(index).integers(150, 200, (32, 32, 3), np.uint8)
        image[abs(rows - 12 - index) <= 3] -= 120
        write_png(tmp_path / f"cracks/images/{split}/{index}.png", image)
        write_png(
            tmp_path / f"cracks/labels/{split}/{index}.png", (rows == 12 + index) * np.uint8(255)
        )
    short_run = "trainer.max_epochs=1", "trainer.limit_train_batches=1"
    steps = train_tiny(tmp_path / "steps", *short_run).folder / "best.ckpt"
    assert edgekit.load(steps).config.line_profile == "step"
    cracks = "data.name=folder", f"data.root={tmp_path / 'cracks'}", f"init={steps}"
    run = train("quickstart", [*short_run, *cracks, "data.crop=24"], tmp_path / "ridges")
    model = edgekit.load(run.folder / "best.ckpt")
    assert model.config.line_profile == "ridge"
    assert not model.preprocess(image).snap_to_edges
