"""`run_on_ranks` with real worker processes."""

import os
import signal
import time

import pytest
from torch import distributed

from edgekit import EdgekitError
from edgekit.distributed import run_on_ranks


def test_ranks_exchange_values_and_caller_is_left_unchanged():
    def gather_values(group):
        identity = group.rank, group.local_rank, group.world_size
        return group.all_gather((identity, group.broadcast(os.getpid())))

    environment, handler = dict(os.environ), signal.getsignal(signal.SIGHUP)
    assert run_on_ranks(gather_values, 2) == [((0, 0, 2), os.getpid()), ((1, 1, 2), os.getpid())]
    assert (dict(os.environ), signal.getsignal(signal.SIGHUP)) == (environment, handler)
    assert not distributed.is_initialized()
    assert run_on_ranks(gather_values, 1) == [((0, 0, 1), os.getpid())]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("error", "^The image is corrupt.$"), ("kill", "^Rank 1 was killed by SIGKILL")],
)
def test_worker_failure_is_raised_on_rank_0(fault, message, capfd):
    def fail_on_rank_1(group):
        if group.rank == 0:
            for _ in range(6000):
                time.sleep(0.05)
            pytest.fail("Rank 0 was not interrupted.")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise EdgekitError("The image is corrupt.")

    with pytest.raises(EdgekitError, match=message):
        run_on_ranks(fail_on_rank_1, 2)
    assert "Traceback" not in capfd.readouterr().err
    assert "RANK" not in os.environ


def test_failure_of_rank_0_terminates_blocked_worker():
    pids = []

    def fail_on_rank_0(group):
        pids.extend(group.all_gather(os.getpid()))
        if group.rank == 0:
            raise KeyError("missing")
        distributed.barrier()

    with pytest.raises(KeyError, match="missing"):
        run_on_ranks(fail_on_rank_0, 2)
    with pytest.raises(ProcessLookupError):
        os.kill(pids[1], 0)
