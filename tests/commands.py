"""Running the `edgekit` command in a subprocess."""

import subprocess
import sys

from tests.processes import run_forked


def run_edgekit(*arguments, status=0, **options):
    """Run the command, assert its exit `status`, and return the `CompletedProcess`."""
    command = [sys.executable, "-m", "edgekit", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    return _assert_status(process, status)


def run_forked_edgekit(*arguments, status=0, **options):
    """Like `run_edgekit`, but without the time of importing torch. See `tests.processes`."""
    return _assert_status(run_forked("-m", "edgekit", *arguments, **options), status)


def _assert_status(process, status):
    assert process.returncode == status, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process
