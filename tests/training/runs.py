"""Small training runs, in this process or in a subprocess with an injected fault."""

import csv
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from lightning import Callback
from PIL import Image, ImageOps
from typer.testing import CliRunner

from edgekit import EdgekitError
from edgekit._utils.console import print_error
from edgekit.cli import app
from edgekit.models.checkpoint import Checkpoint
from edgekit.training import train

TINY = [
    "data.size=32",
    "data.train=12",
    "data.val=5",
    "data.test=3",
    "data.crop=24",
    "data.batch_size=4",
    "trainer.max_epochs=4",
    "trainer.check_val_every_n_epoch=1",
    "trainer.accelerator=cpu",
    "trainer.precision=32",
]
"""Three steps per epoch, and twelve in total. The head attaches at step 6."""

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


def train_tiny(out, *overrides, recipe="quickstart", **options):
    return train(recipe, [*TINY, *overrides], out, **options)


def start_training(out, *overrides, fault="", launcher=()):
    """Start `train_tiny` with `resume=True` as a script. `fault` is that of `FaultInjector`."""
    from tests.processes import ForkedPython  # As a script, this file cannot import `tests`.

    return ForkedPython(*launcher, __file__, out, fault, *overrides, env=ONE_THREAD)


def train_in_subprocess(out, *overrides, **options):
    """Wait for `start_training`, and return the `CompletedProcess`."""
    with start_training(out, *overrides, **options) as process:
        return process.wait()


def train_in_new_interpreter(out, *overrides, fault="", launcher=()):
    """Like `train_in_subprocess`, with the imports, hash seed and exit of a new interpreter."""
    command = [sys.executable, *launcher, __file__, out, fault, *overrides]
    options = {"capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command, env=ONE_THREAD, **options)


def run_command(*arguments):
    """Run an edgekit command in this process, and return its standard output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def load_weights(path):
    return Checkpoint.open(path).build_model().state_dict()


def read_metric_rows(run_directory, column):
    """Return the rows of `metrics.csv` that have a value in `column`, without their empty cells.

    The `speed/` columns are omitted, because they differ between identical runs.
    """
    with (run_directory / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row[column]]
    omitted = () if column.startswith("speed/") else "speed/"
    return [
        {key: float(value) for key, value in row.items() if value and not key.startswith(omitted)}
        for row in rows
    ]


def mirror_image(path):
    """Change the content of an image file, and keep its name."""
    with Image.open(path) as image:
        mirrored = ImageOps.mirror(image)
    mirrored.save(path)


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


class FaultInjector(Callback):
    """Injects the fault `ACTION:STEP` on the last rank, and records each rank's final state.

    Actions:
        SIGKILL, SIGTERM, SIGINT: Send the signal during the step.
        fail: Raise an error during the step.
        fail_before: Raise an error before the step.
        validating: Send SIGTERM in the validation after the step.
        pause: Wait in that validation, the first time only, for an external signal.
        write: Kill the process in the middle of the first save after the step.
    """

    def __init__(self, out, fault):
        self.out = Path(out)
        self.action, _, self.step = fault.partition(":")

    def is_triggered(self, trainer, *actions):
        is_last_rank = trainer.global_rank == trainer.world_size - 1
        return is_last_rank and self.action in actions and str(trainer.global_step) == self.step

    def on_train_batch_start(self, trainer, *_):
        if self.is_triggered(trainer, "fail_before"):
            raise EdgekitError("The image is corrupt.")

    def on_before_backward(self, trainer, *_):
        if self.is_triggered(trainer, "SIGKILL", "SIGTERM", "SIGINT"):
            os.kill(os.getpid(), signal.Signals[self.action])
        if self.is_triggered(trainer, "fail"):
            raise EdgekitError("The image is corrupt.")

    def on_validation_batch_end(self, trainer, *_):
        if self.is_triggered(trainer, "validating"):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)  # The rest of a long validation.
        if self.is_triggered(trainer, "pause") and not (self.out / "paused").exists():
            (self.out / "paused").touch()
            time.sleep(600)

    def on_save_checkpoint(self, trainer, *_):
        if self.is_triggered(trainer, "write"):
            os.fsync = self.truncate_and_kill

    @staticmethod
    def truncate_and_kill(file_descriptor):
        os.ftruncate(file_descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

    def on_train_end(self, trainer, module):
        torch.save(module.model.state_dict(), self.out / f"rank-{trainer.global_rank}.pt")
        resources = {
            "workers": len(multiprocessing.active_children()),
            "threads": torch.get_num_threads(),
            "cores": sorted(os.sched_getaffinity(0)),
        }
        (self.out / f"rank-{trainer.global_rank}.json").write_text(json.dumps(resources))


class FreezeBatchNorm(Callback):
    """Makes the head use its running statistics, which do not depend on a rank's batch."""

    def on_train_batch_start(self, trainer, module, *_):
        module.model.head.eval()


if __name__ == "__main__":
    out, fault, *overrides = sys.argv[1:]
    callbacks = [FaultInjector(out, fault), *[FreezeBatchNorm()] * (fault == "freeze_batchnorm")]
    try:
        train_tiny(out, *overrides, resume=True, callbacks=callbacks)
    except EdgekitError as error:  # As the command does.
        print_error(error)
        sys.exit(2)
