"""Print the table of every interface: its time, its peer's, and its growth with the input.

    pip install --no-deps --target /tmp/peers pysodmetrics skan toolz pandas
    python3.12 -m venv /tmp/peer  # pyEdgeEval does not build on Python 3.14.
    /tmp/peer/bin/pip install pyEdgeEval opencv-python-headless scikit-image
    export PYTHONPATH=/tmp/peers PYEDGEEVAL_PYTHON=/tmp/peer/bin/python
    python -m tests.benchmarks.everything [--only TEXT ...] [--check]

Times are wall times on all cores. Those of commands include start-up, and those of Python calls
follow a warm-up call. Growth is the ratio of the times for the tenfold and the typical input, both
less the time for the smallest, so 10 is linear. Where that difference is too small to measure, it
is the plain ratio, in parentheses. The rows are defined in the modules of `rows`.
"""

import argparse
import importlib
import logging
import pkgutil
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

from tests.benchmarks import rows

FIRST_MODULES = "prediction", "evaluation", "geometry", "training"
HEADER = "Interface", "Input", "Time", "Peer", "Speed-up", "Growth"
MAX_REPEATED_SECONDS = 1.0
MIN_NET_FRACTION = 0.3  # Of the fixed cost. A smaller difference from it is mostly noise.


def load_rows():
    names = [module.name for module in pkgutil.iter_modules(rows.__path__)]
    for name in dict.fromkeys([*FIRST_MODULES, *names]):
        yield from importlib.import_module(f"{rows.__name__}.{name}").ROWS


def measure_seconds(prepare, size, min_run_count=1):
    """Return the least wall time of a job. A short one runs up to five times."""
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        job = prepare(Path(directory), size)
        while len(durations) < min_run_count or (
            len(durations) < 5 and sum(durations) < MAX_REPEATED_SECONDS
        ):
            start = time.perf_counter()
            job()
            durations.append(time.perf_counter() - start)
    return min(durations)


@cache
def measure_peer_seconds(prepare, size):
    """Rows that share a peer time it once. A run that is short enough to repeat warms it up."""
    seconds = measure_seconds(prepare, size)
    return min(seconds, measure_seconds(prepare, size)) if seconds < 8 else seconds


def format_growth(row, fixed_seconds, seconds):
    large_seconds = measure_seconds(row.prepare, 10 * row.size)
    if seconds - fixed_seconds < MIN_NET_FRACTION * fixed_seconds:
        return f"({large_seconds / seconds:.1f})"
    large_per_item = (large_seconds - fixed_seconds) / (10 * row.size - row.min_size)
    per_item = (seconds - fixed_seconds) / (row.size - row.min_size)
    return f"{10 * large_per_item / per_item:.0f}"


def measure_row(row):
    """Return the cells after the row's name."""
    seconds = fixed_seconds = measure_seconds(row.prepare, row.min_size, min_run_count=2)
    size_text = growth = speedup = ""
    if row.unit:
        seconds, size_text = measure_seconds(row.prepare, row.size), f"{row.size:,} {row.unit}"
        growth = format_growth(row, fixed_seconds, seconds)
    if row.prepare_peer:
        peer_size = row.peer_size or row.size
        ratio = measure_peer_seconds(row.prepare_peer, peer_size) * row.size / peer_size / seconds
        speedup = f"{ratio:,.0f}" if ratio >= 20 else f"{ratio:.1f}"
    time_text = f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"
    return size_text, time_text, row.peer or "None", speedup, growth


@cache
def run_once(prepare, size):
    with tempfile.TemporaryDirectory() as directory:
        prepare(Path(directory), size)()


def check_row(row):
    """Run the row's jobs on the smallest input. A peer with a `peer_size` is too slow for that."""
    run_once(row.prepare, row.min_size)
    if row.prepare_peer and not row.peer_size:
        run_once(row.prepare_peer, row.min_size)
    return ["runs"]


def print_cells(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of rows to run")
    parser.add_argument("--check", action="store_true", help="only check that each row runs")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print_cells(HEADER)
    print_cells(["---"] * len(HEADER))
    failure_count = 0
    for row in load_rows():
        if any(text in row.name for text in options.only):
            try:
                print_cells([row.name, *(check_row if options.check else measure_row)(row)])
            except (Exception, SystemExit) as error:
                print(f"{row.name} failed: {error!r}", file=sys.stderr, flush=True)
                failure_count += 1
    sys.exit(f"{failure_count} rows failed." if failure_count else 0)


if __name__ == "__main__":
    main()
