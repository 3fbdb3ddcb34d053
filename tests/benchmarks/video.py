"""Time clips against `many` on their frames: `python -m tests.benchmarks.video [FRAMES]`."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import edgekit
from tests.benchmarks.rows import Job
from tests.benchmarks.rows.video import prepare_many, prepare_writing

SIZES = (360, 640), (1080, 1920)


def measure_seconds(job: Job) -> tuple[float, float]:
    """Return the wall time and the CPU time."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    job()
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def main(frame_count: int = 20) -> None:
    edgekit.tune_allocator()
    print("| Frames | Output | Frames per second | Speed relative to `many` | In CPU time |")
    print("|---|---|---|---|---|")
    for size in SIZES:
        for overlay in False, True:
            with TemporaryDirectory() as directory:
                jobs = [
                    prepare(Path(directory), frame_count, overlay, size=size)
                    for prepare in (prepare_many, prepare_writing)
                ]
                times = [[measure_seconds(job) for job in jobs] for _ in range(2)]
            many_seconds, clip_seconds = np.min(times, axis=0)
            wall_ratio, cpu_ratio = many_seconds / clip_seconds
            print(
                f"| {size[1]} x {size[0]} | {'Overlay' if overlay else 'Maps'} | "
                f"{frame_count / clip_seconds[0]:.1f} | {wall_ratio:.0%} | {cpu_ratio:.0%} |"
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
