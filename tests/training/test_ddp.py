"""Training with several real processes, on gloo."""

import copy

import pytest
import torch
from lightning import Callback

from edgekit import EdgekitError
from edgekit.distributed import RankGroup
from edgekit.distributed.cluster import find_free_port
from edgekit.models.torch_files import read_training_state
from tests.training.runs import (
    FreezeBatchNorm,
    assert_same_weights,
    load_weights,
    read_metric_rows,
    start_training,
    train_in_new_interpreter,
    train_in_subprocess,
    train_tiny,
)

# SGD, because Adam turns rounding noise in a zero gradient into a whole step.
SGD_SETTINGS = [
    "matched=null",
    "optimizer={name: sgd, lr: 1e-5}",
    "trainer.max_epochs=2",
    "data.val=2",
]


def assert_ranks_equal(run_directory, rank_count):
    first, *others = (torch.load(run_directory / f"rank-{rank}.pt") for rank in range(rank_count))
    for other in others:
        assert_same_weights(first, other)
    return first


def test_sigterm_on_one_rank_saves_and_head_stays_synchronized(tmp_path):
    settings = ["trainer.devices=2", "data.batch_size=2", "trainer.weight_averaging=0.9"]
    assert train_in_subprocess(tmp_path, *settings, fault="SIGTERM:3").returncode == 143
    before_head = read_training_state(tmp_path / "last.ckpt")
    assert before_head["global_step"] == 4

    process = train_in_subprocess(tmp_path, *settings)
    assert process.returncode == 0, process.stderr
    trained = assert_ranks_equal(tmp_path, 2)
    key = "head.layers.0.weight"
    assert trained["head._extra_state"]
    assert not torch.equal(trained[key], before_head["state_dict"][f"model.{key}"])


@pytest.fixture(scope="module")
def single_process_run(tmp_path_factory):
    return train_tiny(
        tmp_path_factory.mktemp("single-process"), *SGD_SETTINGS, "data.batch_size=6"
    ).folder


def assert_same_run(run_directory, single_process_run):
    assert_same_weights(
        load_weights(run_directory / "last.ckpt"),
        load_weights(single_process_run / "last.ckpt"),
        1e-6,
    )
    scores = (
        read_metric_rows(path, "val/crisp/ods") for path in (run_directory, single_process_run)
    )
    for actual, expected in zip(*scores, strict=True):
        assert actual == pytest.approx(expected, abs=1e-3, nan_ok=True)


def test_three_processes_with_two_val_images_match_one_process(tmp_path, single_process_run):
    process = train_in_subprocess(tmp_path, *SGD_SETTINGS, "trainer.devices=3", "data.batch_size=2")
    assert process.returncode == 0, process.stderr
    assert_ranks_equal(tmp_path, 3)
    assert_same_run(tmp_path, single_process_run)


def test_two_nodes_through_torchrun_match_one_process(tmp_path, single_process_run):
    port = find_free_port()
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = [*SGD_SETTINGS, "trainer.num_nodes=2", "data.batch_size=3"]
    with (
        start_training(tmp_path, *settings, launcher=[*torchrun, "--node-rank=0"]) as first_node,
        start_training(tmp_path, *settings, launcher=[*torchrun, "--node-rank=1"]) as second_node,
    ):
        for process in first_node.wait(), second_node.wait():
            assert process.returncode == 0, process.stderr
    assert_ranks_equal(tmp_path, 2)
    assert_same_run(tmp_path, single_process_run)


def test_two_processes_match_one_process_with_head_attached(tmp_path):
    settings = ["optimizer={name: sgd, lr: 1e-5}", "matched={start: 0, lr: 0.01}"]
    settings += ["trainer.max_epochs=1", "data.val=2"]
    initial_weights = {}

    class RecordInitialWeights(FreezeBatchNorm):
        def on_train_start(self, trainer, module):
            initial_weights.update(copy.deepcopy(module.model.state_dict()))

    single, parallel = tmp_path / "single", tmp_path / "parallel"
    train_tiny(single, *settings, callbacks=[RecordInitialWeights()])
    settings += ["trainer.devices=2", "data.batch_size=2"]
    process = train_in_subprocess(parallel, *settings, fault="freeze_batchnorm")
    assert process.returncode == 0, process.stderr

    actual, expected = assert_ranks_equal(parallel, 2), load_weights(single / "last.ckpt")
    assert_same_weights(dict(actual), dict(expected), 1e-6)
    updates = [
        (expected[key] - initial_weights[key]).abs().max()
        for key in expected
        if key.startswith("head.layers.") and key.endswith(".weight")
    ]
    assert max(updates) > 1e-4


def test_accumulation_matches_one_large_batch(tmp_path, single_process_run):
    train_tiny(tmp_path, *SGD_SETTINGS, "data.batch_size=2", "trainer.accumulate_grad_batches=3")
    assert_same_run(tmp_path, single_process_run)


def test_failure_on_rank_1_is_printed_once(tmp_path):
    process = train_in_new_interpreter(tmp_path, *SGD_SETTINGS, "trainer.devices=2", fault="fail:1")
    assert process.returncode == 2
    assert process.stderr.endswith("Error: The image is corrupt.\n")
    assert (process.stderr.count("is corrupt"), process.stderr.count("Traceback")) == (1, 0)
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 0


def test_save_by_rank_1_keeps_wandb_run_id(tmp_path):
    settings = [*SGD_SETTINGS, "trainer.devices=2", "data.batch_size=2", "wandb.mode=offline"]
    process = train_in_subprocess(tmp_path, *settings, fault="fail_before:1")
    assert process.returncode == 2, process.stderr
    state = read_training_state(tmp_path / "last.ckpt")
    (record_file,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert (state["global_step"], f"run-{state['wandb_id']}") == (1, record_file.stem)


def test_step_is_not_saved_after_another_rank_has_failed(tmp_path, monkeypatch):
    """After NCCL is aborted, collectives return at once, and rank 0 finishes an unreduced step."""

    class FailOtherRank(Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step == 4:
                failure = EdgekitError("Rank 1 failed.")
                monkeypatch.setattr(RankGroup, "_read_failure", lambda _: failure)

    with pytest.raises(EdgekitError, match="Rank 1 failed"):
        train_tiny(tmp_path, *SGD_SETTINGS, callbacks=[FailOtherRank()])
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 3


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_stop_together_and_resume_synchronized(tmp_path):
    settings = ["trainer.accelerator=cuda", "trainer.devices=2", "data.batch_size=2"]
    assert train_in_new_interpreter(tmp_path, *settings, fault="SIGTERM:6").returncode == 143
    # On CUDA, the ranks learn of the signal one step later.
    assert read_training_state(tmp_path / "last.ckpt")["global_step"] == 8
    assert train_in_new_interpreter(tmp_path, *settings).returncode == 0
    states = (torch.load(tmp_path / f"rank-{rank}.pt", "cpu") for rank in range(2))
    assert torch.equal(*(state["head.layers.0.weight"] for state in states))
