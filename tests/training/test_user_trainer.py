"""DetectorModule, DataModule and AttachHead, with Lightning's stock callbacks and loggers."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import edgekit
from edgekit import Dataset, Detector, EdgekitError, Sample
from edgekit.datasets.shapes import Shapes
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.matched import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.torch_files import read_training_state
from edgekit.training import AttachHead, DataModule, DetectorModule
from tests.processes import run_forked
from tests.training import user_trainer
from tests.training.runs import ONE_THREAD, TINY, read_metric_rows, run_command, train_tiny

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def build_module_and_data(*overrides):
    overrides = [*TINY, *overrides]
    return (cls.from_recipe("quickstart", overrides) for cls in (DetectorModule, DataModule))


@pytest.mark.parametrize("mode", ["trainer", "train"])
@pytest.mark.parametrize("devices", [1, 2])
def test_stock_callbacks_and_loggers_work(tmp_path, mode, devices):
    if devices == 1:
        user_trainer.main(tmp_path, devices, mode)
    else:
        process = run_forked(user_trainer.__file__, tmp_path, devices, mode, env=ONE_THREAD)
        assert process.returncode == 0, process.stderr

    csv_directory = tmp_path / "csv/version_0"
    scores = read_metric_rows(csv_directory, "val/crisp/ods")
    assert [row["step"] for row in scores] == [2, 5, 8]  # EarlyStopping ended the run.
    assert [row["step"] for row in read_metric_rows(csv_directory, "loss/head")] == [6, 7, 8]
    assert len(read_metric_rows(csv_directory, "lr-Adam/pg1")) == 9
    events = EventAccumulator(str(tmp_path / "board/version_0")).Reload().Scalars("val/crisp/ods")
    assert [item.value for item in events] == pytest.approx([r["val/crisp/ods"] for r in scores])
    assert edgekit.load(tmp_path / "stock/top.ckpt")(np.zeros((9, 9), np.uint8)).shape == (9, 9)

    if mode == "trainer":  # With three images, two ranks repeat one.
        expected = evaluate_checkpoint(Checkpoint.open(tmp_path / "mine.ckpt")).as_json()
        actual = json.loads((tmp_path / "test.json").read_text())
        assert actual["test/crisp/ods"] == pytest.approx(expected["crisp"]["ods"], abs=2e-3)
        assert actual["test/crisp/ac"] == pytest.approx(expected["ac"], abs=2e-3)


def test_user_trainer_model_works_with_test_predict_and_export(tmp_path):
    module = DetectorModule.from_recipe("quickstart")
    data = DataModule.from_recipe("quickstart", ["data.val=8", "data.test=16"])
    trainer = Trainer(max_epochs=4, check_val_every_n_epoch=4, callbacks=[AttachHead()], **QUIET)
    trainer.fit(module, data)
    best_threshold = module.validation.thresholds["threshold"]
    module.save(model := tmp_path / "mine.ckpt")
    scores = json.loads(run_command("test", model, "--json"))
    assert scores["crisp"]["ods"] > 0.9
    assert trainer.test(module, data)[0]["test/crisp/ods"] == pytest.approx(
        scores["crisp"]["ods"], abs=1e-3
    )

    image = Shapes("edge").sources("test")[0].read().photo
    Image.fromarray(image).save(tmp_path / "a.png")
    run_command("predict", tmp_path / "a.png", "--model", model, "--out", tmp_path / "edges")
    written = np.asarray(Image.open(tmp_path / "edges/a.png"))
    assert abs(trainer.predict(module, data)[0][0, 0].numpy() * 255 - written).max() < 1
    run_command("export", model, "--out", tmp_path / "mine.onnx", "--shape", "32x32")
    config = edgekit.load(model).config
    assert config.trained_on == ("shapes: train, 512 images",)
    assert config.threshold == best_threshold


@pytest.mark.parametrize(
    "arguments",
    [{"fast_dev_run": True}, {"max_steps": 4, "profiler": "simple"}, {"limit_val_batches": 0}],
)
def test_trainer_arguments_work_with_user_trainer_and_train(tmp_path, arguments):
    module, data = build_module_and_data()
    Trainer(**{"max_epochs": 2} | arguments, callbacks=[AttachHead()], **QUIET).fit(module, data)
    assert module.model.is_crisp
    run = train_tiny(tmp_path, **arguments)
    assert (run.result is None) == ("fast_dev_run" in arguments)


def test_overfit_batches_repeats_crops_every_epoch():
    images = []

    class RecordImages(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            images.append(batch["images"])

    callbacks = [RecordImages(), AttachHead()]
    Trainer(overfit_batches=2, max_epochs=2, callbacks=callbacks, **QUIET).fit(
        *build_module_and_data()
    )
    assert [torch.equal(images[0], item) for item in images] == [True, False, True, False]


def test_stock_checkpoint_resumes_mid_epoch_exactly(tmp_path):
    def fit(**resume):
        module, data = build_module_and_data()
        checkpointing = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
        options = QUIET | {"enable_checkpointing": True, "callbacks": [AttachHead(), checkpointing]}
        Trainer(max_epochs=4, **options).fit(module, data, **resume)
        return module.model.state_dict()

    uninterrupted = fit()
    torch.testing.assert_close(
        fit(ckpt_path=tmp_path / "step=7.ckpt"), uninterrupted, rtol=0, atol=0
    )
    assert DetectorModule.load_from_checkpoint(tmp_path / "step=7.ckpt").model.is_crisp


class SmallDetector(Detector):
    def __init__(self, width: int = 4):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 1, 1))

    def forward(self, images):
        return self.layers(images)


def make_pairs():
    samples = [item.read() for item in Shapes("edge", size=32, train=6).sources("train")]
    return [(torch.tensor(s.photo).permute(2, 0, 1), torch.tensor(s.labels[0])) for s in samples]


@pytest.mark.parametrize(
    "convert",
    [
        lambda image, label: (image, label),
        lambda image, label: (image / 255, label[None].float(), torch.ones_like(label)),
        lambda image, label: {"images": image / 255, "labels": label.long(), "name": "a"},
    ],
)
def test_detector_trains_on_user_dataloader(tmp_path, convert):
    loader = DataLoader([convert(*pair) for pair in make_pairs()], batch_size=3)
    module = DetectorModule(SmallDetector(6), head=MatchEDHead(), optimizer={"lr": 0.01})
    trainer = Trainer(max_epochs=2, callbacks=[AttachHead()], **QUIET)
    trainer.fit(module, loader, [loader, loader])
    scores = trainer.callback_metrics
    assert scores["val/crisp/ods"] == scores["val/crisp/ods/loader_1"] > 0
    assert {"loss/detector", "loss/head", "lr"} <= scores.keys()

    module.save(tmp_path / "mine.ckpt")
    prediction = edgekit.load(tmp_path / "mine.ckpt")(make_pairs()[0][0].permute(1, 2, 0).numpy())
    np.testing.assert_allclose(prediction, trainer.predict(module, loader)[0][0, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda image, label: (image.float(), label), r"must be in \[0, 1\]"),
        (lambda image, label: (image.permute(1, 2, 0), label), r"\(B, 3, H, W\)"),
        (lambda image, label: (image, label * 0.5), "only 0 and 1"),
        (lambda image, label: (image, label[1:]), "labels"),
        (lambda image, label: {"x": image, "y": label}, "no tensor of images"),
    ],
)
def test_invalid_batch_raises(convert, message):
    loader = DataLoader([convert(*pair) for pair in make_pairs()], batch_size=3)
    with pytest.raises(EdgekitError, match=message):
        Trainer(max_epochs=1, **QUIET).fit(DetectorModule(SmallDetector()), loader)


class TemperedLoss:
    def __init__(self):
        self.temperature = nn.Parameter(torch.ones(()))

    def __call__(self, logits, batch):
        return F.binary_cross_entropy_with_logits(logits * self.temperature, batch.votes)


class TemperedLossModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    forward = TemperedLoss.__call__


@pytest.mark.parametrize("loss_class", [TemperedLoss, TemperedLossModule])
def test_loss_parameters_train_and_resume(tmp_path, loss_class):
    loader, loss, resumed_loss = DataLoader(make_pairs(), batch_size=3), loss_class(), loss_class()
    trainer = Trainer(max_epochs=1, **QUIET)
    trainer.fit(DetectorModule(SmallDetector(), loss=loss), loader)
    assert loss.temperature != 1
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    Trainer(max_epochs=1, **QUIET).fit(
        DetectorModule(SmallDetector(), loss=resumed_loss), loader, ckpt_path=path
    )
    assert resumed_loss.temperature == loss.temperature


@pytest.mark.parametrize("step", [2, 6, 7])
def test_early_stop_saves_no_untrained_head(tmp_path, step):
    class StopAtStep(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop = trainer.global_step == step
            if step == 7 and trainer.should_stop:  # Simulate an untrained head.
                module.model.head.layers[-1].bias.data.fill_(-50)

    train_tiny(tmp_path, "trainer.weight_averaging=0.5", callbacks=[StopAtStep()])
    model, image = edgekit.load(tmp_path / "best.ckpt"), np.eye(32, dtype=np.uint8) * 255
    assert model.config.head is None
    assert np.array_equal(model(image), model(image, raw=True))


def test_recipe_builds_named_callbacks_and_loggers(tmp_path):
    stopping = (
        "{name: early_stopping, monitor: val/crisp/ods, mode: max, patience: 1, min_delta: 1}"
    )
    overrides = [
        f"trainer.callbacks=[{stopping}, learning_rate_monitor, model_checkpoint]",
        "trainer.loggers=[tensorboard]",
    ]
    train_tiny(tmp_path, *overrides)
    (events,) = tmp_path.rglob("events.*")
    accumulator = EventAccumulator(str(events)).Reload()
    assert [item.step for item in accumulator.Scalars("val/crisp/ods")] == [2, 5]
    assert accumulator.Images("samples")
    assert list(tmp_path.glob("checkpoints/*.ckpt"))

    train_tiny(tmp_path, *overrides, resume=True)  # A finished run does not train further.
    assert [row["step"] for row in read_metric_rows(tmp_path, "val/crisp/ods")] == [3, 6]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("callbacks=[early_stoping]", "Did you mean 'early_stopping'"),
        ("callbacks=[{name: early_stopping, monitor: x, patiense: 1}]", "Did you mean 'patience'"),
        ("callbacks=[{name: early_stopping, monitor: x, mode: up}]", "'early_stopping'.*mode"),
        ("loggers=[os.system]", "No logger is named"),
    ],
)
def test_invalid_callback_raises_before_run_directory_is_created(tmp_path, entry, message):
    with pytest.raises(EdgekitError, match=message):
        train_tiny(tmp_path / "run", f"trainer.{entry}")
    assert not (tmp_path / "run").exists()


@dataclass(frozen=True)
class RandomSource:
    name: str

    def read(self):
        image = np.random.randint(0, 256, (24, 24, 3), np.uint8)  # noqa: NPY002
        return Sample(image, np.eye(24, dtype=bool)[None])

    def problem(self):
        return None


class RandomDataset(Dataset):
    def sources(self, split):
        return [RandomSource(split)]


def test_non_repeatable_source_is_not_cached(monkeypatch):
    monkeypatch.setattr(
        "edgekit.datasets.recipe_data.open_dataset", lambda *_: RandomDataset("edge")
    )
    sums = []

    class RecordImages(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            sums.append(batch["images"].sum().item())

    for _ in range(2):
        pair = build_module_and_data("data.batch_size=1", "data.crop=96", "matched=null")
        Trainer(max_epochs=3, callbacks=[RecordImages()], **QUIET).fit(*pair)
    assert len(set(sums)) == 3
    assert sums[:3] == sums[3:]

    with pytest.raises(EdgekitError, match="changes from one `read`"):
        Trainer(max_epochs=1, **QUIET).fit(*build_module_and_data("distill.teacher=default"))


@pytest.mark.parametrize(
    "make_arguments",
    [
        lambda: {"max_time": {"seconds": 4}},
        lambda: {
            "callbacks": EarlyStopping("head_attached", patience=3, check_on_train_epoch_end=True)
        },
    ],
)
def test_last_step_is_saved_after_timer_or_early_stopping(tmp_path, make_arguments, monkeypatch):
    clock = itertools.count()  # Each call advances it by one second.
    monkeypatch.setattr("lightning.pytorch.callbacks.Timer.time_elapsed", lambda *_: next(clock))
    settings = "trainer.max_epochs=20", "trainer.check_val_every_n_epoch=3"
    train_tiny(tmp_path, *settings, log_every_n_steps=1, **make_arguments())
    saved = read_training_state(tmp_path / "last.ckpt")["global_step"]
    assert saved == read_metric_rows(tmp_path, "lr")[-1]["step"]
    assert saved % 9  # The run stopped between two validations.
    assert read_metric_rows(tmp_path, "val/crisp/ods")


def test_checkpoint_without_attached_head_loads_and_validates(tmp_path):
    module, data = build_module_and_data()
    trainer = Trainer(max_steps=2, limit_val_batches=0, **QUIET)
    trainer.fit(module, data)
    trainer.save_checkpoint(path := tmp_path / "early.ckpt")
    expected = Trainer(**QUIET).validate(module, data)[0]["val/crisp/ods"]
    headless = DetectorModule.load_from_checkpoint(path, map_location="cpu")
    assert Trainer(**QUIET).validate(headless, data, ckpt_path=path)[0]["val/crisp/ods"] == expected


def test_state_dict_round_trips_model_metadata():
    """The state dict is all that `ddp_spawn` returns from its processes."""
    (trained, data), (fresh, _) = build_module_and_data(), build_module_and_data()
    Trainer(max_epochs=1, callbacks=[AttachHead()], **QUIET).fit(trained, data)
    fresh.load_state_dict(trained.state_dict())
    assert fresh.get_config() == trained.get_config()
    assert fresh.get_config().threshold


def test_loaders_work_without_trainer_and_change_each_epoch():
    module, data = build_module_and_data()
    loader = data.train_dataloader()
    first, second = (torch.cat([batch["images"] for batch in loader]) for _ in range(2))
    assert first.shape == second.shape == (12, 3, 24, 24)
    assert not torch.equal(first, second)
    trainer = Trainer(max_epochs=1, callbacks=[AttachHead()], **QUIET)
    trainer.fit(module, loader, data.val_dataloader())
    actual = trainer.callback_metrics["val/standard/ods"].item()
    assert actual == Trainer(**QUIET).validate(module, data)[0]["val/standard/ods"] > 0


def test_second_fit_continues_lr_schedule():
    module, data = build_module_and_data("matched=null")
    trainer = Trainer(max_epochs=2, **QUIET)
    trainer.fit(module, data)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(module, data)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [GradientAccumulationScheduler({1: 3})]}, "fixed `accumulate"),
        ({"callbacks": [StochasticWeightAveraging(0.01)]}, "WeightAveraging, or"),
        ({"precision": "bf16-true"}, "need float32"),
    ],
)
def test_unsupported_trainer_settings_raise(tmp_path, arguments, message):
    with pytest.raises(EdgekitError, match=message):
        train_tiny(tmp_path, **arguments)
