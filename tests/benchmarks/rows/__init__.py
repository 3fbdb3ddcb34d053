"""The rows of `tests.benchmarks.everything`. Each module of this package has a list `ROWS`."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.commands import run_and_measure

type Job = Callable[[], object]
"""The work to time. It must be repeatable."""
type Prepare = Callable[[Path, int], Job]
"""Given an empty directory and an input size, writes or loads the input, and returns the job."""


class Row(NamedTuple):
    """One interface, and the fastest alternative that does the same job on the same input.

    Attributes:
        name: The interface, in Markdown.
        prepare: Prepares edgekit's job. It is called with `min_size`, `size` and `10 * size`.
        size: The size of a typical input.
        unit: The plural noun that `size` counts, or "" for a job without an input size.
        peer: The name of the alternative, or "" if none runs.
        prepare_peer: Prepares the alternative's job. It imports the peer's library itself.
        min_size: The smallest input. Its job loads the kernels and measures the fixed cost.
        peer_size: A smaller size for a slow peer. Its time, which must exclude start-up, is scaled.
    """

    name: str
    prepare: Prepare
    size: int = 1
    unit: str = ""
    peer: str = ""
    prepare_peer: Prepare | None = None
    min_size: int = 1
    peer_size: int | None = None


def make_python_job(*arguments) -> Job:
    """Return a job that runs Python with `arguments` in a new process, on all cores."""
    return partial(run_and_measure, sys.executable, *arguments, one_thread=False)


def prepare_peer_script(name, write_input, directory, size) -> Job:
    """Write a command's input, and return a job that runs a script of `scoring_peers` on it."""
    module = "tests.benchmarks.scoring_peers"
    return make_python_job("-m", module, name, *write_input(directory, size))


def make_command_job(*arguments) -> Job:
    """Return a job that runs `edgekit` with `arguments`."""
    return make_python_job("-m", "edgekit", *arguments)
