"""Scoring a model on a named data set, with the result stored and reused while it is current."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import replace

from edgekit.config.recipe import DataConfig
from edgekit.datasets.digest import compute_sources_digest
from edgekit.datasets.recipe_data import RecipeData
from edgekit.errors import EdgekitError
from edgekit.inference.evaluation import evaluate_checkpoint
from edgekit.io.ownership import is_owned
from edgekit.io.result_directory import ResultDirectory
from edgekit.models.checkpoint import Checkpoint
from edgekit.registry import __version__
from edgekit.reports.outputs import INPUTS_FILE
from edgekit.reports.stored_results import read_stored_result
from edgekit.scoring.result import SCORES_FILE, Result

log = logging.getLogger(__name__)


def compute_inputs_digest(checkpoint: Checkpoint, data: DataConfig) -> str:
    """Return a SHA-256 digest of all that the model's score on `data` depends on.

    It covers the contents of the weights, images and labels, but not their paths.

    Raises:
        EdgekitError: If the data set cannot be opened.
    """
    config = checkpoint.config
    recipe_data = RecipeData(
        data, config.task, config.seen, config.sensor_range, config.resolve_bands()
    )
    inputs = [
        __version__,
        checkpoint.compute_digest(),
        config.model_dump(mode="json", exclude_defaults=True, exclude={"trained_on"}),
        data.model_dump(mode="json", exclude_defaults=True, exclude={"root"}),
        compute_sources_digest(recipe_data.dataset, recipe_data.sources(recipe_data.report_split)),
    ]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def load_or_evaluate(
    checkpoint: Checkpoint,
    data: DataConfig,
    inputs_digest: str,
    directory: ResultDirectory,
    device: str = "auto",
) -> Result:
    """Return the result in `directory` if it has the same inputs, or else compute and store it.

    Args:
        checkpoint: The model. Its recipe's data set is not used.
        data: The data set to score on.
        inputs_digest: `compute_inputs_digest` of both.
        directory: The directory of this model's result on this data set.
        device: A torch device, or "auto" for a GPU if there is one.

    Raises:
        EdgekitError: As `evaluate_checkpoint` and `ResultDirectory.write` do.
    """
    # The record also covers the scores, so that it does not vouch for files from another command.
    with suppress(EdgekitError, OSError):
        scores_path, record_path = directory.path / SCORES_FILE, directory.path / INPUTS_FILE
        record = _format_record(inputs_digest, scores_path.read_bytes())
        is_current = is_owned(record_path) and record_path.read_bytes() == record
        if is_current and (result := read_stored_result(directory.path, ()).result):
            log.info("Reusing %s.", directory.path)
            return result
    log.info("Computing %s.", directory.path)
    result = evaluate_checkpoint(replace(checkpoint, recipe={"data": data.to_dict()}), device)
    files = result.render_files()
    directory.write(files | {INPUTS_FILE: _format_record(inputs_digest, files[SCORES_FILE])})
    return result


def _format_record(inputs_digest: str, scores: bytes) -> bytes:
    record = {"inputs": inputs_digest, "scores": hashlib.sha256(scores).hexdigest()}
    return f"{json.dumps(record, indent=2)}\n".encode()
