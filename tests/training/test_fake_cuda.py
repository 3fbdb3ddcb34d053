"""Whole runs of every built-in detector on a fake GPU, with their synchronizations counted."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from lightning import Callback

import edgekit
from edgekit.registry import DETECTORS, DISTRIBUTION, get_distribution_name
from edgekit.training import train
from tests import fake_cuda
from tests.processes import run_forked
from tests.training.runs import ONE_THREAD

pytestmark = pytest.mark.skipif(not fake_cuda.IS_POSSIBLE, reason="this torch cannot fake CUDA")

BACKBONE = "backbone: test_resnet, pretrained: false"
DETECTOR_OVERRIDES = {
    "pidinet": ["trainer.weight_averaging=0.9", "trainer.gradient_clip_val=1"],
    "outline": [f"detector={{name: outline, {BACKBONE}}}"],
    "gearnet": [f"detector={{name: gearnet, {BACKBONE}}}"],
    "rcf": ["detector={name: rcf, backbone: vgg11, pretrained: false}", "loss.name=tracing"],
    "ranked": [f"detector={{name: ranked, {BACKBONE}, width: 8, window: 32, overlap: 8}}"],
}
RANKING_SYNCS = ["ranking.py", "ramps.py"]  # The sizes of its arrays depend on the labels.
BATCH_SIZE, CROP = 2, 64
SHORT_RUN = [
    f"data={{size: {CROP}, train: 10, val: 3, test: 1, crop: {CROP}, workers: 0}}",
    f"data.batch_size={BATCH_SIZE}",
    "trainer={max_epochs: 1, accelerator: cuda}",
    "matched.start=0.4",
]


class StepRecorder(Callback):
    """Records from the start of one step to the start of the next, with loading and logging."""

    def __init__(self, gpu):
        self.gpu, self.steps, self.validation_batch_sizes = gpu, [], []

    def on_train_batch_start(self, *_):
        gpu = self.gpu
        self.steps.append(
            {
                "syncs": [line.partition(":")[0] for line in gpu.syncs],
                "overlapped": gpu.overlapped_operations,
                "bytes": gpu.transferred_bytes,
            }
        )
        gpu.syncs, gpu.overlapped_operations, gpu.transferred_bytes = [], [], 0

    def on_validation_start(self, trainer, module):
        self.hook = module.model.head.register_forward_pre_hook(
            lambda _, inputs: self.validation_batch_sizes.append(len(inputs[0]))
        )

    def on_validation_end(self, *_):
        self.hook.remove()


def write_report(output_directory):
    report, image = {}, np.random.default_rng(0).integers(0, 256, (40, 33, 3), np.uint8)
    with fake_cuda.simulate_cuda() as gpu:
        for name, overrides in DETECTOR_OVERRIDES.items():
            recorder, run_directory = StepRecorder(gpu), output_directory / name
            train("quickstart", [*SHORT_RUN, *overrides], run_directory, callbacks=[recorder])
            models = (edgekit.load(run_directory / "best.ckpt", device=d) for d in ("cuda", "cpu"))
            difference = np.abs(np.subtract(*(model(image) for model in models))).max()
            _, _, without_head, _, with_head = recorder.steps  # A first step may initialize state.
            report[name] = {
                "without_head": without_head,
                "with_head": with_head,
                "difference": float(difference),
                "validation_batch_sizes": recorder.validation_batch_sizes,
            }
    (output_directory / "report.json").write_text(json.dumps(report, indent=1))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("fake-cuda")
    process = run_forked(__file__, output_directory, env=ONE_THREAD)
    assert process.returncode == 0, process.stderr
    return json.loads((output_directory / "report.json").read_text())


def test_every_built_in_detector_trains_and_predicts_as_on_cpu(report):
    entries = DETECTORS.list_entries()
    names = {x.name for x in entries if get_distribution_name(x) == DISTRIBUTION}
    assert set(report) == names - {"canny"}  # Canny has no parameters to train.
    assert all(run["difference"] < 1e-4 for run in report.values())


@pytest.mark.parametrize("name", DETECTOR_OVERRIDES)
def test_step_synchronizes_only_for_target(report, name):
    loss_syncs = RANKING_SYNCS if name == "ranked" else []
    assert report[name]["without_head"]["syncs"] == loss_syncs
    assert report[name]["with_head"]["syncs"] == [*loss_syncs, "pending_target.py"]


def test_detector_loss_is_queued_while_host_matches(report):
    (operations,) = report["pidinet"]["with_head"]["overlapped"]
    assert operations.count("softplus") == 5  # One for each of PiDiNet's side outputs.


def test_step_transfers_images_probabilities_and_less_than_one_byte_per_label_pixel(report):
    pixel_count = BATCH_SIZE * CROP**2
    assert 3 * pixel_count < report["pidinet"]["without_head"]["bytes"] < 3.6 * pixel_count
    assert 7 * pixel_count < report["pidinet"]["with_head"]["bytes"] < 8.5 * pixel_count


def test_validation_batches_images_of_equal_size(report):
    assert report["pidinet"]["validation_batch_sizes"] == [3]


if __name__ == "__main__":
    write_report(Path(sys.argv[1]))
