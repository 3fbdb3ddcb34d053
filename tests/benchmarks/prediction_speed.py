"""Compare the shipped models' CPU speed and the commands' start-up with another edgekit version.

    python -m tests.benchmarks.prediction_speed BASELINE_PYTHON [--rounds 3] [--only TEXT]

Each time is the minimum over alternating rounds. Commands use all cores, and report wall time.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.benchmarks.commands import DATA, run_and_measure

IMAGES = sorted((DATA / "bsds500" / "images" / "val").glob("*.jpg"))
IMAGE_COUNTS = {"default": 20, "saliency": 3, "skeleton": 3, "large": 1}
MODEL_SCRIPT = """
import sys, time, numpy, edgekit
model = edgekit.load(sys.argv[1], device="cpu")
model(numpy.zeros((64, 64, 3), "uint8"))
start = time.process_time()
for image in sys.argv[2:]: model(image)
print((time.process_time() - start) / len(sys.argv[2:]))
"""


def measure_model(python, name):
    """Return the CPU seconds of `model(image)` on one thread."""
    images = IMAGES[: IMAGE_COUNTS[name]]
    return float(run_and_measure(python, "-P", "-c", MODEL_SCRIPT, name, *images).output)


def measure_command(python, *arguments):
    """Return the elapsed seconds of a command. `predict` receives a new output directory."""
    with tempfile.TemporaryDirectory() as directory:
        output = ["--out", Path(directory, "out")] if arguments[0] == "predict" else []
        start = time.perf_counter()
        run_and_measure(python, "-P", "-m", "edgekit", *arguments, *output, one_thread=False)
        return time.perf_counter() - start


def measure_ods(python):
    """Return the crisp ODS of `default` on the validation images that it did not train on."""
    overrides = f"data.root={DATA / 'bsds500'}", "data.report_split=val"
    command = "-P", "-m", "edgekit", "test", "default", *overrides, "--json"
    return json.loads(run_and_measure(python, *command, one_thread=False).output)["crisp"]["ods"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the Python of an environment with another version")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    options = parser.parse_args()
    pythons = sys.executable, options.baseline

    def compare(name, measure_current, measure_reference, round_count=options.rounds):
        if options.only in name:
            rounds = [(measure_current(), measure_reference()) for _ in range(round_count)]
            current, reference = map(min, zip(*rounds, strict=True))
            print(f"{name:34} {current:7.4f} against {reference:7.4f}: {current / reference:.3f}")

    compare("default, ODS", *(partial(measure_ods, python) for python in pythons), 1)
    for name in IMAGE_COUNTS:
        measures = (partial(measure_model, python, name) for python in pythons)
        compare(f"{name}, CPU seconds", *measures, options.rounds if name == "default" else 1)
    commands = {
        "list": ["list"],
        "predict, one image": ["predict", IMAGES[0]],
        "predict, 50 images": ["predict", *IMAGES[:50]],
    }
    for name, arguments in commands.items():
        compare(name, *(partial(measure_command, python, *arguments) for python in pythons))
    predict = partial(measure_command, sys.executable, "predict", IMAGES[0])
    for option in "--lines", "--regions", "--graph":
        compare(f"{option}, against the map", partial(predict, option), predict)


if __name__ == "__main__":
    main()
