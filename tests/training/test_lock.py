"""The run lock, whose lease needs no `flock` from the file system."""

import signal
import subprocess
import sys

import pytest

from edgekit import EdgekitError
from edgekit.training import lock
from edgekit.training.lock import RunLock

LEASE_SECONDS = 2.0
HOLDER_SCRIPT = f"""
import pathlib, sys
from edgekit.training import lock
lock.LEASE_SECONDS = {LEASE_SECONDS}
run_lock = lock.RunLock(pathlib.Path(sys.argv[1]))
run_lock.acquire()
print("acquired", flush=True)
input()
try:
    run_lock.verify()
except lock.EdgekitError as error:
    print(error)
run_lock.release()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """Another process that holds the lock, and verifies and releases it after a line of input."""
    monkeypatch.setattr(lock, "LEASE_SECONDS", LEASE_SECONDS)
    command = [sys.executable, "-c", HOLDER_SCRIPT, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "acquired\n"
        yield process
        process.kill()


def test_live_holder_excludes_other_runs_until_release(holder, tmp_path):
    with pytest.raises(EdgekitError, match="Another run is training"):
        RunLock(tmp_path).acquire()
    assert holder.communicate("\n")[0] == ""
    assert list(tmp_path.iterdir()) == []


def test_lease_of_killed_holder_is_taken_over(holder, tmp_path):
    holder.kill()
    holder.wait()
    successor = RunLock(tmp_path)
    successor.acquire()
    RunLock(tmp_path, successor.token).verify()  # As another rank does.
    successor.release()
    assert list(tmp_path.iterdir()) == []


def test_suspended_holder_loses_lease_and_fails_verification(holder, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    successor = RunLock(tmp_path)
    successor.acquire()
    holder.send_signal(signal.SIGCONT)
    assert "taken over" in holder.communicate("\n")[0]
    successor.verify()
    successor.release()


def test_filelock_without_leases_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "filelock", type(sys)("filelock"))
    with pytest.raises(EdgekitError, match="upgrade filelock"):
        RunLock(tmp_path)
