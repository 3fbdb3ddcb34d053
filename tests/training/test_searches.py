import signal

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

import edgekit
from edgekit.config.model import ModelConfig
from edgekit.inference.postprocessing import PostProcessor
from edgekit.inference.prediction import Prediction, PreprocessedImage
from edgekit.models.checkpoint import Checkpoint
from edgekit.training import AttachHead, DataModule, DetectorModule
from edgekit.training.searches import LineThresholdSearch, RegionLevelSearch
from tests.training.runs import TINY, train_tiny


def search_threshold(edges, label):
    search = LineThresholdSearch("1px", torch.device("cpu"))
    search.add_image(edges, edges, label[None], np.zeros_like(label))
    return search.compute()


def test_selected_threshold_recovers_faint_line_in_noise():
    label = np.zeros((64, 96), bool)
    label[20] = True
    edges = np.zeros(label.shape, np.float32)
    edges[20, :60], edges[20, 60:] = 0.8, 0.1
    edges[30::3, ::7] = 0.2  # Isolated pixels, which favor a high threshold for the map.
    edges[8] = 0.03  # A false line, which a very low threshold includes.
    config = ModelConfig(
        detector={"name": "pidinet"},
        head={},
        threshold=0.5,
        line_threshold=search_threshold(edges, label),
    )
    image = np.zeros((*label.shape, 3), np.uint8)
    prediction = Prediction(PreprocessedImage(image, image, False), edges, edges)
    assert np.array_equal(PostProcessor(config).compute_lines(prediction), label)
    assert PostProcessor(config, threshold=0.5).compute_lines(prediction).sum() == 60
    assert config.without_head().line_threshold is None


def test_no_threshold_is_selected_without_matches():
    assert search_threshold(np.zeros((32, 32), np.float32), np.eye(32, dtype=bool)) is None


@pytest.fixture
def searched_maps(monkeypatch):
    """The raw maps that the region level is searched on."""
    maps, add_image = [], RegionLevelSearch.add_image

    def record_image(search, raw, *arguments):
        maps.append(raw)
        add_image(search, raw, *arguments)

    monkeypatch.setattr(RegionLevelSearch, "add_image", record_image)
    return maps


def assert_searched_once(checkpoint_path, searched_maps):
    model = edgekit.load(checkpoint_path)
    assert None not in (model.config.line_threshold, model.config.region_level)
    sources = DataModule.from_recipe("quickstart", TINY).dataset.sources("val")
    expected = [model(source.read().photo, raw=True) for source in sources]
    np.testing.assert_allclose(searched_maps, expected, atol=1e-4)


class DegradeLastValidation(Callback):
    def on_validation_end(self, trainer, module):
        if trainer.global_step == 12:
            module.validation.primary_scores["crisp"] = -1


def test_run_searches_best_weights_once_after_interruption(tmp_path, searched_maps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            RegionLevelSearch, "add_image", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        with pytest.raises(SystemExit):
            train_tiny(tmp_path, "matched.start=0", callbacks=DegradeLastValidation())
    best, last = (Checkpoint.open(tmp_path / name) for name in ("best.ckpt", "last.ckpt"))
    assert best.compute_digest() != last.compute_digest()
    assert best.config.region_level is None
    for _ in range(2):
        train_tiny(tmp_path, "matched.start=0", resume=True)
    assert_searched_once(tmp_path / "best.ckpt", searched_maps)


def test_user_trainer_searches_once_after_early_stopping(tmp_path, searched_maps):
    module = DetectorModule.from_recipe("quickstart", TINY)
    data = DataModule.from_recipe("quickstart", TINY)
    callbacks = [AttachHead(0), EarlyStopping("val/crisp/ods", 1, patience=1, mode="max")]
    trainer = Trainer(max_epochs=9, callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    assert trainer.current_epoch == 2
    assert module.model.head.training
    module.save(tmp_path / "fitted.ckpt")
    assert_searched_once(tmp_path / "fitted.ckpt", searched_maps)

    searched_maps.clear()
    trainer.validate(module, data)
    module.save(tmp_path / "validated.ckpt")
    assert_searched_once(tmp_path / "validated.ckpt", searched_maps)
