"""Shared benchmark helpers: data paths, and the CPU time and memory of a command."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
MAPS = DATA / "pidinet" / "bsds-test-maps"
LABELS = DATA / "bsds500" / "groundTruth" / "test"


class Cost(NamedTuple):
    cpu_seconds: float
    megabytes: float
    output: str


def run_and_measure(*command, one_thread=True):
    """Run a command and return its cost. Its peak memory is at least that of this process."""
    thread_limits = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if one_thread else {}
    env = os.environ | thread_limits
    arguments = [*map(str, command)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=env) as process:
        output = process.stdout.read()
        _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        sys.exit(f"Failed: {' '.join(arguments)}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)


def run_eval(maps, labels, protocol, *options):
    """Run `edgekit eval --json` on one thread and return its cost."""
    options = "--protocol", protocol, "--workers", 1, "--json", *options
    return run_and_measure(sys.executable, "-m", "edgekit", "eval", maps, labels, *options)


def copy_files_cyclically(source, destination, count):
    """Copy the files of `source` cyclically until the new `destination` holds `count`."""
    files = itertools.cycle(sorted(path for path in source.iterdir() if path.suffix != ".db"))
    destination.mkdir(parents=True)
    for index, path in zip(range(count), files, strict=False):
        shutil.copy(path, destination / f"{index}{path.suffix}")
    return destination
