"""Each private name of Lightning that edgekit uses, checked by its effect on a plain module."""

import copy
import inspect
import multiprocessing
import signal

import pytest
import timm
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from edgekit.training import lightning_internals as internals

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

EPOCH_STEPS = 3


class RecordingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.events = nn.Linear(1, 1), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(torch.ones(EPOCH_STEPS, 1))

    def val_dataloader(self):
        return DataLoader(torch.ones(1, 1))

    def training_step(self, batch, batch_idx):
        self.record_event(f"train {batch_idx}")
        return self.layer(batch).sum()

    def validation_step(self, batch):
        self.record_event("validate")

    def on_train_epoch_end(self):
        self.record_event("end epoch")

    def record_event(self, name):
        logged_step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.events.append((name, self.current_epoch, self.global_step, logged_step))


def build_trainer(**arguments):
    disabled = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    defaults = {"accelerator": "cpu", "num_sanity_val_steps": 0} | dict.fromkeys(disabled, False)
    return Trainer(**defaults | arguments)


@pytest.mark.parametrize(
    ("step", "validation_pending", "arguments"),
    [
        (3, False, {"max_epochs": 3}),
        (4, False, {"max_epochs": 3}),
        (3, True, {"max_epochs": 3}),
        (9, True, {"max_epochs": 3}),
        (3, True, {"max_steps": 6}),
        (6, True, {"max_steps": 6}),
        (4, True, {"max_epochs": 3, "val_check_interval": 1}),
    ],
)
def test_rebuilt_loop_state_continues_like_uninterrupted_fit(
    tmp_path, step, validation_pending, arguments
):
    class Save(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == step:
                torch.save(internals.dump_checkpoint(trainer), tmp_path / "last.ckpt")

    class Resume(Callback):
        pending = None

        def on_load_checkpoint(self, trainer, module, checkpoint):
            checkpoint["loops"] = internals.build_loop_state(
                step, EPOCH_STEPS, 1, validation_pending
            )
            if validation_pending:
                self.pending = internals.PendingValidation(trainer, step)

        def on_train_epoch_start(self, *_):
            if self.pending:
                self.pending.run_validation()

        def on_train_epoch_end(self, *_):
            if self.pending:
                self.pending.finish_epoch()
                self.pending = None

    uninterrupted, resumed = RecordingModule(), RecordingModule()
    build_trainer(callbacks=[Save()], **arguments).fit(uninterrupted)
    build_trainer(callbacks=[Resume()], **arguments).fit(resumed, ckpt_path=tmp_path / "last.ckpt")

    first_event = "validate" if validation_pending else f"train {step % EPOCH_STEPS}"
    keys = [(name, global_step) for name, _, global_step, _ in uninterrupted.events]
    assert resumed.events == uninterrupted.events[keys.index((first_event, step)) :]
    assert torch.equal(resumed.layer.weight, uninterrupted.layer.weight)


def test_sigterm_handling_is_disabled(caplog):
    class RecordHandler(Callback):
        def on_train_start(self, *_):
            handlers.append(signal.getsignal(signal.SIGTERM))

    handlers, trainer = [], build_trainer(max_steps=1, callbacks=[RecordHandler()])
    internals.disable_sigterm_handling(trainer)
    trainer.fit(RecordingModule())
    assert handlers == [signal.getsignal(signal.SIGTERM)]
    assert "SIGTERM may not save" not in caplog.text
    advance_source = inspect.getsource(trainer.fit_loop.epoch_loop.advance)
    assert "self._broadcast_sigterm_tensor()" in advance_source


def test_train_loader_workers_are_shut_down_after_error_in_validation():
    class FailingModule(RecordingModule):
        def train_dataloader(self):
            return DataLoader(torch.ones(2, 1), num_workers=1, persistent_workers=True)

        def validation_step(self, batch):
            raise InterruptedError

    trainer, other_children = build_trainer(max_epochs=1), set(multiprocessing.active_children())
    with pytest.raises(InterruptedError):
        trainer.fit(FailingModule())
    assert len(set(multiprocessing.active_children()) - other_children) == 1
    internals.shut_down_train_loader(trainer)
    assert not set(multiprocessing.active_children()) - other_children


def test_unused_parameters_are_allowed_as_by_public_argument():
    trainer = build_trainer(strategy="ddp", devices=2)
    internals.allow_unused_parameters(trainer)
    assert trainer.strategy._ddp_kwargs == DDPStrategy(find_unused_parameters=True)._ddp_kwargs


@pytest.mark.parametrize(("strategy", "expected"), [("ddp", False), ("ddp_spawn", True)])
def test_spawning_strategies_are_detected(strategy, expected):
    assert internals.spawns_processes(build_trainer(strategy=strategy, devices=2)) == expected


def test_average_module_holds_final_weights():
    callback, module = WeightAveraging(), RecordingModule()
    assert internals.get_average_module(callback) is None
    build_trainer(max_epochs=1, callbacks=[callback]).fit(module)
    average = internals.get_average_module(callback)
    assert average is not module
    assert torch.equal(average.layer.weight, module.layer.weight)


@torch.no_grad()
def test_sync_batchnorm_keeps_activations_of_timm_layers():
    trainer = build_trainer(strategy="ddp", devices=2, sync_batchnorm=True)
    internals.use_timm_sync_batchnorm(trainer)
    layer_sync = trainer.strategy._layer_sync
    assert "self._layer_sync.apply(" in inspect.getsource(DDPStrategy.setup)

    original = timm.create_model("test_efficientnet").eval()
    images = torch.randn(2, 3, 32, 32)
    model = layer_sync.apply(copy.deepcopy(original))
    assert isinstance(model.bn1, nn.SyncBatchNorm)
    assert torch.equal(model.forward_features(images), original.forward_features(images))

    for network in model, original:  # A device transfer replaces buffers in the same way.
        network.bn1.running_mean = network.bn1.running_mean + 1
    model = layer_sync.revert(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    assert torch.equal(model.forward_features(images), original.forward_features(images))
