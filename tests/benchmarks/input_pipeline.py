"""The loader's CPU time and a step's host-device traffic for `bsds500/pidinet`, against a baseline.

    python -m tests.benchmarks.input_pipeline BSDS500_DIRECTORY BASELINE_PYTHON

BASELINE_PYTHON belongs to an environment with another version of edgekit. No GPU is needed: the
traffic is counted on fake CUDA tensors, with a small network, since it does not depend on that.
"""

import argparse
import hashlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

RECIPE = "bsds500/pidinet"
BATCH_COUNT, ROUND_COUNT = 10, 3


def measure_loader(root):
    import cv2

    import edgekit
    from edgekit.training import DataModule

    # Tune the allocator as `edgekit train` does. A version without this call does so in `load`.
    getattr(edgekit, "tune_allocator", edgekit.load)()
    cv2.setNumThreads(1)
    data = DataModule.from_recipe(RECIPE, [f"data.root={root}"])
    digest, seconds = hashlib.sha256(), []
    for _, batch in zip(range(3), data.train_dataloader(), strict=False):
        for key in "labels", "valid":
            digest.update(batch[key].contiguous().numpy().tobytes())
    for _ in range(ROUND_COUNT):
        batches, start_time = iter(data.train_dataloader()), time.process_time()
        for _ in range(BATCH_COUNT):
            next(batches)
        seconds.append((time.process_time() - start_time) / BATCH_COUNT)
    return {"milliseconds": 1000 * min(seconds), "digest": digest.hexdigest()}


def measure_traffic(root):
    from lightning import Callback

    from edgekit.training import train

    simulate_cuda = runpy.run_path(str(Path(__file__).parents[1] / "fake_cuda.py"))["simulate_cuda"]
    byte_counts = []

    class CountBytes(Callback):
        def on_train_batch_end(self, *_):
            byte_counts.append(gpu.transferred_bytes)
            if len(byte_counts) == 3:
                raise StopIteration

    overrides = [f"data={{root: '{root}', workers: 0}}", "detector={size: tiny, light: true}"]
    overrides += ["matched={start: 0, widths: [2], dilations: [1]}"]
    overrides += ["trainer={accelerator: cuda, precision: 32}"]
    with simulate_cuda() as gpu, tempfile.TemporaryDirectory() as out, suppress(StopIteration):
        train(RECIPE, overrides, out, callbacks=[CountBytes()], max_steps=3, limit_val_batches=0)
    return {"megabytes": (byte_counts[-1] - byte_counts[0]) / (len(byte_counts) - 1) / 1e6}


MEASUREMENTS = {"loader": measure_loader, "traffic": measure_traffic}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("baseline_python")
    parser.add_argument("--only", choices=MEASUREMENTS)
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_process:
        print(json.dumps(MEASUREMENTS[options.only](options.root.resolve())))
        return
    for name in [options.only] if options.only else MEASUREMENTS:
        arguments = "-P", __file__, options.root, "-", "--only", name, "--in-process"
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        current, baseline = (
            json.loads(subprocess.check_output([python, *arguments], env=environment))
            for python in (sys.executable, options.baseline_python)
        )
        unit = next(iter(current))
        print(
            f"{name}: {current[unit]:.1f} {unit} per batch against {baseline[unit]:.1f}, "
            f"ratio {current[unit] / baseline[unit]:.2f}"
        )
        if "digest" in current:
            print("identical labels:", current["digest"] == baseline["digest"])


if __name__ == "__main__":
    main()
