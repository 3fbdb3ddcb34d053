"""Compare start-up, prediction and training times with another installed version of edgekit.

    python -m tests.benchmarks.release BASELINE_PYTHON [--rounds 3] [--only TEXT]

Each time is in CPU seconds on one thread, and is the minimum over alternating rounds.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.commands import DATA, run_and_measure

IMAGES = sorted((DATA / "bsds500" / "images" / "val").glob("*.jpg"))
COMMANDS = {
    "--help": ["--help"],
    "predict, one image": ["predict", IMAGES[0], "--out"],
    "predict, 20 images": ["predict", *IMAGES[:20], "--out"],
    "train, one step": ["train", "quickstart", "trainer.max_steps=1", "--out"],
    "train, 256 steps": ["train", "quickstart", "trainer.max_epochs=4", "--out"],
}
PREDICTION_SCRIPT = """
import sys, time, edgekit
getattr(edgekit, "tune_allocator", lambda: None)()  # The baseline may not have this function.
model = edgekit.load(device="cpu")
model(sys.argv[1])
start = time.process_time()
for image in sys.argv[1:]: model(image)
print((time.process_time() - start) / len(sys.argv[1:]))
"""


def measure_command(python, arguments):
    """Return the CPU seconds of a command. A trailing `--out` receives a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        output_arguments = [Path(directory, "out")] if arguments[-1] == "--out" else []
        return run_and_measure(
            python, "-P", "-m", "edgekit", *arguments, *output_arguments
        ).cpu_seconds


def measure_prediction(python):
    """Return the CPU seconds per image of the default model, after a warm-up call."""
    return float(run_and_measure(python, "-P", "-c", PREDICTION_SCRIPT, *IMAGES[:30]).output)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the Python of an environment with another version")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    options = parser.parse_args()
    cases = {"model(image), warm": measure_prediction}
    for name, arguments in COMMANDS.items():
        cases[name] = partial(measure_command, arguments=arguments)
    for name, measure in cases.items():
        if options.only not in name:
            continue
        rounds = [
            (measure(sys.executable), measure(options.baseline)) for _ in range(options.rounds)
        ]
        current, baseline = map(min, zip(*rounds, strict=True))
        ratio = current / baseline
        print(f"{name:20} {current:7.3f} s against {baseline:7.3f} s: {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
