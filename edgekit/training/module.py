"""The LightningModule that trains any detector, with or without the MatchED head."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor, nn

from edgekit._utils.paths import expand_path
from edgekit.config.base import validate
from edgekit.config.matched import DEFAULT_MATCHED, MatchEDConfig
from edgekit.config.model import ModelConfig
from edgekit.config.recipe import Recipe
from edgekit.config.tasks import TaskName, get_task
from edgekit.data.conversion import extract_images, to_batch
from edgekit.data.module import DataModule
from edgekit.data.sampler import derive_seed
from edgekit.datasets.bands import BAND_OPTION_KEYS
from edgekit.detectors import Detector
from edgekit.errors import EdgekitError
from edgekit.inference.pipeline import predict_batch
from edgekit.inference.predictor import Predictor
from edgekit.losses import Loss
from edgekit.matched.head import MatchEDHead
from edgekit.models.checkpoint import Checkpoint
from edgekit.models.migrations import (
    CHECKPOINT_FORMAT,
    migrate_module_state,
    migrate_optimizer_state,
)
from edgekit.models.model import Model
from edgekit.recipe import load_recipe
from edgekit.recipe.checkpoints import load_initial_checkpoint
from edgekit.registry import LOSSES, get_class_path
from edgekit.training.evaluator import Evaluator, Validation
from edgekit.training.head_schedule import get_head_start_step
from edgekit.training.initialization import build_initial_model, resolve_class_names
from edgekit.training.lightning_internals import allow_unused_parameters, use_timm_sync_batchnorm
from edgekit.training.loss_history import DivergenceError, LossHistory
from edgekit.training.metadata import ModelMetadata
from edgekit.training.objective import Objective
from edgekit.training.optimizer import build_optimizer
from edgekit.training.searches import create_searches, run_searches
from edgekit.training.throughput import ThroughputMeter

log = logging.getLogger(__name__)


class DetectorModule(LightningModule):
    """A detector and its head, for any Trainer. Add `AttachHead` to train the head.

    A batch is (images, labels), (images, labels, valid), or a dict with those keys. Images are
    (B, C, H, W), in [0, 1] or uint8. Labels are binary: (B, H, W) or (B, annotators, H, W) for one
    class, and (B, K, H, W) or (B, K, annotators, H, W) for K classes.

    Args:
        detector: The network.
        head: The MatchED head, if any.
        task: "edge", "skeleton", "saliency" or "mask".
        class_names: The name of each of the detector's classes. It defaults to "0", "1", ...
        loss: The detector's loss. It defaults to `detector.default_loss(task)`.
        tolerance: The matching radius of the scores. It defaults to the DataModule's or the task's.
        recipe: The complete recipe, which replaces `settings` and also seeds each step.
        **settings: The recipe sections `optimizer`, `schedule`, `matched` and `predict`, as dicts.

    Attributes:
        validation: The result for the first validation loader, until the next training step.
        metadata: What the model records about its training data.
        throughput: The timings of the current `fit`.
        searches_parameters: Whether `fit` and `validate` end by selecting the line threshold and
            the region level of the validated weights.

    Raises:
        EdgekitError: If a setting is invalid, or the task does not support a head.
    """

    def __init__(
        self,
        detector: Detector,
        head: MatchEDHead | None = None,
        *,
        task: TaskName = "edge",
        class_names: Sequence[str] = (),
        loss: Loss | None = None,
        tolerance: Any = None,
        recipe: Recipe | None = None,
        **settings: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.task, self.tolerance = get_task(task), tolerance
        self.model = Model(detector, head, task, class_names).train()
        if head and not self.task.is_thin:
            raise EdgekitError(
                f"MatchED pairs pixels one to one along thin lines, but the labels for {task} are "
                "filled regions. Remove the head with matched=null."
            )
        self._seeds_each_step = recipe is not None
        recipe_data = {"task": task, "detector": {"name": get_class_path(type(detector))}}
        self.recipe = recipe or validate(Recipe, recipe_data | settings, "DetectorModule")
        self.matched: MatchEDConfig = self.recipe.matched or DEFAULT_MATCHED
        self.save_hyperparameters(self.recipe.to_dict())
        loss = detector.default_loss(task) if loss is None else loss
        self.loss_state = _collect_loss_state(loss)

        if self.recipe.freeze_detector:
            detector.requires_grad_(False).eval()
        channels_last = self.recipe.trainer.channels_last
        self._memory_format = torch.channels_last if channels_last else torch.contiguous_format
        self.model.to(memory_format=self._memory_format)
        if feature_cache := self.recipe.trainer.feature_cache:
            detector.cache_features(expand_path(feature_cache))

        self.metadata = ModelMetadata()
        self.validation: Validation | None = None
        self.searches_parameters = True
        self._objective = Objective(self.model, loss, self.recipe)
        self._loss_history, self.throughput = LossHistory(), ThroughputMeter()
        self._evaluators: dict[int, Evaluator] = {}
        self.register_load_state_dict_pre_hook(_migrate_state)

    @classmethod
    def from_recipe(
        cls,
        recipe: str | Path | Recipe,
        overrides: Iterable[str] = (),
        *,
        pretrained: bool = True,
        start: Checkpoint | None = None,
        data: DataModule | None = None,
    ) -> Self:
        """Create the module of a recipe. This seeds torch's global generator.

        Args:
            recipe: The name of an installed recipe, a YAML file, or a loaded recipe.
            overrides: `KEY=VALUE` strings.
            pretrained: Whether to load pretrained weights if the recipe has no `init`.
            start: The checkpoint of the recipe's `init`, if it is already open.
            data: The data, whose channels and classes the model then takes. If the recipe has band
                options, its data is opened by default.

        Raises:
            EdgekitError: If the recipe is invalid, or `init` does not fit its detector.
        """
        recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
        torch.manual_seed(recipe.seed)
        start = start or load_initial_checkpoint(recipe)
        if not data and recipe.data and recipe.data.options.keys() & BAND_OPTION_KEYS:
            data = DataModule(recipe, start=start)
        in_channels = data.in_channels if data else None
        class_names = resolve_class_names(recipe, start, data)
        model = build_initial_model(recipe, start, in_channels, pretrained, class_names)
        loss = recipe.loss.build(LOSSES) if recipe.loss else None
        module = cls(
            model.detector,
            model.head,
            task=recipe.task,
            class_names=class_names,
            loss=loss,
            recipe=recipe,
        )
        if start:
            module.metadata = ModelMetadata.from_config(start.config)
            if start.config.in_channels != model.in_channels:
                module.metadata.bands = None
            if module.model.class_names != start.config.class_names:
                module.metadata.thresholds = {}
        return module

    @classmethod
    def load_from_checkpoint(cls, name_or_path: str | os.PathLike[str], **options: Any) -> Self:  # type: ignore[override]
        """Load any checkpoint that `edgekit.load` accepts, on the CPU.

        Args:
            name_or_path: The name of a shipped model, or a checkpoint file.
            **options: Constructor arguments. Lightning's own loading options have no effect.

        Raises:
            EdgekitError: If the checkpoint cannot be opened.
        """
        for lightning_option in "map_location", "strict", "weights_only":
            options.pop(lightning_option, None)
        checkpoint = Checkpoint.open(name_or_path)
        model, config = checkpoint.build_model(), checkpoint.config
        defaults: dict[str, Any] = {"head": model.head, "predict": config.predict.to_dict()}
        defaults["class_names"] = model.class_names
        module = cls(model.detector, task=config.task, **defaults | options)
        module.metadata = ModelMetadata.from_config(config)
        return module

    def forward(self, images: Tensor) -> Tensor:
        """Map images (B, C, H, W) in [0, 1] to probabilities (B, K, H, W)."""
        return self.model(images)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in ("32-true", "16-mixed", "bf16-mixed"):
            raise EdgekitError(
                f"The head and the losses need float32 weights, got precision {trainer.precision}. "
                "Use 32-true, bf16-mixed or 16-mixed."
            )
        if any(isinstance(item, GradientAccumulationScheduler) for item in trainer.callbacks):
            raise EdgekitError(
                "GradientAccumulationScheduler makes the number of steps unknown, but the schedule "
                "and the head depend on it. Set a fixed `accumulate_grad_batches`."
            )
        bands = self._data.band_config if self._data else None
        if bands and bands.channel_count != self.model.in_channels:
            raise EdgekitError(
                f"The data has {bands.channel_count} channel(s), but the detector takes "
                f"{self.model.in_channels}. Set its `in_channels`, or pass the DataModule as in "
                "DetectorModule.from_recipe(recipe, data=data)."
            )
        if self.model.head:
            allow_unused_parameters(trainer)
        use_timm_sync_batchnorm(trainer)

    # Training

    def configure_optimizers(self) -> Any:
        total_steps = self.trainer.estimated_stepping_batches
        head_start_step = get_head_start_step(self.trainer)
        if self.model.head and head_start_step is None and not self.model.is_crisp:
            log.warning(
                "The head will not be trained. Add AttachHead() to the Trainer's callbacks."
            )
        # A second call of `fit` continues the schedule, whereas a checkpoint restores it.
        completed_steps = 0 if self.trainer.ckpt_path else self.global_step
        optimizer, scheduler = build_optimizer(
            self.model,
            self.loss_state,
            self.recipe,
            head_start_step or 0,
            total_steps,
            completed_steps,
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_start(self) -> None:
        self.metadata.add_training_data(self._data)
        self.throughput = ThroughputMeter()

    def on_train_epoch_start(self) -> None:
        self.throughput.restart_clock()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self.throughput.start_batch()
        if self._seeds_each_step:
            micro_batch = batch_idx % self.trainer.accumulate_grad_batches
            seed = derive_seed(self.recipe.seed, self.global_step, micro_batch, self.global_rank)
            torch.manual_seed(seed)
        self.validation, self.metadata.thresholds = None, {}
        batch = to_batch(batch, *self._channel_counts, allow_synchronization=batch_idx == 0)
        batch.images = batch.images.contiguous(memory_format=self._memory_format)
        losses = self._objective.compute_losses(batch, self.global_step)
        self._loss_history.append(self.global_step, losses.names, losses.values)
        self.throughput.add_work(
            len(batch.images) * self.trainer.world_size, losses.matching_seconds
        )
        return losses.total

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        trainer = self.trainer
        is_logging_step = False
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            is_periodic = trainer.global_step % (trainer.log_every_n_steps or 1) == 0
            is_logging_step = is_periodic or trainer.should_stop
            self._log_losses(clear=is_logging_step)
        self.throughput.end_batch()
        if is_logging_step:
            self._log_values(self.throughput.pop_interval().to_metrics())

    def on_train_end(self) -> None:
        self._loss_history.receive(
            wait=True
        )  # This also drops a CUDA event, which cannot be pickled.
        if self.trainer.is_global_zero and self.throughput.total.seconds:
            log.info("%s", self.throughput.total.describe(self.device.type != "cpu"))
        self._search_parameters()

    def _log_losses(self, clear: bool) -> None:
        if means := self._loss_history.compute_means(clear):
            self._log_values(means, prog_bar=True)
            lr = self.trainer.optimizers[0].param_groups[0]["lr"]
            self._log_values({"lr": lr, "head_attached": float(self.model.is_crisp)})

    def _log_values(self, values: Mapping[str, float], prog_bar: bool = False) -> None:
        if self.trainer.training:  # Lightning would copy each float to the GPU and synchronize.
            tensors = {name: torch.tensor(value, device="cpu") for name, value in values.items()}
            self.log_dict(tensors, prog_bar=prog_bar, batch_size=1)
        else:  # All ranks have the same values, but Lightning warns unless it reduces them.
            self.log_dict(values, prog_bar=prog_bar, batch_size=1, sync_dist=True)

    @property
    def _channel_counts(self) -> tuple[int, int]:
        return self.model.in_channels, self.model.num_classes

    @property
    def _data(self) -> DataModule | None:
        """The Trainer's edgekit DataModule, or None for any other source of batches."""
        with suppress(RuntimeError, AttributeError):  # It has no Trainer, or runs under Fabric.
            if isinstance(data := self.trainer.datamodule, DataModule):
                return data
        return None

    # Validation, testing and prediction

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        trainer = self.trainer
        batch_counts = trainer.num_val_batches
        if trainer.sanity_checking:
            batch_counts = trainer.num_sanity_val_batches
        self._evaluate(batch, batch_idx, dataloader_idx, trainer.val_dataloaders, batch_counts)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        loaders, batch_counts = self.trainer.test_dataloaders, self.trainer.num_test_batches
        self._evaluate(batch, batch_idx, dataloader_idx, loaders, batch_counts)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Return probabilities (B, K, H, W), through the same pipeline as `edgekit.load`."""
        return self._predict_maps(extract_images(batch, self.model.in_channels))[1]

    def on_validation_epoch_end(self) -> None:
        self.validation = validation = self._log_scores("val")
        if validation and not self.trainer.sanity_checking:
            if self.trainer.state.fn == "fit":
                self._log_losses(clear=True)
            if not self._data or self._data.holds_out_val:
                self.metadata.thresholds = validation.thresholds

    def on_validation_end(self) -> None:
        self.throughput.restart_clock()
        if self.trainer.state.fn == "validate":
            self._search_parameters()

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def cancel_evaluation(self) -> None:
        """Discard an interrupted validation or test, and stop its background scoring."""
        while self._evaluators:
            self._evaluators.popitem()[1].cancel()

    def _predict_maps(self, images: Tensor, raw: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the raw and the crisp maps. `raw` is a frozen detector's cached output."""
        if self.recipe.freeze_detector and raw is not None:
            return raw, self.model.apply_head(raw)
        return predict_batch(self.model, self._get_prediction_config(), images)

    def _get_prediction_config(self) -> ModelConfig:
        """Return the config of the current weights. Unlike `get_config`, it takes any detector."""
        update = self.metadata.thresholds | {
            "class_names": self.model.class_names,
            "head": self.model.head.shape if self.model.head and self.model.is_crisp else None,
            "working_size": self.metadata.working_size,
            "line_profile": self.metadata.line_profile,
        }
        return self.recipe.to_model_config().model_copy(update=update)

    @property
    def _scoring_tolerance(self) -> Any:
        return self.tolerance or (self._data.tolerance if self._data else None)

    def _search_parameters(self) -> None:
        is_held_out = not self._data or self._data.holds_out_val
        if not (self.searches_parameters and self.validation and is_held_out):
            return
        config = self._get_prediction_config()
        if searches := create_searches(config, self._scoring_tolerance, self.device):
            loader = _select_loader(self.trainer.val_dataloaders, 0)
            values = run_searches(searches, self.model, config, self.trainer, loader)
            self.metadata.thresholds = self.metadata.thresholds | values

    def _evaluate(
        self, batch: Any, batch_index: int, loader_index: int, loaders: Any, batch_counts: list
    ) -> None:
        if batch_index == 0:
            self._evaluators[loader_index] = Evaluator(
                self.task,
                self._scoring_tolerance,
                self.model.class_names,
                self._predict_maps,
                _select_loader(loaders, loader_index),
                self.device,
            )
        has_next_batch = batch_index + 1 < batch_counts[loader_index] < float("inf")
        batch = to_batch(batch, *self._channel_counts)
        self._evaluators[loader_index].update(batch, flush=not has_next_batch)

    def _log_scores(self, stage: str) -> Validation | None:
        evaluators = [self._evaluators.pop(index) for index in sorted(self._evaluators)]
        is_finite = all(evaluator.is_finite for evaluator in evaluators)
        if not self.trainer.strategy.reduce_boolean_decision(is_finite):
            raise DivergenceError.at_step("A validation map", self.global_step)
        results = [evaluator.compute(self.model.is_crisp) for evaluator in evaluators]
        for index, result in enumerate(results):
            suffix = f"/loader_{index}" if index else ""
            self._log_values({f"{stage}/{key}{suffix}": x for key, x in result.scores.items()})
        return results[0] if results else None

    # Checkpoints

    def get_config(self) -> ModelConfig:
        """Return the configuration that `save` stores with the weights."""
        return self.model.get_config(predict=self.recipe.predict, **self.metadata.to_dict())

    def to_predictor(self, device: str | torch.device | None = None) -> Predictor:
        """Copy the current weights into a model like that of `edgekit.load`, without a file.

        Args:
            device: A torch device. Defaults to this module's.

        Returns:
            The model, with `lines`, `draw_overlay` and the other outputs. Training does not
            change it.

        Raises:
            EdgekitError: If a detector argument is not plain data.
        """
        weights = {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            for name, value in self.model.state_dict().items()
        }
        checkpoint = Checkpoint(self.get_config(), weights)
        checkpoint = checkpoint if checkpoint.config.head else checkpoint.without_head()
        with torch.random.fork_rng(devices=[]):  # Building a network draws its initial weights.
            return Predictor(checkpoint, device or self.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model for `edgekit.load` and the commands. Only rank 0 writes.

        Args:
            path: The checkpoint file, which is replaced if it exists.

        Raises:
            EdgekitError: If a weight is not finite, or a detector argument is not plain data.
        """
        checkpoint = Checkpoint(self.get_config(), self.model.state_dict(), self._get_provenance())
        self._require_finite(checkpoint.weights.values())
        if self.global_rank == 0:
            checkpoint.save(expand_path(path))

    def get_extra_state(self) -> dict[str, Any]:
        """Put the metadata in the state dict, which is all that `ddp_spawn` sends back."""
        return self.metadata.to_dict()

    def set_extra_state(self, state: dict[str, Any] | None) -> None:
        if state:
            config = ModelConfig(
                detector=self.recipe.detector,
                in_channels=self.model.in_channels,
                class_names=self.model.class_names,
                **state,
            )
            self.metadata = ModelMetadata.from_config(config)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what `edgekit.load` needs to open a Lightning checkpoint as a model."""
        checkpoint["unlogged_losses"] = self._loss_history.to_dict()
        state = checkpoint["state_dict"]
        self._require_finite((*self.model.parameters(), *state.values()))
        # Weight averaging saves a copy of the module, whose extra state is out of date.
        state["_extra_state"] = self.get_extra_state()
        if self.model.head:
            state["model.head._extra_state"] = self.model.head.get_extra_state()
        checkpoint.update(
            edgekit_format=CHECKPOINT_FORMAT, model=None, recipe=self._get_provenance()
        )
        with suppress(EdgekitError):  # A detector that cannot be rebuilt can still resume.
            checkpoint["model"] = self.get_config().to_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate_optimizer_state(checkpoint, self, self.loss_state, self.recipe.optimizer.lr)
        self._loss_history = LossHistory(checkpoint.get("unlogged_losses"))
        if config := checkpoint.get("model"):
            self.metadata = ModelMetadata.from_config(
                ModelConfig.from_dict(config, "The checkpoint")
            )

    def _get_provenance(self) -> dict[str, Any]:
        """Return the recipe, with the `data` section of the DataModule that is in use."""
        recipe = self.recipe.to_dict()
        return recipe | {"data": self._data.recipe.to_dict()["data"]} if self._data else recipe

    def _require_finite(self, weights: Iterable[Any]) -> None:
        if not all(weight.isfinite().all() for weight in weights if isinstance(weight, Tensor)):
            raise DivergenceError.at_step("A weight", self.global_step)


def _select_loader(loaders: Any, index: int) -> Any:
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    return loaders[index] if isinstance(loaders, list | tuple) else loaders


def _migrate_state(module: DetectorModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    migrate_module_state(state, prefix, has_head=module.model.head is not None)


def _collect_loss_state(loss: Loss) -> nn.Module:
    """Return `loss` if it is a module, or else a module of the modules and parameters it holds."""
    if isinstance(loss, nn.Module):
        return loss
    container = nn.Module()
    for name, value in getattr(loss, "__dict__", {}).items():
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(container, name, value)
    return container
