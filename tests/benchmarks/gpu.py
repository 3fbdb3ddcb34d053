"""The CUDA tests, and GPU timings against the official PiDiNet: offline, in under ten minutes.

    python -m tests.benchmarks.gpu OUTPUT_DIRECTORY [--bsds500 DIRECTORY]

It writes results.json and a log for each part. Without BSDS500, it uses generated images. Each
part has its own process and timeout, so a failure in one does not affect the others.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lightning import Callback
from torch.profiler import ProfilerActivity, profile

import edgekit
from edgekit.cli import app
from edgekit.images import write_png
from edgekit.training import DataModule, train
from tests.benchmarks.inference import measure_python_calls
from tests.benchmarks.training import IMAGE_PIXELS, time_official_step
from tests.official_pidinet import OfficialPiDiNet

ROOT = Path(__file__).parents[2]
RECIPE = "bsds500/pidinet"
GENERATED = "data={name: shapes, size: 393, annotators: 5, train: 48, val: 1, test: 1, repeat: 960}"


def build_overrides(options):
    data = f"data.root={options.bsds500}" if options.bsds500 else GENERATED
    return [data, f"trainer.accelerator={options.device}", *options.set]


def list_sources(options):
    return DataModule.from_recipe(RECIPE, build_overrides(options)).dataset.sources("train")


def compute_busy_seconds(events):
    """Return the total time during which the GPU ran at least one kernel or copy."""
    cuda_events = (event for event in events if event.device_type.name == "CUDA")
    spans = [event.time_range for event in cuda_events if not event.is_user_annotation]
    busy_microseconds = covered_until = 0
    for span in sorted(spans, key=lambda span: span.start):
        busy_microseconds += max(span.end - max(span.start, covered_until), 0)
        covered_until = max(covered_until, span.end)
    return busy_microseconds / 1e6


class StepTimer(Callback):
    """In each half of a run, times one window of steps and profiles the next, which is slower."""

    def __init__(self):
        self.results = {}

    def on_train_batch_end(self, trainer, module, *_):
        half_steps, is_cuda = trainer.max_steps // 2, module.device.type == "cuda"
        window_steps, remaining_steps = half_steps // 5, -trainer.global_step % half_steps
        if remaining_steps not in (2 * window_steps, window_steps, 0):
            return
        if is_cuda:
            torch.cuda.synchronize()
        if remaining_steps == 2 * window_steps:
            module.throughput.pop_interval()
            self.start_time = time.perf_counter()
        elif remaining_steps == window_steps:
            self.step_seconds = (time.perf_counter() - self.start_time) / window_steps
            self.logged_speed = module.throughput.pop_interval().to_metrics()
            activity = ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU
            self.profiler = profile(activities=[activity])
            self.profiler.start()
        else:
            self.profiler.stop()
            busy_seconds = compute_busy_seconds(self.profiler.events()) / window_steps
            pixel_count = trainer.datamodule.global_batch * trainer.datamodule.settings.crop**2
            self.results["with_head" if module.model.is_crisp else "before_head"] = {
                "seconds_per_step": self.step_seconds,
                "images_per_second": pixel_count / IMAGE_PIXELS / self.step_seconds,
                "gpu_idle_fraction": 1 - busy_seconds / self.step_seconds if busy_seconds else None,
                **self.logged_speed,
            }

    def on_train_end(self, *_):
        raise StopIteration  # Skip the final scores.


def time_training(options, *overrides, device_count=1):
    timer = StepTimer()
    length = (
        f"trainer={{max_steps: {options.steps}, limit_val_batches: 0, log_every_n_steps: 1000}}"
    )
    overrides = [*build_overrides(options), length, f"trainer.devices={device_count}", *overrides]
    with tempfile.TemporaryDirectory() as out, suppress(StopIteration):
        train(RECIPE, overrides, out, callbacks=[timer])
    return {"devices": device_count, **timer.results}


def time_compiled_training(options):
    return time_training(options, "trainer.compile=true", "optimizer.fused=true")


def time_multi_gpu_training(options):
    count = torch.cuda.device_count()
    return time_training(options, device_count=count) if count > 1 else {"devices": count}


def time_official_training(options):
    return {"images_per_second": 1 / time_official_step(list_sources(options)[:5], options.device)}


def time_prediction(options):
    """Return seconds per image. PiDiNet has random weights, which do not affect the time."""
    with tempfile.TemporaryDirectory() as scratch:
        directory, weights, imported = (Path(scratch, x) for x in ("images", "w.pth", "w.ckpt"))
        images = [source.read().photo for source in list_sources(options)[: options.steps // 4]]
        for index, image in enumerate(images):
            write_png(directory / f"{index}.png", image)
        torch.save({"state_dict": OfficialPiDiNet().state_dict()}, weights)
        arguments = ["import", "pidinet", str(weights), "--schedule=carv4", f"--out={imported}"]
        app(arguments, standalone_mode=False)
        cases = {"official": [weights], "pidinet": [imported], "default": ["default"]}
        if options.device == "cuda":
            cases["default_float16"] = ["default", "float16"]
        results = {}
        for name, (model, *precision) in cases.items():
            seconds = measure_python_calls(str(model), options.device, directory, *precision)
            results[name] = dict(zip(("single_calls", "many"), seconds, strict=True))
    if options.device == "cuda":
        load = partial(edgekit.load, device="cuda")
        maps = (np.array([model(images[0])]) for model in (load(), load(precision="float16")))
        results["float16_max_gray_level_error"] = float(255 * np.abs(np.subtract(*maps)).max())
    return results


def run_cuda_tests(options):
    import pytest

    # Other test files import packages that a GPU image may lack.
    paths = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("plugins/*/tests/test_*.py")]
    paths = [str(path) for path in sorted(paths) if "mark.cuda" in path.read_text()]
    arguments = ["-v", "-m", "cuda", "-n", "6", "--continue-on-collection-errors"]
    status = pytest.main([*arguments, f"--junitxml={options.out / 'tests.xml'}", *paths])
    return {"failed": f"pytest exited with status {status}"} if status else {"passed": True}


# Each part's function and its timeout in seconds. The timeouts total less than ten minutes.
PARTS = {
    "tests": (run_cuda_tests, 170),
    "training": (time_training, 70),
    "official": (time_official_training, 40),
    "prediction": (time_prediction, 70),
    "compiled": (time_compiled_training, 160),
    "scaling": (time_multi_gpu_training, 70),
}


def run_in_subprocess(part, options):
    command = [sys.executable, "-u", "-m", __spec__.name, *sys.argv[1:], "--part", part]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "CI": ""}
    result_path, timeout = options.out / f"{part}.json", PARTS[part][1]
    result_path.unlink(missing_ok=True)
    with (options.out / f"{part}.log").open("w") as log, suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=environment, stdout=log, stderr=log, timeout=timeout)
    if result_path.exists():
        return json.loads(result_path.read_text())
    return {"failed": f"an error, or the timeout of {timeout} s: see {part}.log"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--bsds500", type=Path)
    parser.add_argument("--steps", type=int, default=200, help="half of them train the head")
    parser.add_argument(
        "--set", nargs="*", default=[], metavar="KEY=VALUE", help="recipe overrides"
    )
    parser.add_argument("--device", default="cuda", help="`cpu` checks the script itself")
    parser.add_argument("--part", choices=PARTS, help="run only this part")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This script needs a CUDA GPU.")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.part:
        result = PARTS[options.part][0](options)
        if os.environ.get("RANK", "0") == "0":
            (options.out / f"{options.part}.json").write_text(json.dumps(result))
        return

    device = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    results = {"setup": {"device": device, "torch": torch.__version__, "options": sys.argv[2:]}}
    for part in PARTS:
        results[part] = run_in_subprocess(part, options)
        print(part, json.dumps(results[part], indent=1), flush=True)
        (options.out / "results.json").write_text(json.dumps(results, indent=1))
    sys.exit(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    main()
