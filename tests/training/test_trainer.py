"""Devices, cores and ranks under simulated schedulers and hardware."""

import os

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only

from edgekit import EdgekitError
from edgekit._utils import cores
from edgekit._utils.precision import use_inference_flags
from edgekit.config.recipe import TrainerConfig
from edgekit.distributed import RankGroup, cluster
from edgekit.distributed.signals import SignalHandler
from edgekit.inference import devices
from edgekit.training.trainer import build_trainer, count_devices


@pytest.fixture
def slurm(monkeypatch):
    """Simulate four tasks on a node with 32 cores. By default, this process is the batch script."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(rank_zero_only, "rank", 0)  # Restores the value after the test.

    def set_variables(**overrides):
        names = {"NTASKS": 4, "PROCID": 2, "LOCALID": 2, "NODEID": 0, "JOB_ID": 7} | overrides
        names = {"CPUS_ON_NODE": 32, "JOB_NAME": "interactive"} | names
        os.environ.update({f"SLURM_{name}": str(value) for name, value in names.items()})
        cluster.export_scheduler_variables()

    return set_variables


def test_slurm_tasks_become_ranks_and_never_separate_runs(slurm):
    slurm(STEP_ID=0)
    settings = TrainerConfig(accelerator="cpu")
    trainer = build_trainer(settings, count_devices(settings))
    assert (trainer.global_rank, trainer.world_size) == (2, 4)
    with pytest.raises(EdgekitError, match="4 processes were launched"):
        RankGroup(SignalHandler()).launch(print, 1)


@pytest.mark.parametrize(
    "shell",
    [{}, {"STEP_ID": 2**32 - 6}, {"STEP_ID": 0, "PTY_PORT": 1}, {"STEP_ID": 0, "NTASKS": 1}],
)
def test_slurm_shell_launches_local_ranks_only(slurm, shell):
    slurm(**shell)
    assert not cluster.is_externally_launched()
    assert [variables["RANK"] for variables in cluster.build_local_environments(2, 1)] == ["0", "1"]
    with pytest.raises(EdgekitError, match="Put `srun` before"):
        cluster.build_local_environments(2, 2)


@pytest.mark.parametrize(
    ("variables", "affinity"),
    [
        ({"STEP_ID": 0, "CPUS_PER_TASK": 8}, 8),  # The task is bound to its cores.
        ({"STEP_ID": 0, "CPUS_PER_TASK": 8}, 128),
        ({"STEP_ID": 0}, 32),
        ({"CPUS_PER_TASK": 8}, 32),
    ],
)
def test_job_cores_are_divided_among_ranks(slurm, monkeypatch, variables, affinity):
    monkeypatch.setattr(cluster, "count_usable_cores", lambda: affinity)
    slurm(**variables)
    assert cluster.count_cores_per_process(4) == 8


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100", "pod/cpu.max": "250 100"}, 3),
        ("0::/", {"cpu.max": "max 100"}, 64),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_container_quota_limits_core_count(tmp_path, monkeypatch, group, files, expected):
    for name, text in (files | {"own": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_PROCESS_CGROUP_FILE", tmp_path / "own")
    monkeypatch.setattr(cores, "_read_cpu_quotas", cores._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.count_usable_cores() == expected


def raise_old_driver_error():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")


@pytest.fixture
def simulate_hardware(monkeypatch, tmp_path):
    def patch_torch(files=(), has_cuda=True, **cuda_results):
        for name in files:
            (tmp_path / name).touch()
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(devices, "_DEVICE_DIRECTORY", tmp_path)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
        monkeypatch.setattr(torch.cuda, "init", raise_old_driver_error)
        for name, result in ({"is_available": False, "device_count": 0} | cuda_results).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)

    return patch_torch


V100 = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "V100"}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"device_count": 4}, "driver on your system is too old"),
        ({"files": ["nvidia0"], "has_cuda": False}, "has no CUDA"),
        (V100 | {"get_arch_list": ["sm_75", "sm_90a", "sm_120"]}, r"V100 .* 7\.0, .* needs 7\.5"),
    ],
)
def test_unusable_gpu_raises_unless_cpu_is_requested(simulate_hardware, state, cause):
    simulate_hardware(**state)
    with pytest.raises(EdgekitError, match=cause):
        count_devices(TrainerConfig())
    with pytest.raises(EdgekitError, match=cause):
        devices.choose_device("auto")
    assert count_devices(TrainerConfig(accelerator="cpu", devices=4)) == 4


def test_missing_gpu_raises_only_if_one_is_requested(simulate_hardware, monkeypatch, caplog):
    simulate_hardware(files=["nvidia0"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert count_devices(TrainerConfig(devices=2)) == 2
    assert "2 processes train on the CPU" in caplog.text
    for settings in TrainerConfig(accelerator="gpu"), TrainerConfig(devices=[0, 1]):
        with pytest.raises(EdgekitError, match="CUDA_VISIBLE_DEVICES hides"):
            count_devices(settings)


def test_cpu_trains_in_float32():
    assert build_trainer(TrainerConfig(accelerator="cpu"), 1).precision == "32-true"


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="torch has one set of flags")
@pytest.mark.parametrize("rnn", ["tf32", "ieee"])
def test_tf32_is_off_whichever_flags_host_program_uses(monkeypatch, rnn):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", rnn)
    monkeypatch.setattr(cudnn, "benchmark", True)

    def get_flags():
        return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.benchmark

    with use_inference_flags(torch.device("cuda")):
        assert get_flags() == ("ieee", "ieee", False)
    assert get_flags() == ("tf32", rnn, True)
