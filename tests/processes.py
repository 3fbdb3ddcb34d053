"""Python subprocesses that are forked from a server, which has already imported torch and edgekit.

Those imports take ten times as long as a small training run. A forked process is otherwise a real
one, with its own arguments, environment, signals and exit status. Use `subprocess` instead to test
imports, the interpreter's exit, or a variable that is read on import, such as `PYTHONPATH`.
"""

import atexit
import inspect
import multiprocessing
import os
import pickle
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from types import ModuleType

TIMEOUT_SECONDS = 600
_STANDBY_COUNT = 3  # The most Python subprocesses that a test's process starts.


class ForkedPython:
    """Runs `python ARGUMENTS`, which are a script, `-m MODULE` or `-c CODE` with its arguments.

    The Python subprocesses that it starts, such as ranks or a sweep's runs, are forked as well.
    As a context manager, it kills the process on exit.
    """

    def __init__(self, *arguments, env=None, cwd=None):
        self._arguments = list(map(str, arguments))
        self._directory = tempfile.TemporaryDirectory()
        self._output_paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        request = self._arguments, dict(env or os.environ), cwd or Path.cwd()
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run_main_process, args=(request, self._output_paths)
        )
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._directory.cleanup()

    def wait(self):
        """Return the `CompletedProcess`, with its output as text."""
        self._process.join(TIMEOUT_SECONDS)
        outputs = [path.read_text() for path in self._output_paths]
        if (status := self._process.exitcode) is None:
            raise subprocess.TimeoutExpired(self._arguments, TIMEOUT_SECONDS, *outputs)
        return subprocess.CompletedProcess(self._arguments, status, *outputs)


def run_forked(*arguments, **options):
    """Run a `ForkedPython` to its end, and return the `CompletedProcess`."""
    with ForkedPython(*arguments, **options) as process:
        return process.wait()


def run_on_forked_ranks(function, rank_count, *arguments):
    """Call `function(rank, *arguments)` in `rank_count` processes, and raise the first error."""
    from torch.multiprocessing import start_processes

    start_processes(function, arguments, rank_count, start_method="forkserver")


def _run_main_process(request, output_paths):
    for descriptor, path in enumerate(output_paths, 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    _patch_python_subprocesses(_spawn_standby_processes())
    _run_interpreter(*request)


def _spawn_standby_processes():
    """Fork children now, while this process has no state. Return the id and the socket of each.

    They cannot come from the server, because a launcher must be the parent of its workers.
    """
    standbys = []
    for _ in range(_STANDBY_COUNT):
        parent_socket, child_socket = socket.socketpair()
        standbys.append((pid := os.fork(), parent_socket))
        if pid == 0:
            for _, inherited_socket in standbys:
                inherited_socket.close()
            os._exit(_handle_request(child_socket))
        child_socket.close()
    return standbys


def _handle_request(connection):
    """Run the one command that the parent may send, and return its exit status."""
    message, descriptors, *_ = socket.recv_fds(connection, 1, 3)
    if not message:
        return 0
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
    request, start_new_session = pickle.load(connection.makefile("rb"))
    try:
        if start_new_session:
            os.setsid()
        connection.close()  # The parent waits for this, since it may signal the process group.
        _run_interpreter(*request)
    except SystemExit as error:
        return int(error.code or 0)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _patch_python_subprocesses(standbys):
    """Make `Popen` give a Python command without pipes to a standby process, if one is left."""
    execute_child = subprocess.Popen._execute_child

    def execute_in_standby(popen, *values):
        options = inspect.signature(execute_child).bind(popen, *values).arguments
        program, *arguments = options["args"]
        has_pipe = any(options[name] != -1 for name in ("p2cwrite", "c2pread", "errread"))
        if program != sys.executable or has_pipe or not standbys:
            execute_child(popen, *values)
            return
        popen.pid, connection = standbys.pop()
        popen._child_created = True
        streams = (options[name] for name in ("p2cread", "c2pwrite", "errwrite"))
        descriptors = [default if x == -1 else x for default, x in enumerate(streams)]
        request = arguments, dict(options["env"] or os.environ), options["cwd"] or Path.cwd()
        with connection:
            socket.send_fds(connection, [b"\0"], descriptors)
            connection.sendall(pickle.dumps((request, options["start_new_session"])))
            connection.recv(1)

    subprocess.Popen._execute_child = execute_in_standby


def _run_interpreter(arguments, environment, directory):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    _reset_import_time_state()
    match list(map(str, arguments[1:] if arguments[0] == "-u" else arguments)):
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            sys.modules["__main__"] = ModuleType("__main__")
            exec(code, vars(sys.modules["__main__"]))
        case [script, *rest]:
            sys.argv = [script, *rest]
            runpy.run_path(script, run_name="__main__")


def _reset_import_time_state():
    """Set what a new interpreter would derive from its environment, or from the system."""
    import numpy as np
    import torch
    from lightning.pytorch.utilities import rank_zero_only

    np.random.seed()  # noqa: NPY002
    torch.seed()
    if thread_count := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(thread_count))
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    rank_zero_only.rank = int(next(filter(None, ranks), 0))
