"""A grid of runs over settings and seeds. Each run is a separate `edgekit train --resume`."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from edgekit._utils.cores import count_usable_cores
from edgekit.config.recipe import SweepConfig
from edgekit.distributed.signals import PARENT_PID_VARIABLE
from edgekit.errors import EdgekitError, format_bullet_list
from edgekit.io import ownership
from edgekit.io.yaml import dump_yaml
from edgekit.recipe import Recipe, load_recipe
from edgekit.recipe.loading import list_model_sources, resolve_recipe
from edgekit.reports.methods import SWEEP_FILE
from edgekit.training.resume import describe_recipe_changes
from edgekit.training.run_directory import RunDirectory

log = logging.getLogger(__name__)

MAX_RUNS = 1000
_ATTEMPT_HEADER = "=== A new attempt ===\n"


@dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        setting: The label that the runs of one grid point share.
        directory: The run directory.
        recipe: The resolved recipe, with the run's seed.
    """

    setting: str
    directory: Path
    recipe: Recipe

    @property
    def recipe_path(self) -> Path:
        return self.directory.with_suffix(".yaml")

    @property
    def log_path(self) -> Path:
        return self.directory.with_suffix(".log")


def plan_trials(
    name: str,
    overrides: Iterable[str],
    grid: Mapping[str, Any],
    seed_count: int | None,
    output_directory: Path,
) -> list[Trial]:
    """List and validate every run of a sweep.

    Args:
        name: The name of an installed recipe, or a YAML file.
        overrides: `KEY=VALUE` changes for all runs.
        grid: The values of each recipe key, in addition to the recipe's `sweep.over`.
        seed_count: The number of runs of each setting, or None for the recipe's `sweep.seeds`.
        output_directory: The directory of the sweep.

    Raises:
        EdgekitError: If a recipe is invalid, or there are more than `MAX_RUNS` runs.
    """
    overrides = list(overrides)
    # All runs use one revision of a remote model, also when the sweep is continued.
    saved_recipes = map(resolve_recipe, sorted(output_directory.glob("*/seed-*/recipe.yaml")))
    pinned_sources = [source for data in saved_recipes for source in list_model_sources(data)]
    config = load_recipe(name, overrides, None, pinned_sources).sweep or SweepConfig()
    grid, seed_count = {**config.over, **grid}, seed_count or config.seeds
    variants = config.variants or {"": {}}
    if (run_count := len(variants) * prod(map(len, grid.values())) * seed_count) > MAX_RUNS:
        raise EdgekitError(f"The sweep has {run_count:,} runs, over the limit of {MAX_RUNS:,}.")

    trials: dict[Path, Trial] = {}
    for seed_offset, variant, *values in product(range(seed_count), variants, *grid.values()):
        point = dict(zip(grid, values, strict=True))
        labels = (variant, *(f"{key}={_format_value(value)}" for key, value in point.items()))
        setting = ", ".join(filter(None, labels)) or Path(name).stem
        changes = variants[variant] | point | {"sweep": None}
        point_overrides = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
        data = load_recipe(name, [*overrides, *point_overrides], None, pinned_sources).to_dict()
        pinned_sources += list_model_sources(data)
        data["seed"] += seed_offset
        if wandb := data["wandb"]:
            wandb["group"] = wandb["group"] or output_directory.resolve().name
            wandb["name"] = f"{setting}, seed {data['seed']}"
        directory_name = re.sub(r"[^\w=.+-]+|^\.", "_", setting)[:200]
        directory = output_directory / directory_name / f"seed-{data['seed']}"
        if directory in trials:
            raise EdgekitError(f"Two of the sweep's settings would share {directory.parent}.")
        if (
            data["trainer"]["devices"] not in ("auto", -1, 1, [0])
            or data["trainer"]["num_nodes"] > 1
        ):
            raise EdgekitError(
                "A sweep gives each run one device. Set `trainer.devices=1`, and keep the global "
                "batch with `trainer.accumulate_grad_batches`."
            )
        trials[directory] = Trial(setting, directory, Recipe.from_dict(data))
    return list(trials.values())


def list_unfinished_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that have no current scores.

    Raises:
        EdgekitError: If a finished run had other inputs than its trial has now, since the
            comparison would then average runs that differ in more than their seed.
    """
    from edgekit.data.module import DataModule
    from edgekit.training.digests import (
        TEST_DIGEST_KEY,
        compute_training_digests,
        describe_content_changes,
    )

    unfinished_trials, conflicts = [], []
    digest_cache: dict[str, tuple[dict[str, str], str]] = {}
    for trial in trials:
        directory, recipe = RunDirectory(trial.directory), trial.recipe
        if not directory.scores.exists():
            unfinished_trials.append(trial)
            continue
        changes = _list_recipe_changes(load_recipe(directory.recipe), recipe)
        if not changes and directory.digests.exists():  # Older runs have no digests.
            key = recipe.model_dump_json(include={"task", "data", "distill", "init"})
            if key not in digest_cache:
                data = DataModule(recipe)
                digest_cache[key] = (
                    compute_training_digests(data, include_init=True),
                    data.test_digest,
                )
            digests, test_digest = digest_cache[key]
            saved_digests = json.loads(directory.digests.read_bytes())
            changes = describe_content_changes(saved_digests, digests)
            if saved_digests.get(TEST_DIGEST_KEY) != test_digest:
                unfinished_trials.append(trial)  # Resuming a finished run scores it again.
        conflicts += [f"{trial.directory}: {change}" for change in changes]
    if conflicts:
        raise EdgekitError(
            "The recipe or the data has changed since these runs of the sweep finished. Undo the "
            f"change, or choose another --out:{format_bullet_list(conflicts)}"
        )
    return unfinished_trials


def write_sweep_file(trials: Sequence[Trial], output_directory: Path) -> None:
    """Write the run directories of each setting to the file that `edgekit compare` reads."""
    settings: dict[str, list[str]] = {}
    for trial in trials:
        relative_path = trial.directory.relative_to(output_directory).as_posix()
        settings.setdefault(trial.setting, []).append(relative_path)
    text = json.dumps({"format": 1, "settings": settings}, indent=1)
    path = output_directory / SWEEP_FILE
    has_header = path.is_file() and path.read_bytes().startswith(text.partition(": {")[0].encode())
    _write_file(path, text, is_sweep_output=has_header)


def select_array_trials(trials: Sequence[Trial]) -> Sequence[Trial]:
    """Return this task's shard of `trials` in a SLURM array of any length, or else all of them."""
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return trials
    task_id, first_id, last_id, task_count = (
        int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "MAX", "COUNT")
    )
    if last_id - first_id + 1 != task_count:
        raise EdgekitError(
            f"The SLURM array has {task_count} tasks with ids from {first_id} to {last_id}. A "
            "sweep needs consecutive ids, as in --array=0-5."
        )
    return trials[task_id - first_id :: task_count]


def build_job_environments(job_count: int | None, use_gpus: bool) -> list[dict[str, str]]:
    """Build the variables that give each concurrent run one GPU and an equal part of the cores.

    Args:
        job_count: The number of concurrent runs. By default one for each GPU, or else one.
        use_gpus: Whether to assign the visible GPUs.
    """
    import torch

    gpu_ids = [str(index) for index in range(torch.cuda.device_count() if use_gpus else 0)]
    if gpu_ids and (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")):
        visible_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",")]
        # CUDA enumerates only one MIG instance in a process, so torch counts one.
        gpu_ids = visible_ids if "MIG-" in visible_devices else visible_ids[: len(gpu_ids)]
    job_count = job_count or len(gpu_ids) or 1
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(count_usable_cores() // job_count, 1))
    return [
        {"OMP_NUM_THREADS": threads}
        | ({"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]} if gpu_ids else {})
        for index in range(job_count)
    ]


def run_trials(trials: Sequence[Trial], environments: Sequence[Mapping[str, str]]) -> None:
    """Train `trials`, one at a time in each of `environments`.

    Raises:
        EdgekitError: After all have ended, with the cause of each run that failed.
    """
    pending = list(trials)
    running: dict[int, tuple[Trial, subprocess.Popen]] = {}
    failures = []
    try:
        while pending or running:
            for job_index, environment in enumerate(environments):
                if job_index not in running and pending:
                    trial = pending.pop(0)
                    running[job_index] = trial, _start_trial(trial, environment)
                elif job_index in running and (status := running[job_index][1].poll()) is not None:
                    trial, _ = running.pop(job_index)
                    log.info("%s %s.", trial.directory, "failed" if status else "is done")
                    if status:
                        failures.append(f"{trial.log_path}: {_describe_failure(trial, status)}")
            time.sleep(0.1)
    finally:  # On SIGTERM, each run saves before it exits.
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
    if failures:
        raise EdgekitError(
            f"{len(failures)} of {len(trials)} runs failed:{format_bullet_list(failures)}"
        )


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _list_recipe_changes(saved_recipe: Recipe, recipe: Recipe) -> list[str]:
    saved, current = saved_recipe.to_dict(), recipe.to_dict()
    # The run may have added a tolerance for large images.
    current["data"]["tolerance"] = current["data"]["tolerance"] or saved["data"]["tolerance"]
    for data in saved, current:
        batches_per_step = data["trainer"]["accumulate_grad_batches"]
        data["the global batch"] = data["data"]["batch_size"] * batches_per_step
    return list(describe_recipe_changes(saved, current))


def _write_file(path: Path, text: str, is_sweep_output: bool) -> None:
    """Write an owned file. `is_sweep_output` adopts a file that predates the manifest."""
    if path.is_file() and path.read_bytes() == text.encode():
        return
    overwrite = is_sweep_output and not path.with_name(ownership.MANIFEST_NAME).exists()
    advice = "Move these files, or choose another --out"
    ownership.write_owned_files({path: text.encode()}, overwrite, advice=advice)


def _start_trial(trial: Trial, environment: Mapping[str, str]) -> subprocess.Popen:
    has_log = trial.log_path.exists() and trial.log_path.read_bytes().startswith(
        _ATTEMPT_HEADER.encode()
    )
    _write_file(trial.recipe_path, dump_yaml(trial.recipe.to_dict()), is_sweep_output=has_log)
    command = [sys.executable, "-m", "edgekit", "train", str(trial.recipe_path.absolute())]
    command += ["--resume", "--out", str(trial.directory.absolute())]
    # The run must not become a rank of the SLURM step in which the sweep runs.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}
    variables |= {**environment, PARENT_PID_VARIABLE: str(os.getpid())}
    with trial.log_path.open("ab", buffering=0) as output:
        output.write(_ATTEMPT_HEADER.encode())
        return subprocess.Popen(command, env=variables, stdout=output, stderr=output)


def _describe_failure(trial: Trial, status: int) -> str:
    """Name the signal, or else the last error in the log, which libraries may write after."""
    if status < 0:
        hint = ", possibly because the system ran out of memory" if status == -9 else ""
        return f"The run was killed by {signal.Signals(-status).name}{hint}."
    if status - 128 in (signal.SIGTERM, signal.SIGINT):
        return f"The run was stopped by {signal.Signals(status - 128).name}."
    lines = trial.log_path.read_text(errors="replace").rpartition(_ATTEMPT_HEADER)[2].splitlines()
    errors = [line.strip() for line in lines if "Error:" in line]
    return errors[-1] if errors else f"The run exited with status {status}."
