"""PiDiNet training with the head on the CPU, against the official training loop in the same run.

    python -m tests.benchmarks.training BSDS500_DIRECTORY

The official loop takes one whole image at a time, in float32 and the default memory format, and
matches densely on 4 x 4 tiles. It runs before the allocator is tuned. A 320 x 320 crop has two
thirds of an image's pixels, so edgekit's crops are converted to whole images.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from lightning import Callback
from torch.nn import functional as F

import edgekit
from edgekit.datasets.benchmarks.edges import BSDS500
from edgekit.matched import MatchEDHead
from edgekit.training import train
from tests.benchmarks.target import compute_dense_tiled_target
from tests.official_pidinet import OfficialPiDiNet, compute_official_loss

IMAGE_PIXELS = 321 * 481
CROP, BATCH_SIZE, STEP_COUNT = 320, 2, 15


def time_official_step(sources, device="cpu"):
    """Return the median seconds per image, without the first."""
    network, head = OfficialPiDiNet().to(device), MatchEDHead().to(device)
    optimizer = torch.optim.Adam([*network.parameters(), *head.parameters()], 5e-3)
    seconds = []
    for source in sources:
        sample = source.read()
        image = torch.from_numpy(sample.photo).permute(2, 0, 1)[None].contiguous() / 64 - 2
        labels = torch.from_numpy(sample.labels)[None].float()
        start_time = time.perf_counter()
        image, labels = image.to(device), labels.to(device)
        outputs = network(image)
        loss = compute_official_loss(outputs, labels.mean(1, keepdim=True))
        crisp = head(outputs[-1]).sigmoid()
        for label in labels.split(1, dim=1):
            target = compute_dense_tiled_target(crisp.detach(), label, 25, 4, 0.01)
            loss = loss + F.binary_cross_entropy(crisp, target, reduction="sum")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # Synchronize a GPU.
        seconds.append(time.perf_counter() - start_time)
    return median(seconds[1:])


class SpeedRecorder(Callback):
    def on_train_end(self, trainer, module):
        self.metrics = module.throughput.total.to_metrics()
        raise StopIteration  # Skip the final scores.


def measure_edgekit_training(root):
    """Return the run's own `speed/` metrics, which include data loading."""
    recorder = SpeedRecorder()
    overrides = [f"data={{root: '{root}', crop: {CROP}, batch_size: {BATCH_SIZE}}}"]
    overrides += [f"trainer={{max_steps: {STEP_COUNT}, limit_val_batches: 0, accelerator: cpu}}"]
    edgekit.tune_allocator()
    with tempfile.TemporaryDirectory() as out, contextlib.suppress(StopIteration):
        train("bsds500/pidinet", [*overrides, "matched.start=0"], out, callbacks=[recorder])
    return recorder.metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root
    baseline_rate = 1 / time_official_step(BSDS500("edge", root).sources("train")[:7])
    metrics = measure_edgekit_training(root)
    rate = metrics["speed/images_per_second"] * CROP**2 / IMAGE_PIXELS
    print(f"official: {baseline_rate:.2f} images per second")
    print(f"edgekit:  {rate:.2f} images per second, {rate / baseline_rate:.1f} times as many")
    print(f"waiting for targets: {metrics['speed/matching_wait']:.1%} of a step")
