"""Time PiDiNet against the reference implementation: eager float32, default memory layout.

python -m tests.benchmarks.pidinet [--batch 4]
"""

import argparse

import torch

from edgekit._utils.allocator import keep_freed_memory
from edgekit.batch import Batch
from edgekit.detectors.pidinet import PiDiNet
from tests.benchmarks.target import measure_milliseconds
from tests.official_pidinet import OfficialPiDiNet, compute_official_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=4, help="edgekit's training batch size")
    batch_size = parser.parse_args().batch
    torch.set_num_threads(1)
    torch.manual_seed(0)
    images = torch.randn(batch_size, 3, 321, 481)
    labels = torch.rand(batch_size, 1, 321, 481) < 0.02

    # The reference runs first, because the allocator setting persists for the whole process.
    official = OfficialPiDiNet()
    official_times = [
        time_call(
            lambda: compute_official_loss(official(images[:1]), labels[:1].float()).backward()
        ),
        time_call(torch.no_grad()(official.fold()), images[:1]),
    ]

    keep_freed_memory(1024)
    network = PiDiNet().to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    batch = Batch(
        images, labels, torch.ones(batch_size, dtype=torch.int64), torch.ones_like(labels)
    )
    loss = network.default_loss("edge")
    edgekit_times = [
        time_call(lambda: network.training_step(batch, loss).loss.backward()) / batch_size
    ]
    network.fold()
    edgekit_times.append(time_call(torch.no_grad()(network.predict), images[:1]))

    print("321 x 481, one core, in CPU milliseconds per image")
    for name, edgekit_time, official_time in zip(
        ("training", "folded inference"), edgekit_times, official_times, strict=True
    ):
        speedup = official_time / edgekit_time
        print(f"  {name:18}{edgekit_time:6.0f} against {official_time:6.0f}: {speedup:.1f} x")


def time_call(function, *arguments):
    return measure_milliseconds(function, [arguments], 3)


if __name__ == "__main__":
    main()
