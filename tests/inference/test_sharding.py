"""`edgekit test` and `predict` on several devices."""

import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import edgekit
from edgekit import EdgekitError
from edgekit.distributed.cluster import find_free_port
from edgekit.images import quantize
from edgekit.inference import sharding
from tests.commands import run_edgekit, run_forked_edgekit
from tests.processes import ForkedPython, run_forked
from tests.training.runs import run_command

TEST_COMMAND = "test", "default", "data={name: shapes, size: 48, test: 5}", "--device", "cpu"

# Reports each rename of a partial file to its final name, in every process.
AUDIT_HOOK = """
import os, sys

def record_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".png"):
        with open(os.environ["WRITE_LOG"], "a") as log:
            print(os.getpid(), os.path.basename(arguments[1]), file=log)

sys.addaudithook(record_rename)
"""


@pytest.fixture(scope="module")
def single_process_scores():
    return json.loads(run_command(*TEST_COMMAND, "--json"))


def test_four_processes_give_scores_of_one(single_process_scores):
    output = run_forked_edgekit(*TEST_COMMAND, "--json", "--devices", 4).stdout
    assert json.loads(output) == single_process_scores
    assert single_process_scores["images"] == 5


def test_torchrun_prints_scores_of_one_process_once(single_process_scores):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    command = *torchrun, f"--master-port={find_free_port()}", "-m", "edgekit"
    process = run_forked(*command, *TEST_COMMAND, "--json")
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == single_process_scores


def test_slurm_task_without_images_does_not_change_scores():
    arguments = [argument.replace("test: 5", "test: 1") for argument in TEST_COMMAND] + ["--json"]
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}

    def start_task(rank):
        environment = os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        return ForkedPython("-m", "edgekit", *arguments, env=environment)

    with start_task("0") as main_task, start_task("1") as other_task:
        main, other = main_task.wait(), other_task.wait()
    assert (main.returncode, other.returncode) == (0, 0), main.stderr + other.stderr
    assert (json.loads(main.stdout), other.stdout) == (json.loads(run_command(*arguments)), "")


def test_two_processes_write_each_file_once_and_report_unreadable_images(tmp_path):
    (inputs := tmp_path / "in").mkdir()
    images = {f"{i}.png": data.astronaut()[40 * i : 40 * i + 60, 150:230] for i in (0, 2, 3, 4)}
    for name, image in images.items():
        Image.fromarray(image).save(inputs / name)
    (inputs / "1.png").touch()  # Rank 1 reads this file.
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "WRITE_LOG": str(tmp_path / "log")}
    arguments = "predict", inputs, "--out", tmp_path / "out", "--device", "cpu", "--devices", 2
    errors = run_edgekit(*arguments, status=2, env=environment).stderr

    assert errors.count("1 of 5 inputs") == errors.count(str(inputs / "1.png")) == 1
    process_ids, names = zip(
        *map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True
    )
    assert (sorted(names), len(set(process_ids))) == (list(images), 2)
    model = edgekit.load(device="cpu")
    for name, image in images.items():
        with Image.open(tmp_path / "out" / name) as written:
            assert np.array_equal(written, quantize(model(image)))


def test_each_rank_gets_separate_gpu(monkeypatch):
    monkeypatch.setattr(sharding, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert sharding._choose_rank_device("auto", 1, is_launched=False) == "cuda:1"
    with pytest.raises(EdgekitError, match="only 2 of 3"):
        sharding.run_sharded(print, "auto", device_count=3)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    assert sharding._choose_rank_device("auto", 3, is_launched=True) == "cuda:0"
