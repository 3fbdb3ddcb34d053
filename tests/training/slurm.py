"""A private SLURM of one node, on the loopback interface. It needs root, and Debian's slurm-wlm."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from edgekit.distributed.cluster import find_free_port

CONFIGURATION = """
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket,cred_expire=5
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs={cores}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return result


@contextmanager
def start_private_slurm(directory):
    """Start the daemons, and yield a function that runs a SLURM command."""
    host, cores = socket.gethostname().partition(".")[0], os.cpu_count()
    text = CONFIGURATION.format(
        directory=directory, host=host, cores=cores, ports=[find_free_port(), find_free_port()]
    )
    (directory / "slurm.conf").write_text(text)
    (directory / "munge.key").write_bytes(os.urandom(128))
    env = os.environ | {"SLURM_CONF": str(directory / "slurm.conf"), "MASTER_ADDR": "127.0.0.1"}
    env["GLOO_SOCKET_IFNAME"] = "lo"
    env.pop("OMP_NUM_THREADS", None)

    def run_slurm(*command):
        return subprocess.check_output(list(map(str, command)), env=env, text=True).strip()

    munge = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    with ExitStack() as stack, (directory / "daemons.log").open("w") as log:

        def start_daemon(*command):
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        start_daemon(
            "munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *munge
        )
        wait_until((directory / "munge.socket").exists, 30)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(lambda: run_slurm("sinfo", "--noheader", "--format=%t") == "idle", 60)
        try:
            yield run_slurm
        finally:
            run_slurm("scancel", "--signal=KILL", "--full", "--partition=all")
            wait_until(lambda: not run_slurm("squeue", "--noheader", "--states=R,CG"), 60)
