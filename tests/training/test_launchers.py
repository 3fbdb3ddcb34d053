"""Real launchers: SLURM, torchrun, a script and a notebook. `make test-cluster` runs these."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgekit.distributed.cluster import find_free_port
from edgekit.models.torch_files import read_training_state
from tests.training.runs import (
    ONE_THREAD,
    TINY,
    assert_same_weights,
    load_weights,
    run_command,
    train_in_new_interpreter,
)
from tests.training.slurm import start_private_slurm, wait_until

pytestmark = pytest.mark.cluster

ROOT = Path(__file__).parents[2]
TWO_RANKS = ["trainer.devices=2", "data.batch_size=2", "trainer.weight_averaging=0.9"]
# The manual's script, for two tasks with a core each.
SCRIPT = """#!/bin/bash
#SBATCH --nodes=1 --ntasks-per-node=2 --cpus-per-task=1
#SBATCH --requeue --open-mode=append --output={log}
{srun} {command}
status=$?
if [ $status -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
"""
SRUN = 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1'


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if not shutil.which("slurmd") or os.geteuid():
        pytest.skip("needs root, and Debian's slurm-wlm")
    with start_private_slurm(tmp_path_factory.mktemp("slurm")) as commands:
        yield commands


class Job:
    def __init__(self, slurm, out, command, srun=SRUN):
        self.slurm, self.out, self.log = slurm, out, out.with_suffix(".log")
        text = SCRIPT.format(log=self.log, srun=srun, command=shlex.join(map(str, command)))
        out.with_suffix(".sh").write_text(text)
        self.id = slurm("sbatch", "--parsable", f"--chdir={ROOT}", out.with_suffix(".sh"))

    def get_field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def wait(self):
        """Return the exit status and the output of the job."""
        wait_until(lambda: self.get_field("JobState") in ("COMPLETED", "FAILED"))
        return int(self.get_field("ExitCode").partition(":")[0]), self.log.read_text()


def build_command(out, fault, *overrides):
    return [sys.executable, Path(__file__).with_name("runs.py"), out, fault, *TWO_RANKS, *overrides]


@pytest.fixture(scope="module")
def uninterrupted_run(slurm, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted") / "run"
    status, log = Job(slurm, out, build_command(out, "", "data.workers=2")).wait()
    assert status == 0, log
    return out


def test_slurm_tasks_use_separate_cores_and_workers(uninterrupted_run):
    tasks = [json.loads((uninterrupted_run / f"rank-{rank}.json").read_text()) for rank in range(2)]
    assert [(task["workers"], task["threads"]) for task in tasks] == [(2, 1), (2, 1)]
    assert tasks[0]["cores"] != tasks[1]["cores"]


def test_array_trains_each_run_of_sweep_once(slurm, tmp_path):
    settings = *TINY, "trainer.max_steps=2", "--over", "matched.alpha=[5,25,50]"
    sweep = sys.executable, "-m", "edgekit", "sweep", "quickstart", *settings, "--out", tmp_path
    array = "--array=3-4", f"--output={tmp_path}/task-%a.log", f"--chdir={ROOT}"
    slurm("sbatch", "--wait", *array, "--wrap", shlex.join(map(str, sweep)))
    finished = [(tmp_path / f"task-{n}.log").read_text().count("is done") for n in (3, 4)]
    assert finished == [2, 1]
    assert len(json.loads(run_command("compare", tmp_path, "--json"))["standard"]) == 3


def test_requeued_job_matches_uninterrupted_job(slurm, uninterrupted_run, tmp_path):
    out = tmp_path / "run"
    job = Job(slurm, out, build_command(out, "pause:6", "data.workers=2", "wandb.mode=offline"))
    wait_until((out / "paused").exists)
    slurm("scancel", "--signal=TERM", job.id)  # Like --signal=TERM@120, this signals every task.
    wait_until(lambda: job.get_field("Restarts") == "1" and job.get_field("JobState") == "PENDING")
    assert read_training_state(out / "last.ckpt")["global_step"] == 6
    status, log = job.wait()
    assert (status, "Traceback" in log, "W&B failed" in log) == (0, False, False), log
    for name in ("last.ckpt", "best.ckpt"):
        assert_same_weights(load_weights(out / name), load_weights(uninterrupted_run / name))
    assert len({path.name for path in out.glob("wandb/offline-*/*.wandb")}) == 1


def test_sbatch_without_srun_starts_processes_itself(slurm, uninterrupted_run, tmp_path):
    out = tmp_path / "run"
    status, log = Job(slurm, out, build_command(out, ""), srun="").wait()
    assert status == 0, log
    assert_same_weights(
        load_weights(out / "last.ckpt"), load_weights(uninterrupted_run / "last.ckpt")
    )


@pytest.mark.parametrize(
    ("fault", "override", "cause"),
    [("fail:1", "seed=0", "The image is corrupt"), ("", "optimizer.rl=1", "Error:")],
)
def test_failed_job_prints_cause_once(slurm, tmp_path, fault, override, cause):
    status, log = Job(
        slurm, tmp_path / "run", build_command(tmp_path / "run", fault, override)
    ).wait()
    assert (status > 0, log.count(cause), log.count("Traceback")) == (True, 1, 0), log


def test_rank_0_prints_failure_of_rank_1_under_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    process = train_in_new_interpreter(
        tmp_path,
        *TWO_RANKS,
        fault="fail:1",
        launcher=[*torchrun, f"--master-port={find_free_port()}"],
    )
    assert (process.returncode, process.stderr.count("Error: The image is corrupt")) == (1, 1), (
        process.stderr
    )


def test_killed_rank_is_reported_without_traceback(tmp_path):
    process = train_in_new_interpreter(tmp_path, *TWO_RANKS, fault="SIGKILL:1")
    assert (process.returncode, process.stderr.count("Traceback")) == (2, 0), process.stderr
    assert "Rank 1 was killed by SIGKILL" in process.stderr


@pytest.mark.parametrize("is_script", [False, True], ids=["notebook", "script"])
def test_program_survives_failure_and_trains_again_on_any_devices(tmp_path, is_script):
    source = f"""
import lightning, edgekit.training

class FailOnRank1(lightning.Callback):  # No other process can import this class.
    def on_before_backward(self, trainer, *_):
        if trainer.global_rank:
            raise edgekit.EdgekitError("Rank 1 failed.")

class RecordWorldSize(lightning.Callback):
    def on_train_end(self, trainer, *_):
        self.world_size = trainer.world_size

def train(*overrides, callbacks=()):
    settings, recorder = [*{TINY}, "trainer.max_epochs=1", *overrides], RecordWorldSize()
    run = edgekit.training.train("quickstart", settings, callbacks=[*callbacks, recorder])
    print(recorder.world_size, run.result.split)

try:
    train(*{TWO_RANKS}, callbacks=[FailOnRank1()])
except edgekit.EdgekitError as error:
    print(error)
train(*{TWO_RANKS})
train()
"""
    (tmp_path / "script.py").write_text(source)
    command = [sys.executable, *(["script.py"] if is_script else ["-c", source])]
    output = subprocess.check_output(command, cwd=tmp_path, env=ONE_THREAD, text=True, timeout=600)
    lines = [line for line in output.splitlines() if not line.startswith("[Gloo]")]
    assert lines == ["Rank 1 failed.", "2 test", "1 test"]


def test_run_on_ranks_uses_processes_of_torchrun_in_consecutive_calls(tmp_path):
    (tmp_path / "script.py").write_text("""
from edgekit.distributed import run_on_ranks

for base in 0, 10:
    rank, values = run_on_ranks(lambda group: (group.rank, group.all_gather(base + group.rank)), 1)
    if rank == 0:
        print("values", values)
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}", "script.py"]
    output = subprocess.check_output(command, cwd=tmp_path, env=ONE_THREAD, text=True, timeout=600)
    assert re.findall(r"values (.*)", output) == ["[0, 1]", "[10, 11]"]
