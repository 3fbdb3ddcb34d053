"""Starting the other ranks of this node with torch's elastic launcher."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing import (
    DefaultLogsSpecs,
    PContext,
    ProcessFailure,
    start_processes,
)

from edgekit._utils.allocator import is_allocator_tuned, tune_allocator
from edgekit.distributed.signals import PARENT_PID_VARIABLE, SignalExit
from edgekit.errors import EdgekitError

_UNPICKLE_AND_CALL = (
    "import pickle, sys\n"
    "with open(sys.argv[1], 'rb') as file:\n"
    "    sys.path[:] = pickle.load(file)\n"
    "    function = pickle.load(file)\n"
    "function()"
)


@contextmanager
def launch_workers(
    environments: Sequence[Mapping[str, str]], function: Callable[[], Any], rerun_script: bool
) -> Iterator[PContext]:
    """Start worker processes, and kill those that are still running when the context exits.

    Workers are new interpreters, because a forked process cannot use CUDA once its parent has.

    Args:
        environments: The additional environment variables of each worker.
        function: What each worker calls. It is serialized with cloudpickle.
        rerun_script: Run the main script again instead, if there is one, so that its global
            settings apply in each worker and nothing needs to be serialized.

    Raises:
        EdgekitError: If `function` cannot be serialized.
    """
    with ExitStack() as stack:
        if rerun_script and not _is_interactive():
            main = sys.modules["__main__"]
            script = ["-m", main.__spec__.name] if main.__spec__ else [str(main.__file__)]
            arguments = (*script, *sys.argv[1:])
        else:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "function.pickle")
            path.write_bytes(_serialize_function(function))
            arguments = ("-c", _UNPICKLE_AND_CALL, str(path))

        # The launcher logs every failure, which rank 0 reports itself.
        logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        parent = {PARENT_PID_VARIABLE: str(os.getpid())}
        # On the main thread, `start_processes` would replace the signal handlers permanently.
        with ThreadPoolExecutor(1) as executor:
            workers = executor.submit(
                start_processes,
                name="edgekit",
                entrypoint=sys.executable,
                args=dict.fromkeys(range(len(environments)), arguments),
                envs=dict(enumerate({**variables, **parent} for variables in environments)),
                logs_specs=DefaultLogsSpecs(os.devnull),
            ).result()
        stack.callback(workers.close, signal.SIGKILL if os.name == "posix" else None)
        yield workers


def convert_worker_failure(failure: ProcessFailure, rank: int) -> BaseException:
    """Build the exception for worker `rank`, which exited without reporting an error."""
    if failure.exitcode == -signal.SIGTERM:  # It had not installed its signal handler yet.
        return SignalExit(signal.SIGTERM)
    if failure.exitcode > 0:
        return EdgekitError(f"Rank {rank} exited with status {failure.exitcode}.")
    name = failure.signal_name()
    hint = ", possibly because the system ran out of memory" if name == "SIGKILL" else ""
    return EdgekitError(f"Rank {rank} was killed by {name}{hint}.")


def _call_in_worker(function: Callable[[], Any], should_tune_allocator: bool) -> None:
    if should_tune_allocator:
        tune_allocator()
    function()


def _is_interactive() -> bool:
    script = vars(sys.modules["__main__"]).get("__file__") or ""
    return "ps1" in vars(sys) or "ipykernel" in sys.modules or not Path(script).is_file()


def _serialize_function(function: Callable[[], Any]) -> bytes:
    import cloudpickle

    call = partial(_call_in_worker, function, is_allocator_tuned())
    try:
        return cloudpickle.dumps(sys.path) + cloudpickle.dumps(call)
    except Exception as error:  # Any object's `__reduce__` can raise any exception.
        raise EdgekitError(
            f"The arguments cannot be pickled for the other processes: {error}. Remove the "
            "callback or logger that holds this object, or launch a script with torchrun."
        ) from None
