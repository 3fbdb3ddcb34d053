"""`train`: a whole run, from a recipe to its final scores."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, StochasticWeightAveraging
from lightning.pytorch.loggers import Logger

from edgekit._utils.allocator import keep_freed_memory
from edgekit._utils.console import stderr_console
from edgekit._utils.paths import expand_path
from edgekit.data.module import DataModule
from edgekit.distributed.rank_group import RankGroup
from edgekit.distributed.signals import SignalHandler
from edgekit.errors import EdgekitError
from edgekit.inference.crf import require_crf
from edgekit.models.checkpoint import Checkpoint
from edgekit.recipe import Recipe, load_recipe
from edgekit.recipe.checkpoints import load_initial_checkpoint
from edgekit.registry import CALLBACKS
from edgekit.scoring.result import Result
from edgekit.training.callbacks.artifacts import RunArtifactsCallback
from edgekit.training.callbacks.checkpoint import RunCheckpoint
from edgekit.training.callbacks.final_validation import FinalValidation
from edgekit.training.callbacks.head import AttachHead
from edgekit.training.callbacks.reporting import ValidationReporter
from edgekit.training.callbacks.weight_averaging import MovingAverage
from edgekit.training.lightning_internals import shut_down_train_loader
from edgekit.training.module import DetectorModule
from edgekit.training.plugins import build_plugin
from edgekit.training.resume import SavedRun
from edgekit.training.run_directory import RunDirectory
from edgekit.training.searches import create_searches, run_searches
from edgekit.training.trainer import build_trainer, count_devices, limit_torch_threads


@dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        folder: The run directory.
        result: The final scores of `best.ckpt`. None on ranks other than 0, after a
            `fast_dev_run`, and if the data has no held-out image to score.
    """

    folder: Path
    result: Result | None


def train(
    recipe: str | Path,
    overrides: Iterable[str] = (),
    out: str | Path | None = None,
    resume: bool = False,
    callbacks: Callback | Sequence[Callback] | None = (),
    logger: Logger | Iterable[Logger] | bool | None = None,
    **trainer_arguments: Any,
) -> Run:
    """Train a recipe and score its best checkpoint, as `edgekit train` does.

    Args:
        recipe: The name of an installed recipe, or a YAML file.
        overrides: `KEY=VALUE` changes to the recipe.
        out: The run directory. By default `runs/RECIPE`, with a numeric suffix if that exists.
        resume: Continue the run in `out`, or start it there if it has no checkpoint.
        callbacks: Added to the recipe's callbacks.
        logger: Added to the recipe's loggers. False turns off all but `metrics.csv`.
        **trainer_arguments: Arguments of Lightning's `Trainer`, which override the recipe's.

    Returns:
        The run directory and the final scores.

    Raises:
        EdgekitError: If the recipe, the data or the directory is unusable, or another rank fails.
        SystemExit: With status 143 on SIGTERM and 130 on SIGINT, after the run has been saved.
    """
    name = Path(recipe).stem if Path(recipe).suffix else str(recipe)
    path = expand_path(out or Path("runs", name.replace("/", "-")))
    directory = RunDirectory(path, resume, may_rename=not out)
    overrides = list(overrides)
    callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
    if logger is not False:
        logger = [logger] if isinstance(logger, Logger) else logger
        logger = list(logger) if isinstance(logger, Iterable) else []
    worker = partial(train, recipe, overrides, out, resume, callbacks, logger, **trainer_arguments)
    with (
        _silence_lightning(),
        SignalHandler() as signals,
        RunArtifactsCallback(directory, None if logger is False else logger, signals) as artifacts,
        RankGroup(signals) as group,
        _explain_out_of_memory(),
    ):
        has_checkpoint = resume and directory.last_checkpoint.exists()
        saved_run = SavedRun(directory.last_checkpoint) if has_checkpoint else None
        saved_recipe = saved_run.recipe if saved_run and saved_run.step else None
        resolved = _merge_arguments(load_recipe(recipe, overrides, saved_recipe), trainer_arguments)
        _validate_recipe(resolved)
        if group.rank:
            logging.getLogger("edgekit").setLevel(logging.ERROR)
        device_count = count_devices(resolved.trainer)
        group.launch(worker, device_count, resolved.trainer.num_nodes, rerun_script=True)
        limit_torch_threads(device_count)
        trainer = _fit(
            resolved, saved_run, artifacts, group, device_count, callbacks, trainer_arguments
        )
        group.disconnect()
        result = None
        if trainer.is_global_zero and not trainer.fast_dev_run:
            signals.allow_exit()
            result = artifacts.write_final_scores(trainer.strategy.root_device)
    return Run(directory.path, result)


def _merge_arguments(recipe: Recipe, trainer_arguments: dict[str, Any]) -> Recipe:
    """Move the arguments that a recipe can hold into it, so that `recipe.yaml` records them."""
    for key, value in list(trainer_arguments.items()):
        data = recipe.to_dict()
        data["trainer"][key] = value
        with suppress(EdgekitError):
            merged = Recipe.from_dict(data)
            # To Lightning, a limit of 1.0 is all batches and a limit of 1 is one batch.
            if type(dict(merged.trainer)[key]) is type(value):
                recipe = merged
                del trainer_arguments[key]
    return recipe


def _validate_recipe(recipe: Recipe) -> None:
    if not (recipe.trainer.max_epochs or recipe.trainer.max_steps):
        raise EdgekitError(
            "The recipe sets no training length. Set `trainer.max_epochs` or `trainer.max_steps`."
        )
    if recipe.predict.crf:
        require_crf(recipe.task)


def _fit(
    recipe: Recipe,
    saved_run: SavedRun | None,
    artifacts: RunArtifactsCallback,
    group: RankGroup,
    device_count: int,
    user_callbacks: Sequence[Callback],
    trainer_arguments: dict[str, Any],
) -> Trainer:
    directory, cap_tolerance = artifacts.directory, True
    if saved_run and saved_run.step:
        start = saved_run.load_model() if recipe.init else None
        cap_tolerance = bool(saved_run.recipe.data and saved_run.recipe.data.tolerance)
    else:
        start = load_initial_checkpoint(recipe)
    data = DataModule(recipe, start=start, cap_tolerance=cap_tolerance)
    callbacks = [artifacts, *_build_callbacks(recipe, user_callbacks), FinalValidation()]
    callbacks += [ValidationReporter(directory), RunCheckpoint(directory, data, group)]
    trainer = build_trainer(recipe.trainer, device_count, callbacks, **trainer_arguments)

    artifacts.prepare_run(data, saved_run)
    checkpoint_path = directory.last_checkpoint if artifacts.resumed_run else None
    module = DetectorModule.from_recipe(
        data.recipe, pretrained=not checkpoint_path, start=start, data=data
    )
    module.searches_parameters = False  # The best weights need not be the last.
    data.check()
    if trainer.strategy.root_device.type == "cpu":
        keep_freed_memory(1024)  # This has no effect unless `tune_allocator` was called.
    try:
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint_path)
    finally:
        shut_down_train_loader(trainer)
    if not trainer.fast_dev_run:
        _search_parameters(trainer, data, directory, group.signals)
    return trainer


def _search_parameters(
    trainer: Trainer, data: DataModule, directory: RunDirectory, signals: SignalHandler
) -> None:
    """Add the searched parameters to `best.ckpt`. After an interruption, resuming repeats this."""
    signals.allow_exit()
    best = trainer.strategy.broadcast(
        Checkpoint.open_with_split(directory.best_checkpoint) if trainer.is_global_zero else None
    )
    device = trainer.strategy.root_device
    assert best
    values = {}
    if searches := create_searches(best.config, data.tolerance, device):
        model = best.build_model().to(device)
        values = run_searches(searches, model, best.config, trainer, data.val_dataloader())
    signals.defer_exit()
    if trainer.is_global_zero and any(value is not None for value in values.values()):
        directory.save_best_checkpoint(best.with_config(**values))


def _build_callbacks(recipe: Recipe, user_callbacks: Sequence[Callback]) -> list[Callback]:
    config = recipe.trainer
    callbacks = [build_plugin(entry, CALLBACKS, Callback) for entry in config.callbacks]
    callbacks += user_callbacks

    def has_callback(callback_class: type[Callback]) -> bool:
        return any(isinstance(callback, callback_class) for callback in callbacks)

    if has_callback(StochasticWeightAveraging):
        raise EdgekitError(
            "StochasticWeightAveraging applies its average after the last validation, too late "
            "for best.ckpt. Use Lightning's WeightAveraging, or `trainer.weight_averaging`."
        )
    if recipe.matched and not has_callback(AttachHead):
        callbacks.insert(0, AttachHead())
    if config.weight_averaging:
        callbacks.insert(0, MovingAverage(config.weight_averaging))
    if config.enable_progress_bar and stderr_console.is_terminal and not has_callback(ProgressBar):
        callbacks.append(RichProgressBar(console_kwargs={"stderr": True}))
    return callbacks


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EdgekitError(
            "The GPU ran out of memory. Lower `data.batch_size`, and raise "
            "`trainer.accumulate_grad_batches` by the same factor to keep the global batch."
        ) from None


@contextmanager
def _silence_lightning() -> Iterator[None]:
    """Hide Lightning's banners, and its advice on settings that edgekit has chosen."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning.*", category=FutureWarning)
        warnings.filterwarnings("ignore", ".*find_unused_parameters=True was specified")
        warnings.filterwarnings("ignore", ".*your dataloader is not resumable")  # Its sampler is.
        warnings.filterwarnings("ignore", "Grad strides do not match")
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
