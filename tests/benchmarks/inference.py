"""Time prediction against the official PiDiNet code, and measure the cost of large images.

    python -m tests.benchmarks.inference [--device cuda] [--precision float16] [--megapixels 3 12]

Each measurement runs in its own process, so that none inherits another's allocator or caches.
Process times are the median of three runs, after one that fills Python's bytecode cache.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
DATA = REPOSITORY.parent / "shared" / "data"
SCRIPT = "import sys, edgekit; edgekit.load(sys.argv[1], device=sys.argv[2])(sys.argv[3])"


def load_official_pidinet(weights, device):
    """Load PiDiNet as its authors run it: folded kernels, eager float32, one image at a time."""
    import numpy as np
    import torch
    from PIL import Image

    from tests.official_pidinet import MEAN, STD, OfficialPiDiNet

    device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    network = OfficialPiDiNet().load(weights).fold().to(device)

    @torch.no_grad()
    def predict(path):
        pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB")))
        images = (pixels.permute(2, 0, 1).contiguous() / 255 - MEAN) / STD
        return network(images[None].to(device))[-1][0, 0].cpu().numpy()

    return predict


def run_official_command(weights, device, source, output_directory):
    from PIL import Image

    predict = load_official_pidinet(weights, device)
    Path(output_directory).mkdir(exist_ok=True)
    for path in sorted(Path(source).iterdir()):
        Image.fromarray((predict(path) * 255).astype("uint8")).save(
            Path(output_directory, f"{path.stem}.png")
        )


def measure_python_calls(model, device, directory, precision="float32"):
    """Print and return the seconds per image of single calls and of `many`, after a warm-up.

    `model` is an edgekit model, or a .pth file for the official PiDiNet, which runs in float32.
    """
    paths = sorted(Path(directory).iterdir())
    if model.endswith(".pth"):
        predict = load_official_pidinet(model, device)
        methods = [partial(map, predict)]
    else:
        import edgekit

        edgekit.tune_allocator()
        predict = edgekit.load(model, device=device, precision=precision)
        methods = [partial(map, predict), predict.many]
    seconds = []
    for method in methods:
        deque(method(paths if device == "cuda" else paths[:4]), maxlen=0)
        start = time.perf_counter()
        deque(method(paths), maxlen=0)
        seconds.append((time.perf_counter() - start) / len(paths))
    print(json.dumps([seconds[0], seconds[-1]]))
    return seconds[0], seconds[-1]


def measure_large_image(model, device, image_path, output_directory):
    """Print the seconds and the peak gigabytes of `edgekit predict` at native detail."""
    import edgekit
    from edgekit.cli import app

    edgekit.tune_allocator()
    start = time.perf_counter()
    options = "--detail", "native", "--model", model, "--device", device, "--out", output_directory
    app(["predict", image_path, *options], standalone_mode=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps([time.perf_counter() - start, peak]))


def run_python(*arguments, **environment):
    """Run Python with `arguments`, and return the elapsed seconds and the standard output."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | environment
    process = subprocess.run(
        command, cwd=REPOSITORY, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(process.stderr)
    return time.perf_counter() - start, process.stdout


def build_call_arguments(function):
    """Return the Python arguments that call `function` with the remaining arguments."""
    return (
        "-c",
        f"import sys; from {__spec__.name} import {function.__name__} as f; f(*sys.argv[1:])",
    )


def call_in_subprocess(function, *arguments, **environment):
    return run_python(*build_call_arguments(function), *arguments, **environment)


def time_process(*arguments):
    return statistics.median([run_python(*arguments)[0] for _ in range(4)][1:])


def compare_models(models, device, precision, work_directory):
    baseline = None
    columns = "call", "many", "script, 1 image", "command, 1 image", "command, directory"
    print(f"{'seconds (speed-up)':<20}" + "".join(f"{column:>20}" for column in columns))
    for name, model in models.items():
        row = json.loads(
            call_in_subprocess(
                measure_python_calls, model, device, work_directory / "all", precision
            )[1]
        )
        sources, output_directory = (
            (work_directory / "one", work_directory / "all"),
            work_directory / name,
        )
        if baseline is None:
            command = *build_call_arguments(run_official_command), model, device
            single_seconds, all_seconds = (
                time_process(*command, source, output_directory) for source in sources
            )
            row += [single_seconds, single_seconds, all_seconds]
        else:
            row.append(time_process("-c", SCRIPT, model, device, *sources[0].iterdir()))
            command = (
                "-m",
                "edgekit",
                "predict",
                "--model",
                model,
                "--device",
                device,
                "--out",
                output_directory,
            )
            row += [time_process(*command, source) for source in sources]
        baseline = baseline or row
        cells = (
            f"{value:.4f} ({base / value:.1f}x)" for value, base in zip(row, baseline, strict=True)
        )
        print(f"{name:<20}" + "".join(f"{cell:>20}" for cell in cells), flush=True)
    if device != "cuda":
        malloc_variables = dict.fromkeys(
            ["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**30)
        )
        weights = next(iter(models.values()))
        tuned = json.loads(
            call_in_subprocess(
                measure_python_calls, weights, device, work_directory / "all", **malloc_variables
            )[1]
        )
        print(f"With glibc's thresholds raised for it too, an official call takes {tuned[0]:.4f}.")


def measure_image_sizes(model, device, megapixels, work_directory):
    from PIL import Image

    with Image.open(next((work_directory / "one").iterdir())) as small:
        for size in megapixels:
            height = round((size * 750_000) ** 0.5)
            small.resize((height * 4 // 3, height)).save(image_path := work_directory / "large.jpg")
            seconds, peak = json.loads(
                call_in_subprocess(
                    measure_large_image, model, device, image_path, work_directory / "large"
                )[1]
            )
            rate = f"{seconds / size:.2f} s per megapixel"
            print(
                f"{size:>4g} megapixels: {seconds:6.1f} s, {rate}, peak {peak:.2f} GB", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=DATA / "bsds500/images/test")
    parser.add_argument("--weights", default=DATA / "pidinet/weights/table5_pidinet.pth")
    parser.add_argument("--model", default="default")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="float32", help="of `call` and `many`")
    parser.add_argument("--count", type=int, default=16, help="the number of images")
    parser.add_argument("--megapixels", type=float, nargs="*", default=[3, 12])
    options = parser.parse_args()
    images = sorted(options.images.glob("*.jpg"))[: options.count]
    with tempfile.TemporaryDirectory() as directory:
        work_directory = Path(directory)
        for name, subset in ("one", images[:1]), ("all", images):
            (work_directory / name).mkdir()
            for image_path in subset:
                shutil.copyfile(image_path, work_directory / name / image_path.name)
        imported = work_directory / "pidinet.ckpt"
        run_python("-m", "edgekit", "import", "pidinet", options.weights, "--out", imported)
        threads = os.environ.get("OMP_NUM_THREADS", "all")
        print(f"{options.device}, threads: {threads}. `call` and `many` are per image.")
        models = {
            "official PiDiNet": options.weights,
            "imported PiDiNet": imported,
            Path(options.model).stem: options.model,
        }
        compare_models(models, options.device, options.precision, work_directory)
        measure_image_sizes(options.model, options.device, options.megapixels, work_directory)


if __name__ == "__main__":
    main()
