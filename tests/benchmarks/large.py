"""Scoring and validating one large, dense image: a mosaic of BIPED's labels and gradients.

    python -m tests.benchmarks.large [scoring] [growth] [validation] [signals] [--other PYTHON]

`--other` is the Python interpreter of another edgekit version, to compare with.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from edgekit.images import quantize, read_image, read_map, write_png
from tests.benchmarks.commands import DATA, run_and_measure

BIPED = DATA / "biped" / "edges"
EDGEKIT = sys.executable, "-m", "edgekit"


def make_mosaic(height, width, split="test"):
    """Return the mosaic image, its blurred gradient as a prediction, and its labels."""
    rows, columns = -(-height // 720), -(-width // 1280)
    tiles = []
    for label in sorted((BIPED / "edge_maps" / split).rglob("*.png"))[: rows * columns]:
        path = next((BIPED / "imgs" / split).rglob(f"{label.stem}.jpg"))
        gradient = np.hypot(
            *np.gradient(cv2.GaussianBlur(np.float32(cv2.imread(path, 0)), None, 2))
        )
        lines = np.uint8(read_map(label) > 127) * np.uint8(255)
        tiles.append((read_image(path), quantize(np.minimum(gradient / 16, 1)), lines))
    return [
        np.vstack([np.hstack(arrays[row * columns :][:columns]) for row in range(rows)])[
            :height, :width
        ]
        for arrays in zip(*tiles, strict=True)
    ]


def write_mosaic(directory, height, width):
    _, edges, lines = make_mosaic(height, width)
    for name, pixels in ("maps", edges), ("labels", lines):
        write_png(directory / name / "mosaic.png", pixels)
    return directory / "maps", directory / "labels", "--no-invert", "--json"


def benchmark_scoring(directory, baseline_python):
    arguments = "-P", "-m", "edgekit", "eval", *write_mosaic(directory, 3000, 4000)
    cost = min(run_and_measure(sys.executable, *arguments) for _ in range(2))
    print(f"12 megapixels, both protocols: {cost.cpu_seconds:.1f} s, {cost.megabytes:.0f} MB")
    report = run_and_measure(sys.executable, *arguments, "--out", directory / "out")
    print(f"With its report: {report.cpu_seconds:.1f} s, {report.megabytes:.0f} MB")
    if baseline_python:
        baseline_cost = run_and_measure(baseline_python, *arguments)
        scores = [json.loads(run_cost.output) for run_cost in (cost, baseline_cost)]
        keys = [
            (protocol, key) for protocol in ("standard", "crisp") for key in ("ods", "ois", "ap")
        ]
        max_difference = max(
            abs(scores[0][protocol][key] - scores[1][protocol][key]) for protocol, key in keys
        )
        print(
            f"The other release: {baseline_cost.cpu_seconds:.0f} s, or "
            f"{baseline_cost.cpu_seconds / cost.cpu_seconds:.0f} times that. "
            f"Scores differ by {max_difference:g}."
        )


def benchmark_growth(directory, _):
    for tolerance in "11px", "37px", "0.0075":
        startup, small, large = (
            min(
                run_and_measure(*EDGEKIT, "eval", *arguments, "--tolerance", tolerance).cpu_seconds
                for _ in range(2)
            )
            for size in ((64, 64), (1500, 2000), (3000, 4000))
            for arguments in [write_mosaic(directory, *size)]
        )
        print(
            f"{tolerance}: {small:.1f} s at 3 megapixels and {large:.1f} s at 12, which is "
            f"{large / small:.1f} times that, or {(large - startup) / (small - startup):.1f} net"
        )


def prepare_training_command(directory):
    for split, source, size in ("train", "train", (720, 1280)), ("val", "test", (3000, 4000)):
        image, _, lines = make_mosaic(*size, source)
        write_png(directory / "images" / split / "mosaic.png", image)
        write_png(directory / "labels" / split / "mosaic.png", lines)
    settings = f"data.root={directory}", "data.tolerance=0.0075", "trainer.max_steps=1"
    return *EDGEKIT, "train", "default/finetune", *settings, "--out", directory / "run"


def benchmark_validation(directory, _):
    cost = run_and_measure(*prepare_training_command(directory))
    print(f"A run that validates it: {cost.cpu_seconds:.0f} s, {cost.megabytes:.0f} MB")


def benchmark_signals(directory, _):
    """Time how fast a signal ends scoring, which takes minutes with two annotators."""
    maps, labels, *options = write_mosaic(directory, 3000, 4000)
    write_png(labels / "mosaic.1.png", read_map(labels / "mosaic.png")[::-1])
    (labels / "mosaic.png").rename(labels / "mosaic.2.png")
    for signal_number in signal.SIGINT, signal.SIGTERM:
        with subprocess.Popen([*EDGEKIT, "eval", maps, labels, *options]) as process:
            time.sleep(10)
            assert process.poll() is None
            process.send_signal(signal_number)
            signal_time = time.perf_counter()
        print(f"{signal_number.name} ends it in {time.perf_counter() - signal_time:.2f} s")


if __name__ == "__main__":
    benchmarks = {
        "scoring": benchmark_scoring,
        "growth": benchmark_growth,
        "validation": benchmark_validation,
        "signals": benchmark_signals,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", default=list(benchmarks))
    parser.add_argument("--other")
    options = parser.parse_args()
    for name in options.benchmarks:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[name](Path(directory), options.other)
