"""Two NCCL ranks, launched as two nodes on the loopback interface, so that one GPU is enough."""

import subprocess
import sys

import pytest
import torch

from edgekit.distributed.cluster import find_free_port
from edgekit.models.torch_files import read_training_state
from tests.training import runs

pytestmark = pytest.mark.cuda

SETTINGS = "trainer={accelerator: cuda, devices: 1, num_nodes: 2}", "data.batch_size=2"


def train_on_two_ranks(run_directory, fault=""):
    """Return the exit status and the standard error of each rank."""
    command = [sys.executable, runs.__file__, run_directory, fault, *SETTINGS]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    variables |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    variables |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    processes = []
    for rank in "01":
        # NCCL refuses two ranks on one GPU, unless their host identifiers differ.
        rank_variables = {"RANK": rank, "GROUP_RANK": rank, "NCCL_HOSTID": f"node{rank}"}
        environment = runs.ONE_THREAD | variables | rank_variables
        processes.append(
            subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        )
    try:
        errors = [process.communicate(timeout=120)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


def test_ranks_end_with_equal_weights_after_head_attaches(tmp_path):
    statuses, errors = train_on_two_ranks(tmp_path)
    assert statuses == [0, 0], errors
    states = [torch.load(tmp_path / f"rank-{rank}.pt", "cpu") for rank in range(2)]
    assert states[0]["head._extra_state"]
    weights = [{k: v for k, v in state.items() if k.endswith("weight")} for state in states]
    runs.assert_same_weights(*weights)


def test_failure_on_rank_1_is_reported_once_and_step_is_not_saved(tmp_path):
    statuses, errors = train_on_two_ranks(tmp_path, fault="fail:4")
    assert statuses[0] == 2, errors
    assert "".join(errors).count("The image is corrupt.") == 1
    assert "NaN" not in "".join(errors)
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 3
