"""Reporting each validation to the user."""

import io
import logging
from functools import partial
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from edgekit.reports.image_grid import make_image_grid
from edgekit.training.callbacks.protocols import ValidatedModule
from edgekit.training.evaluator import EXAMPLE_COLUMNS, Validation
from edgekit.training.loggers.wandb import RunWandbLogger
from edgekit.training.run_directory import RunDirectory

log = logging.getLogger(__name__)


class ValidationReporter(Callback):
    """Logs the primary scores, writes `samples.png`, and sends example images to the loggers."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    def on_validation_end(self, trainer: Trainer, module: ValidatedModule) -> None:
        validation, step_index = module.validation, trainer.global_step - 1
        if not (validation and trainer.is_global_zero) or trainer.sanity_checking:
            return
        scores = "  ".join(
            f"{protocol} {module.task.primary_metric} {score:.4f}"
            for protocol, score in validation.primary_scores.items()
        )
        log.info("step %d/%s  %s", trainer.global_step, trainer.estimated_stepping_batches, scores)
        grid = make_image_grid(validation.examples, EXAMPLE_COLUMNS)
        Image.fromarray(grid).save(png := io.BytesIO(), format="PNG", compress_level=1)
        self._directory.write_unless_edited(self._directory.samples, png.getvalue())
        for logger in trainer.loggers:
            if isinstance(logger, RunWandbLogger):
                logger.log_media(partial(_build_wandb_media, validation), step_index)
            elif isinstance(logger, WandbLogger):
                logger.log_metrics(_build_wandb_media(validation), step_index)
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image("samples", grid, step_index, dataformats="HWC")


def _build_wandb_media(validation: Validation) -> dict[str, Any]:
    """Return the `samples` table and a `pr/PROTOCOL` plot for each curve of `validation`."""
    import wandb

    examples = [list(map(wandb.Image, row)) for row in validation.examples]
    media: dict[str, Any] = {"samples": wandb.Table(list(EXAMPLE_COLUMNS), examples)}
    for protocol, curve in validation.curves.items():
        points = [list(map(float, point)) for point in zip(*curve, strict=True)]
        table = wandb.Table(["recall", "precision"], points)
        media[f"pr/{protocol}"] = wandb.plot.line(table, "recall", "precision", title=protocol)
    return media
