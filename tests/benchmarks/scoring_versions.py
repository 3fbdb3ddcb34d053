"""Compare `edgekit eval` with another installed version, in time and in scores.

    python -m tests.benchmarks.scoring_versions BASELINE_PYTHON [--only TEXT]

The baseline is stopped at `MAX_RATIO` times the current version's wall time. CPU time is the total
of all threads.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import inputs

MAX_RATIO = 12
ONE_THREAD, SALIENCY = ("--workers", "1"), ("--task", "saliency", "--no-invert")
CASES = {  # The function that writes the input, its size, its warm-up size, and the options.
    "three annotators, 4 megapixels": (inputs.write_annotated_mosaic, 4000, 20, ()),
    "BSDS500, standard": (inputs.copy_pairs, 200, 2, ("--protocol", "standard", *ONE_THREAD)),
    "BSDS500, crisp": (inputs.copy_pairs, 200, 2, ("--protocol", "crisp", *ONE_THREAD)),
    "stack, 2,000 pages": (inputs.write_stacks, 2000, 2, SALIENCY),
}


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    scores: dict


def run_eval(python, write_input, size, options, timeout=None):
    with tempfile.TemporaryDirectory() as directory:
        paths = write_input(Path(directory), size)
        command = [python, "-P", "-m", "edgekit", "eval", *paths, "--json", *options]
        start, start_cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
        process = subprocess.run(command, capture_output=True, timeout=timeout, check=True)
        seconds = time.perf_counter() - start, get_child_cpu_seconds() - start_cpu_seconds
    return Measurement(*seconds, dict(iterate_scores(json.loads(process.stdout))))


def iterate_scores(result, prefix=""):
    """Yield the floats of nested dictionaries with their dotted keys."""
    for key, value in result.items():
        if isinstance(value, dict):
            yield from iterate_scores(value, f"{prefix}{key}.")
        elif isinstance(value, float):
            yield prefix + key, value


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare_case(baseline_python, write_input, size, warm_up_size, options):
    for python in sys.executable, baseline_python:
        run_eval(python, write_input, warm_up_size, options)
    current = run_eval(sys.executable, write_input, size, options)
    summary = f"{current.wall_seconds:.1f} s ({current.cpu_seconds:.1f} s of CPU)"
    try:
        timeout = MAX_RATIO * current.wall_seconds
        baseline = run_eval(baseline_python, write_input, size, options, timeout)
    except subprocess.TimeoutExpired:
        return f"{summary}, more than {MAX_RATIO} times as fast"
    keys = current.scores.keys() & baseline.scores.keys()
    differences = [abs(current.scores[key] - baseline.scores[key]) for key in keys]
    return (
        f"{summary}, {baseline.wall_seconds / current.wall_seconds:.2f} times as fast "
        f"({baseline.cpu_seconds / current.cpu_seconds:.2f} in CPU time); "
        f"{len(differences)} scores differ by at most {max(differences):g}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("baseline", help="the Python of an environment with another version")
    parser.add_argument("--only", default="", help="run only the cases whose name contains this")
    options = parser.parse_args()
    for name, case in CASES.items():
        if options.only in name:
            print(f"{name}: {compare_case(options.baseline, *case)}", flush=True)
    if options.only in "stack":
        small, large = (
            run_eval(sys.executable, inputs.write_stacks, page_count, SALIENCY).cpu_seconds
            for page_count in (1000, 10_000)
        )
        print(f"stack: 10,000 pages take {large / small:.1f} times the CPU time of 1,000")


if __name__ == "__main__":
    main()
