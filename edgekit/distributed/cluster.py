"""The rank of this process, whichever launcher started it.

The environment variables of srun, LSF and mpirun are translated into those of torchrun, and all
other code reads only torchrun's.
"""

import os
import socket

from edgekit._utils.cores import count_usable_cores
from edgekit.errors import EdgekitError

# SLURM gives special steps, such as the shell of salloc, ids just below 2**32.
_FIRST_SPECIAL_STEP_ID = 2**32 - 16
_LSF_AND_MPI_SIZE_VARIABLES = "JSM_NAMESPACE_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"


def get_launched_world_size() -> int | None:
    """Return the number of ranks that a launcher started, or None without a launcher."""
    if _has_variables("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        return int(os.environ["WORLD_SIZE"])
    return None


def get_rank() -> int:
    """Return the global rank of this process, which is 0 without a launcher."""
    return int(os.environ["RANK"]) if get_launched_world_size() else 0


def get_local_rank() -> int:
    """Return the rank of this process within its node, which is 0 without a launcher."""
    return int(os.environ["LOCAL_RANK"]) if get_launched_world_size() else 0


def is_externally_launched() -> bool:
    """Return whether torchrun, srun, LSF or mpirun started this process as one of several."""
    return (get_launched_world_size() or 1) > 1 or _is_slurm_task() or _is_lsf_or_mpi_task()


def is_srun_task() -> bool:
    """Return whether srun started this process directly, and not through torchrun."""
    return _is_slurm_task() and not _has_variables("LOCAL_WORLD_SIZE")


def export_scheduler_variables() -> None:
    """Set torchrun's environment variables from those of srun, LSF or mpirun, if present."""
    if get_launched_world_size():
        return
    if _is_slurm_task():
        names = "NODEID", "LOCALID", "PROCID", "NTASKS"
        ranks = (int(os.environ[f"SLURM_{name}"]) for name in names)
        os.environ.update(_format_variables(*_get_slurm_endpoint(), *ranks))
    elif _is_lsf_or_mpi_task():
        from lightning.pytorch.plugins.environments import LSFEnvironment, MPIEnvironment

        if LSFEnvironment.detect() or MPIEnvironment.detect():
            scheduler = LSFEnvironment() if LSFEnvironment.detect() else MPIEnvironment()
            variables = _format_variables(
                scheduler.main_address,
                scheduler.main_port,
                scheduler.node_rank(),
                scheduler.local_rank(),
                scheduler.global_rank(),
                scheduler.world_size(),
            )
            os.environ.update(variables)


def build_local_environments(device_count: int, node_count: int) -> list[dict[str, str]]:
    """Build torchrun's variables for each rank of this node, when no launcher has set them.

    Args:
        device_count: The number of ranks on each node.
        node_count: The number of nodes.

    Returns:
        One dict of environment variables for each local rank.

    Raises:
        EdgekitError: If the job has other nodes on which nothing starts a rank.
    """
    node_rank = os.environ.get("NODE_RANK", os.environ.get("GROUP_RANK"))
    if node_count > 1 and not (node_rank and _has_variables("MASTER_ADDR", "MASTER_PORT")):
        in_slurm_job = _has_variables("SLURM_JOB_ID")
        fix = "Put `srun` before the command" if in_slurm_job else "Launch it with torchrun"
        raise EdgekitError(
            f"`trainer.num_nodes` is {node_count}, but no launcher has started the run on the "
            f"other nodes. {fix}."
        )
    if int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) > node_count and not _is_slurm_step():
        raise EdgekitError(
            f"The SLURM job has {os.environ['SLURM_JOB_NUM_NODES']} nodes, but its script runs "
            "only on the first. Put `srun` before the command, and for training set "
            "`trainer.num_nodes`."
        )
    if device_count * node_count == 1:
        return [{}]
    node_index = int(node_rank) if node_rank and node_count > 1 else 0
    address = os.environ.get("MASTER_ADDR", "127.0.0.1")
    port = int(os.environ.get("MASTER_PORT") or find_free_port())
    first_rank, world_size = node_index * device_count, node_count * device_count
    return [
        _format_variables(address, port, node_index, index, first_rank + index, world_size)
        | {"LOCAL_WORLD_SIZE": str(device_count)}
        for index in range(device_count)
    ]


def count_cores_per_process(processes_on_node: int) -> int:
    """Return the number of cores for this process, at least 1.

    The node's usable cores are divided among `processes_on_node`, except that the cores that srun
    assigns to a task are not divided again.
    """
    usable_cores = count_usable_cores()
    node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or usable_cores
    if is_srun_task():
        task_cores = int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
        return max(min(usable_cores, task_cores or node_cores // processes_on_node), 1)
    return max(min(usable_cores, node_cores) // processes_on_node, 1)


def find_free_port() -> int:
    """Return a TCP port that is unused on the loopback interface."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _get_slurm_endpoint() -> tuple[str, int]:
    """Return the address and port of rank 0.

    Lightning's `SLURMEnvironment` rejects `--ntasks`, and ignores that a step may have only some
    of the job's nodes and may run beside other steps, each of which needs its own port.
    """
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    job_id, step_id = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
    return (
        os.environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes),
        int(os.environ.get("MASTER_PORT") or 15_000 + job_id % 10_000 + step_id * 97 % 7000),
    )


def _format_variables(*values: str | int) -> dict[str, str]:
    names = "MASTER_ADDR", "MASTER_PORT", "GROUP_RANK", "LOCAL_RANK", "RANK", "WORLD_SIZE"
    return dict(zip(names, map(str, values), strict=True))


def _has_variables(*names: str) -> bool:
    return all(name in os.environ for name in names)


def _is_slurm_step() -> bool:
    """A batch script, and a shell from salloc or `srun --pty`, have `SLURM_NTASKS` too."""
    step_id = int(os.environ.get("SLURM_STEP_ID", -1))
    return 0 <= step_id < _FIRST_SPECIAL_STEP_ID and not _has_variables("SLURM_PTY_PORT")


def _is_slurm_task() -> bool:
    return _is_slurm_step() and int(os.environ.get("SLURM_NTASKS", 1)) > 1


def _is_lsf_or_mpi_task() -> bool:
    return any(int(os.environ.get(name, 1)) > 1 for name in _LSF_AND_MPI_SIZE_VARIABLES)
